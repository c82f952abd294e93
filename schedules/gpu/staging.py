"""How the operands of a GPU's GEMM reach shared memory, a slice of the depth at a time, and how they lie there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from opsetc.relay_ops.kernel import Expr, Tensor, lift
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode

BANK_QUADS = 8  # shared memory serves 8 threads' quads at once, if they differ modulo 8


def quad_strides(tensor: Tensor) -> list[Int]:
    """With 0 for an axis of one. That may have any stride, but a copy from beyond its end must be aligned too."""
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.strides)]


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

    def stager(
        self, code: GpuCode, group: Int, corner: Int, buffers: Tensor, threads: int, spacing: int = 0
    ) -> Staging: ...


@dataclass(frozen=True)
class Side:
    """An operand as [rows or columns, depth]. It gives zeros beyond the depth, and anything beyond the other axis."""

    along_depth: bool  # the way in which its quads run
    reader: Callable[[Int, Expr], Reader]  # for a group, and a row or column
    fill: int = 0  # what padding reads as
    convert: Callable[[Expr], Expr] | None = None

    def gathered(self, code: GpuCode, pieces: Sequence[Piece]) -> list[Expr]:
        """A quad, in registers."""
        cells = code.holding([self.fill] * QUAD, pieces[0].source.dtype)
        for x in pieces:
            with code.when(lift(x.is_inside, "bool") & x.is_chosen):
                code.move(cells, x.first, x.source, x.offset, x.count)
        return [self.convert(cells[i]) if self.convert else cells[i] for i in range(QUAD)]

    def stager(self, code: GpuCode, group: Int, corner: Int, buffers: Tensor, threads: int, spacing: int = 0) -> Stager:
        return Stager(code, self, group, corner, buffers, threads, spacing)


@dataclass(frozen=True)
class Slice:
    """A part of one side in shared memory. Quads stay whole, so a copy need not pass through registers.

    Quads along the rows or columns lie as [depth, extent]. Those along the depth lie as [slot, depth], where every
    fourth row or column has the next slot, and the quads of a slot are swizzled to spread 8 slots over all banks.
    """

    code: GpuCode
    cells: Tensor  # of all the buffers
    start: Int
    extent: int
    depth: int
    along_depth: bool
    spacing: int = 0  # of four depths that a warp reads at once, if it does. Quads the other way are then swizzled too.

    @classmethod
    def of(cls, code: GpuCode, buffers: Tensor, number: Int, along_depth: bool, spacing: int) -> Slice:
        extent, depth = map(int, buffers.shape[1:])
        return cls(code, buffers.flat, number * (extent * depth), extent, depth, along_depth, spacing)

    def position_of(self, slot: Int) -> Int:
        return slot % (self.extent // QUAD) * QUAD + slot // (self.extent // QUAD)

    def offset(self, slot: Int, later: int, quad: Int) -> Int:
        """Of a quad along the depth, in the slot that is a constant `later` than `slot`."""
        slot, line = slot + later % BANK_QUADS, self.depth // QUAD
        swizzle = slot % 2 * 4 + slot // 2 % 4 if line == BANK_QUADS else slot // (BANK_QUADS // line) % line
        # With the quad's number last, the reads of a slot share the rest of their arithmetic.
        first = lift(self.start + (slot * self.depth + swizzle * QUAD), self.code.index_type)
        return (first ^ quad * QUAD) + (later - later % BANK_QUADS) * self.depth

    def offset_across(self, number: Int, k: Int) -> Int:
        """Of that quad along the rows or columns."""
        spread = lift(number, self.code.index_type) ^ (k // self.spacing % 4 * 2) if self.spacing else number
        return self.start + spread * QUAD + k * self.extent

    def read(self, offset: Int) -> list[Expr]:
        return self.code.read(self.cells, offset, QUAD)

    def square(self, number: Int, later: int, k: Int) -> list[list[Expr]]:
        """Four depths from `k`, of the four rows or columns from `4 * (number + later)`."""
        if not self.along_depth:
            return [self.read(self.offset_across(number, k) + (later * QUAD + i * self.extent)) for i in range(QUAD)]
        lines = [self.read(self.offset(number, later + i * self.extent // QUAD, k // QUAD)) for i in range(QUAD)]
        return [list(values) for values in zip(*lines)]


class Stager:
    """Brings one side's slices into shared memory: asynchronously if the GPU can, or else by way of registers."""

    def __init__(
        self, code: GpuCode, side: Side, group: Int, corner: Int, buffers: Tensor, threads: int, spacing: int = 0
    ) -> None:
        self.code, self.side, self.buffers, self.spacing = code, side, buffers, spacing
        self.extent, self.depth = map(int, buffers.shape[1:])
        is_async = code.gpu.copies_async and not side.convert and not side.fill
        line, layout = (self.depth if side.along_depth else self.extent) // QUAD, self.slice(0)
        outer, inner = code.let(code.thread // line), code.let(code.thread % line)
        self.k = inner * QUAD if side.along_depth else outer  # the depth of this thread's first quad in a slice
        self.starts: dict[int, Int] = {}  # offsets in a slice, from which those of its quads differ by constants
        self.quads = []  # how to read each, how much deeper it lies, its start, and that constant
        for first in range(0, self.extent * self.depth // QUAD, threads):
            later, across = divmod(first, line)
            if side.along_depth:
                position, deeper, start = layout.position_of(outer + later), 0, later % BANK_QUADS
                offset, constant = layout.offset(outer, start, inner), (later - start) * self.depth
            else:
                position, deeper, start = (inner + across) * QUAD, later, later % (4 * spacing or 1)
                offset, constant = layout.offset_across(inner, outer + start), (first - start * line) * QUAD
            if start not in self.starts:
                self.starts[start] = code.index(offset)
            self.quads.append((side.reader(group, code.let(corner + position)), deeper, start, constant))
        self.fetched = None if is_async else code.local([len(self.quads), QUAD], buffers.dtype)

    def slice(self, buffer: Int) -> Slice:
        return Slice.of(self.code, self.buffers, buffer, self.side.along_depth, self.spacing)

    def fetch(self, number: Int, buffer: Int) -> None:
        """Start reading that slice. It is in `buffer` after `stage`, a wait for copies, and a barrier."""
        code, first = self.code, self.code.opaque(number * self.depth + self.k)
        targets = {} if self.fetched else self._targets(buffer)
        for n, (read, deeper, start, constant) in enumerate(self.quads):
            pieces = list(read(code.let(first + deeper)))
            if self.fetched:
                for i, value in enumerate(self.side.gathered(code, pieces)):
                    self.fetched[n, i] = value
                continue
            for x in pieces:
                with code.when(x.is_chosen):
                    code.copy_async(targets[start], constant + x.first, x.source, x.offset, x.count, x.is_inside)

    def stage(self, buffer: Int) -> None:
        if self.fetched:
            targets = self._targets(buffer)
            for n, (_, _, start, constant) in enumerate(self.quads):
                self.code.write(targets[start], constant, [self.fetched[n, i] for i in range(QUAD)])

    def _targets(self, buffer: Int) -> dict[int, Tensor]:
        size = self.extent * self.depth
        return {
            x: self.buffers.view([size], None, self.code.opaque(buffer * size + at)) for x, at in self.starts.items()
        }
