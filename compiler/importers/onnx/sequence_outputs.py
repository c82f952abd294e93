"""Outputs that only list some tensors, as the probabilities of scikit-learn's MultiOutputClassifier do."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import ModelProto, ValueInfoProto, helper

from opsetc.graph import require
from opsetc.importers.onnx.node import plain_domain
from opsetc.importers.onnx.ordering import stored_names


def with_items_as_outputs(proto: ModelProto) -> ModelProto:
    """The model with `name.0`, `name.1` and so on in place of each output that a SequenceConstruct gives."""
    graph = proto.graph
    lists: dict[str, Sequence[str]] = {}
    for node in (x for x in graph.node if not plain_domain(x.domain) and x.input and x.output):
        if node.op_type == "SequenceConstruct":
            lists[node.output[0]] = node.input
        elif node.op_type == "Identity" and node.input[0] in lists:
            lists[node.output[0]] = lists[node.input[0]]
    if not any(info.name in lists for info in graph.output):
        return proto
    taken = {*stored_names(graph), *(x.name for x in graph.input), *(name for x in graph.node for name in x.output)}
    result = ModelProto()
    result.CopyFrom(proto)
    del result.graph.output[:]
    for info in graph.output:
        if info.name not in lists:
            result.graph.output.append(info)
        for position, item in enumerate(lists.get(info.name, ())):
            name = f"{info.name}.{position}"
            require(name not in taken, f"the items of output {info.name!r} need the name {name!r}, which is taken")
            result.graph.node.append(helper.make_node("Identity", [item], [name]))
            result.graph.output.append(ValueInfoProto(name=name))
    return result
