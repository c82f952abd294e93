"""How rectangles of queries, keys and values reach shared memory, and how they lie there."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from opsetc.dtypes import item_size
from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.attention.operands import Operands, Source
from opsetc.schedules.gpu.code import QUAD
from opsetc.schedules.gpu.dialect import call
from opsetc.schedules.gpu.staging import BANK_QUADS

Rows: TypeAlias = Callable[[Expr], tuple[Int, Expr | bool]]  # where a row of a panel starts, and whether it exists


def pair_of(dtype: str, first: Expr, second: Expr) -> Expr:
    """Both rounded to that 16-bit type, in one word."""
    return Expr(call(f"opsetc_{dtype}_pair", "float32", first.tir, second.tir), "float32", 1, [first, second])


@dataclass(frozen=True)
class Panel:
    """Rows of an even number of quads, and one more as padding. Any 8 rows in a run then start in different banks."""

    source: Source
    height: int
    width: int
    dtype: str  # in shared memory, where two of 16 bits make a word

    @property
    def pitch(self) -> int:
        return self.width * item_size(self.dtype) // 4 + QUAD

    @property
    def words(self) -> int:
        return self.height * self.pitch

    @property
    def chunk(self) -> int:
        """The elements that a thread moves at once: whole quads on both sides."""
        return max(self.source.chunk, 4 * QUAD // item_size(self.dtype))

    @property
    def is_async(self) -> bool:
        return self.source.code.gpu.copies_async and self.source.has_quads and self.source.dtype == self.dtype

    def quads(self, threads: int) -> int:
        """That each thread reads."""
        return math.prod(self._spread(threads)[3:]) * self.chunk // self.source.chunk

    def registers(self, threads: int) -> int:
        return 0 if self.is_async else QUAD * self.quads(threads)

    def within(self, memory: Tensor, offset: Int = 0) -> Tensor:
        return memory.view([self.height, self.pitch], None, offset)

    @property
    def _quads_a_chunk(self) -> int:
        return self.chunk * item_size(self.dtype) // (4 * QUAD)

    def _spread(self, threads: int) -> tuple[int, int, int, int, int]:
        """The threads as (runs, rows, adjacent chunks of a run), and their passes down and across."""
        chunks = self.width // self.chunk
        adjacent = 1 if self.source.is_transposed else math.gcd(chunks, BANK_QUADS // self._quads_a_chunk)
        rows = min(threads // adjacent, self.height)
        runs = threads // (adjacent * rows)
        return runs, rows, adjacent, self.height // rows, math.ceil(chunks / (runs * adjacent))

    @contextmanager
    def bringing(self, x: Operands, threads: int, target: Tensor, rows: Rows, first_column: Expr) -> Iterator[None]:
        """The reads are under way during the statements inside. It has arrived after a wait for copies and a barrier.

        What does not exist arrives as zeros.
        """
        code, source, parts = x.code, self.source, self.chunk // self.source.chunk
        runs, height, adjacent, down, across = self._spread(threads)
        run, row, lane = map(x.number, code.indices(x.thread, [runs, height, adjacent]))
        if self._quads_a_chunk == 1:  # the rows of 8 threads are as far apart as their runs are long
            together = BANK_QUADS // adjacent
            row = code.let(row - row % BANK_QUADS + row % together * adjacent + row % BANK_QUADS // together)
        span = runs * adjacent * self.chunk

        def chunks() -> Iterator[tuple[Int, Int, Expr, Expr, Expr]]:
            for i, j in code.grid(down, across, unroll=True):
                own, column = x.number(row + i * height), x.number((run * adjacent + lane) * self.chunk + j * span)
                with code.when(self.width % span == 0 or column < self.width):
                    yield i, j, own, first_column + column, own * self.pitch + column // (4 // item_size(self.dtype))

        held = code.local([down, across, parts, QUAD], "float32")
        for i, j, own, column, to in chunks():
            start, exists = rows(own)
            if self.is_async:
                is_read = source.holds(column, self.width) & exists
                code.copy_async(target, to, source.memory, source.offset(start, column), QUAD, is_read)
                continue
            for n in range(parts):
                source.load(held.at(i, j, n), start, column + n * source.chunk, exists, self.width)
        yield
        if not self.is_async:
            for i, j, _, _, to in chunks():
                words = self._converted(held.at(i, j))
                for n in range(0, int(words.size), QUAD):
                    code.write(target, to + n, [words[n + k] for k in range(QUAD)])

    def _converted(self, quads: Tensor) -> Tensor:
        if self.source.dtype == self.dtype:
            return quads.flat
        floats = self.source.floats(quads)
        if self.dtype == "float32":
            return floats
        pairs = [pair_of(self.dtype, floats[i], floats[i + 1]) for i in range(0, self.chunk, 2)]
        return self.source.code.holding(pairs, "float32")
