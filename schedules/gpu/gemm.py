"""The matrix product under every GPU convolution and matmul.

A block takes a tile of the result. While it multiplies one slice of the depth from shared memory, the next few are on
their way to other buffers: one barrier a slice, and memory's latency is hidden.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeAlias

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, Tensor, lift, minimum, select
from opsetc.relay_ops.kernel.summation import two_sum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.costs import Work, resident_blocks, streaming
from opsetc.schedules.gpu.staging import Side, Source
from opsetc.schedules.gpu.tensor_tile import MMA_DEPTH, Arithmetic, TensorTile
from opsetc.schedules.gpu.tiles import RegisterTile
from opsetc.schedules.long_products import PIECE, may_be_long
from opsetc.targets import Gpu

SLICE_DEPTHS = (8, 16, 32)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
MOST_STAGES = 4
SPARE_SHARED_BYTES = 2048  # for what else a kernel's threads exchange
# A tensor core rounds a sum once for 8 words or more, though toward zero, which is twice as bad.
WORDS_A_ROUNDING = 4
SHARE_OF_A_SPLIT = 1 / 6  # of its instructions, that only rounding takes
FLOATS = Arithmetic()

Store: TypeAlias = Callable[[Int, Int, Int, list[Expr]], None]  # (group, row, column, adjacent results)


@dataclass(frozen=True)
class Gemm:
    groups: Dim
    rows: Dim
    columns: Dim
    depth: Dim  # in words of the left side
    left: Side
    right: Source
    store: Store
    run: int  # how many results `store` takes at once
    arithmetic: Arithmetic = FLOATS


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a block
    columns: int
    depth: int  # of a slice
    tall: int  # of a thread
    wide: int
    splits: int  # blocks that share the depth of one tile; a second kernel adds their results
    on_tensor_cores: ClassVar[bool] = False

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.tall * self.wide)

    def slice_bytes(self, arithmetic: Arithmetic = FLOATS) -> int:
        return 4 * self.depth * (self.rows + self.columns // arithmetic.right_density)

    def stages(self, gpu: Gpu, slices: Dim, arithmetic: Arithmetic = FLOATS) -> int:
        """How many slices shared memory holds. Registers can carry only one on its way."""
        most = min(gpu.shared_bytes // self.slice_bytes(arithmetic), MOST_STAGES) if gpu.copies_async else 2
        return min(most, max(slices, 2)) if isinstance(slices, int) else most

    @classmethod
    def thread_tiles(cls) -> list[tuple[int, int]]:
        if cls.on_tensor_cores:
            return [(2, 8), (2, 16), (4, 8), (4, 16), (8, 8), (4, 32), (8, 16)]
        return [(4, 4), (8, 4), (4, 8), (8, 8)]

    @classmethod
    def tilings(
        cls, gpu: Gpu, groups: int, rows: int, columns: int, depth: int, arithmetic: Arithmetic = FLOATS, **others: int
    ) -> Iterator[Self]:
        """Those worth trying for such a product."""
        heights, widths = ([n for n in (16, 32, 64, 128, 256) if n < 2 * size or n <= 32] for size in (rows, columns))
        for height, width, step, tile in itertools.product(heights, widths, SLICE_DEPTHS, cls.thread_tiles()):
            if cls(height, width, step, *tile, 1, **others).runs_on(gpu, arithmetic):
                blocks = groups * -(-rows // height) * -(-columns // width)
                most = max(min(6 * gpu.cores // max(blocks, 1), depth // (2 * step)), 1)
                found = (cls(height, width, step, *tile, splits, **others) for splits in SPLITS if splits <= most)
                yield from (x for x in found if x.registers(gpu, depth, arithmetic) <= gpu.data_registers)

    def runs_on(self, gpu: Gpu, arithmetic: Arithmetic = FLOATS) -> bool:
        is_block = all(n.bit_count() == 1 and n >= 8 for n in (self.rows, self.columns))
        if not is_block or self.depth not in SLICE_DEPTHS or (self.tall, self.wide) not in self.thread_tiles():
            return False
        if self.on_tensor_cores and (
            self.depth < MMA_DEPTH or self.rows < 8 * self.tall or self.columns < 4 * self.wide
        ):
            return False
        extents, size = (self.rows, self.columns // arithmetic.right_density), self.slice_bytes(arithmetic)
        shares_loads = all(n * self.depth >= QUAD * self.threads for n in extents)
        few_loads = size <= 8 * 4 * QUAD * self.threads
        has_room = 2 * size + SPARE_SHARED_BYTES <= gpu.shared_bytes
        return 32 <= self.threads <= gpu.most_threads and has_room and shares_loads and few_loads and self.splits <= 64

    def roundings(self, depth: Dim, arithmetic: Arithmetic) -> Dim:
        """That each of a block's sums goes through."""
        words = self.splits * (WORDS_A_ROUNDING if self.on_tensor_cores else 1)
        return dims.ceildiv(depth, words) if arithmetic.sum_type == "float32" else 0

    def registers(self, gpu: Gpu, depth: Dim, arithmetic: Arithmetic = FLOATS) -> int:
        """For a thread's sums, its operands, and any slice that is on its way."""
        carried = 0 if gpu.copies_async else self.slice_bytes(arithmetic) // (4 * self.threads)
        sums = self.tall * self.wide * (1 + may_be_long(self.roundings(depth, arithmetic)))
        return sums + QUAD * self.tall + self.wide + carried

    def resident(self, code: GpuCode, depth: Dim, stages: int, arithmetic: Arithmetic = FLOATS) -> int:
        wide_indices = int(code.gpu.costs.spare_registers) * (code.index_type == "int64")
        registers = self.registers(code.gpu, depth, arithmetic) + wide_indices
        return resident_blocks(code.gpu, self.threads, registers, stages * self.slice_bytes(arithmetic))

    def padded_depth(self, depth: Dim) -> Dim:
        return dims.round_up(depth, self.depth * self.splits)

    def grid(self, gemm: Gemm) -> tuple[Dim, Dim]:
        return dims.ceildiv(gemm.rows, self.rows), dims.ceildiv(gemm.columns, self.columns)

    def product_work(
        self,
        gpu: Gpu,
        groups: int,
        rows: int,
        columns: int,
        depth: int,
        arithmetic: Arithmetic = FLOATS,
        pieces: int = 1,
    ) -> list[Work]:
        """Each quad of the left side comes in so many `pieces`."""
        blocks = groups * -(-rows // self.rows) * -(-columns // self.columns) * self.splits
        slices, sums = -(-depth // (self.depth * self.splits)), self.tall * self.wide
        stages, written = self.stages(gpu, slices, arithmetic), 4 * self.splits * groups * rows * columns
        size, density = self.slice_bytes(arithmetic), arithmetic.right_density
        if self.on_tensor_cores:
            rounds = self.depth // arithmetic.step
            converted = QUAD * self.tall * arithmetic.converts_left + 2 * self.wide * (arithmetic.right != "fragments")
            step = {
                "matrix_products": len(arithmetic.products) * rounds * sums // 4,
                "split_values": rounds * converted * (1 if arithmetic.is_split else SHARE_OF_A_SPLIT),
                "shared_reads": self.depth // MMA_DEPTH * (self.tall + self.wide // 2 // density),
            }
        else:
            step = {"multiply_adds": self.depth * sums, "shared_reads": self.depth * (self.tall + self.wide) // QUAD}
        product = Work(
            blocks,
            self.threads,
            registers=self.registers(gpu, depth, arithmetic),
            results=sums,
            cache_bytes=blocks * slices * size + written,
            memory_bytes=4 * groups * depth * columns / density + written,
            steps=slices,
            steps_ahead=stages - 1,
            shared_bytes=stages * size,
            fetches=(size + (pieces - 1) * 4 * self.depth * self.rows) / (4 * QUAD * self.threads),
            **step,
        )
        quads = groups * rows * -(-columns // QUAD)
        adding = streaming(quads, gpu.most_threads, self.splits, QUAD, written + written // self.splits)
        return [product, adding] if self.splits > 1 else [product]


def multiply(code: GpuCode, gemm: Gemm, tiling: Tiling) -> None:
    if tiling.splits == 1:
        _write_blocks(code, gemm, tiling, lambda split: gemm.store, gemm.run)
        return
    quads, dtype = dims.ceildiv(gemm.columns, QUAD), gemm.arithmetic.sum_type
    parts = code.temporary([tiling.splits, gemm.groups, gemm.rows, quads * QUAD], dtype)
    _write_blocks(code, gemm, tiling, lambda split: store_in(code, parts.at(split)), QUAD)
    for group, row, quad in code.each(gemm.groups, gemm.rows, quads):
        totals = code.holding([0] * QUAD, dtype)
        for split in code.counting(tiling.splits, unroll=True):
            for i, part in enumerate(code.read(parts, parts.offset([split, group, row, quad * QUAD]), QUAD)):
                totals[i] += part
        _store_quad(code, gemm, gemm.store, gemm.run, (group, row, quad * QUAD), [totals[i] for i in range(QUAD)])


def store_in(code: GpuCode, tensor: Tensor) -> Store:
    return lambda group, row, column, results: code.write(tensor, tensor.offset([group, row, column]), results)


def _write_blocks(code: GpuCode, gemm: Gemm, tiling: Tiling, store: Callable[[Int], Store], run: int) -> None:
    stages = tiling.stages(code.gpu, dims.ceildiv(gemm.depth, tiling.depth * tiling.splits), gemm.arithmetic)
    grid, resident = (
        [tiling.splits, gemm.groups, *tiling.grid(gemm)],
        tiling.resident(code, gemm.depth, stages, gemm.arithmetic),
    )
    for split, group, *place in code.blocks(*grid, threads=tiling.threads, resident=resident):
        block = Block(code, tiling, gemm.arithmetic, stages, place)
        for row, column, sums in block.quads(gemm, group, split, tiling.splits):
            _store_quad(code, gemm, store(split), run, (group, row, column), sums)


class Block:
    """One block's tile of a result, and its shared memory. Products that follow each other need a barrier between."""

    def __init__(
        self, code: GpuCode, tiling: Tiling, arithmetic: Arithmetic, stages: int, place: Sequence[Int]
    ) -> None:
        self.code, self.tiling, self.stages, extents = code, tiling, stages, (tiling.rows, tiling.columns)
        self.top, self.left = (code.index(i * n) for i, n in zip(place, extents))
        depths = tiling.depth, tiling.depth // arithmetic.right_density
        self.buffers = [code.shared([stages, *sizes], arithmetic.sum_type) for sizes in zip(extents, depths)]

    def quads(self, gemm: Gemm, group: Int, split: Int, splits: int) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """(row, column, sums) over that share of the depth."""
        code, tiling, arithmetic, ahead = self.code, self.tiling, gemm.arithmetic, self.stages - 1
        slices = dims.ceildiv(gemm.depth, tiling.depth * splits)
        first = code.index(split * slices)
        left, right = stagers = [
            gemm.left.stager(code, group, self.top, self.buffers[0], tiling.threads),
            gemm.right.stager(code, group, self.left, self.buffers[1], tiling.threads, arithmetic.lane_spacing),
        ]
        shape = (tiling.rows, tiling.columns), tiling.tall, tiling.wide
        tile = (
            TensorTile(code, *shape, arithmetic)
            if tiling.on_tensor_cores
            else RegisterTile(code, *shape, arithmetic.sum_type, arithmetic.byte_type)
        )

        @contextmanager
        def bringing(step: Int, buffer: Int) -> Iterator[None]:
            with code.when(lift(step < slices, "bool")):
                for stager in stagers:
                    stager.fetch(first + step, buffer)
            code.commit_copies()
            yield
            with code.when(lift(step < slices, "bool")):
                for stager in stagers:
                    stager.stage(buffer)

        for step in code.counting(ahead):
            with bringing(step, step):
                pass
        current, free = code.variable(0, code.index_type), code.variable(ahead, code.index_type)
        roundings = replace(tiling, splits=splits).roundings(gemm.depth, arithmetic)
        for step in _steps(code, tile.sums.flat, roundings, slices, tiling.depth):
            code.wait_for_copies(ahead - 1)
            code.barrier()
            with bringing(step + ahead, free):
                tile.accumulate(left.slice(current), right.slice(current))
            free.set(current)
            current.set(select(current == ahead, 0, current + 1))
        for row, column, sums in tile.quads(left.slice(0)):
            row, column = code.let(self.top + row), code.let(self.left + column)
            with code.when(row < gemm.rows):
                yield row, column, sums


def _steps(code: GpuCode, sums: Tensor, roundings: Dim, count: Dim, terms: int) -> Iterator[Int]:
    """A loop whose `count` steps each add so many `terms` to `sums`. A long product carries those as it goes."""
    if not may_be_long(roundings):
        yield from code.counting(count)
        return
    cells, period = range(int(sums.size)), PIECE // terms
    totals = code.holding([0] * len(cells), sums.dtype)
    step = code.variable(0, code.index_type)
    with code.repeat_while(step < count):
        end = code.let(minimum(step + period, count))
        with code.repeat_while(step < end):
            yield step
            step.set(step + 1)
        for i in cells:
            totals[i], sums[i] = two_sum(code, totals[i], sums[i])
    for i in cells:
        sums[i] += totals[i]


def _store_quad(
    code: GpuCode, gemm: Gemm, store: Store, run: int, index: tuple[Int, Int, Int], sums: list[Expr]
) -> None:
    group, row, column = index
    for i in range(0, QUAD, run):
        with code.when(lift(column + i < gemm.columns, "bool")):
            store(group, row, column + i, sums[i : i + run])
