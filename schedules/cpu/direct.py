"""Convolutions and matrix products as one GEMM, whose rows are read in place from the input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import dims
from opsetc.relay_ops.kernel import unravel
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.choices import Algorithm
from opsetc.schedules.cpu.block_scaling import scaled_blocks
from opsetc.schedules.cpu.costs import in_parallel, streaming_cycles
from opsetc.schedules.cpu.direct_kernel import DirectKernel
from opsetc.schedules.cpu.few_rows import rows_left_on_panels
from opsetc.schedules.cpu.loops import piece_length, smaller, tile_rows
from opsetc.schedules.cpu.operands import Operands, float_operands, integer_operands, scaled_operands
from opsetc.schedules.cpu.register_tile import micro_kernel_for, row_cycles, tile_fits, tile_shapes
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.long_products import LONGEST_PLAIN_DEPTH
from opsetc.schedules.options import Options
from opsetc.schedules.site import SMALL_OUTPUT
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

EPILOGUE_REGISTERS = 7  # with fewer left to it, an epilogue between the products makes LLVM spill sums
MOST_WASTE = 0.2  # of a line, for the sake of tiles that keep within it


@dataclass(frozen=True)
class ProductAlgorithm(Algorithm[Layer]):
    plain_stores: int = field(default=0, kw_only=True)  # 1 does not prefetch the lines that results go to

    def variants(self, layer: Layer, options: Options) -> Iterator[Self]:
        yield self
        if layer.rows * layer.groups * layer.columns * item_size(layer.dtype) > SMALL_OUTPUT * options.cpu.l2_bytes:
            yield replace(self, plain_stores=1)

    def write(self, product: Product) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Direct(ProductAlgorithm):
    """A task takes a block of rows through some panels of the weights. Both are meant to stay in the L2 cache."""

    algorithm = "direct"
    rows: int  # of the register tile
    vectors: int
    tiles: int  # in a block
    chunks: int  # that the depth is cut into, so that a panel's part stays in cache while the block passes
    splits: int  # tasks that share the panels of one block
    swaps_tasks: int = field(default=0, kw_only=True)  # 1 swaps the loops over blocks and over splits
    rows_ahead: int = field(default=0, kw_only=True)  # the tiles by which prefetches of the input lead; 0 is by rule
    overlaps: ClassVar[bool] = False
    copies_rows: ClassVar[bool] = False  # each task first copies its block, rather than read it in place

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return True

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        return micro_kernel_for(options.cpu, layer.dtype, layer.weight_type)

    @classmethod
    def chunk_counts(cls, layer: Layer, width: int, options: Options) -> list[int]:
        return cls.chunks_within(layer, [options.cpu.l2_bytes / (4 * width * n) for n in (4, 16)])

    @staticmethod
    def chunks_within(layer: Layer, depths: Sequence[float]) -> list[int]:
        """For each of `depths`, the fewest equal chunks that are no deeper."""
        channels = layer.channels[0]
        if len(layer.channels) > 1 or layer.is_integer or (layer.is_dynamic and not layer.weight_type):
            return [1]
        divisors = [n for n in range(1, channels // 16 + 1) if channels % n == 0] or [1]
        return sorted({next((n for n in divisors if layer.depth <= n * depth), 1) for depth in depths})

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        if not cls.suits(layer, options):
            return
        cpu, micro_kernel = options.cpu, cls.micro_kernel(layer, options)
        if cls.copies_rows:
            shapes = tile_shapes(cpu, layer.rows, layer.columns, micro_kernel)
        else:
            shapes = tile_shapes(cpu, layer.rows, layer.columns, micro_kernel, cpu.row_pointers)
            shapes += tile_shapes(cpu, line, layer.columns, micro_kernel) if (line := _line_length(layer)) else []
        for rows, width in dict.fromkeys(shapes):
            count, panel_count = (
                cls(rows, width, 1, 1, 1)._tile_count(layer, cpu),
                -(-layer.columns // (width * cpu.lanes)),
            )
            blocks = {-(-count // size) for size in (2, 4, 8, 16, 32, 64)}
            blocks |= {int(dims.round_up(n, options.threads)) for n in blocks if 1 < n < count}
            for n, chunks in itertools.product(sorted(blocks), cls.chunk_counts(layer, width * cpu.lanes, options)):
                for splits in sorted({1, min(options.threads, panel_count), panel_count if options.threads > 1 else 1}):
                    yield cls(rows, width, -(-count // n), chunks, splits)

    def variants(self, layer: Layer, options: Options) -> Iterator[Self]:
        """With blocks of one tile, the loop over the panels is the inner one."""
        orders = [self]
        if self.splits > 1 and self.tiles < self._tile_count(layer, options.cpu):
            orders.append(replace(self, swaps_tasks=1))
        elif layer.stored_weight_bytes <= options.cpu.l1_bytes:
            orders.append(replace(self, tiles=1))
        for x, ahead in itertools.product(orders, (0, 2) if self.streams_rows(layer) else (0,)):
            yield from ProductAlgorithm.variants(replace(x, rows_ahead=ahead), layer, options)

    def streams_rows(self, layer: Layer) -> bool:
        """Whether the next tiles' rows are read in place, and follow this one's in memory."""
        is_matrix = len(layer.axes) == layer.taps == self.chunks == layer.axes[0].stride == 1
        return is_matrix and not (layer.is_strided or self.copies_rows)

    def fits(self, layer: Layer, options: Options) -> bool:
        if not self.suits(layer, options):
            return False
        fits_tile = tile_fits(options.cpu, self.rows, self.vectors, self.micro_kernel(layer, options))
        is_single = len(layer.channels) == 1 and not layer.is_integer and (layer.weight_type or not layer.is_dynamic)
        return (
            fits_tile
            and self.tiles <= 1024
            and (self.chunks == 1 or bool(is_single and layer.channels[0] % self.chunks == 0))
        )

    def uses_lines(self, layer: Layer, cpu: Cpu) -> bool:
        """Whether tiles keep within lines. Where that wastes little, it saves working out a pointer for each row."""
        line, rows = 0 if self.copies_rows else _line_length(layer), self.rows
        return line >= rows and (
            rows > cpu.row_pointers or -line % rows <= line * min(cpu.costs.pointer_steps / layer.depth, MOST_WASTE)
        )

    def _tile_count(self, layer: Layer, cpu: Cpu) -> int:
        line = layer.sizes[-1] if self.uses_lines(layer, cpu) else layer.rows
        return layer.rows // line * -(-line // self.rows)

    def cycles(self, layer: Layer, options: Options) -> float:
        cpu, costs, micro_kernel = options.cpu, options.cpu.costs, self.micro_kernel(layer, options)
        count, all_vectors = self._tile_count(layer, cpu), -(-layer.columns // cpu.lanes)
        panel_count, blocks = -(-all_vectors // self.vectors), -(-count // self.tiles)
        steps = self.steps(layer, options)
        overhead = self.chunks * (self.rows * all_vectors + costs.tile * panel_count)
        if not (self.copies_rows or self.uses_lines(layer, cpu)):
            pointer = costs.row_pointer_axis * len(layer.axes) + costs.padding_test * layer.taps * layer.is_padded
            overhead += panel_count * self.chunks * self.rows * pointer
        if cpu.multiplies_by_lane and layer.is_strided:  # its loads bring one or two lanes, and not four
            overhead += costs.left_load * steps * self.rows * panel_count
        products = steps * row_cycles(cpu, self.rows, self.vectors, all_vectors, micro_kernel)
        compute = count * (
            products * (1 - self._skipped_share(layer)) + overhead + self.extra_cycles(layer, all_vectors, options)
        )

        block_rows = min(self.tiles * self.rows, layer.rows)
        left = layer.input_bytes / 4 * item_size(micro_kernel.left) * block_rows / layer.rows
        if self.copies_rows:
            left = block_rows * steps * micro_kernel.word_bytes
        column_bytes = micro_kernel.word_bytes * steps
        right, piece = column_bytes * all_vectors * cpu.lanes, column_bytes * self.vectors * cpu.lanes / self.chunks
        stays = left + 2 * piece + 4 * block_rows * self.vectors * cpu.lanes <= costs.l2_share_for_rows * cpu.l2_bytes
        rereads = blocks * left * (self.splits if stays else panel_count) / costs.l3_bandwidth
        if layer.weight_format and micro_kernel.sums == layer.dtype:
            compute += blocks * layer.depth * all_vectors * costs.unpack_vector
            right *= layer.weight_format.bits / 32
        weights = streaming_cycles(options, right, blocks, beside=left, compute=compute)
        share = min(-(-panel_count // self.splits) * self.vectors, all_vectors)  # the vectors of a whole task
        tasks = layer.groups * blocks * -(-all_vectors // share)
        largest = tasks * min(self.tiles, count) * share / (layer.groups * count * all_vectors)
        return in_parallel(
            layer.groups * (compute + costs.exposed_rereads * rereads + weights), tasks, options, largest
        )

    def _skipped_share(self, layer: Layer) -> float:
        """Of the taps: those above the first line of an integer layer or below its last, in tiles within that line."""
        if not layer.is_integer or self.overlaps or len(layer.axes) != 2:
            return 0
        axis, (lines, line) = layer.axes[0], layer.sizes
        edges = (dims.certain(axis.before > 0) + dims.certain(axis.after >= axis.stride)) / (lines * axis.kernel)
        return edges * max(line - self.rows + math.gcd(line, self.rows), 0) / line

    def steps(self, layer: Layer, options: Options) -> float:
        return layer.depth / self.micro_kernel(layer, options).depth

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        """For each row of tiles, beyond its multiplications."""
        return options.cpu.costs.requantise * self.rows * all_vectors if layer.is_integer else 0

    def operands(self, product: Product, width: int, stays_in_cache: bool) -> Operands:
        micro_kernel = self.micro_kernel(product.layer, product.site.options)
        if product.layer.is_integer:
            return integer_operands(product, width, micro_kernel)
        return float_operands(product, width, micro_kernel, self.chunks, stays_in_cache)

    def kernel(self, product: Product, is_in_chain: bool = False) -> DirectKernel:
        return DirectKernel(product, self, is_in_chain=is_in_chain)

    def write(self, product: Product) -> None:
        kernel, code = self.kernel(product), product.site.code
        line = product.layer.sizes[-1] if kernel.is_linear else product.rows
        per_line = dims.ceildiv(line, self.rows)
        count = dims.product([product.rows // line if line != product.rows else 1, per_line])
        if (rows_left := rows_left_on_panels(kernel)) != product.rows:
            count = dims.ceildiv(rows_left, self.rows)
        share = dims.ceildiv(kernel.panel_count, self.splits)

        def rows_of(tile: Int) -> Callable[[Int], Int]:
            number, along = (code.index(i) for i in unravel(tile, [0, per_line])) if line != product.rows else (0, tile)
            rows = tile_rows(code, along, self.rows, 0, line, dims.certain(line >= self.rows))
            return lambda row: number * line + rows(row)

        # Threads get neighbouring tasks. They split the rows, unless the weights are the larger part to read.
        layer = product.layer
        extents = [dims.ceildiv(count, self.tiles), dims.ceildiv(kernel.panel_count, share)]
        order = -1 if (4 * layer.depth * layer.columns > layer.input_bytes) != bool(self.swaps_tasks) else 1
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
class Overlapped(Direct):
    """A tile's epilogue runs row by row between the next tile's products, on the units that those leave idle."""

    algorithm = "overlapped"
    overlaps: ClassVar[bool] = True

    @staticmethod
    def _for_the_tile(options: Options) -> Options:
        return replace(options, cpu=replace(options.cpu, registers=options.cpu.registers - EPILOGUE_REGISTERS))

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return layer.is_integer and not layer.is_dynamic and not options.cpu.multiplies_by_lane

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        return super().space(layer, cls._for_the_tile(options)) if options.cpu.registers >= 32 else iter(())

    def fits(self, layer: Layer, options: Options) -> bool:
        has_room = options.cpu.registers >= 32 and super().fits(layer, self._for_the_tile(options))
        return has_room and self.tiles > 1 and self.rows <= self.steps(layer, options)

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        costs = options.cpu.costs
        exposed = costs.exposed_epilogue + 1 / self.tiles  # the last tile of a block has nothing to hide behind
        tests = costs.overlap_test * layer.depth * all_vectors / self.vectors
        return exposed * super().extra_cycles(layer, all_vectors, options) + tests


@dataclass(frozen=True)
class Scaled(Direct):
    """`precision="fast"`: i16 with a scale for each block of the depth, so an instruction does twice as much."""

    algorithm = "int16"

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        return micro_kernel_for(options.cpu, "int16")

    @classmethod
    def chunk_counts(cls, layer: Layer, width: int, options: Options) -> list[int]:
        return [scaled_blocks(layer.channels[0])[0]]

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return layer.suits_16_bits and len(layer.channels) == 1 and not layer.is_strided

    def fits(self, layer: Layer, options: Options) -> bool:
        if not self.suits(layer, options) or self.chunks * layer.taps > LONGEST_PLAIN_DEPTH:
            return False
        if (micro_kernel := self.micro_kernel(layer, options)).depth == 1:  # one product a lane, as in f32
            return False
        fits_tile = tile_fits(options.cpu, self.rows, self.vectors, micro_kernel)
        return fits_tile and self.tiles <= 1024 and self.chunks == scaled_blocks(layer.channels[0])[0]

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        costs = options.cpu.costs
        a_byte = costs.quantise_byte + costs.quantise_block * self.chunks / sum(layer.channels)
        quantising = layer.input_bytes / layer.rows * a_byte
        return self.rows * (costs.scale_block * self.chunks * layer.taps * all_vectors + quantising)

    def operands(self, product: Product, width: int, stays_in_cache: bool) -> Operands:
        layer = product.layer
        is_by_task = layer.is_pointwise and (self.splits == 1 or stays_in_cache)  # then none repeats another's work
        return scaled_operands(product, width, self.micro_kernel(layer, product.site.options), is_by_task)


@dataclass(frozen=True)
class PairedScaled(Scaled):
    """The same in a `PairedTile`, which is exact on integers, for blocks in which no one input stands out."""

    algorithm = "paired_int16"

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        return super().micro_kernel(layer, options).paired()

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        """With one tap, each channel meets its largest weight, which leaves the bound room for pairs."""
        has_idle_adders = options.cpu.spare_adders and cls.micro_kernel(layer, options).accumulates
        return has_idle_adders and layer.taps == 1 and super().suits(layer, options)

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        pairing = options.cpu.costs.pair_block * self.chunks * self.rows
        return super().extra_cycles(layer, all_vectors, options) + pairing


@dataclass(frozen=True)
class NarrowSums(Direct):
    """Bytes without VNNI, by an instruction that adds two products in 16 bits. The weights prove that those suffice."""

    algorithm = "narrow_sums"

    @staticmethod
    def instruction(layer: Layer, cpu: Cpu) -> MicroKernel | None:
        """If the layer's bytes would otherwise be widened."""
        is_widened = layer.weight_type == "int8" and item_size(micro_kernel_for(cpu, layer.dtype, "int8").left) > 1
        return next((x for x in cpu.micro_kernels if x.sums == "int16" and is_widened), None)

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        found = cls.instruction(layer, options.cpu)
        assert found
        return found.widened()

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return layer.has_small_pairs and bool(cls.instruction(layer, options.cpu))


def has_small_pairs(weights: Array) -> bool:
    """Whether any two unsigned bytes times the weights of two adjacent channels fit in an i16."""
    sums = weights[:, :, :-1:2].astype("int16") + weights[:, :, 1::2]
    return bool(np.abs(sums).max(initial=0) <= np.iinfo("int16").max // 255)


@dataclass(frozen=True)
class Matrices(Direct):
    """8-bit integers, with instructions that multiply 2x8 by 8x2 and so do twice as much as a dot product."""

    algorithm = "i8mm"

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        found = options.cpu.micro_kernel(layer.dtype, layer.weight_type, rows=2)
        assert found
        return found

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return layer.is_integer and bool(options.cpu.micro_kernel(layer.dtype, layer.weight_type, rows=2))

    def steps(self, layer: Layer, options: Options) -> float:
        return layer.taps * -(-layer.channels[0] // self.micro_kernel(layer, options).depth)

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        """Putting the sums back in rows, and copying pixels that are half a word too short."""
        costs = options.cpu.costs
        copying = (layer.channels[0] % 8 == 4) * (costs.copy_pixel + costs.copy_channel * layer.channels[0])
        return self.rows * (costs.unzip_vector * all_vectors + copying)


def _line_length(layer: Layer) -> int:
    """How many rows in a run lie a constant distance apart, or 0 if each needs a pointer of its own."""
    return 0 if layer.is_padded or layer.is_dynamic else layer.sizes[-1]
