"""Compressed models of every format give libraries as small as their files, and the results of their own runtimes."""

import numpy as np
import openvino
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, int2, int4, uint4
from openvino import opset13

import opsetc
from opsetc.graph import constant
from opsetc.graph.nodes import quantized_constant
from opsetc.graph.quantized import NF4, QuantizedTensor
from opsetc.relay_ops.core.movement import take, transpose
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import CPU_TARGETS, assert_close, model_of, needs_qemu, noise
from support.litert_oracle import Net, Spec
from support.onnx_oracle import check_with_onnxruntime, parse

f32 = np.float32
ROWS, DEPTH = 2048, 512
CODE_BYTES = 100_000  # a fifth of the smallest weights here
IDS = np.int64([[0, ROWS - 1, 17], [-1, 1030, 17]])


def integers(low, high, *shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def assert_small(module, tmp_path, model_bytes):
    module.save(tmp_path / "net.so")
    assert (tmp_path / "net.so").stat().st_size < 1.1 * model_bytes + CODE_BYTES


def random_table(rng, kind, shape):
    """A constant, and its floats by the definition."""
    if kind in ("float32", "float16", "bfloat16"):
        floats = f32((noise(*shape) * 10.0 ** rng.integers(-7, 1, shape)).astype(kind))
        return constant(floats), floats
    bits = int(kind[-1])
    block = [rng.choice([1, 1, 1, 9, shape[0]]), *(rng.choice([1, 8, 12, 16, 32, size]) for size in shape[1:])]
    counts = [-(-size // step) for size, step in zip(shape, block)]
    codes = rng.integers(0, 2**bits, shape) - 2 ** (bits - 1) * kind.startswith("int")
    scales = f32(rng.uniform(-0.1, 0.1, counts).astype(rng.choice(["float16", "float32"])))
    zero_points = f32(rng.integers(0, rng.choice([1, 4]), counts) + rng.choice([0, 1, 0.5]))
    levels = NF4 if kind == "nf4" else None
    blocks = np.ix_(*(np.arange(size) // step for size, step in zip(shape, block)))
    floats = (f32(codes if levels is None else levels[codes]) - zero_points[blocks]) * scales[blocks]
    return quantized_constant(QuantizedTensor.of(codes, scales, zero_points, block, levels)), floats


def check_gather(seed, kind, shape, axis, is_tied, target):
    table, floats = random_table(np.random.default_rng(seed), kind, shape)
    count, is_tied = shape[axis], is_tied and len(shape) == 2

    def build(ids, x):
        return [take(table, ids, axis), *([MatMul()(x, transpose(table, [1, 0]))] if is_tied else [])]

    ids, x = np.int32([[0, count - 1, -count, 5], [-1, count, -count - 1, 2**31 - 1]]), noise(5, shape[-1])
    module = opsetc.compile(model_of(build, ids, x, shapes={0: ["n", 4], 1: ["m", shape[-1]]}), target)
    padded = np.concatenate([floats, 0 * floats.take([0], axis)], axis)
    want = padded.take(np.where((ids >= -count) & (ids < count), ids % count, count), axis)
    for rows in (0, 2, 5):
        got = list(module.run([ids[:rows], x[:rows]]).values())
        np.testing.assert_array_equal(got[0], want.take(range(min(rows, 2)), axis), strict=True)
        if is_tied:
            assert_close(got[1], x[:rows] @ floats.T)


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["uint4", "int4", "nf4", "uint2", "int8", "uint8", "float16", "bfloat16", "float32"]),
    st.sampled_from([(520, 64), (333, 101), (900, 49), (7000, 5), (40, 30, 32)]),
    st.sampled_from([0, 0, 0, 1]),
    st.booleans(),
    st.sampled_from(CPU_TARGETS),
)
def test_gathers_give_the_floats_of_their_table(seed, kind, shape, axis, is_tied, target):
    check_gather(seed, kind, shape, axis, is_tied, target)


@needs_qemu
@pytest.mark.parametrize(("kind", "is_tied"), [("uint2", False), ("nf4", True), ("float16", False)])
def test_gathers_on_arm(kind, is_tied):
    check_gather(1, kind, (333, 101), 0, is_tied, "aarch64")


def check_onnx(tmp_path, body, **constants):
    text = f"net (int64[b, n] ids, float[m, {DEPTH}] x) => (float y) {{ {body} }}"
    proto = parse(text, 25, **constants)
    runs = [IDS, noise(40, DEPTH)], [IDS[:1, :1], noise(1, DEPTH)]
    assert_small(check_with_onnxruntime(proto, *runs), tmp_path, proto.ByteSize())


READERS = {
    "gather": "y = Gather(w, ids)",
    "matmul": "t = Transpose(w) y = MatMul(x, t)",
    "tied": "rows = Gather(w, ids) t = Transpose(w) y = MatMul(rows, t)",
}
readers = pytest.mark.parametrize("reader", READERS)


@readers
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, f32])
def test_onnx_floats(tmp_path, dtype, reader):
    check_onnx(tmp_path, f"w = Cast<to = 1>(stored) {READERS[reader]}", stored=noise(ROWS, DEPTH).astype(dtype))


def test_onnx_tied_weights_of_an_f16_model(tmp_path):
    text = f"net (int64[b, n] ids) => (float16 y) {{ {READERS['tied']} }}"
    proto = parse(text, w=integers(-1, 2, ROWS, DEPTH, dtype="float16"))  # the sums are exact
    assert_small(check_with_onnxruntime(proto, [IDS]), tmp_path, proto.ByteSize())


@pytest.mark.parametrize(
    "body",
    [
        "count = Shape<end = 1>(x) rows = Slice(w, zero, count) y = Add(x, rows)",
        "mean = ReduceMean(x, zero) y = Add(mean, w)",
        "y = Gather<axis = 1>(w, few)",
    ],
    ids=["sliced", "added", "columns"],
)
def test_onnx_position_tables(tmp_path, body):
    body = f"w = Cast<to = 1>(stored) few = Mod(ids, seven) {body}"
    check_onnx(tmp_path, body, stored=np.float16(noise(ROWS, DEPTH)), zero=[0], seven=7)


@readers
@pytest.mark.parametrize(
    ("dtype", "attributes", "counts"),
    [
        (int2, "axis = 1, block_size = 32", (ROWS, DEPTH // 32)),
        (uint4, "axis = 1, block_size = 64", (ROWS, DEPTH // 64)),
        (int4, "axis = 0", (ROWS,)),
        (np.int8, "axis = 0", (ROWS,)),
    ],
)
def test_onnx_dequantize_linear(tmp_path, dtype, attributes, counts, reader):
    codes, zeros = integers(0, 256, ROWS, DEPTH, dtype=dtype), integers(0, 2, *counts, dtype=dtype)
    body = f"w = DequantizeLinear<{attributes}>(codes, scales, zeros) {READERS[reader]}"
    check_onnx(tmp_path, body, codes=codes, scales=noise(*counts), zeros=zeros)


def test_onnx_table_with_a_scale_for_each_column(tmp_path):
    body = "w = DequantizeLinear(codes, scales) y = Gather(w, ids)"
    check_onnx(tmp_path, body, codes=integers(-8, 8, ROWS, DEPTH, dtype=int4), scales=noise(DEPTH))


def test_onnx_dynamic_quantisation(tmp_path):
    body = """q, step, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, codes, zero)
        real = Cast<to = 1>(sums) y = Mul(real, step)"""
    check_onnx(tmp_path, body, codes=integers(-64, 64, DEPTH, ROWS, dtype="int8"))


N_BITS = f"com.microsoft.MatMulNBits<K = {DEPTH}, N = {ROWS}, bits = 4, block_size = 32>"


def test_onnx_table_tied_to_matmul_n_bits(tmp_path):
    body = f"""table = Reshape(codes, shape)
        rows = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, scales)
        y = {N_BITS}(rows, codes, scales)"""
    codes = integers(0, 256, ROWS, DEPTH // 32, 16)
    check_onnx(tmp_path, body, codes=codes, scales=noise(ROWS, DEPTH // 32), shape=[ROWS, -1])


def test_onnx_matmul_n_bits_of_f16(tmp_path):
    scales, x = (
        np.float16(2.0 ** integers(0, 2, ROWS, DEPTH // 32)),
        np.float16(np.eye(9, DEPTH) - np.eye(9, DEPTH, 40)),
    )
    text = f"net (float16[m, {DEPTH}] x) => (float16 y) {{ y = {N_BITS}(x, codes, scales) }}"
    proto = parse(text, codes=integers(0, 256, ROWS, DEPTH // 32, 16), scales=scales)
    assert_small(check_with_onnxruntime(proto, [x], [x[:1]]), tmp_path, proto.ByteSize())


@pytest.mark.parametrize(("kind", "columns", "block"), [(0, ROWS, 64), (1, ROWS, 128), (1, 3, 16)])
def test_onnx_matmul_bnb4(tmp_path, kind, columns, block):
    body = f"y = com.microsoft.MatMulBnb4<K = {DEPTH}, N = {columns}, block_size = {block}, quant_type = {kind}>"
    codes, scales = integers(0, 256, columns * DEPTH // 2), noise(columns * DEPTH // block)
    check_onnx(tmp_path, f"{body}(x, codes, scales)", codes=codes, scales=scales)


@pytest.mark.parametrize(("depth", "columns"), [(37, 5), (96, 70)])
def test_blocks_of_matmul_bnb4_run_across_rows(depth, columns):
    text = f"""net (float[m, {depth}] x) => (float y) {{
        y = com.microsoft.MatMulBnb4<K = {depth}, N = {columns}, block_size = 64, quant_type = 1>(x, codes, scales)
    }}"""
    proto = parse(text, codes=integers(0, 256, -(-depth * columns // 2)), scales=noise(-(-depth * columns // 64)))
    check_with_onnxruntime(proto, [noise(7, depth)])


def test_onnx_branches_share_their_weights(tmp_path):
    text = f"""net (float[150, {DEPTH}] many, float[1, {DEPTH}] one, bool c) => (float y) {{
        y = If<
            then_branch = a () => (float u) {{ u = MatMul(many, w) }},
            else_branch = b () => (float v) {{ v = MatMul(one, w) }}
        >(c)
    }}"""
    proto, inputs = parse(text, w=noise(DEPTH, ROWS)), [noise(150, DEPTH), noise(1, DEPTH)]
    assert_small(check_with_onnxruntime(proto, [*inputs, True], [*inputs, False]), tmp_path, proto.ByteSize())


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("kind", "wide"), [("f16", "f32"), ("u8", "f16"), ("u4", "f16"), ("u4", "f32"), ("i4", "f16"), ("nf4", "f16")]
)
def test_ir(tmp_path, kind, wide, is_tied):
    """The scales are powers of two, since OpenVINO may or may not round their products to f16."""
    groups, wide = DEPTH // 64, getattr(openvino.Type, wide)
    if kind == "f16":
        weights = opset13.constant(np.float16(noise(ROWS, DEPTH)))
    else:
        stored = openvino.Tensor(getattr(openvino.Type, kind), [ROWS, groups, 64])
        raw = stored.data.view("uint8")
        raw[...] = integers(0, 256, *raw.shape)
        steps = opset13.convert(opset13.constant(stored), wide)
        if kind.startswith("u"):
            zeros = opset13.constant(integers(0, 16, ROWS, groups, 1), getattr(openvino.Type, kind))
            steps -= opset13.convert(zeros, wide)
        scales = opset13.constant(f32(0.5 ** integers(0, 5, ROWS, groups, 1)), wide)
        weights = opset13.reshape(steps * scales, [ROWS, DEPTH], False)
    weights, ids = opset13.convert(weights, f32), opset13.parameter([-1, 3], np.int64)
    y = opset13.gather(weights, ids, 0)
    y = opset13.matmul(y, weights, False, True) if is_tied else y
    openvino.save_model(openvino.Model([y], [ids]), path := tmp_path / "net.xml", compress_to_fp16=False)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    want, module = openvino.Core().compile_model(path, "CPU", exact)([IDS])[0], opsetc.compile(path)
    if kind == "nf4":  # OpenVINO leaves out the model's conversion of the levels to f16
        np.testing.assert_allclose(*module.run([IDS]).values(), want, rtol=0, atol=2**-10 * np.abs(want).max())
    else:
        assert_close(*module.run([IDS]).values(), want)
    assert_small(module, tmp_path, (tmp_path / "net.bin").stat().st_size)


def tflite_weights(net, kind, rows=ROWS):
    if kind == "float16":
        return net.op(
            "DEQUANTIZE", [net.constant(np.float16(noise(rows, DEPTH)))], Spec(shape=(rows, DEPTH)), inner=True
        )
    reach = 127 if kind == "int8" else 8
    codes = integers(-reach, reach, rows, DEPTH, dtype="int8")
    weights = net.constant(codes, (abs(noise(rows)) / 50, 0, 0))
    tensor = net.graph.tensors[weights]
    if kind != "int8":
        tensor.type, nibbles = schema.TensorType.INT4, codes.view("uint8").ravel() & 15
        net.model.buffers[tensor.buffer].data = nibbles[::2] | nibbles[1::2] << 4
    if kind == "blocks":
        tensor.quantization, details = schema.QuantizationParametersT(), schema.BlockwiseQuantizationT()
        details.scales = net.constant(np.float16(noise(rows, DEPTH // 32) / 50))
        details.zeroPoints, details.blockSize = -1, 32
        tensor.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        tensor.quantization.details = details
    return weights


@pytest.mark.parametrize("reader", ["gather", "matmul", "asymmetric matmul", "both"])
@pytest.mark.parametrize("kind", ["float16", "int8", "int4", "blocks"])
def test_tflite(tmp_path, kind, reader):
    # Only LiteRT's optimised kernel multiplies by blocks.
    net = Net(kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES) if kind == "blocks" else Net()
    weights = tflite_weights(net, kind)
    if reader in ("gather", "both"):
        net.op("EMBEDDING_LOOKUP", [net.input(np.int32([0, ROWS - 1, 17])), weights], Spec())
    if reader != "gather":
        x = net.input(np.stack([*noise(8, DEPTH), np.zeros(DEPTH, f32), np.maximum(noise(DEPTH), 0)]))
        options = {"asymmetric_quantize_inputs": reader == "asymmetric matmul"}
        net.op("FULLY_CONNECTED", [x, weights, net.constant(noise(ROWS))], Spec(), "FullyConnected", **options)
    net.check(tmp_path)
    assert_small(opsetc.compile(net.save(tmp_path)), tmp_path, len(net.content()))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("blockSize", 0, r"not made of blocks of \(1, 0\)"),
        ("blockSize", 64, "each need a constant scale"),
        ("scales", 99, "no tensor 99"),
        ("zeroPoints", 1, "a whole zero point"),
        ("blockSize", 32, "input 0 cannot be block-wise"),
    ],
)
def test_tflite_s_bad_blocks(tmp_path, field, value, message):
    net = Net()
    weights = tflite_weights(net, "blocks", 2)
    setattr(net.graph.tensors[weights].quantization.details, field, value)
    net.op("TRANSPOSE", [weights, net.constant([1, 0])], Spec("int8"))
    with pytest.raises(opsetc.ModelError, match=message):
        opsetc.read(net.save(tmp_path))
