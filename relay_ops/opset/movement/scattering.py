"""Ops that write updates into a copy of a tensor. Updates to one place apply in order, so the last one stays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from opsetc.dtypes import BOOLEAN, FLOATS, HALF_FLOATS, INTEGERS, NUMBERS, Array, value_range
from opsetc.graph import Dim, Node, TensorType, Value, constant, dims, require, vector
from opsetc.relay_ops.core.arithmetic import at_least
from opsetc.relay_ops.core.conversion import cast, narrowed
from opsetc.relay_ops.core.indices import (
    checked_array,
    checked_index,
    checked_positions,
    flat_positions,
    is_below,
    parallel_spans,
)
from opsetc.relay_ops.core.movement import along_axis, arange, full
from opsetc.relay_ops.core.shapes import Movement, around_axis, reshape
from opsetc.relay_ops.declaration import (
    INTERNAL,
    op,
    positive_axis,
    require_rank,
    require_shape,
    require_type,
    same_type,
    single_int,
)
from opsetc.relay_ops.kernel import Code, Expr, Tensor, maximum, minimum
from opsetc.relay_ops.kernel.summation import is_long_sum, two_sum
from opsetc.relay_ops.kernel.tensor import Index, Int, contiguous_strides, dot
from opsetc.relay_ops.opset.movement.gathering import coordinate_count
from opsetc.relay_ops.opset.movement.slicing import slice_axes, slice_range

Combination = Literal["none", "sum", "sub", "prod", "min", "max"]

# How an element and an update combine: in a kernel, in the reference, and as dims.
_COMBINATIONS: dict[str, tuple[Callable[[Expr, Expr], Expr], Any, Callable[[Dim, Dim], Dim]]] = {
    "sum": (operator.add, np.add, operator.add),
    "sub": (operator.sub, np.subtract, operator.sub),
    "prod": (operator.mul, np.multiply, operator.mul),
    "min": (minimum, np.minimum, dims.minimum),
    "max": (maximum, np.maximum, dims.maximum),
    "xor": (operator.xor, np.logical_xor, lambda a, b: 1 - dims.equal(a, b)),
}
WIDE_COLUMNS = 64  # of a task that sums in f64
_ON_BOOLEANS = {"sum": "max", "prod": "min", "sub": "xor"}


def _copy(code: Code, target: Tensor, source: Tensor) -> None:
    for _, start, count in parallel_spans(code, 1, target.size, 1 << 14):
        for i in code.loop(start, start + count):
            target.flat[i] = source.flat[i]


@op(INTERNAL)
class Scatter(Movement):
    """Combines `updates[a, j, b]` into `x[a, positions[a, j, b], b]`.

    A list of positions serves every `a` and `b`, and a scalar update every position. Without `keeps_initial`, an
    element that gets any update loses its own value.
    """

    reduction: Literal["none", "sum", "sub", "prod", "min", "max", "xor"] = "none"
    keeps_initial: bool = True
    moves = slice(0, 3, 2)
    takes_any_values = True

    def fold_quantized(self, node: Node) -> None:
        """It may combine elements, and not only move them."""

    def infer(self, x: Value, positions: Value, updates: Value) -> TensorType:
        require_type(positions, INTEGERS, "the indices")
        return TensorType(x.shape, same_type(x, updates))

    def program(self, code: Code, outputs: list[Tensor], x: Tensor, positions: Tensor, updates: Tensor) -> None:
        (out,) = outputs
        length = positions.size if positions.rank == 1 else positions.shape[1]

        def each_update(outer: Int, start: Int, count: Int) -> Iterator[tuple[Index, Expr]]:
            for j in code.loop(length):
                shared = checked_index(code, positions[j], x.shape[1]) if positions.rank == 1 else None
                for inner in code.loop(start, start + count):
                    row = checked_index(code, positions[outer, j, inner], x.shape[1]) if shared is None else shared
                    yield (outer, row, inner), updates[outer, j, inner] if updates.rank else updates[()]

        combine = _COMBINATIONS[self.reduction][0] if self.reduction != "none" else lambda old, new: new
        # All the updates may meet in one element, as in a segment sum.
        is_long = self.reduction in ("sum", "sub") and is_long_sum("sum", x.dtype, length)
        is_dense = self.keeps_initial and dims.certain(2 * length >= x.shape[1])
        # Where most elements get updates, sums in f64 cost less than compensation. A GPU may have no f64.
        if is_long and is_dense and x.dtype == "float32" and code.task_length(WIDE_COLUMNS) > 1:
            self._sum_in_f64(code, out, x, positions, updates)
            return
        _copy(code, out, x)
        errors = code.temporary(out.shape, out.dtype) if is_long else None
        # Updates can meet only within one column, so threads take whole columns.
        for span in parallel_spans(code, x.shape[0], x.shape[2], 256):
            if not self.keeps_initial:
                for target, _ in each_update(*span):
                    out[target] = self._neutral(x.dtype)
            if errors:
                for target, _ in each_update(*span):
                    errors[target] = 0
            for target, update in each_update(*span):
                if errors:
                    out[target], errors[target] = two_sum(code, out[target], combine(errors[target], update))
                else:
                    out[target] = combine(out[target], update)

    def _sum_in_f64(self, code: Code, out: Tensor, x: Tensor, positions: Tensor, updates: Tensor) -> None:
        (batch, rows, columns), combine = x.shape, _COMBINATIONS[self.reduction][0]
        length = positions.size if positions.rank == 1 else positions.shape[1]
        # Where the columns make only one task, each of two takes the updates for half of the rows.
        parts = (
            2
            if positions.rank == 1 and batch == 1 and dims.certain(dims.all_of(columns >= 32, columns <= WIDE_COLUMNS))
            else 1
        )
        share = dims.ceildiv(rows, parts)
        sums = code.scratch([share, dims.minimum(columns, WIDE_COLUMNS)], "float64")
        for task, start, count in parallel_spans(code, batch * parts, columns, WIDE_COLUMNS):
            outer, first = (task, 0) if parts == 1 else (0, code.index(task * share))
            own = rows if parts == 1 else code.let(minimum(rows - first, share))
            for row, i in code.grid(own, count):
                sums[row, i] = x[outer, first + row, start + i].astype("float64")
            for j in code.loop(length):
                shared = checked_index(code, positions[j], rows) - first if positions.rank == 1 else None
                with code.when(shared is None or parts == 1 or is_below(shared, own)):
                    for i in code.loop(count):
                        row = checked_index(code, positions[outer, j, start + i], rows) if shared is None else shared
                        update = updates[outer, j, start + i] if updates.rank else updates[()]
                        sums[row, i] = combine(sums[row, i], update.astype("float64"))
            for row, i in code.grid(own, count):
                out[outer, first + row, start + i] = sums[row, i].astype("float32")

    def _neutral(self, dtype: str) -> Any:
        low, high = value_range(dtype)
        return {"prod": 1, "min": high, "max": low}.get(self.reduction, 0)

    def reference(self, x: Array, positions: Array, updates: Array) -> Array:
        rows = checked_array(positions, x.shape[1])
        outer, inner = np.arange(x.shape[0])[:, None, None], np.arange(x.shape[2])
        index: Any = (slice(None), rows) if rows.ndim == 1 else (outer, rows, inner)
        result = x.astype("float64" if self.reduction in ("sum", "sub") and x.dtype.kind == "f" else x.dtype)
        if self.reduction == "none":
            result[index] = updates
            return result
        _, combine, on_dims = _COMBINATIONS[self.reduction]
        if not self.keeps_initial:
            result[index] = self._neutral("int64" if x.dtype == object else x.dtype.name)
        (np.frompyfunc(on_dims, 2, 1) if x.dtype == object else combine).at(result, index, updates)
        return result


def scatter(
    x: Value,
    positions: Value,
    updates: Value,
    reduction: Combination | Literal["mean"] = "none",
    keeps_initial: bool = True,
) -> Value:
    """`Scatter` for every element type, and with the mean, which rounds integers down."""
    if reduction == "none":
        return Scatter()(x, positions, updates)
    dtype = same_type(x, updates)
    require_type(x, NUMBERS if reduction == "mean" else NUMBERS + BOOLEAN)
    if dtype in HALF_FLOATS:
        return narrowed(
            scatter(cast(x, "float32"), positions, cast(updates, "float32"), reduction, keeps_initial), dtype
        )
    if reduction != "mean":
        combination: Any = _ON_BOOLEANS.get(reduction, reduction) if dtype == "bool" else reduction
        return Scatter(combination, keeps_initial)(x, positions, updates)
    start = full(x.shape if positions.rank == 3 else [1, x.shape[1], 1], int(keeps_initial), "int64")
    counts = at_least(Scatter("sum")(start, positions, constant(1, "int64")), 1)
    wide = "float64" if dtype in FLOATS else "uint64" if dtype == "uint64" else "int64"  # so that sums do not overflow
    totals = Scatter("sum", keeps_initial)(cast(x, wide), positions, cast(updates, wide))
    return cast(totals / cast(counts, wide), dtype)


def tally(positions: Value, size: Dim) -> Value:
    """How often each number below `size` occurs, as i64."""
    counts = Scatter("sum")(full([1, size, 1], 0, "int64"), reshape(positions, [positions.size]), constant(1, "int64"))
    return reshape(counts, [size])


@op(since=3)
class ScatterUpdate(Movement):
    def expand(self, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
        position = positive_axis(single_int(axis, "the axis"), x.rank)
        shapes = [(*x.shape[:i], *indices.shape, *x.shape[i + 1 :]) for i in range(x.rank)]
        require_shape(updates, tuple(dims.pick(position, sizes) for sizes in zip(*shapes)), "the updates")
        rows = around_axis(x, position)
        slices = reshape(updates, [rows.shape[0], indices.size, rows.shape[2]])
        return reshape(scatter(rows, reshape(indices, [indices.size]), slices), x.shape)


def scatter_nd(x: Value, indices: Value, updates: Value, reduction: Combination | Literal["mean"] = "none") -> Value:
    depth = coordinate_count(indices, x.rank)
    shape = (*indices.shape[:-1], *x.shape[depth:])
    require_shape(updates, (1,) if not shape and updates.rank == 1 else shape, "the updates")
    positions = flat_positions(indices, x.shape[:depth])
    count, width = positions.size, dims.product(x.shape[depth:])
    rows = reshape(x, [1, dims.product(x.shape[:depth]), width])
    return reshape(scatter(rows, reshape(positions, [count]), reshape(updates, [1, count, width]), reduction), x.shape)


@op(since=4, name="ScatterNDUpdate")
class ScatterNDUpdateV3(Movement):
    def expand(self, x: Value, indices: Value, updates: Value) -> Value:
        return scatter_nd(x, indices, updates)


@op(since=15)
class ScatterNDUpdate(Movement):
    reduction: Combination = "none"

    def expand(self, x: Value, indices: Value, updates: Value) -> Value:
        return scatter_nd(x, indices, updates, self.reduction)


@op(since=12)
class ScatterElementsUpdate(Movement):
    reduction: Literal["none", "sum", "prod", "min", "max", "mean"] = "none"
    use_init_val: bool = True

    def expand(self, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
        position = positive_axis(single_int(axis, "the axis"), x.rank)
        require_rank(indices, x.rank, "the indices")
        require_shape(updates, indices.shape, "the updates")
        updates = reshape(updates, indices.shape)
        on_axis = [dims.equal(position, i) for i in range(x.rank)]
        fits = [dims.any_of(flag, count <= size) for flag, count, size in zip(on_axis, indices.shape, x.shape)]
        require(dims.all_of(*fits), f"the indices {indices} exceed {x} on another axis than {position}")
        if all(flag == 1 or count == size for flag, count, size in zip(on_axis, indices.shape, x.shape)):
            operands = [around_axis(operand, position) for operand in (x, indices, updates)]
        else:
            strides = contiguous_strides(x.shape)
            places = checked_positions(indices, dims.pick(position, x.shape)) * dims.pick(position, strides)
            for i, (flag, count, stride) in enumerate(zip(on_axis, indices.shape, strides)):
                if flag != 1:
                    places = places + along_axis(arange(count), i, x.rank) * dims.select(flag, 0, stride)
            operands = [reshape(operand, [1, operand.size, 1]) for operand in (x, places, updates)]
        rows, positions, values = operands
        return reshape(scatter(rows, positions, values, self.reduction, self.use_init_val), x.shape)


@op(since=3, name="ScatterElementsUpdate")
class ScatterElementsUpdateV3(Movement):
    def expand(self, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
        return ScatterElementsUpdate()(x, indices, updates, axis)


@op(INTERNAL)
class Paste(Movement):
    """Puts `updates` where `Crop` would take them from, which must be within `x`."""

    moves = slice(0, 2)

    def infer(self, x: Value, updates: Value, starts: Value, steps: Value) -> TensorType:
        return TensorType(x.shape, same_type(x, updates))

    def program(
        self, code: Code, outputs: list[Tensor], x: Tensor, updates: Tensor, starts: Tensor, steps: Tensor
    ) -> None:
        (out,) = outputs
        _copy(code, out, x)
        strides = [stride * step for stride, step in zip(out.strides, steps.ints())]
        window = out.view(updates.shape, strides, dot(starts.ints(), out.strides))
        for outer in code.parallel_grid(*updates.shape[:-1]):
            for inner in code.grid(*updates.shape[-1:]):
                window[[*outer, *inner]] = updates[[*outer, *inner]]

    def reference(self, x: Array, updates: Array, starts: Array, steps: Array) -> Array:
        result = x.copy()
        result[np.ix_(*(start + np.arange(n) * step for start, n, step in zip(starts, updates.shape, steps)))] = updates
        return result


@op(since=15)
class SliceScatter(Movement):
    def expand(
        self, x: Value, updates: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
    ) -> Value:
        chosen = axes.ints() if axes else range(start.size)
        require_shape(updates, slice_axes(x, start.ints(), stop.ints(), step.ints(), chosen).shape, "the updates")
        starts: list[Dim] = [0] * x.rank
        steps: list[Dim] = [1] * x.rank
        for first, end, stride, axis in zip(start.ints(), stop.ints(), step.ints(), chosen):
            for i, size in enumerate(x.shape):
                is_here = dims.equal(positive_axis(axis, x.rank), i)
                starts[i] = dims.select(is_here, slice_range(size, first, end, stride)[0], starts[i])
                steps[i] = dims.select(is_here, dims.clamp(stride, -size, size), steps[i])
        return Paste()(x, updates, vector(starts), vector(steps))
