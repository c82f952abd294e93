"""Reductions over sets of axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsetc.dtypes import BOOLEAN, FLOATS, NUMBERS, Array, value_range
from opsetc.graph import Dim, TensorType, Value, dims, vector
from opsetc.graph.nodes import Assert
from opsetc.graph.tracing import keep
from opsetc.relay_ops.core.arithmetic import Abs, Divide, like, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.shapes import drop_axes
from opsetc.relay_ops.core.transcendental import Exp, Log, Sqrt
from opsetc.relay_ops.declaration import INTERNAL, Op, axis_mask, op, require_type
from opsetc.relay_ops.kernel import Fold, Index, Operand
from opsetc.relay_ops.kernel.fold import FoldKind


@op(INTERNAL, schedule="reduce")
class Reduce(Op):
    """Keeps the reduced axes, with size 1."""

    kind: FoldKind

    def infer(self, x: Value, axes: Value) -> TensorType:
        require_type(x, NUMBERS + BOOLEAN * (self.kind in ("max", "min")))
        return TensorType(
            [dims.select(flag, 1, n) for flag, n in zip(axis_mask(axes.ints(), x.rank), x.shape)], x.dtype
        )

    def compute(self, index: Index, out: TensorType, x: Operand, axes: Operand) -> Fold:
        reduced = axis_mask(axes.ints(), x.rank)
        extents = [dims.select(flag, size, 1) for flag, size in zip(reduced, x.shape)]
        along_rows = next((flag != 0 for flag, size in zip(reduced[::-1], x.shape[::-1]) if size != 1), False)
        return Fold(self.kind, extents, lambda position: x[[i + j for i, j in zip(index, position)]], along_rows)

    def reference(self, x: Array, axes: Array) -> Any:
        over = tuple({axis % x.ndim for axis in axes.flat})
        if self.kind in ("sum", "prod"):
            wide = "float64" if self.kind == "sum" and x.dtype.kind == "f" else x.dtype
            return getattr(np, self.kind)(x, over, wide, keepdims=True)
        return getattr(np, self.kind)(x, over, keepdims=True, initial=value_range(x.dtype.name)[self.kind == "min"])

    def propagate(self, *inputs: Value) -> Any:
        x, axes = inputs
        if x.symbolic is None or x.size == 0 or axes.constant is None:
            return None
        combine = {"sum": operator.add, "prod": operator.mul, "max": dims.maximum, "min": dims.minimum}[self.kind]
        elements = x.symbolic
        for axis in axes.constant.flat:
            elements = np.frompyfunc(combine, 2, 1).reduce(elements, axis, keepdims=True)
        return elements


def reduce(kind: FoldKind, x: Value, axes: Sequence[Dim], keep_dims: bool = False) -> Value:
    kept = Reduce(kind)(x, vector(list(axes))) if len(axes) and x.rank else x
    return kept if keep_dims else drop_axes(kept, axis_mask(axes, x.rank), len(axes))


@op(INTERNAL, schedule="extremes")
class Extremes(Op):
    """The least and the largest of all elements, which a template can find in one pass."""

    def expand(self, x: Value) -> tuple[Value, Value]:
        return reduce("min", x, range(x.rank)), reduce("max", x, range(x.rank))


def mean(x: Value, axes: Sequence[Dim], keep_dims: bool = False) -> Value:
    count = dims.product(dims.select(flag, size, 1) for flag, size in zip(axis_mask(axes, x.rank), x.shape))
    if x.dtype in FLOATS:
        return reduce("sum", x, axes, keep_dims) / count
    total = reduce("sum", cast(x, "uint64" if x.dtype == "uint64" else "int64"), axes, keep_dims)
    return cast(Divide(m_pythondiv=False)(total, like(total, dims.maximum(count, 1))), x.dtype)


def l2_norm(x: Value, axes: Sequence[Dim], keep_dims: bool = False) -> Value:
    real = x if x.dtype in FLOATS else cast(x, "float64")
    norm = Sqrt()(reduce("sum", real * real, axes, keep_dims))
    return norm if real is x else cast(norm + 0.5, x.dtype)


def log_sum_exp(x: Value, axes: Sequence[Dim], keep_dims: bool = False) -> Value:
    largest = reduce("max", x, axes, keep_dims=True)
    shift = where(Abs()(largest) < np.inf, largest, 0)  # infinity minus itself would be NaN
    kept = Log()(reduce("sum", Exp()(x - shift), axes, keep_dims=True)) + shift
    return kept if keep_dims else drop_axes(kept, axis_mask(axes, x.rank), len(axes))


def require_all(condition: Value, message: str) -> None:
    """End the run with `message` unless every element of a boolean tensor is true."""
    keep(Assert(message)(reduce("min", condition, range(condition.rank))))
