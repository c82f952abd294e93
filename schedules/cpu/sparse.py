"""Layers that skip the zeros which a ReLU leaves in their input.

Each row's other elements are listed first. A row then multiplies only those rows of the weights, which come from the L1
cache, since one row alone cannot keep them in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.kernel import Expr, lift, unravel
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.costs import in_parallel, spilled_share, streaming_cycles
from opsetc.schedules.cpu.direct import ProductAlgorithm
from opsetc.schedules.cpu.instructions import can_compress, compress
from opsetc.schedules.cpu.loops import piece_length
from opsetc.schedules.cpu.operands import float_operands
from opsetc.schedules.cpu.register_tile import CACHE_LINE, RegisterTile, micro_kernel_for
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.long_products import LONGEST_PLAIN_DEPTH
from opsetc.schedules.options import Options

LATE_PIXELS = 100  # a layer with so few is in the last stage of a network, where few features fire


@dataclass(frozen=True)
class Sparse(ProductAlgorithm):
    algorithm = "sparse"
    depends_on_data = True
    vectors: int  # of sums, for one row
    rows: int  # in a block
    chunks: int  # of the channels. One tap of one chunk is a piece, whose weights stay in the L1 cache.
    splits: int  # tasks that share the panels of one block

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        for vectors, piece, most in itertools.product((8, 12), (16, 24, 32), (64, 112, 256)):
            run = piece * 1024 // (4 * vectors * options.cpu.lanes)
            channels = layer.channels[0]
            chunks = next((n for n in range(-(-channels // run), channels) if channels % (16 * n) == 0), 1)
            blocks = -(-layer.rows // most)
            for count, splits in ((dims.round_up(blocks, options.threads), 1), (blocks, options.threads)):
                yield cls(vectors, -(-layer.rows // int(count)), chunks, splits)

    def fits(self, layer: Layer, options: Options) -> bool:
        cpu = options.cpu
        is_single = layer.groups == len(layer.channels) == 1
        is_plain = layer.has_float_weights and not layer.is_strided and can_compress(cpu)
        divides = (
            layer.channels[0] % (cpu.lanes * self.chunks) == 0
            and layer.columns % (self.vectors * cpu.lanes * self.splits) == 0
        )
        is_small = (
            self.vectors + 2 <= cpu.registers
            and self.rows <= 1024
            and layer.channels[0] // self.chunks + self.chunks * layer.taps <= LONGEST_PLAIN_DEPTH
        )
        return layer.is_rectified and is_single and is_plain and divides and is_small

    def cycles(self, layer: Layer, options: Options) -> float:
        cpu, costs, blocks = options.cpu, options.cpu.costs, -(-layer.rows // self.rows)
        panel_count, right = layer.columns // (self.vectors * cpu.lanes), 4 * layer.depth * layer.columns
        density = costs.late_density if layer.rows <= LATE_PIXELS else costs.density
        density = density if layer.taps == 1 else costs.window_density
        steps = density * layer.depth * ((self.vectors + 2) / cpu.loads_a_cycle + costs.sparse_step)
        compute = (
            layer.rows * panel_count * (steps + self.chunks * layer.taps * (2 * self.vectors + costs.misprediction))
        )
        listing = costs.list_element * layer.rows * layer.depth * self.splits
        lists = self.rows * (8 * density * layer.depth + 4 * self.vectors * cpu.lanes)
        weights = blocks * right / costs.l2_bandwidth + streaming_cycles(options, right, blocks, lists, compute)
        spilled = 1 + costs.sparse_spill * spilled_share(options, lists)
        return in_parallel(spilled * compute + listing + weights, blocks * self.splits, options)

    def write(self, product: Product) -> None:
        code, cpu, depth = product.site.code, product.site.cpu, product.layer.depth
        taps, kernel = product.layer.taps, [axis.kernel for axis in product.axes]
        lanes, width, pieces = cpu.lanes, self.vectors * cpu.lanes, self.chunks * taps
        run, padded = depth // pieces, [i for i, axis in enumerate(product.axes) if axis.is_padded]
        micro_kernel = micro_kernel_for(cpu, product.layer.dtype)
        operands, (source,) = float_operands(product, width, micro_kernel, self.chunks), product.sources(0)
        weights = operands.weights.at(0)
        share = int(weights.shape[0]) // self.splits
        extents = [source.shape[0], *(axis.count for axis in product.axes)]
        values, offsets = (code.scratch([self.rows * depth + lanes], dtype) for dtype in ("float32", "int32"))
        ends = code.scratch([pieces * self.rows + 1], "int32")
        partial = code.scratch([self.rows, width], "float32")
        places = code.table(np.arange(run, dtype="int32") * np.int32(width))

        def list_elements(first: Int, height: Int) -> None:
            count = code.variable(0)
            ends[0] = 0
            for piece, row in code.grid(pieces, height):
                chunk, *tap = map(code.index, unravel(piece, [self.chunks, *kernel]))
                batch, *position = unravel(code.index(first + row), extents)
                pixel = [code.index(axis.source(*at)) for axis, *at in zip(product.axes, position, tap)]
                start = code.index(source.offset([batch, *pixel, chunk * run]))
                with code.when(is_inside(pixel, source.shape[1:], padded)) if padded else nullcontext():
                    for k in code.loop(run // lanes):
                        elements = code.let(source.load(start + k * lanes, lanes))
                        code.prefetch(source, start + k * lanes + run)
                        lists, kept = compress(code, cpu, elements != 0, [elements, places.vector(k * lanes, lanes)])
                        values[count], offsets[count] = lists
                        count.set(count + kept)
                ends[piece * height + row + 1] = count.astype("int32")

        def multiply(first: Int, height: Int, panel: Int) -> None:
            bits = operands.packed.format.bits if operands.packed else 32
            lines = -(-bits * run * width // (8 * CACHE_LINE * self.rows))
            for piece, row in code.grid(pieces, height):
                chunk, tap = map(code.index, unravel(piece, [self.chunks, taps]))
                right = upcoming = weights.at(panel, chunk).view([taps, run, width]).at(tap)
                ahead: Int = right.size
                if packed := operands.packed:
                    with code.when(lift(row + tap == 0)):
                        operands.unpack(0, panel, chunk, width)
                    upcoming = packed.words.at(0, (panel + 1) * self.vectors)
                    ahead = piece * (run * width // packed.per_word)
                tile = RegisterTile(code, cpu, 1, width, micro_kernel)
                for line in range(lines):
                    code.prefetch(upcoming, ahead + (row * lines + line) * (CACHE_LINE // item_size(upcoming.dtype)))
                tile.fill()
                with code.when(piece == pieces - 1):
                    for column in tile.starts:
                        product.site.prefetch_for_store(*product.position(0, first + row + 2, panel * width + column))
                begin, end = (code.let(ends[piece * height + row + i].astype("int64")) for i in (0, 1))

                def vector_of_weights(step: Int, column: int) -> Expr:
                    return right.load(offsets[begin + step].astype("int64") + column, lanes)  # noqa: B023

                tile.accumulate([values.view([0], None, begin)], vector_of_weights, end - begin)
                with code.when(piece != 0):  # only now, so that no running total is longer than a piece
                    tile.fill(lambda _, column: tile[0, column] + partial.vector([row, column], lanes))  # noqa: B023
                with code.when(piece == pieces - 1):
                    for column in tile.starts:
                        product.store(0, first + row, panel * width + column, tile[0, column])
                with code.otherwise():
                    tile.copy_to(partial.view([1, width], None, row * width))

        for split, block in code.parallel_grid(self.splits, dims.ceildiv(product.rows, self.rows)):
            first, height = code.index(block * self.rows), piece_length(code, product.rows, block, self.rows)
            with code.outlined():
                list_elements(first, height)
            for panel in code.loop(split * share, (split + 1) * share):
                with code.outlined():
                    multiply(first, height, panel)
