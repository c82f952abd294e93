"""Copying a matrix between layouts by whole vectors: for transposes, and for packing operands at run time."""

from __future__ import annotations

from opsetc.graph import dims
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import outer_loops, piece_length, vectors
from opsetc.schedules.layer import is_unit
from opsetc.schedules.operand_views import transposed_matrices
from opsetc.schedules.site import Site

BLOCK = 8  # a square of this side is transposed in registers
PATCH = 64  # and one of this side uses every cache line that it touches, on both sides


def copy_matrix(code: Code, source: Tensor, target: Tensor, rows: Int, columns: Int, lanes: int) -> None:
    """Copy into a `target` whose columns are adjacent, from a `source` with any strides."""
    if is_unit(source.strides[1]):
        for row in code.loop(rows):
            for column, count in vectors(code, columns, lanes):
                target[row, column] = source.vector([row, column], count)
        return
    block_rows, block_columns = (
        (code.index(n // BLOCK * BLOCK) for n in (rows, columns)) if is_unit(source.strides[0]) else (0, 0)
    )
    for j, i in code.grid(block_columns // BLOCK, block_rows // BLOCK):
        block = [code.let(source.vector([i * BLOCK, j * BLOCK + k], BLOCK)) for k in range(BLOCK)]
        for k, vector in enumerate(_transposed(code, block)):
            target[i * BLOCK + k, j * BLOCK] = vector
    for row_range, column_range in (((0, block_rows), (block_columns, columns)), ((block_rows, rows), (0, columns))):
        for row in code.loop(*row_range):
            for column in code.loop(*column_range):
                target[row, column] = source[row, column]


def pack_panel(code: Code, source: Tensor, target: Tensor, columns: Int, lanes: int) -> None:
    """Fill the panel `target`, [depth, width], from the first `columns` columns of `source`, and zeros after them."""
    depth, width = target.shape
    if not (isinstance(columns, int) and columns == width):
        with code.when(columns < width):
            for i in code.loop(depth * (width // lanes)):
                target.store(i * lanes, const(0, target.dtype, lanes))
    copy_matrix(code, source, target, depth, columns, lanes)


def _transposed(code: Code, block: list[Expr]) -> list[Expr]:
    """Swapping the off-diagonal halves, then quarters and so on, transposes a square."""
    side, distance = len(block), len(block) // 2
    while distance:
        low = [i if not i & distance else side + i - distance for i in range(side)]
        high = [position + distance for position in low]
        for i in (i for i in range(side) if not i & distance):
            a, b = block[i], block[i + distance]
            block[i], block[i + distance] = code.let(a.shuffle(low, b)), code.let(a.shuffle(high, b))
        distance //= 2
    return block


def transposition(site: Site) -> None:
    source, target = transposed_matrices(site)
    *leading, rows, columns = target.shape
    for *outer, i, j in outer_loops(site.code, [*leading, dims.ceildiv(rows, PATCH), dims.ceildiv(columns, PATCH)]):
        corner = [*outer, i * PATCH, j * PATCH]
        here, there = (x.view(x.shape[-2:], x.strides[-2:], x.offset(corner)) for x in (source, target))
        height, width = (piece_length(site.code, size, number, PATCH) for size, number in ((rows, i), (columns, j)))
        if not dims.certain(columns <= PATCH):  # half lines of rows that lie far apart would evict each other
            buffer = site.code.local([PATCH, PATCH], target.dtype)
            copy_matrix(site.code, here, buffer, height, width, site.cpu.lanes)
            here = buffer
        copy_matrix(site.code, here, there, height, width, site.cpu.lanes)
