"""Registering each declared op with Relax, under the name `opsetc.<Name>`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from opsetc.errors import Error, LibraryError, LimitError, ModelError
from opsetc.graph import Node, Operation
from opsetc.graph.nodes import Assert
from opsetc.graph.tracing import named, without_rewriting
from opsetc.relax.attributes import attrs_class, op_classes, op_of, to_attrs
from opsetc.relax.deferral import legalize
from opsetc.relax.sizes import Arguments, relax_type
from opsetc.relay_ops import declaration, registry

_names: dict[type[Operation], str] = {}


def relax_name(cls: type[Operation]) -> str:
    """`opsetc.Pad` for the newest version of an op, and `opsetc.Pad_opset1` for the one that opset1 brought."""
    if cls not in _names:
        register(cls)
    return _names[cls]


def relax_call(op: Operation, arguments: Sequence[Any]) -> Any:
    """A Relax call of `op`. An input of i64 sizes may also be given as a shape, or as one integer."""
    return relax.Call(tvm.ir.Op.get(relax_name(type(op))), list(arguments), to_attrs(op))


def register(cls: Any) -> None:
    is_newest = not any(name == cls.name and other > cls.since for name, other in registry())
    name = f"opsetc.{cls.name}" if is_newest else f"opsetc.{cls.name}_opset{cls.since}"
    attrs_class(cls)
    replaced = op_classes.get(name)
    op_classes[name], _names[cls] = cls, name
    if replaced:  # the callbacks find the class by name
        del _names[replaced]
        return
    properties = {
        "FInferType": _infer_type,
        "FLegalize": legalize,
        "FPurity": cls.pure,
        "TScriptPrinterName": name,
        "RequiresArgumentShapes": False,  # a size that is known only at run time is no obstacle
    }
    for key, value in properties.items():
        tvm.ir.register_op_attr(name, key, value)


def _infer_type(call: Any, builder: Any) -> Any:
    op = op_of(call)
    with named("", op.name), without_rewriting():
        given = Arguments(call.args)
        types = [relax_type(value, given.sizes) for value in Node(op, tuple(given.values)).outputs]
    return types[0] if len(types) == 1 else tvm.ir.TupleType(types)


for _error in (Error, LibraryError, LimitError, ModelError):  # they pass through TVM on their way out of a callback
    tvm_ffi.register_error(f"opsetc.{_error.__name__}", _error)
for _cls in (Assert, *registry().values()):
    register(_cls)
declaration.listeners.append(register)
