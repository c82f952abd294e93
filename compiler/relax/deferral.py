"""What `FLegalize` does. TVM asks about one op at a time, but layouts and fusion need an op's neighbours.

So in a function from `to_relax`, an op whose result reaches only one later op of ours leaves a placeholder, and that
later op is legalised together with all the placeholders behind it.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from opsetc.importers.relax import convert_bindings
from opsetc.relax.bindings import inputs_of, write_run
from opsetc.relax.legalization import Toolchain
from opsetc.relax.targets import options_of
from opsetc.relax.translation import FUSES

# The builder that last asked, and whether each call that it has yet to ask about is deferred.
_plan: tuple[Any, dict[Any, bool]] | None = None


@tvm_ffi.dataclasses.py_class("opsetc.attrs.Deferred", structural_eq="tree")
class Deferred(tvm.ir.Attrs):  # type: ignore[misc]
    call: Any


def legalize(builder: Any, call: Any) -> Any:
    target = tvm.target.Target.current()
    if target is not None and _is_deferred(builder, call):
        return _placeholder(call)
    target = target or tvm.target.Target("llvm")  # as `tvm.compile` takes it
    result = relax.Var("result", call.ty)
    bindings = [*_deferred_behind(builder, call), relax.VarBinding(result, call)]
    run = convert_bindings(bindings, inputs_of(bindings), [result])
    is_pure = bool(call.op.get_attr("FPurity"))
    (legal,) = write_run(builder, Toolchain(target, options_of(target)), run, [call.ty], is_pure)
    legal = builder.normalize(legal)
    # With the type that it had, the variable stays, and so do the calls that read it.
    return legal if tvm_ffi.structural_equal(legal.ty, call.ty) else builder.match_cast(legal, call.ty)


def _placeholder(call: Any) -> Any:
    """TVM's default pipeline removes no dead code, so it must cost next to nothing to run."""
    if isinstance(call.ty, tvm.ir.TupleType):
        arguments = [relax.ExternFunc("vm.builtin.make_tuple"), *(tirx.IntImm("int64", 0) for _ in call.ty.fields)]
    else:
        arguments = [relax.ExternFunc("vm.builtin.null_value")]
    return relax.Call(tvm.ir.Op.get("relax.call_pure_packed"), arguments, Deferred(call=call), [call.ty])


def _deferred_behind(builder: Any, call: Any) -> list[Any]:
    """The bindings that `call` needs and that have only placeholders, each after those that it reads."""

    def meaning(variable: Any) -> Any:
        value = builder.lookup_binding(variable)
        if isinstance(value, relax.TupleGetItem):
            is_deferred = isinstance(value.tuple_value, tvm.ir.Var) and meaning(value.tuple_value) is not None
            return value if is_deferred else None
        return value.attrs.call if isinstance(getattr(value, "attrs", None), Deferred) else None

    bindings: list[Any] = []
    seen = set()
    pending = [(x, None) for x in reversed(relax.analysis.free_vars(call))]
    while pending:
        variable, value = pending.pop()
        if value is not None:
            bindings.append(relax.VarBinding(variable, value))
        elif variable not in seen:
            seen.add(variable)
            if (value := meaning(variable)) is not None:
                pending += [(variable, value), *((x, None) for x in reversed(relax.analysis.free_vars(value)))]
    return bindings


def _is_deferred(builder: Any, call: Any) -> bool:
    global _plan
    plan = _plan
    if plan is None or not plan[0].same_as(builder):
        plan = (builder, {})
        for function in builder.get().functions.values():
            if isinstance(function, relax.Function) and function.attrs.get(FUSES):
                _look_ahead(function.body, plan[1])
    is_deferred = plan[1].pop(call, False)
    _plan = plan if plan[1] else None  # it holds the weights
    return is_deferred


def _look_ahead(body: Any, is_deferred: dict[Any, bool]) -> None:
    # For each variable, the op that all its readers are legalised with; None if there are several, or one is not ours.
    roots: dict[Any, Any] = dict.fromkeys(relax.analysis.free_vars(body.body))
    for block in reversed(body.blocks):
        roots = dict.fromkeys(roots)
        for binding in reversed(block.bindings):
            value, root = binding.value, roots.get(binding.var)
            if isinstance(binding, relax.MatchCast):
                root = None
            elif isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "").startswith("opsetc."):
                waits = root is not None and bool(value.op.get_attr("FPurity"))
                is_deferred[value] = waits and is_deferred.get(value, True)  # functions may share a call
                root = root if waits else binding
            elif not isinstance(value, relax.TupleGetItem):
                root = None
            elif binding.var not in roots:
                continue
            for side in (value.true_branch, value.false_branch) if isinstance(value, relax.If) else ():
                _look_ahead(side, is_deferred)
            for variable in relax.analysis.free_vars(value):
                roots[variable] = root if roots.get(variable, root) is root else None
