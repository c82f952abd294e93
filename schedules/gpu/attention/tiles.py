"""The scores and the sums that one thread holds in registers, and the two products that fill them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.dialect import tirx
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.attention.operands import Operands
from opsetc.schedules.gpu.attention.panels import pair_of
from opsetc.schedules.gpu.attention.tiling import Tiling
from opsetc.schedules.gpu.code import QUAD, WARP
from opsetc.schedules.gpu.tensor_tile import MMA_COLUMNS, MMA_DEPTH, MMA_ROWS

UNROLLED_DEPTH = 16


class Tile:
    """Of `tall` queries. The `across` threads that share them are `spacing` apart."""

    spacing: int
    run: int  # adjacent columns

    def __init__(self, x: Operands, tiling: Tiling) -> None:
        self.x, self.code, self.tiling = x, x.code, tiling
        self.scores = x.code.local([tiling.tall * tiling.wide], "float32")
        self.sums = x.code.local([tiling.tall * tiling.long], "float32")

    def cell(self, i: Int, j: Int, count: int) -> Int:
        """Where element `j` of `count` is kept for query `i`."""
        raise NotImplementedError

    def line(self, i: Int) -> Expr:
        """Of the block, as are the next two."""
        raise NotImplementedError

    def key(self, j: Int) -> Expr:
        raise NotImplementedError

    def column(self, j: Int) -> Expr:
        raise NotImplementedError

    def score(self, queries: Tensor, keys: Tensor) -> None:
        """Add the products over one slice of the depth."""
        raise NotImplementedError

    def pass_on_weights(self) -> None:
        """They have taken the place of the scores. A barrier follows."""

    def weigh(self, values: Tensor, first_key: Expr) -> None:
        raise NotImplementedError


class PlainTile(Tile):
    """With f32 multiply-adds. The weights pass through shared memory.

    Of four adjacent threads, each two read the same quad on either side, which halves the cycles of a read.
    """

    spacing, run = 2, QUAD

    def __init__(self, x: Operands, tiling: Tiling) -> None:
        super().__init__(x, tiling)
        self.down = tiling.lines // tiling.tall
        pair, place, odd = map(x.number, x.code.indices(x.thread, [self.down // 2, tiling.across, 2]))
        self.y, self.place = x.code.let(pair * 2 + odd), place
        self.weights = x.code.shared([tiling.lines, tiling.weights_pitch], "float32")

    def cell(self, i: Int, j: Int, count: int) -> Int:
        return i * count + j

    def line(self, i: Int) -> Expr:
        return self.x.number(self.y + i * self.down)

    def key(self, j: Int) -> Expr:
        return self.x.number(self.place + j * self.tiling.across)

    def column(self, j: Int) -> Expr:
        return self.x.number(self.place * QUAD + j * self.tiling.across)

    def score(self, queries: Tensor, keys: Tensor) -> None:
        code, tall, wide = self.code, self.tiling.tall, self.tiling.wide
        for k in self._quads(self.tiling.depth):
            left, right = self._lines(queries, k), code.local([wide, QUAD], "float32")
            for j in code.loop(wide, unroll=True):
                code.move(right, j * QUAD, keys, keys.offset([self.key(j), k]), QUAD)
            for j, n, i in code.grid(wide, QUAD, tall, unroll=True):
                self.scores[i * wide + j] = left[i, n] * right[j, n] + self.scores[i * wide + j]

    def pass_on_weights(self) -> None:
        for i, j in self.code.grid(self.tiling.tall, self.tiling.wide, unroll=True):
            self.weights[self.line(i), self.key(j)] = self.scores[i * self.tiling.wide + j]

    def weigh(self, values: Tensor, first_key: Expr) -> None:
        code, tall, long = self.code, self.tiling.tall, self.tiling.long
        for k in self._quads(self.tiling.value_keys):
            left = self._lines(self.weights, first_key + k)
            for n, quad in code.grid(QUAD, long // QUAD, unroll=True):
                right = code.read(values, values.offset([self.x.number(k + n), self.column(quad * QUAD)]), QUAD)
                for i in code.loop(tall, unroll=True):
                    for j, value in enumerate(right):
                        at = i * long + quad * QUAD + j
                        self.sums[at] = left[i, n] * value + self.sums[at]

    def _quads(self, depth: int) -> Iterator[Expr]:
        unrolled = math.gcd(depth, UNROLLED_DEPTH)
        for outer in self.code.loop(depth // unrolled):
            first = self.x.number(outer * unrolled)
            for inner in self.code.loop(unrolled // QUAD, unroll=True):
                yield first + self.x.number(inner * QUAD)

    def _lines(self, matrix: Tensor, k: Expr) -> Tensor:
        quads = self.code.local([self.tiling.tall, QUAD], "float32")
        for i in self.code.loop(self.tiling.tall, unroll=True):
            self.code.move(quads, i * QUAD, matrix, matrix.offset([self.line(i), k]), QUAD)
        return quads


class TensorTile(Tile):
    """With PTX's mma.m16n8k16, on 16-bit operands. A warp has all the keys of its queries.

    The sums of two instructions side by side lie as the left operand of another, so the weights stay in registers.
    """

    spacing, run = 1, 2

    def __init__(self, x: Operands, tiling: Tiling) -> None:
        super().__init__(x, tiling)
        self.lane, self.top = x.code.let(x.thread % WARP), x.code.let(x.thread // WARP * (8 * tiling.tall))

    def cell(self, i: Int, j: Int, count: int) -> Int:
        return i // 2 * (2 * count) + j // 2 * QUAD + i % 2 * 2 + j % 2

    def line(self, i: Int) -> Expr:
        return self.x.number(self.top + self.lane // 4 + 8 * i)

    def key(self, j: Int) -> Expr:
        return self.x.number(self.lane % 4 * 2 + (j // 2 * MMA_COLUMNS + j % 2))

    column = key

    def score(self, queries: Tensor, keys: Tensor) -> None:
        code, tiling, lane = self.code, self.tiling, self.lane
        for k in code.loop(tiling.depth // MMA_DEPTH, unroll=True):
            left = code.local([tiling.tall // 2, QUAD], "float32")
            for i in code.loop(tiling.tall // 2, unroll=True):
                self._load("matrices", left.at(i), queries, self.top + lane % 16 + i * MMA_ROWS, lane // 16 + 2 * k)
            for j in code.loop(tiling.keys // 16, unroll=True):
                right = code.local([QUAD], "float32")
                self._load("matrices", right, keys, lane % 8 + lane // 16 * 8 + j * 16, lane // 8 % 2 + 2 * k)
                self._multiply(self.scores, tiling.wide, j, left, right)

    def weigh(self, values: Tensor, first_key: Expr) -> None:
        code, tiling, lane = self.code, self.tiling, self.lane
        for k in code.loop(tiling.keys // MMA_DEPTH, unroll=True):
            left = code.local([tiling.tall // 2, QUAD], "float32")
            for i, n in code.grid(tiling.tall // 2, QUAD, unroll=True):
                at = self.cell(2 * i, QUAD * k, tiling.wide) + 2 * n
                left[i, n] = pair_of(tiling.dtype, self.scores[at], self.scores[at + 1])
            for j in code.loop(tiling.columns // 16, unroll=True):
                right = code.local([QUAD], "float32")
                self._load("transposed_matrices", right, values, lane % 16 + k * MMA_DEPTH, lane // 16 + 2 * j)
                self._multiply(self.sums, tiling.long, j, left, right)

    def _load(self, form: str, words: Tensor, panel: Tensor, row: Expr, quad: Expr) -> None:
        start = panel.offset([self.x.number(row), self.x.number(quad * QUAD)])
        self.code.perform(f"opsetc_load_{form}", *map(tirx.address_of, (words.element(0), panel.element(start))))

    def _multiply(self, sums: Tensor, count: int, j: Int, left: Tensor, right: Tensor) -> None:
        """For the 16 columns of that number."""
        for i, half in self.code.grid(self.tiling.tall // 2, 2, unroll=True):
            own = tirx.address_of(sums.element(self.cell(2 * i, QUAD * j + 2 * half, count)))
            words = [*(left[i, n] for n in range(QUAD)), right[2 * half], right[2 * half + 1]]
            self.code.perform(f"opsetc_mma_{self.tiling.dtype}", own, *(word.tir for word in words))
