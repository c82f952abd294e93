"""The matmul whose activations may be rounded to 8 bits, as models with quantised weights can ask."""

from __future__ import annotations

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import TensorType, Value, dims
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type
from opsetc.relay_ops.kernel import Code, Expr, Tensor, let, lift, maths, maximum, minimum, select

LARGEST_STEP = 127


def rounded_to_steps(x: Expr, largest: Expr) -> Expr:
    return let(largest / LARGEST_STEP, lambda step: maths.round_half_even(x / select(step == 0, 1.0, step)) * step)


@op(INTERNAL)
class RoundBlocks(Op):
    """Rounds each `block` along the last axis to whole steps of its largest magnitude over 127."""

    block: int
    takes_any_values = True

    def infer(self, x: Value) -> TensorType:
        require_type(x, ["float32"])
        return x.type

    def program(self, code: Code, outputs: list[Tensor], x: Tensor) -> None:
        rows, length = dims.product(x.shape[:-1]), x.shape[-1]
        source, target = (tensor.view([rows, length]) for tensor in (x, outputs[0]))
        for row, block in code.parallel_grid(rows, dims.ceildiv(length, self.block)):
            first = code.let(block * self.block)
            end, largest = code.let(minimum(first + self.block, lift(length))), code.variable(0.0)
            for i in code.loop(first, end):
                largest.set(maximum(largest, maths.absolute(source[row, i])))
            for i in code.loop(first, end):
                target[row, i] = rounded_to_steps(source[row, i], largest)

    def reference(self, x: Array) -> Array:
        if not x.size:
            return x
        largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], self.block), -1)
        step = (largest / np.float32(LARGEST_STEP)).repeat(self.block, -1)[..., : x.shape[-1]]
        return np.asarray(np.rint(x / np.where(step == 0, 1, step)) * step)


@op(INTERNAL, schedule="rounded_matmul")
class RoundedMatMul(Op):
    block: int
    is_rounded: bool = False  # `x` holds the values of an i8 already, so its step is 1

    def expand(self, x: Value, weights: Value) -> Value:
        return BatchMatMul()(x if self.is_rounded else RoundBlocks(self.block)(x), weights)
