"""The probabilities of classes, from those of each class against each other one."""

from __future__ import annotations

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import TensorType, Value
from opsetc.relay_ops.declaration import INTERNAL, Op, op
from opsetc.relay_ops.kernel import Code, Tensor, maths

# LIBSVM stops this early, so a more exact solution would give other probabilities than the model's.
MOST_SWEEPS, TOLERANCE = 100, 0.005


@op(INTERNAL)
class MinimiseOnSimplex(Op):
    """For each matrix Q, the p with a sum of 1 that minimises p Q p, by Wu, Lin and Weng's coordinate descent."""

    takes_any_values = True

    def infer(self, matrices: Value) -> TensorType:
        return TensorType(matrices.shape[:2], matrices.dtype)

    def program(self, code: Code, outputs: list[Tensor], matrices: Tensor) -> None:
        size = int(matrices.shape[1])
        for row in code.parallel(matrices.shape[0]):
            q, p, slopes = matrices.at(row), outputs[0].at(row), code.scratch([size], matrices.dtype)
            for i in code.loop(size):
                p[i] = 1 / size
            for _ in code.loop(MOST_SWEEPS):
                level, is_settled = code.variable(0, p.dtype), code.variable(True)
                for i in code.loop(size):
                    slope = code.variable(0, p.dtype)
                    for j in code.loop(size):
                        slope.set(slope + q[i, j] * p[j])
                    slopes[i] = slope
                    level.set(level + p[i] * slope)
                for i in code.loop(size):
                    is_settled.set(is_settled & (maths.absolute(slopes[i] - level) < TOLERANCE / size))
                with code.when(is_settled):
                    code.break_loop()
                for i in code.loop(size):
                    move = code.let((level - slopes[i]) / q[i, i])
                    shrink = code.let(1 / (1 + move))
                    level.set((level + move * (move * q[i, i] + 2 * slopes[i])) * shrink * shrink)
                    p[i] = p[i] + move
                    for j in code.loop(size):
                        slopes[j] = (slopes[j] + move * q[i, j]) * shrink
                        p[j] = p[j] * shrink

    def reference(self, matrices: Array) -> Array:
        size = matrices.shape[1]
        p = np.full(matrices.shape[:2], 1 / size)

        def excess() -> Array:
            slopes = np.einsum("nij,nj->ni", matrices, p)
            return np.asarray(slopes - (p * slopes).sum(1, keepdims=True))

        for _ in range(MOST_SWEEPS):
            is_moving = np.abs(excess()).max(1) >= TOLERANCE / size
            if not is_moving.any():
                break
            for i in range(size):
                p[:, i] -= np.where(is_moving, excess()[:, i] / matrices[:, i, i], 0)
                p /= p.sum(1, keepdims=True)
        return np.where(np.isnan(excess()), np.nan, p)
