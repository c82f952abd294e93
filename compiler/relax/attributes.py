"""An op's dataclass fields as a typed TVM attrs object, and back."""

from __future__ import annotations

import dataclasses
import types
from collections import Counter
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tvm
import tvm_ffi

from opsetc.graph import Graph, Operation
from opsetc.relay_ops.declaration import attribute_types

op_classes: dict[str, Any] = {}  # by the names that they are registered under
_declarations: Counter[str] = Counter()  # TVM takes each type key once, but a notebook may declare an op again


@cache
def attrs_class(cls: Any) -> Any:
    key = f"opsetc.attrs.{cls.__name__}"
    _declarations[key] += 1
    fields = {name: _field_type(annotation) for name, annotation in attribute_types(cls).items()}
    attrs = type(f"{cls.__name__}Attrs", (tvm.ir.Attrs,), {"__annotations__": fields, "__module__": __name__})
    suffix = f"_{_declarations[key]}" if _declarations[key] > 1 else ""
    return tvm_ffi.dataclasses.py_class(key + suffix, structural_eq="tree")(attrs)


def to_attrs(op: Operation) -> Any:
    cls: Any = type(op)
    fields = attribute_types(cls)
    return attrs_class(cls)(**{name: _encoded(getattr(op, name)) for name in fields}) if fields else None


def op_of(call: Any) -> Operation:
    cls, attrs = op_classes[call.op.name], call.attrs
    fields = {} if attrs is None else attribute_types(cls)
    op: Operation = cls(**{name: _decoded(getattr(attrs, name), annotation) for name, annotation in fields.items()})
    return op


def _field_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _field_type(arguments[0])
    if origin is Literal:
        return type(arguments[0])
    if origin in (Union, types.UnionType) and arguments[1:] == (type(None),):
        inner = _field_type(arguments[0])
        return Any if inner is Any else inner | None
    if origin is tuple and arguments[-1] is ...:
        return types.GenericAlias(tvm_ffi.Array, _field_type(arguments[0]))
    return annotation if annotation in (int, float, bool, str) else Any


def _is_record(cls: Any) -> bool:
    """Whether `cls` is a dataclass or named tuple that travels as the list of its fields."""
    return isinstance(cls, type) and cls is not Graph and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return tvm_ffi.Array([_encoded(item) for item in value])
    if _is_record(type(value)):
        return _encoded(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    return value


def _decoded(value: Any, annotation: Any) -> Any:
    if not isinstance(value, tvm_ffi.Array):
        return str(value) if isinstance(value, str) else value
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return _decoded(value, arguments[0])
    if _is_record(annotation):
        return annotation(*map(_decoded, value, get_type_hints(annotation).values()))
    return tuple(_decoded(item, arguments[0] if arguments[1:] == (...,) else Any) for item in value)
