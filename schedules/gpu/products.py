"""Convolutions and matrix products on a GPU as one implicit GEMM, unless Winograd is faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import dims
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.choices import candidates, choose
from opsetc.schedules.few_rows import may_have_few_rows, with_rows, with_usual_batch
from opsetc.schedules.gpu.code import QUAD
from opsetc.schedules.gpu.costs import LayerAlgorithm, Work
from opsetc.schedules.gpu.few_rows import MOST_ROWS, FewRows
from opsetc.schedules.gpu.gemm import Gemm, Tiling, multiply
from opsetc.schedules.gpu.sides import matrix_side, packed_side, window_side
from opsetc.schedules.gpu.site import GpuSite, gpu_of, run_length
from opsetc.schedules.gpu.staging import Side, Source
from opsetc.schedules.gpu.tiles import suits_tensor_cores
from opsetc.schedules.gpu.unpacking import strips_side
from opsetc.schedules.gpu.winograd import Winograd
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.schedules.products import convolution_product, matmul_product
from opsetc.targets import Gpu


def _takes_quads(layer: Layer) -> bool:
    return layer.weight_type == "int8" and layer.channels[0] % QUAD == 0


def _shares_rows(product: Product) -> bool:
    """Whether only a run tells if a GEMM or the kernel for few rows takes them."""
    return product.layer.has_float_weights and product.layer.is_dynamic and may_have_few_rows(product, MOST_ROWS)


@dataclass(frozen=True)
class Implicit(Tiling, LayerAlgorithm):
    """One product, whose rows are gathered from the input on their way into shared memory."""

    algorithm = "implicit"
    reads_strips: ClassVar[bool] = True  # so it can leave weights packed, and share them with other kernels

    @staticmethod
    def _sizes(layer: Layer) -> tuple[int, int, int, int]:
        return layer.groups, layer.rows, layer.columns, layer.depth // (QUAD if _takes_quads(layer) else 1)

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        return cls.tilings(gpu_of(options), *cls._sizes(layer))

    def fits(self, layer: Layer, options: Options) -> bool:
        return self.runs_on(gpu_of(options))

    def work(self, layer: Layer, gpu: Gpu) -> list[Work]:
        return self.product_work(gpu, *self._sizes(layer), is_bytes=_takes_quads(layer))

    def write(self, site: GpuSite, product: Product) -> None:
        code, layer = site.code, product.layer
        depth = layer.taps * sum(source.shape[-1] for source in product.sources(0))
        starts: Tensor | None = None
        byte_type: str | None = None

        def matrix(weights: Array) -> Array:
            return product.by_taps(weights).reshape(layer.groups, layer.depth, layer.columns)

        def packed(dtype: str, matrix: Callable[[Array], Array]) -> Side:
            return packed_side(code, self, [product.groups, depth, product.columns], dtype, matrix, product.weights)

        right: Source
        if matrices := product.matrices:
            left = window_side(code, product.sources, product.axes)
            right = matrix_side(code, lambda group: matrices(group).transposed([2, 0, 1]))
        elif layer.dtype == "float32" and self.reads_strips and (layer.weight_format or _shares_rows(product)):
            left, right = window_side(code, product.sources, product.axes), strips_side(code, product, self)
        elif layer.dtype == "float32":
            left, right = window_side(code, product.sources, product.axes), packed("float32", matrix)
        elif _takes_quads(layer):
            # Without tensor cores, bytes are made signed. Their zero point is taken out of the sums.
            byte_type, depth = layer.dtype if self.on_tensor_cores else "int8", depth // QUAD
            flip = -0x7F7F7F80 * (layer.dtype != byte_type)
            zero = product.zero_point - 128 * bool(flip)
            fill = np.full(QUAD, product.zero_point if any(x.is_padded for x in product.axes) else 0, layer.dtype)
            words = code.words(site.tensor(site.anchor.inputs[0]))
            signed = (lambda x: x ^ flip) if flip else None
            left = window_side(code, _groups_of(words, product), product.axes, fill.view("int32").item(), signed)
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
        multiply(code, Gemm(*sizes, left, right, store, run_length(product.columns), dtype, byte_type), self)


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
    reads_strips: ClassVar[bool] = False

    @staticmethod
    def _suits(layer: Layer, options: Options) -> bool:
        return gpu_of(options).has_tensor_cores and (layer.suits_16_bits or _takes_quads(layer))

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        return super().space(layer, options) if cls._suits(layer, options) else iter(())

    def fits(self, layer: Layer, options: Options) -> bool:
        return self._suits(layer, options) and super().fits(layer, options)


ALGORITHMS: tuple[type[Implicit | Winograd | FewRows], ...] = (Implicit, OnTensorCores, Winograd, FewRows)


def _write(site: GpuSite, product: Product) -> None:
    layer = product.layer
    is_allowed = site.options.precision == "fast" and not layer.has_whole_weights
    if is_allowed and layer.has_float_weights:
        layer = replace(layer, suits_16_bits=product.ask(suits_tensor_cores))
    may_be_few = may_have_few_rows(product, MOST_ROWS)
    choice = choose(site, layer, [x for x in ALGORITHMS if may_be_few or x is not FewRows])
    if not _shares_rows(product):
        choice.write(site, product)
    elif isinstance(choice, FewRows):
        gemms = candidates(with_usual_batch(layer), (Implicit, OnTensorCores), site.options)
        _write_both(site, product, choice, next(x for x in gemms if x.reads_strips))
    elif isinstance(choice, Implicit) and choice.reads_strips and layer.rows > MOST_ROWS:
        few_rows, *_ = candidates(replace(layer, axes=(Window(1, 1),)), [FewRows], site.options)
        _write_both(site, product, few_rows, choice)
    else:
        choice.write(site, product)


def _write_both(site: GpuSite, product: Product, few_rows: FewRows, gemm: Implicit) -> None:
    """In any run, one of the two has no blocks, and is not launched."""
    few_rows.write(site, product)
    if rest := with_rows(product, dims.select(product.rows > MOST_ROWS, product.rows, 0)):
        gemm.write(site, rest)


def convolution(site: GpuSite) -> None:
    _write(site, convolution_product(site))


def matmul(site: GpuSite) -> None:
    _write(site, matmul_product(site))
