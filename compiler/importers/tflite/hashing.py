"""Locality-sensitive hashing, and FarmHash's 64-bit fingerprint on which it is defined."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from opsetc import limits
from opsetc.dtypes import FLOATS, item_size
from opsetc.graph import Value, constant, dims, require
from opsetc.graph.nodes import ValueLike
from opsetc.importers.tflite.fixed_point import shift_left, shift_right
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.relay_ops.core.arithmetic import like
from opsetc.relay_ops.core.bitwise import BitwiseXor
from opsetc.relay_ops.core.conversion import Reinterpret, cast
from opsetc.relay_ops.core.movement import arange, broadcast_to, concat, narrow
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import require_rank, require_shape, require_type

SPARSE, DENSE = 1, 2

K0, K1, K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))

Words: TypeAlias = Callable[[int], Value]  # the little-endian word of each key that starts at a byte
Pair: TypeAlias = tuple[Value, Value]


def _rotated(x: Value, count: int) -> Value:
    return shift_right(x, count) + shift_left(x, 64 - count)


def _folded(x: Value) -> Value:
    return BitwiseXor()(x, shift_right(x, 47))


def _mixed(u: Value, v: Value, factor: ValueLike) -> Value:
    multiplier = like(u, factor)
    mixed: Value = _folded(BitwiseXor()(v, _folded(BitwiseXor()(u, v) * multiplier)) * multiplier) * multiplier
    return mixed


def fingerprint(keys: Value) -> Value:
    """Of keys of at least 4 bytes, which lie along the last axis as u64."""
    length = int(keys.shape[-1])

    def word(start: int, size: int = 8) -> Value:
        return reduce("sum", shift_left(narrow(keys, -1, start, size), np.arange(size) * 8), [-1])

    factor = K2 + np.uint64(2 * length)
    if length < 8:
        return _mixed(word(0, 4) * 8 + length, word(length - 4, 4), factor)
    if length <= 16:
        a, b = word(0) + K2, word(length - 8)
        return _mixed(_rotated(b, 37) * factor + a, (_rotated(a, 25) + b) * factor, factor)
    if length > 64:
        return _long_fingerprint(word, length)

    def of_four(a: Value, b: Value, c: Value, d: Value, addend: ValueLike) -> Pair:
        total = _rotated(a + b, 43) + _rotated(c, 30) + d
        return total, _mixed(total, a + _rotated(b + addend, 18) + c, factor)

    first = word(0) * (K1 if length <= 32 else K2)
    y, z = of_four(first, word(8), word(length - 8) * factor, word(length - 16) * K2, K2)
    if length <= 32:
        return z
    tail = (y + word(length - 32)) * factor, (z + word(length - 24)) * factor
    return of_four(word(16) * factor, word(24), *tail, first)[1]


def _long_fingerprint(word: Words, length: int) -> Value:
    def half_block(start: int, a: Value, b: Value) -> Pair:
        a, last = a + word(start), word(start + 24)
        total = a + word(start + 8) + word(start + 16)
        return total + last, _rotated(b + a + last, 21) + _rotated(total, 44) + a

    seed, zero = constant(81, "uint64"), constant(0, "uint64")
    x, y = seed * K2 + word(0), seed * K1 + 113
    z, v, w = _folded(y * K2 + 113) * K2, (zero, zero), (zero, zero)
    factor, weight = constant(K1), 1
    starts = [*range(0, length - 64, 64), length - 64]
    for start in starts:
        if start == starts[-1]:
            factor, weight, shifted = z % 256 * 2 + K1, 9, w[0] + (length - 1) % 64
            v, w = (v[0] + shifted, v[1]), (v[0] + shifted * 2, w[1])
        x = BitwiseXor()(_rotated(x + y + v[0] + word(start + 8), 37) * factor, w[1] * weight)
        y = _rotated(y + v[1] + word(start + 48), 42) * factor + v[0] * weight + word(start + 40)
        z = _rotated(z + w[0], 33) * factor
        v, w = half_block(start, v[1] * factor, x + w[0]), half_block(start + 32, z + w[1], y + word(start + 16))
        x, z = z, x
    return _mixed(_mixed(v[0], w[0], factor) + _folded(y) * K0 + z, _mixed(v[1], w[1], factor) + x, factor)


def _bytes_of_rows(x: Value) -> Value:
    size = item_size(x.dtype)
    bits = x if x.dtype == "bool" else Reinterpret(f"uint{8 * size}")(x)
    parts = shift_right(unsqueeze(cast(bits, "uint64"), -1), np.arange(size) * 8) % 256
    return reshape(parts, [x.shape[0], dims.product(parts.shape[1:])])


@converts("LSH_PROJECTION", plain=True)
def lsh_projection(op: Operator, seeds: Value, x: Value, weights: Value | None = None) -> Value:
    """Each seed gives a bit: the sign of the weighted sum of the fingerprints of that seed followed by each row."""
    require(op["type"] in (SPARSE, DENSE), f"the type {op['type']} is neither sparse nor dense")
    require_rank(seeds, 2, "the seeds")
    require_type(seeds, FLOATS, "the seeds")
    require(x.rank > 0 and dims.is_static(seeds.shape[1], *x.shape[1:]), "the rows must have fixed sizes")
    require(seeds.shape[1] <= 32, f"the seeds {seeds} give more than 32 bits")
    parts = unsqueeze(_bytes_of_rows(reshape(cast(seeds, "float32"), [-1])), 1), _bytes_of_rows(x)
    keys = concat([broadcast_to(part, [seeds.size, x.shape[0], part.shape[-1]]) for part in parts], 2)
    limits.check(int(keys.shape[2]), limits.MAX_PARTS, "a key has {} bytes")
    terms = cast(Reinterpret("int64")(fingerprint(keys)), "float64")
    if weights:
        require_shape(weights, x.shape[:1], "the weights")
        terms *= cast(weights, "float64")
    bits = cast(reduce("sum", terms, [1]) > 0, "int32")
    if op["type"] == DENSE:
        return bits
    places = cast(seeds.shape[1] - 1 - arange(seeds.shape[1]), "int32")
    return reduce("sum", shift_left(reshape(bits, seeds.shape), places), [1])
