"""`shapes` gives a batch to a model that is fixed at 1: each sample gets what the model gives it alone."""

import random

import numpy as np
import pytest

import opsetc
from support import SHARED, arrays_of, assert_close, needs_shared, noise
from support.litert_oracle import Net, Spec
from support.onnx_oracle import onnxruntime_runner, parse
from support.openvino_oracle import core

CLASSIFIER = parse(
    """g (float[1, 3, 6, 6] x) => (y) {
        c = Conv(x, filters)  p = GlobalAveragePool(c)  [flatten] f = Reshape(p, row)  s = Gemm(f, w)  y = Softmax(s)
    }""",
    filters=noise(8, 3, 3, 3),
    row=[1, -1],
    w=noise(8, 5),
)
LAYERS = {
    "heads": (
        """g (float[1, 5, 8] x) => (y) {
            tokens = Concat<axis = 1>(token, x)  placed = Add(tokens, table)  n = LayerNormalization(placed, gain)
            h = Reshape(n, heads)  t = Transpose<perm = [0, 2, 1, 3]>(h)  q = Reshape(t, folded)
            k = Transpose<perm = [0, 2, 1]>(q)  s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, q)
            u = Reshape(o, unfolded)  y = Gather<axis = 2>(u, zero)
        }""",
        {"token": noise(1, 1, 8), "table": noise(1, 6, 8), "gain": noise(8), "heads": [1, 6, 2, 4], "folded": [2, 6, 4]}
        | {"unfolded": [1, 2, 6, 4], "zero": 0},
    ),
    "resize": (
        'g (float[1, 2, 3, 3] x) => (y) { y = Resize<mode = "linear">(x, "", "", sizes) }',
        {"sizes": [1, 2, 5, 7]},
    ),
    "recurrent": (
        """g (float[1, 5, 3] x) => (y) {
            t = Transpose<perm = [1, 0, 2]>(x)  all = LSTM<hidden_size = 4, direction = "bidirectional">(t, w, r)
            u = Transpose<perm = [2, 0, 1, 3]>(all)  y = Reshape(u, rows)
        }""",
        {"w": noise(2, 16, 3), "r": noise(2, 16, 4), "rows": [1, 5, 8]},
    ),
    "best": (
        """g (float[1, 6, 4] x) => (y) {
            m = ReduceMax<keepdims = 0>(x, last)  v, i = TopK(m, two)  flat = Reshape(x, rows)  c = Gather(flat, i)
            y = CumSum(c, one)
        }""",
        {"last": [-1], "two": [2], "rows": [6, 4], "one": 1},
    ),
    "branch": (
        """g (float[1, 4] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (t) { t = Reshape(x, row) }, else_branch = b () => (e) { e = Identity(w) }>
        }""",
        {"row": [1, 4], "w": noise(1, 4)},
    ),
    "halves": (
        "g (float16[1, 4] x) => (y) { s = Sigmoid(x)  r = Reshape(s, cube)  y = Cast<to = 1>(r) }",
        {"cube": [1, 2, 2]},
    ),
    "tokens": ("g (int64[1, 4] x) => (y) { y = Gather(table, x) }", {"table": noise(10, 3)}),
    "one token": ("g (int64[1] x) => (y) { y = Gather(table, x) }", {"table": noise(10, 3)}),
}


def one_by_one(proto, x, *others):
    run = onnxruntime_runner(proto)
    return np.concatenate([run([sample[None], *others])[0] for sample in x])


@pytest.mark.parametrize("source", [lambda proto: proto, opsetc.read], ids=["file", "model"])
@pytest.mark.parametrize("batch", [8, "n", None])
def test_a_classifier(batch, source):
    model, x = opsetc.read(source(CLASSIFIER), {"x": (batch, 3, 6, 6)}), noise(8, 3, 6, 6)
    assert model.outputs[0].shape == (batch, 5) and model.tensors["f"].shape[1] == 8
    assert_close(opsetc.interpret(model, [x])["y"], one_by_one(CLASSIFIER, x))


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    proto = parse(LAYERS[name][0], **LAYERS[name][1])
    info, *flag = opsetc.read(proto).inputs
    module = opsetc.compile(proto, shapes={"x": ("n", *info.shape[1:])})
    for count in (1, 3):
        x, others = noise(count, *info.shape[1:], dtype=info.dtype.name), [np.array(count == 3)] * len(flag)
        assert_close(
            module.run([x, *others])["y"], one_by_one(proto, x, *others), "fast" if name == "halves" else "f32"
        )
    if "token" in name:
        with pytest.raises(opsetc.InputError, match="out of range"):
            module.run([np.concatenate([x, np.full_like(x[:1], 10)])])


@pytest.mark.parametrize(
    ("nodes", "node"),
    [
        ("y = Softmax<axis = 0>(x)", "y"),
        ("flat = Reshape(x, last)  y = Softmax(flat)", "y"),
        ("y = Gather(x, zero)", "y"),
        ("y = Concat<axis = 0>(x, x)", "y"),
        ("total = ReduceSum(x)  y = Div(x, total)", "total"),
        ("y = NonZero(x)", "y"),
    ],
)
def test_a_node_that_would_mix_the_samples_is_named(nodes, node):
    proto = parse(f"g (float[1, 6] x) => (y) {{ {nodes} }}", last=[-1], zero=0)
    with pytest.raises(opsetc.ModelError, match=f"node '{node}'.*the batch of 1 cannot be changed"):
        opsetc.read(proto, {"x": (4, 6)})


OPS = [
    "y = PRelu(t, slopes)",
    "y = InstanceNormalization(t, four, four)",
    "y = LpNormalization<axis = 1>(t)",
    "y = LRN<size = 3>(square)",
    "y = LogSoftmax<axis = 1>(t)",
    "y = Hardmax(t)",
    "y = Trilu(t)",
    "y = Tile(t, repeats)",
    'y = Pad<mode = "reflect">(t, pads)',
    "y = Pad(t, pads)",
    "y = ConvTranspose(t, filters)",
    "y = MaxPool<kernel_shape = [2]>(t)",
    "v, i = MaxPool<kernel_shape = [2]>(t)  y = Cast<to = 1>(i)",
    "y = SpaceToDepth<blocksize = 2>(square)",
    'y = Einsum<equation = "bij,bkj->bik">(t, t)',
    "u = Transpose<perm = [0, 2, 1]>(t)  y = MatMul(u, slopes)",
    "q = QuantizeLinear(t, four)  y = DequantizeLinear(q, four)",
    "i = ArgMax<axis = 2>(t)  y = GatherElements<axis = 2>(t, i)",
    "i = ArgMax<axis = 2>(t)  y = GatherND<batch_dims = 2>(t, i)",
    "i = ArgMax<axis = 2>(t)  v = ReduceMin(t, last)  y = ScatterElements<axis = 2>(t, i, v)",
    "i = ArgMax<axis = 2, keepdims = 0>(t)  y = OneHot(i, six, two)",
    "i = ArgMax<axis = 2, keepdims = 0>(t)  r = Reshape(t, last)  y = Gather(r, i)",
    "r = Reshape(t, rows)  u = Transpose(r)  m = MatMul(r, u)  y = Reshape(m, row)",
    "r = Reshape(t, rows)  m = ReduceMean(r, last)  d = Sub(r, m)  y = Reshape(d, row)",
]


@pytest.mark.parametrize("nodes", OPS)
def test_an_op_keeps_the_samples_apart(nodes):
    constants = {"slopes": noise(4, 1), "four": noise(4) ** 2 + 0.1, "filters": noise(4, 2, 3), "two": noise(2)}
    constants |= {"repeats": [1, 2, 1], "pads": [0, 0, 1, 0, 0, 2], "last": [-1], "six": 6}
    constants |= {"rows": [4, 6], "row": [1, -1], "image": [1, 2, 2, 6]}
    proto = parse(f"g (float[1, 4, 6] t) => (y) {{ square = Reshape(t, image)  {nodes} }}", **constants)
    x = noise(4, 4, 6)  # as many samples as channels, so that a confusion of the two is no error
    assert_close(opsetc.interpret(opsetc.read(proto, {"t": x.shape}), [x])["y"], one_by_one(proto, x))


def test_other_sizes_stay_fixed_or_dynamic():
    with pytest.raises(opsetc.ModelError, match="does not fit"):
        opsetc.read(CLASSIFIER, {"x": (8, 3, 7, 7)})
    model, x = opsetc.read(CLASSIFIER, {"x": (2, 3, "h", "w")}), noise(2, 3, 6, 6)
    assert model.inputs[0].shape == (2, 3, "h", "w")
    assert_close(opsetc.interpret(model, [x])["y"], one_by_one(CLASSIFIER, x))


def test_several_inputs():
    proto = parse(
        "g (float[1, 4] x, float[2, 1, 4] h, float[1, 4] shared) => (y) { a = Add(x, h)  y = Mul(a, shared) }"
    )
    x, h, shared = noise(3, 4), noise(2, 3, 4), noise(1, 4)
    model = opsetc.read(proto, {"x": (3, 4), "h": (2, 3, 4)})
    assert_close(opsetc.interpret(model, [x, h, shared])["y"], (x + h) * shared)
    with pytest.raises(opsetc.ModelError, match="must all get one batch"):
        opsetc.read(proto, {"x": (3, 4), "shared": (2, 4)})


@pytest.mark.parametrize("count", [2, 3])
def test_a_dynamic_size_that_happens_to_equal_the_batch_is_shared(count):
    proto = parse("g (float[1, 4] x, float[m, 4] texts) => (y) { y = Gemm<transB = 1>(x, texts) }")
    x, texts = noise(3, 4), noise(count, 4, seed=1)
    model = opsetc.read(proto, {"x": x.shape, "texts": texts.shape})
    assert [info.shape for info in model.inputs] == [x.shape, texts.shape]
    assert_close(opsetc.interpret(model, [x, texts])["y"], x @ texts.T)


@pytest.mark.parametrize("batch", [3, "n"])
@pytest.mark.parametrize("node", ["Mul", "Concat<axis = 1>"])
def test_a_dynamic_size_that_goes_with_the_batch_holds_it(node, batch):
    proto = parse(f"g (float[1, 4] x, float[m, 1] scale) => (y) {{ y = {node}(x, scale) }}")
    x, scale = noise(3, 4), noise(3, 1, seed=1)
    model = opsetc.read(proto, {"x": (batch, 4), "scale": (batch, 1)})
    assert_close(opsetc.interpret(model, [x, scale])["y"], x * scale if node == "Mul" else np.hstack([x, scale]))


def test_a_size_that_shapes_sets_to_one_is_no_batch_of_the_files():
    proto = parse("g (float[n, 4] a, float[n, 4] b) => (y) { s = Add(a, b)  y = Softmax<axis = 0>(s) }")
    model = opsetc.read(proto, {"a": (1, 4), "b": (None, 4)})
    assert_close(opsetc.interpret(model, [noise(1, 4), noise(1, 4)])["y"], np.ones((1, 4), "float32"))


@pytest.mark.parametrize("seed", range(40))
def test_random_rearrangements(seed):
    """Wherever reshapes and transposes put the batch, the result is each sample's own, or the node is named."""
    rng, nodes, constants, shape = random.Random(seed), [], {"row": [1, 24]}, [1, 2, 3, 4]
    for i in range(6):
        match rng.choice(["reshape", "reshape", "transpose", "transpose", "constant", "residual", "softmax"]):
            case "reshape":
                shape = constants[f"c{i}"] = rng.choice(
                    [[1, 24], [6, 4], [2, 1, 12], [4, 3, 2], [1, 1, 6, 4], [12, 2, 1]]
                )
                nodes.append(f"Reshape(t{i}, c{i})")
            case "transpose":
                order = rng.sample(range(len(shape)), len(shape))
                nodes.append(f"Transpose<perm = {order}>(t{i})")
                shape = [shape[axis] for axis in order]
            case "constant":
                constants[f"c{i}"] = noise(*(rng.choice([1, n]) for n in shape))
                nodes.append(f"Mul(t{i}, c{i})")
            case "residual":
                constants[f"c{i}"] = shape
                nodes.append(f"Sub(t{i}, r{i})  r{i} = Reshape(t0, c{i})")
            case "softmax":
                nodes.append(f"Softmax<axis = {rng.randrange(len(shape))}>(t{i})")
    text = "  ".join(f"t{i + 1} = {node}" for i, node in enumerate(nodes))
    proto = parse(
        f"g (float[1, 2, 3, 4] t0, float[1, 24] z) => (y) {{ {text}  f = Reshape(t6, row)  y = Add(z, f) }}",
        **constants,
    )
    x = noise(3, 2, 3, 4)
    try:
        model = opsetc.read(proto, {"t0": x.shape, "z": (3, 24)})
    except opsetc.ModelError as error:
        assert "(Softmax): the batch of 1 cannot be changed" in str(error)
    else:
        zeros = np.zeros((3, 24), "float32")
        assert_close(opsetc.interpret(model, [x, zeros])["y"], one_by_one(proto, x, zeros[:1]))


def test_ir(tmp_path):
    opsetc.read(CLASSIFIER).save(tmp_path / "one.xml")
    opsetc.read(tmp_path / "one.xml", {"x": (4, 3, 6, 6)}).save(tmp_path / "four.xml")
    x = noise(4, 3, 6, 6)
    assert_close(opsetc.interpret(tmp_path / "four.xml", [x])["y"], one_by_one(CLASSIFIER, x))


def test_tflite(tmp_path):
    net, out, x = Net(), Spec("float32"), noise(3, 2, 4)
    rows = net.op("RESHAPE", [net.input(x[:1]), net.constant([1, 8])], out, inner=True)
    net.op("FULLY_CONNECTED", [rows, net.constant(noise(5, 8)), None], out, "FullyConnected")
    module = opsetc.compile(net.save(tmp_path), shapes={"input_0": x.shape})
    assert_close(module.run([x]), [x.reshape(3, 8) @ noise(5, 8).T])


@needs_shared
def test_a_detector_lists_the_boxes_of_all_images():
    path = SHARED / "models/face-detection-retail-0004.xml"
    (image,), theirs = arrays_of(path, "in"), core().read_model(path)
    images = np.concatenate([image, image[..., ::-1]])
    theirs.reshape(images.shape)
    want = core().compile_model(theirs, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([images])[0][0, 0]
    (got,) = opsetc.interpret(opsetc.read(path, {theirs.input().any_name: images.shape}), [images]).values()
    assert got.shape[2:] == want.shape
    assert_close(got[0, 0][got[0, 0, :, 2] > 0.1], want[want[:, 2] > 0.1])
