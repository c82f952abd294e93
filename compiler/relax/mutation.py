"""Calls that may write into their arguments, and the bindings through which other variables would see that."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax

_OPAQUE_CALLS = ("relax.call_builtin_with_ctx", "relax.call_py_func", "relax.call_tir_dyn")


def op_name(expr: Any) -> str:
    return str(expr.op.name) if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op) else ""


def writes_in_place(module: Any) -> bool:
    """Whether a call in the module may change one of its arguments."""
    found = []

    def visit(expr: Any) -> None:
        if not isinstance(expr, tvm.ir.Call):
            return
        if name := op_name(expr):
            found.append("inplace" in name or name in _OPAQUE_CALLS)
        else:  # the module's Relax functions are visited themselves
            found.append(not (isinstance(expr.op, tvm.ir.GlobalVar) and isinstance(module[expr.op], relax.Function)))

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, visit)
    return any(found)


def aliases_in(body: Any) -> set[Any]:
    """The variables that only give another name to tensors. A field of an op's results is that tensor's first name."""
    bindings = [binding for block in body.blocks for binding in block.bindings]
    results = {x.var for x in bindings if op_name(x.value)}
    return {
        x.var
        for x in bindings
        if isinstance(x.value, tvm.ir.Var | relax.Tuple)
        or (isinstance(x.value, relax.TupleGetItem) and x.value.tuple_value not in results)
    }
