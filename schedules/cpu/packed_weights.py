"""Weights that stay as small as the model had them, and become f32 only in registers.

A strip is one vector of outputs. A shift and a mask give the operand of a dot product of bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Value
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, unravel
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules import weight_strips
from opsetc.schedules.cpu.lookup import table_in_registers
from opsetc.schedules.cpu.loops import vectors
from opsetc.schedules.weight_formats import Codes, WeightFormat
from opsetc.schedules.weight_strips import ByTaps, shift_in_word
from opsetc.targets import Cpu


class PackedWeights:
    def __init__(
        self,
        code: Code,
        cpu: Cpu,
        weights: Value,
        format: WeightFormat,
        channel_axis: int,
        by_taps: ByTaps,
        lanes: int | None = None,
    ) -> None:
        self.code, self.cpu, self.format, self.lanes = code, cpu, format, lanes or cpu.lanes
        groups, taps, self.channels, columns = weight_strips.shape_by_taps(weights, by_taps)
        self.per_word = 32 // format.bits if isinstance(format, Codes) else 1

        def in_strips(dtype: str, block: int, matrix: Callable[[Value], Array]) -> Tensor:
            """[groups, strips, taps, blocks of channels, lanes]."""
            shape = [groups, -(-columns // self.lanes), taps, -(-self.channels // block), self.lanes]
            stored = weight_strips.stored_type(dtype)
            return code.packed_value(
                shape, stored, lambda value: weight_strips.in_strips(matrix(value), dtype, self.lanes), weights
            )

        if not isinstance(format, Codes):
            self.words = in_strips(format.dtype, 1, lambda value: by_taps(value.array()))
            return

        self.words = in_strips("int32", self.per_word, partial(weight_strips.code_words, by_taps))
        self.scales = in_strips(
            format.scale_type, format.block, partial(weight_strips.block_scales, channel_axis, by_taps)
        )
        if format.zero_point is None:
            zero_points = partial(weight_strips.block_zero_points, channel_axis, by_taps)
            self.zero_points = in_strips(format.zero_point_type, format.block, zero_points)
        if format.levels:
            self._levels = code.table(np.resize(np.array(format.levels, "float32"), 32).view("uint8"))

    def vector(self, group: Int, tap: Int, channel: Int, column: Int) -> Expr:
        """The weights of the columns from a multiple of the lanes on."""
        place, format = (group, column // self.lanes, tap), self.format
        if not isinstance(format, Codes):
            return widened_floats(self.cpu, self.words.vector([*place, channel, 0], self.lanes), format.dtype)
        within = lift(channel % self.per_word).astype("int32")
        word = self.words.vector([*place, channel // self.per_word, 0], self.lanes)
        codes = word >> shift_in_word(within, format.bits) & (2**format.bits - 1)
        steps = self._level(codes) if format.levels else codes.astype("float32")
        if format.zero_point != 0:
            steps -= self.zero_point(*place, channel).astype("float32")
        return steps * self.scale(*place, channel)

    def along_channels(self, column: Int, channel: Int, count: int) -> Expr:
        """`count` weights of one column of a matrix, from a channel that is a multiple of the CPU's lanes on."""
        format, lanes = self.format, self.cpu.lanes
        strip, lane = map(self.code.index, unravel(column, [0, self.lanes]))

        def spread(strips: Tensor, block: int) -> Expr:
            """A whole vector, from entries that each serve `block` channels."""
            entries = strips.view(strips.shape[3:4], [self.lanes], strips.offset([0, strip, 0, 0, lane]))
            if block % lanes == 0 or block >= self.channels:
                return entries[channel // block].broadcast(lanes)
            step = math.gcd(block, lanes)
            if step == block and self.lanes == 1:
                parts = [entries.vector(channel // block, -(-count // block))]
            else:
                parts = [entries[(channel + start) // block] for start in range(0, count, step)]
            first, *others = map(self.code.let, parts)
            if count <= step:
                return first.broadcast(lanes)
            return first.shuffle([min(i, count - 1) // step for i in range(lanes)], *others)

        if not isinstance(format, Codes):
            return widened_floats(self.cpu, spread(self.words, 1), format.dtype).shuffle(range(count))
        within = np.arange(max(self.per_word, lanes), dtype="int32") % self.per_word
        shifts = self.code.table(shift_in_word(within, format.bits)).vector(channel % len(within), lanes)
        codes = spread(self.words, self.per_word) >> shifts & (2**format.bits - 1)
        steps = self._level(codes) if format.levels else codes.astype("float32")
        steps -= (
            spread(self.zero_points, format.block).astype("float32") if format.zero_point is None else format.zero_point
        )
        scales = widened_floats(self.cpu, spread(self.scales, format.block), format.scale_type)
        return (steps * scales).shuffle(range(count))

    def quad(self, group: Int, strip: Int, tap: Int, channel: Int) -> Expr:
        """For each column, an i32 whose bytes are the codes of four channels from a multiple of four on."""
        word, bits = self.words.vector([group, strip, tap, channel // self.per_word, 0], self.lanes), self.format.bits
        shift = lift(channel % self.per_word // 4 * bits).astype("int32")
        return word if bits == 8 else word >> shift & (2**bits - 1) * 0x01010101

    def scale(self, group: Int, strip: Int, tap: Int, channel: Int) -> Expr:
        assert isinstance(self.format, Codes)
        scales = self.scales.vector([group, strip, tap, self.block_of(channel), 0], self.lanes)
        return widened_floats(self.cpu, scales, self.format.scale_type)

    def zero_point(self, group: Int, strip: Int, tap: Int, channel: Int) -> Expr:
        assert isinstance(self.format, Codes)
        if self.format.zero_point is not None:
            return const(self.format.zero_point, self.format.zero_point_type, self.lanes)
        return self.zero_points.vector([group, strip, tap, self.block_of(channel), 0], self.lanes)

    def each_channel(self, first: Int, count: Int) -> Iterator[Int]:
        """A loop that is unrolled over each word, so that LLVM loads it and its scale once."""
        for start, length in vectors(self.code, count, max(self.per_word, 4)):
            for i in self.code.loop(length, unroll=True):
                yield first + start + i

    def prefetch(self, group: Int, strip: Int, channel: Int, strips_ahead: int) -> None:
        """What that many strips further on will need at this channel of the first tap."""
        at = [group, strip + strips_ahead, 0]
        self.code.prefetch(self.words, self.words.offset([*at, channel // self.per_word]))

    def block_of(self, channel: Int) -> Int:
        assert isinstance(self.format, Codes)
        is_whole = self.format.block >= self.channels
        return 0 if is_whole else (lift(channel).astype("uint64") // self.format.block).astype("int64")

    def _level(self, codes: Expr) -> Expr:
        positions = self.code.let((codes * 0x04040404 + 0x03020100).bitcast("uint8"))
        return table_in_registers(self.code, self.cpu, self._levels, 64)(positions).bitcast("float32")


def widened_floats(cpu: Cpu, stored: Expr, dtype: str) -> Expr:
    """Finite floats of `dtype`, from their bits if they have 16."""
    if dtype == "float32":
        return stored
    if dtype == "bfloat16":
        return (stored.astype("uint32") << 16).bitcast("float32")
    if cpu.intrinsics.converts_float16:
        return stored.bitcast("float16").astype("float32")
    # The sign stays on top, and a product puts the exponent right, even that of a subnormal.
    return ((stored.bitcast("int16").astype("int32") << 13) & ~0x70000000).bitcast("float32") * 2.0**112
