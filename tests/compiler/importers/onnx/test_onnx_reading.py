"""Reading ONNX files: inputs, stored tensors, node order, custom ops, bad files, and the backend."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import opsetc
from opsetc import onnx_backend
from opsetc.relay_ops import declaration
from support import assert_close, noise
from support.onnx_oracle import check_with_onnxruntime, parse, runners

WEIGHTS = noise(3, 400)


def layer(inputs="float[n, 3] x"):
    return parse(f"g ({inputs}) => (float[n, 400] y) {{ h = MatMul(x, w) y = Relu(h) }}", w=WEIGHTS)


def refusal(model, match):
    with pytest.raises(opsetc.ModelError, match=match):
        opsetc.read(model)


def test_sizes_of_one_name_that_a_node_needs_equal_must_agree_and_are_fixed_together():
    model = parse("g (float[n, 2] a, float[n, 2] b) => (float[n, 4] y) { y = Concat<axis = 1>(a, b) }")
    assert [x.shape for x in opsetc.read(model, {"a": (5, 2)}).inputs] == [(5, 2), (5, 2)]
    for run in runners(model):
        with pytest.raises(opsetc.Error, match="'b'"):
            run([noise(3, 2), noise(4, 2)])


@pytest.mark.parametrize("names", [["?", "?"], ["None", "None"], ["side", "side"]])
def test_placeholders_and_names_reused_in_one_tensor_claim_nothing(names):
    model = parse("g (float[1, 1] a, float[1, 1] b) => (float[?, ?] y) { y = MatMul(a, b) }")
    for info in model.graph.input:
        for dim, name in zip(info.type.tensor_type.shape.dim, names):
            dim.dim_param = name
    check_with_onnxruntime(model, [noise(2, 3), noise(3, 4)])


def test_an_input_of_unknown_rank_needs_a_shape():
    refusal(layer("float[] x"), "input 'x': its rank is unknown; give its shape")
    assert opsetc.read(layer("float[] x"), {"x": ("rows", 3)}).outputs[0].shape == ("rows", 400)


def test_inputs_and_constants_may_be_outputs():
    check_with_onnxruntime(parse("g (float[3] x) => (float[3] x, float[3, 400] w) {}", w=WEIGHTS), [noise(3)])


def test_nodes_may_come_in_any_order():
    model = parse(
        """g (float[3] x, bool c) => (float[3] y) {
            y = If(c) <then_branch = a () => (float[3] t) { t = Abs(late) }, else_branch = b () => (float[3] e) {
                e = Neg(inner)
                inner = Exp(late)
            }>
            late = Relu(early)
            early = Neg(x)
        }"""
    )
    assert_close(opsetc.interpret(model, [noise(3), np.False_])["y"], -np.exp(np.maximum(-noise(3), 0)))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("y = Relu(nowhere)", r"node 'y' \(Relu\): nothing defines the value 'nowhere'"),
        ("z = Relu(x)", "nothing defines the value 'y'"),
        ("y = Relu(x, x)", "takes at most 1 inputs"),
        ("y = Add(x)", "its input 'B' is missing"),
        ('y = Concat<axis = 0>(x, "", x)', "its input 'inputs' is missing"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Relu<slope = 1>(x)", "no attribute 'slope' in opset 21"),
        ("y = Flatten<axis = 1.0>(x)", "'axis' must have the type int"),
        ("y = Flatten<axis = 3>(x)", r"axis 3 is out of range for f32\[3\]"),
        ("y, extra = Relu(x)", "output 'extra'"),
        ('s = Constant<value_string = "a">() y = Neg(s)', "STRING is not supported"),
        ("y = com.microsoft.Gelu<approximate = 1>(x)", "'approximate'.* not supported"),
    ],
)
def test_malformed_graphs(nodes, message):
    refusal(parse(f"g (float[3] x) => (float[3] y) {{ {nodes} }}"), message)


def test_opsets_that_are_too_old_or_too_new():
    text = "g (float[3, 3] x, float[3] b) => (float[3, 3] y) { y = Add<broadcast = 1, axis = 0>(x, b) }"
    refusal(parse(text, opset=6), "opset 6")
    refusal(parse(text, opset=999), "opset 999 of ONNX is unknown")


def test_unsupported_ops_are_listed_together():
    model = parse(
        """g (float[3] x, bool c) => (float[3] y) {
            p = Frobnicate(x)
            q = Frobnicate(p)
            y = If(c) <
                then_branch = a () => (float[3] t) { t = local.Standardize(q) },
                else_branch = b () => (float[3] q) {}>
        }"""
    )
    refusal(model, r"unsupported ops: Frobnicate \(nodes 'p', 'q'\); local.Standardize \(node 't'\)")


def test_a_custom_node_stands_for_the_op_that_the_user_declared(monkeypatch):
    monkeypatch.setattr(declaration, "_registry", dict(declaration.registry()))

    @declaration.op(declaration.INTERNAL)
    class ScaleAndShift(declaration.Op):
        scale: float
        shifts: tuple[int, ...] = (0,)

        def expand(self, x):
            return x * self.scale + list(self.shifts)

    def call(attributes):
        return parse(f"g (float[2] x) => (float[2] y) {{ y = local.ScaleAndShift{attributes}(x) }}")

    for run in runners(call("<scale = 0.5, shifts = [1, 2]>")):
        assert_close(run([noise(2)])["y"], noise(2) / 2 + np.float32([1, 2]))
    refusal(call(""), "attribute 'scale' is missing")
    refusal(call("<scale = 1.0, other = 1>"), "no attribute 'other'")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_initializers(indices):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    stored = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    model.graph.sparse_initializer.append(stored)
    check_with_onnxruntime(model, [noise(2, 3)])
    model.graph.sparse_initializer[0].dims[1] = 2
    refusal(model, "'w' has bad indices")


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weights lie beside it, in weights.bin."""
    (tmp_path / "folder").mkdir()
    onnx.save(layer(), tmp_path / "folder/net.onnx", save_as_external_data=True, location="weights.bin")
    return tmp_path / "folder/net.onnx"


def test_external_data(external):
    assert_close(opsetc.interpret(external, [noise(2, 3)])["y"], np.maximum(noise(2, 3) @ WEIGHTS, 0))
    refusal(onnx.load(external, load_external_data=False), "read the model from its path")
    weights = external.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:-1])
    refusal(external, "tensor 'w': the file 'weights.bin' is too short")
    weights.unlink()
    refusal(external, "no such file")


def test_external_data_of_packed_types(tmp_path):
    levels = np.array([-8, 7, 3], ml_dtypes.int4)
    model = parse("g () => (float[3] y) { y = Cast<to = 1>(w) }", w=levels)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(opsetc.interpret(tmp_path / "net.onnx")["y"], np.float32([-8, 7, 3]))


@pytest.mark.parametrize(
    "way", ["../weights.bin", "{}/weights.bin", "link.bin", "up/weights.bin", "aside/../weights.bin"]
)
def test_external_data_never_comes_from_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    (tmp_path / "other").mkdir()
    external.with_name("up").symlink_to(tmp_path)
    external.with_name("aside").symlink_to(tmp_path / "other")
    model = onnx.load(external, load_external_data=False)
    (location,) = (entry for entry in model.graph.initializer[0].external_data if entry.key == "location")
    location.value = way.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    refusal(external, "outside the model's folder")


def test_a_hugging_face_cache_is_read_through_its_links(external, tmp_path):
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(external.parent.iterdir())):
        file.rename(file.with_name(f"blob{number}"))
        (snapshot / file.name).symlink_to(f"../../folder/blob{number}")
    assert_close(opsetc.interpret(snapshot / "net.onnx", [noise(2, 3)])["y"], np.maximum(noise(2, 3) @ WEIGHTS, 0))
    (snapshot / "weights.bin").resolve().rename(tmp_path / "secret")
    (snapshot / "weights.bin").unlink()
    (snapshot / "weights.bin").symlink_to(tmp_path / "secret")
    refusal(snapshot / "net.onnx", "behind a symbolic link; copy the file in")


def test_an_op_without_a_schema_names_its_missing_input():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.FusedMatMul(x) }")
    refusal(model, "its input 'b' is missing")


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("int32[2] x", "Selu(x)", "needs floats"),
        ("float[2] x, int64[200] axes", "Unsqueeze(x, axes)", "201 axes; the limit is 32"),
        ("float[2] x, int64[1000] shape", "Expand(x, shape)", "1000 sizes or axes arrive at run time"),
        ("float[2] x", "com.microsoft.Attention(x, x)", "must have 3 axes"),
    ],
)
def test_operands_that_do_not_fit_are_explained(inputs, node, message):
    refusal(parse(f"g ({inputs}) => (float[] y) {{ y = {node} }}"), message)


def test_stored_data_must_fit_its_shape():
    model = layer()
    model.graph.initializer[0].dims[1] = 401
    refusal(model, r"tensor 'w': the data is not that of f32\[3,401\]")


SAMPLE = parse(
    """g (float[n, 2, 4, 4] x, bool c) => (float[?, ?] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        b = MaxPool<kernel_shape = [2, 2]>(a)
        r = Reshape(b, shape)
        y = If(c) <then_branch = p () => (float[] t) { t = Softmax(r) }, else_branch = q () => (float[] e) {
            e = Pad<mode = "edge">(r, pads)
        }>
    }""",
    w=noise(1, 2, 2, 2),
    shape=[0, -1],
    pads=[0, 1, 0, 1],
).SerializeToString()


def test_truncated_and_foreign_files(tmp_path):
    path = tmp_path / "net.onnx"
    graph_end = SAMPLE.index(b"com.microsoft") - 10
    for content in [*(SAMPLE[:end] for end in range(1, graph_end)), b"<html></html>", b"PK\x03\x04" + bytes(99)]:
        path.write_bytes(content)
        refusal(path, "net.onnx: .*(not an? .*ONNX model|truncated)")


@settings(max_examples=500)
@given(st.dictionaries(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255), min_size=1, max_size=2))
def test_a_damaged_file_is_read_or_refused(tmp_path, damage):
    path = tmp_path / "net.onnx"
    path.write_bytes(bytes(damage.get(position, byte) for position, byte in enumerate(SAMPLE)))
    try:
        assert opsetc.read(path).outputs
    except opsetc.ModelError as error:
        assert str(error).startswith(f"{path}: ")


def test_reading_and_interpreting_do_not_import_tvm(external):
    script = "import opsetc, numpy, sys; opsetc.interpret(sys.argv[1], [numpy.ones((1, 3), 'f')]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, external], text=True).split()
    assert "onnx" in modules and "tvm" not in modules


def test_backend():
    x = noise(2, 3)
    want = np.maximum(x @ WEIGHTS, 0)
    prepared = onnx_backend.prepare(layer(), threads=1)
    for inputs in (x, [x], {"x": x}):
        assert_close(prepared.run(inputs)[0], want)
    assert_close(onnx_backend.run_model(layer(), [x])["y"], want)
    assert_close(onnx_backend.run_node(helper.make_node("Neg", ["a"], ["b"]), [x])[0], -x)
    assert onnx_backend.is_compatible(layer()) and not onnx_backend.is_compatible(layer("float[] x"))
    with pytest.raises(opsetc.Error, match="CUDA"):
        onnx_backend.prepare(layer(), "CUDA")
