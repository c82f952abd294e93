"""The convolution of 8-bit tensors, with exact 32-bit sums, and the algebra of zero points around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsetc.dtypes import BYTES, Array, value_range
from opsetc.graph import TensorType, Value, constant, require
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import pad
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.windows import Window, pads_of
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type, same_type
from opsetc.relay_ops.kernel import Fold, Index, Operand


@op(INTERNAL, schedule="integer_convolution")
class IntegerConv(Conv):
    """The i32 sum of (x - zero_point) * weights, laid out as for `Conv`. Padding holds the zero point.

    The weights' own zero point has been subtracted already, which is why they may need 16 bits.
    """

    zero_point: int = 0

    @property
    def pad_value(self) -> int:
        return self.zero_point

    def infer(self, x: Value, weights: Value, pads: Value) -> TensorType:
        require_type(x, BYTES)
        require_type(weights, ("int8", "int16"), "the weights")
        low, high = value_range(x.dtype)
        require(low <= self.zero_point <= high, f"the zero point {self.zero_point} is out of range for {x}")
        return super().infer(Value(TensorType(x.shape, "int32")), Value(TensorType(weights.shape, "int32")), pads)

    def compute(self, index: Index, out: TensorType, x: Operand, weights: Operand, pads: Operand) -> Fold:
        return super().compute(index, out, _widened(x, self.zero_point), _widened(weights, 0), pads)

    def reference(self, x: Array, weights: Array, pads: Array) -> Array:
        # These sums are exact in f64, for which NumPy has a fast matrix product.
        total = super().reference(x.astype("float64") - self.zero_point, weights.astype("float64"), pads)
        return total.astype("int64").astype("int32")

    def largest_sum(self, x: Value, weights: Array) -> int:
        """The greatest magnitude that any input of that type can give."""
        return largest_sum(x.dtype, self.zero_point, weights, 2)


def largest_sum(dtype: str, zero_point: int, weights: Array, first_axis: int = 1) -> int:
    """The greatest magnitude of a sum of (x - zero_point) * weights over the axes from `first_axis` on."""
    low, high = (int(end) - zero_point for end in value_range(dtype))
    within = tuple(range(first_axis, weights.ndim))
    positive, negative = (part(weights, 0).sum(within, "int64") for part in (np.maximum, np.minimum))
    return int(np.abs([high * positive + low * negative, low * positive + high * negative]).max(initial=0))


def _widened(x: Operand, zero_point: int) -> Operand:
    return Operand(TensorType(x.shape, "int32"), None, lambda index: x[index].astype("int32") - zero_point)


def centred(x: Value, zero_point: Value | None, dtype: str) -> Value:
    """`x` minus its zero point, in a type that holds the difference."""
    if zero_point is None:
        return cast(x, dtype)
    same_type(x, zero_point)
    return cast(x, dtype) - cast(zero_point, dtype)


def centred_weights(weights: Value, zero_points: Value | None) -> Value:
    """Bytes minus zero points that broadcast to them, as `IntegerConv` takes its weights."""
    require_type(weights, BYTES, "the weights")
    if weights.dtype == "int8" and (zero_points is None or (zero_points.foldable and not zero_points.array().any())):
        return weights
    return in_bytes_if_possible(centred(weights, zero_points, "int16"))


def in_bytes_if_possible(weights: Value) -> Value:
    """16-bit weights as 8-bit ones, if they are known to fit."""
    fits = weights.foldable and np.array_equal(weights.array().astype("int8"), weights.array())
    return cast(weights, "int8") if fits else weights


def convolve_integers(x: Value, weights: Value, axes: Sequence[Window], zero_point: int | Value) -> Value:
    """The sums of (x - zero_point) * weights. A zero point that depends on the run may differ between samples."""
    if isinstance(zero_point, Value):
        if not (zero_point.foldable and zero_point.size == 1):
            return _convolve_and_correct(x, weights, axes, zero_point)
        zero_point = int(zero_point.array().item())
    strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
    return IntegerConv(strides, dilations, zero_point)(x, weights, pads_of(axes))


def _convolve_and_correct(x: Value, weights: Value, axes: Sequence[Window], zero_point: Value) -> Value:
    """The zero point is written into the padding, and its share is taken off the sums."""
    before, after = [0, *(axis.before for axis in axes), 0], [0, *(axis.after for axis in axes), 0]
    wide = cast(zero_point, "int32")
    if zero_point.size == 1:
        x = pad(x, before, after, cast(zero_point, x.dtype))
    elif any(amount != 0 for amount in before + after):  # a pad has only one value to fill with
        x = cast(pad(cast(x, "int32") - wide, before, after) + wide, x.dtype)
    axes = [replace(axis, size=size, before=0, after=0) for axis, size in zip(axes, x.shape[1:])]
    totals = reduce("sum", cast(weights, "int32"), range(2, weights.rank))
    return convolve_integers(x, weights, axes, 0) - reshape(totals, [totals.size]) * wide


def multiply_integers(rows: Value, weights: Value, zero_point: int | Value) -> Value:
    """[rows, depth] times the transpose of [columns, depth], as [1, rows, columns].

    The leading axis stays so that element-wise ops on the result still run in the convolution's kernel.
    """
    x, kernel = reshape(rows, [1, *rows.shape]), reshape(weights, [1, *weights.shape, 1])
    return convolve_integers(x, kernel, [Window(rows.shape[0], 1)], zero_point)


@op(INTERNAL, schedule="byte_matmul")
class ByteMatMul(Op):
    """`BatchMatMul` of u8 by i8, with i32 sums."""

    def expand(self, a: Value, b: Value) -> Value:
        return BatchMatMul()(cast(a, "int32"), cast(b, "int32"))


def multiply_bytes(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """(a - a_zero) times (b - b_zero), for operands that need not be constant. The zero points broadcast to them."""

    def moved(x: Value, zero_point: Value | None, dtype: str) -> tuple[Value, Value]:
        same_type(x, zero_point or x)
        shift = 0 if x.dtype == dtype else 128 if dtype == "uint8" else -128
        wide = cast(zero_point, "int32") + shift if zero_point else constant(shift, "int32")
        return cast(cast(x, "int32") + shift, dtype) if shift else x, wide

    def is_zero(x: Value) -> bool:
        return x.foldable and not x.array().any()

    (a, a_zero), (b, b_zero) = moved(a, a_zero, "uint8"), moved(b, b_zero, "int8")
    total = ByteMatMul()(a, b)
    if not is_zero(a_zero):
        total -= a_zero * (reduce("sum", cast(b, "int32"), [-2], keep_dims=True) - b_zero * b.shape[-2])
    if not is_zero(b_zero):
        total -= reduce("sum", cast(a, "int32"), [-1], keep_dims=True) * b_zero
    return total
