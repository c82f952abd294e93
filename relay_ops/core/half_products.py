"""The products of an f16 or bf16 model, for a device that is faster with their operands rounded to that type."""

from __future__ import annotations

from typing import Any

from opsetc.dtypes import Array
from opsetc.graph import TensorType, Value
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.declaration import INTERNAL, op, require_type


def _as_f32(x: Value, rounds_to: str) -> Value:
    require_type(x, ["float32", rounds_to])
    return Value(TensorType(x.shape, "float32"))


@op(INTERNAL, schedule="half_convolution")
class HalfConv(Conv):
    """`Conv` in f32, whose kernel may round both operands to `rounds_to`. The input may be of that type already."""

    rounds_to: str = "float16"
    widens_halves = False

    def infer(self, x: Value, weights: Value, pads: Value) -> TensorType:
        return super().infer(_as_f32(x, self.rounds_to), weights, pads)

    def reference(self, x: Array, weights: Array, pads: Array) -> Array:
        return super().reference(x.astype("float32"), weights, pads)


@op(INTERNAL, schedule="half_matmul")
class HalfMatMul(BatchMatMul):
    """The same for `BatchMatMul`."""

    rounds_to: str = "float16"
    widens_halves = False

    def infer(self, a: Value, b: Value) -> TensorType:
        return super().infer(_as_f32(a, self.rounds_to), b)

    def reference(self, a: Array, b: Array) -> Any:
        return super().reference(a.astype("float32"), b)
