"""Sorting inside kernels, and the ops that pick the largest or smallest elements.

One order serves them all: NaN is above every number, -0 equals 0, and equal elements keep their places.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from opsetc.dtypes import BOOLEAN, FLOATS, NUMBERS, Array, item_size, value_range
from opsetc.graph import Dim, TensorType, Value, dims, require
from opsetc.relay_ops.core.arithmetic import NotEqual, equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.indices import parallel_spans
from opsetc.relay_ops.core.movement import along_axis, arange
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type, single_int
from opsetc.relay_ops.kernel import Code, Expr, Tensor, let, lift, maximum, minimum, select
from opsetc.relay_ops.kernel.tensor import Int

MOST_INSERTED = 16  # up to this k, the best elements are kept in order by insertion
MOST_SWAPPED = 8  # up to this k, neighbouring lists are searched together, one in each lane
SKIPPED_TOGETHER = 32  # elements that one vectorised test can rule out


def key_type(dtype: str) -> str:
    return "int64" if item_size(dtype) == 8 else "int32"


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """An integer of `key_type` that is smaller for an element that comes earlier."""
    dtype = key_type(x.dtype)
    lowest, highest = value_range(dtype)
    if x.is_float:
        bits = x.bitcast(dtype)
        key = select(x != x, highest, let(bits, lambda bits: select(bits < 0, lowest - bits, bits)))
    else:
        key = x.astype(dtype) ^ lowest if x.dtype in ("uint32", "uint64") else x.astype(dtype)
    return ~key if descending else key


def stable_sort(
    code: Code, lists: Sequence[Tensor], count: Int, precedes: Callable[[Expr, Expr], Expr] = operator.lt
) -> None:
    """Merge-sort the first `count` elements of `lists[0]` in place, and move those of the other lists with them.

    `precedes(a, b)` says whether `a` must come strictly before `b`. It may write statements.
    """
    count = code.let(lift(count).astype("int64"))
    halves = [code.scratch([2, column.size], column.dtype) for column in lists]
    for i in code.loop(count):
        for half, column in zip(halves, lists):
            half[0, i] = column[i]
    ordered = code.variable(1)
    is_ordered = code.variable(True)
    with code.repeat_while(is_ordered & (ordered < count)):
        is_ordered.set(~precedes(code.let(lists[0][ordered]), code.let(lists[0][ordered - 1])))
        ordered.set(ordered + 1)
    side, width = code.variable(0), code.variable(select(is_ordered, count, 1))
    with code.repeat_while(width < count):
        sources, targets = ([half.at(code.let(which)) for half in halves] for which in (side, 1 - side))
        for run in code.loop((count - 1) / (width * 2) + 1):
            start = code.let(run * width * 2)
            middle, end = (code.let(minimum(start + width * runs, count)) for runs in (1, 2))
            _merge(code, sources, targets, (start, middle, end), precedes)
        side.set(1 - side)
        width.set(width * 2)
    for i in code.loop(count):
        for half, column in zip(halves, lists):
            column[i] = half[side, i]


def _merge(
    code: Code,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    bounds: tuple[Expr, Expr, Expr],
    precedes: Callable[[Expr, Expr], Expr],
) -> None:
    start, middle, end = bounds
    left, right = code.variable(start), code.variable(middle)

    def move(position: Int, to: Int) -> None:
        for source, target in zip(sources, targets):
            target[to] = source[position]

    # The outcome of a comparison is only ever added, since a branch on it would be mispredicted half the time.
    with code.repeat_while((left < middle) & (right < end)):
        from_right = code.let(precedes(code.let(sources[0][right]), code.let(sources[0][left])).astype("int64"))
        move(code.let(left + ((right - left) & -from_right)), left + right - middle)
        left.set(left + 1 - from_right)
        right.set(right + from_right)
    for i in code.loop(left, middle):
        move(i, i + end - middle)
    for i in code.loop(right, end):
        move(i, i)


@op(INTERNAL)
class Best(Op):
    """The `k` largest or smallest elements along the middle of three axes, and their positions."""

    largest: bool
    by_position: bool = False  # the order of the results; otherwise the best comes first
    takes_any_values = True

    def infer(self, x: Value, k: Value) -> tuple[TensorType, TensorType]:
        require_type(x, NUMBERS + BOOLEAN)
        count = single_int(k, "k")
        require(dims.all_of(count >= 0, count <= x.shape[1]), f"cannot take {count} of {x.shape[1]} elements")
        require(x.shape[1] < 2**31, "the axis is too long to search")
        shape = (x.shape[0], count, x.shape[2])
        return TensorType(shape, x.dtype), TensorType(shape, "int64")

    def program(self, code: Code, outputs: list[Tensor], x: Tensor, _: Tensor) -> None:
        values, indices = outputs
        length, columns, k = x.shape[1], x.shape[2], values.shape[1]
        fits_lanes = isinstance(k, int) and k <= MOST_SWAPPED and not self.by_position
        if fits_lanes and not dims.certain(columns < MOST_SWAPPED):
            self._across_lanes(code, x, values, indices)
        elif fits_lanes and columns == 1 and dims.certain(length <= SKIPPED_TOGETHER):
            self._across_lanes(code, *(tensor.transposed([2, 1, 0]) for tensor in (x, values, indices)))
        else:
            self._row_by_row(code, x, values, indices)

    def _row_by_row(self, code: Code, x: Tensor, values: Tensor, indices: Tensor) -> None:
        for outer, inner in code.parallel_grid(x.shape[0], x.shape[2]):
            with code.when(values.shape[1] > 0):
                self.search_row(
                    code, *(tensor.transposed([0, 2, 1]).at(outer, inner) for tensor in (x, values, indices))
                )

    def search_row(self, code: Code, row: Tensor, values: Tensor, indices: Tensor) -> None:
        k = values.size
        positions = (self._by_insertion if dims.certain(k <= MOST_INSERTED) else self._by_sorting)(code, row, k)
        if self.by_position:
            stable_sort(code, [positions], k)
        for i in code.loop(k):
            values[i], indices[i] = row[positions[i]], positions[i]

    def _across_lanes(self, code: Code, x: Tensor, values: Tensor, indices: Tensor) -> None:
        """Insertion without branches: each element passes all k slots, and from its own on pushes the rest down."""
        (rows, length, columns), k, most = x.shape, int(values.shape[1]), 128
        for row, start, count in parallel_spans(code, rows, columns, most):
            keys, positions = (code.local([k, most], dtype) for dtype in (key_type(x.dtype), "int32"))
            for slot, i in code.grid(k, count):
                keys[slot, i], positions[slot, i] = 0, -1
            for step, i in code.grid(length, count):
                # Variables, since TVM takes exponential time over a chain of lets.
                key = code.variable(sort_key(x[row, step, start + i], self.largest))
                position, is_placed = code.variable(lift(step).astype("int32")), code.variable(0, "int32")
                for slot in range(k):
                    old_key, old_position = code.let(keys[slot, i]), code.let(positions[slot, i])
                    is_placed.set(is_placed | ((key < old_key) | (old_position < 0)).astype("int32"))
                    for held, carried, old in ((keys, key, old_key), (positions, position, old_position)):
                        held[slot, i] = select(is_placed != 0, carried, old)
                        carried.set(select(is_placed != 0, old, carried))
            for slot, i in code.grid(k, count):
                found = code.let(positions[slot, i].astype("int64"))
                values[row, slot, start + i], indices[row, slot, start + i] = x[row, found, start + i], found

    def _key(self, row: Tensor, position: Int) -> Expr:
        return sort_key(row[position], self.largest)

    def _each_better(self, code: Code, row: Tensor, first: Dim, bar: Expr, admit: Callable[[Expr, Int], None]) -> None:
        """Call `admit(key, position)` for the elements from `first` on whose key is below the variable `bar`."""
        for block in code.loop(dims.ceildiv(row.size - first, SKIPPED_TOGETHER)):
            start = code.let(block * SKIPPED_TOGETHER + first)
            end = code.let(minimum(start + SKIPPED_TOGETHER, row.size))
            least = code.variable(bar)
            for i in code.loop(start, end):
                least.set(minimum(least, self._key(row, i)))
            with code.when(least < bar):
                for i in code.loop(start, end):
                    key = code.let(self._key(row, i))
                    with code.when(key < bar):
                        admit(key, i)

    def _by_insertion(self, code: Code, row: Tensor, k: Dim) -> Tensor:
        keys, positions = (code.local([MOST_INSERTED], dtype) for dtype in (key_type(row.dtype), "int64"))
        bar = code.variable(0, keys.dtype)

        def insert(key: Expr, position: Int, last: Int) -> None:
            slot = code.variable(last)
            with code.repeat_while(select(slot > 0, key < keys[slot - 1], False)):
                keys[slot], positions[slot] = keys[slot - 1], positions[slot - 1]
                slot.set(slot - 1)
            keys[slot], positions[slot] = key, position
            bar.set(keys[last])

        for i in code.loop(k):
            insert(code.let(self._key(row, i)), i, i)
        self._each_better(code, row, k, bar, lambda key, position: insert(key, position, k - 1))
        return positions

    def _by_sorting(self, code: Code, row: Tensor, k: Dim) -> Tensor:
        """Candidates gather in a list of 2k. Whenever it is full, its better half stays and sets the bar."""
        capacity = dims.minimum(2 * k + MOST_INSERTED, row.size)
        keys, positions = (code.scratch([capacity], dtype) for dtype in (key_type(row.dtype), "int64"))
        for i in code.loop(capacity):
            keys[i], positions[i] = self._key(row, i), i
        count = code.variable(capacity)
        if capacity != row.size:
            bar = code.variable(keys[0])
            for i in code.loop(k):
                bar.set(maximum(bar, keys[i]))

            def admit(key: Expr, position: Int) -> None:
                with code.when(count == capacity):
                    stable_sort(code, [keys, positions], capacity)
                    count.set(k)
                    bar.set(keys[k - 1])
                keys[count], positions[count] = key, position
                count.set(count + 1)

            self._each_better(code, row, capacity, bar, admit)
        stable_sort(code, [keys, positions], count)
        return positions

    def reference(self, x: Array, k: Array) -> tuple[Array, Array]:
        if self.largest:  # negating would not do for unsigned numbers or NaN
            order = x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, kind="stable")[:, ::-1]
        else:
            order = np.argsort(x, 1, kind="stable")
        chosen = np.sort(order[:, : k.item()], 1) if self.by_position else order[:, : k.item()]
        return np.take_along_axis(x, chosen, 1), chosen


@op(INTERNAL, schedule="arg_extreme")
class ArgExtreme(Op):
    """The position of the first or last extreme along the middle of three axes. A NaN counts as both extremes."""

    largest: bool
    last: bool

    def expand(self, x: Value) -> Value:
        is_best = equal(x, reduce("max" if self.largest else "min", x, [1], keep_dims=True))
        if x.dtype in FLOATS:
            is_best = is_best | NotEqual()(x, x)
        positions = where(is_best, cast(along_axis(arange(x.shape[1]), 1, 3), "int32"), -1 if self.last else 2**31 - 1)
        return cast(reduce("max" if self.last else "min", positions, [1]), "int64")
