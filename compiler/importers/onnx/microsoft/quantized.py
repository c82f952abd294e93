"""Quantised ops: each dequantises its operands, applies a standard op, and quantises the result."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.dtypes import SMALL_FLOATS, SMALL_INTEGERS
from opsetc.errors import ModelError
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.graph.quantized import NF4
from opsetc.importers.onnx.microsoft import converts_contrib
from opsetc.importers.onnx.microsoft.fused import embed_layer_normalization, plus
from opsetc.importers.onnx.node import OnnxNode
from opsetc.relay_ops.core.conversion import cast, narrowed, widened
from opsetc.relay_ops.core.movement import move_axis, narrow, take, transpose
from opsetc.relay_ops.core.quantization import DequantizeBlocks, DequantizeBytes, unpacked
from opsetc.relay_ops.core.rounded_matmul import RoundedMatMul
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import positive_axis

_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_BNB_LEVELS = {0: (*_FP4_MAGNITUDES, *(-float(x) for x in _FP4_MAGNITUDES)), 1: tuple(NF4.tolist())}  # by quant_type
_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def _real(node: OnnxNode, x: Value, scale: Value, zero: Value | None) -> Value:
    return node.standard("DequantizeLinear", x, scale, zero)


def _quantised(node: OnnxNode, y: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    return node.standard("QuantizeLinear", y, scale, zero or constant(0, dtype))


@converts_contrib("QuantizeLinear", "DequantizeLinear")
def same_as_standard(node: OnnxNode, x: Value, scale: Value, zero: Value | None) -> Value:
    return node.standard(node.op_type, x, scale, zero, **node.passed_on("axis"))


@converts_contrib("QLinearAdd", "QLinearMul")
def binary(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None,
) -> Value:
    operands = _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero)
    return _quantised(node, node.standard(node.op_type.removeprefix("QLinear"), *operands), scale, zero, a.dtype)


@converts_contrib("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool")
def unary(node: OnnxNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None) -> Value:
    channels = -1 if node.bool_attr("channels_last") else None
    real = _real(node, x, x_scale, x_zero)
    real = move_axis(real, channels, 1) if channels else real
    y = node.standard(node.op_type.removeprefix("QLinear"), real, **node.passed_on("alpha", *_POOLING))
    return _quantised(node, move_axis(y, 1, channels) if channels else y, scale, zero, x.dtype)


@converts_contrib("QLinearSoftmax")
def softmax(node: OnnxNode, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value) -> Value:
    real, axis = _real(node, x, x_scale, x_zero), positive_axis(node.int_attr("axis", -1), x.rank)
    if node.int_attr("opset") < 13:
        real = reshape(real, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return _quantised(node, reshape(node.standard("Softmax", real, axis=axis), x.shape), scale, zero, x.dtype)


@converts_contrib("QLinearConcat")
def concat(node: OnnxNode, scale: Value, zero: Value, *triples: Value) -> Value:
    require(len(triples) % 3 == 0, "each tensor must come with a scale and a zero point")
    parts = [_real(node, *triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return _quantised(node, node.standard("Concat", *parts, axis=node.int_attr("axis")), scale, zero, zero.dtype)


@converts_contrib("QLinearWhere")
def choice(
    node: OnnxNode,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    operands = _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero)
    return _quantised(node, node.standard("Where", condition, *operands), scale, zero, a.dtype)


@converts_contrib("QEmbedLayerNormalization")
def embeddings(node: OnnxNode, ids: Value, segment_ids: Value | None, *others: Value | None) -> list[Value]:
    """After the ids come five tensors of codes, the mask, their five scales and their five zero points."""
    require(len(others) == 16, f"takes 18 inputs, got {2 + len(others)}")
    words, positions, segments, scale, shift = (
        x and step and _real(node, x, step, zero) for x, step, zero in zip(others[:5], others[6:11], others[11:])
    )
    if not (words and positions and scale and shift):
        raise ModelError("only the segments and the mask may be missing")
    return embed_layer_normalization(node, ids, segment_ids, words, positions, segments, scale, shift, others[5], None)


@converts_contrib("QGemm")
def gemm(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None,
    scale: Value | None,
    zero: Value | None,
) -> Value:
    a, b = (transpose(x, [1, 0]) if node.bool_attr(name) else x for x, name in ((a, "transA"), (b, "transB")))
    sums = plus(node.standard("MatMulInteger", a, b, a_zero, b_zero), bias)
    y = cast(sums, "float32") * (a_scale * b_scale * node.float_attr("alpha", 1.0))
    return _quantised(node, y, scale, zero, a.dtype) if scale else y


@converts_contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: OnnxNode,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    sums = cast(node.standard("MatMulInteger", a, b, a_zero, b_zero), "float32")
    return narrowed(plus(sums * (widened(a_scale) * widened(b_scale)), bias and widened(bias)), a_scale.dtype)


@converts_contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: OnnxNode, x: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Value:
    a, a_scale, a_zero = node.scope.standard("DynamicQuantizeLinear", x, outputs=3)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _first(x: Value, count: Dim) -> Value:
    """The last axis without its padding."""
    require(x.shape[-1] >= count, f"needs {count} codes in a row, but has {x.shape[-1]}")
    return x if x.shape[-1] == count else narrow(x, -1, 0, count)


def _codes(packed: Value, bits: int, shape: Sequence[Dim]) -> Value:
    """Each row of `shape` starts at a new byte."""
    rows = reshape(packed, [dims.product(shape[:-1]), -1])
    return reshape(_first(cast(unpacked(rows, bits), "uint8"), shape[-1]), shape)


@converts_contrib("MatMulNBits")
def matmul_n_bits(
    node: OnnxNode, x: Value, packed: Value, scales: Value, zeros: Value | None, order: Value | None, bias: Value | None
) -> Value:
    may_round = node.int_attr("accuracy_level", 0) == 4 and x.rank > 1  # the other levels permit f16 or bf16
    bits, block, depth, width = node.int_attr("bits", 4), *map(node.int_attr, ("block_size", "K", "N"))
    require(bits in (2, 4, 8), f"weights of {bits} bits are not supported")
    require(order is None and not node.bool_attr("weight_prepacked"), "reordered weights are not supported")
    require(min(block, depth, width) > 0, "block_size, K and N must be positive")
    blocks = -(-depth // block)
    scales = reshape(widened(scales), [width, blocks])
    if zeros is None:
        zeros = constant(2 ** (bits - 1), "uint8")
    elif zeros.dtype == "uint8":
        zeros = _codes(zeros, bits, [width, blocks])
    else:
        zeros = reshape(cast(zeros, scales.dtype), scales.shape)
    rows = DequantizeBytes(bits, (1, block))(reshape(packed, [width, -1]), scales, zeros)
    matrix = transpose(_first(rows, depth), [1, 0])
    product = RoundedMatMul(block)(widened(x), matrix) if may_round else node.standard("MatMul", widened(x), matrix)
    return narrowed(plus(product, bias and widened(bias)), x.dtype)


@converts_contrib("MatMulBnb4")
def matmul_bnb4(node: OnnxNode, x: Value, packed: Value, scales: Value) -> Value:
    """The blocks run on from one row to the next, and the first code of a byte is in its high half."""
    kind, block, depth, width = map(node.int_attr, ("quant_type", "block_size", "K", "N"))
    node.int_attr("training_mode", 0)  # it changes only which ops ONNX Runtime's optimiser may recompute
    require(kind in _BNB_LEVELS, f"quant_type must be 0 for FP4 or 1 for NF4, not {kind}")
    require(min(block, depth, width) > 0, "block_size, K and N must be positive")
    packed, scales = reshape(packed, [-1]), reshape(widened(scales), [-1])
    flat = DequantizeBytes(4, (block,), _BNB_LEVELS[kind])(packed * 16 + packed // 16, scales, constant(0, "float32"))
    rows = reshape(_first(flat, width * depth), [width, depth])
    matrix = transpose(rows, [1, 0]) if node.int_attr("transB", 1) else rows
    return narrowed(node.standard("MatMul", widened(x), matrix), x.dtype)


@converts_contrib("GatherBlockQuantized")
def gather_block_quantized(node: OnnxNode, table: Value, indices: Value, scales: Value, zeros: Value | None) -> Value:
    """Unlike Gather, it gives zeros for an index out of range."""
    bits, size = node.int_attr("bits", 4), node.int_attr("block_size", 128)
    gathered = positive_axis(node.int_attr("gather_axis", 0), table.rank)
    blocked = positive_axis(node.int_attr("quantize_axis", 1), table.rank)
    require(table.is_static and scales.rank == table.rank, f"the scales {scales} do not fit the table {table}")
    require(size > 0 or (size == 0 and table.dtype in SMALL_FLOATS), "block_size must be positive")
    require(not zeros or zeros.dtype == table.dtype, f"the zero points must have the type of the table {table}")
    shape = [*map(int, table.shape)]
    if table.dtype == "uint8":
        require(bits in (2, 4, 8), f"a table of {bits} bits is not supported")
        require(bits == 8 or blocked == table.rank - 1, "a table in packed bytes must be quantised on its last axis")
        shape[-1] *= 8 // bits
        zeros = _codes(zeros, bits, scales.shape) if zeros else constant(2 ** (bits - 1), "uint8")
    elif table.dtype in SMALL_INTEGERS:
        table, zeros = cast(table, "int8"), cast(zeros, "int8") if zeros else constant(0, "int8")
    else:
        require(
            table.dtype in SMALL_FLOATS and not zeros, f"a table of {table} is not supported, or has no zero points"
        )
        zeros = constant(0, "float32")
    block = [max(length, 1) if count == 1 else 1 for length, count in zip(shape, scales.shape)]
    block[blocked] = size or block[blocked]
    dequantize = DequantizeBytes(bits, tuple(block)) if table.dtype == "uint8" else DequantizeBlocks(tuple(block))
    return narrowed(take(dequantize(table, widened(scales), zeros), indices, gathered), scales.dtype)
