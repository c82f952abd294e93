"""Which keys a block of queries must visit, so that leaving out the others changes no result, not even a NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opsetc.graph import dims
from opsetc.relay_ops.kernel import Expr, maximum, minimum, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.attention.operands import Operands, Source
from opsetc.schedules.gpu.attention.tiling import Tiling
from opsetc.schedules.gpu.code import QUAD, WIDEST_GATHER

LANES = 8  # threads that read a row
AT_ONCE = 8  # rows whose reads a thread has under way


class Visit(NamedTuple):
    low: Expr
    high: Expr
    last_start: Expr  # between this and the next, no query of the block has a limit
    first_end: Expr


def keys_to_visit(x: Operands, tiling: Tiling, group: Sequence[Int], first_line: Expr) -> Visit:
    """Every thread of the block must come here, and all get the same."""
    code, index, zero, length = x.code, x.shared_index(group), x.number(0), x.number(x.length)
    if not x.has_limits:
        return Visit(zero, length, zero, length)

    def extremes(count: Int, row_of: Callable[[Expr], Int], team: int, kinds: int) -> list[Expr]:
        """The first `kinds` of a `Visit` for those rows. A largest is found as the least of the negatives."""
        least = [code.variable(first) for first in (length, zero, zero, length)[:kinds]]
        for step in code.loop((count + (team - 1)) // team):
            row = row_of(x.number(minimum(step * team + x.thread % team, count - 1)))
            start, end = map(x.number, x.limits(x.head(index), row))
            seen = select(start < end, start, length), select(start < end, -end, 0)
            for so_far, own in zip(least, (*seen, -start, end)):
                so_far.set(minimum(so_far, own))
        found = code.each_across(least, minimum, team)
        return [found[0], code.let(maximum(-found[1], found[0])), *(sign * n for sign, n in zip((-1, 1), found[2:]))]

    low, high, last_start, first_end = extremes(
        tiling.lines, lambda line: x.query(group, first_line + line).row, max(code.gpu.warp, WIDEST_GATHER), 4
    )
    begin, end = (zero, length) if x.op.adds_limits else extremes(x.rows, code.narrow, tiling.threads, 2)
    low, high = (code.let(minimum(limit, end)) for limit in (low, high))

    # A weight of 0 passes on a value that is not finite, and an added -inf does not hide such a score. No product of
    # two rows is more than the sum of their squares.
    squares, before = code.variable(0.0), code.let(low - begin)

    def add_squares(source: Source, count: Expr, start_of: Callable[[Expr], Int]) -> None:
        teams, stride = tiling.threads // LANES, LANES * source.chunk
        steps = (count + (teams * AT_ONCE - 1)) // (teams * AT_ONCE)
        for step, part in code.grid(steps, dims.ceildiv(source.width, stride)):
            quads = code.local([AT_ONCE, QUAD], "float32")
            column = x.number(part * stride + x.thread % LANES * source.chunk)
            for i in code.loop(AT_ONCE, unroll=True):
                row = x.number((step * AT_ONCE + i) * teams + x.thread // LANES)
                source.load(quads.at(i), start_of(row), column, row < count, stride)
            floats = source.floats(quads)
            for i in code.loop(floats.size, unroll=True):
                squares.set(floats[i] * floats[i] + squares)

    skipped = code.let(before + end - high)
    for source in (x.values, x.keys)[: 1 + x.op.adds_limits]:
        add_squares(source, skipped, lambda n: source.start(index, n + select(n < before, begin, high - before)))
    if x.op.adds_limits:
        add_squares(x.queries, x.number(tiling.lines), lambda n: x.queries.start(*x.query(group, first_line + n)))
    is_safe = code.let(code.across(squares, Expr.__add__, tiling.threads) * max(abs(x.op.scale), 1) < math.inf)
    return Visit(*map(code.let, (select(is_safe, low, begin), select(is_safe, high, end), last_start, first_end)))
