"""Attention for many queries, by a running softmax over blocks of keys.

A task takes a few vectors of queries, one in each lane. Keys and values are then the operands whose elements are
broadcast, so they need no packing and may have any strides, and the softmax never looks across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, maths, maximum, minimum, select
from opsetc.relay_ops.kernel.expr import maximum_or_second
from opsetc.relay_ops.kernel.summation import two_sum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import LOWEST, Head, as_f32, rows_from
from opsetc.schedules.cpu.attention.operands import Operands
from opsetc.schedules.cpu.attention.skipping import NEGLIGIBLE, BiasRange, can_skip, magnitude, survey_mask
from opsetc.schedules.cpu.long_sums import LongSums
from opsetc.schedules.cpu.loops import piece_length, tile_rows, vectors
from opsetc.schedules.cpu.register_tile import ColumnTile, RegisterTile, micro_kernel_for, step_cycles, tile_fits
from opsetc.schedules.cpu.transposition import copy_matrix, pack_panel
from opsetc.schedules.layer import is_unit
from opsetc.schedules.long_products import LONGEST_PLAIN_DEPTH, may_be_long
from opsetc.schedules.typical_sizes import typical
from opsetc.targets import Cpu

BLOCK = 64  # keys; their scores stay in the L1 cache, beside the queries and the sums
MOST_VECTORS = 4  # of queries in a task
TALLEST = 8  # rows of a register tile


def attend_many(x: Operands, is_active: Dim) -> None:
    code, lanes = x.code, x.cpu.lanes
    most = min(range(1, MOST_VECTORS + 1), key=lambda count: _cycles(x, count))
    width = most * lanes
    packed = code.scratch([x.depth, width], "float32")
    sums = code.scratch([x.columns + TALLEST, width], "float32")
    totals, results = code.scratch([width], "float32"), code.scratch([width, x.columns], "float32")
    buffers, survey = _Buffers.of(x, width), survey_mask(x, is_active, width, BLOCK)
    for *index, block in code.parallel_grid(*x.batch, is_active * dims.ceildiv(x.rows, width)):
        head, first, count = x.head(index), code.index(block * width), piece_length(code, x.rows, block, width)
        pack_panel(code, rows_from(head.queries, first).transposed([1, 0]), packed, count, lanes)
        for i in code.loop(x.depth * most):
            packed.store(i * lanes, packed.load(i * lanes, lanes) * x.op.scale)
        ranges = survey and survey.at(*index, block)
        for lane, used in _sweeps(code, x.rows, count, most, lanes):
            own = (y.view(y.shape, y.strides, lane) for y in (packed, sums, totals))
            _Sweep(x, head, first + lane, minimum(count - lane, used * lanes), used, buffers, ranges).run(*own)
        copy_matrix(code, sums.transposed([1, 0]), results, count, x.columns, lanes)
        for row in code.loop(count):
            x.finish(index, first + row, results.at(row), totals[row])


def _sweeps(code: Code, rows: Dim, count: Int, most: int, lanes: int) -> Iterator[tuple[Int, int]]:
    """(first lane, vectors) of the passes over the keys that `count` queries need. The last task may have few."""
    last = (dims.ceildiv(rows, lanes) - 1) % most + 1
    if last == most or most == 1:
        yield 0, most
        return
    with code.when(lift(count) > (most - 1) * lanes):
        yield 0, most
    with code.otherwise():
        if isinstance(last, int):
            yield 0, last
        else:
            for vector in code.loop((count + (lanes - 1)) // lanes):
                yield vector * lanes, 1


def _tile(cpu: Cpu, rows: int, count: int) -> tuple[float, int]:
    """The cycles for one step on that many rows by `count` vectors, and the height of tile that takes the fewest."""
    kernel = micro_kernel_for(cpu, "float32")
    heights = [n for n in range(1, min(TALLEST, cpu.row_pointers) + 1) if tile_fits(cpu, n, count, kernel)]
    return min(((math.ceil(rows / n) * step_cycles(cpu, n, count, kernel), n) for n in heights), default=(math.inf, 1))


def _cycles(x: Operands, most: int) -> float:
    def sweep(count: int) -> float:
        depth, columns = typical(x.depth), typical(x.columns)
        return _tile(x.cpu, BLOCK, count)[0] * depth + _tile(x.cpu, columns, count)[0] * BLOCK if count else 0

    needed = math.ceil(typical(x.rows) / x.cpu.lanes)
    return math.inf if most > needed else needed // most * sweep(most) + sweep(needed % most)


class _Buffers(NamedTuple):
    """Scratch memory that a sweep may use."""

    scores: Tensor
    bias: Tensor
    errors: Tensor  # what the sums have lost by rounding
    keys: Tensor  # a block in f32, as is the next, where the cache is not
    values: Tensor

    @classmethod
    def of(cls, x: Operands, width: int) -> _Buffers:
        shapes = [BLOCK + TALLEST, width], [BLOCK, width], [x.columns + TALLEST, width]
        return cls(*(x.code.scratch(shape, "float32") for shape in (*shapes, [BLOCK, x.depth], [BLOCK, x.columns])))


class _Sweep:
    """The pass over the keys of `count` queries from `first` on, which fill `used` vectors."""

    def __init__(
        self, x: Operands, head: Head, first: Int, count: Expr, used: int, buffers: _Buffers, ranges: Tensor | None
    ) -> None:
        self.x, self.code, self.head, self.buffers, self.lanes = x, x.code, head, buffers, x.cpu.lanes
        self.first, self.count, self.used = x.code.index(first), x.code.let(count), used
        self.starts = range(0, used * self.lanes, self.lanes)
        self.scores = buffers.scores.view([BLOCK + TALLEST, used * self.lanes])
        self.largest, self.decays, self.lost, self.sinks = (
            x.code.local([used * self.lanes], "float32") for _ in range(4)
        )
        self.limits = x.code.local([2, used * self.lanes], "int32")
        self.is_long = may_be_long(x.length)
        self.ranges = ranges  # of a bias that varies by query; any other is added as it is

    def run(self, queries: Tensor, sums: Tensor, totals: Tensor) -> None:
        """Leave the weighted sums of the values in the columns of `sums`, and those of the weights in `totals`."""
        x, code, lanes = self.x, self.code, self.lanes
        has_gaps = self.ranges or x.has_limits
        self.reach = code.let(magnitude(code, queries, x.depth, len(self.starts) * lanes, lanes) if has_gaps else 0.0)
        low, high = self._keys_to_visit() if x.has_limits else (lift(0), lift(x.length))
        for lane in code.loop(self.used * lanes):
            self.sinks[lane] = self.head.sinks[self._row(lane), 0] if self.head.sinks else -math.inf
            self.largest[lane] = maximum_or_second(self.sinks[lane], LOWEST)
        # Until a query meets its first real key, masked ones have weights of 1, and huge values could overflow its
        # sums. A second attempt starts from the largest scores, and so gives what a plain softmax would.
        for attempt in code.loop(2) if self.head.bias else [1]:
            self._clear(sums, totals)
            for block in code.loop((high - low + (BLOCK - 1)) // BLOCK):
                key = code.let(low + block * BLOCK)
                self._block(queries, key, code.let(minimum(high - key, BLOCK)), sums, totals)
            if isinstance(attempt, Expr):
                with code.when(magnitude(code, sums, x.columns, self.count, lanes) < math.inf):
                    code.break_loop()

    def _row(self, lane: Int) -> Int:
        return self.first + minimum(lane, self.count - 1)

    def _keys_to_visit(self) -> tuple[Expr, Expr]:
        """Those that one of the queries sees, unless skipping the others would lose a NaN. It fills in `limits`."""
        x, code = self.x, self.code
        low, high = code.variable(lift(x.length)), code.variable(0)
        self.last_start, self.first_end = code.variable(0), code.variable(lift(x.length))
        for lane in code.loop(self.used * self.lanes):
            start, end = x.limits(self.head, self._row(lane))
            self.limits[0, lane], self.limits[1, lane] = start.astype("int32"), end.astype("int32")
            low.set(minimum(low, start))
            high.set(maximum(high, end))
            self.last_start.set(maximum(self.last_start, start))
            self.first_end.set(minimum(self.first_end, end))
        high.set(maximum(high, low))
        begin, end = x.span(self.head)
        for side in code.loop(2):
            key, stop = code.let(select(side == 0, begin, high)), code.let(select(side == 0, low, end))
            gap = None if not x.op.adds_limits else lift(math.inf)
            with code.when(~can_skip(x, self.head, key, stop - key, self.reach, gap)):
                low.set(begin)
                high.set(end)
        return code.let(low), code.let(high)

    def _clear(self, sums: Tensor, totals: Tensor) -> None:
        zero = const(0, "float32", self.lanes)
        for column in self.code.loop(self.x.columns + TALLEST):
            for start in self.starts:
                sums[column, start] = zero
                if self.is_long:
                    self.buffers.errors[column, start] = zero
        for start in self.starts:
            sink, largest = (y.vector(start, self.lanes) for y in (self.sinks, self.largest))
            totals[start], self.lost[start] = maths.exp_of_negative(sink - largest) if self.head.sinks else zero, zero

    def _block(self, queries: Tensor, key: Expr, size: Expr, sums: Tensor, totals: Tensor) -> None:
        code, head = self.code, self.head
        bias = head.bias and head.bias.view(head.bias.shape, head.bias.strides, head.bias.offset([self.first, key]))
        found = BiasRange.over(code, self.ranges, key // BLOCK, (key + size - 1) // BLOCK) if self.ranges else None
        with code.when(~self._is_hidden(found, key, size)) if found else nullcontext():
            self._score(queries, self._in_f32(rows_from(head.keys, key), size, self.buffers.keys), size)
            self._adjust(bias, found, key, size)
            self._exponentiate(size, totals)
            self._weigh(self._in_f32(rows_from(head.values, key), size, self.buffers.values), size, sums)

    def _is_hidden(self, bias: BiasRange, key: Expr, size: Expr) -> Expr:
        code = self.code
        is_hidden = code.variable(0, "int32")
        with code.when(bias.ceiling < -NEGLIGIBLE):
            least = code.variable(const(math.inf, "float32", self.lanes))
            for start in self.starts:
                least.set(minimum(self.largest.vector(start, self.lanes), least))
            gap = code.let(maths.across_lanes(least, minimum) - bias.ceiling)
            with code.when(gap > NEGLIGIBLE):
                is_hidden.set(can_skip(self.x, self.head, key, size, self.reach, gap).astype("int32"))
        return is_hidden != 0

    def _in_f32(self, source: Tensor, size: Expr, buffer: Tensor) -> Tensor:
        if source.dtype == "float32":
            return source
        for key in self.code.loop(size):
            for start, count in vectors(self.code, source.shape[1], self.lanes if is_unit(source.strides[1]) else 1):
                buffer[key, start] = as_f32(source, [key, start], count)
        return buffer

    def _products(self, left: Tensor, rows: Int, right: Tensor, steps: Int) -> Iterator[tuple[RegisterTile, Int]]:
        """(tile, first row) of `left` times `right`. The last tile may repeat a row past the end."""
        code, cpu = self.code, self.x.cpu
        height = _tile(cpu, BLOCK if isinstance(rows, Expr) else typical(rows), self.used)[1]
        rows_fill_tiles = isinstance(rows, int) and rows % height == 0 and height % self.lanes == 0
        is_by_column = cpu.multiplies_by_lane and is_unit(left.strides[0]) and rows_fill_tiles
        for number in code.loop((rows + (height - 1)) // height):
            row_of = tile_rows(code, number, height, 0, rows, is_tall=False)
            tile = (ColumnTile if is_by_column else RegisterTile)(
                code, cpu, height, self.used * self.lanes, micro_kernel_for(cpu, "float32")
            )
            tile.fill()
            own = [left.at(code.index(row_of(row))) for row in range(height)]
            if isinstance(steps, Expr) or not may_be_long(steps):
                tile.accumulate(own, right, steps)
            else:
                long_sums = LongSums(tile, code.local([*map(int, tile.sums.shape)], "float32"), steps)
                long_sums.accumulate(own, right, steps)
                long_sums.finish()
            yield tile, number * height

    def _score(self, queries: Tensor, keys: Tensor, size: Expr) -> None:
        for tile, key in self._products(keys, size, queries, self.x.depth):
            tile.copy_to(rows_from(self.scores, key))

    def _cells(self, size: Expr) -> Iterator[tuple[Int, int, Expr]]:
        for key in self.code.loop(size):
            for start in self.starts:
                yield key, start, self.scores.vector([key, start], self.lanes)

    def _adjust(self, bias: Tensor | None, found: BiasRange | None, first_key: Expr, size: Expr) -> None:
        """Apply the cap, the bias and the limits."""
        x, code, lanes, scores = self.x, self.code, self.lanes, self.scores
        if x.op.softcap > 0 or (bias and not found):
            for key, start, score in self._cells(size):
                scores[key, start] = x.biased(x.capped(score), bias[0, key]) if bias and not found else x.capped(score)
        if bias and found:
            with code.when(~found.is_zero):
                turned = self.buffers.bias.view([BLOCK, self.used * lanes])
                for key in code.loop(size):  # the spare lanes must not keep later blocks from being skipped
                    for start in self.starts:
                        turned[key, start] = const(0, "float32", lanes)
                copy_matrix(code, bias.transposed([1, 0]), turned, size, self.count, lanes)
                for key, start, score in self._cells(size):
                    scores[key, start] = x.biased(score, turned.vector([key, start], lanes))
        if x.has_limits:
            with code.when((first_key < self.last_start) | (first_key + size > self.first_end)):
                for key, start, score in self._cells(size):
                    position = (first_key + key).astype("int32")
                    begins, ends = (self.limits.vector([side, start], lanes) for side in (0, 1))
                    scores[key, start] = select((begins <= position) & (ends > position), score, x.hidden(score))

    def _exponentiate(self, size: Expr, totals: Tensor) -> None:
        """Turn the scores into weights. `decays` is by how much the earlier ones shrink, for a new largest score."""
        code, lanes = self.code, self.lanes
        peaks = {start: code.variable(self.largest.vector(start, lanes)) for start in self.starts}
        for _, start, score in self._cells(size):
            peaks[start].set(maximum_or_second(score, peaks[start]))  # a NaN comes out in the total
        added = {start: code.variable(const(0, "float32", lanes)) for start in self.starts}
        for key, start, score in self._cells(size):
            self.scores[key, start] = weight = code.let(maths.exp_of_negative(score - peaks[start]))
            added[start].set(added[start] + weight)
        for start in self.starts:
            self.decays[start] = maths.exp_of_negative(self.largest.vector(start, lanes) - peaks[start])
            self.largest[start] = peaks[start]
            self._add(totals, self.lost if self.is_long else None, start, added[start])

    def _weigh(self, values: Tensor, size: Expr, sums: Tensor) -> None:
        code = self.code

        def add(tile: RegisterTile, column: Int, errors: Tensor | None) -> None:
            for row, start in tile.cells():
                self._add(sums.at(column + row), errors and errors.at(column + row), start, tile[row, start])

        for tile, column in self._products(values.transposed([1, 0]), self.x.columns, self.scores, size):
            if not self.is_long:
                add(tile, column, None)
                continue
            with code.when(lift(self.x.length > LONGEST_PLAIN_DEPTH, "bool")):
                add(tile, column, self.buffers.errors)
            with code.otherwise():
                add(tile, column, None)

    def _add(self, sums: Tensor, errors: Tensor | None, start: Int, term: Expr) -> None:
        """Shrink a running sum and add to it. With `errors`, this is Kahan's summation."""
        decay, old = self.decays.vector(start, self.lanes), sums.vector(start, self.lanes)
        if errors:
            sums[start], errors[start] = two_sum(
                self.code, old * decay, errors.vector(start, self.lanes) * decay + term
            )
        else:
            sums[start] = old * decay + term
