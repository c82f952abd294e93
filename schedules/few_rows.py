"""Dividing a matmul between a kernel for few rows and one for many, where only a run tells which it has."""

from __future__ import annotations

from dataclasses import replace

from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.layer import Layer, Product

USUAL_BATCH = 64  # when it is not a few


def may_have_few_rows(product: Product, most: int) -> bool:
    """Whether each group's left operand is a plain matrix, which need not have more than `most` rows."""
    (axis, *others), sources = product.axes, product.sources(0)
    is_matrix = not others and axis == Window(axis.size, 1) and len(sources) == 1
    return is_matrix and sources[0].shape[0] == 1 and not dims.certain(axis.size > most)


def with_rows(product: Product, rows: Dim) -> Product | None:
    def sources(group: Int) -> list[Tensor]:
        return [x.view([1, rows, x.shape[-1]], x.strides) for x in product.sources(group)]

    if rows == product.rows:
        return product
    # Without groups, a right operand that is an input is not packed either.
    groups = dims.select(rows > 0, product.groups, 0) if product.matrices else product.groups
    return None if rows == 0 else replace(product, groups=groups, axes=[Window(rows, 1)], sources=sources)


def with_usual_batch(layer: Layer) -> Layer:
    """A batch is usually 1, but few rows have a kernel of their own. The other one serves only larger batches."""
    return replace(layer, axes=(Window(USUAL_BATCH, 1),))
