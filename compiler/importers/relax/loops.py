"""Recognising the loops that `to_relax` writes. Relax has none of its own, so each is a function that calls itself:

def loop(level, *state):
    if not state[0]: return state
    if level > 0: return loop(level - 1, *loop(level - 1, *state))
    return step(*state)
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax

ENDLESS_LEVEL = 40  # no run reaches 2**40 steps


def loop_step(call: Any, function: Any) -> Any:
    """The body of one step, in terms of the function's parameters, if `call` runs such a loop."""
    outer = _last_if(function.body)
    if outer is None or len(function.params) < 2 or not outer.cond.same_as(function.params[1]):
        return None
    inner = _last_if(outer.true_branch)
    if inner is None or not isinstance(call.args[0], tvm.ir.GenericConst):
        return None
    calls = [x for x in _values(inner.true_branch) if isinstance(x, tvm.ir.Call)]
    state = list(function.params)[1:]
    is_loop = (
        (call.args[0].value.numpy() >= ENDLESS_LEVEL).all()
        and tvm_ffi.structural_equal(_values(outer.false_branch), [relax.Tuple(state)])
        and [x.op.same_as(call.op) for x in calls] == [True, True]
        and tvm_ffi.structural_equal(list(calls[0].args)[1:], state)
    )
    return inner.false_branch if is_loop else None


def _values(body: Any) -> list[Any]:
    return [binding.value for block in body.blocks for binding in block.bindings]


def _last_if(body: Any) -> Any:
    return next((x for x in reversed(_values(body)) if isinstance(x, relax.If)), None)
