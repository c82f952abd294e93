"""Weights in each packed format, and the checks of matmuls on them that serve any target."""

import numpy as np
import onnx
import onnxruntime

import opsetc
from opsetc.dtypes import numpy_type
from opsetc.graph import constant
from opsetc.graph.nodes import quantized_constant
from opsetc.graph.quantized import QuantizedTensor
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import assert_close, model_of, noise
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


def check_matmul(format, depth, columns, target, block=32, counts=(0, 1, 3, 4, 29)):
    weights, floats = compressed(format, (depth, columns), 0, block)
    model = model_of(lambda x: MatMul()(x, weights), noise(1, 1, depth), shapes={0: [1, "rows", depth]})
    module = opsetc.compile(model, target)
    for rows in counts:
        for name, x in rough_inputs((1, rows, depth)) if rows else [("empty", noise(1, 0, depth))]:
            assert_local(module.run([x])["out0"], x, floats.T[None, :, :, None], [Window(rows, 1)], label=name)
    return module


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
