"""Winograd convolution over the last two spatial axes, for any kernel size, stride or dilation.

A block of tiles goes through the input transform, one small GEMM for each point, and the output transform while it is
in cache. Whatever the two transformed axes cannot take becomes more depth for the GEMMs: the phases of a stride, the
taps of further axes, and inputs that are joined.

Bytes are transformed into i16 by matrices of whole numbers. Their sums may wrap round, but are right modulo 2^32, which
is enough to divide out the matrices' common factor and get exactly the sums of a direct convolution.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift, maths, select, unravel
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.relay_ops.movement import is_inside
from opsetc.relay_ops.windows import Window
from opsetc.schedules.arithmetic import F32, Arithmetic, integer_arithmetic
from opsetc.schedules.costs import in_parallel, streaming_cycles
from opsetc.schedules.direct import REQUANTISING_CYCLES, ProductTemplate
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.loops import piece_length, smaller, vectors
from opsetc.schedules.microkernel import (
    CACHE_LINE,
    RegisterTile,
    in_panels,
    panels,
    prefetcher,
    row_cycles,
    tile_fits,
    tile_shapes,
)
from opsetc.schedules.options import Options
from opsetc.schedules.toom_cook import MOST_POINTS, MOST_WHOLE_POINTS, toom_cook
from opsetc.targets import Cpu


@dataclass(frozen=True)
class Axis:
    """One transformed axis. With a dilation, a tile takes outputs that are that far apart."""

    window: Window
    outputs: int  # of a tile

    @property
    def phases(self) -> int:
        return min(self.window.stride, self.window.kernel)

    @property
    def taps(self) -> int:
        return -(-self.window.kernel // self.window.stride)

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def tiles(self) -> Dim:
        return self.window.dilation * dims.ceildiv(self.window.count, self.outputs * self.window.dilation)

    @property
    def input_step(self) -> int:
        return self.window.stride * self.window.dilation

    def first_output(self, tile: Int) -> Int:
        whole, phase = unravel(tile, [0, self.window.dilation])
        return whole * (self.outputs * self.window.dilation) + phase


def _arithmetic(layer: Layer, cpu: Cpu) -> Arithmetic:
    return F32 if layer.dtype == "float32" else integer_arithmetic(cpu, layer.dtype, "int16")


def _most_points(layer: Layer) -> int:
    return MOST_POINTS if layer.dtype == "float32" else MOST_WHOLE_POINTS


def _with_two_axes(axes: Sequence[Window]) -> list[Window]:
    return [Window(1, 1)] * (2 - len(axes)) + list(axes)


@dataclass(frozen=True)
class Winograd(ProductTemplate):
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

    def axes(self, windows: Sequence[Window]) -> tuple[list[Window], Axis, Axis]:
        *outer, y, x = _with_two_axes(windows)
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

        for height, width in itertools.product(*map(sizes, _with_two_axes(layer.axes)[-2:])):
            shape = cls(height, width, 1, 1, 1, 1)
            if not shape.fits(layer, options) or (
                min(height, width) > 1 and max(height, width) > 2 * min(height, width)
            ):
                continue
            count = shape._tile_count(layer)
            arithmetic = _arithmetic(layer, options.cpu)
            for rows, vectors_ in tile_shapes(options.cpu, count, layer.columns, arithmetic=arithmetic)[:5]:
                groups = -(-count // rows)
                for blocks in sorted({-(-groups // n) for n in (1, 2, 3, 4, 6, 9) if n * rows <= 64}):
                    for stages in (1, 2) if options.threads > 1 and blocks < 4 * options.threads else (1,):
                        yield cls(height, width, rows, vectors_, -(-groups // blocks), stages)

    def fits(self, layer: Layer, options: Options) -> bool:
        _, *axes = self.axes(layer.axes)
        is_valid = all(x.points <= _most_points(layer) and 1 in (x.window.stride, x.window.dilation) for x in axes)
        saves = any(x.taps > 1 for x in axes) and all(x.taps > 1 or x.outputs == 1 for x in axes)
        fits_tile = self.tiles <= 64 and tile_fits(
            options.cpu, self.rows, self.vectors, _arithmetic(layer, options.cpu)
        )
        if layer.is_strided or not (is_valid and saves and fits_tile):
            return False
        if layer.dtype == "float32":
            return layer.weight_type == "float32"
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
        arithmetic = _arithmetic(layer, cpu)
        size, steps = item_size(arithmetic.left), depth / arithmetic.per_word
        tile = steps * row_cycles(cpu, self.rows, self.vectors, all_vectors, arithmetic)
        tile = tile + self.rows * all_vectors + 12 * panel_count
        if size * depth * self.vectors * cpu.lanes > cpu.l1_bytes:  # each register tile reads its weights from L2
            tile = max(tile, 1.5 * depth * all_vectors * size * cpu.lanes / cpu.l2_bandwidth)
        products = groups * points * tile
        inputs = (
            count
            * parts
            * sum(-(-n * size // (4 * cpu.lanes)) for n in layer.channels)
            * (4.5 * points + 30)
            * (1 + 0.15 * (y.phases * x.phases - 1))
        )
        outputs = count * all_vectors * (3 * points + 30)
        if arithmetic != F32:
            outputs += count * all_vectors * REQUANTISING_CYCLES * y.outputs * x.outputs

        block = points * self.rows * self.tiles
        left, sums = size * block * depth, 4 * block * self.vectors * cpu.lanes
        right = size * points * depth * all_vectors * cpu.lanes
        weights = streaming_cycles(options, right, blocks, beside=left + sums, compute=products)
        spilled = min(max((left + sums) / cpu.l2_bytes - 0.5, 0), 1)
        rereads = spilled * blocks * left * (1 + 0.4 * panel_count) / cpu.l3_bandwidth
        total, tasks = layer.groups * (products + outputs + weights + rereads), layer.groups * blocks
        if self.stages == 1:
            return in_parallel(total + layer.groups * inputs, tasks, options)
        shared = layer.groups * (inputs + blocks * left / cpu.l3_bandwidth)
        return in_parallel(shared, layer.groups * count, options) + in_parallel(total, tasks * panel_count, options)

    def write(self, product: Product) -> None:
        _Kernel(product, self).write()


class _Kernel:
    def __init__(self, product: Product, choice: Winograd) -> None:
        self.product, self.choice, self.code, self.cpu = product, choice, product.site.code, product.site.cpu
        self.outer, self.y, self.x = choice.axes(product.axes)
        self.arithmetic = arithmetic = _arithmetic(product.layer, self.cpu)
        self.along_y, self.along_x = (toom_cook(x.outputs, x.taps, arithmetic != F32) for x in (self.y, self.x))
        self.input_lanes = 4 * self.cpu.lanes // item_size(arithmetic.left)
        self.parts = [*(axis.kernel for axis in self.outer), self.y.phases, self.x.phases]
        self.depth = math.prod(self.parts) * sum(product.layer.channels)
        self.points, self.width = self.y.points * self.x.points, choice.vectors * self.cpu.lanes
        self.block = choice.rows * choice.tiles
        self.grid = [product.sources(0)[0].shape[0], *(axis.count for axis in self.outer), self.y.tiles, self.x.tiles]

    def write(self) -> None:
        code, product = self.code, self.product
        count, panel_count = dims.product(self.grid), -(-int(product.columns) // self.width)
        blocks = dims.ceildiv(count, self.block)
        dtype, per_word = self.arithmetic.left, self.arithmetic.per_word
        shape = [int(product.groups), panel_count, self.points, self.depth // per_word, self.width * per_word]
        weights = code.packed(shape, dtype, self._transform_weights, product.weights)
        # Rows a multiple of 1 KB apart would share cache sets.
        line = CACHE_LINE // item_size(dtype)
        pitch = int(dims.round_up(self.depth, self.input_lanes)) + line * (self.depth % (16 * line) == 0)
        # One more line keeps the matrices of two points out of the same sets too.
        inputs_size, sums_size = self.block * pitch + line, self.block * self.width + CACHE_LINE // 4
        sums = code.scratch([self.points, sums_size], self.arithmetic.sums).view(
            [self.points, self.block, self.width], [sums_size, self.width, 1]
        )

        def inputs_in(memory: Tensor) -> Tensor:
            return memory.view([self.points, self.block, self.depth], [inputs_size, pitch, 1])

        def finish(group: Int, block: Int, inputs: Tensor, first: Int, end: Int) -> None:
            tiles = piece_length(code, count, block, self.block)
            # The spare rows of the last register tile are multiplied too. Leftover bits could be slow subnormals.
            for spare, point in code.grid(-tiles % self.choice.rows, self.points):
                for k, lanes in vectors(code, self.depth, self.input_lanes):
                    inputs[point, tiles + spare, k] = const(0, dtype, lanes)
            for panel, columns in panels(code, first, end, product.columns, self.width):
                assert isinstance(columns, int)
                with code.outlined():
                    self._multiply(inputs, weights.at(group, panel), sums, tiles, columns)
                with code.outlined():
                    for tile in code.loop(tiles):
                        number = block * self.block + tile
                        self._transform_output(group, number, sums, tile, panel * self.width, columns)

        if self.choice.stages == 1:
            inputs = inputs_in(code.scratch([self.points, inputs_size], dtype))
            for group, block in code.parallel_grid(product.groups, blocks):
                for tile in code.loop(piece_length(code, count, block, self.block)):
                    self._transform_input(group, block * self.block + tile, inputs, tile)
                finish(group, block, inputs, 0, panel_count)
            return
        shared = code.temporary([product.groups, blocks, self.points, inputs_size], dtype)
        for group, number in code.parallel_grid(product.groups, count):
            block, tile = map(code.index, unravel(number, [blocks, self.block]))
            self._transform_input(group, number, inputs_in(shared.at(group, block)), tile)
        for group, panel, block in code.parallel_grid(product.groups, panel_count, blocks):
            finish(group, block, inputs_in(shared.at(group, block)), panel, panel + 1)

    def _transform_weights(self, weights: Array) -> Array:
        assert self.product.arrange
        weights = self.product.arrange(weights)
        groups, columns, channels = weights.shape[:3]
        weights = weights.reshape(groups, columns, channels, -1, self.y.window.kernel, self.x.window.kernel)
        # One matrix takes a kernel's taps to (point, phase): it is the product of those of the two axes.
        y, x = (
            np.stack(
                [
                    np.kron(transform.kernel_matrix, phase)[:, : axis.window.kernel]
                    for phase in np.eye(axis.window.stride)[: axis.phases]
                ],
                1,
            )
            for axis, transform in ((self.y, self.along_y), (self.x, self.along_x))
        )
        matrix = (
            np.einsum("api,bqj->abpqij", y, x).reshape(self.points, self.y.phases * self.x.phases, -1).astype("float32")
        )
        taps = weights.reshape(groups, columns, channels, -1, matrix.shape[-1]).transpose(0, 3, 4, 2, 1)
        panelled = np.ascontiguousarray(in_panels(taps, self.width)[..., 0])  # [panels, groups, outer taps, taps, ...]
        kernels = panelled.reshape(*panelled.shape[:4], -1)
        with np.errstate(all="ignore"):  # not BLAS, whose rounding changes with the CPU and the number of its cores
            result: Array = np.einsum("pk,...kn->...pn", matrix.reshape(-1, matrix.shape[-1]), kernels)
        result = result.astype(self.arithmetic.right, copy=False)
        words = result.reshape(*panelled.shape[:3], *matrix.shape[:2], -1, self.arithmetic.per_word, self.width)
        return words.transpose(1, 0, 3, 2, 4, 5, 7, 6)

    def _locate(self, tile: Int) -> list[Int]:
        """The position of a tile's first output."""
        *leading, y, x = map(self.code.index, unravel(self.code.index(tile), self.grid))
        return [*leading, self.code.index(self.y.first_output(y)), self.code.index(self.x.first_output(x))]

    def _transform_input(self, group: Int, tile: Int, inputs: Tensor, row: Int) -> None:
        code, windows = self.code, [*self.outer, self.y.window, self.x.window]
        batch, *position = self._locate(tile)
        for part in code.grid(*self.parts):
            corner = [code.index(window.source(i, tap)) for window, i, tap in zip(windows, position, part)]
            done = dot(part, contiguous_strides(self.parts)) * sum(self.product.layer.channels)
            for source in self.product.sources(group):
                if source.rank == 3:
                    source = source.view(
                        [source.shape[0], 1, *source.shape[1:]], [source.strides[0], 0, *source.strides[1:]]
                    )
                for channel, lanes in vectors(code, source.shape[-1], self.input_lanes):
                    target = inputs.view(
                        [self.y.points, self.x.points],
                        [self.x.points * inputs.strides[0], inputs.strides[0]],
                        inputs.offset([0, row, done + channel]),
                    )
                    self._transform_patch(source, batch, corner, channel, lanes, target)
                done += source.shape[-1]

    def _transform_patch(
        self, source: Tensor, batch: Int, corner: list[Int], channel: Int, lanes: int, target: Tensor
    ) -> None:
        code, y, x = self.code, self.y, self.x
        *outer, top, left = corner
        dtype, zero_point = self.arithmetic.left, self.product.zero_point
        half = code.local([y.points, x.points, lanes], dtype)
        width, zero = source.shape[-2], const(0, dtype, lanes)
        is_interior = (lift(left) >= 0) & (lift(left) + (x.points - 1) * x.input_step < width)
        for i in code.loop(y.points):
            position = [*outer, top + i * y.input_step]
            start = code.index(source.offset([batch, *position, left, channel]))
            loads = [source.load(start + j * x.input_step * source.strides[-2], lanes) for j in range(x.points)]
            loads = [load.astype(dtype) + -zero_point if dtype != "float32" else load for load in loads]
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
            for j, result in enumerate(self.along_x.transform_input(code, values)):
                half[i, j, 0] = result
        for column in code.loop(x.points):
            halves = [code.let(half.vector([k, column, 0], lanes)) for k in range(y.points)]
            for k, result in enumerate(self.along_y.transform_input(code, halves)):
                target[k, column] = result

    def _multiply(self, inputs: Tensor, weights: Tensor, sums: Tensor, tiles: Int, columns: int) -> None:
        code, rows = self.code, self.choice.rows
        steps, step_size = map(int, weights.shape[1:])
        share, piece = -(-step_size // self.choice.tiles), self.depth * self.width
        ahead = -(-2048 // piece) * piece
        elements = self.points * self.depth * int(self.product.columns)
        is_streamed = item_size(weights.dtype) * elements > self.cpu.l2_bytes // 4
        for point, number in code.grid(self.points, (tiles + (rows - 1)) // rows):
            tile = RegisterTile(code, self.cpu, rows, columns, self.arithmetic)
            tile.fill()
            upcoming = weights.at(point).view([0], None, number * (steps * share) + ahead)
            left = [inputs.at(point, number * rows + row) for row in range(rows)]
            tile.accumulate(left, weights.at(point), steps, [prefetcher(code, upcoming, share)] * is_streamed)
            tile.copy_to(sums.at(point, number * rows).view([rows, self.width]))

    def _transform_output(self, group: Int, tile: Int, sums: Tensor, row: Int, first_column: Int, columns: int) -> None:
        code, y, x = self.code, self.y, self.x
        position = self._locate(tile)
        top, left = position[-2:]
        strides = contiguous_strides([*self.grid[:-2], y.window.count, x.window.count])
        corner = code.index(dot(position, strides))
        heights, widths = (
            axis.outputs
            if axis.window.count % (axis.outputs * axis.window.dilation) == 0
            else code.index(
                smaller((axis.window.count - start + (axis.window.dilation - 1)) // axis.window.dilation, axis.outputs)
            )
            for axis, start in ((y, top), (x, left))
        )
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
                start = code.index(corner + i * (y.window.dilation * strides[-2]))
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
