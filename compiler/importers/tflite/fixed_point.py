"""The fixed-point routines of TFLite's reference kernels, bit for bit.

All values are i32. A 16-bit number is held in an i32 too, and `bits` says which width a routine works at. The format
Qm has m integer bits beside the sign, and the rest for the fraction.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from opsetc.dtypes import Array
from opsetc.graph import Value, constant, require
from opsetc.graph.nodes import ValueLike
from opsetc.importers.tflite.magnitudes import magnitude
from opsetc.relay_ops.core.arithmetic import Abs, at_least, clip, equal, like, where
from opsetc.relay_ops.core.bitwise import BitwiseAnd, BitwiseLeftShift, BitwiseRightShift
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.fixed_point import BitLength, HighMultiply, Rescale, RoundingShift

INT32_MAX = 2**31 - 1
LARGEST_MULTIPLIER = 2.0**30


def split_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """The Q0 significands and the exponents of real numbers. Those below 2^-32 become 0."""
    require(np.all(np.abs(real) < LARGEST_MULTIPLIER), "the scales are too far apart for fixed-point arithmetic")
    fraction, exponent = np.frexp(np.asarray(real, "float64"))
    significand = np.trunc(fraction * 2**31 + np.copysign(0.5, fraction))
    carried = significand == 2**31
    significand, exponent = np.where(carried, 2**30, significand), exponent + carried
    return np.where(exponent < -31, 0, significand).astype("int32"), np.where(exponent < -31, 0, exponent)


def rescale(x: Value, real: ArrayLike, ties_away: bool = True) -> Value:
    """`x * real`, rounded as the reference kernels do. `real` may hold one number for each index of the last axis."""
    significand, exponent = split_multiplier(real)
    if x.dtype == "int32":
        return rescale_small(x, real, ties_away) or apply_multiplier(x, significand, exponent, ties_away)
    # Sums of 16-bit products get a 16-bit multiplier, and one rounding.
    shift = (15 - exponent).astype("int64")
    require(np.all(shift > 0), "the scales are too far apart for fixed-point arithmetic")
    return cast(shift_right(x * short_significand(significand) + (1 << (shift - 1)), shift), "int32")


def rescale_small(x: Value, real: ArrayLike, ties_away: bool, offset: int = 0) -> Value | None:
    """`rescale(x) + offset` in one step, if the numbers are sure to be small enough for that.

    With a count of c, the two roundings of t = x * significand >> 30 are ((t + 1 >> 1) + 2^(c - 1)) >> c, which is
    (t + 1 + 2^c) >> (c + 1). Ties go away from zero if a negative number loses 1 between the roundings.
    """
    significand, exponent = split_multiplier(real)
    if x.dtype != "int32" or np.any(exponent > 0) or magnitude(x) >= Rescale.LIMIT:
        return None
    count = -exponent.astype("int64")
    addend = 1 + (count > 0) * 2**count + offset * 2 ** (count + 1)
    if np.any(np.abs(addend) + 2 >= 2**30):
        return None
    usual = like(x, addend)
    if_negative = like(x, addend - 2 * (count > 0)) if ties_away else usual
    return Rescale()(x, like(x, significand), if_negative, usual, like(x, count + 1))


def short_significand(significand: Array) -> Array:
    return np.minimum((significand.astype("int64") + 2**15) >> 16, 2**15 - 1)  # type: ignore[no-any-return]


def apply_multiplier(x: Value, significand: ValueLike, exponent: ValueLike, ties_away: bool = True) -> Value:
    """`x * significand * 2^(exponent - 31)`. It is rounded twice: after the product, and after the shift."""
    exponent = like(x, exponent)
    left, right = at_least(exponent, 0), at_least(-exponent, 0)
    high = multiply(x if _is_zero(left) else shift_left(x, left), significand)
    return high if _is_zero(right) else RoundingShift(ties_away=ties_away)(high, right)


def _is_zero(x: Value) -> bool:
    return x.foldable and not x.array().any()


def multiply(a: Value, b: ValueLike, bits: int = 32) -> Value:
    """Qm times Qn, as Q(m + n)."""
    return HighMultiply()(a if bits == 32 else a * 2 ** (32 - bits), like(a, b))


def shift_left(x: Value, count: ValueLike) -> Value:
    return BitwiseLeftShift()(x, like(x, count))


def shift_right(x: Value, count: ValueLike) -> Value:
    return BitwiseRightShift()(x, like(x, count))


def rounding_shift(x: Value, count: ValueLike) -> Value:
    return RoundingShift()(x, like(x, count))


def saturating_shift(x: Value, count: int, bits: int = 32) -> Value:
    """`x * 2^count`, or the nearest number that `bits` bits hold."""
    limit = 2 ** max(bits - 1 - count, 0)
    return where(x >= limit, 2 ** (bits - 1) - 1, shift_left(at_least(x, -limit), min(count, bits - 1))) if count else x


def _fixed(real: float, integer_bits: int, bits: int) -> int:
    """A constant. A 16-bit one is the 32-bit one rounded again."""
    return math.floor(math.ldexp(round(math.ldexp(real, 31 - integer_bits)), bits - 32) + 0.5)


def exp_of_negative(x: Value, integer_bits: int, bits: int = 32) -> Value:
    """e^x as Q0, for x <= 0: a series for the last quarter, times a constant for each higher bit of -x."""
    fraction_bits, largest = bits - 1 - integer_bits, 2 ** (bits - 1) - 1
    quarter = 2 ** (fraction_bits - 2)
    small = BitwiseAnd()(x, like(x, quarter - 1)) - quarter
    t = small * 2**integer_bits + 2 ** (bits - 4)  # the distance from -1/8
    square = multiply(t, t, bits)
    higher = rounding_shift(multiply(square, square, bits), 2) + multiply(square, t, bits)
    series = t + rounding_shift(multiply(higher, _fixed(1 / 3, 0, bits), bits) + square, 1)
    centre = _fixed(math.exp(-1 / 8), 0, bits)
    result = multiply(series, centre, bits) + centre
    result = clip(result, 0, largest) if bits == 16 else result
    for power in range(-2, min(integer_bits, 5)):
        is_clear = equal(BitwiseAnd()(small - x, like(x, 2 ** (fraction_bits + power))), 0)
        result = where(is_clear, result, multiply(result, _fixed(math.exp(-(2.0**power)), 0, bits), bits))
    if integer_bits > 5:
        result = where(x < -32 * 2**fraction_bits, 0, result)
    return where(equal(x, 0), largest, result)


def _two_over_one_plus(x: Value, bits: int) -> Value:
    """2 / (1 + x) as Q2, for a Q0 x >= 0, by three steps of Newton's method."""
    half = shift_right(x, 1) + 2 ** (bits - 2)
    estimate = multiply(half, _fixed(-32 / 17, 2, bits), bits) + _fixed(48 / 17, 2, bits)
    for _ in range(3):
        error = 2 ** (bits - 3) - multiply(half, estimate, bits)
        estimate += saturating_shift(multiply(estimate, error, bits), 2, bits)
    return estimate


def one_over_one_plus(x: Value, bits: int = 32) -> Value:
    return saturating_shift(_two_over_one_plus(x, bits), 1, bits)


def logistic16(x: Value) -> Value:
    """From 16-bit Q3 to Q0."""
    positive = one_over_one_plus(exp_of_negative(-Abs()(x), 3, 16), 16)
    return where(equal(x, 0), 2**14, where(x > 0, positive, 2**15 - 1 - positive))


def tanh16(x: Value, integer_bits: int) -> Value:
    """From 16 bits with `integer_bits` to Q0."""
    positive = saturating_shift(_two_over_one_plus(exp_of_negative(-Abs()(x), integer_bits + 1, 16), 16) - 2**13, 2, 16)
    return where(equal(x, 0), 0, where(x > 0, positive, -positive))


def inverse_root(x: Value) -> tuple[Value, Value]:
    """1 / sqrt(x) of integers, as a significand and an exponent. That of 0 is 1."""
    is_large = x >= 2**29
    reduced = where(is_large, shift_right(x, 2), at_least(x, 2))
    pairs = shift_right(31 - BitLength()(reduced), 1) - 1
    half = rounding_shift(shift_right(shift_left(reduced, pairs * 2), 1), 1)
    estimate = constant(2**28, "int32")
    for _ in range(5):  # Newton's method, in Q3
        cube = saturating_shift(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = saturating_shift(multiply(estimate, _fixed(1.5, 3, 32)) - multiply(half, cube), 3)
    exponent = pairs - 11 - cast(is_large, "int32")
    significand = shift_left(multiply(estimate, _fixed(math.sqrt(0.5), 0, 32)), at_least(exponent, 0))
    return where(x <= 1, INT32_MAX, significand), where((x <= 1) | (exponent > 0), 0, exponent)
