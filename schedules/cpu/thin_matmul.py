"""Matmuls with a few rows, columns or terms. Their largest tensor is passed once, in order, and never packed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.kernel import Code, Tensor, const
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import across_each, lanes_of, piece_length, smaller, vectors, widened
from opsetc.schedules.layer import Product, is_unit
from opsetc.schedules.long_products import PIECE, may_be_long
from opsetc.schedules.typical_sizes import typical

# Beyond these, packing the large operand pays (Zen 5).
MOST_STREAMED_ROWS, MOST_DOTTED_ROWS, MOST_COLUMNS = 8, 16, 4
MOST_DYNAMIC_ROWS = 3  # which are taken one at a time
SHORTEST_DEPTH, SMALLEST_OPERAND = 32, 4096
STEPS = 8  # rows of the right operand that are read side by side; the processor prefetches them best by itself
SUMS_BYTES = 16384  # of a task, which stay in the L1 cache
FEWEST_WIDE_COLUMNS = 256
NARROWEST_CHUNK, FEWEST_TASKS = 256, 4
ELEMENTS_A_TASK = 1 << 14  # of the large operand


def rows_left_in_place(product: Product) -> Dim:
    """Write the kernels, if the product can be thin. Gives the rows that it leaves: all or none."""
    rows, columns = product.rows, product.columns
    if not isinstance(product.site.op, BatchMatMul):
        return rows
    a, b, lanes = left(product, 0), right(product, 0), product.site.cpu.lanes
    depth = a.shape[1]
    if dims.certain(depth < SHORTEST_DEPTH):
        is_wide = isinstance(columns, int) and columns >= FEWEST_WIDE_COLUMNS and is_unit(b.strides[1])
        if is_wide and typical(rows * columns) * item_size(a.dtype) > product.site.cpu.l2_bytes:
            _few_terms(product)
            return 0
        return rows
    has_few_columns = isinstance(columns, int) and columns <= MOST_COLUMNS and typical(rows) > columns
    if has_few_columns and is_unit(a.strides[1]) and typical(depth) >= 4 * lanes:
        _few_columns(product)
        return 0
    is_f32_constant = product.arrange and a.dtype == "float32"  # packed already, when it is compiled
    if is_f32_constant:
        return rows
    if is_unit(b.strides[1]):
        write, most = _stream_rows, MOST_STREAMED_ROWS
    elif is_unit(b.strides[0]) and is_unit(a.strides[1]):
        write, most = _few_rows, MOST_DOTTED_ROWS if typical(depth) >= 8 * lanes else MOST_COLUMNS
    else:
        return rows
    is_large = dims.all_of(depth >= SHORTEST_DEPTH, depth * columns >= SMALLEST_OPERAND)
    is_few = dims.all_of(is_large, rows <= (most if isinstance(rows, int) else MOST_DYNAMIC_ROWS))
    if is_few == 0:
        return rows
    write(product, dims.select(is_few, product.groups, 0))
    return dims.select(is_few, 0, rows)


def left(product: Product, group: Int) -> Tensor:
    """[rows, depth]"""
    return product.sources(group)[0].at(0)


def right(product: Product, group: Int) -> Tensor:
    """[depth, columns]"""
    if product.matrices:
        return product.matrices(group).at(0)
    return product.weights.view([product.groups, *product.weights.shape[-2:]]).at(group)


def _row_blocks(code: Code, rows: Dim, most: int) -> Iterator[tuple[Int, int]]:
    """(first, count). A dynamic number of rows is taken one at a time."""
    return vectors(code, rows, -(-rows // -(-rows // most)) if isinstance(rows, int) else 1)


def _stream_rows(product: Product, groups: Dim) -> None:
    """A few rows times a row-major matrix. Tasks take pieces of the depth, and a second kernel adds them."""
    code, a = product.site.code, left(product, 0)
    (rows, depth), columns, dtype = a.shape, product.columns, a.dtype
    lanes, height = lanes_of(product.site.cpu, dtype), rows if isinstance(rows, int) else MOST_DYNAMIC_ROWS
    chunk = SUMS_BYTES // item_size(dtype) >> (height - 1).bit_length()
    pieces = dims.ceildiv(depth, PIECE)
    while chunk > NARROWEST_CHUNK and dims.certain(groups * pieces * dims.ceildiv(columns, chunk) < FEWEST_TASKS):
        chunk //= 2
    chunk = min(columns, chunk) if isinstance(columns, int) else chunk
    chunks = dims.ceildiv(columns, chunk)
    partials = code.temporary([groups, pieces, chunks, height, chunk], dtype)
    together = min(height, 4) if isinstance(rows, int) else 1
    width = lanes * (4 if together <= 2 else product.site.cpu.registers // 8)
    for group, piece, part in code.parallel_grid(groups, pieces, chunks):
        sums, used = partials.at(group, piece, part), piece_length(code, columns, part, chunk)
        a, b, length = left(product, group), right(product, group), piece_length(code, depth, piece, PIECE)
        for row, column in code.grid(rows, used):
            sums[row, column] = 0
        for block, steps in vectors(code, length, STEPS):
            first = code.index(piece * PIECE + block)
            for start, count in _wide_then_narrow(code, used, width, lanes):
                for row, taken in _row_blocks(code, rows, together):
                    totals = [code.variable(sums.vector([row + i, start], count)) for i in range(taken)]
                    for n in code.loop(steps):
                        step = code.index(first + n)
                        elements = code.let(b.vector([step, part * chunk + start], count))
                        for i, total in enumerate(totals):
                            total.set(elements * a[row + i, step] + total)
                    for i, total in enumerate(totals):
                        sums[row + i, start] = total
    for group, part in code.parallel_grid(groups, chunks):
        for row in code.loop(rows):
            for start, count in vectors(code, piece_length(code, columns, part, chunk), lanes):
                total = code.variable(const(0, dtype, count))
                blocks = BlockedSum(code, "sum", [total.cell], pieces, count)
                for piece in code.loop(pieces):
                    total.set(total + partials.vector([group, piece, part, row, start], count))
                    blocks.step()
                blocks.finish()
                product.store(group, row, part * chunk + start, total)


def _wide_then_narrow(code: Code, length: Int, width: int, lanes: int) -> Iterator[tuple[Int, int]]:
    """Like `vectors`. Each width takes what it can of what the one before has left."""
    *widths, last = (width, lanes) if isinstance(length, int) or lanes <= 4 else (width, lanes, 4)
    done: Int = 0
    for step in widths:
        count = code.index((length - done) // step)
        for i in code.loop(count):
            yield code.index(done + i * step), step
        done = code.index(done + count * step)
    for start, used in vectors(code, code.index(length - done), last):
        yield code.index(done + start), used


def _few_terms(product: Product) -> None:
    """Writing the result is most of the work, so a few rows are written from end to end, and not panel by panel."""
    code, cpu, rows, dtype = product.site.code, product.site.cpu, product.rows, product.weights.dtype
    lanes, height = lanes_of(cpu, dtype), 4
    for group, number in code.parallel_grid(product.groups, dims.ceildiv(rows, height)):
        a, b = left(product, group), right(product, group)
        own = [code.index(smaller(number * height + i, rows - 1)) for i in range(height)]
        for start, width in _wide_then_narrow(code, product.columns, cpu.registers // 8 * lanes, lanes):
            sums = [code.variable(const(0, dtype, width)) for _ in own]
            for step in code.loop(a.shape[1]):
                elements = code.let(b.vector([step, start], width))
                for row, total in zip(own, sums):
                    total.set(elements * a[row, step] + total)
            results = code.local([height, width], dtype)
            for i, total in enumerate(sums):
                results[i, 0] = total
            for n in code.loop(smaller(rows - number * height, height)):
                for part, count in vectors(code, width, lanes):
                    product.store(group, number * height + n, start + part, results.vector([n, part], count))


def _few_rows(product: Product, groups: Dim) -> None:
    """A few rows against a table, which is the transpose of the right operand."""
    _dot_products(product, groups, lambda group: (left(product, group), right(product, group).transposed([1, 0])))


def _few_columns(product: Product) -> None:
    code, groups, b = product.site.code, product.groups, right(product, 0)
    depth, columns = b.shape
    if product.arrange:
        shape = [int(size) for size in (groups, columns, depth)]
        transposed = code.packed(shape, b.dtype, lambda array: array.swapaxes(-1, -2).reshape(shape), product.weights)
    else:
        transposed = code.temporary([groups, columns, depth], b.dtype)
        for group in code.parallel(groups):
            for column, step in code.grid(columns, depth):
                transposed[group, column, step] = right(product, group)[step, column]
    _dot_products(product, groups, lambda group: (transposed.at(group), left(product, group)), is_transposed=True)


def _dot_products(
    product: Product, groups: Dim, operands: Callable[[Int], tuple[Tensor, Tensor]], is_transposed: bool = False
) -> None:
    """Each of a few queries with each row of a table. Vectors lie along the depth."""
    code, cpu = product.site.code, product.site.cpu
    queries, table = operands(0)
    (count, depth), entries, lanes = queries.shape, table.shape[0], lanes_of(cpu, table.dtype)
    together = min(count, 4, lanes) if isinstance(count, int) else 1
    height = min(cpu.registers // 2 >> (together - 1).bit_length(), lanes, 4)  # entries of the table in a tile
    span = height * max(ELEMENTS_A_TASK // (height * typical(depth)), 1)
    for group, task in code.parallel_grid(groups, dims.ceildiv(entries, span)):
        queries, table = operands(group)
        for start, taken in vectors(code, piece_length(code, entries, task, span), height):
            entry = code.index(task * span + start)
            for query, asked in _row_blocks(code, count, together):
                cells = list(itertools.product(range(asked), range(taken)))
                sums = code.local([asked, taken, lanes], table.dtype)
                for i, j in cells:
                    sums[i, j, 0] = const(0, table.dtype, lanes)
                blocks = BlockedSum(code, "sum", [sums], depth // lanes if may_be_long(depth) else 0, lanes)
                for step, used in vectors(code, depth, lanes):
                    rows = [code.let(widened(table.vector([entry + j, step], used), lanes)) for j in range(taken)]
                    for j in range(taken if used == lanes else 0):
                        code.prefetch(table, table.offset([entry + j + 2 * height, step]))
                    for i in range(asked):
                        factor = code.let(widened(queries.vector([query + i, step], used), lanes))
                        for j, row in enumerate(rows):
                            sums[i, j, 0] = row * factor + sums.vector([i, j, 0], lanes)
                    if used == lanes:
                        blocks.step()
                blocks.finish()
                for n in range(taken if is_transposed else asked):
                    own = [sums.vector([i, j, 0], lanes) for i, j in cells if n == (j if is_transposed else i)]
                    position = (entry + n, query) if is_transposed else (query + n, entry)
                    product.store(group, *position, across_each(code, own))
