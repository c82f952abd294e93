"""Putting nodes in an order in which they can run. ONNX asks for one, but graph editors often break it."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, NodeProto

from opsetc.errors import ModelError
from opsetc.graph import require


def in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """`nodes`, each after those that it reads from, and otherwise in the order given."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(name not in producers, f"the value {name!r} is defined twice")
            producers[name] = position
    sorter = TopologicalSorter(
        {i: [producers[name] for name in names_read(node) if name in producers] for i, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        raise ModelError(f"the graph has a cycle through the node {node_label(nodes[error.args[1][0]])!r}") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        ordered.append(nodes[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered


def node_label(node: NodeProto) -> str:
    """A node's name. Many exporters give none, and then its first output identifies it."""
    return str(node.name or next(filter(None, node.output), ""))


def stored_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {x.values.name for x in graph.sparse_initializer}


def names_read(node: NodeProto) -> set[str]:
    """The node's inputs, and the names that its subgraphs take from outside."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = stored_names(graph).union((info.name for info in graph.input), *(inner.output for inner in graph.node))
        names |= {info.name for info in graph.output}.union(*map(names_read, graph.node)) - own
    return names
