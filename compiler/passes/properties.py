"""What passes need of a graph and leave in it. Compiling checks only the order; the tests look at real graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from opsetc.dtypes import HALF_FLOATS
from opsetc.graph import Graph, Node, OpKind
from opsetc.graph.subgraph import graphs_in
from opsetc.graph.tracing import rehearsal
from opsetc.passes.rewriting import Context, Pass, Skip
from opsetc.relay_ops.core.conversion import Cast, Decode, Narrow
from opsetc.relay_ops.core.movement import order_of
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.core.state import Stateful
from opsetc.schedules import Backend


@dataclass(frozen=True)
class Property:
    description: str
    holds: Callable[[Graph, Backend], bool]

    @classmethod
    def of_each_node(cls, description: str, holds: Callable[[Node, Backend], bool]) -> Property:
        return cls(description, lambda graph, backend: all(holds(node, backend) for _, node in _nodes(graph)))

    @classmethod
    def unchanged_by(cls, description: str, run: Callable[[Graph, Context], Graph]) -> Property:
        """For a pass that gives back the very graph that it was given when it finds nothing to do."""
        return cls(description, lambda graph, backend: run(graph, Context(backend)) is graph)

    @classmethod
    def settled_by(cls, description: str, rules: Pass) -> Property:
        """Every rule of a pass declines every node."""

        def holds(graph: Graph, backend: Backend) -> bool:
            for owner, node in _nodes(graph):
                context = Context(backend, readers=owner.reader_counts)
                with rehearsal():
                    if not all(isinstance(rule(node, context), Skip) for rule in rules.rules_for(node.op)):
                        return False
            return True

        return cls(description, holds)


def _nodes(graph: Graph) -> Iterator[tuple[Graph, Node]]:
    return ((inner, node) for inner in graphs_in(graph) for node in inner.nodes)


def _can_be_lowered(node: Node, backend: Backend) -> bool:
    is_free = node.op.op_kind is OpKind.DRIVER or isinstance(node.op, View)
    return backend.template_for(node) is not None or (is_free and node.expansion is None)


def _is_unmerged(node: Node) -> bool:
    if isinstance(node.op, View):
        return isinstance(node.inputs[0].op, View)
    return bool(node.outputs and order_of(node.outputs[0]) and order_of(node.inputs[0]))


def _rounds(node: Node) -> bool:
    """Whether the node widens what was narrowed for it, or would do so once it is expanded."""
    if isinstance(node.op, Cast | Decode) and isinstance(node.inputs[0].op, Narrow):
        return True
    takes_half_floats = any(x.dtype in HALF_FLOATS for x in node.inputs)
    return takes_half_floats and node.expansion is not None and not isinstance(node.op, Narrow | Stateful)


CORE_OPS = Property.of_each_node("each op has a template or is the driver's", _can_be_lowered)
MERGED_MOVES = Property.of_each_node(
    "no view is of a view, and no transpose of a transpose", lambda node, backend: not _is_unmerged(node)
)
F32_BETWEEN_NODES = Property.of_each_node("results stay in f32 between nodes", lambda node, backend: not _rounds(node))
