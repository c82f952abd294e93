"""Inputs that only some branches of an If read.

Sizes that are tied are equal, but a branch that is not taken must impose nothing: a merged decoder gets placeholders
for its caches on the first step. So such an input has sizes of its own, which are tied to their namesakes where it is
read.
"""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto

from opsetc.graph import Dim, Value, dims, parameter, require
from opsetc.graph.subgraph import keep_checks
from opsetc.relay_ops.core.shapes import reshape

Ties = MutableMapping[Dim, Dim]  # from each declared size to the one that stands for it in a scope


@dataclass(frozen=True)
class BranchInput:
    declared: Value
    parameter: Value

    def tied(self, ties: Ties) -> Value:
        shape = []
        for axis, (declared, own) in enumerate(zip(self.declared.shape, self.parameter.shape)):
            shape.append(ties.setdefault(declared, own))
            message = f"axis {axis} of input {self.parameter.name!r} ({declared}) differs from that of another input"
            require(dims.equal(own, shape[-1]), message)
        keep_checks()  # ahead of those of the reshape, which say less
        return reshape(self.parameter, shape)


def with_own_sizes(graph: GraphProto, parameters: Sequence[Value]) -> list[Value | BranchInput]:
    always, ever = _reads(graph)
    return [BranchInput(x, _untied(x)) if x.name in ever and x.name not in always else x for x in parameters]


def _untied(x: Value) -> Value:
    shape = [dims.copy_of(atom) if (atom := dims.as_atom(dim)) else dim for dim in x.shape]
    return parameter(shape, x.dtype, x.name)


def _reads(graph: GraphProto) -> tuple[set[str], set[str]]:
    """The names that are read whichever branches are taken, and all that are read."""
    always = {output.name for output in graph.output}.union(*(node.input for node in graph.node))
    ever = set(always)
    for node in graph.node:
        if inner := [_reads(attribute.g) for attribute in node.attribute if attribute.HasField("g")]:
            always |= set.intersection(*(names for names, _ in inner))
            ever.update(*(names for _, names in inner))
    return always, ever
