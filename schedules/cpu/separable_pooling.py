"""Pooling one axis at a time, with vectors along a line: for few channels, and for large windows that overlap.

The lines under a window are first combined into one. Along that, each pass combines a few neighbours, which leaves
a window with that many times fewer taps. Nothing is subtracted, so a loud element reaches only its own windows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from opsetc.graph import dims
from opsetc.relay_ops.core.windows import windows_of
from opsetc.relay_ops.kernel import Expr, Tensor, lift, maths
from opsetc.relay_ops.kernel.fold import combine, identity
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import covering_vectors, lanes_of, piece_length
from opsetc.schedules.site import Site

PIECE = 2048  # elements of a long line in one task
RADIX = 4  # neighbours that a pass combines
MOST_TAPS = 8  # that are left for the results
LONGEST_SHUFFLED_STRIDE = 4

Taps: TypeAlias = list[tuple[Tensor, int]]  # buffers, and how far from the start of a window each is read


def separable_pooling(site: Site) -> None:
    code, (out,), axis = site.code, site.outputs, windows_of(site.anchor)[-1]
    *leading, length, channels = out.shape
    piece = max(PIECE // (axis.stride * int(channels)), -(-4 * axis.span // axis.stride))
    piece = length if isinstance(length, int) and length <= 2 * piece else piece
    for *line, number in code.parallel_grid(*leading, dims.ceildiv(length, piece)):
        count = piece_length(code, length, number, piece)
        kernel = _Piece(site, piece, count)
        taps = kernel.shortened(kernel.joined_lines(line, code.index(axis.source(number * piece, 0))))
        kernel.finish(taps, out.at(*line, number * piece))


class _Piece:
    """`count` outputs of one line, which are at most `most`."""

    def __init__(self, site: Site, most: int, count: Int) -> None:
        self.code, self.kind, self.count = site.code, site.op.kind, count
        self.x = site.tensor(site.anchor.inputs[0])
        *self.outer, self.axis = windows_of(site.anchor)
        self.channels, self.lanes = int(self.x.shape[-1]), lanes_of(site.cpu, self.x.dtype)
        self.span = self.code.index((count - 1) * self.axis.stride + self.axis.span)  # in pixels
        # Whole vectors are read and written past the end of the data.
        self.capacity = (most * self.axis.stride + self.axis.span) * self.channels + 2 * self.lanes

    def _combined(self, taps: Iterable[tuple[Tensor, int]], start: Int, lanes: int) -> Expr:
        terms = (self.code.let(buffer.load(start + distance, lanes)) for buffer, distance in taps)
        return self.code.let(reduce(partial(combine, self.kind), terms))

    def joined_lines(self, line: Sequence[Int], first: Int) -> Tensor:
        """The input from pixel `first` on, pooled along all axes but the last. Pads hold the identity."""
        code, x, lanes, channels = self.code, self.x, self.lanes, self.channels
        buffer, neutral = code.scratch([self.capacity], x.dtype), identity(self.kind, x.dtype)
        low: Int = 0
        high = self.span
        if self.axis.is_padded:
            low = code.index(_clamped(-first, 0, self.span))
            high = code.index(_clamped(self.axis.size - first, low, self.span))
            for i in code.loop((low * channels + (lanes - 1)) // lanes):
                buffer.store(i * lanes, neutral.broadcast(lanes))
            for i in code.loop(((self.span - high) * channels + (lanes - 1)) // lanes):
                buffer.store(high * channels + i * lanes, neutral.broadcast(lanes))
        corner, counts = [], []
        for axis, i in zip(self.outer, line[1:]):
            start, rounding = code.index(axis.source(i, 0)), axis.dilation - 1
            skipped, end = (
                code.index(_clamped((bound - start + rounding) // axis.dilation, 0, axis.kernel))
                if axis.is_padded
                else n
                for bound, n in ((0, 0), (axis.size, axis.kernel))
            )
            corner.append(code.index(start + skipped * axis.dilation))
            counts.append(code.index(end - skipped))
        source, terms = x.at(line[0], *corner, first + low), math.prod(axis.kernel for axis in self.outer)
        for start, width in covering_vectors(code, code.index((high - low) * channels), 4 * lanes, lanes):
            total = code.variable(neutral.broadcast(width))
            blocks = BlockedSum(code, self.kind, [total.cell], terms, width)
            for taps in code.grid(*counts):
                offset = x.offset([0, *(tap * axis.dilation for tap, axis in zip(taps, self.outer))])
                total.set(combine(self.kind, source.load(offset + start, width), total))
                blocks.step()
            blocks.finish()
            buffer.store(low * channels + start, total)
        return buffer

    def shortened(self, buffer: Tensor) -> Taps:
        """A few taps that together cover a window of `buffer`, and the passes that prepare them."""
        code, lanes, kernel, step = self.code, self.lanes, self.axis.kernel, self.axis.dilation * self.channels
        taps: Taps = []
        reach = 0  # of the passes so far, past the element that they write
        while kernel > MOST_TAPS:
            kernel, rest = divmod(kernel, RADIX)
            taps += [(buffer, (kernel * RADIX + tap) * step) for tap in range(rest)]
            reach += (RADIX - 1) * step
            source, buffer = buffer, code.scratch([self.capacity], buffer.dtype)
            for i in code.loop((self.span * self.channels - reach + (lanes - 1)) // lanes):
                buffer.store(i * lanes, self._combined(((source, n * step) for n in range(RADIX)), i * lanes, lanes))
            step *= RADIX
        return taps + [(buffer, tap * step) for tap in range(kernel)]

    def finish(self, taps: Taps, out: Tensor) -> None:
        code, channels, stride, lanes = self.code, self.channels, self.axis.stride, self.lanes
        together = lanes // channels if stride <= LONGEST_SHUFFLED_STRIDE else 0
        if stride == 1:
            for start, width in covering_vectors(code, code.index(self.count * channels), lanes):
                out.store(start, self._combined(taps, start, width))
        elif together > 1:
            for first, count in covering_vectors(code, self.count, together):
                pooled = self._combined(taps, first * (stride * channels), count * stride * channels)
                kept = [i * stride * channels + channel for i in range(count) for channel in range(channels)]
                out.store(first * channels, pooled.shuffle(kept))
        else:
            for i in code.loop(self.count):
                for start, width in covering_vectors(code, channels, lanes):
                    out.store(i * channels + start, self._combined(taps, i * (stride * channels) + start, width))


def _clamped(x: Int, low: Int, high: Int) -> Int:
    if any(isinstance(number, Expr) for number in (x, low, high)):
        return maths.clamp(lift(x), low, high)
    return dims.clamp(x, low, high)  # type: ignore[arg-type]
