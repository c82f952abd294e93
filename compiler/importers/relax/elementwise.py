"""Arithmetic, comparisons, activations, conversions and quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opsetc.dtypes import FLOATS, INTEGERS, value_range
from opsetc.graph import Value, require
from opsetc.importers.relax.converters import RelaxCall, converts
from opsetc.importers.relax.numbers import as_tensor, scalar
from opsetc.relay_ops import activations
from opsetc.relay_ops.core import arithmetic, bitwise, transcendental
from opsetc.relay_ops.core.arithmetic import Abs, Ceiling, Floor, Maximum, Minimum, equal, like, where
from opsetc.relay_ops.core.conversion import cast, narrowed, widened
from opsetc.relay_ops.core.movement import along_axis, full
from opsetc.relay_ops.core.quantization import Dequantize, Quantize
from opsetc.relay_ops.core.reductions import require_all
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.transcendental import Atan, Exp, Log1p, Sqrt
from opsetc.relay_ops.declaration import positive_axis

SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale
LARGEST_F16 = 65504.0


def _atan2(y: Value, x: Value) -> Value:
    is_below, is_left = ((z < 0) | (1 / z < 0) for z in (y, x))  # as -0 is too
    # The quotient of two zeros or two infinities would be NaN.
    slope = where(equal(y, 0) & equal(x, x), 0, where(equal(Abs()(y), Abs()(x)), 1, Abs()(y / x)))
    angle = where(is_left, math.pi - Atan()(slope), Atan()(slope))
    return where(is_below, -angle, angle)


def _log_add_exp(a: Value, b: Value) -> Value:
    return Maximum()(a, b) + Log1p()(Exp()(where(equal(a, b), 0, -Abs()(a - b))))


def _whole(rounding: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: rounding(x) if x.dtype in FLOATS else x


def _test(op: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: op(x if x.dtype in FLOATS else cast(x, "float32"))


def _logical(op: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: op(*(cast(x, "bool") for x in operands))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": arithmetic.Add(),
    "subtract": arithmetic.Subtract(),
    "multiply": arithmetic.Multiply(),
    "divide": arithmetic.Divide(m_pythondiv=False),
    "floor_divide": lambda a, b: Floor()(a / b) if a.dtype in FLOATS else a // b,
    "mod": arithmetic.Mod(),
    "floor_mod": arithmetic.FloorMod(),
    "power": arithmetic.Power(),
    "maximum": Maximum(),
    "minimum": Minimum(),
    "atan2": _atan2,
    "log_add_exp": _log_add_exp,
    "ewise_fma": lambda a, b, c: a * b + c,
    "equal": arithmetic.Equal(),
    "not_equal": arithmetic.NotEqual(),
    "less": arithmetic.Less(),
    "less_equal": arithmetic.LessEqual(),
    "greater": arithmetic.Greater(),
    "greater_equal": arithmetic.GreaterEqual(),
    "logical_and": _logical(arithmetic.LogicalAnd()),
    "logical_or": _logical(arithmetic.LogicalOr()),
    "logical_xor": _logical(arithmetic.LogicalXor()),
    "logical_not": _logical(arithmetic.LogicalNot()),
    "bitwise_and": bitwise.BitwiseAnd(),
    "bitwise_or": bitwise.BitwiseOr(),
    "bitwise_xor": bitwise.BitwiseXor(),
    "bitwise_not": bitwise.BitwiseNot(),
    "left_shift": bitwise.BitwiseLeftShift(),
    "right_shift": bitwise.BitwiseRightShift(),
    "negative": arithmetic.Negative(),
    "abs": Abs(),
    "sign": arithmetic.Sign(),
    "floor": _whole(Floor()),
    "ceil": _whole(Ceiling()),
    "round": _whole(arithmetic.Round()),
    "trunc": _whole(lambda x: where(x < 0, Ceiling()(x), Floor()(x))),
    "isnan": _test(arithmetic.IsNaN()),
    "isinf": _test(arithmetic.IsInf()),
    "isfinite": _test(arithmetic.IsFinite()),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / Sqrt()(x),
    **{
        name.lower(): getattr(transcendental, name)()
        for name in "Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh".split()  # noqa: SIM905
    },
    "sigmoid": activations.Sigmoid(),
    "nn.relu": activations.Relu(),
    "nn.gelu": activations.Gelu("erf"),
    "nn.gelu_tanh": activations.Gelu("tanh"),
    "nn.silu": activations.Swish(),
    "nn.selu": lambda x: narrowed(activations.Selu()(widened(x), *(like(widened(x), n) for n in SELU)), x.dtype),
}


@converts(*FUNCTIONS)
def function(call: RelaxCall, *operands: Any) -> Value:
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), "int64")
    tensors = [as_tensor(x, dtype) for x in operands]
    if dtype == "bool" and call.name in ("add", "multiply", "maximum", "minimum"):
        return cast(FUNCTIONS[call.name](*(cast(x, "uint8") for x in tensors)), "bool")
    return FUNCTIONS[call.name](*tensors)


@converts("where")
def select(call: RelaxCall, condition: Value, then: Value, otherwise: Value) -> Value:
    return arithmetic.Select()(cast(condition, "bool"), then, otherwise)


def bounded(x: Value, bound: Value, is_upper: bool) -> Value:
    """`x` held to one bound. The passes know a constant one best as a Clamp."""
    if x.dtype in FLOATS and bound.foldable and bound.rank == 0 and not math.isnan(number := float(bound.array())):
        low, high = (-math.inf, number) if is_upper else (number, math.inf)
        if isinstance(x.op, activations.Clamp) and max(low, x.op.min) <= min(high, x.op.max):
            return activations.Clamp(max(low, x.op.min), min(high, x.op.max))(x.inputs[0])
        return activations.Clamp(low, high)(x)
    return (Minimum if is_upper else Maximum)()(x, bound)


@converts("clip")
def clip(call: RelaxCall, x: Value, low: Any, high: Any) -> Value:
    """Where the bounds cross, the lower one wins."""

    def bound(number: Any) -> Value:
        least, most = value_range(x.dtype)
        return scalar(min(max(number, least), most) if isinstance(number, int | float) else number, x.dtype)

    return bounded(bounded(x, bound(high), is_upper=True), bound(low), is_upper=False)


@converts("nn.leakyrelu")
def leaky_relu(call: RelaxCall, x: Value) -> Value:
    return narrowed(activations.PRelu()(widened(x), like(widened(x), [call.alpha])), x.dtype)


@converts("nn.prelu")
def prelu(call: RelaxCall, x: Value, slopes: Value) -> Value:
    return activations.PRelu()(x, along_axis(slopes, positive_axis(call.axis, x.rank), x.rank))


@converts("nn.softplus")
def softplus(call: RelaxCall, x: Value) -> Value:
    scaled = widened(x) * call.beta
    return narrowed(where(scaled > call.threshold, widened(x), activations.SoftPlus()(scaled) / call.beta), x.dtype)


@converts("nn.dropout")
def dropout(call: RelaxCall, x: Value) -> tuple[Value, Value]:
    return x, full(x.shape, 1, x.dtype)


@converts("astype", "wrap_param")
def astype(call: RelaxCall, x: Value) -> Value:
    return cast(x, call.result_type())


@converts("builtin.stop_lift_params", "grad.no_grad", "grad.start_checkpoint", "grad.end_checkpoint")
def marker(call: RelaxCall, x: Any) -> Any:
    return x


@converts("null_value")
def null_value(call: RelaxCall) -> None:
    return None


@converts("assert_op")
def assertion(call: RelaxCall, condition: Any, message: str, *_: Any) -> tuple[()]:
    require_all(scalar(condition, "bool"), message or "an assertion failed")
    return ()


def _for_each_channel(call: RelaxCall, x: Value, numbers: Value) -> Value:
    return reshape(numbers, []) if numbers.size == 1 else along_axis(numbers, positive_axis(call.axis, x.rank), x.rank)


def _zero_point(call: RelaxCall, x: Value, zero_point: Value, dtype: str) -> Value:
    """Relax lets it have a wider type than the codes."""
    if zero_point.dtype != dtype:
        fits = equal(cast(cast(zero_point, dtype), zero_point.dtype), zero_point)
        require_all(fits, f"a zero point does not fit {dtype}")
    return _for_each_channel(call, x, cast(zero_point, dtype))


@converts("quantize")
def quantize(call: RelaxCall, x: Value, scale: Value, zero_point: Value) -> Value:
    dtype = call.result_type()
    require(dtype in INTEGERS, f"quantising to {dtype} is not supported")
    return Quantize()(x, _for_each_channel(call, x, cast(scale, x.dtype)), _zero_point(call, x, zero_point, dtype))


@converts("dequantize")
def dequantize(call: RelaxCall, x: Value, scale: Value, zero_point: Value) -> Value:
    require(x.dtype in INTEGERS, f"dequantising {x.dtype} is not supported")
    scale = _for_each_channel(call, x, cast(scale, "float32"))
    y = Dequantize()(x, scale, _zero_point(call, x, zero_point, x.dtype))
    if call.result_type() == "float16":  # TVM saturates
        y = activations.Clamp(-LARGEST_F16, LARGEST_F16)(y)
    return cast(y, call.result_type())
