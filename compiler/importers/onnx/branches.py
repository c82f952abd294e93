"""The converter for If.

Exporters write Ifs whose branches differ in rank (PyTorch does for `squeeze`), which `importers/ranks.py` deals with.
If only one branch fits the inputs, it is compiled behind a run-time check that the condition chooses it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opsetc.errors import ModelError
from opsetc.graph import Value, require
from opsetc.graph.subgraph import assume_that
from opsetc.graph.tracing import rehearsal
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.tensor_lists import Absent, Listed, Stacked
from opsetc.relay_ops.core.control_flow import attempt, branch
from opsetc.relay_ops.declaration import require_type, single_int

BRANCHES = {True: "then_branch", False: "else_branch"}


def rehearse(build: Callable[[], Sequence[Any]]) -> list[Any]:
    """What `build` gives, to be looked at and thrown away: the checks that it makes are not kept."""
    with rehearsal():
        return list(build())


@converts("If")
def if_node(node: OnnxNode, condition: Value) -> list[Any]:
    require_type(condition, ["bool"], "the condition")
    holds = single_int(condition, "the condition")

    def run(side: bool) -> list[Any]:
        results = node.run_subgraph(BRANCHES[side])
        require(len(results) == node.output_count, f"has {node.output_count} outputs, but a branch has {len(results)}")
        return results

    def only_tensors(side: bool) -> list[Value]:
        results = run(side)
        require(all(isinstance(x, Value) for x in results), "a branch gives a sequence or an optional")
        return results

    def assume(side: bool, reason: str) -> list[Any]:
        assume_that(holds if side else 1 - holds, f"these inputs choose the {BRANCHES[not side]}, which {reason}")
        return run(side)

    if isinstance(known := node.scope.case.known(holds), int):
        return run(bool(known))
    # This comes first because a rehearsal reads each branch twice, which doubles again with each level of nesting.
    if isinstance(plain := attempt(partial(branch, condition, *(partial(only_tensors, x) for x in BRANCHES))), list):
        return plain
    rehearsed = {}
    for side in BRANCHES:
        outcome = attempt(partial(rehearse, partial(run, side)))
        if isinstance(outcome, ModelError):
            return assume(not side, f"could not be compiled: {outcome}")
        rehearsed[side] = outcome

    forms = list(map(_common_form, rehearsed[True], rehearsed[False]))
    if any(form is None for form in forms):
        fitting = [side for side in BRANCHES if _has_declared_ranks(node, rehearsed[side])]
        return run(node.scope.case.choose(holds, fitting != [False], "If"))

    def tensors(side: bool) -> list[Value]:
        return [x for result, form in zip(run(side), forms) for x in to_tensors(result, form)]

    merged = iter(branch(condition, partial(tensors, True), partial(tensors, False)))
    return [from_tensors(merged, form) for form in forms]


def _has_declared_ranks(node: OnnxNode, results: Sequence[Any]) -> bool:
    return all(node.declared_rank(i) in (None, getattr(x, "rank", None)) for i, x in enumerate(results))


def _common_form(a: Any, b: Any) -> Any:
    """An example of what can hold both `a` and `b`, or None if nothing can."""
    match a, b:
        case Absent(), Absent():
            return a
        case Value(), Value():
            return a if (a.rank, a.dtype) == (b.rank, b.dtype) else None
        case Listed(), Listed() if a.length == b.length:
            return a if all(map(_common_form, a.items, b.items)) else None
        case Listed() | Stacked(), Listed() | Stacked():
            form = (b if a.length == 0 else a).stacked()
            return form if _common_form(a.stacked(form).padded, b.stacked(form).padded) else None
    return None


def to_tensors(given: Any, form: Any) -> list[Value]:
    """The tensors that carry `given` into or out of a subgraph, as the kind of thing that `form` is."""
    match given, form:
        case Absent(), Absent():
            return []
        case Value(), Value():
            return [given]
        case Listed(), Listed() if given.length == form.length:
            return list(given.items)
        case Listed() | Stacked(), Stacked():
            stacked = given.stacked(form)
            return [stacked.padded, stacked.shapes]
    raise ModelError(f"{given} cannot take the place of {form}")


def from_tensors(tensors: Iterator[Value], form: Any) -> Any:
    match form:
        case Listed():
            return Listed(tuple(next(tensors) for _ in form.items))
        case Stacked():
            return Stacked(next(tensors), next(tensors))
    return form if isinstance(form, Absent) else next(tensors)
