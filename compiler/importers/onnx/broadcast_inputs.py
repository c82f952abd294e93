"""Inputs that may have 1 for a size that is tied to another input's, as one time step serves a batch of images.

The graph is converted for equal sizes, and such an input is broadcast as it comes in. That gives the same results if
all that reads it works position by position until it meets a tensor of the full size.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeAlias

from onnx import GraphProto

from opsetc.graph import Dim, Value, dims, parameter, require
from opsetc.graph.model import Model
from opsetc.graph.subgraph import keep_checks
from opsetc.importers.onnx.node import plain_domain
from opsetc.importers.onnx.ordering import in_running_order, names_read
from opsetc.relay_ops.core.movement import broadcast_to

Axis: TypeAlias = tuple[str, int]  # of the input with that name

# Gather's indices would do too, but broadcasting those of every BERT would cost it two more kernels.
POINTWISE = frozenset(
    "Abs Add And Cast Cos Div Equal Exp Expand Greater GreaterOrEqual Identity Less LessOrEqual Log Max Min Mul "  # noqa: SIM905
    "Neg Not Or Pow Relu Sigmoid Sin Sqrt Sub Sum Tanh Unsqueeze Where Xor".split()
)


def with_broadcast_inputs(model: Model, graph: GraphProto) -> Model:
    """`model` is what `graph` was converted to."""
    holders: dict[Dim, list[Axis]] = defaultdict(list)
    for x in sorted(model.graph.parameters, key=lambda x: -x.rank):
        for axis, size in enumerate(x.shape):
            if not dims.is_static(size):
                holders[size].append((x.name, axis))
    leaders: dict[Axis, Axis] = {}
    readers = cache(lambda: _Readers(graph))
    for size, (leader, *others) in holders.items():
        # A last axis that may broadcast would keep the kernels that read it from using vectors.
        others = [(name, axis) for name, axis in others if axis < max(model.tensors[name].rank - 1, 1)]
        leaders |= dict.fromkeys(_broadcasting(readers(), model.tensors, size, others) if others else (), leader)
    if not leaders:
        return model
    shared: dict[Dim, Dim] = {}

    def own(size: Dim, is_alone: bool) -> Dim:
        atom = dims.as_atom(size)
        return size if not atom else dims.copy_of(atom) if is_alone else shared.setdefault(size, dims.copy_of(atom))

    def argument(old: Value, x: Value) -> Value:
        shape = [shared.get(size, size) for size in old.shape]
        for axis, (size, whole) in enumerate(zip(x.shape, shape)):
            if size != whole:
                leader, _ = leaders[x.name, axis]
                message = f"axis {axis} of input {x.name!r} must be 1, or as large as that of input {leader!r}"
                require(dims.any_of(dims.equal(size, whole), dims.equal(size, 1)), message)
        keep_checks()
        return broadcast_to(x, shape)

    olds = model.graph.parameters
    news = [parameter([own(n, (x.name, i) in leaders) for i, n in enumerate(x.shape)], x.dtype, x.name) for x in olds]
    return model.with_parameters(news, lambda *given: [*map(argument, olds, given)])


def _broadcasting(readers: _Readers, tensors: Mapping[str, Value], size: Dim, axes: Sequence[Axis]) -> list[Axis]:
    """Those of `axes`, which all have `size`, for which 1 gives what a broadcast to `size` would."""
    # The tensors that might still have 1 in place of `size`, each with the inputs that it comes from.
    narrow = {name: {(name, axis)} for name, axis in axes}
    refused = {(name, axis) for name, axis in axes if tensors[name].shape.count(size) > 1}
    pending = sorted({position for name in narrow for position in readers.positions[name]})
    while pending:
        node = readers.nodes[heapq.heappop(pending)]
        sources = set().union(*(narrow.get(name, ()) for name in names_read(node)))
        result = tensors.get(node.output[0]) if node.output else None
        kind = "" if plain_domain(node.domain) else node.op_type
        if not result or result.shape.count(size) != 1 or kind not in POINTWISE:
            refused |= sources
            continue
        others = [tensors[name] for name in node.input if name not in narrow and name in tensors]
        shapes = [x.ints() if kind == "Expand" and x.is_static else x.shape for x in others]
        if not any(size in shape for shape in shapes) and node.output[0] not in narrow:
            narrow[node.output[0]] = sources
            for position in readers.positions[node.output[0]]:
                heapq.heappush(pending, position)
    refused.update(*(sources for name, sources in narrow.items() if name in readers.outputs))
    return [axis for axis in axes if axis not in refused]


class _Readers:
    """The nodes in running order, and the positions among them of those that read each tensor."""

    def __init__(self, graph: GraphProto) -> None:
        self.nodes, self.outputs = in_running_order(graph.node), {info.name for info in graph.output}
        self.positions: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for name in names_read(node):
                self.positions[name].append(position)
