"""The loops of a direct product: blocks of register tiles, their taps, and their epilogues."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeAlias, cast

import numpy as np

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.kernel import Expr, Tensor, lift, maths, select, unravel
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.cpu.block_scaling import multiply_in_floats, trailing_words
from opsetc.schedules.cpu.long_sums import LongSums
from opsetc.schedules.cpu.loops import smaller, tile_rows, vectors
from opsetc.schedules.cpu.register_tile import (
    CACHE_LINE,
    STEPS_A_LOAD,
    MatrixTile,
    PairedTile,
    Prefetcher,
    RegisterTile,
    hidden_count,
    panels,
    prefetcher,
)
from opsetc.schedules.layer import Product, is_unit
from opsetc.schedules.long_products import may_be_long
from opsetc.schedules.patterns import FEW_CHANNELS

if TYPE_CHECKING:
    from opsetc.schedules.cpu.direct import Direct

CHEAP_EPILOGUE = 12  # up to this cost it is unrolled over the register tile; a dearer one loops over the tile's rows
BYTES_AHEAD = 16384  # how far a stream's prefetch leads: several pages, whose ends stop the processor's own

RowsOf: TypeAlias = Callable[[Int], Callable[[Int], Int]]  # (tile)(row of the tile): the row of the product


class DirectKernel:
    def __init__(
        self, product: Product, choice: Direct, has_scattered_rows: bool = False, is_in_chain: bool = False
    ) -> None:
        self.product, self.choice, self.code, self.cpu = product, choice, product.site.code, product.site.cpu
        self.width = choice.vectors * self.cpu.lanes
        self.panel_count = dims.ceildiv(product.columns, self.width)
        self.operands = operands = choice.operands(product, self.width, stays_in_cache=is_in_chain)
        self.chunks = int(operands.weights.shape[2])
        self._unrolls_epilogue = not has_scattered_rows  # such a kernel seldom runs, so it should compile quickly
        self.is_linear = not has_scattered_rows and choice.uses_lines(product.layer, self.cpu)
        dtype = "float32" if operands.is_scaled else operands.micro_kernel.sums
        self.partial = self.code.scratch([choice.tiles if self.chunks > 1 else 1, choice.rows, self.width], dtype)
        self.depth = product.layer.taps * sum(source.shape[-1] for source in product.sources(0))
        is_one_total = not (product.layer.is_integer or operands.is_scaled or operands.micro_kernel.is_paired)
        is_long = is_one_total and may_be_long(self.depth)
        self.totals = self.code.scratch(self.partial.shape, dtype) if is_long else None
        self.converted = None
        if operands.convert:
            shape = [choice.tiles, self.chunks, choice.rows, operands.runs[0]]
            self.converted = self.code.scratch(shape, operands.micro_kernel.left)

        self._streams = False

    def for_single_rows(self) -> Self:
        """On the same weights, which then stream from memory."""
        single = copy.copy(self)
        single.choice, single._streams = replace(self.choice, rows=1, tiles=1), True
        return single

    def block(self, group: Int, tiles: Int, rows_of: RowsOf, first: Int, end: Int) -> None:
        """Take `tiles` tiles through the panels from `first` up to `end`."""
        if self.converted:
            self._convert_rows(group, tiles, rows_of)
        sharers = tiles if self.product.layer.is_dynamic else self.choice.tiles
        self._share = self.code.index((sharers + (self.operands.weights.shape[-1] - 1)) // sharers)
        for panel, columns in panels(self.code, first, end, self.product.columns, self.width):
            for chunk in self.code.loop(self.chunks):
                self.operands.unpack(group, panel, chunk, columns)
                for tile in self.code.loop(tiles):
                    self._tile(group, rows_of, tile, panel, columns, chunk)
            if self.choice.overlaps:
                row_of = rows_of(tiles - 1)
                for row in self.code.loop(self.choice.rows):
                    self._store_row(self.partial.at(0), group, row_of, panel, columns, row)

    def rows(self, first: Int, count: Int, line: int) -> None:
        """All columns of `count` rows from `first` on. Both are multiples of `line`, which is at least a tile."""
        code, height = self.code, self.choice.rows
        first, count = code.index(first), code.index(count)
        length = line if self.is_linear and len(self.product.axes) > 1 else count
        for number in code.loop(count // line if length is line else 1):
            start = code.index(first + number * length)
            tiles = code.index((length + (height - 1)) // height)
            # Small weights stay in the L1 cache, and then going along the rows keeps the stores in order.
            is_small = 4 * self.product.layer.depth * self.product.layer.columns <= self.cpu.l1_bytes
            step = self.choice.tiles if self.choice.copies_rows or self.converted or self.chunks > 1 else tiles
            step = min(2, self.choice.tiles) if is_small else step
            for block in code.loop((tiles + (step - 1)) // step if step is not tiles else 1):

                def rows_of(tile: Int) -> Callable[[Int], Int]:
                    return tile_rows(code, block * step + tile, height, start, start + length, is_tall=True)  # noqa: B023

                self.block(0, code.index(smaller(tiles - block * step, step)), rows_of, 0, self.panel_count)

    def _convert_rows(self, group: Int, tiles: Int, rows_of: RowsOf) -> None:
        assert self.converted and self.operands.convert
        code, (source,) = self.code, self.operands.sources(group)
        with code.outlined():
            for tile, row in code.grid(tiles, self.choice.rows):
                image, *position = self._position(rows_of(tile)(row))
                pixel = source.at(image, *(axis.source(i, 0) for axis, i in zip(self.product.axes, position)))
                self.operands.convert(group, pixel, self.converted.at(tile).transposed([1, 0, 2]).at(row))

    def _position(self, row: Int) -> list[Int]:
        """The image, and the output along each axis."""
        extents = [self.product.sources(0)[0].shape[0], *(axis.count for axis in self.product.axes)]
        return [self.code.index(i) for i in unravel(self.code.index(row), extents)]

    def _tile(self, group: Int, rows_of: RowsOf, number: Int, panel: Int, columns: Int, chunk: Int) -> None:
        code, operands, lanes = self.code, self.operands, self.cpu.lanes
        row_of = rows_of(number)
        micro_kernel, width = operands.micro_kernel, columns if isinstance(columns, int) else self.width
        kind = MatrixTile if micro_kernel.rows > 1 else PairedTile if micro_kernel.is_paired else RegisterTile
        tile = kind(code, self.cpu, self.choice.rows, width, micro_kernel)
        slot = number if self.chunks > 1 else 0
        partial = self.partial.at(slot)
        is_last = lift(chunk == self.chunks - 1)
        with code.when(is_last):
            self._prefetch_for_stores(tile, group, row_of, panel)

        start = operands.start
        if operands.is_scaled:
            with code.when(chunk == 0):
                for cell in tile.cells():
                    partial[cell] = lift(0.0).broadcast(lanes)
        else:
            with code.when(chunk == 0):
                tile.fill((lambda row, column: start.vector([group, panel, column], lanes)) if start else None)
            with code.otherwise():
                tile.fill(lambda *cell: partial.vector(cell, lanes))

        weights = operands.weights.at(group, panel, chunk)
        long_sums = self.totals and LongSums(tile, self.totals.at(slot), self.depth, chunk * weights.shape[0])
        previous = rows_of(number - 1) if self.choice.overlaps else row_of
        store_previous = functools.partial(self._store_row, partial, group, previous, panel, columns)
        for left, first, steps, spacing in self._runs(group, row_of, number, chunk):
            right = weights.view([steps, weights.shape[1]], [spacing * weights.shape[1], 1], first * weights.shape[1])
            if operands.is_scaled:
                steps -= trailing_words(micro_kernel)
                self._start_block(tile, left, right, steps)
            hooks = self._prefetchers(left[0], (group, panel, chunk), number, first)
            if self.choice.overlaps:
                hooks.append(self._storing_previous(store_previous, number, first))
            (long_sums or tile).accumulate(left, right, steps, hooks)
            if operands.is_scaled:
                self._add_scaled(tile, partial, left, right)
        tile.finish()
        if long_sums:
            long_sums.finish(is_last)
        if self.choice.overlaps:
            tile.copy_to(partial)
        else:
            self._finish_tile(tile, partial, group, row_of, panel, columns, is_last)

    def _prefetch_for_stores(self, tile: RegisterTile, group: Int, row_of: Callable[[Int], Int], panel: Int) -> None:
        site = self.product.site
        line = CACHE_LINE // item_size(site.outputs[0].dtype)
        lines = -(-len(tile.starts) * self.cpu.lanes // line)
        for row, i in self.code.grid(tile.rows, lines, unroll=self._unrolls_epilogue):
            site.prefetch_for_store(*self.product.position(group, row_of(row), panel * self.width + i * line))

    def _finish_tile(
        self,
        tile: RegisterTile,
        partial: Tensor,
        group: Int,
        row_of: Callable[[Int], Int],
        panel: Int,
        columns: Int,
        is_last: Expr,
    ) -> None:
        """Keep the sums for the next chunk, or after the last one store the results."""
        code, site, operands = self.code, self.product.site, self.operands
        is_unrolled = self._unrolls_epilogue and site.epilogue_cost <= CHEAP_EPILOGUE and isinstance(columns, int)
        sums = tile.sums if is_unrolled and not operands.is_scaled else partial
        if not operands.is_scaled:
            with code.when(~is_last | (not is_unrolled)):
                tile.copy_to(partial)
        with code.when(is_last):
            if operands.is_scaled:
                self._recompute_what_is_not_finite(partial, group, row_of, panel)
            for row in code.loop(tile.rows, unroll=is_unrolled):
                self._store_row(sums, group, row_of, panel, columns, row)

    def _store_row(
        self, sums: Tensor, group: Int, row_of: Callable[[Int], Int], panel: Int, columns: Int, row: Int
    ) -> None:
        at = self.code.index(row_of(row))
        for column, count in vectors(self.code, columns, self.cpu.lanes, unroll=True):
            self.product.store(group, at, panel * self.width + column, sums.vector([row, column], count))

    def _storing_previous(self, store_row: Callable[[Int], None], tile: Int, first: Int) -> Prefetcher:
        """For `accumulate`, from the step `first` on: stores the previous tile's rows, spread over this one's steps."""
        code, rows = self.code, self.choice.rows
        spacing = 1 << (int(self.operands.weights.shape[3]) // rows).bit_length() - 1
        end = code.let(select(lift(tile > 0), rows * spacing, 0))

        def each_step(offset: Int, count: int) -> None:
            step = code.let(first + offset)
            with code.when((step < end) & (step % spacing == 0)):
                store_row(step // spacing)

        return each_step

    def _runs(
        self, group: Int, row_of: Callable[[Int], Int], tile: Int, chunk: Int
    ) -> Iterator[tuple[list[Tensor], Int, Dim, Dim]]:
        """For each source and tap: the rows' channels, and the first, the number and the spacing of the steps."""
        code, axes, operands = self.code, self.product.axes, self.operands
        sources, kernel = operands.sources(group), [axis.kernel for axis in axes]
        if self.converted:
            rows = [self.converted.at(tile, chunk, row) for row in range(self.choice.rows)]
            yield rows, 0, operands.runs[0] // operands.micro_kernel.depth, 1
            return
        if self.is_linear:
            *line, along = self._position(row_of(0))
            pixels = [[*line, along + row] for row in range(self.choice.rows)]
        else:
            pixels = [self._position(row_of(row)) for row in range(self.choice.rows)]
        corners = [[n, *(axis.source(i, 0) for axis, i in zip(axes, position))] for n, *position in pixels]
        padded = [i for i, axis in enumerate(axes) if axis.is_padded]
        if self._takes_taps_as_lanes(sources):
            yield from self._runs_of_taps(sources[0], corners)
            return
        # Integer zeros add nothing, so a tap that lies in the padding for the whole tile can be left out.
        skips_padding = padded and self.product.layer.is_integer and not (operands.fill or self.choice.overlaps)
        done: Dim = 0
        for source, run in zip(sources, operands.runs):
            steps = run // operands.micro_kernel.depth
            starts = [code.index(source.offset([*corner, chunk * run])) for corner in corners]
            for taps in self._short_loops(kernel, steps):
                reach = [tap * axis.dilation for tap, axis in zip(taps, axes)]
                shift = code.index(dot(reach, source.strides[1:]))
                left = [source.view([run], source.strides[-1:], start + shift) for start in starts]
                if padded:
                    outside = code.table(
                        np.full((int(run) - 1) * int(cast(Dim, source.strides[-1])) + 1, operands.fill, source.dtype)
                    )
                    inside = [
                        code.let(is_inside([a + b for a, b in zip(x[1:], reach)], source.shape[1:], padded))
                        for x in corners
                    ]
                    left = [code.either(test, row, outside) for test, row in zip(inside, left)]
                first = code.index(dot(taps, contiguous_strides(kernel)) * steps + done)
                with code.when(functools.reduce(operator.or_, inside)) if skips_padding else nullcontext():
                    yield left, first, steps, 1
            done += math.prod(kernel) * steps

    def _short_loops(self, extents: list[int], steps: Dim) -> Iterator[tuple[Int, ...]]:
        """Round a few steps of lanes, LLVM would unroll them, hoist their weights out of the tiles, and spill."""
        is_hidden = self.cpu.multiplies_by_lane and dims.certain(steps < STEPS_A_LOAD)
        return self.code.grid(*(hidden_count(self.code, n) if is_hidden and n > 1 else n for n in extents))

    def _takes_taps_as_lanes(self, sources: list[Tensor]) -> bool:
        """Whether a first layer has too few channels for a load of lanes, where a line of its window has more."""
        layer, source = self.product.layer, sources[0]
        is_plain = len(sources) == self.chunks == layer.axes[-1].dilation == 1 and not (layer.is_padded or self.totals)
        is_thin = layer.taps > 1 and isinstance(source.shape[-1], int) and source.shape[-1] <= FEW_CHANNELS
        is_adjacent = source.strides[-2:] == (source.shape[-1], 1) or is_unit(source.strides[-2])
        return self.cpu.multiplies_by_lane and is_plain and is_thin and is_adjacent

    def _runs_of_taps(self, source: Tensor, corners: list[list[Int]]) -> Iterator[tuple[list[Tensor], Int, Dim, Dim]]:
        """A run is a line of the window: of all channels if those are last, and otherwise of one."""
        code, (*outer, last), channels = self.code, self.product.axes, int(source.shape[-1])
        planes = 1 if is_unit(source.strides[-1]) else channels
        length, depth = last.kernel * channels // planes, self.operands.micro_kernel.depth
        starts = [code.index(source.offset([*corner, 0])) for corner in corners]
        for *taps, plane in self._short_loops([*(axis.kernel for axis in outer), planes], length // depth):
            reach = [*(tap * axis.dilation for tap, axis in zip(taps, outer)), 0, plane]
            shift = code.index(dot(reach, source.strides[1:]))
            line = dot(taps, contiguous_strides([axis.kernel for axis in outer]))
            first = code.index(line * (last.kernel * channels // depth) + plane)
            yield [source.view([length], None, start + shift) for start in starts], first, length // depth, planes

    def _prefetchers(self, left: Tensor, place: tuple[Int, Int, Int], tile: Int, first: Int) -> list[Prefetcher]:
        code, layer, weights, result = self.code, self.product.layer, self.operands.weights.at(*place), []
        if packed := self.operands.packed:
            # The next panel's strips follow these in memory, and all the chunks and tiles share in fetching them.
            (group, panel, chunk), share = place, -(-self.width // (packed.per_word * self.choice.tiles))
            done = ((chunk * self.choice.tiles + tile) * weights.shape[0] + first) * share
            upcoming = packed.words.at(group, (panel + 1) * self.choice.vectors).view([0], None, done)
            result.append(prefetcher(code, upcoming, share))
        elif self._streams:
            # A paired tile reads all parts of a chunk at once.
            ahead = max(
                BYTES_AHEAD // item_size(weights.dtype), int(weights.size) * self.operands.micro_kernel.is_paired
            )
            upcoming = weights.view([0], None, ahead + first * weights.shape[1])
            result.append(prefetcher(code, upcoming, weights.shape[1]))
        elif layer.weight_type and self.choice.tiles > 1 and 4 * layer.depth * layer.columns > self.cpu.l1_bytes:
            # Between them, the tiles of a block fetch the weights that come next, which follow these in memory.
            upcoming = weights.view([0], None, weights.size + (tile * weights.shape[0] + first) * self._share)
            usually = 0 if self.operands.micro_kernel.is_paired else int(weights.shape[1]) // 3
            result.append(prefetcher(code, upcoming, self._share, usually))
        is_matrix = len(layer.axes) == layer.taps == self.chunks == layer.axes[0].stride == 1 and not layer.is_strided
        is_large = layer.input_bytes > self.cpu.l2_bytes and layer.columns <= 4 * self.width
        if is_matrix and left.storage.kind != "scratch" and (ahead := self.choice.rows_ahead or 2 * is_large):
            # A tile walks its rows side by side, which the processor does not see as one stream.
            rows = self.choice.rows
            result.append(
                prefetcher(
                    code, left.view([0], None, ahead * rows * left.size), rows * self.operands.micro_kernel.depth
                )
            )
        return result

    def _start_block(self, tile: RegisterTile, left: list[Tensor], right: Tensor, steps: Dim) -> None:
        if not isinstance(tile, PairedTile):
            tile.fill()
            return
        terms, scales = ([x.vector(2 * word, 2).bitcast("int32") for x in left] for word in (steps, steps + 1))
        tile.takes_pairs = self.code.let(functools.reduce(operator.or_, scales) >= 0)
        with self.code.when(tile.takes_pairs):
            for (row, term), column in itertools.product(enumerate(terms), tile.starts):
                column_terms = right.vector([steps, 2 * column], 2 * self.cpu.lanes).bitcast("int32")
                tile.sums[row, column] = maths.wrapping(operator.add)(column_terms, term.broadcast(self.cpu.lanes))
        with self.code.otherwise():
            tile.fill()

    def _add_scaled(self, tile: RegisterTile, totals: Tensor, left: list[Tensor], right: Tensor) -> None:
        lanes, last = self.cpu.lanes, right.shape[0] - 1
        for row, source in enumerate(left):
            row_scale = source.vector(2 * last, 2).bitcast("float32")
            row_scale = self.code.let(maths.absolute(row_scale) if tile.micro_kernel.is_paired else row_scale)
            for column in tile.starts:
                scale = right.vector([last, 2 * column], 2 * lanes).bitcast("float32")
                totals[row, column] = tile[row, column].astype("float32") * scale * row_scale + totals.vector(
                    [row, column], lanes
                )

    def _recompute_what_is_not_finite(self, sums: Tensor, group: Int, row_of: Callable[[Int], Int], panel: Int) -> None:
        """Blocks of i16 make NaN of a whole row, where an infinity must keep its sign."""
        code, factors, weights = self.code, self.operands.channel_factors, self.operands.weights.at(group, panel)
        assert factors
        with code.when(maths.is_nan(functools.reduce(operator.add, [sums[i, 0] for i in range(self.choice.rows)]))):
            for row in code.loop(self.choice.rows):
                with code.when(maths.is_nan(sums[row, 0])):
                    (source,), at = self.product.sources(group), code.index(row_of(row))
                    multiply_in_floats(code, source, self.product.axes, at, factors.at(group), weights, sums.at(row))
