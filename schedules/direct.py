"""Convolutions and matrix products as one GEMM, whose rows are read in place from the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Tensor, lift, unravel
from opsetc.relay_ops.kernel.tensor import Int, dot
from opsetc.relay_ops.movement import is_inside
from opsetc.schedules.arithmetic import F32, PAIRS, Arithmetic, bytes_by, integer_arithmetic
from opsetc.schedules.choices import Template
from opsetc.schedules.costs import in_parallel, streaming_cycles
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.loops import piece_length, smaller, tile_rows, vectors
from opsetc.schedules.microkernel import (
    CACHE_LINE,
    MatrixTile,
    Prefetcher,
    RegisterTile,
    panels,
    prefetcher,
    row_cycles,
    tile_fits,
    tile_shapes,
)
from opsetc.schedules.operands import (
    Operands,
    float_operands,
    integer_operands,
    scaled_blocks,
    scaled_operands,
)
from opsetc.schedules.options import Options
from opsetc.targets import Cpu

CHEAP_EPILOGUE = 12  # up to this cost it is unrolled over the register tile; a dearer one loops over the tile's rows


class ProductTemplate(Template[Layer]):
    def write(self, product: Product) -> None:
        raise NotImplementedError


def _line_length(layer: Layer) -> int:
    """How many rows in a run lie a constant distance apart, or 0 if each needs a pointer of its own."""
    if layer.is_padded or layer.is_open:
        return 0
    return layer.sizes[-1]


@dataclass(frozen=True)
class Direct(ProductTemplate):
    """A task takes a block of rows through some panels of the weights. Both are meant to stay in the L2 cache."""

    algorithm = "direct"
    rows: int  # of the register tile
    vectors: int
    tiles: int  # in a block
    chunks: int  # that the depth is cut into, so that a panel's part stays in cache while the block passes
    splits: int  # tasks that share the panels of one block

    @classmethod
    def arithmetic(cls, layer: Layer, options: Options) -> Arithmetic:
        return F32 if layer.dtype == "float32" else integer_arithmetic(options.cpu, layer.dtype, layer.weight_type)

    @classmethod
    def chunk_counts(cls, layer: Layer, width: int, options: Options) -> list[int]:
        channels = layer.channels[0]
        if len(layer.channels) > 1 or layer.dtype != "float32" or (layer.is_open and not layer.weight_type):
            return [1]
        divisors = [n for n in range(1, channels // 16 + 1) if channels % n == 0] or [1]
        limits = (options.cpu.l2_bytes // 4, options.cpu.l2_bytes // 16)
        return sorted({next((n for n in divisors if 4 * layer.depth * width <= n * limit), 1) for limit in limits})

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        cpu, line = options.cpu, _line_length(layer)
        shapes = tile_shapes(cpu, layer.rows, layer.columns, cpu.row_pointers, cls.arithmetic(layer, options))
        if line:
            shapes += tile_shapes(cpu, line, layer.columns, 16, cls.arithmetic(layer, options))
        for rows, width in dict.fromkeys(shapes):
            count, panel_count = _tile_count(layer, rows, cpu), -(-layer.columns // (width * cpu.lanes))
            blocks = {-(-count // size) for size in (2, 4, 8, 16, 32, 64)}
            blocks |= {int(dims.round_up(n, options.threads)) for n in blocks if 1 < n < count}
            for n, chunks in itertools.product(sorted(blocks), cls.chunk_counts(layer, width * cpu.lanes, options)):
                for splits in sorted({1, min(options.threads, panel_count), panel_count if options.threads > 1 else 1}):
                    yield cls(rows, width, -(-count // n), chunks, splits)

    def fits(self, layer: Layer, options: Options) -> bool:
        fits_tile = tile_fits(options.cpu, self.rows, self.vectors, self.arithmetic(layer, options))
        is_single = len(layer.channels) == 1 and layer.dtype == "float32" and (layer.weight_type or not layer.is_open)
        return (
            fits_tile
            and self.tiles <= 1024
            and (self.chunks == 1 or bool(is_single and layer.channels[0] % self.chunks == 0))
        )

    def cycles(self, layer: Layer, options: Options) -> float:
        cpu, arithmetic = options.cpu, self.arithmetic(layer, options)
        count, all_vectors = _tile_count(layer, self.rows, cpu), -(-layer.columns // cpu.lanes)
        panel_count, blocks = -(-all_vectors // self.vectors), -(-count // self.tiles)
        steps = self.steps(layer, options)
        overhead = self.chunks * (self.rows * all_vectors + 20 * panel_count)
        if not _uses_lines(layer, self.rows, cpu):
            overhead += panel_count * self.chunks * self.rows * (3 * len(layer.axes) + 2 * layer.taps * layer.is_padded)
        products = steps * row_cycles(cpu, self.rows, self.vectors, all_vectors, arithmetic)
        compute = count * (products + overhead + self.extra_cycles(layer, all_vectors))

        block_rows = min(self.tiles * self.rows, layer.rows)
        left = layer.input_bytes / 4 * item_size(arithmetic.left) * block_rows / layer.rows
        column_bytes = arithmetic.word_bytes * steps
        right, piece = column_bytes * all_vectors * cpu.lanes, column_bytes * self.vectors * cpu.lanes / self.chunks
        stays = left + 2 * piece + 4 * block_rows * self.vectors * cpu.lanes <= 0.7 * cpu.l2_bytes
        rereads = blocks * left * (self.splits if stays else panel_count) / cpu.l3_bandwidth
        weights = streaming_cycles(options, right, blocks, beside=left, compute=compute)
        tasks = layer.groups * blocks * min(self.splits, panel_count)
        return in_parallel(layer.groups * (compute + 0.4 * rereads + weights), tasks, options)

    def steps(self, layer: Layer, options: Options) -> float:
        return layer.depth / self.arithmetic(layer, options).per_word

    def extra_cycles(self, layer: Layer, all_vectors: int) -> float:
        """For each row of tiles, beyond its multiplications."""
        return 0

    def operands(self, product: Product, width: int) -> Operands:
        if product.layer.dtype == "float32":
            return float_operands(product, width, self.chunks)
        return integer_operands(product, width, self.arithmetic(product.layer, product.site.options))

    def write(self, product: Product) -> None:
        kernel, code = DirectKernel(product, self), product.site.code
        line = product.layer.sizes[-1] if _uses_lines(product.layer, self.rows, kernel.cpu) else product.rows
        per_line = dims.ceildiv(line, self.rows)
        count = dims.product([product.rows // line if line != product.rows else 1, per_line])
        share = dims.ceildiv(kernel.panel_count, self.splits)

        def rows_of(tile: Int) -> Callable[[Int], Int]:
            number, along = (code.index(i) for i in unravel(tile, [0, per_line])) if line != product.rows else (0, tile)
            rows = tile_rows(code, along, self.rows, 0, line, dims.certain(line >= self.rows))
            return lambda row: number * line + rows(row)

        # Threads get neighbouring tasks. They split the rows, unless the weights are the larger part to read.
        layer = product.layer
        extents = [dims.ceildiv(count, self.tiles), dims.ceildiv(kernel.panel_count, share)]
        order = -1 if 4 * layer.depth * layer.columns > layer.input_bytes else 1
        for group, *task in code.parallel_grid(product.groups, *extents[::order]):
            block, split = task[::order]
            first = code.index(block * self.tiles)
            tiles = piece_length(code, count, block, self.tiles)
            end = (
                (split + 1) * share
                if kernel.panel_count % share == 0
                else smaller((split + 1) * share, kernel.panel_count)
            )
            kernel.block(group, tiles, lambda tile: rows_of(first + tile), split * share, end)  # noqa: B023


@dataclass(frozen=True)
class Scaled(Direct):
    """`precision="fast"`: i16 with a scale for each block of the depth, so an instruction does twice as much."""

    algorithm = "int16"

    @classmethod
    def arithmetic(cls, layer: Layer, options: Options) -> Arithmetic:
        return PAIRS

    @classmethod
    def chunk_counts(cls, layer: Layer, width: int, options: Options) -> list[int]:
        return [scaled_blocks(layer.channels[0])[0]]

    def fits(self, layer: Layer, options: Options) -> bool:
        is_plain = (layer.dtype, layer.weight_type, len(layer.channels)) == ("float32", "float32", 1)
        if options.precision != "fast" or not is_plain or layer.is_strided or layer.channels[0] < 16:
            return False
        if not scaled_blocks(layer.channels[0])[1]:
            return False
        if options.cpu.has_widening_products:  # these take one product a lane, as f32 does
            return False
        fits_tile = tile_fits(options.cpu, self.rows, self.vectors, PAIRS)
        return fits_tile and self.tiles <= 1024 and self.chunks == scaled_blocks(layer.channels[0])[0]

    def extra_cycles(self, layer: Layer, all_vectors: int) -> float:
        quantising = layer.input_bytes / layer.rows * (0.06 + 6 * self.chunks / sum(layer.channels))
        return self.rows * (1.5 * self.chunks * layer.taps * all_vectors + quantising)

    def operands(self, product: Product, width: int) -> Operands:
        return scaled_operands(product, width)


@dataclass(frozen=True)
class Matrices(Direct):
    """8-bit integers, with instructions that multiply 2x8 by 8x2 and so do twice as much as a dot product."""

    algorithm = "i8mm"

    @classmethod
    def arithmetic(cls, layer: Layer, options: Options) -> Arithmetic:
        return bytes_by(8, layer.dtype)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        return super().space(layer, options) if cls._applies(layer, options) else iter(())

    @staticmethod
    def _applies(layer: Layer, options: Options) -> bool:
        return options.cpu.has_byte_matrices and layer.dtype != "float32" and layer.weight_type == "int8"

    def fits(self, layer: Layer, options: Options) -> bool:
        return self._applies(layer, options) and super().fits(layer, options)

    def steps(self, layer: Layer, options: Options) -> float:
        return layer.taps * -(-layer.channels[0] // 8)

    def extra_cycles(self, layer: Layer, all_vectors: int) -> float:
        """Putting the sums back in rows, and copying pixels that are half a word too short."""
        return self.rows * (all_vectors / 2 + (layer.channels[0] % 8 == 4) * (4 + layer.channels[0] / 16))


def _uses_lines(layer: Layer, rows: int, cpu: Cpu) -> bool:
    """Whether tiles keep within lines. Where that wastes little, it saves working out a pointer for each row."""
    line = _line_length(layer)
    return line >= rows and (rows > cpu.row_pointers or -line % rows <= line * min(4 / layer.depth, 0.2))


def _tile_count(layer: Layer, rows: int, cpu: Cpu) -> int:
    line = layer.sizes[-1] if _uses_lines(layer, rows, cpu) else layer.rows
    return layer.rows // line * -(-line // rows)


class DirectKernel:
    def __init__(self, product: Product, choice: Direct) -> None:
        self.product, self.choice, self.code, self.cpu = product, choice, product.site.code, product.site.cpu
        self.width = choice.vectors * self.cpu.lanes
        self.panel_count = dims.ceildiv(product.columns, self.width)
        self.operands = operands = choice.operands(product, self.width)
        self.chunks = int(operands.weights.shape[2])
        self.is_linear = _uses_lines(product.layer, choice.rows, self.cpu)
        dtype = "float32" if operands.is_scaled else operands.arithmetic.sums
        self.partial = self.code.scratch([choice.tiles if self.chunks > 1 else 1, choice.rows, self.width], dtype)

    def block(
        self, group: Int, tiles: Int, rows_of: Callable[[Int], Callable[[Int], Int]], first: Int, end: Int
    ) -> None:
        """Take `tiles` tiles through the panels from `first` up to `end`."""
        sharers = tiles if self.product.layer.is_open else self.choice.tiles
        self._share = self.code.index((sharers + (self.operands.weights.shape[-1] - 1)) // sharers)
        for panel, columns in panels(self.code, first, end, self.product.columns, self.width):
            for chunk, tile in self.code.grid(self.chunks, tiles):
                self._tile(group, rows_of(tile), tile, panel, columns, chunk)

    def rows(self, first: Int, count: Int, line: int) -> None:
        """All columns of `count` rows from `first` on. Both are multiples of `line`, which is at least a tile."""
        code, height = self.code, self.choice.rows
        first, count = code.index(first), code.index(count)
        length = line if self.is_linear and len(self.product.axes) > 1 else count
        for number in code.loop(count // line if length is line else 1):
            start = code.index(first + number * length)
            tiles = code.index((length + (height - 1)) // height)
            # Small weights stay in the L1 cache, and then going along the rows keeps the stores in order.
            step = 2 if 4 * self.product.layer.depth * self.product.layer.columns <= self.cpu.l1_bytes else tiles
            for block in code.loop((tiles + 1) // 2 if step is not tiles else 1):

                def rows_of(tile: Int) -> Callable[[Int], Int]:
                    return tile_rows(code, block * step + tile, height, start, start + length, is_tall=True)  # noqa: B023

                self.block(0, code.index(smaller(tiles - block * step, step)), rows_of, 0, self.panel_count)

    def _tile(
        self, group: Int, row_of: Callable[[Int], Int], number: Int, panel: Int, columns: Int, chunk: Int
    ) -> None:
        code, site, operands, lanes = self.code, self.product.site, self.operands, self.cpu.lanes
        tile = (MatrixTile if operands.arithmetic.is_matrix else RegisterTile)(
            code, self.cpu, self.choice.rows, columns if isinstance(columns, int) else self.width, operands.arithmetic
        )
        partial = self.partial.at(number if self.chunks > 1 else 0)
        is_last = lift(chunk == self.chunks - 1)
        with code.when(is_last):
            line = CACHE_LINE // item_size(site.outputs[0].dtype)
            for row, i in code.grid(tile.rows, -(-len(tile.starts) * lanes // line), unroll=True):
                site.prefetch_for_store(*self.product.position(group, row_of(row), panel * self.width + i * line))

        start = operands.start
        if operands.is_scaled:
            with code.when(chunk == 0):
                for cell in tile.cells():
                    partial[cell] = lift(0.0).broadcast(lanes)
        else:
            with code.when(chunk == 0):
                tile.fill((lambda row, column: start.vector([group, panel, column], lanes)) if start else None)
            with code.otherwise():
                tile.fill(lambda *cell: partial.vector(cell, lanes))

        weights = operands.weights.at(group, panel, chunk)
        for left, first, steps in self._runs(group, row_of, chunk):
            right = weights.view([steps, weights.shape[1]], None, first * weights.shape[1])
            if operands.is_scaled:
                tile.fill()
            tile.accumulate(left, right, steps - operands.is_scaled, self._prefetchers(left[0], weights, number, first))
            if operands.is_scaled:
                self._add_scaled(tile, partial, left, right)
        tile.finish()

        is_unrolled = site.epilogue_cost <= CHEAP_EPILOGUE and isinstance(columns, int)
        sums = tile.sums if is_unrolled and not operands.is_scaled else partial
        if not operands.is_scaled:
            with code.when(~is_last | (not is_unrolled)):
                tile.copy_to(partial)
        with code.when(is_last):
            for row in code.loop(tile.rows, unroll=is_unrolled):
                at = code.index(row_of(row))
                for column, count in vectors(code, columns, lanes, unroll=True):
                    self.product.store(group, at, panel * self.width + column, sums.vector([row, column], count))

    def _runs(self, group: Int, row_of: Callable[[Int], Int], chunk: Int) -> Iterator[tuple[list[Tensor], Int, Dim]]:
        """For each source and tap: the rows' channels, the first step in the weights, and the number of steps."""
        code, axes, operands = self.code, self.product.axes, self.operands
        sources, kernel = operands.sources(group), [axis.kernel for axis in axes]
        extents = [sources[0].shape[0], *(axis.count for axis in axes)]

        def pixel(row: int) -> list[Int]:
            return [code.index(i) for i in unravel(code.index(row_of(row)), extents)]

        if self.is_linear:
            *line, along = pixel(0)
            pixels = [[*line, along + row] for row in range(self.choice.rows)]
        else:
            pixels = [pixel(row) for row in range(self.choice.rows)]
        corners = [[n, *(axis.source(i, 0) for axis, i in zip(axes, position))] for n, *position in pixels]
        padded = [i for i, axis in enumerate(axes) if axis.is_padded]
        done: Dim = 0
        for source, run in zip(sources, operands.runs):
            steps = run // operands.arithmetic.per_word
            starts = [code.index(source.offset([*corner, chunk * run])) for corner in corners]
            for taps in code.grid(*kernel):
                reach = [tap * axis.dilation for tap, axis in zip(taps, axes)]
                shift = code.index(dot(reach, source.strides[1:]))
                left = [source.view([run], source.strides[-1:], start + shift) for start in starts]
                if padded:
                    outside = code.table(
                        np.full((int(run) - 1) * int(cast(Dim, source.strides[-1])) + 1, operands.fill, source.dtype)
                    )
                    inside = (
                        is_inside([a + b for a, b in zip(x[1:], reach)], source.shape[1:], padded) for x in corners
                    )
                    left = [code.either(test, row, outside) for test, row in zip(inside, left)]
                yield (
                    left,
                    code.index(dot(taps, [math.prod(kernel[i + 1 :]) for i in range(len(kernel))]) * steps + done),
                    steps,
                )
            done += math.prod(kernel) * steps

    def _prefetchers(self, left: Tensor, weights: Tensor, tile: Int, first: Int) -> list[Prefetcher]:
        code, layer, result = self.code, self.product.layer, []
        if layer.weight_type and self.choice.tiles > 1 and 4 * layer.depth * layer.columns > self.cpu.l1_bytes:
            # Between them, the tiles of a block fetch the weights that come next, which follow these in memory.
            upcoming = weights.view([0], None, weights.size + (tile * weights.shape[0] + first) * self._share)
            result.append(prefetcher(code, upcoming, self._share, usually=int(weights.shape[1]) // 3))
        is_matrix = len(layer.axes) == layer.taps == self.chunks == layer.axes[0].stride == 1 and not layer.is_strided
        is_large = layer.input_bytes > self.cpu.l2_bytes and left.storage.kind != "scratch"
        if is_matrix and is_large and layer.columns <= 4 * self.width:
            # A tile walks its rows side by side, which the processor does not see as one stream.
            rows = self.choice.rows
            result.append(
                prefetcher(code, left.view([0], None, 2 * rows * left.size), rows * self.operands.arithmetic.per_word)
            )
        return result

    def _add_scaled(self, tile: RegisterTile, totals: Tensor, left: list[Tensor], right: Tensor) -> None:
        lanes, last = self.cpu.lanes, right.shape[0] - 1
        for row, source in enumerate(left):
            row_scale = self.code.let(source.vector(2 * last, 2).bitcast("float32"))
            for column in tile.starts:
                scale = right.vector([last, 2 * column], 2 * lanes).bitcast("float32")
                totals[row, column] = tile[row, column].astype("float32") * scale * row_scale + totals.vector(
                    [row, column], lanes
                )
