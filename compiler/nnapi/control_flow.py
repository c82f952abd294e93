"""IF and WHILE, whose operands refer to other models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from opsetc.graph import Value, require
from opsetc.nnapi.translation import Call
from opsetc.relay_ops.core.control_flow import branch, repeat


def _arguments(call: Call, first: int) -> list[Value | None]:
    return [x.value if x else None for x in call.operands[first:]]


def if_(call: Call) -> list[Value]:
    then, otherwise = (partial(call.models[name].build, _arguments(call, 3)) for name in ("then", "else"))
    counts = {call.models[name].output_count for name in ("then", "else")}
    require(counts == {len(call.outputs)}, f"both models must have {len(call.outputs)} outputs")
    return branch(call["condition"], then, otherwise)


def while_(call: Call) -> list[Value]:
    """The body gives new values for the first inputs, and the first of those are the outputs."""
    arguments, condition, body = _arguments(call, 2), call.models["condition"], call.models["body"]
    count = body.output_count
    require(len(call.outputs) <= count <= len(arguments), f"the body has {count} outputs, which does not fit")
    require(condition.output_count == 1, "the condition must have one output")
    initial = [x for x in arguments[:count] if x is not None]
    require(len(initial) == count, "an operand that the body changes has no value")

    def tested(carried: Sequence[Value]) -> list[Value]:
        return [*condition.build([*carried, *arguments[count:]]), *carried]

    def step(_: Value, *carried: Value) -> list[Value]:
        return tested(body.build([*carried, *arguments[count:]]))

    return repeat(-1, initial, step, tested(initial)[0])[: len(call.outputs)]
