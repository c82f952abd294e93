"""Matmuls of a few rows, which go as fast as their weights stream from memory. Those are read once, where they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.direct_kernel import DirectKernel
from opsetc.schedules.cpu.loops import piece_length
from opsetc.schedules.cpu.operands import packed_weights
from opsetc.schedules.cpu.register_tile import CACHE_LINE, RegisterTile, micro_kernel_for, panels
from opsetc.schedules.cpu.thin_matmul import rows_left_in_place
from opsetc.schedules.few_rows import may_have_few_rows, with_rows, with_usual_batch
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.long_products import PIECE

MOST_ROWS = 3  # from here on it pays to take a whole register tile through a panel in cache
VECTORS = 4  # enough sums to hide the latency of a multiply-add

AddTerms: TypeAlias = Callable[[RegisterTile, Tensor, Int, Int, Int], None]  # (tile, row, panel, first channel, count)


def without_few_rows(product: Product) -> Product | None:
    """Write the kernels for few rows or columns, if there can be so few. Gives the product of the other rows."""
    if not product.layer.weight_format:
        return with_rows(product, rows_left_in_place(product))
    if not _may_have_few_rows(product):
        return product
    code, lanes, weights = product.site.code, product.site.cpu.lanes, packed_weights(product)
    channels_a_line = max(8 * CACHE_LINE // (lanes * weights.format.bits), 1)

    def add_terms(tile: RegisterTile, row: Tensor, panel: Int, first: Int, count: Int) -> None:
        for channel in weights.each_channel(first, count):
            element = code.let(row[channel])
            for start in tile.starts:
                column = panel * (VECTORS * lanes) + start
                tile.sums[0, start] = element * weights.vector(0, 0, channel, column) + tile[0, start]
                with code.when(channel % min(channels_a_line, max(weights.per_word, 4)) == 0):
                    weights.prefetch(0, column // lanes, channel, VECTORS)

    rows = _multiply(product, VECTORS * lanes, add_terms)
    return None if dims.certain(product.rows <= MOST_ROWS) else with_rows(product, rows)


def planned_for_many_rows(product: Product, layer: Layer) -> Layer:
    return with_usual_batch(layer) if _may_have_few_panel_rows(product) and layer.rows <= MOST_ROWS else layer


def rows_left_on_panels(kernel: DirectKernel) -> Dim:
    """The same for weights in panels, whose tile was chosen for many rows. Gives how many it leaves."""
    product, code, layer = kernel.product, kernel.code, kernel.product.layer
    is_large = 4 * layer.depth * layer.columns > kernel.cpu.l2_bytes // 4
    if layer.weight_format or not (_may_have_few_panel_rows(product) and (is_large or layer.rows <= MOST_ROWS)):
        return product.rows
    single = kernel.for_single_rows()
    for panel in code.parallel(dims.select(product.rows <= MOST_ROWS, kernel.panel_count, 0)):
        for row in code.loop(product.rows):
            single.block(0, 1, lambda tile: lambda i: row, panel, panel + 1)  # noqa: B023  (called at once)
    return dims.select(product.rows > MOST_ROWS, product.rows, 0)


def _may_have_few_panel_rows(product: Product) -> bool:
    is_dynamic = not dims.is_static(product.rows) and not dims.certain(product.rows <= MOST_ROWS)
    return is_dynamic and product.layer.has_constant_weights and _may_have_few_rows(product)


def _may_have_few_rows(product: Product) -> bool:
    return product.layer.groups == 1 and may_have_few_rows(product, MOST_ROWS)


def _multiply(product: Product, width: int, add_terms: AddTerms) -> Dim:
    """Gives the rows that it leaves: all or none."""
    code, cpu, layer, x = product.site.code, product.site.cpu, product.layer, product.sources(0)[0].at(0)
    micro_kernel = micro_kernel_for(cpu, layer.dtype)
    for number in code.parallel(dims.select(product.rows <= MOST_ROWS, -(-layer.columns // width), 0)):
        for panel, columns in panels(code, number, number + 1, layer.columns, width):
            assert isinstance(columns, int)
            for row in code.loop(product.rows):
                totals, tile = (RegisterTile(code, cpu, 1, columns, micro_kernel) for _ in range(2))
                totals.fill()
                for piece in code.loop(-(-layer.depth // PIECE)):
                    tile.fill()
                    add_terms(tile, x.at(row), panel, piece * PIECE, piece_length(code, layer.depth, piece, PIECE))
                    totals.fill(lambda *cell: totals[cell] + tile[cell])  # noqa: B023  (called at once)
                for start in totals.starts:
                    sums = totals[0, start].shuffle(range(min(cpu.lanes, columns - start)))
                    product.store(0, row, panel * width + start, sums)
    return dims.select(product.rows > MOST_ROWS, product.rows, 0)
