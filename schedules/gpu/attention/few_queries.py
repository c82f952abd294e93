"""Attention for one or a few queries, as when a decoder takes a step: it runs at the speed at which the cache is read.

A block takes a short piece of the keys, for several queries that share them. Keys and values go straight to registers,
adjacent threads along a row, and shared memory only serves to add up the threads' parts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, Tensor, minimum
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import LOWEST
from opsetc.schedules.gpu.attention.operands import Operands, Source, larger
from opsetc.schedules.gpu.attention.results import Results
from opsetc.schedules.gpu.code import QUAD, WARP
from opsetc.schedules.long_products import may_be_long
from opsetc.schedules.typical_sizes import typical

MOST_QUERIES = 4  # of a head
MOST_TOGETHER = 8  # queries that take each key and value from one load
THREADS = 128
LANES = 8  # threads that read a key; their quads fill a cache line
MOST_IN_FLIGHT = 16  # quads that a thread reads before it uses one
MERGERS = 16  # threads that share the pieces of a result


def is_for_few(x: Operands) -> Dim:
    return x.rows <= MOST_QUERIES


def attend_few(x: Operands, is_active: Dim) -> None:
    plan = _Plan(x)
    pieces = dims.maximum(dims.ceildiv(x.length, plan.keys), 1)
    results, bundles = Results(x, pieces, is_active), dims.ceildiv(x.lines, plan.together)
    grid = [*x.groups, pieces, is_active * bundles]
    for *group, piece, bundle in x.code.blocks(*grid, threads=plan.threads, resident=plan.resident):
        _Piece(x, plan, group, piece, bundle).run(results)
    results.merge(MERGERS)


class _Plan:
    def __init__(self, x: Operands) -> None:
        self.threads = min(THREADS, x.code.gpu.most_threads)
        lines = x.lines if isinstance(x.lines, int) else x.sharers
        self.together = math.ceil(lines / math.ceil(lines / MOST_TOGETHER))
        chunks = int(dims.power_of_two(math.ceil(typical(x.columns) / x.values.chunk)))
        self.value_lanes = min(max(chunks, LANES), self.threads // QUAD)
        is_light = self.value_lanes <= MOST_IN_FLIGHT and self.together <= MOST_TOGETHER // 2
        self.keys = self.threads if is_light else self.threads // 2
        # Blocks on a core, which leave a thread all the registers, or 168, or 128.
        self.resident = 2 if self.together > MOST_TOGETHER // 2 else 3 if x.code.index_type == "int64" else 4


class _Piece:
    """The work of one block."""

    def __init__(self, x: Operands, plan: _Plan, group: Sequence[Int], piece: Int, bundle: Int) -> None:
        self.x, self.code, self.plan, self.group, self.piece = x, x.code, plan, group, piece
        code, self.index = x.code, x.shared_index(group)
        self.line = x.number(bundle * plan.together)
        low, high = x.span(x.head(self.index))
        self.first, self.end = x.number(low + piece * plan.keys), x.number(high)
        # Both rounds of adding use the same memory. The padding spreads a warp's parts of scores over all banks.
        pitch = plan.together * plan.keys + WARP // LANES
        parts = code.shared([max(LANES * pitch, plan.together * x.values.chunk * plan.threads)], "float32")
        self.products = parts.view([LANES, plan.together, plan.keys], [pitch, plan.keys, 1])
        self.sums = parts.view([plan.together, x.values.packing, plan.threads, QUAD])
        self.weights = code.shared([plan.together, plan.keys], "float32")
        self.largest, self.totals = (code.shared([plan.together], "float32") for _ in range(2))
        self.lane, self.team = code.let(x.thread % plan.value_lanes), code.let(x.thread // plan.value_lanes)
        self.share = plan.keys * plan.value_lanes // plan.threads  # keys whose values a thread weighs
        self.values = code.local([self.share, QUAD], "float32")

    def run(self, results: Results) -> None:
        x, code, stride = self.x, self.code, self.plan.value_lanes * self.x.values.chunk
        self._multiply()
        self._fetch_values(x.number(0), stride)
        code.barrier()
        self._exponentiate(results.unit())
        steps = dims.ceildiv(x.columns, stride)
        for step in code.loop(steps):
            column = x.number(step * stride)
            code.barrier()
            self._weigh()
            if steps != 1:
                with code.when(column + stride < x.columns):
                    self._fetch_values(column + stride, stride)
            code.barrier()
            self._store(results, column)

    def _multiply(self) -> None:
        """Each thread's part of the products of the queries with its team's keys."""
        x, code, plan, chunk = self.x, self.code, self.plan, self.x.keys.chunk
        teams, stride = plan.threads // LANES, LANES * chunk
        team, lane = (x.thread % teams, x.thread // teams) if x.keys.is_transposed else _divided(x.thread, LANES)
        count, steps = plan.keys // teams, dims.ceildiv(x.depth, stride)
        sums = code.holding([0.0] * (plan.together * count), "float32").view([plan.together, count])
        blocks = BlockedSum(code, "sum", [sums] if may_be_long(x.depth) else [], x.depth)
        for step in code.loop(steps, unroll=dims.certain(steps * count <= MOST_IN_FLIGHT)):
            column, quads = x.number(step * stride + lane * chunk), code.local([count, QUAD], "float32")
            for i in code.loop(count, unroll=True):
                key = x.number(self.first + team + i * teams)
                x.keys.load(quads.at(i), x.keys.start(self.index, key), column, key < self.end, stride)
            keys = x.keys.floats(quads).view([count, chunk])
            for member in code.loop(plan.together, unroll=True):
                start = x.queries.start(*x.query(self.group, x.number(self.line + member)))
                query = _row_part(x.queries, start, column, chunk, stride)
                for n, i in code.grid(chunk, count, unroll=True):
                    sums[member, i] = query[n] * keys[i, n] + sums[member, i]
            blocks.step()
        blocks.finish()
        for member, i in code.grid(plan.together, count, unroll=True):
            self.products[lane, member, team + x.number(i * teams)] = sums[member, i]

    def _fetch_values(self, first_column: Expr, stride: int) -> None:
        x = self.x
        column = x.number(first_column + self.lane * x.values.chunk)
        for i in self.code.loop(self.share, unroll=True):
            key = x.number(self.first + self.team * self.share + i)
            x.values.load(self.values.at(i), x.values.start(self.index, key), column, key < self.end, stride)

    def _exponentiate(self, unit: Expr) -> None:
        x, code, plan = self.x, self.code, self.plan
        team = min(plan.threads // int(dims.power_of_two(plan.together)), WARP)
        number, lane = _divided(x.thread, team)
        member, is_real = code.let(minimum(number, plan.together - 1)), number < plan.together
        index, row = x.query(self.group, self.line + member)
        head, scores = x.head(index), code.local([plan.keys // team], "float32")
        limits = [x.number(limit) for limit in x.limits(head, row)]

        def each_key() -> Iterator[tuple[Int, Expr]]:
            for i in code.loop(plan.keys // team, unroll=True):
                yield i, x.number(lane + i * team)

        peak, total = code.variable(LOWEST), code.variable(0.0)
        for i, key in each_key():
            product = code.let(_added([self.products[n, member, key] for n in range(LANES)]))
            scores[i] = -math.inf
            with code.when(self.first + key < self.end):
                scores[i] = x.limited(
                    code.let(x.score(head, row, self.first + key, product)), self.first + key, limits, self.end
                )
            peak.set(larger(scores[i], peak))
        largest = code.across(peak, larger, team)
        for i, key in each_key():
            weight = code.let(x.power(scores[i], largest) * unit)
            total.set(total + weight)
            with code.when(is_real):
                self.weights[member, key] = x.factor(weight)
        whole = code.across(total, Expr.__add__, team)
        with code.when(is_real & (lane == 0)):
            self.largest[member], self.totals[member] = largest, whole

    def _weigh(self) -> None:
        x, code, chunk = self.x, self.code, self.x.values.chunk
        sums = code.holding([0.0] * (self.plan.together * chunk), "float32").view([self.plan.together, chunk])
        for quad in code.loop(self.share // QUAD, unroll=True):
            values = x.values.floats(self.values.view([QUAD, QUAD], None, quad * QUAD * QUAD)).view([QUAD, chunk])
            for member in code.loop(self.plan.together, unroll=True):
                start = x.number(self.weights.offset([member, self.team * self.share + quad * QUAD]))
                for i, weight in enumerate(code.read(self.weights, start, QUAD)):
                    for n in code.loop(chunk, unroll=True):
                        sums[member, n] = weight * values[i, n] + sums[member, n]
        for member, part in code.grid(self.plan.together, x.values.packing, unroll=True):
            to = x.number(self.sums.offset([member, part, x.thread]))
            code.move(self.sums, to, sums, sums.offset([member, part * QUAD]), QUAD)

    def _store(self, results: Results, first_column: Expr) -> None:
        """Add up the teams' sums, a quad for each thread."""
        x, code, plan = self.x, self.code, self.plan
        shape = [plan.together, x.values.packing, plan.value_lanes]
        for step in code.loop(math.ceil(math.prod(shape) / plan.threads)):
            member, part, lane = map(
                x.number, code.indices(x.number(step * plan.threads + x.thread), [plan.threads, *shape[1:]])
            )
            with code.when((member < plan.together) & (self.line + member < x.lines)):
                teams = range(0, plan.threads, plan.value_lanes)
                quads = [code.read(self.sums, self.sums.offset([member, part, lane + n]), QUAD) for n in teams]
                sums = [code.let(_added(terms)) for terms in zip(*quads)]
                query = x.query(self.group, self.line + member)
                column = x.number(first_column + lane * x.values.chunk + part * QUAD)
                for store in results.stores(self.piece):
                    store(query, code.let(self.largest[member]), code.let(self.totals[member]))(column, sums)


def _divided(number: Expr, divisor: int) -> tuple[Expr, Expr]:
    return number // divisor, number % divisor


def _row_part(source: Source, start: Int, column: Expr, count: int, stride: int) -> Tensor:
    quads = source.code.local([count // source.chunk, QUAD], "float32")
    for i in range(count // source.chunk):
        source.load(quads.at(i), start, column + i * source.chunk, True, stride)
    return source.floats(quads)


def _added(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _added(terms[:half]) + _added(terms[half:]) if half else terms[0]
