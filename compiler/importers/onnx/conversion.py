"""Casts and linear quantisation."""

from __future__ import annotations

import math

from opsetc.dtypes import FLOATS, HALF_FLOATS, SMALL_FLOATS, SMALL_INTEGERS, short_name, value_range
from opsetc.graph import Value, constant, dims, require
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.relay_ops.core.arithmetic import Abs, IsNaN, at_least, at_most, clip, equal, like, where
from opsetc.relay_ops.core.conversion import Convert, Reinterpret, cast, narrowed, widened
from opsetc.relay_ops.core.movement import along_axis, arange, take
from opsetc.relay_ops.core.quantization import Dequantize, DequantizeBlocks, Quantize, saturate
from opsetc.relay_ops.core.reductions import Extremes
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import positive_axis, same_type
from opsetc.relay_ops.kernel.minifloats import POWERS_OF_TWO


@converts("Cast", since=6)
def cast_to(node: OnnxNode, x: Value) -> Value:
    return _converted(node, x, node.type_attr("to"))


@converts("CastLike")
def cast_like(node: OnnxNode, x: Value, target: Value) -> Value:
    return _converted(node, x, target.dtype)


@converts("BitCast")
def bit_cast(node: OnnxNode, x: Value) -> Value:
    return Reinterpret(node.type_attr("to"))(x)


def _converted(node: OnnxNode, x: Value, dtype: str) -> Value:
    if x.dtype == dtype and dtype not in HALF_FLOATS:  # a computed f16 or bf16 is still to be rounded
        return x
    if dtype in SMALL_INTEGERS and x.dtype in FLOATS:  # out of range is undefined; ONNX's reference gives 0
        low, high = value_range(dtype)
        x = where((x > low - 1) & (x < high + 1), x, 0)
    if dtype not in SMALL_FLOATS:
        return Convert(dtype)(x)
    x, saturates = cast(x, "float32"), node.bool_attr("saturate", True)
    if dtype == POWERS_OF_TWO:
        return _power_of_two(x, node.choice_attr("round_mode", "up", "down", "nearest"), saturates)
    if saturates and dtype.endswith("fnuz") and node.opset < 24:  # until then, infinities did not saturate
        x = where(equal(Abs()(x), math.inf), math.nan, x)
    return saturate(x, dtype) if saturates else cast(x, dtype)


def _power_of_two(x: Value, round_mode: str, saturates: bool) -> Value:
    lowest, highest, nan = 2.0**-127, 2.0**127, 255
    magnitude, unit = Abs()(x), 2**52  # in f64, even the lowest is a normal number
    bits = Reinterpret("int64")(cast(clip(magnitude, lowest, highest), "float64"))
    code = (bits + {"up": unit - 1, "down": 0, "nearest": unit // 2}[round_mode]) // unit - (1023 - 127)
    is_nan = IsNaN()(x) if saturates else ~((magnitude >= lowest) & (magnitude <= highest))
    return Reinterpret(POWERS_OF_TWO)(cast(where(is_nan, nan, code), "uint8"))


def _block(node: OnnxNode, x: Value) -> tuple[int, ...]:
    axis = positive_axis(node.int_attr("axis", 1), x.rank)
    return tuple(node.int_attr("block_size") if i == axis else 1 for i in range(x.rank))


def _spread(node: OnnxNode, x: Value, parameter: Value) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return reshape(parameter, [])
    axis, block = positive_axis(node.int_attr("axis", 1), x.rank), node.int_attr("block_size", 0)
    require(block >= 0, f"the block size {block} is negative")
    expected = [x.shape[axis]]
    if block:
        expected = [dims.ceildiv(size, block) if i == axis else size for i, size in enumerate(x.shape)]
    fits = parameter.rank == len(expected) and dims.all_of(*map(dims.equal, parameter.shape, expected))
    require(fits, f"the scale and zero point of {x} must have the shape {expected}, but one is {parameter}")
    return take(parameter, arange(x.shape[axis]) // block, axis) if block else along_axis(parameter, axis, x.rank)


@converts("QuantizeLinear")
def quantize_linear(node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.type_attr("output_dtype", zero_point.dtype if zero_point else "uint8")
    zero_point = _spread(node, x, zero_point) if zero_point else constant(0, dtype)
    require(zero_point.dtype == dtype, f"the zero point is {zero_point}, but the output type is {short_name(dtype)}")
    precision = node.type_attr("precision", scale.dtype if scale.dtype in HALF_FLOATS else "float32")
    x, scale = cast(x, precision), _spread(node, x, cast(scale, precision))
    if precision in HALF_FLOATS or dtype in SMALL_FLOATS:
        x = widened(Convert(precision)(x / scale))
        scale = like(x, 1)
    if dtype in SMALL_FLOATS:
        is_shifted = not zero_point.foldable or zero_point.array().astype("float32").any()
        return _converted(node, x + cast(zero_point, x.dtype) if is_shifted else x, dtype)
    if dtype in SMALL_INTEGERS:
        return saturate(Quantize()(x, scale, cast(zero_point, "int8")), dtype)
    return Quantize()(x, scale, zero_point)


@converts("DequantizeLinear")
def dequantize_linear(node: OnnxNode, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.type_attr("output_dtype", "float32" if scale.dtype == POWERS_OF_TWO else scale.dtype)
    scale, zero_point = cast(scale, "float32"), zero_point or constant(0, x.dtype)
    if same_type(x, zero_point) in SMALL_FLOATS:
        steps = cast(x, "float32") - cast(_spread(node, x, zero_point), "float32")
        return narrowed(steps * _spread(node, x, scale), dtype)
    if x.dtype in SMALL_INTEGERS:
        x, zero_point = cast(x, "int8"), cast(zero_point, "int8")
    if node.int_attr("block_size", 0) > 0 and scale.size != 1:
        zero_point = reshape(zero_point, []) if zero_point.size == 1 else zero_point
        return narrowed(DequantizeBlocks(_block(node, x))(x, scale, zero_point), dtype)
    return narrowed(Dequantize()(x, _spread(node, x, scale), _spread(node, x, zero_point)), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: OnnxNode, x: Value) -> list[Value]:
    least, largest = Extremes().apply(x)
    low, high = at_most(least, 0), at_least(largest, 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = Quantize()(-low, scale, constant(0, "uint8"))
    return [Quantize()(x, scale, zero_point), scale, zero_point]
