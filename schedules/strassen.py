"""One level of Strassen's algorithm for large matrix products: seven products of halves instead of eight.

The sums of the weights' quadrants are formed in cache as they are needed, so the weights take no more memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import dims
from opsetc.relay_ops.kernel import Expr, Tensor, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.costs import in_parallel, streaming_cycles
from opsetc.schedules.direct import ProductTemplate
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.loops import piece_length, vectors
from opsetc.schedules.microkernel import RegisterTile, in_panels, prefetcher, step_cycles, tile_fits, tile_shapes
from opsetc.schedules.options import Options

# For each of the seven products, its factors as sums of the quadrants 11, 12, 21 and 22; then the result's quadrants.
LEFT = ((1, 0, 0, 1), (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0), (-1, 0, 1, 0), (0, 1, 0, -1))
RIGHT = ((1, 0, 0, 1), (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1))
RESULT = ((1, 0, 0, 1, -1, 0, 1), (0, 0, 1, 0, 1, 0, 0), (0, 1, 0, 1, 0, 0, 0), (1, -1, 1, 0, 0, 1, 0))


def _signed_sum(signs: tuple[int, ...], values: list[Expr]) -> Expr:
    (_, total), *others = sorted(((sign, x) for sign, x in zip(signs, values) if sign), key=lambda term: -term[0])
    for sign, value in others:
        total = total + value if sign > 0 else total - value
    return total


@dataclass(frozen=True)
class Strassen(ProductTemplate):
    """Even and odd rows are the two halves of the rows, and neighbouring panels those of the columns."""

    algorithm = "strassen"
    rows: int  # of the register tile
    vectors: int
    tiles: int  # in a block
    chunks: int  # of half the depth

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        if layer.rows < 48 or min(layer.depth, layer.columns) < 128:
            return
        for rows, width in tile_shapes(options.cpu, -(-layer.rows // 2), layer.columns // 2):
            count = -(-layer.rows // (2 * rows))
            for blocks in sorted({-(-count * rows // most) for most in (64, 128)}):
                for most in (64, 128, 256):
                    chunks = next(
                        n for n in range(-(-layer.depth // (2 * most)), layer.depth) if layer.depth // 2 % n == 0
                    )
                    yield cls(rows, width, -(-count // blocks), chunks)

    def fits(self, layer: Layer, options: Options) -> bool:
        is_matrix = (layer.batch, layer.groups, len(layer.channels), len(layer.axes), layer.taps) == (1, 1, 1, 1, 1)
        is_plain = (layer.dtype, layer.weight_type, layer.axes[0].stride) == ("float32", "float32", 1)
        divides = layer.depth % (2 * self.chunks) == 0 and layer.columns % (2 * self.vectors * options.cpu.lanes) == 0
        is_dense = not (layer.is_strided or layer.is_padded or layer.axes[0].before != 0)
        return (
            is_matrix
            and is_plain
            and divides
            and is_dense
            and self.tiles <= 256
            and tile_fits(options.cpu, self.rows, self.vectors)
        )

    def cycles(self, layer: Layer, options: Options) -> float:
        cpu, count = options.cpu, -(-layer.rows // (2 * self.rows))
        pairs, blocks, half = layer.columns // (2 * self.vectors * cpu.lanes), -(-count // self.tiles), layer.depth // 2
        cells = self.rows * self.vectors
        products = (
            pairs * 7 * count * (half * step_cycles(cpu, self.rows, self.vectors) + self.chunks * (2 * cells + 20))
        )
        summing = 1 + cpu.multiplies_by_lane * 2 / cpu.loads_a_cycle  # there it is a pass of its own
        sums = pairs * (blocks * 7 * half * self.vectors * summing + count * cells * 16)
        left = 7 * 4 * count * self.rows * half
        rereads = 0.3 * pairs * left / cpu.l3_bandwidth * (left / blocks > cpu.l2_bytes / 3)
        weights = streaming_cycles(options, 4 * layer.depth * layer.columns, blocks, left / blocks, products)
        packing = in_parallel(1.6 * left / cpu.l3_bandwidth, count, options)
        # With few rows it is far slower than the direct product, so for open sizes only a measurement may choose it.
        doubt = 1.15 if layer.is_open else 1
        return doubt * (packing + in_parallel(products + sums + rereads + weights, blocks * pairs, options))

    def write(self, product: Product) -> None:
        code, cpu, layer = product.site.code, product.site.cpu, product.layer
        lanes, width, rows = cpu.lanes, self.vectors * cpu.lanes, self.rows
        run, pairs = layer.depth // (2 * self.chunks), layer.columns // (2 * width)
        x, count = product.sources(0)[0].at(0), dims.ceildiv(product.rows, 2 * rows)
        blocks = dims.ceildiv(count, self.tiles)

        def pack(weights: Array) -> Array:
            assert product.arrange
            matrix = product.arrange(weights).reshape(layer.columns, layer.depth).T
            return in_panels(matrix, width).reshape(pairs, 2, self.chunks, 2, run, width).transpose(0, 2, 3, 1, 4, 5)

        weights = code.packed([pairs, self.chunks, 4, run * width], "float32", pack, product.weights)
        left = code.temporary([blocks, self.chunks, 7, self.tiles, rows, run], "float32")
        for number in code.parallel(count):
            block, tile = code.index(number // self.tiles), code.index(number % self.tiles)
            for row, chunk in code.grid(rows, self.chunks):
                first = code.let((number * rows + row) * 2)
                for k, n in vectors(code, run, lanes):
                    quadrants = [
                        code.let(
                            select(first + i < product.rows, x.vector([first + i, (2 * chunk + j) * run + k], n), 0.0)
                        )
                        for i, j in np.ndindex(2, 2)
                    ]
                    for term, signs in enumerate(LEFT):
                        left[block, chunk, term, tile, row, k] = _signed_sum(signs, quadrants)

        right = code.scratch([run, width], "float32")
        sums = code.scratch([7, self.tiles * rows, width], "float32")
        share = -(-4 * width // (7 * self.tiles))
        # Each right factor is a quadrant plus -1, 0 or 1 times another.
        added = code.table(np.array([signs.index(1) for signs in RIGHT]))
        others = [max(q for q, sign in enumerate(signs) if sign == min(filter(None, signs))) for signs in RIGHT]
        second = code.table(np.array(others))
        factors = code.table(np.array([x[q] * (q != x.index(1)) for x, q in zip(RIGHT, others)], "float32"))

        def summer(source: Tensor, which: Int) -> Callable[[Int, int], Expr]:
            """Forms a vector of that right factor, and leaves it in `right`."""
            a, b = (source.at(code.let(table[which])).view([run, width]) for table in (added, second))
            factor = code.let(factors[which])

            def summed(step: Int, column: int) -> Expr:
                total = code.let(b.vector([step, column], lanes) * factor + a.vector([step, column], lanes))
                right[step, column] = total
                return total

            return summed

        def multiply(operand: Tensor, source: Tensor, chunk: Int, which: Int, tile: Int, is_first: bool) -> None:
            registers, partial = RegisterTile(code, cpu, rows, width), sums.at(which, tile * rows).view([rows, width])
            with code.when(chunk == 0):
                registers.fill()
            with code.otherwise():
                registers.fill(lambda *cell: partial.vector(cell, lanes))
            weights_ahead = prefetcher(
                code, source.view([0], None, source.size + (which * self.tiles + tile) * (run * share)), share
            )
            rows_ahead = prefetcher(code, operand.view([0], None, operand.size), rows)
            registers.accumulate(
                [operand.at(row) for row in range(rows)],
                summer(source, which) if is_first else right,
                run,
                [weights_ahead, rows_ahead],
            )
            registers.copy_to(partial)

        for block, pair in code.parallel_grid(blocks, pairs):
            tiles = piece_length(code, count, block, self.tiles)
            with code.outlined():
                for chunk, which in code.grid(self.chunks, 7):
                    if cpu.multiplies_by_lane:  # the rows' vectors leave no registers to form sums in
                        summed = summer(weights.at(pair, chunk), which)
                        for step in code.loop(run):
                            for start in range(0, width, lanes):
                                summed(step, start)
                    else:  # the first tile forms the sum of the weights as it multiplies, and leaves it for the others
                        multiply(left.at(block, chunk, which, 0), weights.at(pair, chunk), chunk, which, 0, True)
                    for tile in code.loop(0 if cpu.multiplies_by_lane else 1, tiles):
                        multiply(left.at(block, chunk, which, tile), weights.at(pair, chunk), chunk, which, tile, False)

            for row, column in code.grid(tiles * rows, self.vectors):
                first = code.let((block * (self.tiles * rows) + row) * 2)
                products = [code.let(sums.vector([which, row, column * lanes], lanes)) for which in range(7)]
                for (i, j), terms in zip(np.ndindex(2, 2), RESULT):
                    at = (0, first + i, (2 * pair + j) * width + column * lanes)
                    with code.when(first + i < product.rows):
                        product.store(*at, code.let(_signed_sum(terms, products)))
                    product.site.prefetch_for_store(*product.position(0, at[1] + 8, at[2]))
