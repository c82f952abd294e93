"""Activation functions. They run in the epilogues of heavy kernels, so each instruction counts."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from opsetc.dtypes import FLOATS, NUMBERS, Array, value_range
from opsetc.graph import Value, dims, require
from opsetc.relay_ops.core.arithmetic import clip, where
from opsetc.relay_ops.core.elementwise import Unary, unary
from opsetc.relay_ops.core.movement import broadcast_to
from opsetc.relay_ops.core.shapes import as_scalar, reshape
from opsetc.relay_ops.core.transcendental import erf, real
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type
from opsetc.relay_ops.kernel import Expr, let, maths, maximum, minimum, select

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _hard_sigmoid(x: Expr) -> Expr:
    return maths.clamp(x * (1 / 6) + 0.5, 0.0, 1.0)


def _mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2). It reaches 1 long before n overflows.
    n = let(maths.exp(minimum(x, 20.0)), lambda e: e * (e + 2.0))
    return x * let(n, lambda n: n / (n + 2.0))


def _soft_plus(x: Expr) -> Expr:
    return maximum(x, 0.0) + maths.log1p(maths.exp_of_negative(-maths.absolute(x)))


_activation = partial(real, types=FLOATS)

Relu = unary("Relu", NUMBERS, lambda x: maximum(x, 0), lambda x: np.maximum(x, 0))
Sigmoid = real("Sigmoid", maths.sigmoid, lambda x: 1 / (1 + np.exp(-x)))
HSigmoid = _activation("HSigmoid", _hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6, since=5)
HSwish = _activation("HSwish", lambda x: x * _hard_sigmoid(x), lambda x: x * np.clip(x + 3, 0, 6) / 6, since=4)
Mish = _activation("Mish", _mish, lambda x: x * np.tanh(np.logaddexp(x, 0)), since=4)
SoftPlus = _activation("SoftPlus", _soft_plus, lambda x: np.logaddexp(x, 0), since=4)
SoftSign = _activation("SoftSign", lambda x: x / (maths.absolute(x) + 1.0), lambda x: x / (1 + np.abs(x)), since=9)
Silu = _activation("Silu", lambda x: x * maths.sigmoid(x), lambda x: x / (1 + np.exp(-x)), since=INTERNAL)


@op(since=1)
class Clamp(Unary):
    """On integers, the bounds are rounded inwards."""

    min: float
    max: float

    def result_type(self, *inputs: Value) -> str:
        require(self.min <= self.max, f"the lower bound {self.min} is above the upper bound {self.max}")
        return super().result_type(*inputs)

    def _bounds(self, dtype: str) -> tuple[float, float]:
        if dtype in FLOATS:
            return self.min, self.max
        lowest, highest = value_range(dtype)
        low, high = (min(max(bound, lowest), highest) for bound in (self.min, self.max))
        return math.ceil(low), math.floor(high)

    def scalar(self, x: Expr) -> Expr:
        return maths.clamp(x, *self._bounds(x.dtype))

    def reference(self, x: Array) -> Any:
        return np.clip(x, *np.array(self._bounds(x.dtype.name), x.dtype))

    def propagate(self, *inputs: Value) -> Any:
        low, high = map(int, self._bounds(inputs[0].dtype))
        return [dims.clamp(dim, low, high) for dim in inputs[0].ints()]


@op(since=1)
class Elu(Unary):
    alpha: float
    types = FLOATS

    def scalar(self, x: Expr) -> Expr:
        return select(x < 0.0, maths.expm1(x) * self.alpha, x)

    def reference(self, x: Array) -> Any:
        return np.where(x < 0, self.alpha * np.expm1(x), x)


@op(since=7)
class Gelu(Unary):
    approximation_mode: Literal["erf", "tanh"] = "erf"
    types = FLOATS

    def scalar(self, x: Expr) -> Expr:
        if self.approximation_mode == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
            return x * maths.sigmoid(x * (x * x * (2 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE))
        return x * maths.normal_cdf(x)

    def reference(self, x: Array) -> Any:
        x = x.astype("float64")
        if self.approximation_mode == "tanh":
            return x / 2 * (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3)))
        return x / 2 * (1 + erf(x / math.sqrt(2)))


@op(since=2, name="Gelu")
class GeluV0(Op):
    def expand(self, x: Value) -> Value:
        return Gelu()(x)


@op(since=4)
class Swish(Op):
    def expand(self, x: Value, beta: Value | None = None) -> Value:
        require_type(x, FLOATS)
        if beta is None or (beta.foldable and beta.array().ravel().tolist() == [1]):
            return Silu()(x)
        return x * Sigmoid()(x * as_scalar(beta, "beta"))


@op(since=1)
class HardSigmoid(Op):
    def expand(self, x: Value, alpha: Value, beta: Value) -> Value:
        require_type(x, FLOATS)
        return clip(x * as_scalar(alpha, "alpha") + as_scalar(beta, "beta"), 0, 1)


@op(since=1)
class Selu(Op):
    def expand(self, x: Value, alpha: Value, lambda_value: Value) -> Value:
        unscaled = where(x < 0, Elu(1.0)(x) * as_scalar(alpha, "alpha"), x)
        return unscaled * as_scalar(lambda_value, "lambda")


def leaky(x: Value, slope: Value | float) -> Value:
    """`x` where it is positive, and `x * slope` elsewhere. The slope broadcasts by NumPy's rule."""
    return where(x < 0, x * slope, x)


@op(since=1)
class PRelu(Op):
    """A list of slopes runs along the channels if it is as long as they are, and otherwise along the last axis."""

    def expand(self, x: Value, slope: Value) -> Value:
        if slope.rank == 1 and x.rank > 2:
            per_channel = dims.equal(slope.size, x.shape[1])
            if dims.equal(slope.size, x.shape[-1]) == 0 and slope.size != 1:
                per_channel = 1
            sizes = [dims.select(per_channel, slope.size, 1), dims.select(per_channel, 1, slope.size)]
            slope = reshape(slope, [sizes[0], *[1] * (x.rank - 3), sizes[1]])
        slope = reshape(slope, slope.shape[max(slope.rank - x.rank, 0) :])
        return broadcast_to(leaky(x, slope), x.shape)
