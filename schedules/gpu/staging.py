"""How the operands of a GPU's GEMM reach shared memory, a slice of the depth at a time, and how they lie there."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from opsetc.relay_ops.kernel import Expr, Tensor, lift
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode

BANK_QUADS = 8  # shared memory serves 8 threads' quads at once, if they differ modulo 8


@dataclass(frozen=True)
class Piece:
    """Adjacent elements of a quad, and where they come from."""

    first: int
    count: int
    source: Tensor
    offset: Int
    is_inside: Expr | bool = True  # if not, they are padding
    is_chosen: Expr | bool = True  # among several pieces for the same elements


Reader: TypeAlias = Callable[[Expr], Iterable[Piece]]  # the quad at that depth


class Staging(Protocol):
    """As `Stager` has them."""

    def slice(self, buffer: Int) -> Slice: ...

    def fetch(self, number: Int, buffer: Int) -> None: ...

    def stage(self, buffer: Int) -> None: ...


class Source(Protocol):
    """A `Side`, or an operand that has its own way into shared memory."""

    def stager(self, code: GpuCode, group: Int, corner: Int, buffers: Tensor, threads: int) -> Staging: ...


@dataclass(frozen=True)
class Side:
    """An operand as [rows or columns, depth]. It gives zeros beyond the depth, and anything beyond the other axis."""

    along_depth: bool  # the way in which its quads run
    reader: Callable[[Int, Expr], Reader]  # for a group, and a row or column
    fill: int = 0  # what padding reads as
    convert: Callable[[Expr], Expr] | None = None

    def stager(self, code: GpuCode, group: Int, corner: Int, buffers: Tensor, threads: int) -> Stager:
        return Stager(code, self, group, corner, buffers, threads)


@dataclass(frozen=True)
class Slice:
    """A part of one side in shared memory. Quads stay whole, so a copy need not pass through registers.

    Quads along the rows or columns lie as [depth, extent]. Those along the depth lie as [slot, depth], where every
    fourth row or column has the next slot, and the quads of a slot are swizzled to spread 8 slots over all banks.
    """

    code: GpuCode
    cells: Tensor
    extent: int
    depth: int
    along_depth: bool

    def position_of(self, slot: Int) -> Int:
        return slot % (self.extent // QUAD) * QUAD + slot // (self.extent // QUAD)

    def offset(self, slot: Int, later: int, quad: Int) -> Int:
        """Of a quad along the depth, in the slot that is a constant `later` than `slot`."""
        slot, line = slot + later % BANK_QUADS, self.depth // QUAD
        swizzle = slot % 2 * 4 + slot // 2 % 4 if line == BANK_QUADS else slot // (BANK_QUADS // line) % line
        quad = lift(swizzle, self.code.index_type) ^ quad
        return slot * self.depth + quad * QUAD + (later - later % BANK_QUADS) * self.depth

    def read(self, offset: Int) -> list[Expr]:
        return self.code.read(self.cells, offset, QUAD)

    def square(self, number: Expr, later: int, k: int) -> list[list[Expr]]:
        """Four depths from `k`, of the four rows or columns from `4 * (number + later)`."""
        if not self.along_depth:
            return [self.read(number * QUAD + (later * QUAD + (k + i) * self.extent)) for i in range(QUAD)]
        lines = [self.read(self.offset(number, later + i * self.extent // QUAD, k // QUAD)) for i in range(QUAD)]
        return [list(values) for values in zip(*lines)]


class Stager:
    """Brings one side's slices into shared memory: asynchronously if the GPU can, or else by way of registers."""

    def __init__(self, code: GpuCode, side: Side, group: Int, corner: Int, buffers: Tensor, threads: int) -> None:
        self.code, self.side, self.buffers = code, side, buffers
        self.extent, self.depth = map(int, buffers.shape[1:])
        is_async = code.gpu.copies_async and not side.convert and not side.fill
        line, layout = (self.depth if side.along_depth else self.extent) // QUAD, self.slice(0)
        outer, inner = code.let(code.thread // line), code.let(code.thread % line)
        self.quads = []  # of this thread: how to read it, its depth in a slice, and its offset there
        for first in range(0, self.extent * self.depth // QUAD, threads):
            if side.along_depth:
                position, k = layout.position_of(outer + first // line), inner * QUAD
                offset = layout.offset(outer, first // line, inner)
            else:
                position, k = (inner + first % line) * QUAD, outer + first // line
                offset = (code.thread + first) * QUAD
            self.quads.append((side.reader(group, code.let(corner + position)), k, code.index(offset)))
        self.fetched = None if is_async else code.local([len(self.quads), QUAD], buffers.dtype)

    def slice(self, buffer: Int) -> Slice:
        return Slice(self.code, self.buffers.at(buffer).flat, self.extent, self.depth, self.side.along_depth)

    def fetch(self, number: Int, buffer: Int) -> None:
        """Start reading that slice. It is in `buffer` after `stage`, a wait for copies, and a barrier."""
        code, target = self.code, self.slice(buffer).cells
        for n, (read, k, offset) in enumerate(self.quads):
            pieces = list(read(code.let(number * self.depth + k)))
            if self.fetched:
                for i, value in enumerate(self._gathered(pieces)):
                    self.fetched[n, i] = value
                continue
            for x in pieces:
                with code.when(x.is_chosen):
                    code.copy_async(target, offset + x.first, x.source, x.offset, x.count, x.is_inside)

    def stage(self, buffer: Int) -> None:
        for n, (_, _, offset) in enumerate(self.quads):
            if self.fetched:
                values = [self.fetched[n, i] for i in range(QUAD)]
                self.code.write(self.slice(buffer).cells, offset, values)

    def _gathered(self, pieces: list[Piece]) -> list[Expr]:
        cells = self.code.holding([self.side.fill] * QUAD, pieces[0].source.dtype)
        for x in pieces:
            with self.code.when(lift(x.is_inside, "bool") & x.is_chosen):
                self.code.move(cells, x.first, x.source, x.offset, x.count)
        return [self.side.convert(cells[i]) if self.side.convert else cells[i] for i in range(QUAD)]
