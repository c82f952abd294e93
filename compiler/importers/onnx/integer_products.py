"""Convolutions and matrix products of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.dtypes import BYTES, INTEGERS, SMALL_FLOATS
from opsetc.graph import Value, constant, dims
from opsetc.importers.onnx.convolution import convolution_attributes, grouped_weights
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.integer_convolution import (
    centred,
    centred_weights,
    convolve_integers,
    multiply_bytes,
    multiply_integers,
)
from opsetc.relay_ops.core.movement import along_axis, transpose
from opsetc.relay_ops.core.quantization import Quantize, saturate
from opsetc.relay_ops.core.shapes import as_scalar, reshape, unsqueeze
from opsetc.relay_ops.core.windows import channels_first, channels_last
from opsetc.relay_ops.declaration import require_type, same_type
from opsetc.relay_ops.opset.convolution.dense import GroupConvolution
from opsetc.relay_ops.opset.matrix.matmul import MatMul


def _input_zero_point(x: Value, zero_point: Value | None) -> Value | int:
    require_type(x, BYTES)
    if zero_point is None:
        return 0
    same_type(x, zero_point)
    return as_scalar(zero_point, "the input's zero point")


def _integer_conv(node: OnnxNode, x: Value, weights: Value, x_zero: Value | None, w_zero: Value | None) -> Value:
    axes = GroupConvolution(**convolution_attributes(node, x, weights)).windows(x, weights.shape[2:])
    kernel = grouped_weights(node, centred_weights(weights, w_zero and along_axis(w_zero, 0, weights.rank)))
    return convolve_integers(channels_last(x), kernel, axes, _input_zero_point(x, x_zero))


@converts("ConvInteger", since=10)
def conv_integer(
    node: OnnxNode, x: Value, weights: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    return channels_first(_integer_conv(node, x, weights, x_zero, w_zero))


def _requantized(total: Value, scales: Sequence[Value], zero_point: Value) -> Value:
    left, right, result = (cast(scale, "float32") for scale in scales)
    real = cast(total, "float32") * (left * right / result)
    if zero_point.dtype in SMALL_FLOATS:
        return saturate(real + cast(zero_point, "float32"), zero_point.dtype)
    return Quantize()(real, constant(1.0), zero_point)


@converts("QLinearConv", since=10)
def qlinear_conv(
    node: OnnxNode,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
) -> Value:
    total = _integer_conv(node, x, weights, x_zero, w_zero)
    scales = (as_scalar(x_scale, "x_scale"), reshape(w_scale, [w_scale.size]), as_scalar(y_scale, "y_scale"))
    return channels_first(_requantized(total + bias if bias else total, scales, as_scalar(y_zero, "y_zero_point")))


def _per_row(parameter: Value) -> Value:
    """A list has one number for each row."""
    return (
        reshape(parameter, []) if parameter.size == 1 else unsqueeze(parameter, 1) if parameter.rank == 1 else parameter
    )


def _per_column(parameter: Value) -> Value:
    return reshape(parameter, []) if parameter.size == 1 else parameter


@converts("MatMulInteger", since=10)
def matmul_integer(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = a_zero and _per_row(a_zero), b_zero and _per_column(b_zero)
    is_matrices = a.dtype in BYTES and b.dtype in BYTES and min(a.rank, b.rank) >= 2
    is_level = all(not x or x.rank < -axis or x.shape[axis] == 1 for x, axis in ((a_zero, -1), (b_zero, -2)))
    if is_matrices and is_level and (b.rank > 2 or not b.foldable or (a_zero and a_zero.rank)):
        return multiply_bytes(a, b, a_zero, b_zero)
    if not (a.dtype in BYTES and b.dtype in BYTES and a.rank >= 1 and b.rank == 2) or (a_zero and a_zero.rank):
        dtype = "int32" if a.dtype in INTEGERS and b.dtype in INTEGERS else "float32"
        return MatMul()(centred(a, a_zero, dtype), centred(b, b_zero, dtype))
    rows, weights = reshape(a, [dims.product(a.shape[:-1]), a.shape[-1]]), transpose(centred_weights(b, b_zero), [1, 0])
    return reshape(multiply_integers(rows, weights, _input_zero_point(a, a_zero)), [*a.shape[:-1], b.shape[1]])


@converts("QLinearMatMul", since=10)
def qlinear_matmul(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    scales = (_per_row(a_scale), _per_column(b_scale), _per_row(y_scale))
    return _requantized(matmul_integer(node, a, b, a_zero, b_zero), scales, _per_row(y_zero))
