"""Letting a dynamic size of 0 copy an axis in the Reshapes that end a model, and in others that need to."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.graph import Graph, Node, Value
from opsetc.importers.zero_sizes import copying_reshapes
from opsetc.relay_ops.core.conversion import Convert
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.movement import Transpose
from opsetc.relay_ops.opset.shapes import Identity, Reshape


def let_zeros_copy(graph: Graph) -> Graph:
    needs_formulas: set[Value] = set()
    final = copying_reshapes(graph)
    for node in reversed(graph.nodes):
        is_final = needs_formulas.isdisjoint(node.outputs)
        if is_final and isinstance(node.op, Reshape) and node.op.special_zero and not node.inputs[1].foldable:
            final.add(node)
        if not (is_final and _takes_any_shape(node)):
            needs_formulas.update(node.inputs)
    if not final:
        return graph

    def visit(node: Node, *inputs: Value) -> Sequence[Value]:
        if node in final and isinstance(node.op, Reshape):
            return [node.op.reshaped(inputs[0], inputs[1], keeps_formulas=False)]
        return node.op.apply(*inputs)

    return graph.copy(visit)


def _takes_any_shape(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return sum(x.size != 1 for x in node.inputs) == 1
    return isinstance(node.op, Convert | Identity | Transpose)
