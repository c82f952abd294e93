"""Depthwise convolution, small groups and pooling: choosing their register tiles, and sharing out the work."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.windows import windows_of
from opsetc.schedules.choices import Algorithm, candidates, choose
from opsetc.schedules.cpu.loops import piece_length, smaller
from opsetc.schedules.cpu.sliding_kernel import SlidingKernel, Vectors, lane_kernel, taps_at_once, uses_of
from opsetc.schedules.layer import Layer
from opsetc.schedules.options import Options
from opsetc.schedules.products import convolution_product
from opsetc.schedules.site import Site
from opsetc.schedules.typical_sizes import typical

BLOCK_BYTES = 256  # of each pixel in a block of channels. With fewer, wide pixels use few sets of the cache (Zen 5).
PIECE = 256  # vectors of a long line in one task


@dataclass(frozen=True)
class Sliding(Algorithm[Layer]):
    algorithm = "depthwise"
    run: int  # vectors of outputs along a line that are in registers together
    lines: int = 1  # that are in registers together, and share the loads of their inputs
    block: int = 0  # vectors of channels that go through a strip of lines together; by default all

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        vectors = _vectors(layer, options)
        size, block = vectors.along(layer.axes[-1]), BLOCK_BYTES // (vectors.lanes * item_size(layer.dtype))
        for most, lines in itertools.product((2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20), (1, 2, 3, 4)):
            yield from (cls(-(-size // -(-size // most)), lines, n) for n in (0, block) if n < vectors.count)

    def fits(self, layer: Layer, options: Options) -> bool:
        *outer, axis = layer.axes
        taps, weights = taps_at_once(axis, layer.channels[0]), 1
        if self.lines > 1:
            if layer.is_dynamic and options.cpu.multiplies_by_lane:  # the lines' pointers and tests would be spilled
                return False
            # Vectors of several pixels gain more, since they would otherwise need a load for each multiply-add.
            most = options.cpu.costs.window_steps * min(_vectors(layer, options).pixels, 2)
            is_short = self.lines * self.run * layer.depth <= most
            if not (len(outer) == 1 and is_short and taps == axis.kernel and self.lines <= layer.sizes[0]):
                return False
            weights = min((self.lines - 1) * outer[0].stride // outer[0].dilation + 1, outer[0].kernel)
        widens = (micro_kernel := lane_kernel(layer.dtype, options.cpu)).left != micro_kernel.sums
        sums = self.lines * self.run * (3 if widens else 1)  # two each, and room for a long epilogue
        spares = 5 if options.cpu.multiplies_by_lane else 2  # there, constants need registers too
        return sums + weights * taps + spares <= options.cpu.registers

    def cycles(self, layer: Layer, options: Options) -> float:
        (*outer, axis), cpu, costs = layer.axes, options.cpu, options.cpu.costs
        vectors, taps = _vectors(layer, options), taps_at_once(axis, layer.channels[0])
        passes = layer.depth / taps  # over a run of inputs, for each line of the tile
        height = layer.sizes[-2] if outer else 1
        shared = len(uses_of(outer[0], self.lines, outer[0].kernel)) / outer[0].kernel if outer else 1
        inputs = len(uses_of(axis, self.run, taps, vectors.pixels)) * passes * shared
        loads, outputs = inputs + layer.depth * (self.lines if layer.channels[0] > 1 else 1), self.lines * self.run
        busiest = max(outputs * layer.depth / cpu.fma_units, loads / cpu.loads_a_cycle, cpu.fma_latency * layer.depth)
        extra = costs.window_load * loads + costs.window_line * passes * shared
        extra += costs.window_output * outputs + costs.window_pressure * self.run**2
        if bool(self.block) != _is_in_cache(layer, options):
            extra += costs.window_order * outputs
        tiles = layer.rows / layer.sizes[-1] / height * -(-height // self.lines) * -(-vectors.along(axis) // self.run)
        return tiles * vectors.count * (busiest + extra) / options.threads


def _is_in_cache(layer: Layer, options: Options) -> bool:
    """Blocks of channels leave gaps in what they read, which the prefetchers of the outer caches do not follow."""
    return layer.groups * layer.input_bytes * item_size(layer.dtype) / 4 <= options.cpu.l2_bytes * options.threads


def _vectors(layer: Layer, options: Options) -> Vectors:
    dtype = lane_kernel(layer.dtype, options.cpu).left
    return Vectors.of(options.cpu, dtype, layer.groups * layer.columns, layer.columns, layer.axes[-1])


def kernel_for(site: Site, band: int | None = None, ring: int | None = None, lines: int = 0) -> SlidingKernel:
    """In a chain, which is tuned as a whole, it usually gets `band` lines at a time, and may read a `ring` of lines."""
    if isinstance(site.op, Pool):
        return SlidingKernel(site, min(typical(windows_of(site.anchor)[-1].count), 4), 1, 0, ring)
    layer = convolution_product(site).layer
    if band is None:
        choice = choose(site, layer, [Sliding])
    else:
        if ring:  # it is priced as a layer of one band, whose input is in cache
            down, axis = windows_of(site.anchor)
            down = replace(down, size=(band - 1) * down.stride + down.span, before=0, after=0)
            layer = replace(layer, batch=1, axes=(down, axis))
        settings = (x for x in candidates(layer, [Sliding], site.options) if band % x.lines == 0)
        choice = min(settings, key=lambda x: x.lines != lines)
    return SlidingKernel(site, choice.run, choice.lines, choice.block, ring)


def sliding(site: Site) -> None:
    """A task takes one block of channels through a strip of lines, whose other blocks follow while it is in cache."""
    kernel, code = kernel_for(site), site.code
    *leading, height, length, _ = kernel.shape
    room, rows = site.cpu.l2_bytes // 2, typical(dims.product([*leading, height]))
    pixel_bytes = typical(kernel.x.shape[-1] * kernel.down.stride * kernel.axis.stride) * item_size(kernel.x.dtype)
    piece = int(dims.round_up(PIECE, kernel.run)) * kernel.vectors.pixels
    is_cut = not dims.certain(length <= piece) and (rows < 8 or typical(length) * pixel_bytes > room)
    line_bytes = (min(piece, typical(length)) if is_cut else typical(length)) * pixel_bytes
    strips = -(-typical(height) * line_bytes // room)
    if typical(dims.product(leading)) < site.options.threads:
        strips = int(dims.round_up(strips, site.options.threads))
    strip = int(dims.round_up(-(-typical(height) // strips), kernel.lines))
    extents = [dims.ceildiv(height, strip), dims.ceildiv(length, piece) if is_cut else 1, kernel.blocks]
    for *index, number, part, block in code.parallel_grid(*leading, *extents):
        ends = (part * piece, smaller((part + 1) * piece, length)) if is_cut else None
        kernel.strip(index, code.index(number * strip), piece_length(code, height, number, strip), strip, block, ends)
