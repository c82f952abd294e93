"""TVM's scalar expressions, which give sizes and the numbers among a call's arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from opsetc.dtypes import FLOATS
from opsetc.errors import ModelError
from opsetc.graph import Dim, Value, constant, dims, vector
from opsetc.importers.relax.converters import Sizes, dtype_of
from opsetc.relay_ops.core.arithmetic import Ceiling, Floor, Maximum, Minimum
from opsetc.relay_ops.core.conversion import cast

LARGEST_EXACT_RATIO = 256  # a size times a ratio of such numbers is exact in f32, if the divisor is a power of two


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    quotient = dims.floordiv(abs(a), abs(b))
    return dims.select(dims.equal(a < 0, b < 0), quotient, -quotient)


_ON_INTEGERS: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": dims.floordiv,
    "FloorMod": lambda a, b: a - dims.floordiv(a, b) * b,
    "Div": _truncated_quotient,
    "Mod": lambda a, b: a - _truncated_quotient(a, b) * b,
    "Min": dims.minimum,
    "Max": dims.maximum,
    "EQ": dims.equal,
    "NE": lambda a, b: 1 - dims.equal(a, b),
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "And": dims.all_of,
    "Or": dims.any_of,
    "Not": lambda a: 1 - a,
    "Select": dims.select,
    "if_then_else": dims.select,
}
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Min": Minimum(),
    "Max": Maximum(),
    "floor": Floor(),
    "ceil": Ceiling(),
}


def is_number(expr: Any) -> bool:
    return isinstance(expr.ty, tvm.ir.PrimType)


def scalar(number: Dim | float | Value, dtype: str) -> Value:
    """What `evaluate` gives, as a tensor."""
    if isinstance(number, float):
        return cast(constant(number, "float64"), dtype)
    return cast(number if isinstance(number, Value) else vector(number), dtype)


def as_tensor(item: Any, dtype: str = "int64") -> Value:
    """A shape or a number as the tensor that stands for it."""
    if isinstance(item, Sizes):
        return vector(list(item))
    return item if isinstance(item, Value) else scalar(item, dtype)


def evaluate(expr: Any, operand: Callable[[Any], Any]) -> Dim | float | Value:
    """An integer as a dim, and a float as itself or, if it depends on the run, as a tensor."""
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return int(expr.value) if isinstance(expr, tirx.IntImm) else float(expr.value)
    if isinstance(expr, tirx.Cast):
        return _converted(expr.value, dtype_of(expr.ty), operand)
    if isinstance(expr, tvm.ir.Call):
        kind, parts = expr.op.name.rpartition(".")[2], list(expr.args)
    else:
        fields = ("condition", "true_value", "false_value", "a", "b")
        kind, parts = type(expr).__name__, [getattr(expr, name) for name in fields if hasattr(expr, name)]
    types = [dtype_of(part.ty) for part in parts]
    if kind in _ON_INTEGERS and not set(types) & set(FLOATS):
        return _ON_INTEGERS[kind](*map(operand, parts))
    if kind in _ON_FLOATS:
        return _ON_FLOATS[kind](*map(scalar, map(operand, parts), types))
    raise ModelError(f"the scalar expression {expr} is not supported")


def _converted(expr: Any, dtype: str, operand: Callable[[Any], Any]) -> Dim | Value:
    if dtype in FLOATS:
        return scalar(operand(expr), dtype)
    if dtype_of(expr.ty) not in FLOATS:
        number: Dim = operand(expr)
        return 1 - dims.equal(number, 0) if dtype == "bool" else number
    # The front ends write a resized axis as int(float(size) * scale), which is worth keeping as a formula.
    for size, scale in ((expr.a, expr.b), (expr.b, expr.a)) if isinstance(expr, tirx.Mul) else ():
        if isinstance(size, tirx.Cast) and dtype_of(size.value.ty) not in FLOATS and isinstance(scale, tirx.FloatImm):
            up, down = float(scale.value).as_integer_ratio()
            if max(abs(up), down) <= LARGEST_EXACT_RATIO:
                return _truncated_quotient(operand(size.value) * up, down)
    return scalar(operand(expr), dtype).ints()[0]
