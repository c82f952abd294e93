"""Matmuls in f64, i32 and i64: a register tile on panels that each task packs. They are too rare to tune."""

from __future__ import annotations

from opsetc.graph import dims
from opsetc.relay_ops.kernel import const
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.schedules.cpu.loops import lanes_of, piece_length, smaller, vectors
from opsetc.schedules.cpu.thin_matmul import left, right, rows_left_in_place
from opsetc.schedules.cpu.transposition import pack_panel
from opsetc.schedules.long_products import PIECE, may_be_long
from opsetc.schedules.products import matmul_product
from opsetc.schedules.site import Site, Summary
from opsetc.schedules.typical_sizes import typical

HEIGHT = 6
TILES_A_TASK = 48  # which share the cost of packing a panel


def wide_matmul(site: Site) -> None:
    dtype = site.anchor.outputs[0].dtype
    code, product, lanes = site.code, matmul_product(site), lanes_of(site.cpu, dtype)
    depth, columns = left(product, 0).shape[1], product.columns
    site.summary = Summary("panels", 2 * typical(product.groups * product.rows * depth * columns))
    if (rows := rows_left_in_place(product)) == 0:
        return
    # Without a broadcast from memory, the left factors take registers too.
    most = site.cpu.registers // 8 - site.cpu.multiplies_by_lane
    width, height = lanes * min(most, -(-typical(columns) // lanes)), min(HEIGHT, typical(product.rows))
    panel, results = code.scratch([depth, width], dtype), code.scratch([height, width], dtype)
    block = TILES_A_TASK * height
    for group, part, number in code.parallel_grid(
        product.groups, dims.ceildiv(rows, block), dims.ceildiv(columns, width)
    ):
        a, b, used = left(product, group), right(product, group), piece_length(code, columns, number, width)
        pack_panel(code, b.view(b.shape, b.strides, b.offset([0, number * width])), panel, used, lanes)
        for tile in code.loop((piece_length(code, rows, part, block) + (height - 1)) // height):
            first = code.index(part * block + tile * height)
            factors = [a.at(code.index(smaller(first + row, rows - 1))) for row in range(height)]
            sums = [code.variable(const(0, dtype, width)) for _ in factors]
            blocks = BlockedSum(code, "sum", [x.cell for x in sums], depth if may_be_long(depth) else 0, width, block=1)
            for piece in code.loop(dims.ceildiv(depth, PIECE)):
                for step in code.loop(piece * PIECE, piece * PIECE + piece_length(code, depth, piece, PIECE)):
                    elements = code.let(panel.vector([step, 0], width))
                    for factor, total in zip(factors, sums):
                        total.set(elements * factor[step] + total)
                blocks.step()
            blocks.finish()
            for row, total in enumerate(sums):
                results[row, 0] = total
            for i in code.loop(smaller(rows - first, height)):
                for start, count in vectors(code, used, lanes):
                    product.store(group, first + i, number * width + start, results.vector([i, start], count))
