"""Convolutions and matmuls on a GPU: choosing an algorithm."""

from __future__ import annotations

from dataclasses import replace

from opsetc.graph import dims
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules.choices import candidates, choose
from opsetc.schedules.few_rows import may_have_few_rows, with_rows, with_usual_batch
from opsetc.schedules.gpu.few_rows import MOST_ROWS, FewRows
from opsetc.schedules.gpu.implicit import Implicit, OnTensorCores, layer_of, shares_rows
from opsetc.schedules.gpu.site import GpuSite
from opsetc.schedules.gpu.tensor_tile import can_be_split
from opsetc.schedules.gpu.winograd import Winograd
from opsetc.schedules.layer import Product
from opsetc.schedules.products import convolution_product, matmul_product

ALGORITHMS: tuple[type[Implicit | Winograd | FewRows], ...] = (Implicit, OnTensorCores, Winograd, FewRows)


def _write(site: GpuSite, product: Product) -> None:
    layer = layer_of(product)
    is_allowed = site.options.precision == "fast" and not (layer.has_whole_weights or layer.rounds_to)
    if is_allowed and layer.has_float_weights:
        layer = replace(layer, suits_16_bits=product.ask(can_be_split))
    may_be_few = may_have_few_rows(product, MOST_ROWS)
    choice = choose(site, layer, [x for x in ALGORITHMS if may_be_few or x is not FewRows])
    if not shares_rows(product):
        choice.write(site, product)
    elif isinstance(choice, FewRows):
        gemms = candidates(with_usual_batch(layer), (Implicit, OnTensorCores), site.options)
        _write_both(site, product, choice, next(x for x in gemms if x.reads_strips(product)))
    elif isinstance(choice, Implicit) and choice.reads_strips(product) and layer.rows > MOST_ROWS:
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
