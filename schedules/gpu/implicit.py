"""A convolution or a matmul as one implicit GEMM, in registers or on tensor cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from opsetc.dtypes import HALF_FLOATS, Array, item_size
from opsetc.graph import Dim
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.few_rows import may_have_few_rows
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.costs import LayerAlgorithm, Work, streaming
from opsetc.schedules.gpu.few_rows import MOST_ROWS
from opsetc.schedules.gpu.gemm import Gemm, Tiling, multiply
from opsetc.schedules.gpu.sides import converted_sources, matrix_side, packed_side, padded_channels, window_side
from opsetc.schedules.gpu.site import GpuSite, gpu_of, run_length
from opsetc.schedules.gpu.staging import Side, Source
from opsetc.schedules.gpu.tensor_tile import Arithmetic
from opsetc.schedules.gpu.unpacking import strips_side
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.schedules.weight_formats import Codes, Floats
from opsetc.targets import Gpu


def _takes_quads(layer: Layer) -> bool:
    return layer.weight_type == "int8" and layer.channels[0] % QUAD == 0


def shares_rows(product: Product) -> bool:
    """Whether only a run tells if a GEMM or the kernel for few rows takes them."""
    layer = product.layer
    is_float = layer.has_float_weights and layer.dtype == "float32"
    return is_float and layer.is_dynamic and may_have_few_rows(product, MOST_ROWS)


def layer_of(product: Product) -> Layer:
    op = product.site.op
    is_shared = isinstance(op, BatchMatMul) and (op.shares_weights or shares_rows(product))
    return replace(product.layer, shares_weights=is_shared)


@dataclass(frozen=True)
class Implicit(Tiling, LayerAlgorithm):
    """One product, whose rows are gathered from the input on their way into shared memory."""

    algorithm = "implicit"

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        arithmetic = _plain_arithmetic(layer)
        return cls.tilings(gpu_of(options), *_sizes(layer, arithmetic), arithmetic)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        return _plain_arithmetic(layer)

    def reads_strips(self, product: Product) -> bool:
        """Whether it leaves the weights packed, and can share them with other kernels."""
        return bool(product.layer.weight_format) or shares_rows(product)

    def fits(self, layer: Layer, options: Options) -> bool:
        return layer.dtype not in HALF_FLOATS and self.runs_on(gpu_of(options))

    def work(self, layer: Layer, gpu: Gpu) -> list[Work]:
        arithmetic = self.arithmetic(layer)
        is_converted = arithmetic.sum_type == "float32" and self.on_tensor_cores and not arithmetic.converts_left
        unit = QUAD * (QUAD if arithmetic.byte_type else 1)
        has_quads = is_converted or not (layer.is_strided or any(n % unit for n in layer.channels))
        return self.product_work(gpu, *_sizes(layer, arithmetic), arithmetic, 1 if has_quads else QUAD)

    def write(self, site: GpuSite, product: Product) -> None:
        arithmetic = self.arithmetic(layer_of(product))
        sides = self._integer_sides if product.layer.is_integer else self._float_sides
        left, right, depth, starts = sides(site.code, product, arithmetic)

        def store(group: Int, row: Int, column: Int, sums: list[Expr]) -> None:
            if starts:
                sums = [total + starts[group, column + i] for i, total in enumerate(sums)]
            site.store_run(*product.position(group, row, column), sums)

        sizes = (product.groups, product.rows, product.columns, depth)
        multiply(site.code, Gemm(*sizes, left, right, store, run_length(product.columns), arithmetic), self)

    def _float_sides(self, code: GpuCode, product: Product, arithmetic: Arithmetic) -> Sides:
        layer, sources, padding = product.layer, product.sources, 0
        if layer.dtype in HALF_FLOATS:
            sources = _as_words(code, product, "float32")
        elif self.on_tensor_cores and not arithmetic.converts_left:
            sources = converted_sources(code, sources, product.groups, arithmetic)
            padding = padded_channels(sum(layer.channels), arithmetic) - sum(layer.channels)
        left, depth = (
            window_side(code, sources, product.axes, tiling=self),
            layer.taps * sum(x.shape[-1] for x in sources(0)),
        )

        def matrix(weights: Array) -> Array:
            padded = np.pad(product.by_taps(weights), [(0, 0), (0, 0), (0, padding), (0, 0)])
            return padded.reshape(layer.groups, -1, layer.columns)

        if matrices := product.matrices:
            return Sides(left, matrix_side(code, lambda group: matrices(group).transposed([2, 0, 1])), depth)
        if self.reads_strips(product):
            return Sides(left, strips_side(code, product, self, arithmetic.right == "words"), depth)
        shape = [layer.groups, depth, layer.columns]
        return Sides(left, packed_side(code, self, shape, arithmetic, matrix, product.weights), depth)

    def _integer_sides(self, code: GpuCode, product: Product, arithmetic: Arithmetic) -> Sides:
        layer, zero = product.layer, product.zero_point
        groups, _, columns, depth = _sizes(layer, arithmetic)

        def matrix(weights: Array) -> Array:
            return product.by_taps(weights).reshape(groups, layer.depth, columns)

        def packed(matrix: Callable[[Array], Array]) -> Side:
            return packed_side(code, self, [groups, depth, columns], arithmetic, matrix, product.weights)

        if not arithmetic.byte_type:
            left = window_side(code, product.sources, product.axes, zero, lambda x: x.astype("int32") - zero, self)
            return Sides(left, packed(matrix), depth)
        # Without tensor cores, bytes are made signed. Their zero point is taken out of the sums.
        flip = -0x7F7F7F80 * (layer.dtype != arithmetic.byte_type)
        fill = np.full(QUAD, zero if any(x.is_padded for x in product.axes) else 0, layer.dtype).view("int32").item()
        signed = (lambda x: x ^ flip) if flip else None
        left = window_side(code, _as_words(code, product, "int32"), product.axes, fill, signed, self)
        shift = 128 * bool(flip) - zero
        starts = code.packed([groups, columns], "int32", lambda x: shift * matrix(x).sum(1, "int32"), product.weights)
        return Sides(left, packed(lambda weights: _in_words(matrix(weights))), depth, starts)


class Sides(NamedTuple):
    left: Side
    right: Source
    depth: Dim  # in words of the left
    starts: Tensor | None = None  # of the sums, by group and column


def _plain_arithmetic(layer: Layer) -> Arithmetic:
    return Arithmetic("int8" if _takes_quads(layer) else "int32" if layer.is_integer else "float32")


def _sizes(layer: Layer, arithmetic: Arithmetic) -> tuple[int, int, int, int]:
    """Groups, rows, columns, and the depth in words of the left side."""
    channels = sum(layer.channels)
    if arithmetic.operand_type in HALF_FLOATS and not arithmetic.converts_left:
        channels = padded_channels(channels, arithmetic) // (1 if arithmetic.is_split else 2)
    return layer.groups, layer.rows, layer.columns, layer.taps * channels // (QUAD if arithmetic.byte_type else 1)


def _as_words(code: GpuCode, product: Product, dtype: str) -> Callable[[Int], list[Tensor]]:
    """The sources of a layer whose input has 8 or 16 bits."""
    x, (*pixels, channels) = product.site.tensor(product.site.anchor.inputs[0]), product.sources(0)[0].shape
    words, count = code.words(x, dtype), channels * item_size(x.dtype) // 4
    whole = words.view([*pixels, words.shape[-1]])
    return lambda group: [whole.view([*pixels, count], whole.strides, group * count)]


def _in_words(matrix: Array) -> Array:
    groups, depth, columns = matrix.shape
    quads = np.ascontiguousarray(matrix.reshape(groups, depth // QUAD, QUAD, columns).swapaxes(2, 3))
    return quads.view("int32")[..., 0]


@dataclass(frozen=True)
class OnTensorCores(Implicit):
    algorithm = "tensor"
    on_tensor_cores: ClassVar[bool] = True
    converts_first: int = 0  # a kernel of its own rounds or splits an input in f32, so that the main loop need not

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        for first in (0, 1):
            if gpu_of(options).has_tensor_cores and _suits_tensor_cores(layer, first):
                arithmetic = _tensor_arithmetic(layer, first)
                yield from cls.tilings(gpu_of(options), *_sizes(layer, arithmetic), arithmetic, converts_first=first)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        return _tensor_arithmetic(layer, self.converts_first)

    def reads_strips(self, product: Product) -> bool:
        return self.arithmetic(layer_of(product)).right != "fragments"

    def fits(self, layer: Layer, options: Options) -> bool:
        suits = gpu_of(options).has_tensor_cores and _suits_tensor_cores(layer, self.converts_first)
        return suits and self.runs_on(gpu_of(options), self.arithmetic(layer))

    def work(self, layer: Layer, gpu: Gpu) -> list[Work]:
        floats = layer.groups * layer.input_bytes // 4
        size = floats * (8 if self.arithmetic(layer).is_split else 6)
        converting = streaming(-(-floats // (2 * QUAD)), gpu.most_threads, 2, QUAD, size)
        return [converting] * self.converts_first + super().work(layer, gpu)


def _tensor_arithmetic(layer: Layer, converts_first: int) -> Arithmetic:
    if layer.is_integer:
        return Arithmetic(layer.dtype)
    converts_left = layer.dtype == "float32" and not converts_first
    arithmetic = Arithmetic(layer.rounds_to or "bfloat16", not layer.rounds_to, converts_left)
    if layer.has_constant_weights and not (layer.shares_weights or isinstance(layer.weight_format, Codes)):
        return arithmetic
    is_ready = layer.rounds_to and layer.weight_format == Floats(layer.rounds_to)
    return replace(arithmetic, right="words" if is_ready else "floats")


def _suits_tensor_cores(layer: Layer, converts_first: int) -> bool:
    if not (layer.rounds_to or layer.suits_16_bits or _takes_quads(layer)):
        return False
    right = _tensor_arithmetic(layer, 1).right  # only fragments can be padded to match the converted channels
    is_matched = right == "fragments" or (right == "words" and sum(layer.channels) % (2 * QUAD) == 0)
    return not converts_first or (converts_first == 1 and layer.dtype == "float32" and is_matched)
