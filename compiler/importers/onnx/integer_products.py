"""Convolutions and matrix products of quantised tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsetc.dtypes import BYTES, INTEGERS, SMALL_FLOATS
from opsetc.graph import Value, constant, dims, require
from opsetc.importers.onnx.convolution import convolution_attributes, grouped_weights
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.relay_ops.conversion import cast
from opsetc.relay_ops.convolution import GroupConvolution
from opsetc.relay_ops.declaration import require_type, same_type
from opsetc.relay_ops.integer_convolution import convolve_integers
from opsetc.relay_ops.matmul import MatMul
from opsetc.relay_ops.movement import along_axis, pad, transpose
from opsetc.relay_ops.quantization import Quantize, saturate
from opsetc.relay_ops.reductions import reduce
from opsetc.relay_ops.shapes import reshape, unsqueeze
from opsetc.relay_ops.windows import Window, channels_first, channels_last


def _scalar(x: Value, what: str) -> Value:
    require(dims.equal(x.size, 1), f"{what} must be one number, but is {x}")
    return reshape(x, [])


def _centred(x: Value, zero_point: Value | None, dtype: str) -> Value:
    if zero_point is None:
        return cast(x, dtype)
    same_type(x, zero_point)
    return cast(x, dtype) - cast(zero_point, dtype)


def _centred_weights(weights: Value, zero_point: Value | None) -> Value:
    """In 8 bits if they are known to fit."""
    require_type(weights, BYTES, "the weights")
    if weights.dtype == "int8" and (zero_point is None or (zero_point.foldable and not zero_point.array().any())):
        return weights
    centred = _centred(weights, zero_point, "int16")
    fits = centred.foldable and np.array_equal(centred.array().astype("int8"), centred.array())
    return cast(centred, "int8") if fits else centred


def _convolve(x: Value, weights: Value, axes: Sequence[Window], zero_point: Value | None) -> Value:
    """With channels last. A zero point that arrives at run time is taken out of the sums afterwards."""
    require_type(x, BYTES)
    zero_point = _scalar(zero_point, "the input's zero point") if zero_point else constant(0, x.dtype)
    same_type(x, zero_point)
    if zero_point.foldable:
        return convolve_integers(x, weights, axes, int(zero_point.array()))
    x = pad(x, [0, *(axis.before for axis in axes), 0], [0, *(axis.after for axis in axes), 0], zero_point)
    axes = [replace(axis, size=size, before=0, after=0) for axis, size in zip(axes, x.shape[1:])]
    totals = reduce("sum", cast(weights, "int32"), range(2, weights.rank))
    return convolve_integers(x, weights, axes, 0) - reshape(totals, [totals.size]) * cast(zero_point, "int32")


def _integer_conv(node: OnnxNode, x: Value, weights: Value, x_zero: Value | None, w_zero: Value | None) -> Value:
    axes = GroupConvolution(**convolution_attributes(node, x, weights)).windows(x, weights.shape[2:])
    centred = _centred_weights(weights, w_zero and along_axis(w_zero, 0, weights.rank))
    return _convolve(channels_last(x), grouped_weights(node, centred), axes, x_zero)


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
    scales = (_scalar(x_scale, "x_scale"), reshape(w_scale, [w_scale.size]), _scalar(y_scale, "y_scale"))
    return channels_first(_requantized(total + bias if bias else total, scales, _scalar(y_zero, "y_zero_point")))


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
    if not (a.dtype in BYTES and b.dtype in BYTES and a.rank >= 1 and b.rank == 2) or (a_zero and a_zero.rank):
        dtype = "int32" if a.dtype in INTEGERS and b.dtype in INTEGERS else "float32"
        return MatMul()(_centred(a, a_zero, dtype), _centred(b, b_zero, dtype))
    rows, (depth, columns) = dims.product(a.shape[:-1]), b.shape
    weights = reshape(transpose(_centred_weights(b, b_zero), [1, 0]), [1, columns, depth, 1])
    total = _convolve(reshape(a, [1, rows, a.shape[-1]]), weights, [Window(rows, 1)], a_zero)
    return reshape(total, [*a.shape[:-1], columns])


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
