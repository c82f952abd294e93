"""Winograd convolution on a GPU, for two spatial axes without strides."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.kernel import Expr, minimum, select
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.gpu.code import QUAD, WARP, GpuCode
from opsetc.schedules.gpu.costs import LayerAlgorithm, Work, streaming
from opsetc.schedules.gpu.gemm import FLOATS, Block, Gemm, Tiling, store_in
from opsetc.schedules.gpu.sides import matrix_side, packed_side, window_side
from opsetc.schedules.gpu.site import GpuSite, gpu_of
from opsetc.schedules.gpu.staging import Reader
from opsetc.schedules.gpu.winograd_guard import Element, Guard
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.schedules.toom_cook import ToomCook, toom_cook
from opsetc.targets import Gpu

MOST_POINTS = 6  # along an axis of Winograd's tile, since a thread holds their square
TRANSFORM_STEPS = 6  # additions for each value that a transform gives
BY_WINOGRAD, DIRECTLY = 1, 2  # how a tile is computed, as bits


@dataclass(frozen=True)
class Winograd(Tiling, LayerAlgorithm):
    """Three kernels: the inputs' transform, a product for each point, and the outputs' transform."""

    algorithm = "winograd"
    height: int  # outputs of a tile
    width: int

    @staticmethod
    def _suits(layer: Layer) -> bool:
        is_plain = all(axis.stride == axis.dilation == 1 < axis.kernel for axis in layer.axes)
        is_float = layer.dtype == layer.weight_type == "float32" and not layer.has_whole_weights
        return is_plain and is_float and len(layer.axes) == 2 and layer.groups == 1 and not layer.is_strided

    @staticmethod
    def _sizes(layer: Layer, outputs: Sequence[int]) -> tuple[int, int, int, int]:
        points = math.prod(n + axis.kernel - 1 for n, axis in zip(outputs, layer.axes))
        tiles = layer.batch * math.prod(-(-size // n) for n, size in zip(outputs, layer.sizes))
        return points, tiles, layer.columns, sum(layer.channels)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        for n in (2, 4) if cls._suits(layer) else ():
            tilings = cls.tilings(gpu_of(options), *cls._sizes(layer, (n, n)), height=n, width=n)
            yield from (tiling for tiling in tilings if tiling.splits == 1)

    def fits(self, layer: Layer, options: Options) -> bool:
        is_small = all(1 < n <= MOST_POINTS + 1 - axis.kernel for n, axis in zip((self.height, self.width), layer.axes))
        return self._suits(layer) and is_small and self.splits == 1 and self.runs_on(gpu_of(options))

    def work(self, layer: Layer, gpu: Gpu) -> list[Work]:
        points, tiles, columns, depth = self._sizes(layer, (self.height, self.width))
        threads, area, moved = (
            _tile_threads(gpu, max(layer.channels)),
            self.height * self.width,
            points * tiles + layer.rows,
        )
        inputs = streaming(tiles * threads, threads, points, points, 4 * moved * depth, TRANSFORM_STEPS * points)
        outputs = streaming(
            tiles * columns, gpu.most_threads, points, area, 4 * moved * columns, TRANSFORM_STEPS * area
        )
        product = self.product_work(gpu, points, tiles, columns, depth)
        return [replace(inputs, steps=-(-depth // threads)), *product, outputs]

    def cycles(self, layer: Layer, options: Options) -> float:
        """Allowing for unsafe tiles favours tilings that suit the direct product too."""
        gpu, area = gpu_of(options), self.height * self.width
        points, tiles, columns, _ = self._sizes(layer, (self.height, self.width))
        inputs, product, outputs = (work.cycles(gpu) for work in self.work(layer, gpu))
        direct = replace(self, splits=points // area).product_work(gpu, area, tiles, columns, layer.depth)[0]
        return inputs + product + gpu.costs.unsafe_tiles * (direct.cycles(gpu) - product) + outputs

    def write(self, site: GpuSite, product: Product) -> None:
        kernel = WinogradKernel(site.code, product, self)
        kernel.transform_inputs()
        kernel.multiply()
        kernel.transform_outputs()


def _tile_threads(gpu: Gpu, channels: int) -> int:
    return min(max(1 << (channels - 1).bit_length(), gpu.warp), gpu.most_threads)


class WinogradKernel:
    """A thread of a transform takes one channel of one tile, so that adjacent threads touch adjacent elements.

    A tile that fails the guard is computed directly, by the same blocks. Its points then hold its outputs, and since
    there are more points than outputs, several blocks share each output's depth.
    """

    def __init__(self, code: GpuCode, product: Product, choice: Winograd) -> None:
        self.code, self.product, self.choice, self.sources = code, product, choice, product.sources(0)
        self.transforms = [toom_cook(n, axis.kernel) for n, axis in zip((choice.height, choice.width), product.axes)]
        self.sizes = [self.sources[0].shape[0], *(axis.count for axis in product.axes)]
        self.grid = [self.sizes[0], *(dims.ceildiv(n, x.outputs) for n, x in zip(self.sizes[1:], self.transforms))]
        self.points, self.tiles = math.prod(x.size for x in self.transforms), dims.product(self.grid)
        self.depth = int(product.weights.shape[2])
        self.inputs = code.temporary([self.points, self.tiles, self.depth], "float32")
        self.outputs = code.temporary([self.points, self.tiles, dims.round_up(product.columns, QUAD)], "float32")
        self.methods = code.temporary([self.tiles], "int32")
        self.direct_shape = [self.points // (choice.height * choice.width), choice.height, choice.width]

    def transform_inputs(self) -> None:
        """A block takes a tile, so that its threads can agree on the guard's verdict."""
        code, widest = self.code, max(int(source.shape[-1]) for source in self.sources)
        threads = _tile_threads(code.gpu, widest)
        for (tile,) in code.blocks(self.tiles, threads=threads):
            corner = self._corner(tile)
            channels = functools.partial(self._channels, corner, threads)
            guard = Guard(code, self.product, self.transforms, threads)
            for channel, element in channels():
                patch = self._patch(element)
                guard.add(channel, patch)
                for point, value in enumerate(self._transformed(ToomCook.transform_input, patch)):
                    self.inputs[point, tile, channel] = value
            is_safe = guard.is_safe([size - first for size, first in zip(self.sizes[1:], corner[1:])], channels)
            with code.when(code.thread == 0):
                self.methods[tile] = select(is_safe, BY_WINOGRAD, DIRECTLY).astype("int32")

    def _channels(self, corner: Sequence[Int], threads: int) -> Iterator[tuple[Expr, Element]]:
        """A loop over this thread's channels of the tile."""
        code, (image, top, left), (down, across), first = self.code, corner, self.product.axes, 0
        for source in self.sources:
            count = int(source.shape[-1])
            for step in code.counting(-(-count // threads)):
                channel = code.let(step * threads + code.thread)

                def element(i: Int, j: Int) -> Expr:
                    pixel = [down.source(top, i), across.source(left, j)]
                    return select(is_inside(pixel, source.shape[1:3]), source[[image, *pixel, channel]], 0.0)

                with code.when(channel < count):
                    yield first + channel, element
            first += count

    def multiply(self) -> None:
        code, choice, product, columns = self.code, self.choice, self.product, self.product.columns
        left = matrix_side(code, self.inputs.at)
        shape = [self.points, self.depth, columns]
        right = packed_side(code, choice, shape, FLOATS, self._transform_weights, product.weights)
        gemm = Gemm(self.points, self.tiles, columns, self.depth, left, right, store_in(code, self.outputs), QUAD)
        stages, team = choice.stages(code.gpu, -(-self.depth // choice.depth)), min(choice.rows, WARP)
        resident = choice.resident(code, product.layer.depth, stages)
        for point, *place in code.blocks(self.points, *choice.grid(gemm), threads=choice.threads, resident=resident):
            block, found = Block(code, choice, gemm.arithmetic, stages, place), code.variable(0, "int32")
            for first in range(0, choice.rows, team):
                found.set(found | self.methods[minimum(block.top + first + code.thread % team, self.tiles - 1)])
            methods = code.across(found, operator.or_, team)
            with code.when_all((methods & BY_WINOGRAD) != 0):
                for row, column, sums in block.quads(gemm, point, 0, 1):
                    with code.when(column < columns):
                        gemm.store(point, row, column, sums)
            with code.when_all(((methods & DIRECTLY) != 0) & (point < math.prod(self.direct_shape))):
                split, i, j = code.indices(point, self.direct_shape)
                for row, column, sums in block.quads(self._direct(gemm, i, j), 0, split, self.direct_shape[0]):
                    with code.when((column < columns) & (self.methods[row] == DIRECTLY)):
                        gemm.store(point, row, column, sums)

    def _direct(self, gemm: Gemm, i: Int, j: Int) -> Gemm:
        """The product whose rows are the windows of one output of every tile."""
        code, product, depth = self.code, self.product, self.product.layer.taps * self.depth
        windows = window_side(code, product.sources, product.axes)

        def reader(group: Int, tile: Expr) -> Reader:
            image, top, left = self._corner(tile)
            return windows.reader(group, code.let(self._row(image, top + i, left + j)))

        def matrix(weights: Array) -> Array:
            return product.by_taps(weights).reshape(1, depth, -1)

        tiling = replace(self.choice, splits=self.direct_shape[0])
        right = packed_side(code, tiling, [1, depth, product.columns], FLOATS, matrix, product.weights)
        return replace(gemm, depth=depth, left=replace(windows, reader=reader), right=right)

    def transform_outputs(self) -> None:
        code, width, (splits, *shape) = self.code, self.transforms[1].size, self.direct_shape
        for tile, column in code.each(self.tiles, self.product.columns):
            image, top, left = self._corner(tile)
            is_direct = code.let(self.methods[tile] == DIRECTLY)
            patch = self._patch(lambda i, j: self.outputs[i * width + j, tile, column])
            points, values = list(itertools.chain(*patch)), self._transformed(ToomCook.transform_output, patch)
            for n, (i, j) in enumerate(np.ndindex(*shape)):
                direct = functools.reduce(operator.add, points[n :: len(values)][:splits])
                with code.when(is_inside([top + i, left + j], self.sizes[1:])):
                    row = code.index(self._row(image, top + i, left + j))
                    self.product.store(0, row, column, code.let(select(is_direct, direct, values[n])))

    def _corner(self, tile: Int) -> tuple[Int, Int, Int]:
        image, y, x = self.code.indices(tile, self.grid)
        return image, self.code.index(y * self.choice.height), self.code.index(x * self.choice.width)

    def _row(self, *output: Int) -> Int:
        return dot(output, contiguous_strides(self.sizes))

    def _patch(self, element: Element) -> list[list[Expr]]:
        down, across = self.transforms
        return [[self.code.let(element(i, j)) for j in range(across.size)] for i in range(down.size)]

    def _transformed(
        self, transform: Callable[[ToomCook, GpuCode, Sequence[Expr]], list[Expr]], patch: list[list[Expr]]
    ) -> list[Expr]:
        """A square of elements, transformed along both axes, row by row."""
        code, (down, across) = self.code, self.transforms
        halfway = [list(map(code.let, transform(down, code, column))) for column in zip(*patch)]
        return [code.let(value) for line in zip(*halfway) for value in transform(across, code, line)]

    def _transform_weights(self, weights: Array) -> Array:
        (taps,) = self.product.by_taps(weights)
        matrix = np.kron(*(x.kernel_matrix for x in self.transforms)).astype("float32")
        with np.errstate(all="ignore"):  # not BLAS, whose rounding changes with the CPU and the number of its cores
            return np.asarray(np.einsum("pk,kcn->pcn", matrix, np.ascontiguousarray(taps)))
