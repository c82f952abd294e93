"""How a converter is declared, and what it is given.

    @converts("flip")
    def flip(call: RelaxCall, x: Value) -> Value:
        return movement.flip(x, call.axis)

A tensor arrives as a `Value`, a shape as `Sizes`, a tuple as a tuple, and a number as a dim or a float.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import tirx

from opsetc.dtypes import element_type
from opsetc.errors import ModelError
from opsetc.graph import Dim, Value, require
from opsetc.importers.onnx.dispatch import convert_node
from opsetc.importers.onnx.scope import Scope
from opsetc.importers.onnx.tensors import TensorReader
from opsetc.relay_ops.core.movement import transpose

Converter = Callable[..., Any]
F = TypeVar("F", bound=Converter)

REGISTERED: dict[str, Converter] = {}
# What is raised when a converter is given operands that it was not written for.
MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class Sizes(tuple[Dim, ...]):
    """A Relax shape, as opposed to a tuple of numbers."""


def converts(*names: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        REGISTERED.update((f"relax.{name}", converter) for name in names)
        return converter

    return register


class RelaxCall:
    """A call of one of TVM's ops. Its attributes are read as Python's own values, as in `call.axis`."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self.name: str = call.op.name.removeprefix("relax.")
        self.gives_tuple = isinstance(call.ty, tvm.ir.TupleType)

    def __getattr__(self, name: str) -> Any:
        return _plain(getattr(self._call.attrs, name))

    def result_type(self, field: int | None = None) -> str:
        """The element type that Relax infers for the result, or for one field of it."""
        return dtype_of(self._call.ty if field is None else self._call.ty.fields[field])

    def choice(self, name: str, meanings: dict[str, Any]) -> Any:
        """The meaning of a string attribute."""
        if (text := getattr(self, name)) not in meanings:
            raise ModelError(f"attribute {name!r} must be one of {', '.join(map(repr, meanings))}, not {text!r}")
        return meanings[text]


def _plain(value: Any) -> Any:
    if isinstance(value, tvm_ffi.Array):
        return tuple(map(_plain, value))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    return str(value) if isinstance(value, str) else value


def dtype_of(type: Any) -> str:
    """The element type of a tensor's type or a number's."""
    dtype = type if isinstance(type, tvm.ir.PrimType) else type.dtype
    require(dtype is not None, "the element type is unknown")
    return element_type(str(dtype))


def leaves(item: Any) -> Iterator[Any]:
    """What nested tuples hold."""
    if type(item) is tuple:
        for field in item:
            yield from leaves(field)
    else:
        yield item


def in_layout(x: Value, given: str, wanted: str) -> Value:
    """`x`, whose axes are the letters of `given`, with them in the order of `wanted`."""
    require(sorted(given) == sorted(wanted), f"only layouts that reorder {wanted} are supported, not {given}")
    return x if given == wanted else transpose(x, [given.index(axis) for axis in wanted])


def as_onnx(op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
    """The first output of an ONNX op. Many of TVM's ops follow ONNX's, whose converters then serve both."""
    return _onnx_scope().standard(op_type, *inputs, **attributes)[0]


@cache
def _onnx_scope() -> Scope:
    return Scope(convert_node, {}, TensorReader(None), {})
