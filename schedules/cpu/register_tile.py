"""The register tile under every convolution and matrix product.

Each step takes one word from each row of the left operand, and multiplies it with vectors of words from the packed
right operand. A word holds one f32, or a few integers. x86 broadcasts it from memory. NEON loads the words of four
steps as one vector, and multiplies by one lane of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import Dim
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, maximum, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.instructions import in_place_multiply_add, multiply_add
from opsetc.schedules.cpu.loops import smaller
from opsetc.schedules.layer import is_unit
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

CACHE_LINE = 64
WORTH_TRYING = 1.25  # times the best estimate
STEPS_A_LOAD = 4  # where factors are lanes

Prefetcher: TypeAlias = Callable[[Int, int], None]  # takes the first of some steps, and how many they are
Right: TypeAlias = Tensor | Callable[[Int, int], Expr]


def micro_kernel_for(cpu: Cpu, left: str, right: str | None = None) -> MicroKernel:
    """For types that every CPU can multiply."""
    found = cpu.micro_kernel(left, right)
    assert found, f"{cpu.name} cannot multiply {left} by {right}"
    return found


def tile_fits(cpu: Cpu, rows: int, vectors: int, micro_kernel: MicroKernel) -> bool:
    """Whether the sums and the factors that a step needs stay in registers."""
    rows += -rows % micro_kernel.rows
    spares = max(micro_kernel.spare_registers, cpu.spare_registers)
    if cpu.multiplies_by_lane:
        return rows <= cpu.row_pointers and rows * vectors + rows + vectors + spares <= cpu.registers
    if cpu.loads_factors_first:
        return rows * vectors + rows + vectors + spares <= cpu.registers
    held = 2 * vectors if micro_kernel.is_paired else vectors if rows > 1 else 0
    return rows * vectors + held + spares <= cpu.registers


def tile_shapes(
    cpu: Cpu, rows: int, columns: int, micro_kernel: MicroKernel, most_rows: int = 16
) -> list[tuple[int, int]]:
    """(rows, vectors) of the register tiles that suit a matrix of that size, the best first."""
    needed = -(-columns // cpu.lanes)
    shapes = [
        (height, width)
        for height in range(1, min(rows, most_rows) + 1)
        for width in range(1, min(needed, 8) + 1)
        if tile_fits(cpu, height, width, micro_kernel)
    ]
    costs = {
        (height, width): -(-rows // height) * row_cycles(cpu, height, width, needed, micro_kernel)
        for height, width in shapes
    }
    best = min(costs.values())
    return sorted((shape for shape in shapes if costs[shape] <= WORTH_TRYING * best), key=costs.__getitem__)[:8]


def step_cycles(cpu: Cpu, rows: int, vectors: int, micro_kernel: MicroKernel) -> float:
    """One step of a tile."""
    operations, left_loads, right_loads = (
        rows * vectors,
        rows / (STEPS_A_LOAD if cpu.multiplies_by_lane else 1),
        vectors,
    )
    if micro_kernel.rows > 1:  # joining two rows takes a vector unit too
        pairs = -(-rows // 2)
        operations, left_loads, right_loads = pairs * (2 * vectors + 1), pairs, 2 * vectors
    multiplying, costs = operations * micro_kernel.cycles / cpu.fma_units, cpu.costs
    latency = cpu.fma_latency * (micro_kernel.cycles if micro_kernel.is_paired else 1)
    busiest = max(multiplying, (left_loads + right_loads) / cpu.loads_a_cycle, latency)
    left_load = costs.paired_left_load if micro_kernel.is_paired else costs.left_load
    return busiest + left_load * left_loads + costs.right_load * vectors + costs.step


def row_cycles(cpu: Cpu, rows: int, vectors: int, all_vectors: int, micro_kernel: MicroKernel) -> float:
    """One step of all the tiles that lie side by side, of which the last may be narrower."""
    whole, rest = divmod(all_vectors, vectors)
    last = step_cycles(cpu, rows, rest, micro_kernel) if rest else 0
    return whole * step_cycles(cpu, rows, vectors, micro_kernel) + last


class RegisterTile:
    def __init__(self, code: Code, cpu: Cpu, rows: int, columns: int, micro_kernel: MicroKernel) -> None:
        self.code, self.cpu, self.rows, self.micro_kernel = code, cpu, rows, micro_kernel
        self.starts = range(0, columns, cpu.lanes)
        self.sums = code.local([rows, len(self.starts) * cpu.lanes], micro_kernel.sums)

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

    def finish(self) -> None:
        """Call this after the last `accumulate`, to make the sums readable."""

    def accumulate(
        self, left: Sequence[Tensor], right: Right, steps: Int, prefetchers: Sequence[Prefetcher] = ()
    ) -> None:
        """Add the product of the one-axis tensors `left`, a row each, and `right`.

        That is [steps, columns * words], or a function of the step and the first column that gives a vector of it.
        """
        code, micro_kernel = self.code, self.micro_kernel
        is_grouped = self.cpu.multiplies_by_lane and is_unit(left[0].strides[0])
        group = min(STEPS_A_LOAD, 16 // micro_kernel.word_bytes) if is_grouped else 1

        def take(first: Int, count: int) -> None:
            for prefetch in prefetchers:
                prefetch(first, count)
            self._steps(left, right, first, count)

        whole = code.index(steps // group)
        if is_grouped and isinstance(whole, int) and whole:
            # LLVM would unroll a short loop, load its weights once for all tiles, and then have to spill them.
            whole = hidden_count(code, whole)
        for number in code.loop(whole, unroll=isinstance(steps, int) and steps <= 4):
            take(number * group, group)
        if not isinstance(steps, int):
            for step in code.loop(whole * group, steps) if group > 1 else ():
                take(step, 1)
            return
        for count in (2, 1):
            if steps % group & count:
                take(steps - steps % (2 * count), count)

    def _words(self, source: Tensor, first: Int, count: int) -> Expr:
        per_word = self.micro_kernel.depth
        return source.vector(first * per_word, count * per_word).bitcast(self.micro_kernel.word_type)

    def _right(self, right: Right, step: Int, column: int, columns: int) -> Expr:
        per_word = self.micro_kernel.depth
        return self.code.let(
            right(step, column) if callable(right) else right.vector([step, column * per_word], columns * per_word)
        )

    def _steps(self, left: Sequence[Tensor], right: Right, first: Int, count: int) -> None:
        code, lanes = self.code, self.cpu.lanes
        loaded = [code.let(self._words(source, first, count)) for source in left] if count > 1 else []
        for lane in range(count):
            vectors = [self._right(right, first + lane, start, lanes) for start in self.starts]
            for row, source in enumerate(left):
                word = loaded[row].shuffle([lane]) if loaded else self._words(source, first, 1)
                words = code.let(word.broadcast(lanes))
                for start, vector in zip(self.starts, vectors):
                    self.sums[row, start] = multiply_add(self.cpu, self.micro_kernel, self[row, start], words, vector)


def pair_count(steps: int) -> int:
    return steps // 3


class PairedTile(RegisterTile):
    """`a0*b0 + a1*b1 = (a0 + b1)*(a1 + b0) - a0*a1 - b0*b1` (Winograd, 1968) trades a multiply-add for two additions.

    The first third of the steps is paired with the second, and the last is plain, which keeps all the units busy.
    The sums must start from the last two terms, of which one belongs to a row and the other to a column.
    """

    takes_pairs: Expr  # set it before `accumulate`; where it is false, all steps are plain

    def accumulate(
        self, left: Sequence[Tensor], right: Right, steps: Int, prefetchers: Sequence[Prefetcher] = ()
    ) -> None:
        assert isinstance(steps, int)
        code, lanes, pairs = self.code, self.cpu.lanes, pair_count(steps)
        add_product = in_place_multiply_add(code, self.cpu, self.micro_kernel)
        dtype = self.micro_kernel.left
        taken = code.let(select(self.takes_pairs, const(pairs, "int64"), 0))
        for i in code.loop(taken):
            for prefetch in prefetchers:
                prefetch(3 * i, 3)
            firsts, seconds = ([self._right(right, k, start, lanes) for start in self.starts] for k in (i, pairs + i))
            for row, source in enumerate(left):
                a0, a1 = (code.let(self._words(source, k, 1).broadcast(lanes).bitcast(dtype)) for k in (i, pairs + i))
                for start, b0, b1 in zip(self.starts, firsts, seconds):
                    one, other = code.let(a0 + b1), code.let(a1 + b0)
                    self.sums[row, start] = add_product(self[row, start], one, other)
            self._steps(left, right, 2 * pairs + i, 1)
        for step in code.loop(3 * taken, steps):
            for prefetch in prefetchers:
                prefetch(step, 1)
            self._steps(left, right, step, 1)


class ColumnTile(RegisterTile):
    """For a transposed left operand of f32, where factors are lanes: one load has a step of several rows."""

    def _steps(self, left: Sequence[Tensor], right: Right, first: Int, count: int) -> None:
        code, lanes = self.code, self.cpu.lanes
        for step in range(count):
            vectors = [self._right(right, first + step, start, lanes) for start in self.starts]
            loaded = [code.let(source.vector(first + step, lanes)) for source in left[::lanes]]
            for row, (start, vector) in itertools.product(range(self.rows), zip(self.starts, vectors)):
                factor = loaded[row // lanes].shuffle([row % lanes]).broadcast(lanes)
                self.sums[row, start] = multiply_add(self.cpu, self.micro_kernel, self[row, start], factor, vector)


class MatrixTile(RegisterTile):
    """For instructions that multiply matrices. Until `finish`, each vector of sums is two rows by two columns."""

    def __init__(self, code: Code, cpu: Cpu, rows: int, columns: int, micro_kernel: MicroKernel) -> None:
        super().__init__(code, cpu, rows, columns, micro_kernel)
        self.pairs = [(row, min(row + 1, rows - 1)) for row in range(0, rows, 2)]
        self.blocks = code.local([len(self.pairs), 2 * len(self.starts), 4], micro_kernel.sums)

    def fill(self, initial: Callable[[Int, Int], Expr] | None = None) -> None:
        super().fill(initial)
        for (i, (upper, lower)), start, half in itertools.product(enumerate(self.pairs), self.starts, (0, 1)):
            self.blocks[i, start // 2 + half, 0] = _halves(self[upper, start], self[lower, start], half)

    def finish(self) -> None:
        for row, start in itertools.product(range(self.rows), self.starts):
            a, b = (self.blocks.vector([row // 2, start // 2 + half, 0], 4) for half in (0, 1))
            self.sums[row, start] = _halves(a, b, row % 2)

    def _steps(self, left: Sequence[Tensor], right: Right, first: Int, count: int) -> None:
        code = self.code
        loaded = [code.let(self._words(source, first, count).bitcast("int32")) for source in left]
        for step in range(count):
            joined = [code.let(_halves(loaded[upper], loaded[lower], step)) for upper, lower in self.pairs]
            for j in range(2 * len(self.starts)):
                vector = self._right(right, first + step, 2 * j, 2)
                for i, words in enumerate(joined):
                    total = self.blocks.vector([i, j, 0], 4)
                    self.blocks[i, j, 0] = multiply_add(self.cpu, self.micro_kernel, total, words, vector)


def _halves(a: Expr, b: Expr, which: int) -> Expr:
    """That pair of lanes of `a`, and then the same of `b`."""
    return a.shuffle([offset + 2 * which + lane for offset in (0, a.lanes) for lane in (0, 1)], b)


def hidden_count(code: Code, trips: int) -> Expr:
    """The length of a loop that LLVM must not unroll."""
    return code.let(maximum(code.table(np.array([trips]))[0], 1))


def prefetcher(code: Code, upcoming: Tensor, elements_a_step: Int, usually: int = 0) -> Prefetcher:
    """For `accumulate`: brings `upcoming` into the L2 cache, a little in each step.

    If the elements of a step are known only at run time, every line is fetched as long as they are at most `usually`.
    Without that, a loop fetches them all, which only a long step can afford.
    """
    most = elements_a_step if isinstance(elements_a_step, int) else usually
    per_line = CACHE_LINE // item_size(upcoming.dtype)

    def fetch(step: Int, steps: int) -> None:
        lines = (elements_a_step * steps + (per_line - 1)) // per_line
        for line in range(-(-most * steps // per_line)) if most else code.loop(lines):
            code.prefetch(upcoming, step * elements_a_step + line * per_line)

    return fetch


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


def in_words(steps: Sequence[Expr]) -> Expr:
    """Vectors of columns for successive positions along the depth, as one vector with a word for each column."""
    first, *others = steps
    return first.shuffle(
        [step * first.lanes + lane for lane in range(first.lanes) for step in range(len(steps))], *others
    )
