"""From a query's weighted sums to its result. If several blocks share its keys, a second kernel merges their pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, lift, minimum, select
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import LOWEST
from opsetc.schedules.gpu.attention.operands import Operands, Query, larger
from opsetc.schedules.gpu.code import QUAD
from opsetc.schedules.gpu.site import run_length

MERGING_THREADS, RESIDENT = 128, 6  # a thread then has 80 registers
AT_ONCE = 4  # pieces whose reads a thread has under way

StoreSums: TypeAlias = Callable[[Expr, Sequence[Expr]], None]  # (column, a quad or a pair of sums)
StoreQuery: TypeAlias = Callable[[Query, Expr, Expr], StoreSums]  # (query, its largest score, its weights' total)


class Results:
    def __init__(self, x: Operands, pieces: Dim, is_active: Dim, may_overflow: bool = True) -> None:
        self.x, self.code, self.pieces, self.may_overflow = x, x.code, pieces, may_overflow
        self.merged = is_active * (pieces > 1) * dims.product(x.batch) * x.rows
        self.quads = dims.ceildiv(x.columns, QUAD)
        # For each query and piece: a quad with the largest score and the total of the weights, then the sums.
        self.partials = x.code.temporary([self.merged, pieces, (1 + self.quads) * QUAD], "float32")

    def unit(self) -> Expr:
        """The weight of the largest score. All weights together stay below 1, so no sum of finite values overflows.

        With 1, huge values under a mask would, until a query has met its first real key.
        """
        return self.code.let(0.5 / lift(dims.power_of_two(self.x.length), "float32") if self.may_overflow else 1.0)

    def stores(self, piece: Int) -> Iterator[StoreQuery]:
        """One for each way that the results may go, in its branch."""
        is_split = self.pieces > 1
        for store, condition in ((self._finish, 1 - is_split), (partial(self._keep, piece), is_split)):
            if condition != 0:
                with self.code.when(condition):
                    yield store

    def _keep(self, piece: Int, query: Query, largest: Expr, total: Expr) -> StoreSums:
        code, partials = self.code, self.partials
        start = code.index(partials.offset([self.x.query_number(*query), piece]))

        def store(column: Expr, sums: Sequence[Expr]) -> None:
            with code.when(column == 0):
                code.write(partials, start, [largest, total])
            with code.when(column < self.x.columns):
                code.write(partials, start + QUAD + column, sums)

        return store

    def _finish(self, query: Query, largest: Expr, total: Expr) -> StoreSums:
        x, code = self.x, self.code
        share, sinks = lift(1.0), x.head(query.batch_index).sinks
        if sinks:
            sink = code.let(sinks[query.row, 0])
            peak = code.let(larger(sink, largest))
            share = x.power(largest, peak)
            total = code.let(total * share + x.power(sink, peak) * self.unit())
        # A sum over no keys is 0, not 0 / 0.
        scale = code.let(select(total > 0 if x.op.zeroes_nan else x.length > 0, share / total, 0.0))
        number = code.index(x.query_number(*query))

        def store(column: Expr, sums: Sequence[Expr]) -> None:
            run = min(run_length(x.columns), len(sums))
            for i in range(0, len(sums), run):
                with code.when(column + i < x.columns):
                    x.site.store_run(number, code.narrow(column + i), [value * scale for value in sums[i : i + run]])

        return store

    def merge(self, team: int) -> None:
        """The second kernel. A `team` of threads shares the pieces of a quad of one query."""
        x, code, pieces, count = self.x, self.code, self.pieces, self.merged * self.quads
        if count == 0:
            return
        threads = min(MERGING_THREADS, code.gpu.most_threads)
        spacing = threads // team
        for (block,) in code.blocks(dims.ceildiv(count, spacing), threads=threads, resident=RESIDENT):
            member, item = code.let(code.thread // spacing), code.let(block * spacing + code.thread % spacing)
            *index, row, quad = code.indices(code.let(minimum(item, count - 1)), [*x.batch, x.rows, self.quads])
            query, column = Query(index, lift(row, code.index_type)), x.number(quad * QUAD)
            own, last = self.partials.at(code.index(x.query_number(*query))), x.number(pieces - 1)

            def each_piece() -> Iterator[tuple[Expr, Expr]]:
                """Its offset, and whether it exists. No branch holds up the reads."""
                for step in code.counting(dims.ceildiv(pieces, team * AT_ONCE)):
                    for i in code.counting(AT_ONCE, unroll=True):
                        piece = x.number((step * AT_ONCE + i) * team + member)
                        yield code.let(own.offset([code.narrow(minimum(piece, last))])), piece <= last

            peak = code.variable(LOWEST)
            for start, _ in each_piece():
                peak.set(larger(own.load(start), peak))
            largest = code.across(peak, larger, team, spacing)
            sums = code.holding([0.0] * (1 + QUAD), "float32")  # the total of the weights comes first
            blocks = BlockedSum(code, "sum", [sums], dims.ceildiv(pieces, team), block=1)
            for start, exists in each_piece():
                share = x.power(own.load(start), largest)
                terms = [own.load(start + 1), *code.read(own, start + QUAD + column, QUAD)]
                for i, term in enumerate(terms):
                    sums[i] += select(exists, code.let(term * (x.factor(share) if i else share)), 0.0)
                blocks.step()
            blocks.finish()
            total, *merged = code.each_across([sums[i] for i in range(1 + QUAD)], Expr.__add__, team, spacing)
            with code.when((item < count) & (member == 0)):
                self._finish(query, largest, total)(column, merged)
