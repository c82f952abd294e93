"""The register tile under every convolution and matrix product.

Each step broadcasts one 32-bit word from each row of the left operand, and multiplies it with vectors of words from
the packed right operand. A word holds one f32, two i16 or four 8-bit integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import Dim
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const
from opsetc.relay_ops.kernel.expr import intrinsic, let
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.loops import smaller
from opsetc.targets import Cpu

CACHE_LINE = 64
FMA_UNITS, FMA_LATENCY, LOADS_A_CYCLE = 2, 4, 2  # as on Zen 2 to 5, and Intel's cores since Skylake
MOST_ROW_POINTERS = 8  # beyond that, x86 runs out of address registers


@dataclass(frozen=True)
class Arithmetic:
    left: str
    right: str
    sums: str

    @property
    def per_word(self) -> int:
        return 4 // item_size(self.left)

    def spare_registers(self, cpu: Cpu) -> int:
        """One for the broadcast, and one for the product where no instruction both multiplies and adds."""
        return 1 if (cpu.has_fma if self is F32 else cpu.has_byte_dots) else 2

    def multiply_add(self, cpu: Cpu, total: Expr, left: Expr, right: Expr) -> Expr:
        if self is F32:
            return left * right + total
        if cpu.multiplies_by_lane:
            products = left.bitcast(self.left).astype(self.sums) * right.astype(self.sums)
            return let(products, lambda x: total + x.shuffle([0, 2, 4, 6]) + x.shuffle([1, 3, 5, 7]))
        if cpu.has_byte_dots:
            name = f"llvm.x86.avx512.{'vpdpbusd' if self is QUADS else 'vpdpwssd'}.{32 * cpu.lanes}"
            return intrinsic(name, total, left.bitcast(self.left), right)
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[cpu.lanes]
        return total + intrinsic(f"llvm.x86.{name}", left.bitcast(self.left), right, dtype=self.sums)


F32 = Arithmetic("float32", "float32", "float32")
PAIRS = Arithmetic("int16", "int16", "int32")
QUADS = Arithmetic("uint8", "int8", "int32")  # only with VNNI: AVX2's instruction for it saturates


def tile_fits(cpu: Cpu, rows: int, vectors: int, arithmetic: Arithmetic = F32) -> bool:
    """Whether the sums, one row of the right operand and the spares stay in registers."""
    return rows * vectors + (vectors if rows > 1 else 0) + arithmetic.spare_registers(cpu) <= cpu.registers


def tile_shapes(
    cpu: Cpu, rows: int, columns: int, most_rows: int = 16, arithmetic: Arithmetic = F32
) -> list[tuple[int, int]]:
    """(rows, vectors) of the register tiles that suit a matrix of that size, the best first."""
    needed = -(-columns // cpu.lanes)
    shapes = [
        (height, width)
        for height in range(1, min(rows, most_rows) + 1)
        for width in range(1, min(needed, 8) + 1)
        if tile_fits(cpu, height, width, arithmetic)
    ]
    costs = {(height, width): -(-rows // height) * row_cycles(height, width, needed) for height, width in shapes}
    best = min(costs.values())
    return sorted((shape for shape in shapes if costs[shape] <= 1.25 * best), key=costs.__getitem__)[:8]


def step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile. The small last term favours tiles that load less for their arithmetic."""
    return (
        max(rows * vectors / FMA_UNITS, (rows + vectors) / LOADS_A_CYCLE, FMA_LATENCY)
        + 0.04 * rows
        + 0.2 * vectors
        + 0.2
    )


def row_cycles(rows: int, vectors: int, all_vectors: int) -> float:
    """One step of all the tiles that lie side by side, of which the last may be narrower."""
    whole, rest = divmod(all_vectors, vectors)
    return whole * step_cycles(rows, vectors) + (step_cycles(rows, rest) if rest else 0)


class RegisterTile:
    def __init__(self, code: Code, cpu: Cpu, rows: int, columns: int, arithmetic: Arithmetic = F32) -> None:
        self.code, self.cpu, self.rows, self.arithmetic = code, cpu, rows, arithmetic
        self.starts = range(0, columns, cpu.lanes)
        self.sums = code.local([rows, len(self.starts) * cpu.lanes], arithmetic.sums)

    def cells(self) -> Iterator[tuple[Int, Int]]:
        """(row, first column) of each vector."""
        for row, vector in self.code.grid(self.rows, len(self.starts), unroll=True):
            yield row, vector * self.cpu.lanes

    def fill(self, initial: Callable[[Int, Int], Expr] | None = None) -> None:
        for row, column in self.cells():
            self.sums[row, column] = initial(row, column) if initial else const(0, self.sums.dtype, self.cpu.lanes)

    def __getitem__(self, cell: tuple[Int, Int]) -> Expr:
        return self.sums.vector(cell, self.cpu.lanes)

    def copy_to(self, matrix: Tensor) -> None:
        for row, column in self.cells():
            matrix[row, column] = self[row, column]

    def accumulate(
        self,
        left: Sequence[Tensor],
        right: Tensor | Callable[[Int, int], Expr],
        steps: Int,
        prefetchers: Sequence[Callable[[Int], None]] = (),
    ) -> None:
        """Add the product of the one-axis tensors `left`, a row each, and `right`.

        That is [steps, columns * words], or a function of the step and the first column that gives a vector of it.
        """
        code, lanes, per_word = self.code, self.cpu.lanes, self.arithmetic.per_word
        for step in code.loop(steps, unroll=isinstance(steps, int) and steps <= 4):
            for prefetch in prefetchers:
                prefetch(step)
            vectors = [
                code.let(
                    right(step, start) if callable(right) else right.vector([step, start * per_word], lanes * per_word)
                )
                for start in self.starts
            ]
            for row, source in enumerate(left):
                word = code.let(source.vector(step * per_word, per_word).bitcast(self.sums.dtype).broadcast(lanes))
                for start, vector in zip(self.starts, vectors):
                    self.sums[row, start] = self.arithmetic.multiply_add(self.cpu, self[row, start], word, vector)


def prefetcher(code: Code, upcoming: Tensor, elements_a_step: Int, usually: int = 0) -> Callable[[Int], None]:
    """For `accumulate`: brings `upcoming` into the L2 cache, a little in each step.

    If the elements of a step are known only at run time, every line is fetched as long as they are at most `usually`.
    """
    most = elements_a_step if isinstance(elements_a_step, int) else usually

    def each_step(step: Int) -> None:
        for line in range(0, most, CACHE_LINE // item_size(upcoming.dtype)):
            code.prefetch(upcoming, step * elements_a_step + line)

    return each_step


def panels(code: Code, first: Int, end: Int, columns: Dim, width: int) -> Iterator[tuple[Int, Int]]:
    """(number, columns) of the panels from `first` up to `end`. A static narrower last one gets code of its own."""
    for panel in code.loop(first, end):
        if not isinstance(columns, int):
            yield panel, code.index(smaller(columns - panel * width, width))
        elif columns % width == 0 or columns < width:
            yield panel, min(columns, width)
        else:
            with code.when(panel < columns // width):
                yield panel, width
            with code.otherwise():
                yield columns // width, columns % width


def in_panels(matrix: Array, width: int, per_word: int = 1) -> Array:
    """[..., depth, columns] as [panels, ..., depth / per_word, width, per_word], with zeros in the spare columns."""
    *leading, depth, columns = matrix.shape
    count = -(-columns // width)
    if count * width != columns:
        matrix = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, count * width - columns)])
    split = matrix.reshape(*leading, depth // per_word, per_word, count, width)
    return np.moveaxis(split, -2, 0).swapaxes(-1, -2)
