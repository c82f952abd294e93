"""The part of a block's product that one thread holds in registers, and the step that adds a slice to it."""

from __future__ import annotations

from collections.abc import Iterator

from opsetc.relay_ops.kernel import Expr
from opsetc.relay_ops.kernel.dialect import tirx
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.staging import Slice


class RegisterTile:
    """`tall` by `wide` sums, in squares of 4x4 that are spread out so that adjacent threads read adjacent quads."""

    def __init__(
        self, code: GpuCode, block: tuple[int, int], tall: int, wide: int, dtype: str, byte_type: str | None
    ) -> None:
        self.code, self.tall, self.wide, self.byte_type = code, tall, wide, byte_type
        self.sums = code.holding([0] * (tall * wide), dtype).view([tall, wide])
        self.down, self.across = down, across = block[0] // tall, block[1] // wide
        # A warp takes 4x8 threads' squares, for which it reads the fewest distinct quads.
        warp_down, warp_across = min(down, 4), min(across, 8)
        y, x, lane_y, lane_x = code.indices(
            code.thread, [down // warp_down, across // warp_across, warp_down, warp_across]
        )
        self.y, self.x = code.opaque(y * warp_down + lane_y), code.opaque(x * warp_across + lane_x)

    def accumulate(self, left: Slice, right: Slice) -> None:
        for k in range(0, left.depth, QUAD):
            rows, columns = (
                self.code.holding([x for at in zip(*squares) for quad in at for x in quad], self.sums.dtype)
                for squares in (
                    [left.square(self.y, n * self.down, k) for n in range(self.tall // QUAD)],
                    [right.square(self.x, n * self.across, k) for n in range(self.wide // QUAD)],
                )
            )
            for n, i, j in self.code.grid(QUAD, self.tall, self.wide, unroll=True):
                a, b = rows[n * self.tall + i], columns[n * self.wide + j]
                self.sums[i, j] = self._multiply_add(a, b, self.sums[i, j])

    def quads(self, left: Slice) -> Iterator[tuple[Int, Int, list[Expr]]]:
        """(row, column, sums) within the block."""
        for square, i, j in self.code.grid(self.tall // QUAD, QUAD, self.wide // QUAD, unroll=True):
            row = self.y * QUAD + self.code.narrow(square * self.down * QUAD + i)
            column = self.x * QUAD + self.code.narrow(j * self.across * QUAD)
            yield row, column, [self.sums[square * QUAD + i, j * QUAD + n] for n in range(QUAD)]

    def _multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        if not self.byte_type:
            return a * b + total
        return Expr(
            tirx.call_pure_extern("int32", "opsetc_dot_bytes", a.tir, b.tir, total.tir), "int32", 1, [a, b, total]
        )
