"""When leaving out a block of keys changes no result, not even a NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, maths, maximum, minimum, select
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, is_zero
from opsetc.schedules.attention_operands import Head, as_f32, rows_from
from opsetc.schedules.cpu.attention.operands import Operands
from opsetc.schedules.cpu.loops import piece_length, vectors
from opsetc.schedules.layer import is_unit
from opsetc.schedules.strided_views import broadcast_strides

NEGLIGIBLE = 128.0  # a score this far below the largest has a weight of exactly 0
SIGN, MINUS_INFINITY = 0x80000000, 0xFF800000  # as bits


def _bits(code: Code, matrix: Tensor, rows: Int, columns: Int, lanes: int) -> Iterator[Expr]:
    """Vectors of the elements' bits as f32, some more than once. As integers, NaNs are ordered too."""
    if not is_unit(matrix.strides[1]) and is_unit(matrix.strides[0]):
        matrix, rows, columns = matrix.transposed([1, 0]), columns, rows
    for row in code.loop(rows):
        for start, count in vectors(code, columns, lanes if is_unit(matrix.strides[1]) else 1):
            bits = code.let(as_f32(matrix, [row, start], count).bitcast("uint32"))
            yield bits.broadcast(lanes) if count == 1 else bits.shuffle([lane % count for lane in range(lanes)])


def magnitude(code: Code, matrix: Tensor, rows: Int, columns: Int, lanes: int) -> Expr:
    """The largest absolute value, or NaN if there is one."""
    largest = code.variable(const(0, "uint32", lanes))
    for bits in _bits(code, matrix, rows, columns, lanes):
        largest.set(maximum(largest, bits & (SIGN - 1)))
    return code.let(maths.across_lanes(largest, maximum).bitcast("float32"))


def survey_mask(x: Operands, is_active: Dim, height: int, width: int) -> Tensor | None:
    """The lowest and highest bits in each block of a bias that varies by query, as [*batch, down, across, 2].

    This is a kernel of its own, since all heads usually share one mask.
    """
    code, lanes, bias = x.code, x.cpu.lanes, x.whole.bias
    if not bias or is_zero(bias.strides[-2]):
        return None
    batch = [1 if is_zero(stride) else size for size, stride in zip(x.batch, bias.strides)]
    blocks = [is_active * dims.ceildiv(x.rows, height), dims.ceildiv(x.length, width)]
    survey = code.temporary([*batch, *blocks, 2], "uint32")
    for *index, down in code.parallel_grid(*batch, blocks[0]):
        for across in code.loop(blocks[1]):
            block = bias.view(bias.shape[-2:], bias.strides[-2:], bias.offset([*index, down * height, across * width]))
            rows, columns = piece_length(code, x.rows, down, height), piece_length(code, x.length, across, width)
            lowest, highest = (code.variable(const(bits, "uint32", lanes)) for bits in (2**32 - 1, 0))
            for bits in _bits(code, block, rows, columns, lanes):
                lowest.set(minimum(lowest, bits))
                highest.set(maximum(highest, bits))
            survey[*index, down, across, 0] = maths.across_lanes(lowest, minimum)
            survey[*index, down, across, 1] = maths.across_lanes(highest, maximum)
    shape = [*x.batch, *blocks, 2]
    return survey.view(shape, broadcast_strides(survey.shape, contiguous_strides(survey.shape), shape))


class BiasRange(NamedTuple):
    is_zero: Expr
    ceiling: Expr  # the largest element if all are negative, and otherwise 0

    @classmethod
    def over(cls, code: Code, survey: Tensor, first: Expr, last: Expr) -> BiasRange:
        """Of two neighbouring blocks in a row of the survey, or of the same one twice."""
        low = code.let(minimum(survey[first, 0], survey[last, 0]))
        high = code.let(maximum(survey[first, 1], survey[last, 1]))
        is_negative = (low >= SIGN) & (high <= MINUS_INFINITY)
        return cls(high == 0, code.let(select(is_negative, low.bitcast("float32"), 0.0)))


def can_skip(x: Operands, head: Head, first: Expr, count: Expr, reach: Expr, gap: Expr | None) -> Expr:
    """Whether those keys add nothing, for scaled queries whose elements are within `reach`.

    A mask takes their scores `gap` below the largest so far, or with None replaces them. A weight of 0 still passes on
    a value that is not finite.
    """
    code, lanes = x.code, x.cpu.lanes
    count = code.let(count)
    is_idle = magnitude(code, rows_from(head.values, first), count, x.columns, lanes) < math.inf
    if gap is None:
        return is_idle
    bound = magnitude(code, rows_from(head.keys, first), count, x.depth, lanes) * reach * lift(x.depth, "float32")
    return is_idle & (bound * 2.0 + NEGLIGIBLE < gap)  # with room for the rounding of all three
