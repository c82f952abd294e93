"""Attention for many queries, by a running softmax over blocks of keys.

A block of threads takes a tile of the queries of a group. Slices of the keys and of the values take turns in two
buffers of shared memory: while one is multiplied, the next is on its way, with one barrier a slice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeAlias

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, Tensor, minimum, select
from opsetc.relay_ops.kernel.summation import BlockedSum, two_sum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import LOWEST, Head
from opsetc.schedules.gpu.attention.operands import Operands, larger
from opsetc.schedules.gpu.attention.panels import Panel, Rows
from opsetc.schedules.gpu.attention.results import Results
from opsetc.schedules.gpu.attention.skipping import keys_to_visit
from opsetc.schedules.gpu.attention.tiles import PlainTile, TensorTile
from opsetc.schedules.gpu.attention.tiling import Tiling, best_tiling
from opsetc.schedules.gpu.tensor_tile import MMA_DEPTH
from opsetc.schedules.long_products import LONGEST_PLAIN_DEPTH, PIECE, may_be_long

_Bring: TypeAlias = Callable[[Expr, Int, Expr], AbstractContextManager[None]]  # (first key, slice, buffer)


def attend_many(x: Operands, is_active: Dim) -> None:
    code, tiling = x.code, best_tiling(x)
    tiles, pieces, parts = tiling.grid(x)
    results = Results(x, pieces, is_active, may_overflow=tiling.dtype != "float16")
    grid = [*x.groups, is_active * tiles, pieces, parts]
    # A long sum moves its part into memory now and then, which leaves the registers to the tile.
    roundings = x.length // _terms_at_once(tiling)
    is_long = dims.all_of(roundings > LONGEST_PLAIN_DEPTH, roundings // pieces > PIECE)
    cells = [tiling.tall, tiling.long + 2, tiling.threads]
    carried = code.temporary([is_long * grid[0], *grid[1:], *cells], "float32")
    for place in code.blocks(*grid, threads=tiling.threads, resident=tiling.resident(x)):
        *group, tile, piece, part = place
        # Under a causal mask the last queries take longest, so they start first.
        sweep = _Sweep(x, tiling, group, x.number((tiles - 1 - tile) * tiling.lines), x.number(part * tiling.columns))
        sweep.run(piece, pieces, results.unit(), is_long, carried.at(*place))
        sweep.store(results, piece)
    results.merge(team=1)


def _terms_at_once(tiling: Tiling) -> int:
    """That a sum takes with one rounding."""
    return MMA_DEPTH if tiling.on_tensor_cores else 1


class _Sweep:
    """One block's pass over the keys."""

    def __init__(self, x: Operands, tiling: Tiling, group: Sequence[Int], first_line: Expr, first_column: Expr) -> None:
        self.x, self.code, self.tiling, self.group = x, x.code, tiling, group
        self.first_line, self.first_column = first_line, first_column
        code, self.slices = x.code, tiling.slices(x)
        self.queries, self.keys, self.values = tiling.panels(x)
        self.tile = (TensorTile if tiling.on_tensor_cores else PlainTile)(x, tiling)
        self.buffer_words = tiling.buffer_words(x)
        self.buffers, self.current = code.shared([2 * self.buffer_words], "float32"), code.variable(0, "int32")
        self.kept = code.shared([int(self.slices) * self.queries.words], "float32") if tiling.keeps_queries else None
        self.largest, self.totals = (code.holding([n] * tiling.tall, "float32") for n in (LOWEST, 0.0))
        self.visit = keys_to_visit(x, tiling, group, first_line)

    def run(self, piece: Int, pieces: Dim, unit: Expr, is_long: Dim, carried: Tensor) -> None:
        x, code, tiling, (low, high, *_) = self.x, self.code, self.tiling, self.visit
        if pieces != 1:
            size = code.let(
                (high - low + x.number(pieces * tiling.keys - 1)) / x.number(pieces * tiling.keys) * tiling.keys
            )
            low = code.let(minimum(low + x.number(piece) * size, high))
            high = code.let(minimum(low + size, high))
        self.end = high
        self._clear(self.tile.sums)
        for _ in self._when_long(is_long):
            for i, j in code.grid(tiling.tall, tiling.long + 2):
                carried[i, j, code.thread] = select(j == tiling.long + 1, LOWEST, 0.0)
        with self._key_slice(low, 0, x.number(0)):
            for number in code.loop(self.slices if self.kept else 0):
                with self._query_slice(number, self._query_panel(number, self.current)):
                    pass
        code.commit_copies()
        rounds, period = (
            x.number((high - low + (tiling.keys - 1)) // tiling.keys),
            PIECE * _terms_at_once(tiling) // tiling.keys,
        )
        for step in code.loop(rounds):
            key = x.number(low + step * tiling.keys)
            self._score(key)
            self._exponentiate(key, unit)
            self._weigh(key)
            for _ in self._when_long(is_long):
                with code.when(x.number(step) % period == period - 1):
                    self._carry(carried, is_last=False)
        code.wait_for_copies(0)
        code.barrier()  # PoCL needs one between a loop that has them and a branch
        for _ in self._when_long(is_long):
            self._carry(carried, is_last=True)

    def store(self, results: Results, piece: Int) -> None:
        x, code, tiling, tile = self.x, self.code, self.tiling, self.tile
        totals = self._across(self.totals, Expr.__add__)
        for store in results.stores(piece):
            for i in code.loop(tiling.tall, unroll=True):
                line = self.first_line + tile.line(i)
                with code.when(line < x.lines):
                    store_sums = store(x.query(self.group, line), self.largest[i], totals[i])
                    for run in code.loop(tiling.long // tile.run, unroll=True):
                        sums = [tile.sums[tile.cell(i, run * tile.run + n, tiling.long)] for n in range(tile.run)]
                        store_sums(self.first_column + tile.column(run * tile.run), sums)

    # The slices

    def _bringing(self, panel: Panel, target: Tensor, rows: Rows, column: Expr) -> AbstractContextManager[None]:
        return panel.bringing(self.x, self.tiling.threads, target, rows, column)

    def _rows_from(self, panel: Panel, first: Expr) -> Rows:
        index = self.x.shared_index(self.group)
        return lambda row: (panel.source.start(index, first + row), first + row < self.end)

    def _query_panel(self, number: Int, buffer: Expr) -> Tensor:
        if self.kept:
            return self.queries.within(self.kept, self.x.number(number * self.queries.words))
        return self.queries.within(self.buffers, buffer + self.keys.words)

    def _query_slice(self, number: Int, target: Tensor) -> AbstractContextManager[None]:
        x = self.x

        def rows(line: Expr) -> tuple[Int, bool]:
            return x.queries.start(*x.query(self.group, self.first_line + line)), True

        return self._bringing(self.queries, target, rows, x.number(number * self.tiling.depth))

    @contextmanager
    def _key_slice(self, key: Expr, number: Int, buffer: Expr) -> Iterator[None]:
        target, column = self.keys.within(self.buffers, buffer), self.x.number(number * self.tiling.depth)
        with self._bringing(self.keys, target, self._rows_from(self.keys, key), column), ExitStack() as stack:
            if not self.kept:
                stack.enter_context(self._query_slice(number, self._query_panel(number, buffer)))
            yield

    def _value_slice(self, key: Expr, number: Int, buffer: Expr) -> AbstractContextManager[None]:
        rows = self._rows_from(self.values, self.x.number(key + number * self.tiling.value_keys))
        return self._bringing(self.values, self.values.within(self.buffers, buffer), rows, self.first_column)

    def _steps(self, count: Dim, own: _Bring, key: Expr, following: _Bring, next_key: Expr) -> Iterator[Int]:
        """The numbers of `count` slices, each while it is in the current buffer. The last brings the other kind."""
        code = self.code

        @contextmanager
        def step(bring: _Bring, key: Expr, number: Int) -> Iterator[None]:
            code.wait_for_copies(0)
            code.barrier()
            free = code.let(self.buffer_words - self.current)
            with bring(key, number, free):
                code.commit_copies()
                yield
            self.current.set(free)

        for number in code.loop(count - 1):
            with step(own, key, number + 1):
                yield number
        with step(following, next_key, 0):
            yield count - 1

    # One block of keys

    def _score(self, key: Expr) -> None:
        x, scores = self.x, self.tile.scores
        self._clear(scores)
        blocks = BlockedSum(self.code, "sum", [scores] if may_be_long(x.depth) else [], x.depth, block=1)
        for number in self._steps(self.slices, self._key_slice, key, self._value_slice, key):
            self.tile.score(self._query_panel(number, self.current), self.keys.within(self.buffers, self.current))
            blocks.step()
        blocks.finish()

    def _exponentiate(self, key: Expr, unit: Expr) -> None:
        """Turn the products into weights, and shrink the earlier sums for any new largest score."""
        x, code, tiling, tile, scores = self.x, self.code, self.tiling, self.tile, self.tile.scores

        def cells(i: Int) -> Iterator[tuple[Int, Expr]]:
            for j in code.loop(tiling.wide, unroll=True):
                yield tile.cell(i, j, tiling.wide), key + tile.key(j)

        def lines() -> Iterator[tuple[Int, Head, Expr]]:
            for i in code.loop(tiling.tall, unroll=True):
                index, row = x.query(self.group, self.first_line + tile.line(i))
                yield i, x.head(index), row

        for i, head, row in lines():
            for at, own in cells(i):
                scores[at] = x.score(head, row, own, scores[at])
        with code.when((key < self.visit.last_start) | (key + tiling.keys > minimum(self.visit.first_end, self.end))):
            for i, head, row in lines():
                limits = [x.number(limit) for limit in x.limits(head, row)]
                for at, own in cells(i):
                    scores[at] = x.limited(code.let(scores[at]), own, limits, self.end)
        own_peaks = code.holding([self.largest[i] for i in range(tiling.tall)], "float32")
        for i in code.loop(tiling.tall, unroll=True):
            for at, _ in cells(i):
                own_peaks[i] = larger(scores[at], own_peaks[i])  # a NaN comes out in the total
        peaks = self._across(own_peaks, larger)
        for i in code.loop(tiling.tall, unroll=True):
            decay, added = x.power(self.largest[i], peaks[i]), code.variable(0.0)
            for at, _ in cells(i):
                weight = code.let(x.power(scores[at], peaks[i]) * unit)
                added.set(added + weight)
                scores[at] = x.factor(weight)
            self.largest[i], self.totals[i] = peaks[i], self.totals[i] * decay + added
            for j in code.loop(tiling.long, unroll=True):
                tile.sums[tile.cell(i, j, tiling.long)] *= x.factor(decay)
        tile.pass_on_weights()

    def _weigh(self, key: Expr) -> None:
        keys, size = self.tiling.keys, self.tiling.value_keys
        for number in self._steps(keys // size, self._value_slice, key, self._key_slice, key + keys):
            self.tile.weigh(self.values.within(self.buffers, self.current), self.x.number(number * size))

    def _clear(self, cells: Tensor) -> None:
        for i in self.code.loop(cells.size, unroll=True):
            cells[i] = 0.0

    def _across(self, own: Tensor, merge: Callable[[Expr, Expr], Expr]) -> Tensor:
        """For each query, over the threads that share it."""
        values = [own[i] for i in range(self.tiling.tall)]
        return self.code.holding(self.code.each_across(values, merge, self.tiling.across, self.tile.spacing), "float32")

    # Long sums

    def _when_long(self, is_long: Dim) -> Iterator[None]:
        if is_long != 0:
            with self.code.when(is_long):
                yield

    def _carry(self, carried: Tensor, is_last: bool) -> None:
        """Kahan's summation, with what has been carried: a query's sums, their total, and its largest score then."""
        x, code, tile, long = self.x, self.code, self.tile, self.tiling.long

        def move(cells: Tensor, at: Int, memory: Tensor, decay: Expr) -> None:
            earlier = code.let(memory[code.thread] * decay)
            if is_last:
                cells[at] += earlier
            else:
                memory[code.thread], cells[at] = two_sum(code, earlier, cells[at])

        for i in code.loop(self.tiling.tall, unroll=True):
            decay = x.power(carried[i, long + 1, code.thread], self.largest[i])
            carried[i, long + 1, code.thread] = self.largest[i]
            move(self.totals, i, carried.at(i, long), decay)
            for j in code.loop(long, unroll=True):
                move(tile.sums, tile.cell(i, j, long), carried.at(i, j), x.factor(decay))
