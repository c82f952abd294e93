"""Attention for one or a few queries, as when a decoder takes a step: it runs at the speed at which the cache is read.

Vectors lie along a key or value. A task takes a piece of the keys for all the queries that share them, so that even one
head keeps several threads busy. A second kernel merges the pieces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, maths, maximum, minimum, unravel
from opsetc.relay_ops.kernel.expr import maximum_or_second
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import LOWEST, Head, as_f32, rows_from
from opsetc.schedules.cpu.attention.operands import Operands
from opsetc.schedules.cpu.loops import across_each, covering_vectors, piece_length, vectors, widened
from opsetc.schedules.cpu.register_tile import CACHE_LINE, Prefetcher, RegisterTile, micro_kernel_for, panels, tile_fits
from opsetc.schedules.layer import is_unit

MOST_QUERIES = 8  # of a head; with more, a vector of queries costs less than the sums across lanes
WIDEST = 512  # of a key or value, since the code for one is unrolled
SHORTEST_PIECE, LONGEST_PIECE = 64, 128  # keys
MOST_TOGETHER = 4  # heads that take each vector of values from one load
AHEAD = 32  # keys or values, for prefetching; it takes a fifth off a cache that comes from memory (Zen 5)
MERGED = 32  # queries in a task that merges, so that one step of one sample wakes no threads


def is_for_few(x: Operands) -> Dim:
    _, keys, values, *_ = x.whole
    is_narrow = all(size in range(1, WIDEST + 1) for size in (x.depth, x.columns) if isinstance(size, int))
    is_adjacent = any(map(is_unit, keys.strides[-2:])) and is_unit(values.strides[-1])
    is_suited = dims.is_static(x.depth, x.columns) and is_narrow and is_adjacent
    return dims.all_of(int(is_suited), x.rows <= MOST_QUERIES)


def attend_few(x: Operands, is_active: Dim) -> None:
    code, lanes = x.code, x.cpu.lanes
    pieces = dims.select(x.length <= SHORTEST_PIECE, 1, dims.round_up(dims.ceildiv(x.length, LONGEST_PIECE), 2))
    # For each query and piece: the mean of its values by their weights, then the largest score and the weights' total.
    width = dims.round_up(x.columns, lanes)
    partials = code.temporary([*x.batch, is_active * x.rows, pieces, width + lanes], "float32")
    _attend_pieces(x, is_active * pieces, partials)
    _merge_pieces(x, is_active, partials)


def _attend_pieces(x: Operands, pieces: Dim, partials: Tensor) -> None:
    code, lanes, sharers = x.code, x.cpu.lanes, x.sharers
    together = max(n for n in range(1, MOST_TOGETHER + 1) if sharers % n == 0)
    width = int(partials.shape[-1]) - lanes
    scores = code.scratch([together, LONGEST_PIECE + lanes], "float32")
    queries = code.scratch([together, dims.round_up(x.depth, lanes)], "float32")
    for *outer, piece in code.parallel_grid(*(x.batch[:-1] if sharers > 1 else x.batch), pieces):

        def index_of(member: Int) -> list[Int]:
            return [*outer, member] if sharers > 1 else outer  # noqa: B023  (called at once)

        shared = x.head(index_of(0))
        low, high = x.span(shared)
        size = code.let(
            (maximum((high - low + (pieces - 1)) / pieces, SHORTEST_PIECE // 2) + (lanes - 1)) // lanes * lanes
        )
        first = code.let(minimum(low + piece * size, high))
        count = code.let(minimum(high - first, size))
        keys, values = rows_from(shared.keys, first), rows_from(shared.values, first)
        for row, group in code.grid(x.rows, sharers // together):
            for member, column in code.grid(together, x.depth):
                queries[member, column] = x.head(index_of(group * together + member)).queries[row, column] * x.op.scale
            (_score if is_unit(keys.strides[1]) else _score_columns)(x, queries, keys, count, scores)
            for member in code.loop(together):
                index = index_of(group * together + member)
                _adjust(x, x.head(index), row, first, count, scores.at(member))
                result = partials.at(*index, row, piece)
                result[width], result[width + 1] = _softmax(code, scores.at(member), count, lanes)
            results = [partials.at(*index_of(group * together + member), row, piece) for member in range(together)]
            _weigh(x, scores, values, count, results)


def _score(x: Operands, queries: Tensor, keys: Tensor, count: Expr, scores: Tensor) -> None:
    code, lanes, depth = x.code, x.cpu.lanes, int(x.depth)
    parts = [(start, min(lanes, depth - start)) for start in range(0, depth, lanes)]

    def products(member: Int, own: Sequence[Int]) -> list[Expr]:
        """For each key, a vector whose lanes add up to its score."""
        sums = [const(0, "float32", lanes)] * len(own)
        for start, used in parts:
            query = code.let(widened(queries.vector([member, start], used), lanes))
            for i, key in enumerate(own):
                term = widened(as_f32(keys, [key, start], used), lanes) * query
                sums[i] = code.let(term + sums[i] if start else term)
        return sums

    whole, together = code.let(count // lanes), int(queries.shape[0])
    for number in code.loop(whole):
        first = code.index(number * lanes)
        for member in code.loop(together):
            _prefetcher(code, keys)(first + member * lanes // together, math.ceil(lanes / together))
            scores[member, first] = across_each(code, products(member, [first + i for i in range(lanes)]))
    for key in code.loop(whole * lanes, count):
        for member in code.loop(queries.shape[0]):
            scores[member, key] = maths.across_lanes(products(member, [key])[0], Expr.__add__)


def _score_columns(x: Operands, queries: Tensor, keys: Tensor, count: Expr, scores: Tensor) -> None:
    """For keys that are the columns of their matrix. Vectors then lie across the keys."""
    code, lanes, together = x.code, x.cpu.lanes, int(queries.shape[0])
    for start, width in covering_vectors(code, count, (8 if together == 1 else 2) * lanes, lanes):
        sums = [code.variable(const(0, "float32", width)) for _ in range(together)]
        for step in code.loop(x.depth):
            elements = code.let(as_f32(keys, [start, step], width))
            for line in range(0, width, CACHE_LINE // item_size(keys.dtype)):
                code.prefetch(keys, keys.offset([start + line + LONGEST_PIECE, step]))
            for member, total in enumerate(sums):
                total.set(elements * queries[member, step] + total)
        for member, total in enumerate(sums):
            scores[member, start] = total


def _prefetcher(code: Code, matrix: Tensor) -> Prefetcher:
    """It takes the rows that are being read."""

    def fetch(first: Int, count: int) -> None:
        for row in range(AHEAD, AHEAD + count):
            for start in range(0, int(matrix.shape[1]), CACHE_LINE // item_size(matrix.dtype)):
                code.prefetch(matrix, matrix.offset([first + row, start]))

    return fetch


def _adjust(x: Operands, head: Head, row: Int, first: Expr, count: Expr, scores: Tensor) -> None:
    """Apply the cap, the bias and the limits."""
    code = x.code
    if head.bias or x.op.softcap > 0:
        for start, used in vectors(code, count, x.cpu.lanes if not head.bias or is_unit(head.bias.strides[1]) else 1):
            score = x.capped(scores.vector(start, used))
            scores[start] = x.biased(score, head.bias.vector([row, first + start], used)) if head.bias else score
    if x.has_limits:
        begin, end = (maths.clamp(limit - first, 0, count) for limit in x.limits(head, row))
        for bounds in ((0, begin), (end, count)):
            for key in code.loop(*bounds):
                scores[key] = x.hidden(scores[key])


def _softmax(code: Code, scores: Tensor, count: Expr, lanes: int) -> tuple[Expr, Expr]:
    """In place. It gives the largest score, and the total of the weights before they were scaled to add up to 1.

    Scaled, they cannot make a sum of huge values overflow, even in a piece that has only masked keys.
    """
    scores[count] = const(-math.inf, "float32", lanes)  # whole vectors then cover the scores
    steps = code.let((count + (lanes - 1)) // lanes)
    peaks, sums = (code.variable(const(number, "float32", lanes)) for number in (LOWEST, 0))
    for i in code.loop(steps):
        peaks.set(maximum_or_second(scores.vector(i * lanes, lanes), peaks))
    largest = code.let(maths.across_lanes(peaks, maximum_or_second))
    for i in code.loop(steps):
        scores[i * lanes] = weights = code.let(maths.exp_of_negative(scores.vector(i * lanes, lanes) - largest))
        sums.set(sums + weights)
    total = code.let(maths.across_lanes(sums, Expr.__add__))
    scale = code.let(1.0 / maximum(total, 1.0))  # it is 0, or has a term of 1
    for i in code.loop(steps):
        scores[i * lanes] = scores.vector(i * lanes, lanes) * scale
    return largest, total


def _weigh(x: Operands, weights: Tensor, values: Tensor, count: Expr, results: Sequence[Tensor]) -> None:
    code, cpu, lanes, height = x.code, x.cpu, x.cpu.lanes, len(results)
    micro_kernel, needed = micro_kernel_for(cpu, "float32"), int(dims.ceildiv(x.columns, lanes))
    most = max(n for n in range(1, 9) if tile_fits(cpu, height, n, micro_kernel))
    width = math.ceil(needed / math.ceil(needed / most)) * lanes
    for panel, used in panels(code, 0, dims.ceildiv(x.columns, width), x.columns, width):
        assert isinstance(used, int)
        own = values.view([values.shape[0], used], values.strides, panel * width)

        def right(key: Int, start: int) -> Expr:
            return widened(as_f32(own, [key, start], min(lanes, used - start)), lanes)  # noqa: B023

        tile = RegisterTile(code, cpu, height, used, micro_kernel)
        tile.fill()
        tile.accumulate([weights.at(member) for member in range(height)], right, count, [_prefetcher(code, own)])
        for member, result in enumerate(results):
            for start in tile.starts:
                result[panel * width + start] = tile[member, start]


def _each_query(x: Operands, is_active: Dim) -> Iterator[list[Int]]:
    total = dims.product(x.batch) * x.rows
    for task in x.code.parallel(is_active * dims.ceildiv(total, MERGED)):
        for number in x.code.loop(piece_length(x.code, total, task, MERGED)):
            yield list(map(x.code.index, unravel(x.code.index(task * MERGED + number), [*x.batch, x.rows])))


def _merge_pieces(x: Operands, is_active: Dim, partials: Tensor) -> None:
    code, lanes, pieces = x.code, x.cpu.lanes, partials.shape[-2]
    width = int(partials.shape[-1]) - lanes
    for *index, row in _each_query(x, is_active):
        own, sinks = partials.at(*index, row), x.head(index).sinks
        sink = code.let(sinks[row, 0] if sinks else -math.inf)
        largest = code.variable(maximum_or_second(sink, LOWEST))
        for piece in code.loop(pieces):
            largest.set(maximum_or_second(own[piece, width], largest))
        sums = code.local([width + lanes], "float32")  # the last vector has the total of the weights
        for start in code.loop(width // lanes):
            sums[start * lanes] = const(0, "float32", lanes)
        sums[width] = maths.exp_of_negative(sink - largest).broadcast(lanes)
        blocks = BlockedSum(code, "sum", [sums], pieces, lanes)
        for piece in code.loop(pieces):
            share = code.let(maths.exp_of_negative(own[piece, width] - largest) * own[piece, width + 1])
            for start in code.loop(width // lanes):
                sums[start * lanes] = own.vector([piece, start * lanes], lanes) * share + sums.vector(
                    start * lanes, lanes
                )
            sums[width] = sums.vector(width, lanes) + share
            blocks.step()
        blocks.finish()
        x.finish(index, row, sums, sums[width])
