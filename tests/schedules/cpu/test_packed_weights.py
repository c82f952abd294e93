"""Weights of 2 to 16 bits stay that small, and are multiplied as their format defines."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.dtypes import numpy_type
from opsetc.graph import constant
from opsetc.graph.nodes import quantized_constant
from opsetc.graph.quantized import QuantizedTensor
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.movement import concat
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import CPU_TARGETS, HOST, assert_close, check, model_of, needs_qemu, noise
from support.layers import candidate_modules, windows
from support.rough_data import assert_local, rough_inputs

FORMATS = [
    "float16",
    "bfloat16",
    "uint2",
    "int4",
    "uint4 with zero points",
    "nf4",
    "int8 by channel",
    "uint8 fractions",
]
formats, targets = st.sampled_from(FORMATS), st.sampled_from(CPU_TARGETS)
ARM = [pytest.param(name, marks=needs_qemu) for name in ("aarch64", "cortex-a76", "neoverse-v2")]


def compressed(format, shape, channel_axis, block=32):
    """A constant, and the floats that its format defines."""
    rng = np.random.default_rng(shape)
    if "float" in format:
        floats = (rng.standard_normal(shape) * 10.0 ** rng.integers(-6, 0, shape)).astype(numpy_type(format))
        return constant(floats.astype("float32")), floats.astype("float32")
    bits = int(format.split()[0][-1])
    codes = rng.integers(0, 2**bits, shape) - 2 ** (bits - 1) * format.startswith("int")
    blocks = [shape[i] if "channel" in format else block if i == channel_axis else 1 for i in range(len(shape))]
    blocks = [
        size if i >= channel_axis and (i == channel_axis or len(shape) > 2) else 1 for i, size in enumerate(blocks)
    ]
    counts = [-(-size // step) for size, step in zip(shape, blocks)]
    scales = rng.uniform(0.01, 0.03, counts).astype("float16" if bits == 2 else "float32").astype("float32")
    zero_points = (
        rng.integers(0, 2**bits, counts) * ("zero" in format) + 127.5 * ("fraction" in format) + 2 * (bits == 2)
    )
    levels = np.tanh(np.linspace(-2, 2, 16, dtype="float32")) if format == "nf4" else None
    of_block = np.ix_(*(np.arange(size) // step for size, step in zip(shape, blocks)))
    floats = ((codes if levels is None else levels[codes]) - zero_points[of_block]).astype("float32") * scales[of_block]
    codes = codes.astype("int8" if format.startswith("int") else "uint8")
    return quantized_constant(QuantizedTensor.of(codes, scales, zero_points, blocks, levels)), floats


def check_matmul(format, depth, columns, target):
    weights, floats = compressed(format, (depth, columns), 0)
    model = model_of(lambda x: MatMul()(x, weights), noise(1, 1, depth), shapes={0: [1, "rows", depth]})
    module = opsetc.compile(model, target)
    for rows in (0, 1, 3, 4, 29):
        for name, x in rough_inputs((1, rows, depth)) if rows else [("empty", noise(1, 0, depth))]:
            assert_local(module.run([x])["out0"], x, floats.T[None, :, :, None], [Window(rows, 1)], label=name)


@given(formats, st.sampled_from([(96, 70), (301, 333), (1700, 64)]), targets)
def test_matmul_of_any_number_of_rows(format, sizes, target):
    check_matmul(format, *sizes, target)


@pytest.mark.parametrize("target", [*CPU_TARGETS, ARM[0]])
@pytest.mark.parametrize("sizes", [(301, 1001), (3400, 90)])
def test_large_f32_weights_meet_any_number_of_rows(sizes, target):
    check_matmul("float32", *sizes, target)


@needs_qemu
@pytest.mark.parametrize("format", ["float16", "uint4 with zero points", "nf4"])
def test_matmul_on_arm(format):
    check_matmul(format, 264, 70, "aarch64")


@settings(max_examples=12)
@given(
    formats,
    windows(ranks=(1, 2), kernels=(1, 3, 5)),
    st.sampled_from([(1, 70, 100), (2, 48, 64), (1, 200, 160)]),
    targets,
)
def test_convolution(format, axes, sizes, target):
    weights, floats = compressed(format, (*sizes, *(axis.kernel for axis in axes)), 2)
    x = noise(2, *(axis.size for axis in axes), sizes[0] * sizes[2])
    model = model_of(lambda x: convolve(x, weights, axes), x)
    assert_local(opsetc.compile(model, target).run([x])["out0"], x, floats, axes)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_joined_inputs(algorithm):
    axes, (weights, floats) = [Window(13, 3, before=1, after=1)] * 2, compressed("int4", (1, 96, 107, 3, 3), 2)
    parts = noise(1, 13, 13, 100), noise(1, 13, 13, 7)
    parts[0][0, 3, 3] = 1e9
    (module,) = candidate_modules(model_of(lambda *x: convolve(concat(x, -1), weights, axes), *parts), algorithm)
    assert_local(module.run(parts)["out0"], np.concatenate(parts, -1), floats, axes)


@pytest.mark.skipif(HOST.lanes < 8, reason="skipping zeros needs AVX2")
def test_zero_skipping():
    (weights, floats), x = compressed("float16", (256, 384), 0), noise(90, 256)
    (module,) = candidate_modules(model_of(lambda x: MatMul()(Relu()(x), weights), x), "sparse")
    assert_close(module.run([x])["out0"], np.maximum(x, 0) @ floats)


@pytest.mark.parametrize(("format", "bits"), [*zip(FORMATS, [16, 16, 2.5, 5, 5.25, 5, 8, 9])])
def test_the_library_is_as_small_as_the_weights(tmp_path, format, bits):
    """A scale after the layer must not be folded into them."""
    weights, _ = compressed(format, (1024, 1024), 0)
    module = check(lambda x: MatMul()(x, weights) * noise(1024), noise(9, 1024), shapes={0: ["rows", 1024]})
    module.save(tmp_path / "net.so")
    assert (tmp_path / "net.so").stat().st_size < 1024 * 1024 * bits / 8 + 100_000


def test_layers_of_one_shape_in_different_formats():
    pairs, x = [compressed(format, (64, 80), 0) for format in FORMATS], noise(5, 64)
    check(lambda x: [MatMul()(x, weights) for weights, _ in pairs], x, want=[x @ floats for _, floats in pairs])


def matmul_n_bits(bits, block, has_zero_points, depth, columns, level):
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    arrays = {
        "codes": rng.integers(0, 256, (columns, blocks, block * bits // 8), "uint8"),
        "scales": rng.uniform(-0.03, 0.03, columns * blocks).astype("float32"),
    } | ({"zeros": rng.integers(0, 256, columns * -(-blocks * bits // 8), "uint8")} if has_zero_points else {})
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = onnx.helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **sizes)
    x, y = (
        onnx.helper.make_tensor_value_info(*port) for port in (("x", 1, [1, "n", depth]), ("y", 1, [1, "n", columns]))
    )
    graph = onnx.helper.make_graph(
        [node], "net", [x], [y], [onnx.numpy_helper.from_array(a, n) for n, a in arrays.items()]
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def check_rounded(layout, target):
    models = [matmul_n_bits(*layout, level) for level in (0, 4)]
    exact, theirs = (onnxruntime.InferenceSession(model.SerializeToString()) for model in models)
    module = opsetc.compile(models[1], target)
    for rows in (1, 2, 3, 14, 75):
        x = noise(1, rows, layout[3]) * 10 ** noise(1, rows, 1) * np.where(np.arange(layout[3]) % 50, 1, 30).astype("f")
        x[:, 2:3] = 0
        (want,), got = exact.run(None, {"x": x}), module.run([x])["y"]
        assert_close(got, opsetc.interpret(models[1], [x])["y"])
        if layout[0] != 2:  # for which ONNX Runtime does not round
            assert np.abs(got - want).max() <= 2 * np.abs(theirs.run(None, {"x": x})[0] - want).max()
    x[0, 5, 7] = np.nan
    assert np.isnan(module.run([x])["y"][0]).any(1).nonzero()[0].tolist() == [5]
    return module


@pytest.mark.parametrize("target", [*CPU_TARGETS, *ARM])
@pytest.mark.parametrize("layout", [(4, 32, False, 288, 100), (4, 128, True, 256, 37), (8, 16, True, 96, 64)], ids=str)
def test_activations_in_8_bits(layout, target):
    module = check_rounded(layout, target)
    if layout[0] == 4 and target != "aarch64":
        assert [x["algorithm"] for x in module.description["kernels"]] == ["int8_blocks"]


@pytest.mark.parametrize("layout", [(2, 32, False, 128, 40), (4, 256, False, 512, 16), (4, 32, True, 100, 50)], ids=str)
def test_other_blocks_of_activations(layout):
    check_rounded(layout, "host")


def test_ir_has_no_rounding_of_activations(tmp_path):
    opsetc.read(matmul_n_bits(4, 32, False, 64, 16, level=4)).save(path := tmp_path / "net.xml")
    exact, x = onnxruntime.InferenceSession(matmul_n_bits(4, 32, False, 64, 16, 0).SerializeToString()), noise(1, 3, 64)
    assert_close(opsetc.interpret(path, [x]), exact.run(None, {"x": x}))
