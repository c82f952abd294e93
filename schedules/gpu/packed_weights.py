"""Constant weights in strips, which a GPU's threads load as raw words and turn into f32 in registers.

Unlike a CPU's, a strip runs through all the taps without a gap, and floats of 16 bits share words as codes do. So one
load of 16 bytes brings a word for each of four columns, whatever the format.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opsetc.dtypes import Array, item_size, numpy_type
from opsetc.graph import Value
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules import weight_strips
from opsetc.schedules.gpu.code import NARROW_LIMIT, QUAD, GpuCode
from opsetc.schedules.gpu.dialect import call
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.weight_formats import UNPACKED, Codes, WeightFormat
from opsetc.schedules.weight_strips import ByTaps, in_strips, shift_in_word

LINE = 32  # f32 in a line of the cache
# In this f32, the second byte counts whole units. Putting a code there is far faster than converting it.
CARRIER = 2.0**15


@dataclass(frozen=True)
class Raw:
    """The registers that hold a run of channels of some adjacent columns. Loads may still be on their way to them."""

    words: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None


class PackedWeights:
    """`width` is how many columns are read together: a quad, or one."""

    def __init__(
        self,
        code: GpuCode,
        weights: Value,
        format: WeightFormat,
        channel_axis: int,
        by_taps: ByTaps,
        lanes: int,
        width: int = QUAD,
    ) -> None:
        self.code, self.format, self.lanes, self.width, self._unit = code, format, lanes, width, 1.0
        groups, self._taps, self._channels, columns = weight_strips.shape_by_taps(weights, by_taps)
        self.depth, self.columns = self._taps * self._channels, -(-columns // lanes) * lanes
        # A constant's size is known, so positions along a strip can be narrow even beside dynamic shapes.
        self.depth_type = "int32" if self.depth * lanes < NARROW_LIMIT else "int64"
        self.per_word = self.run = 32 // format.bits  # the channels of a `run` share a word and a scale

        def stored(dtype: str, entries: int, matrix: Callable[[Value], Array]) -> Tensor:
            """Words, whatever `dtype` is."""
            size = groups * self.columns * entries * item_size(dtype)

            def pack(value: Value) -> Array:
                flat = np.ascontiguousarray(in_strips(matrix(value), dtype, lanes)).reshape(-1).view("uint8")
                return (np.pad(flat, (0, -size % 4)) if size % 4 else flat).view(word_type)

            word_type = "float32" if dtype == "float32" else "uint32"
            return code.packed_value([-(-size // 4)], word_type, pack, weights)

        def as_one_tap(array: Array) -> Array:
            return by_taps(array).reshape(groups, 1, self.depth, columns)

        self._word_count = -(-self.depth // self.per_word)
        if format == UNPACKED:
            self.words = stored("float32", self._word_count, lambda x: as_one_tap(x.array()))
        elif not isinstance(format, Codes):
            self.words = stored("uint32", self._word_count, lambda x: _pairs(as_one_tap(x.array()), format.dtype))
        else:
            self.words = stored("int32", self._word_count, partial(weight_strips.code_words, as_one_tap))
            self._blocks = -(-self._channels // format.block)
            edges = [format.block] * (self._blocks > 1) + [self._channels] * (self._taps > 1)
            self.run, entries = math.gcd(self.per_word, *edges), self._taps * self._blocks
            self._scales = stored(
                format.scale_type, entries, partial(weight_strips.block_scales, channel_axis, by_taps)
            )
            if format.zero_point is None:
                zero_points = partial(weight_strips.block_zero_points, channel_axis, by_taps)
                self._zero_points = stored(format.zero_point_type, entries, zero_points)
            if format.levels:
                levels = np.resize(np.array(format.levels, "float32"), 2**format.bits)
                self._levels = code.table(levels - np.float32(format.zero_point or 0))

    def start_streaming(self, unit: float) -> None:
        """From here on, `steps` are multiplied by `unit`, a power of two. Every thread of the block must come here.

        Levels move to shared memory, whose addresses are cheaper. A GEMM has no room to spare there.
        """
        code, format, self._unit = self.code, self.format, unit
        if isinstance(format, Codes) and format.levels:
            table, self._levels = self._levels, code.shared([2**format.bits], "float32")
            with code.when(code.thread < table.size):
                self._levels[code.thread] = table[code.thread] * unit
            code.barrier()

    def offset(self, group: Int, column: Int, word: Int) -> Int:
        return self._offset(group, column, word, self._word_count)

    def registers(self) -> Raw:
        """Until something is loaded into them, they stand for finite weights."""
        format = self.format

        def cells(dtype: str) -> Tensor:
            count = -(-self.width * item_size(dtype) // 4)
            return self.code.holding([0] * count, "float32" if dtype == "float32" else "uint32")

        if not isinstance(format, Codes):
            return Raw(cells(self.words.dtype))
        zero_points = cells(format.zero_point_type) if format.zero_point is None else None
        return Raw(cells(self.words.dtype), cells(format.scale_type), zero_points)

    def load(self, raw: Raw, group: Int, column: Int, k: Int, later: int = 0) -> None:
        """The run that holds depth `k + later`, which must exist. Loads that differ in `later` share their address."""
        code, format = self.code, self.format

        def offset(entries: int, depths: int) -> Int:
            """For entries that each serve so many `depths`."""
            steps, rest = divmod(later, depths) if later % depths == 0 else (0, later)
            entry = code.indices(k + rest, [entries, depths])[0]
            return self._offset(group, column, entry, entries) + steps * self.lanes

        code.move(raw.words, 0, self.words, offset(self._word_count, self.per_word), self.width)
        if not isinstance(format, Codes):
            return
        if self._taps == 1:
            entry = code.index(offset(self._blocks, format.block))
        else:
            tap, channel = code.indices(k + later, [self._taps, self._channels])
            block = tap * self._blocks + code.indices(channel, [self._blocks, format.block])[0]
            entry = code.index(self._offset(group, column, block, self._taps * self._blocks))

        def bring(cells: Tensor, source: Tensor, dtype: str) -> None:
            per_word = 4 // item_size(dtype)
            code.move(cells, 0, source, entry // per_word, int(cells.size))
            if self.width < per_word:
                cells[0] = cells[0] >> lift(entry % per_word * (32 // per_word)).astype("uint32")

        assert raw.scales
        bring(raw.scales, self._scales, format.scale_type)
        if raw.zero_points:
            bring(raw.zero_points, self._zero_points, format.zero_point_type)

    def weights(self, raw: Raw, k: Int, count: int) -> list[list[Expr]]:
        """[channel][column], for `count` channels from `k` on. It divides both the run and `k`."""
        steps = self.steps(raw, k, count)
        if not raw.scales:
            return steps
        scales = self.scales(raw)
        return [[self.code.let(step * scale) for step, scale in zip(line, scales)] for line in steps]

    def scales(self, raw: Raw) -> list[Expr]:
        assert raw.scales and isinstance(self.format, Codes)
        return [self.code.let(_float(raw.scales, i, self.format.scale_type)) for i in range(self.width)]

    def steps(self, raw: Raw, k: Int, count: int) -> list[list[Expr]]:
        """The `weights` without their scales."""
        code, format, columns = self.code, self.format, []
        first = lift(k % self.per_word).astype("uint32")
        shift = shift_in_word(first, format.bits) if isinstance(format, Codes) else first * format.bits
        for i in range(self.width):
            word = code.holding([raw.words[i] if count == self.per_word else raw.words[i] >> shift], raw.words.dtype)
            if isinstance(format, Codes):
                columns.append(self._steps_of_codes(format, word[0], count, raw.zero_points, i))
            else:
                columns.append([code.let(_float(word, n, format.dtype)) for n in range(count)])
        return [list(line) for line in zip(*columns)]

    def _steps_of_codes(self, format: Codes, word: Expr, count: int, zero_points: Tensor | None, i: int) -> list[Expr]:
        code, unit, mask = self.code, self._unit, 2**format.bits - 1
        carrier = const(CARRIER * unit, "float32")

        def carried(bytes: Expr, n: int) -> Expr:
            parts = bytes, const(n, "int32"), carrier
            return Expr(call("opsetc_with_second_byte", "float32", *(x.tir for x in parts)), "float32", 1, parts)

        # What is taken from a level, or from a carried code, in turn. Only the last may round.
        subtrahends: list[Expr] = [] if format.levels else [carrier]
        if zero_points and format.zero_point_type == "float32":
            subtrahends.append(code.let(zero_points[i] * unit))
        elif zero_points:
            own = carried(zero_points[0], i)
            subtrahends = [code.let(own - carrier if format.levels else own)]
        elif not format.levels:
            assert format.zero_point is not None
            is_exact = format.zero_point * 256 % 1 == 0 and abs(format.zero_point) < CARRIER
            amounts = [CARRIER + format.zero_point] if is_exact else [CARRIER, format.zero_point]
            subtrahends = [const(x * unit, "float32") for x in amounts]
        if format.levels:
            values = [self._levels[word >> shift_in_word(n, format.bits) & mask] for n in range(count)]
        else:
            quads = [code.let(word >> shift_in_word(n, format.bits) & mask * 0x01010101) for n in range(0, count, QUAD)]
            values = [carried(quads[n // QUAD], n % QUAD) for n in range(count)]
        for subtrahend in subtrahends:
            values = [x - subtrahend for x in values]
        return list(map(code.let, values))

    def _offset(self, group: Int, column: Int, entry: Int, entries: int) -> Int:
        """What changes along the depth goes last, so that the rest can leave a loop."""
        start = (group * (self.columns // self.lanes) + column // self.lanes) * (entries * self.lanes)
        return (start if self.lanes == self.width else start + column % self.lanes) + entry * self.lanes


def lanes_for(format: WeightFormat | None, is_alone: bool = False) -> int:
    """The columns of a strip. With four, threads along the depth read adjacent words, so a block needs no more columns.

    But a GEMM copies floats straight to shared memory, for which it needs whole lines.
    """
    return LINE if not (isinstance(format, Codes) or is_alone) else QUAD


def lanes_of(layer: Layer) -> int:
    return lanes_for(layer.weight_format, is_alone=not (layer.weight_format or layer.is_dynamic))


def packed_weights(code: GpuCode, product: Product) -> PackedWeights:
    weights, layer = product.site.anchor.inputs[1], product.layer
    format = layer.weight_format or UNPACKED
    return PackedWeights(code, weights, format, product.channel_axis, product.by_taps, lanes_of(layer))


def _float(words: Tensor, n: int, dtype: str) -> Expr:
    """Element `n` of the floats that those hold."""
    if dtype == "float32":
        return words[n]
    word, is_high = words[n // 2], n % 2
    if dtype == "bfloat16":
        return (word & 0xFFFF0000 if is_high else word << 16).bitcast("float32")
    return (word >> 16 if is_high else word).astype("uint16").bitcast("float16").astype("float32")


def _pairs(matrix: Array, dtype: str) -> Array:
    """[..., channels, columns] of floats as [..., words, columns]."""
    halves = matrix.astype(numpy_type(dtype)).view("uint16")
    words = halves[..., ::2, :].astype("uint32")
    words[..., : halves.shape[-2] // 2, :] |= halves[..., 1::2, :].astype("uint32") << 16
    return words
