"""Products in f32 that pass the peak of the multiply-add units, on CPUs that have adders beside those.

A block's rows are first copied and scaled to the size of the weights (`paired_scales`), each row on its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Value
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift, maths, select
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.cpu.direct import Direct
from opsetc.schedules.cpu.direct_kernel import DirectKernel, RowsOf
from opsetc.schedules.cpu.loops import vectors, widened
from opsetc.schedules.cpu.operands import Operands, float_operands, in_chunks
from opsetc.schedules.cpu.paired_scales import Scales, inverse, scales_of
from opsetc.schedules.cpu.register_tile import PairedTile, micro_kernel_for, pair_count
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.targets.instructions import MicroKernel

# The worst row has two loud inputs in one pair. Its error grows with the root of the depth, and of a chunk's.
DEEPEST, DEEPEST_CHUNK = 8192, 768
SHALLOWEST = 16
FEWEST_ROWS = 8  # fewer wait for their weights, and not for arithmetic
ROW_SIZE = 0.5  # the root mean square of a scaled row. Inputs are more peaked than weights, so they get less.


def may_be_paired(layer: Layer, options: Options) -> bool:
    """Whatever the weights hold."""
    is_plain = layer.has_float_weights and layer.dtype == "float32" and not layer.is_strided
    has_rows = layer.is_dynamic or layer.rows >= FEWEST_ROWS
    return options.cpu.spare_adders and is_plain and has_rows and SHALLOWEST <= layer.depth <= DEEPEST


@dataclass(frozen=True)
class Paired(Direct):
    algorithm = "paired"
    copies_rows: ClassVar[bool] = True

    @classmethod
    def micro_kernel(cls, layer: Layer, options: Options) -> MicroKernel:
        return micro_kernel_for(options.cpu, layer.dtype).paired()

    @classmethod
    def suits(cls, layer: Layer, options: Options) -> bool:
        return layer.suits_pairs

    @classmethod
    def chunk_counts(cls, layer: Layer, width: int, options: Options) -> list[int]:
        return cls.chunks_within(layer, (options.cpu.l1_bytes / (4 * width), DEEPEST_CHUNK // 2))

    def fits(self, layer: Layer, options: Options) -> bool:
        return SHALLOWEST <= layer.depth // self.chunks <= DEEPEST_CHUNK and super().fits(layer, options)

    def extra_cycles(self, layer: Layer, all_vectors: int, options: Options) -> float:
        costs, run = options.cpu.costs, _merged_taps(layer, self.chunks) * layer.channels[0] // self.chunks
        copying = costs.pair_row + layer.depth / run * (
            costs.pair_run + costs.pair_vector * -(-run // options.cpu.lanes)
        )
        copying += (self.splits > 1) * 4 * layer.depth / costs.l3_bandwidth  # another core has written the rows
        is_from_l2 = 4 * layer.depth * self.vectors * options.cpu.lanes > self.chunks * options.cpu.l1_bytes
        reading = is_from_l2 * costs.pair_l2_read * layer.depth * all_vectors
        return self.rows * (self.splits * copying + costs.pair_result * all_vectors) + reading

    def operands(self, product: Product, width: int, stays_in_cache: bool) -> Operands:
        micro_kernel = self.micro_kernel(product.layer, product.site.options)
        if not product.layer.weight_format:
            return float_operands(product, width, micro_kernel, self.chunks, prepare=_scaled_weights(product))
        layer, lanes = product.layer, product.site.cpu.lanes
        by_channel = _table(product, [layer.groups, layer.taps, sum(layer.channels)], lambda x: inverse(x.channels))
        by_column = _by_columns(product, width, lambda x, weights: inverse(x.columns))

        def scale(group: Int, tap: Int, channel: Int, column: Int, weights: Expr) -> Expr:
            return weights * by_channel[group, tap, channel] * by_column.vector([group, column], lanes)

        return float_operands(product, width, micro_kernel, self.chunks, stays_in_cache, scale=scale)

    def kernel(self, product: Product, is_in_chain: bool = False) -> DirectKernel:
        return _Kernel(product, self, is_in_chain)


def _merged_taps(layer: Layer, chunks: int) -> int:
    """How many taps of the last axis lie side by side in memory, and are copied as one run."""
    last = layer.axes[-1]
    is_dense = layer.groups == len(layer.channels) == chunks == last.dilation == 1 and not last.is_padded
    return last.kernel if is_dense else 1


def _scales(product: Product, weights: Value) -> Scales:
    scales = scales_of(weights, product)
    assert scales
    return scales


def _scaled_weights(product: Product) -> Callable[[Value], Array]:
    return lambda weights: _scales(product, weights).apply(product.by_taps(weights.array()))


def _table(product: Product, shape: list[int], make: Callable[[Scales], Array]) -> Tensor:
    def pack(weights: Value) -> Array:
        return make(_scales(product, weights)).reshape(shape)

    return product.site.code.packed_value(shape, "float32", pack, product.site.anchor.inputs[1])


def _by_columns(product: Product, width: int, make: Callable[[Scales, Value], Array]) -> Tensor:
    """[groups, columns], with zeros up to whole panels."""
    layer = product.layer

    def pack(weights: Value) -> Array:
        rows = make(_scales(product, weights), weights).reshape(layer.groups, layer.columns)
        return np.pad(rows.astype("float32"), [(0, 0), (0, -layer.columns % width)])

    shape = [layer.groups, layer.columns + -layer.columns % width]
    return product.site.code.packed_value(shape, "float32", pack, product.site.anchor.inputs[1])


class _Kernel(DirectKernel):
    def __init__(self, product: Product, choice: Paired, is_in_chain: bool) -> None:
        super().__init__(product, choice, is_in_chain=is_in_chain)
        code, layer, lanes = self.code, product.layer, self.cpu.lanes
        self.steps = steps = layer.depth // self.chunks
        self.pairs = pairs = pair_count(steps)
        pitch = -(-steps // lanes) * lanes + lanes * (steps % 256 == 0)  # rows 1 KB apart would share cache sets
        self.copies = code.scratch([choice.tiles + 1, self.chunks, choice.rows, pitch], "float32")
        self.row_scales, self.row_terms = (code.scratch([choice.tiles, choice.rows], "float32") for _ in range(2))
        self.is_finite = code.scratch([choice.tiles], "uint8")

        def by_chunks(array: Array) -> Array:
            return in_chunks(array, layer.channels, self.chunks)

        def column_terms(scales: Scales, weights: Value) -> Array:
            first, second, _ = np.split(by_chunks(_scaled_weights(product)(weights)), [pairs, 2 * pairs], 2)
            return np.asarray(-np.einsum("gckn,gckn->gcn", first, second).sum(1, "float64"))

        self.channel_scales = _table(product, [layer.groups, self.chunks, steps], lambda x: by_chunks(x.channels))
        self.column_scales = _by_columns(product, self.width, lambda x, weights: x.columns)
        self.column_terms = _by_columns(product, self.width, column_terms)

    def block(self, group: Int, tiles: Int, rows_of: RowsOf, first: Int, end: Int) -> None:
        code = self.code
        with code.outlined():
            for tile in code.loop(tiles):
                for row in code.loop(self.choice.rows):
                    self.row_scales[tile, row] = self._copy_row(group, code.index(rows_of(tile)(row)), tile, row)
                self._scale_rows(tile)
        super().block(group, tiles, rows_of, first, end)

    def _copy_row(self, group: Int, number: Int, tile: Int, row: Int) -> Expr:
        """Gives the sum of its squares."""
        code, axes, lanes = self.code, self.product.axes, self.cpu.lanes
        sources, merged = self.product.sources(group), _merged_taps(self.product.layer, self.chunks)
        kernel = [*(axis.kernel for axis in axes[:-1]), axes[-1].kernel // merged]
        image, *position = self._position(number)
        padded = [i for i, axis in enumerate(axes) if axis.is_padded]
        squares = code.variable(const(0, "float32", lanes))
        for chunk in code.loop(self.chunks):
            copy, scales, done = self.copies.at(tile, chunk, row), self.channel_scales.at(group, chunk), 0
            for source, channels in zip(sources, map(int, self.operands.runs)):
                run = merged * channels
                for taps in code.grid(*kernel):
                    pixel = [code.index(axis.source(i, tap)) for axis, i, tap in zip(axes, position, taps)]
                    inputs = source.view([run], None, code.index(source.offset([image, *pixel, chunk * channels])))
                    if padded:
                        zeros = code.table(np.zeros(run, "float32"))
                        inputs = code.either(is_inside(pixel, source.shape[1:], padded), inputs, zeros)
                    first = code.index(done + dot(taps, contiguous_strides(kernel)) * run)
                    for start, count in vectors(code, run, lanes):
                        value = code.let(inputs.vector(start, count) * scales.vector(first + start, count))
                        copy[first + start] = value
                        squares.set(widened(value, lanes) * widened(value, lanes) + squares)
                done += math.prod(kernel) * run
        return maths.across_lanes(squares, operator.add)

    def _multiply_row(self, tile: Int, row: Int, factor: Expr) -> Iterator[Expr]:
        for chunk in self.code.loop(self.chunks):
            copy = self.copies.at(tile, chunk, row)
            for start, count in vectors(self.code, self.steps, self.cpu.lanes):
                copy[start] = value = self.code.let(copy.vector(start, count) * factor)
                yield widened(value, self.cpu.lanes)

    def _scale_rows(self, tile: Int) -> None:
        """From the sums of their squares, which `row_scales` holds until then."""
        code, lanes = self.code, self.cpu.lanes
        size = ROW_SIZE * math.sqrt(self.product.layer.depth)
        self.is_finite[tile] = 1
        for row in code.loop(self.choice.rows):
            total, undo = code.variable(self.row_scales[tile, row]), code.variable(1 / size)
            with code.when(~((total > 2.0**-100) & (total < 2.0**100))):  # the squares have left the range of f32
                factor, squares = (
                    code.let(select(total < 1.0, 2.0**80, 2.0**-80)),
                    code.variable(const(0, "float32", lanes)),
                )
                for value in self._multiply_row(tile, row, factor):
                    squares.set(value * value + squares)
                total.set(maths.across_lanes(squares, operator.add))
                undo.set(undo / factor)
                with code.when(~(total < math.inf)):
                    self.is_finite[tile] = 0
                    total.set(size * size)
            products = code.variable(const(0, "float32", lanes))
            for chunk in code.loop(self.chunks):
                copy = self.copies.at(tile, chunk, row)
                for start, count in vectors(code, self.pairs, lanes):
                    both = copy.vector(start, lanes) * copy.vector(self.pairs + start, lanes)
                    products.set(widened(both.shuffle(range(count)), lanes) + products)
            norm = code.let(maths.sqrt(total))
            ratio = code.let(size / (norm + 2.0**-100))
            for _ in self._multiply_row(tile, row, ratio):
                pass
            self.row_scales[tile, row] = norm * undo
            self.row_terms[tile, row] = maths.across_lanes(products, operator.add) * ratio * ratio

    def _tile(self, group: Int, rows_of: RowsOf, number: Int, panel: Int, columns: Int, chunk: Int) -> None:
        """A tile with a row that is not finite takes plain steps, so that an infinity keeps its sign."""
        code, lanes, micro_kernel = self.code, self.cpu.lanes, self.operands.micro_kernel
        assert isinstance(columns, int)
        tile, row_of = PairedTile(code, self.cpu, self.choice.rows, columns, micro_kernel), rows_of(number)
        partial, is_last = self.partial.at(number if self.chunks > 1 else 0), lift(chunk == self.chunks - 1)
        with code.when(is_last):
            self._prefetch_for_stores(tile, group, row_of, panel)

        def of_columns(table: Tensor, column: Int) -> Expr:
            return table.vector([group, panel * self.width + column], lanes)

        tile.takes_pairs = code.let(self.is_finite[number] != 0)
        with code.when(tile.takes_pairs & (chunk == 0)):
            tile.fill(lambda row, column: of_columns(self.column_terms, column) - self.row_terms[number, row])
        with code.otherwise():
            tile.fill()
        left = [self.copies.at(number, chunk, row) for row in range(tile.rows)]
        hooks = self._prefetchers(left[0], (group, panel, chunk), number, 0)
        tile.accumulate(left, self.operands.weights.at(group, panel, chunk), self.steps, hooks)
        with code.when(chunk != 0):  # only now, so that no running total is longer than a chunk
            tile.fill(lambda *cell: tile[cell] + partial.vector(cell, lanes))
        with code.when(is_last):
            tile.fill(lambda row, at: tile[row, at] * of_columns(self.column_scales, at) * self.row_scales[number, row])
        self._finish_tile(tile, partial, group, row_of, panel, columns, is_last)
