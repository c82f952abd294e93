"""The convolution of 8-bit tensors, with exact 32-bit sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opsetc.dtypes import BYTES, Array, value_range
from opsetc.graph import TensorType, Value, require
from opsetc.relay_ops.convolution import Conv
from opsetc.relay_ops.declaration import INTERNAL, op, require_type
from opsetc.relay_ops.kernel import Fold, Index, Operand
from opsetc.relay_ops.shapes import reshape
from opsetc.relay_ops.windows import Window, pads_of


@op(INTERNAL, schedule="integer_convolution")
class IntegerConv(Conv):
    """The i32 sum of (x - zero_point) * weights, laid out as for `Conv`. Padding holds the zero point.

    The weights' own zero point has been subtracted already, which is why they may need 16 bits.
    """

    zero_point: int = 0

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
        low, high = (int(end) - self.zero_point for end in value_range(x.dtype))
        within = tuple(range(2, weights.ndim))
        positive, negative = (part(weights, 0).sum(within, "int64") for part in (np.maximum, np.minimum))
        return int(np.abs([high * positive + low * negative, low * positive + high * negative]).max(initial=0))


def _widened(x: Operand, zero_point: int) -> Operand:
    return Operand(TensorType(x.shape, "int32"), None, lambda index: x[index].astype("int32") - zero_point)


def convolve_integers(x: Value, weights: Value, axes: Sequence[Window], zero_point: int) -> Value:
    strides, dilations = tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes)
    return IntegerConv(strides, dilations, zero_point)(x, weights, pads_of(axes))


def multiply_integers(rows: Value, weights: Value, zero_point: int) -> Value:
    """[rows, depth] times the transpose of [columns, depth], as [1, rows, columns].

    The leading axis stays so that element-wise ops on the result still run in the convolution's kernel.
    """
    x, kernel = reshape(rows, [1, *rows.shape]), reshape(weights, [1, *weights.shape, 1])
    return convolve_integers(x, kernel, [Window(rows.shape[0], 1)], zero_point)
