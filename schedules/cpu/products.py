"""Convolutions and matmuls on a CPU: choosing an algorithm."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opsetc.dtypes import Array
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules.choices import choose
from opsetc.schedules.cpu.block_scaling import suits_16_bits
from opsetc.schedules.cpu.direct import Direct, Matrices, NarrowSums, Overlapped, PairedScaled, Scaled, has_small_pairs
from opsetc.schedules.cpu.few_rows import planned_for_many_rows, without_few_rows
from opsetc.schedules.cpu.paired import Paired, may_be_paired
from opsetc.schedules.cpu.paired_scales import scales_of
from opsetc.schedules.cpu.sparse import Sparse
from opsetc.schedules.cpu.winograd import Winograd, WinogradInCache
from opsetc.schedules.layer import Layer, Product, has_whole_output
from opsetc.schedules.products import convolution_product, matmul_product
from opsetc.schedules.site import Site, Summary
from opsetc.schedules.weight_formats import Codes

ALGORITHMS = (Direct, Overlapped, NarrowSums, Matrices, Scaled, PairedScaled, Winograd, WinogradInCache, Sparse, Paired)


def convolution(site: Site) -> None:
    product = convolution_product(site)
    layer = product.layer
    if layer.is_integer and layer.channels[0] % 4 and layer.groups == 1 and not layer.is_strided:
        product = _with_taps_as_channels(product)
    _write(product)


def _with_taps_as_channels(product: Product) -> Product:
    """Where the taps of the last axis lie side by side in memory, they fill the words that a few channels would not."""
    (*outer, last), (x,), arrange = product.axes, product.sources(0), product.arrange
    if last.dilation != 1 or last.before != 0 or last.is_padded or not arrange:
        return product
    shape = [*x.shape[:-2], last.count, last.kernel * x.shape[-1]]
    wide = x.view(shape, [*x.strides[:-2], x.strides[-2] * last.stride, 1])

    def joined(weights: Array) -> Array:
        moved = np.moveaxis(arrange(weights), -1, 2)
        return moved.reshape(*moved.shape[:2], -1, *moved.shape[4:], 1)

    return replace(product, axes=[*outer, Window(last.count, 1)], sources=lambda group: [wide], arrange=joined)


def matmul(site: Site) -> None:
    _write(matmul_product(site))


def _write(whole: Product) -> None:
    site, layer = whole.site, whole.layer
    if not (product := without_few_rows(whole)):
        site.summary = Summary("few rows", layer.flops)
        return
    choice = choose(site, planned_for_many_rows(whole, layer_with_options(whole)), ALGORITHMS)
    site.prefetches_stores = not choice.plain_stores
    choice.write(product)
    site.summary = replace(site.summary, flops=layer.flops)  # of the usual size, whatever the tile was planned for


def layer_with_options(product: Product) -> Layer:
    """With the arithmetic that its weights allow."""
    site, layer = product.site, product.layer
    is_codes = isinstance(layer.weight_format, Codes)  # which blocks of i16 would unpack
    if site.options.precision == "fast" and layer.has_float_weights and not (layer.has_whole_weights or is_codes):
        layer = replace(layer, suits_16_bits=product.ask(suits_16_bits))
    if layer.is_integer and NarrowSums.instruction(layer, site.cpu):
        layer = replace(layer, has_small_pairs=product.ask(has_small_pairs))
    if may_be_paired(layer, site.options) and not product.ask(has_whole_output):
        has_scales = site.ask(lambda weights: bool(scales_of(weights, product)), site.anchor.inputs[1])
        layer = replace(layer, suits_pairs=has_scales)
    return layer
