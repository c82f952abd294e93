"""`precision="fast"` on a CPU: both operands of a GEMM as i16, in blocks along the depth that each have a scale.

A block's rounding error follows its loudest element. So each channel is first multiplied by its largest weight, which
the weights give up: an element is then loud only if some product of it is large.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, maths, select, unravel
from opsetc.relay_ops.kernel.expr import maximum_or_second
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.balancing import balance, reciprocal
from opsetc.schedules.cpu.instructions import multiply_add
from opsetc.schedules.cpu.loops import vectors, widened
from opsetc.schedules.cpu.register_tile import pair_count
from opsetc.schedules.cpu.rows import reduce_row
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128
# By Cauchy-Schwarz, a dot product of blocks with these Euclidean norms fits in an i32. Rounding adds under 6 to a norm.
LEFT_NORM, RIGHT_NORM = 32767 - 6, 65535 - 6
# In a pair, the sum of two elements must be an i16 too. A block of inputs gives up a little of its range for that. One
# that would have to give up more is not paired, and says so by a negative scale.
PAIRED_LEFT, PAIRED_RIGHT, MOST_GIVEN_UP = 20479, 12287, 1.25
# One loud element brings an error of up to 4e-5 of its size times the norm of a block of weights. The bound is 1e-3.
LARGEST_NORM_OVER_WEIGHT = 25
MOST_ERROR_GROWTH = 4  # in the typical output, when a few large ones settle the channels' factors


def scaled_blocks(channels: int) -> tuple[int, int]:
    """How many blocks share out `channels`, and the size of each; that is 0 if equal blocks do not fit them."""
    count = -(-channels // LARGEST_BLOCK)
    sizes = (int(dims.round_up(-(-channels // count), multiple)) for multiple in (16, 2))
    return count, next((size for size in sizes if count * size - channels < min(size, 16)), 0)


def channel_factors(weights: Array) -> Array:
    """[groups, channels] for [groups, taps, channels, columns], as all weights here are."""
    return np.asarray(np.maximum(weights.max((1, 3)), -weights.min((1, 3))))


def _balanced_blocks(weights: Array, factors: Array) -> Array:
    """[groups, taps, blocks, channels of a block, columns]."""
    groups, taps, channels, columns = weights.shape
    count, size = scaled_blocks(channels)
    padded = np.zeros((groups, taps, count * size, columns), "float32")
    np.divide(weights, np.where(factors > 0, factors, 1)[:, None, :, None], out=padded[:, :, :channels])
    return padded.reshape(groups, taps, count, size, columns)


def suits_16_bits(weights: Array) -> bool:
    """Whether the accuracy contract holds for any input. Masked taps, or one output far above the rest, break it."""
    groups, taps, channels, _ = weights.shape
    if channels < SMALLEST_BLOCK or not scaled_blocks(channels)[1]:
        return False
    if not np.isfinite(factors := channel_factors(weights)).all():
        return False
    blocks = _balanced_blocks(weights, factors)
    squares = np.square(blocks, out=blocks)
    margins = LARGEST_NORM_OVER_WEIGHT**2 * squares.max(4) - squares.sum(3).max(3, keepdims=True)
    if np.any((margins.reshape(groups, taps, -1)[..., :channels] < 0) & (factors[:, None] > 0)):
        return False
    # Each channel is taken to be as loud as its typical weight is small.
    loudness = (factors * reciprocal(balance(weights).inputs)).astype("float64") ** 2
    by_channel = squares.reshape(groups, taps, -1, squares.shape[-1])[:, :, :channels].sum(1)
    errors = by_channel.sum(1) * loudness.mean(1, keepdims=True)
    results = np.einsum("gcn,gc->gn", by_channel, loudness)
    return bool(np.all(np.mean(errors > MOST_ERROR_GROWTH**2 * results, axis=1) < 0.5))


def trailing_words(micro_kernel: MicroKernel) -> int:
    """After a block's integers: for a `PairedTile`, what the block's sums start from, and then its f32 scale."""
    return 1 + micro_kernel.is_paired


def quantise_weights(weights: Array, micro_kernel: MicroKernel) -> Array:
    """[groups, blocks, depth, columns]: for each tap a block's integers, then the halves of its trailing words."""
    largest = PAIRED_RIGHT if micro_kernel.is_paired else 32767
    blocks = _balanced_blocks(weights, channel_factors(weights)).swapaxes(1, 2)
    norms = np.sqrt(np.einsum("...kc,...kc->...c", blocks, blocks, dtype="float64"))[..., None, :]
    scales = np.maximum(norms / RIGHT_NORM, np.abs(blocks).max(-2, keepdims=True) / largest).astype("float32")
    rounded = np.rint(blocks / np.where(scales > 0, scales, 1)).clip(-largest, largest)
    # No weight may become 0, or an infinite input would give NaN.
    integers = np.where(rounded == 0, np.sign(blocks), rounded).astype("int16")
    words = [scales]
    if micro_kernel.is_paired:
        paired = 2 * pair_count(integers.shape[-2] // 2)
        first, second, _ = np.split(integers, [paired, 2 * paired], -2)
        words.insert(0, -np.einsum("...kc,...kc->...c", first, second, dtype="int32")[..., None, :])
    halves = (np.ascontiguousarray(x).view("int16").reshape(*x.shape[:-2], -1, 2).swapaxes(-1, -2) for x in words)
    joined = np.concatenate([integers, *halves], -2)
    return joined.reshape(*joined.shape[:2], -1, joined.shape[-1])


def quantise_pixel(
    code: Code, cpu: Cpu, micro_kernel: MicroKernel, pixel: Tensor, factors: Tensor, target: Tensor
) -> None:
    """The same for one pixel, with a row of `target` for each block. One that is not finite gets a scale of NaN."""
    channels = int(pixel.size)
    count, size = scaled_blocks(channels)
    last = channels - (count - 1) * size

    def quantise(block: Int, length: int) -> None:
        source, own = (x.view([length], None, block * size) for x in (pixel, factors))
        _quantise_block(code, cpu, micro_kernel, source, own, target.at(block))

    for block in code.loop(count - (last != size)):
        quantise(block, size)
    if last != size:
        quantise(count - 1, last)


def _quantise_block(
    code: Code, cpu: Cpu, micro_kernel: MicroKernel, source: Tensor, factors: Tensor, target: Tensor
) -> None:
    lanes, length, size = cpu.lanes, int(source.size), int(target.size) - 2 * trailing_words(micro_kernel)

    def balanced(start: Int, count: int) -> Expr:
        return source.vector(start, count) * factors.vector(start, count)

    def squares(factor: Expr | None) -> Expr:
        def term(start: Int, count: int) -> Expr:
            element = code.let(balanced(start, count) if factor is None else balanced(start, count) * factor)
            return element * element

        return reduce_row(code, "sum", length, lanes, term)

    total, factor = code.variable(squares(None)), code.variable(1.0)
    with code.when(~((total > 2.0**-100) & (total < math.inf))):  # the squares have left the range of f32
        factor.set(select(total < 1.0, 2.0**80, 2.0**-70))
        total.set(squares(factor))
    norm = code.let(maths.sqrt(total) + 2.0**-100)
    sign: Expr | float = 1.0
    if micro_kernel.is_paired:
        largest = reduce_row(code, "max", length, lanes, lambda *place: maths.absolute(balanced(*place)))
        needed = code.let(maximum_or_second(largest * factor * (LEFT_NORM / PAIRED_LEFT), norm))
        is_paired = code.let(needed <= norm * MOST_GIVEN_UP)
        norm, sign = code.let(select(is_paired, needed, norm)), select(is_paired, 1.0, -1.0)
    ratio = code.let(LEFT_NORM / norm)
    for start, count in vectors(code, length, lanes):
        rounded = balanced(start, count) * factor * ratio + maths.ROUNDER
        target[start] = rounded.bitcast("int32").astype("int16")
    if length < size:
        target[length] = const(0, "int16", size - length)
    target[target.size - 2] = select(norm < math.inf, norm * sign / (factor * LEFT_NORM), math.nan).bitcast("int16")


def add_paired_terms(code: Code, cpu: Cpu, micro_kernel: MicroKernel, block: Tensor) -> None:
    """Fill in what the sums of a quantised block start from."""
    size = int(block.size) - 2 * trailing_words(micro_kernel)
    pairs, lanes = pair_count(size // 2), cpu.lanes
    total = code.variable(const(0, "int32", lanes))
    for start, count in vectors(code, pairs, lanes):
        halves = (block.vector(2 * (i + start), 2 * count).bitcast("int32") for i in (0, pairs))
        first, second = (widened(x, lanes) for x in halves)
        total.set(multiply_add(cpu, micro_kernel, total, first, second.bitcast("int16")))
    block[size] = (-maths.across_lanes(total, operator.add)).bitcast("int16")


def multiply_in_floats(
    code: Code, source: Tensor, axes: Sequence[Window], row: Int, factors: Tensor, panel: Tensor, results: Tensor
) -> None:
    """One row of `results` from the f32 `source`, with a `panel` of weights as [blocks, steps, 2 * columns]."""
    kernel, channels, width = [axis.kernel for axis in axes], int(source.shape[-1]), int(results.size)
    count, size = scaled_blocks(channels)
    words = int(panel.shape[1]) // math.prod(kernel)
    steps = panel.view([count, *kernel, words, 2 * width])
    image, *output = map(code.index, unravel(row, [source.shape[0], *(axis.count for axis in axes)]))
    total = code.variable(const(0, "float32", width))
    for taps in code.grid(*kernel):
        pixel = [code.index(axis.source(i, tap)) for axis, i, tap in zip(axes, output, taps)]
        with code.when(is_inside(pixel, source.shape[1:-1])):
            for channel in code.loop(channels):
                block, k = code.index(channel // size), code.let(channel % size)
                pairs, scales = (steps.vector([block, *taps, step, 0], 2 * width) for step in (k // 2, words - 1))
                integers = (pairs.bitcast("int32") >> (k % 2 * 16).astype("int32")).astype("int16")
                weights = integers.astype("float32") * scales.bitcast("float32") * factors[channel]
                total.set(source[[image, *pixel, channel]] * weights + total)
    results[0] = total
