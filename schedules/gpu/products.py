"""Convolutions and matrix products on a GPU: implicit GEMM, and Winograd."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import dims
from opsetc.relay_ops.kernel import Expr, Tensor, lift, select
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.relay_ops.movement import is_inside
from opsetc.schedules import products as cpu
from opsetc.schedules.choices import Template, choose
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.gemm import Gemm, Side, Tiling, multiply, store_in, streaming_cycles
from opsetc.schedules.gpu.sides import matrix_side, packed_side, window_side
from opsetc.schedules.gpu.site import GpuSite, instead_of, run_length
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.operands import depth_major
from opsetc.schedules.options import Options
from opsetc.schedules.toom_cook import ToomCook, toom_cook
from opsetc.targets import Gpu

MOST_POINTS = 6  # along an axis of Winograd's tile, since a thread holds their square


def _gpu(options: Options) -> Gpu:
    assert options.gpu
    return options.gpu


def _takes_quads(layer: Layer) -> bool:
    return layer.weight_type == "int8" and layer.channels[0] % QUAD == 0


@dataclass(frozen=True)
class Implicit(Tiling, Template[Layer]):
    """One product, whose rows are gathered from the input on their way into shared memory."""

    algorithm = "implicit"

    @staticmethod
    def _sizes(layer: Layer) -> tuple[int, int, int, int]:
        return layer.groups, layer.rows, layer.columns, layer.depth // (QUAD if _takes_quads(layer) else 1)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        return cls.tilings(_gpu(options), *cls._sizes(layer))

    def fits(self, layer: Layer, options: Options) -> bool:
        return self.runs_on(_gpu(options))

    def cycles(self, layer: Layer, options: Options) -> float:
        return self.product_cycles(_gpu(options), *self._sizes(layer))

    def write(self, site: GpuSite, product: Product) -> None:
        code, layer = site.code, product.layer
        depth = layer.taps * sum(source.shape[-1] for source in product.sources(0))
        starts: Tensor | None = None

        def matrix(weights: Array) -> Array:
            assert product.arrange
            return depth_major(product.arrange(weights)).reshape(layer.groups, layer.depth, layer.columns)

        def packed(dtype: str, matrix: Callable[[Array], Array]) -> Side:
            return packed_side(code, self, [product.groups, depth, product.columns], dtype, matrix, product.weights)

        if matrices := product.matrices:
            left = window_side(code, product.sources, product.axes)
            right = matrix_side(code, lambda group: matrices(group).transposed([2, 0, 1]))
        elif layer.dtype == "float32":
            left, right = window_side(code, product.sources, product.axes), packed("float32", matrix)
        elif _takes_quads(layer):
            # Bytes are made signed, and their zero point is taken out of the sums.
            flip, depth = -0x7F7F7F80 * (layer.dtype == "uint8"), depth // QUAD
            fill, zero = np.full(QUAD, product.zero_point, layer.dtype), product.zero_point - 128 * bool(flip)
            words = code.words(site.tensor(site.anchor.inputs[0]))
            left = window_side(
                code, _groups_of(words, product), product.axes, fill.view("int32").item(), lambda x: x ^ flip
            )
            right = packed("int32", lambda weights: _in_words(matrix(weights)))
            starts = code.packed(
                [layer.groups, layer.columns], "int32", lambda x: -zero * matrix(x).sum(1, "int32"), product.weights
            )
        else:
            zero = product.zero_point
            left = window_side(code, product.sources, product.axes, zero, lambda x: x.astype("int32") - zero)
            right = packed("int32", matrix)

        def store(group: Int, row: Int, column: Int, sums: list[Expr]) -> None:
            if starts:
                sums = [total + starts[group, column + i] for i, total in enumerate(sums)]
            site.store_run(*product.position(group, row, column), sums)

        sizes = (product.groups, product.rows, product.columns, depth)
        dtype = site.anchor.outputs[0].dtype
        multiply(code, Gemm(*sizes, left, right, store, run_length(product.columns), dtype, starts is not None), self)


def _groups_of(words: Tensor, product: Product) -> Callable[[Int], list[Tensor]]:
    *pixels, channels = product.sources(0)[0].shape
    whole = words.view([*pixels, words.shape[-1]])
    return lambda group: [whole.view([*pixels, channels // QUAD], whole.strides, group * (channels // QUAD))]


def _in_words(matrix: Array) -> Array:
    groups, depth, columns = matrix.shape
    return np.ascontiguousarray(matrix.reshape(groups, depth // QUAD, QUAD, columns).swapaxes(2, 3)).view("int32")[
        ..., 0
    ]


@dataclass(frozen=True)
class OnTensorCores(Implicit):
    algorithm = "tensor"
    on_tensor_cores: ClassVar[bool] = True

    def fits(self, layer: Layer, options: Options) -> bool:
        is_allowed = options.precision == "fast" and _gpu(options).has_tensor_cores
        return is_allowed and layer.dtype == layer.weight_type == "float32" and super().fits(layer, options)


@dataclass(frozen=True)
class Winograd(Tiling, Template[Layer]):
    """Three kernels: the inputs' transform, a product for each point, and the outputs' transform."""

    algorithm = "winograd"
    height: int  # outputs of a tile
    width: int

    @staticmethod
    def _suits(layer: Layer) -> bool:
        is_plain = all(axis.stride == axis.dilation == 1 < axis.kernel for axis in layer.axes)
        is_float = layer.dtype == layer.weight_type == "float32"
        return is_plain and is_float and len(layer.axes) == 2 and layer.groups == 1 and not layer.is_strided

    @staticmethod
    def _sizes(layer: Layer, outputs: Sequence[int]) -> tuple[int, int, int, int]:
        points = math.prod(n + axis.kernel - 1 for n, axis in zip(outputs, layer.axes))
        tiles = layer.batch * math.prod(-(-size // n) for n, size in zip(outputs, layer.sizes))
        return points, tiles, layer.columns, sum(layer.channels)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        for n in (2, 4) if cls._suits(layer) else ():
            tilings = cls.tilings(_gpu(options), *cls._sizes(layer, (n, n)), height=n, width=n)
            yield from (tiling for tiling in tilings if tiling.splits == 1)

    def fits(self, layer: Layer, options: Options) -> bool:
        is_small = all(1 < n <= MOST_POINTS + 1 - axis.kernel for n, axis in zip((self.height, self.width), layer.axes))
        return self._suits(layer) and is_small and self.runs_on(_gpu(options))

    def cycles(self, layer: Layer, options: Options) -> float:
        gpu, (points, tiles, columns, depth) = _gpu(options), self._sizes(layer, (self.height, self.width))
        transforms = (
            streaming_cycles(gpu, 4 * (2 * points * tiles + layer.rows) * n) + 30 * points for n in (depth, columns)
        )
        return self.product_cycles(gpu, points, tiles, columns, depth) + sum(transforms)

    def write(self, site: GpuSite, product: Product) -> None:
        code, sources, axes = site.code, product.sources(0), product.axes
        down, across = (toom_cook(n, axis.kernel) for n, axis in zip((self.height, self.width), axes))
        grid = [sources[0].shape[0], dims.ceildiv(axes[0].count, self.height), dims.ceildiv(axes[1].count, self.width)]
        points, tiles, depth = down.size * across.size, dims.product(grid), sum(x.shape[-1] for x in sources)
        inputs = code.temporary([points, tiles, depth], "float32")
        outputs = code.temporary([points, tiles, dims.round_up(product.columns, QUAD)], "float32")

        first: dims.Dim = 0
        for source in sources:
            for tile, channel in code.each(tiles, source.shape[-1]):
                image, y, x = code.indices(tile, grid)

                def element(i: int, j: int) -> Expr:
                    pixel = [axes[0].source(y * self.height, i), axes[1].source(x * self.width, j)]
                    return code.let(
                        select(is_inside(pixel, source.shape[1:], [0, 1]), source[[image, *pixel, channel]], 0.0)
                    )

                patch = [[element(i, j) for j in range(across.size)] for i in range(down.size)]
                for point, value in enumerate(
                    x for line in _transformed(code, ToomCook.transform_input, down, across, patch) for x in line
                ):
                    inputs[point, tile, first + channel] = value
            first += source.shape[-1]

        def matrix(weights: Array) -> Array:
            assert product.arrange
            kernels = product.arrange(weights)[0].transpose(2, 3, 1, 0).reshape(-1, int(depth) * int(product.columns))
            return (np.kron(down.kernel_matrix, across.kernel_matrix) @ kernels).reshape(points, int(depth), -1)

        right = packed_side(code, self, [points, depth, product.columns], "float32", matrix, product.weights)
        left = matrix_side(code, inputs.at)
        multiply(code, Gemm(points, tiles, product.columns, depth, left, right, store_in(code, outputs), QUAD), self)

        strides = contiguous_strides([grid[0], *(axis.count for axis in axes)])
        for tile, column in code.each(tiles, product.columns):
            image, y, x = code.indices(tile, grid)
            patch = [
                [code.let(outputs[i * across.size + j, tile, column]) for j in range(across.size)]
                for i in range(down.size)
            ]
            for i, line in enumerate(_transformed(code, ToomCook.transform_output, down, across, patch)):
                for j, value in enumerate(line):
                    pixel = [y * self.height + i, x * self.width + j]
                    with code.when(lift(is_inside(pixel, [axis.count for axis in axes], [0, 1]), "bool")):
                        product.store(0, code.index(dot([image, *pixel], strides)), column, value)


def _transformed(
    code: GpuCode,
    transform: Callable[[ToomCook, GpuCode, Sequence[Expr]], list[Expr]],
    down: ToomCook,
    across: ToomCook,
    patch: list[list[Expr]],
) -> list[list[Expr]]:
    columns = [list(map(code.let, transform(down, code, column))) for column in zip(*patch)]
    return [list(map(code.let, transform(across, code, line))) for line in zip(*columns)]


TEMPLATES: tuple[type[Implicit | Winograd], ...] = (Implicit, OnTensorCores, Winograd)


@instead_of(cpu.convolution)
def convolution(site: GpuSite) -> None:
    product = cpu.convolution_product(site)
    choose(site, product.layer, TEMPLATES).write(site, product)


@instead_of(cpu.matmul)
def matmul(site: GpuSite) -> None:
    product = cpu.matmul_product(site)
    choose(site, product.layer, TEMPLATES).write(site, product)
