"""Winograd convolution over the last two spatial axes, for any kernel size, stride or dilation.

A block of tiles goes through the input transform, one small GEMM for each point, and the output transform while it is
in cache. In f32, a tile that would be too inaccurate is left to a direct kernel (`winograd_guard`).

Bytes are transformed into i16 by matrices of whole numbers. Their sums may wrap round, but are right modulo 2^32, which
is enough to divide out the matrices' common factor and get exactly the sums of a direct convolution.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift, maths, select, unravel
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.cpu import winograd_weights
from opsetc.schedules.cpu.byte_weights import ByteWeights
from opsetc.schedules.cpu.costs import in_parallel, spilled_share, streaming_cycles
from opsetc.schedules.cpu.direct import ProductAlgorithm
from opsetc.schedules.cpu.loops import piece_length, vectors
from opsetc.schedules.cpu.register_tile import (
    CACHE_LINE,
    RegisterTile,
    micro_kernel_for,
    panels,
    prefetcher,
    row_cycles,
    tile_fits,
    tile_shapes,
)
from opsetc.schedules.cpu.winograd_guard import Guard, direct_kernel, recompute_directly
from opsetc.schedules.cpu.winograd_tiles import Axis, TileGrid, with_two_axes
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.schedules.toom_cook import MOST_POINTS, MOST_WHOLE_POINTS, toom_cook
from opsetc.schedules.winograd_bound import DEEPEST_PRODUCT
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

CHANNELS_IN_CACHE = 32  # the fastest of 8 to 64 (Zen 5)


def _micro_kernel(layer: Layer, cpu: Cpu) -> MicroKernel:
    return micro_kernel_for(cpu, "int16" if layer.is_integer else layer.dtype)


def _most_points(layer: Layer) -> int:
    return MOST_WHOLE_POINTS if layer.is_integer else MOST_POINTS


@dataclass(frozen=True)
class Winograd(ProductAlgorithm):
    algorithm = "winograd"
    height: int  # outputs of a tile
    width: int
    rows: int  # of the register tile, whose rows are Winograd tiles
    vectors: int
    tiles: int  # register tiles in a block
    stages: int  # with 2, the input transform is a kernel of its own, so that threads can share the panels of a block

    @property
    def label(self) -> str:
        return f"winograd {self.height}x{self.width}"

    @property
    def channels_in_cache(self) -> int:
        """How many channels' weights are transformed at a time in a run; 0 if all are transformed beforehand."""
        return 0

    def axes(self, windows: Sequence[Window]) -> tuple[list[Window], Axis, Axis]:
        *outer, y, x = with_two_axes(windows)
        return outer, Axis(y, self.height), Axis(x, self.width)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        def sizes(window: Window) -> Sequence[int]:
            taps = Axis(window, 1).taps
            if taps == 1:
                return [1]
            # Of tiles that cover the axis in equal numbers, only the smallest is of use.
            by_count = {Axis(window, m).tiles: m for m in range(_most_points(layer) - taps + 1, 1, -1)}
            return sorted(by_count.values())

        for height, width in itertools.product(*map(sizes, with_two_axes(layer.axes)[-2:])):
            shape = Winograd(height, width, 1, 1, 1, 1)
            if not shape.fits(layer, options) or (
                min(height, width) > 1 and max(height, width) > 2 * min(height, width)
            ):
                continue
            count = shape._tile_count(layer)
            micro_kernel = _micro_kernel(layer, options.cpu)
            for rows, vectors_ in tile_shapes(options.cpu, count, layer.columns, micro_kernel)[:5]:
                groups = -(-count // rows)
                for blocks in sorted({-(-groups // n) for n in (1, 2, 3, 4, 6, 9) if n * rows <= 64}):
                    for stages in (1, 2) if options.threads > 1 and blocks < 4 * options.threads else (1,):
                        yield from cls._with(height, width, rows, vectors_, -(-groups // blocks), stages)

    @classmethod
    def _with(cls, *parameters: int) -> Iterator[Self]:
        yield cls(*parameters)

    def fits(self, layer: Layer, options: Options) -> bool:
        outer, *axes = self.axes(layer.axes)
        is_valid = all(x.points <= _most_points(layer) and 1 in (x.window.stride, x.window.dilation) for x in axes)
        saves = any(x.taps > 1 for x in axes) and all(x.taps > 1 or x.outputs == 1 for x in axes)
        fits_tile = self.tiles <= 64 and tile_fits(
            options.cpu, self.rows, self.vectors, _micro_kernel(layer, options.cpu)
        )
        if layer.is_strided or not (is_valid and saves and fits_tile):
            return False
        if not layer.is_integer:
            depth = math.prod([*(x.kernel for x in outer), *(x.phases for x in axes), sum(layer.channels)])
            return layer.has_float_weights and not layer.has_whole_weights and depth <= DEEPEST_PRODUCT
        is_exact = layer.has_short_sums and all(toom_cook(x.outputs, x.taps, True).fits_16_bits for x in axes)
        return is_exact and layer.weight_type == "int8" and layer.channels[0] % 2 == 0

    def _tile_count(self, layer: Layer) -> int:
        outer, y, x = self.axes(layer.axes)
        return max(layer.batch * int(dims.product([*(axis.count for axis in outer), y.tiles, x.tiles])), 1)

    def cycles(self, layer: Layer, options: Options) -> float:
        cpu, (outer, y, x), count = options.cpu, self.axes(layer.axes), self._tile_count(layer)
        points, parts = y.points * x.points, math.prod(axis.kernel for axis in outer) * y.phases * x.phases
        depth, all_vectors = parts * sum(layer.channels), -(-layer.columns // cpu.lanes)
        groups = -(-count // self.rows)
        blocks, panel_count = -(-groups // self.tiles), -(-all_vectors // self.vectors)
        micro_kernel, costs = _micro_kernel(layer, cpu), cpu.costs
        size, steps = item_size(micro_kernel.left), depth / micro_kernel.depth
        tile = steps * row_cycles(cpu, self.rows, self.vectors, all_vectors, micro_kernel)
        tile = tile + self.rows * all_vectors + costs.winograd_tile * panel_count
        if size * depth * self.vectors * cpu.lanes > cpu.l1_bytes:  # each register tile reads its weights from L2
            tile = max(tile, costs.winograd_l2_reads * depth * all_vectors * size * cpu.lanes / costs.l2_bandwidth)
        products = groups * points * tile
        inputs = (
            count
            * parts
            * sum(-(-n * size // (4 * cpu.lanes)) + costs.thin_input * (n < cpu.lanes // 2) for n in layer.channels)
            * (costs.input_point * points + costs.transform)
            * (1 + costs.stride_phase * (y.phases * x.phases - 1))
        )
        outputs = count * all_vectors * (costs.output_point * points + costs.transform)
        if layer.is_integer:
            outputs += count * all_vectors * costs.requantise * y.outputs * x.outputs

        block = points * self.rows * self.tiles
        left, sums = size * block * depth, 4 * block * self.vectors * cpu.lanes
        right = size * points * depth * all_vectors * cpu.lanes
        if run := self.channels_in_cache:
            right = size * layer.depth * all_vectors * cpu.lanes
            products += blocks * points * depth * all_vectors * costs.weight_point
            products += (
                groups
                * points
                * (depth / run - 1)
                * (costs.chunk_vector * self.rows * all_vectors + costs.winograd_tile * panel_count)
            )
        weights = streaming_cycles(options, right, blocks, beside=left + sums, compute=products)
        spilled = min(spilled_share(options, left + sums), 1)
        rereads = spilled * blocks * left * (1 + costs.exposed_rereads * panel_count) / costs.l3_bandwidth
        total, tasks = layer.groups * (products + outputs + weights + rereads), layer.groups * blocks
        largest = blocks * min(self.tiles * self.rows, count) / count
        if self.stages == 1:
            return in_parallel(total + layer.groups * inputs, tasks, options, largest)
        shared = layer.groups * (inputs + blocks * left / costs.l3_bandwidth)
        return in_parallel(shared, layer.groups * count, options) + in_parallel(
            total, tasks * panel_count, options, largest
        )

    def write(self, product: Product) -> None:
        _Kernel(product, self).write()


@dataclass(frozen=True)
class WinogradInCache(Winograd):
    """For layers with so few tiles that reading transformed weights from memory takes longer than transforming them."""

    algorithm = "winograd_in_cache"
    channels: int  # whose weights are transformed at a time

    @property
    def channels_in_cache(self) -> int:
        return self.channels

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        is_streamed = 4 * layer.depth * layer.columns > options.cpu.l2_bytes
        return super().space(layer, options) if is_streamed and layer.has_float_weights else iter(())

    @classmethod
    def _with(cls, *parameters: int) -> Iterator[Self]:
        yield cls(*parameters, CHANNELS_IN_CACHE)  # type: ignore[call-arg]

    def fits(self, layer: Layer, options: Options) -> bool:
        is_plain = len(layer.axes) <= 2 and len(layer.channels) == 1 and all(x.stride == 1 for x in layer.axes)
        divides = layer.channels[0] % self.channels == 0
        return is_plain and divides and not (layer.is_integer or layer.weight_format) and super().fits(layer, options)


class _Kernel:
    def __init__(self, product: Product, choice: Winograd) -> None:
        self.product, self.choice, self.code, self.cpu = product, choice, product.site.code, product.site.cpu
        self.grid = grid = TileGrid(product, choice.height, choice.width)
        self.y, self.x, self.along_y, self.along_x, self.depth = grid.y, grid.x, grid.along_y, grid.along_x, grid.depth
        self.micro_kernel = micro_kernel = _micro_kernel(product.layer, self.cpu)
        self.input_lanes = 4 * self.cpu.lanes // item_size(micro_kernel.left)
        self.points, self.width = self.y.points * self.x.points, choice.vectors * self.cpu.lanes
        self.block = choice.rows * choice.tiles
        self.guard = None if product.layer.is_integer else Guard(grid)
        self.is_safe = self.code.temporary([product.groups, grid.count], "uint8")
        self.run, channels = choice.channels_in_cache, product.layer.channels[0]
        panel = (choice.vectors, channels // self.run) if self.run else None
        self.direct = direct_kernel(grid, panel) if self.guard else None
        self.stored: winograd_weights.StoredWeights = (
            functools.partial(self.direct.operands.vector, lanes=self.cpu.lanes)
            if self.direct
            else ByteWeights(product, channels).vector
        )
        if self.run:  # with a spare line, the matrices of two points fall in different sets
            size = self.run * self.width + CACHE_LINE // 4
            memory = self.code.scratch([self.points, size], micro_kernel.right)
            self.weights = memory.view([self.points, self.run, self.width], [size, self.width, 1])
        else:
            self.weights = winograd_weights.prepare(grid, micro_kernel, self.stored, self.width)

    def write(self) -> None:
        code, product = self.code, self.product
        count, panel_count = self.grid.count, -(-int(product.columns) // self.width)
        blocks = dims.ceildiv(count, self.block)
        dtype = self.micro_kernel.left
        # Rows a multiple of 1 KB apart would share cache sets.
        line = CACHE_LINE // item_size(dtype)
        pitch = int(dims.round_up(self.depth, self.input_lanes)) + line * (self.depth % (16 * line) == 0)
        # One more line keeps the matrices of two points out of the same sets too.
        inputs_size, sums_size = self.block * pitch + line, self.block * self.width + CACHE_LINE // 4
        sums = code.scratch([self.points, sums_size], self.micro_kernel.sums).view(
            [self.points, self.block, self.width], [sums_size, self.width, 1]
        )

        def inputs_in(memory: Tensor) -> Tensor:
            return memory.view([self.points, self.block, self.depth], [inputs_size, pitch, 1])

        def finish(
            group: Int, tiles: Int, number_of: Callable[[Int], Int], inputs: Tensor, first: Int, end: Int
        ) -> None:
            # The spare rows of the last register tile are multiplied too. Leftover bits could be slow subnormals.
            for spare, point in code.grid(-tiles % self.choice.rows, self.points):
                for k, lanes in vectors(code, self.depth, self.input_lanes):
                    inputs[point, tiles + spare, k] = const(0, dtype, lanes)
            for panel, columns in panels(code, first, end, product.columns, self.width):
                assert isinstance(columns, int)
                with code.outlined():
                    (self._multiply_in_cache if self.run else self._multiply)(
                        inputs, group, panel, sums, tiles, columns
                    )
                with code.outlined():
                    for tile in code.loop(tiles):
                        number = code.index(number_of(tile))
                        with code.when(self._is_safe(group, number)):
                            self._transform_output(group, number, sums, tile, panel * self.width, columns)

        def tiles_of(block: Int) -> Iterator[Int]:
            return code.loop(block * self.block, block * self.block + piece_length(code, count, block, self.block))

        def unless_few(group: Int, block: Int, tiles: Expr) -> Int:
            """`tiles`, or 0 if so few are safe that they had better join the rest in the direct kernel."""
            length = piece_length(code, count, block, self.block)
            if not self.guard:
                return length
            safe = code.variable(0)
            for number in tiles_of(block):
                safe.set(safe + self.is_safe[group, number].astype("int64"))
            with code.when(safe * 3 <= length):
                for number in tiles_of(block):
                    self.is_safe[group, number] = 0
            return code.let(select(safe * 3 <= length, 0, tiles))

        if self.choice.stages == 1:
            inputs = inputs_in(code.scratch([self.points, inputs_size], dtype))
            numbers = code.scratch([self.block], "int64")
            for group, block in code.parallel_grid(product.groups, blocks):
                kept = code.variable(0)
                for number in tiles_of(block):  # a tile that is not safe leaves its row to the next
                    self._transform_input(group, number, inputs, code.let(kept))
                    numbers[kept] = lift(number)
                    kept.set(kept + self._is_safe(group, number).astype("int64"))
                finish(group, unless_few(group, block, kept), numbers.__getitem__, inputs, 0, panel_count)
        else:
            shared = code.temporary([product.groups, blocks, self.points, inputs_size], dtype)
            for group, number in code.parallel_grid(product.groups, count):
                block, tile = map(code.index, unravel(number, [blocks, self.block]))
                self._transform_input(group, number, inputs_in(shared.at(group, block)), tile)
            for group, panel, block in code.parallel_grid(product.groups, panel_count, blocks):
                kept, first = code.variable(0), code.index(block * self.block)
                for number in tiles_of(block):
                    kept.set(select(self._is_safe(group, number), number + 1 - first, kept))
                own = inputs_in(shared.at(group, block))
                finish(
                    group, unless_few(group, block, kept), functools.partial(operator.add, first), own, panel, panel + 1
                )
        if self.direct:
            recompute_directly(self.grid, self.direct, self.is_safe)

    def _is_safe(self, group: Int, tile: Int) -> Expr:
        return self.is_safe[group, tile] != 0 if self.guard else const(True, "bool")

    def _transform_input(self, group: Int, tile: Int, inputs: Tensor, row: Int) -> None:
        code, grid, guard = self.code, self.grid, self.guard
        batch, *position = first_output = grid.first_output(tile)
        energy = code.variable(const(0, "float32", self.cpu.lanes))
        for part in code.grid(*grid.parts):
            corner = [code.index(window.source(i, tap)) for window, i, tap in zip(grid.windows, position, part)]
            start, done = dot(part, contiguous_strides(grid.parts)) * sum(self.product.layer.channels), 0
            for source in grid.sources(group):
                for channel, lanes in vectors(code, source.shape[-1], self.input_lanes):
                    target = inputs.view(
                        [self.y.points, self.x.points],
                        [self.x.points * inputs.strides[0], inputs.strides[0]],
                        inputs.offset([0, row, start + done + channel]),
                    )
                    patch_energy = self._transform_patch(source, batch, corner, channel, lanes, target)
                    if guard:
                        guard.add_patch(energy, patch_energy, group, done + channel)
                done += int(source.shape[-1])
        if guard:
            self.is_safe[group, tile] = guard.is_safe(group, first_output, energy).astype("uint8")

    def _transform_patch(
        self, source: Tensor, batch: Int, corner: list[Int], channel: Int, lanes: int, target: Tensor
    ) -> Expr:
        """Gives the patch's energy, if there is a guard."""
        code, y, x = self.code, self.y, self.x
        *outer, top, left = corner
        dtype, zero_point = self.micro_kernel.left, self.product.zero_point
        half = code.local([y.points, x.points, lanes], dtype)
        width, zero = source.shape[-2], const(0, dtype, lanes)
        is_interior = (lift(left) >= 0) & (lift(left) + (x.points - 1) * x.input_step < width)
        energy = code.variable(const(0, "float32", lanes))
        for i in code.loop(y.points):
            position = [*outer, top + i * y.input_step]
            start = code.index(source.offset([batch, *position, left, channel]))
            loads = [source.load(start + j * x.input_step * source.strides[-2], lanes) for j in range(x.points)]
            loads = [load.astype(dtype) + -zero_point if self.product.layer.is_integer else load for load in loads]
            values = [code.variable(zero) for _ in loads]
            with code.when(is_inside(position, source.shape[1:-2])):
                with code.when(is_interior):
                    for value, load in zip(values, loads):
                        value.set(load)
                    for j in range(x.points - x.outputs, x.points):  # what the next tile but one adds
                        code.prefetch(source, start + (j + 2 * x.outputs) * x.input_step * source.strides[-2])
                with code.otherwise():
                    for j, (value, load) in enumerate(zip(values, loads)):
                        value.set(select(is_inside([left + j * x.input_step], [width]), load, zero))
            if self.guard:
                self.guard.add_row(energy, i, values)
            for j, result in enumerate(self.along_x.transform_input(code, values)):
                half[i, j, 0] = result
        for column in code.loop(x.points):
            halves = [code.let(half.vector([k, column, 0], lanes)) for k in range(y.points)]
            for k, result in enumerate(self.along_y.transform_input(code, halves)):
                target[k, column] = result
        return energy

    def _multiply_in_cache(
        self, inputs: Tensor, group: Int, panel: Int, sums: Tensor, tiles: Int, columns: int
    ) -> None:
        assert self.direct and self.run
        code, rows, lanes, stored = self.code, self.choice.rows, self.cpu.lanes, self.direct.operands.weights
        share = -(-int(stored.at(0, 0, 0).size) // (self.points * self.choice.tiles * self.run))
        for chunk in code.loop(self.depth // self.run):
            own = stored.at(group, panel, chunk)
            for channel, vector in code.grid(self.run, -(-columns // lanes)):

                def tap(position: Int) -> Expr:
                    return own.vector([position * self.run + channel, vector * lanes], lanes)  # noqa: B023

                for i, value in enumerate(winograd_weights.transformed(self.grid, 0, 0, tap)):
                    self.weights[i, channel, vector * lanes] = value
            for point, number in code.grid(self.points, (tiles + (rows - 1)) // rows):
                tile = RegisterTile(code, self.cpu, rows, columns, self.micro_kernel)
                partial = sums.at(point, number * rows).view([rows, self.width])
                with code.when(chunk == 0):
                    tile.fill()
                with code.otherwise():
                    tile.fill(lambda *cell: partial.vector(cell, lanes))  # noqa: B023  (called at once)
                upcoming = own.view([0], None, own.size + (point * self.choice.tiles + number) * (self.run * share))
                left = [
                    inputs.at(point, number * rows + i).view([self.run], None, chunk * self.run) for i in range(rows)
                ]
                tile.accumulate(left, self.weights.at(point), self.run, [prefetcher(code, upcoming, share)])
                tile.copy_to(partial)

    def _multiply(self, inputs: Tensor, group: Int, panel: Int, sums: Tensor, tiles: Int, columns: int) -> None:
        code, rows, weights = self.code, self.choice.rows, self.weights.at(group, panel)
        steps, step_size = map(int, weights.shape[1:])
        share, piece = -(-step_size // self.choice.tiles), self.depth * self.width
        ahead = -(-2048 // piece) * piece
        elements = self.points * self.depth * int(self.product.columns)
        is_streamed = item_size(weights.dtype) * elements > self.cpu.l2_bytes // 4
        for point, number in code.grid(self.points, (tiles + (rows - 1)) // rows):
            tile = RegisterTile(code, self.cpu, rows, columns, self.micro_kernel)
            tile.fill()
            upcoming = weights.at(point).view([0], None, number * (steps * share) + ahead)
            left = [inputs.at(point, number * rows + row) for row in range(rows)]
            tile.accumulate(left, weights.at(point), steps, [prefetcher(code, upcoming, share)] * is_streamed)
            tile.copy_to(sums.at(point, number * rows).view([rows, self.width]))

    def _transform_output(self, group: Int, tile: Int, sums: Tensor, row: Int, first_column: Int, columns: int) -> None:
        code, y, x = self.code, self.y, self.x
        position = self.grid.first_output(tile)
        corner, (heights, widths) = self.grid.row_of(position), self.grid.outputs_from(*position[-2:])
        for column, lanes in vectors(code, columns, self.cpu.lanes):
            half = code.local([y.outputs, x.points, self.cpu.lanes], sums.dtype)
            for j in code.loop(x.points):
                values = [
                    code.let(sums.vector([i * x.points + j, row, column], self.cpu.lanes)) for i in range(y.points)
                ]
                for k, result in enumerate(self.along_y.transform_output(code, values)):
                    half[k, j, 0] = result
            for i in code.loop(heights):
                values = [code.let(half.vector([i, j, 0], self.cpu.lanes)) for j in range(x.points)]
                start = code.index(corner + self.grid.rows_ahead(i, 0))
                for k, result in enumerate(self.along_x.transform_output(code, values)):
                    with code.when(widths > k):
                        pixel = start + k * x.window.dilation
                        total = code.let(self._divided(result)).shuffle(range(lanes))
                        self.product.store(group, pixel, first_column + column, total)
                    self.product.site.prefetch_for_store(
                        *self.product.position(group, pixel + x.outputs, first_column + column)
                    )

    def _divided(self, multiple: Expr) -> Expr:
        """An odd factor has an inverse modulo 2^32, and a shift takes out the twos."""
        if (divisor := self.along_y.divisor * self.along_x.divisor) == 1:
            return multiple
        twos = (divisor & -divisor).bit_length() - 1
        inverse = const(pow(divisor >> twos, -1, 2**32), "uint32", multiple.lanes)
        return maths.wrapping(operator.mul)(multiple.astype("uint32"), inverse).astype("int32") >> twos
