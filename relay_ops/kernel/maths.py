"""Mathematical functions on scalars and vectors.

LLVM turns exp, erf and their like into scalar calls of libm, so the f32 ones are polynomials here, good to a few units
in the last place. The coefficients are minimax fits of the relative error. In f64 the exponentials are
Taylor series, and the rest goes to libm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import wraps

from opsetc.dtypes import UNSIGNED, item_size, value_range
from opsetc.relay_ops.kernel.expr import (
    Expr,
    Names,
    Scalar,
    const,
    intrinsic,
    let,
    maximum,
    minimum,
    select,
    tirx,
    unify,
)
from opsetc.relay_ops.kernel.writer import dialect

_LN2_HIGH = 0.693145751953125  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LIBM_COST = 100  # in operations that LLVM would vectorise; threads share out a loop by its cost
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits
_EXPM1_SERIES = (1.0, 0.499992311, 0.166671157, 0.0418902747, 0.0083125066)  # (e^r - 1) / r, for |r| <= ln(2) / 2
_LN2_HIGH_F64 = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW_F64 = 1.9082149292705877e-10
_EXPM1_SERIES_F64 = tuple(1 / math.factorial(n) for n in range(1, 14))
_EXP2_RATIO = (25.0391273, 8.67784595)  # a, b in 2^r = (a + br + r^2) / (a - br + r^2), for |r| <= 1 / 2
_ERF_NUMERATOR = (1.12837887, 0.310467676, 0.0669286221, 0.00839760541, 0.000300249454)
_ERF_DENOMINATOR = (1.0, 0.608469939, 0.162178428, 0.0243839938, 0.00211583582, 1.75671284e-05)
_ERF_SATURATION = 3.9
# The area of the normal distribution beyond x, to the power -1/16.
_NORMAL_TAIL_ROOT = (
    1.04427395, 0.0520694959, 0.0221081197, 0.00336390282, 8.75277199e-05, 3.39113427e-05, 7.82827907e-06,
)  # fmt: skip
# erfinv(x) / x with w = -log(1 - x^2): in w - 2.5 while w < 5, and then in sqrt(w) - 3.
_ERFINV_CENTRE = (
    1.50140935, 0.246640766, -0.00417734652, -0.00125375888, 0.00021831298, -4.38034671e-06,
    -3.45477951e-06, 3.42224709e-07, 2.26059776e-08,
)  # fmt: skip
_ERFINV_TAIL = (
    2.83297697, 1.00167466, 0.00943685145, -0.00763017325, 0.00575394959, -0.0036477574,
    0.00131370653, 7.67749891e-05, -0.000171212395,
)  # fmt: skip


def libm(name: str, *operands: Scalar) -> Expr:
    """A call of the C library's function for each lane. `name` is that of the f64 version."""
    arguments = unify(*operands)
    dtype, lanes = arguments[0].dtype, arguments[0].lanes
    if lanes > 1:
        first, *rest = (libm(name, *(x.shuffle([lane]) for x in arguments)) for lane in range(lanes))
        return first.shuffle(range(lanes), *rest)
    call = dialect().libm(name, dtype, [x.tir for x in arguments])
    result = Expr(call, dtype, 1, arguments, risky=True)  # too slow to evaluate on the side not taken
    result.cost += _LIBM_COST
    return result


def _is_for_libm(x: Expr) -> bool:
    return x.dtype != "float32" or dialect().has_quick_libm


def _for_f32(f64: Callable[[Expr], Expr]) -> Callable[[Callable[[Expr], Expr]], Callable[[Expr], Expr]]:
    def decorate(f32: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        return wraps(f32)(lambda x: let(x, f32 if x.dtype == "float32" else f64))

    return decorate


def f32_or_libm(f32: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """For f64, the C library's function of the same name stands in."""
    return _for_f32(lambda x: libm(f32.__name__, x))(f32)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with `coefficients`, lowest degree first."""

    def horner(x: Expr) -> Expr:
        result = const(coefficients[-1], x.dtype)
        for coefficient in reversed(coefficients[:-1]):
            result = result * x + coefficient
        return result

    return let(x, horner)


def wrapping(operate: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """A sum, difference or product that wraps round on unsigned integers.

    Where the code generator assumes that they never do, it is taken at twice the width, which LLVM undoes.
    """

    def wrapped(a: Expr, b: Expr) -> Expr:
        if a.dtype not in ("uint32", "uint64") or dialect().unsigned_wraps:
            return operate(a, b)
        bits = 8 * item_size(a.dtype)
        return operate(*(x.astype(f"int{bits}").astype(f"int{2 * bits}") for x in (a, b))).astype(a.dtype)

    return wrapped


def clamp(x: Scalar, low: Scalar, high: Scalar) -> Expr:
    return minimum(maximum(x, low), high)


def absolute(x: Expr) -> Expr:
    if x.dtype in UNSIGNED:
        return x
    return intrinsic("llvm.fabs", x) if x.is_float else let(x, lambda x: select(x < 0, -x, x))


def floor(x: Expr) -> Expr:
    return intrinsic("llvm.floor", x) if x.is_float else x


def ceil(x: Expr) -> Expr:
    return intrinsic("llvm.ceil", x) if x.is_float else x


def trunc(x: Expr) -> Expr:
    return intrinsic("llvm.trunc", x) if x.is_float else x


def round_half_even(x: Expr) -> Expr:
    return intrinsic("llvm.nearbyint", x) if x.is_float else x


def round_half_away(x: Expr) -> Expr:
    return intrinsic("llvm.round", x) if x.is_float else x


def sqrt(x: Expr) -> Expr:
    return intrinsic("llvm.sqrt", x)


def copysign(magnitude: Scalar, sign: Expr) -> Expr:
    return intrinsic("llvm.copysign", *unify(magnitude, sign))


def rounded(x: Expr) -> Expr:
    """`x`, kept from fusing with a later addition. For products whose rounding decides an index or a tie."""
    return intrinsic("llvm.arithmetic.fence", x)


def is_nan(x: Expr) -> Expr:
    return let(x, lambda x: x != x)


def saturating_cast(x: Expr, dtype: str) -> Expr:
    """A float truncated to an integer type, or the nearer end of that type's range. NaN gives 0."""
    low, high = value_range(dtype)

    def convert(x: Expr) -> Expr:
        if item_size(dtype) < 4:  # both ends are exact floats
            return clamp(select(x == x, x, 0.0), low, high).astype("int32").astype(dtype)
        # LLVM's conversion of a value out of range is poison, so that value is replaced first.
        inside = select((x >= float(low)) & (x < float(high + 1)), x, 0.0)
        return select(x >= float(high + 1), high, select(x <= float(low), low, inside.astype(dtype)))

    return let(x.astype("float32") if x.dtype == "float16" else x, convert)


def _with_reduced_argument(x: Expr, finish: Callable[[Expr, Expr], Expr]) -> Expr:
    """`finish(n, e^r - 1)`, where x = n ln(2) + r. The bits of n above those that an exponent needs are junk."""
    rounder, high, low, series, bits = (
        (ROUNDER, _LN2_HIGH, _LN2_LOW, _EXPM1_SERIES, "uint32")
        if x.dtype == "float32"
        else (1.5 * 2**52, _LN2_HIGH_F64, _LN2_LOW_F64, _EXPM1_SERIES_F64, "uint64")
    )

    def split(x: Expr, shifted: Expr) -> Expr:
        r = let(shifted - rounder, lambda n: n * -low + (n * -high + x))
        return let(let(r, lambda r: polynomial(r, series) * r), lambda q: finish(shifted.bitcast(bits), q))

    return let(x, lambda x: let(x * math.log2(math.e) + rounder, lambda shifted: split(x, shifted)))


def _power_of_two(n: Expr) -> Expr:
    return ((n + 127) << 23).bitcast("float32") if n.dtype == "uint32" else ((n + 1023) << 52).bitcast("float64")


def exp(x: Expr) -> Expr:
    def scale(n: Expr, q: Expr) -> Expr:  # in two steps, to reach subnormals and infinity
        return let(n >> 1, lambda half: (q + 1.0) * _power_of_two(half) * _power_of_two(n - half))

    return _with_reduced_argument(clamp(x, *((-105.0, 89.0) if x.dtype == "float32" else (-746.0, 710.0))), scale)


@_for_f32(exp)
def exp_of_negative(x: Expr) -> Expr:
    """A cheaper `exp` for x <= 0, which flushes subnormal results to zero."""
    return _with_reduced_argument(maximum(x, -88.0), lambda n, q: let(_power_of_two(n), lambda s: q * s + s))


def expm1(x: Expr) -> Expr:
    """e^x - 1, for x up to 88."""
    clamped = clamp(x, -20.0 if x.dtype == "float32" else -40.0, 88.0)
    return _with_reduced_argument(clamped, lambda n, q: let(_power_of_two(n), lambda s: q * s + (s - 1.0)))


def tanh(x: Expr) -> Expr:
    return let(expm1(minimum(x * 2.0, 20.0 if x.dtype == "float32" else 40.0)), lambda e: e / (e + 2.0))


@_for_f32(lambda x: 1.0 / (exp(-x) + 1.0))
def sigmoid(x: Expr) -> Expr:
    """With e^-x = 2^n 2^r, and 2^r as a ratio of two quadratics, which shares the division that is needed anyway.

    At the ends of the clamp, 2^n is 0 or infinity.
    """
    names, (constant, linear) = Names(), _EXP2_RATIO
    exponent = names.add(clamp(x * -math.log2(math.e), -127.0, 128.0))
    shifted = names.add(exponent + (ROUNDER + 127))
    r = names.add(exponent - (shifted - (ROUNDER + 127)))
    above, below = (r + linear) * r + constant, names.add((r - linear) * r + constant)
    return names.around(below / (above * (shifted.bitcast("uint32") << 23).bitcast("float32") + below))


@f32_or_libm
def erf(x: Expr) -> Expr:
    ratio = let(x * x, lambda z: x * polynomial(z, _ERF_NUMERATOR) / polynomial(z, _ERF_DENOMINATOR))
    return let(ratio, lambda ratio: select(absolute(x) >= _ERF_SATURATION, copysign(1.0, x), ratio))


@_for_f32(lambda x: libm("erfc", x * -math.sqrt(0.5)) * 0.5)
def normal_cdf(x: Expr) -> Expr:
    """Good to 2e-6. It is cheaper than going through `erf`, where the lower tail would also cancel."""
    inverse_tail = polynomial(absolute(x), _NORMAL_TAIL_ROOT)
    for _ in range(4):
        inverse_tail = let(inverse_tail, lambda root: root * root)
    return let(1.0 / inverse_tail, lambda tail: select(x < 0.0, tail, 1.0 - tail))


def _log_near_one(m: Expr, terms: int) -> Expr:
    s = let(m, lambda m: (m - 1.0) / (m + 1.0))
    return let(s, lambda s: s * polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)]))


@f32_or_libm
def log(x: Expr) -> Expr:
    sqrt_half = 0x3F3504F3
    tiny = x < 2.0**-126

    def from_bits(bits: Expr) -> Expr:  # x = m 2^e, with m between sqrt(1/2) and sqrt(2)
        e = (bits >> 23).astype("float32") - select(tiny, const(23, "float32"), 0.0)
        return e * math.log(2) + _log_near_one(((bits & 0x7FFFFF) + sqrt_half).bitcast("float32"), terms=5)

    usual = let(select(tiny, x * 2.0**23, x).bitcast("int32") - sqrt_half, from_bits)
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), usual, special)


@f32_or_libm
def log1p(x: Expr) -> Expr:
    # The second term puts back what rounding 1 + x lost.
    return let(x + 1.0, lambda u: log(u) + select((u > 0.0) & (u < 2.0**24), (x - (u - 1.0)) / u, 0.0))


def _erfinv_by_iteration(x: Expr) -> Expr:
    def improve(a: Expr, y: Expr) -> Expr:  # Halley's step, which triples the correct digits
        excess = select(a < 0.5, libm("erf", y) - a, (1.0 - a) - libm("erfc", y))
        return let(excess * exp(y * y) * (math.sqrt(math.pi) / 2), lambda step: y - step / (y * step + 1.0))

    def of_magnitude(a: Expr) -> Expr:
        # Winitzki's approximation, good to 0.2%, is the start.
        w = -log1p(-(a * a))
        y = let(w, lambda w: let(2 / (math.pi * 0.147) - w * 0.5, lambda t: sqrt(sqrt(t * t + w / 0.147) - t)))
        for _ in range(3):
            y = let(y, lambda y: improve(a, y))
        return select(a == 1.0, math.inf, y)

    return copysign(let(absolute(x), of_magnitude), x)


@_for_f32(_erfinv_by_iteration)
def erfinv(x: Expr) -> Expr:
    def ratio(w: Expr) -> Expr:
        tail = select(w == math.inf, w, polynomial(sqrt(w) - 3.0, _ERFINV_TAIL))
        return select(w < 5.0, polynomial(w - 2.5, _ERFINV_CENTRE), tail)

    return x * let(-log((1.0 - x) * (x + 1.0)), ratio)


def _log2_widened(a: Expr) -> Expr:
    """log2 of an f32 that is not negative, as an f64 with 40 good bits."""
    sqrt_half = 0x3FE6A09E667F3BCD

    def from_bits(bits: Expr) -> Expr:
        m = ((bits & (2**52 - 1)) + sqrt_half).bitcast("float64")
        e = ((bits.astype("uint64") >> 32).astype("int32") >> 20).astype("float64")  # AVX2 lacks these for i64
        return _log_near_one(m, terms=8) * math.log2(math.e) + e

    def of_wide(a: Expr) -> Expr:
        return select(a == 0.0, -math.inf, select(a < math.inf, let(a.bitcast("int64") - sqrt_half, from_bits), a))

    return let(a.astype("float64"), of_wide)


def _exp2_narrowed(t: Expr) -> Expr:
    """2^t for an f64, as an f32."""
    rounder = 1.5 * 2**52 + 1023
    series = [math.log(2) ** n / math.factorial(n) for n in range(10)]

    def scale(t: Expr, shifted: Expr) -> Expr:
        return polynomial(t - (shifted - rounder), series) * (shifted.bitcast("uint64") << 52).bitcast("float64")

    return let(clamp(t, -200.0, 200.0), lambda t: let(t + rounder, lambda n: scale(t, n))).astype("float32")


def power(base: Expr, exponent: Expr) -> Expr:
    """C's `pow`. For f32 the logarithm is taken in f64, so that powers which f32 can hold come out exactly."""

    def of(x: Expr, y: Expr) -> Expr:
        is_one = (y == 0.0) | (absolute(x) == 1.0)
        magnitude = _exp2_narrowed(select(is_one, 0.0, _log2_widened(absolute(x)) * y.astype("float64")))
        is_whole = trunc(y) == y
        is_odd = is_whole & (trunc(y * 0.5) * 2.0 != y)
        signed = copysign(magnitude, select(is_odd, x, 1.0))
        return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, signed)

    x, y = unify(base, exponent)
    return libm("pow", x, y) if _is_for_libm(x) else let(x, lambda x: let(y, lambda y: of(x, y)))


def fmod(dividend: Expr, divisor: Expr) -> Expr:
    """C's `fmod`. A vector of f32 whose quotients are all exact integers of f32 takes one step."""
    x, y = unify(dividend, divisor)
    if _is_for_libm(x):
        return libm("fmod", x, y)

    def of_magnitudes(a: Expr, b: Expr) -> Expr:
        if a.lanes == 1:
            return _long_division(a, b)

        def by_quotient(quotient: Expr) -> Expr:
            slow = _long_division(a, b)
            slow.risky = True  # so that it is a branch
            quick = _not_negative(intrinsic("llvm.fma", quotient, -b, a), b)
            return select(count_true(~(quotient < 2.0**23)) == 0, quick, slow)

        return let(trunc(a / b), by_quotient)

    def signed(x: Expr, a: Expr, b: Expr) -> Expr:
        return copysign(let(of_magnitudes(a, b), lambda rest: select(a < b, a, rest)), x)

    return let(x, lambda x: let(absolute(x), lambda a: let(absolute(y), lambda b: signed(x, a, b))))


def _long_division(a: Expr, b: Expr) -> Expr:
    """The remainder of two magnitudes, in f64 and with no branch. A fused multiply-add keeps each step exact."""
    names = Names()
    rest, size = names.add(a.astype("float64")), names.add(b.astype("float64"))
    inverse = names.add(1.0 / size)
    for _ in range(6):  # the quotient is below 2^277, and a step takes 51 bits off it
        rest = names.add(intrinsic("llvm.fma", round_half_even(rest * inverse), -size, rest))
    return names.around(_not_negative(rest, size).astype("float32"))


def _not_negative(rest: Expr, size: Expr) -> Expr:
    return let(rest, lambda rest: select(rest < 0.0, rest + size, rest))


def across_lanes(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All lanes of `x` combined into a scalar. Their number must be a power of two."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    return let(x, lambda x: across_lanes(combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes))), combine))


def count_true(mask: Expr) -> Expr:
    """How many lanes of a boolean vector are true."""
    total = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", mask.astype("int32").tir)
    return Expr(total, "int32", 1, [mask]).astype("int64")
