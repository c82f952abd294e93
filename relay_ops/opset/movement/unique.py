"""The distinct elements or slices of a tensor. All NaNs count as one value, and so do 0 and -0."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from opsetc.dtypes import BOOLEAN, NUMBERS, Array, ElementType
from opsetc.graph import Dim, TensorType, Value, dims
from opsetc.relay_ops.core.indices import as_index_type
from opsetc.relay_ops.core.movement import narrow, transpose
from opsetc.relay_ops.core.shapes import around_axis, reshape
from opsetc.relay_ops.core.sorting import key_type, sort_key, stable_sort
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type, single_int
from opsetc.relay_ops.kernel import Code, Expr, Tensor
from opsetc.relay_ops.opset.movement.scattering import tally
from opsetc.relay_ops.opset.movement.slicing import gather


@op(INTERNAL)
class GroupRows(Op):
    """Groups equal rows: each group's first row, padded with zeros; each row's group; and the number of groups."""

    sorted: bool  # otherwise the groups are in the order of their first rows

    def infer(self, rows: Value) -> list[TensorType]:
        require_type(rows, NUMBERS + BOOLEAN)
        return [TensorType(rows.shape[:1], "int64")] * 2 + [TensorType([], "int64")]

    def program(self, code: Code, outputs: list[Tensor], rows: Tensor) -> None:
        (firsts, groups, total), count = outputs, rows.shape[0]
        order = code.temporary([count], "int64")
        for i in code.loop(count):
            order[i], firsts[i] = i, 0
        precedes: Callable[[Expr, Expr], Expr]
        if rows.shape[1] == 1:
            compared = code.temporary([count], key_type(rows.dtype))
            for i in code.loop(count):
                compared[i] = sort_key(rows[i, 0])
            lists, precedes = [compared, order], operator.lt
        else:
            lists, precedes = [order], _row_order(code, rows)
        stable_sort(code, lists, count, precedes)

        found = code.variable(0)
        for i in code.loop(count):
            is_new = code.variable(True)
            with code.when(found > 0):
                is_new.set(precedes(lists[0][i - 1], lists[0][i]))
            with code.when(is_new):
                firsts[found] = order[i]
                found.set(found + 1)
            groups[order[i]] = found - 1
        total[()] = found
        if not self.sorted:
            _renumber_by_first_row(code, firsts, groups)

    def reference(self, rows: Array) -> tuple[Array, Array, int]:
        ranks = np.unique(rows, return_inverse=True)[1].reshape(rows.shape)  # these compare equal where NaNs do not
        padded = np.pad(ranks, [(0, 0), (0, 1)])  # NumPy cannot compare rows of no elements
        _, firsts, groups = np.unique(padded, return_index=True, return_inverse=True, axis=0)
        if not self.sorted:
            groups, firsts = np.argsort(np.argsort(firsts))[groups], np.sort(firsts)
        return np.pad(firsts, (0, len(rows) - len(firsts))), groups.ravel(), len(firsts)


def _row_order(code: Code, rows: Tensor) -> Callable[[Expr, Expr], Expr]:
    def precedes(a: Expr, b: Expr) -> Expr:
        column, first, second = code.variable(0), *(code.variable(0, key_type(rows.dtype)) for _ in range(2))
        with code.repeat_while((column < rows.shape[1]) & (first == second)):
            first.set(sort_key(rows[a, column]))
            second.set(sort_key(rows[b, column]))
            column.set(column + 1)
        return first < second

    return precedes


def _renumber_by_first_row(code: Code, firsts: Tensor, groups: Tensor) -> None:
    numbers, found = code.temporary(groups.shape, "int64"), code.variable(0)
    for i in code.loop(groups.size):
        numbers[i] = -1
    for i in code.loop(groups.size):
        with code.when(numbers[groups[i]] < 0):
            numbers[groups[i]], firsts[found] = found, i
            found.set(found + 1)
        groups[i] = numbers[groups[i]]


@op(since=10)
class Unique(Op):
    """The distinct slices, where each first occurs, which of them each slice is, and how often each occurs."""

    sorted: bool = True
    index_element_type: ElementType = "int64"
    count_element_type: ElementType = "int64"

    def expand(self, x: Value, axis: Value | None = None) -> list[Value]:
        position: Dim = single_int(axis, "the axis") if axis else 0
        data = x if axis and x.rank else reshape(x, [x.size])
        slices = around_axis(data, position)
        before, size, after = slices.shape
        rows = reshape(slices if before == 1 else transpose(slices, [1, 0, 2]), [size, before * after])
        padded, groups, total = GroupRows(self.sorted).apply(rows)
        count = dims.clamp(total.ints()[0], 0, size)
        firsts = narrow(padded, 0, 0, count)
        return [
            gather(data, firsts, position),
            as_index_type(firsts, self.index_element_type),
            as_index_type(groups, self.index_element_type),
            as_index_type(tally(groups, count), self.count_element_type),
        ]
