"""How packed weights lie in a library, on any device.

They are in strips of a few outputs, whatever the tile of a kernel, so all that read one constant share its bytes.
Along a strip, each output has a 32-bit word of codes for a few successive channels. Four of those share a position in
the word's four bytes, so that a shift and a mask give four bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from opsetc.dtypes import Array, numpy_type
from opsetc.graph import Value
from opsetc.graph.quantized import QuantizedTensor
from opsetc.relay_ops.kernel import Expr
from opsetc.schedules.weight_formats import unsigned_codes, unsigned_zero_points

# Makes [groups, taps, channels, columns] of an array like the weights, with any number of channels.
ByTaps: TypeAlias = Callable[[Array], Array]
Position = TypeVar("Position", int, Array, Expr)


def shape_by_taps(weights: Value, by_taps: ByTaps) -> tuple[int, ...]:
    return by_taps(np.broadcast_to(np.uint8(0), [*map(int, weights.shape)])).shape


def stored_type(dtype: str) -> str:
    return "uint16" if dtype in ("float16", "bfloat16") else dtype


def in_strips(matrix: Array, dtype: str, lanes: int) -> Array:
    """[groups, taps, entries, columns] as [groups, strips, taps, entries, lanes], with zeros in the spare columns."""
    stored = _in_runs(matrix.astype(numpy_type(dtype), copy=False).view(stored_type(dtype)), lanes)
    return np.moveaxis(stored, -2, 1)


def code_words(by_taps: ByTaps, weights: Value) -> Array:
    """[groups, taps, words, columns]."""
    tensor = quantized(weights)
    rows = _in_runs(by_taps(unsigned_codes(tensor)).swapaxes(-1, -2), 32 // tensor.bits)
    quads = np.ascontiguousarray(rows).view("<u4")
    words = quads[..., 0].copy()
    for i in range(1, quads.shape[-1]):
        words |= quads[..., i] << (i * tensor.bits)
    return np.asarray(words.view("int32").swapaxes(-1, -2))


def shift_in_word(channel: Position, bits: int) -> Position:
    """Where the code lies, for a channel that is counted from the word's first."""
    shift: Position = channel % 4 * 8 + channel // 4 * bits
    return shift


def block_scales(channel_axis: int, by_taps: ByTaps, weights: Value) -> Array:
    """[groups, taps, blocks, columns]."""
    tensor = quantized(weights)
    return by_taps(_for_each_output(tensor, tensor.scales, channel_axis))


def block_zero_points(channel_axis: int, by_taps: ByTaps, weights: Value) -> Array:
    """Likewise."""
    tensor = quantized(weights)
    return by_taps(_for_each_output(tensor, unsigned_zero_points(tensor), channel_axis))


def quantized(weights: Value) -> QuantizedTensor:
    assert weights.quantized
    return weights.quantized


def _for_each_output(tensor: QuantizedTensor, per_block: Array, channel_axis: int) -> Array:
    """With the blocks of all other axes written out."""
    for axis, (size, block) in enumerate(zip(tensor.shape, tensor.block)):
        if axis != channel_axis % len(tensor.shape) and block > 1:
            per_block = per_block.take(np.arange(size) // block, axis)
    return per_block


def _in_runs(array: Array, length: int) -> Array:
    """The last axis as [runs, length], with zeros at its end."""
    if spare := -array.shape[-1] % length:
        array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)])
    return array.reshape(*array.shape[:-1], -1, length)
