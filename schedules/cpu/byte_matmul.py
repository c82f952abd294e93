"""Matmuls of two tensors of bytes that are known only at run time. Both are packed first, as the micro-kernel wants."""

from __future__ import annotations

from opsetc.graph import dims
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.instructions import multiply_add
from opsetc.schedules.cpu.loops import covering_vectors, outer_loops, piece_length, smaller, vectors
from opsetc.schedules.cpu.register_tile import RegisterTile, in_words, micro_kernel_for, tile_shapes
from opsetc.schedules.operand_views import head_matrix
from opsetc.schedules.site import Site, Summary
from opsetc.schedules.typical_sizes import typical
from opsetc.targets.instructions import MicroKernel

TILES_A_TASK = 48  # which share the cost of packing a panel


def byte_matmul(site: Site) -> None:
    code, cpu, lanes, (a, b) = site.code, site.cpu, site.cpu.lanes, map(site.tensor, site.anchor.inputs)
    *batch, rows, columns = site.anchor.outputs[0].shape
    groups, depth, micro_kernel = dims.product(batch), a.shape[-1], micro_kernel_for(cpu, "uint8", "int8")
    site.summary = Summary("bytes", 2 * typical(groups * rows * depth * columns))
    height, count = tile_shapes(cpu, typical(rows), typical(columns), micro_kernel, min(cpu.row_pointers, 8))[0]
    width, steps, block = count * lanes, dims.ceildiv(depth, micro_kernel.depth), TILES_A_TASK * height
    left, results = _left_in_words(site, a, micro_kernel), code.scratch([height, width], "int32")
    panel, starts = (
        code.scratch([steps, width * micro_kernel.depth], micro_kernel.right),
        code.scratch([width], "int32"),
    )
    for group, part, number in code.parallel_grid(groups, dims.ceildiv(rows, block), dims.ceildiv(columns, width)):
        own, matrix = head_matrix(left, group, batch), head_matrix(b, group, batch)
        used = piece_length(code, columns, number, width)
        _pack(site, matrix.view(matrix.shape, matrix.strides, number * width), used, panel, starts, micro_kernel)
        for i in code.loop((piece_length(code, rows, part, block) + (height - 1)) // height):
            first, tile = code.index(part * block + i * height), RegisterTile(code, cpu, height, width, micro_kernel)
            tile.fill(lambda _, column: starts.vector(column, lanes))
            tile.accumulate([own.at(code.index(smaller(first + n, rows - 1))) for n in range(height)], panel, steps)
            tile.copy_to(results)
            for row in code.loop(smaller(rows - first, height)):
                for start, taken in vectors(code, used, lanes):
                    site.store(group * rows + first + row, number * width + start, results.vector([row, start], taken))


def _left_in_words(site: Site, a: Tensor, micro_kernel: MicroKernel) -> Tensor:
    """With rows of whole words. An instruction for signed bytes gets each less 128."""
    code, depth, dtype = site.code, a.shape[-1], micro_kernel.left
    if dtype == a.dtype and depth % micro_kernel.depth == 0:
        return a
    copy = code.temporary([*a.shape[:-1], dims.round_up(depth, micro_kernel.depth)], dtype)
    for index in outer_loops(code, a.shape[:-1]):
        for i in code.loop(depth):  # the rest of the last word meets zeros
            copy[[*index, i]] = (
                (a[[*index, i]] ^ 128).bitcast(dtype) if dtype == "int8" else a[[*index, i]].astype(dtype)
            )
    return copy


def _pack(site: Site, b: Tensor, columns: Int, panel: Tensor, starts: Tensor, micro_kernel: MicroKernel) -> None:
    """Fill `panel`, and `starts` with what the sums lack if the left operand has been moved."""
    code, lanes, depth, per_word = site.code, site.cpu.lanes, b.shape[0], micro_kernel.depth
    for step in code.loop(panel.shape[0]):
        for start, count in covering_vectors(code, columns, int(starts.size), lanes):

            def row(i: Int) -> Expr:
                elements = b.vector([i, start], count).astype(panel.dtype)  # noqa: B023  (called at once)
                return code.let(elements if depth % per_word == 0 else select(lift(i) < depth, elements, 0))

            panel[step, start * per_word] = in_words([row(step * per_word + i) for i in range(per_word)])
    for vector in code.loop(starts.size // lanes):
        total = code.variable(const(0, "int32", lanes))
        for step in code.loop(panel.shape[0]) if micro_kernel.left == "int8" else ():
            words = panel.vector([step, vector * (lanes * per_word)], lanes * per_word)
            total.set(multiply_add(site.cpu, micro_kernel, total, const(0x01010101, "int32", lanes), words))
        starts[vector * lanes] = total * 128
