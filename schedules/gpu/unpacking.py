"""The right operand of a GPU's GEMM, from weights in strips."""

from __future__ import annotations

from dataclasses import dataclass

from opsetc.relay_ops.kernel import Expr, Tensor, lift
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.gemm import Tiling
from opsetc.schedules.gpu.packed_weights import PackedWeights, packed_weights
from opsetc.schedules.gpu.staging import Piece, Reader, Side, Slice, Source
from opsetc.schedules.layer import Product
from opsetc.schedules.weight_formats import UNPACKED


def strips_side(code: GpuCode, product: Product, tiling: Tiling, as_words: bool = False) -> Source:
    """It reaches shared memory as f32, unless tensor cores take its words as they are."""
    weights = packed_weights(code, product)
    terms = weights.per_word if as_words else 1  # in a word of a slice
    side = UnpackingSide(
        weights, weights.depth % (tiling.depth * tiling.splits * terms), weights.columns % tiling.columns
    )
    if weights.format != UNPACKED and not as_words:
        return side

    def reader(group: Int, column: Expr) -> Reader:
        def read(k: Expr) -> list[Piece]:
            return [Piece(0, QUAD, weights.words, weights.offset(group, column, k), side.holds(column, k * terms))]

        return read

    return Side(False, reader)


@dataclass(frozen=True)
class UnpackingSide:
    weights: PackedWeights
    ragged_depth: int
    ragged_columns: int

    def holds(self, column: Expr, k: Expr) -> Expr:
        """Strips are not padded to whole tiles, since they serve any."""
        in_depth = k < self.weights.depth if self.ragged_depth else True
        return lift(column < self.weights.columns if self.ragged_columns else True, "bool") & in_depth

    def stager(
        self, code: GpuCode, group: Int, corner: Int, buffers: Tensor, threads: int, spacing: int = 0
    ) -> Unpacker:
        return Unpacker(self, group, corner, buffers, threads, spacing)


class Unpacker:
    """A `Stager` that decodes words only after the multiply-adds during which they were loaded.

    Where a slice has fewer words than the block has threads, several load the same one, and each decodes a part.
    Beyond the depth it may give any finite weights, which meet the other side's zeros.
    """

    def __init__(
        self, side: UnpackingSide, group: Int, corner: Int, buffers: Tensor, threads: int, spacing: int
    ) -> None:
        self.side, self.group, self.corner, self.buffers, self.spacing = side, group, corner, buffers, spacing
        self.extent, self.depth = map(int, buffers.shape[1:])
        self.code, line, narrow = side.weights.code, self.extent // QUAD, side.weights.depth_type
        self.count = min(side.weights.run, self.depth, self.depth * line // threads)  # channels that go together
        self.parts = []  # of this thread: its depth and column in a slice, and its registers
        for first in range(0, self.depth // self.count * line, threads):
            number = self.code.thread + first
            k, column = (self.code.let(x.astype(narrow)) for x in (number // line * self.count, number % line * QUAD))
            self.parts.append((k, column, side.weights.registers()))
        self.first = self.code.variable(0, narrow)  # the depth at which the fetched slice starts

    def slice(self, buffer: Int) -> Slice:
        return Slice.of(self.code, self.buffers, buffer, False, self.spacing)

    def fetch(self, number: Int, buffer: Int) -> None:
        self.first.set(lift(number).astype(self.first.dtype) * self.depth)
        for k, column, raw in self.parts:
            k, column = self.code.let(self.first + k), self.corner + column
            with self.code.when(self.side.holds(column, k)):
                self.side.weights.load(raw, self.group, column, k)

    def stage(self, buffer: Int) -> None:
        target = self.slice(buffer)
        for k, column, raw in self.parts:
            for i, quad in enumerate(self.side.weights.weights(raw, self.first + k, self.count)):
                self.code.write(target.cells, target.offset_across(column // QUAD, k + i), quad)
