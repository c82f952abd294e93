"""The operands of a direct product in the form that the register tile takes, for each kind of arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import Dim, Value, dims
from opsetc.relay_ops.kernel import Expr, Tensor, unravel
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.block_scaling import (
    add_paired_terms,
    channel_factors,
    quantise_pixel,
    quantise_weights,
    scaled_blocks,
    trailing_words,
)
from opsetc.schedules.cpu.byte_weights import ByteWeights, stored_bits
from opsetc.schedules.cpu.loops import outer_loops, piece_length, vectors
from opsetc.schedules.cpu.packed_weights import PackedWeights
from opsetc.schedules.cpu.register_tile import in_panels, panels
from opsetc.schedules.cpu.transposition import pack_panel
from opsetc.schedules.layer import Product
from opsetc.targets.instructions import MicroKernel

Rescale: TypeAlias = Callable[[Int, Int, Int, Int, Expr], Expr]  # (group, tap, channel, first column, weights)
Convert: TypeAlias = Callable[[Int, Tensor, Tensor], None]  # (group, pixel, new pixel)


@dataclass(frozen=True)
class Operands:
    """The depth is cut into `chunks`. Each has, for each source and each tap, a run of adjacent channels."""

    micro_kernel: MicroKernel
    sources: Callable[[Int], list[Tensor]]
    weights: Tensor  # [groups, panels, chunks, steps, width * words]
    runs: list[Dim]  # channels of each source in a chunk
    fill: int = 0  # what padding holds
    start: Tensor | None = None  # [groups, panels, width]: what the sums start from
    channel_factors: Tensor | None = None  # [groups, channels]: what blocks of i16 have moved from weights to inputs
    packed: PackedWeights | None = None  # if so, `weights` is one thread's room for one chunk, which `unpack` fills
    rescale: Rescale | None = None  # what `unpack` does to them
    convert: Convert | None = None  # if so, `sources` are not yet in form: each task converts its own rows

    @property
    def is_scaled(self) -> bool:
        """Whether the last word of each run, on both sides, is an f32 scale for that run's sums."""
        return self.channel_factors is not None

    def vector(self, group: Int, source: int, tap: Int, channel: Int, column: Int, lanes: int) -> Expr:
        """Weights in f32, of the columns from a multiple of `lanes` on."""
        run, (*_, steps, width) = self.runs[source], self.weights.shape
        if self.packed:
            return self.packed.vector(group, tap, sum(self.runs[:source]) + channel, column)
        chunk, within = unravel(channel, [self.weights.shape[2], run]) if self.weights.shape[2] != 1 else (0, channel)
        step = steps // sum(self.runs) * sum(self.runs[:source]) + tap * run + within
        panel, offset = unravel(column, [0, width])
        return self.weights.vector([group, panel, chunk, step, offset], lanes)

    def unpack(self, group: Int, panel: Int, chunk: Int, columns: Int) -> None:
        """Call this before reading `weights.at(group, panel, chunk)`."""
        if self.packed:
            packed, target = self.packed, self.weights.at(group, panel, chunk)
            code, lanes, (steps, width) = packed.code, packed.lanes, target.shape
            taps, done = steps // sum(self.runs), 0
            for run in map(int, self.runs):
                for vector, tap in code.grid((columns + (lanes - 1)) // lanes, taps):
                    first = done + chunk * run
                    for channel in packed.each_channel(first, run):
                        place = (group, tap, channel, panel * width + vector * lanes)
                        weights = self.rescale(*place, packed.vector(*place)) if self.rescale else packed.vector(*place)
                        target[taps * done + tap * run + (channel - first), vector * lanes] = weights
                done += run


def packed_weights(product: Product) -> PackedWeights:
    site, format = product.site, product.layer.weight_format
    assert format
    return PackedWeights(site.code, site.cpu, site.anchor.inputs[1], format, product.channel_axis, product.by_taps)


def _operands_to_unpack(
    product: Product, width: int, chunks: int, make: Callable[[Tensor], Operands], stays_in_cache: bool
) -> Operands:
    """Weights that stay in cache anyway are unpacked once. Others are unpacked by each task as it comes to them."""
    code, layer = product.site.code, product.layer
    shape = [layer.groups, -(-layer.columns // width), chunks, layer.depth // chunks, width]
    if not stays_in_cache and 4 * math.prod(shape) > product.site.cpu.l2_bytes // 4:
        return make(code.scratch(shape[3:], "float32").view(shape, [0, 0, 0, width, 1]))
    operands = make(code.prepared(shape, "float32"))
    with code.preparing():
        for group, panel, chunk in code.parallel_grid(*shape[:3]):
            operands.unpack(group, panel, chunk, piece_length(code, layer.columns, panel, width))
    return replace(operands, packed=None, rescale=None)


def _packed(
    product: Product, micro_kernel: MicroKernel, width: int, chunks: int, steps: int, matrix: Callable[[Value], Array]
) -> Tensor:
    """`matrix` makes [groups, chunks, depth, columns] of the weights."""
    shape = [int(product.groups), int(dims.ceildiv(product.columns, width)), chunks, steps, width * micro_kernel.depth]

    def pack(weights: Value) -> Array:
        return in_panels(matrix(weights), width, micro_kernel.depth).swapaxes(0, 1)

    return product.site.code.packed_value(shape, micro_kernel.right, pack, product.site.anchor.inputs[1])


def in_chunks(weights: Array, sources: Sequence[int], chunks: int) -> Array:
    """[groups, taps, channels, columns] as [groups, chunks, steps, columns], given the channels of each source."""
    groups, taps, channels, columns = weights.shape
    split = weights.reshape(groups, taps, chunks, channels // chunks, columns).swapaxes(1, 2)
    cuts = list(itertools.accumulate(sources))[:-1]
    parts = [x.reshape(groups, chunks, -1, columns) for x in np.split(split, cuts, 3)]
    return np.concatenate(parts, 2) if cuts else parts[0]


def float_operands(
    product: Product,
    width: int,
    micro_kernel: MicroKernel,
    chunks: int,
    stays_in_cache: bool = False,
    prepare: Callable[[Value], Array] | None = None,
    scale: Rescale | None = None,
) -> Operands:
    """`prepare` replaces `Product.by_taps` for weights that are stored in f32, and `scale` changes any others."""
    code, layer, taps = product.site.code, product.layer, product.layer.taps
    runs = [source.shape[-1] // chunks for source in product.sources(0)]
    if layer.weight_format:
        make = partial(
            Operands, micro_kernel, product.sources, runs=runs, packed=packed_weights(product), rescale=scale
        )
        return _operands_to_unpack(product, width, chunks, make, stays_in_cache)
    if product.matrices is None:

        def matrix(weights: Value) -> Array:
            return in_chunks(prepare(weights) if prepare else product.by_taps(weights.array()), layer.channels, chunks)

        weights = _packed(product, micro_kernel, width, chunks, taps * int(sum(runs)), matrix)
        return Operands(micro_kernel, product.sources, weights, runs)

    (run,), count = runs, dims.ceildiv(product.columns, width)
    packed = code.temporary([product.groups, count, chunks, taps * run, width], micro_kernel.right)
    for group, number, chunk in code.parallel_grid(product.groups, count, chunks):
        matrices = product.matrices(group)
        for (panel, columns), (tap,) in (
            (x, y) for x in panels(code, number, number + 1, product.columns, width) for y in code.grid(taps)
        ):
            source = matrices.view(
                matrices.shape[1:], matrices.strides[1:], matrices.offset([tap, chunk * run, panel * width])
            )
            target = packed.at(group, panel, chunk).view([taps, run, width]).at(tap)
            pack_panel(code, source, target, columns, product.site.cpu.lanes)
    return Operands(micro_kernel, product.sources, packed, runs)


def _converted(product: Product, channels: int, dtype: str, convert: Convert) -> Callable[[Int], list[Tensor]]:
    """A copy of the one source with `channels` channels, which `convert` fills first."""
    code, pixels = product.site.code, product.sources(0)[0].shape[:-1]
    copy = code.temporary([product.groups, *pixels, channels], dtype)
    for group, *pixel in outer_loops(code, [product.groups, *pixels]):
        convert(group, product.sources(group)[0].at(*pixel), copy.at(group, *pixel))
    return lambda group: [copy.at(group)]


def integer_operands(product: Product, width: int, micro_kernel: MicroKernel) -> Operands:
    code, lanes, layer = product.site.code, product.site.cpu.lanes, product.layer
    (channels,) = layer.channels
    run = int(dims.round_up(channels, micro_kernel.depth))
    # Bytes move into the instruction's range, and their zero point is taken out of the sums. Widening takes it out of
    # the elements.
    moved = int(np.iinfo(micro_kernel.left).min - np.iinfo(layer.dtype).min)
    shift = moved if item_size(micro_kernel.left) == 1 else -product.zero_point
    fill = product.zero_point + shift

    def convert(group: Int, pixel: Tensor, copy: Tensor) -> None:
        for start, count in vectors(
            code, channels, 1 if layer.is_strided else 4 * lanes // item_size(micro_kernel.left)
        ):
            copy[start] = (pixel.vector(start, count).astype("int16") + shift).astype(micro_kernel.left)
        for spare in range(channels, run):
            copy[spare] = 0

    def matrix(value: Value) -> Array:
        weights = product.by_taps(value.array())
        grown = np.pad(weights.astype(micro_kernel.right), [(0, 0), (0, 0), (0, run - channels), (0, 0)])
        return grown.reshape(len(grown), 1, -1, grown.shape[-1])

    def correction(weights: Array) -> Array:
        sums = product.by_taps(weights).sum((1, 2), "int32")
        return in_panels(-fill * sums[:, None], width).swapaxes(0, 1)

    is_ready = (layer.dtype, run) == (micro_kernel.left, channels) and not layer.is_strided
    sources = product.sources if is_ready else _converted(product, run, micro_kernel.left, convert)
    if product.ask(stored_bits) < 8 * item_size(micro_kernel.right):
        weights = ByteWeights(product, run).widened(micro_kernel, width)
    else:
        weights = _packed(product, micro_kernel, width, 1, layer.taps * run // micro_kernel.depth, matrix)
    start = code.packed([*map(int, weights.shape[:2]), width], "int32", correction, product.weights) if fill else None
    return Operands(micro_kernel, sources, weights, [run], fill, start)


def scaled_operands(product: Product, width: int, micro_kernel: MicroKernel, is_by_task: bool) -> Operands:
    """Both sides as i16, in blocks along the depth that each have a scale."""
    code, cpu, (channels,) = product.site.code, product.site.cpu, product.layer.channels
    count, size = scaled_blocks(channels)
    shape, run = [int(product.groups), channels], size + 2 * trailing_words(micro_kernel)
    factors = code.packed(shape, "float32", lambda x: channel_factors(product.by_taps(x)), product.weights)

    def convert(group: Int, pixel: Tensor, copy: Tensor) -> None:
        blocks = copy if is_by_task else copy.view([count, run])
        quantise_pixel(code, cpu, micro_kernel, pixel, factors.at(group), blocks)
        for block in code.loop(count * micro_kernel.is_paired):
            add_paired_terms(code, cpu, micro_kernel, blocks.at(block))

    def matrix(weights: Value) -> Array:
        return quantise_weights(product.by_taps(weights.array()), micro_kernel)

    weights = _packed(product, micro_kernel, width, count, product.layer.taps * run // 2, matrix)
    if is_by_task:
        return Operands(micro_kernel, product.sources, weights, [run], channel_factors=factors, convert=convert)
    sources = _converted(product, count * run, "int16", convert)
    return Operands(micro_kernel, sources, weights, [run], channel_factors=factors)
