"""Schedules that pass over a row several times while it is in cache: softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, Tensor, lift, maths, select
from opsetc.relay_ops.kernel.expr import maximum_or_second
from opsetc.relay_ops.kernel.fold import FoldKind, combine, identity
from opsetc.relay_ops.kernel.summation import BlockedSum, pivot_of
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import vectors, widened
from opsetc.schedules.site import Site

LONG_ROW = 16  # vectors; from here on, four at a time hide the latency of an addition


def reduce_row(code: Code, kind: FoldKind, length: Dim, lanes: int, term: Callable[[Int, int], Expr]) -> Expr:
    """`term(start, lanes)` combined over a row of f32. A maximum may skip NaNs, and a term may be asked for twice."""
    merge = maximum_or_second if kind == "max" else partial(combine, kind)
    neutral = identity(kind, "float32")
    total, done = code.variable(neutral.broadcast(lanes)), lift(0)
    whole = length
    if dims.certain(length >= LONG_ROW * lanes):
        wide = code.variable(neutral.broadcast(4 * lanes))
        blocks = BlockedSum(code, kind, [wide.cell], length // (4 * lanes), 4 * lanes)
        for i in code.loop(length // (4 * lanes)):
            wide.set(merge(term(code.index(i * (4 * lanes)), 4 * lanes), wide))
            blocks.step()
        blocks.finish()
        for quarter in range(4):
            total.set(merge(wide.shuffle(range(quarter * lanes, (quarter + 1) * lanes)), total))
        done, length = lift(length - length % (4 * lanes)), length % (4 * lanes)
    blocks = BlockedSum(code, kind, [total.cell], length // lanes, lanes)
    rest = length % lanes
    if not isinstance(rest, int):  # in place of a scalar loop, the last vector moves back
        is_moved = dims.all_of(rest > 0, whole >= lanes)
        with code.when(is_moved):
            is_new = code.table(np.arange(lanes, dtype="int32")).vector(0, lanes) >= lift(lanes - rest, "int32")
            total.set(merge(select(is_new, code.let(term(whole - lanes, lanes)), neutral), total))
        length -= dims.select(is_moved, rest, 0)
    for start, count in vectors(code, length, lanes):
        total.set(merge(widened(code.let(term(code.index(done + start), count)), lanes, neutral), total))
        if count == lanes:
            blocks.step()
    blocks.finish()
    return code.let(maths.across_lanes(total, merge))


def exponentiate_row(code: Code, source: Tensor, target: Tensor, length: Dim, lanes: int) -> Expr:
    """Write exp(source - its maximum) to `target`, and return the reciprocal of the sum. A NaN comes out in the sum."""
    largest = reduce_row(code, "max", length, lanes, source.vector)

    def power(start: Int, count: int) -> Expr:
        value = code.let(maths.exp_of_negative(source.vector(start, count) - largest))
        target[start] = value
        return value

    return code.let(1.0 / reduce_row(code, "sum", length, lanes, power))


def softmax(site: Site) -> None:
    code, lanes, x = site.code, site.cpu.lanes, site.tensor(site.anchor.inputs[0])
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    powers = code.scratch([length], "float32")
    for row in code.parallel(rows):
        scale = exponentiate_row(code, x.view([rows, length]).at(row), powers, length, lanes)
        for start, count in vectors(code, length, lanes):
            site.store(row, start, powers.vector(start, count) * scale)


def log_softmax(site: Site) -> None:
    """As in the op's expansion, the maximum's own 1 stays out of the sum."""
    code, lanes, x = site.code, site.cpu.lanes, site.tensor(site.anchor.inputs[0])
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    for number in code.parallel(rows):
        row = x.view([rows, length]).at(number)
        largest = reduce_row(code, "max", length, lanes, row.vector)

        def power(start: Int, count: int) -> Expr:
            shifted = code.let(row.vector(start, count) - largest)  # noqa: B023  (called at once)
            return select(shifted == 0, 0.0, maths.exp_of_negative(shifted))

        def tie(start: Int, count: int) -> Expr:
            return (row.vector(start, count) == largest).astype("float32")  # noqa: B023

        others, ties = (reduce_row(code, "sum", length, lanes, term) for term in (power, tie))
        logarithm = code.let(maths.log1p(others + (ties - 1.0)))
        for start, count in vectors(code, length, lanes):
            site.store(number, start, row.vector(start, count) - largest - logarithm)


def standardize(site: Site) -> None:
    code, lanes, x = site.code, site.cpu.lanes, site.tensor(site.anchor.inputs[0])
    cut = x.rank - len(site.op.axes)
    count, lines, columns = dims.product(x.shape[:cut]), dims.product(x.shape[cut:-1]), x.shape[-1]
    length = lines * columns
    for number in code.parallel(count):
        row = x.view([count, length]).at(number)
        pivot = pivot_of(code, row, length)

        def shifted(start: Int, width: int) -> Expr:
            return row.vector(start, width) - pivot  # noqa: B023  (called at once)

        mean = code.let(reduce_row(code, "sum", length, lanes, shifted) / lift(length, "float32"))

        def square(start: Int, width: int) -> Expr:
            centred = code.let(shifted(start, width) - mean)  # noqa: B023
            return centred * centred

        variance = reduce_row(code, "sum", length, lanes, square) / lift(length, "float32")
        scale = code.let(1.0 / maths.sqrt(variance + site.op.epsilon))
        for line in code.loop(lines):
            for start, width in vectors(code, columns, lanes):
                site.store(number * lines + line, start, (shifted(line * columns + start, width) - mean) * scale)
