"""Converting the nodes of a graph, a subgraph or a function body, and looking up the values that they name."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto, defs, helper

from opsetc.graph import Dim, Node, Value, constant, require
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import named
from opsetc.importers.onnx.branch_inputs import BranchInput
from opsetc.importers.onnx.ordering import in_running_order, names_read, node_label
from opsetc.importers.onnx.tensors import TensorReader
from opsetc.importers.ranks import Case, Ranks, Uncertain

FunctionKey: TypeAlias = tuple[str, str, str]


@dataclass(frozen=True)
class Scope:
    convert_node: Callable[[Scope, NodeProto, list[Any]], list[Any]]  # given, since converters run scopes in turn
    opsets: Mapping[str, int]
    tensors: TensorReader
    functions: Mapping[FunctionKey, FunctionProto]
    case: Case = field(default_factory=Case)  # under which the current node is converted
    copying: frozenset[str] = frozenset()  # the nodes in whose Reshapes a dynamic size of 0 may copy an axis
    values: ChainMap[str, Any] = field(default_factory=ChainMap)  # an initializer is a function that loads it
    ranks: Mapping[str, int] = field(default_factory=dict)  # as the model declares them
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function being called
    callers: tuple[FunctionKey, ...] = ()
    depth: int = 0  # of subgraphs
    ties: ChainMap[Dim, Dim] = field(default_factory=ChainMap)  # see `BranchInput`
    measured: set[Node] = field(default_factory=set)  # the nodes behind this graph's Shape nodes

    def run_graph(self, graph: GraphProto, arguments: Mapping[str, Any]) -> list[Any]:
        return self.enter(graph, arguments).run_nodes(graph.node, [output.name for output in graph.output])

    def enter(self, graph: GraphProto, arguments: Mapping[str, Any]) -> Scope:
        """The scope of `graph`, which sees its `arguments` and every name of this scope."""
        own: dict[str, Any] = {x.name: cache(partial(self.tensors.value, x)) for x in graph.initializer}
        own |= {x.values.name: cache(partial(_load, self.tensors.sparse, x)) for x in graph.sparse_initializer}
        ranks = declared_ranks([*graph.value_info, *graph.output])
        return replace(
            self,
            values=self.values.new_child(own | dict(arguments)),
            ties=self.ties.new_child(),
            ranks=ranks,
            measured=set(),
        )

    def run_nodes(self, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[Any]:
        keep_checks()  # those of the enclosing node, so that they bear its name and come first
        ranks = Ranks(self.case)
        for proto in in_running_order(nodes):
            with self._blaming(proto):
                inputs = [self.lookup(name) if name else None for name in proto.input]
                keep_checks()
                inner = names_read(proto).difference(proto.input) if ranks.has_forked else ()
                captured = sorted(name for name in inner if isinstance(self.values.get(name), Uncertain))
                results = ranks.apply(partial(self._run_node, proto, captured), [*map(self.lookup, captured), *inputs])
                self.values.update(zip(filter(None, proto.output), results))
        return [ranks.settled(self.lookup(name), f"output {name!r}", self.ranks.get(name)) for name in outputs]

    def _run_node(self, proto: NodeProto, captured: Sequence[str], case: Case, inputs: list[Any]) -> list[Any]:
        """The outputs that have names. `inputs` starts with the values that its subgraphs have `captured`."""
        scope = replace(self, case=case)
        if case.answers:  # it may be a rehearsal, of which nothing must stay
            scope = replace(scope, values=self.values.new_child(dict(zip(captured, inputs))), measured=set())
        with self._blaming(proto):
            results = self.convert_node(scope, proto, inputs[len(captured) :])
            keep_checks()
            for i, name in enumerate(proto.output):
                require(
                    not name or (i < len(results) and results[i] is not None), f"its output {name!r} is not supported"
                )
        return [result for result, name in zip(results, proto.output) if name]

    def _blaming(self, proto: NodeProto) -> AbstractContextManager[None]:
        """Inside a function, the calling node is the one that the user knows."""
        return nullcontext() if self.callers else named(node_label(proto), proto.op_type)

    def lookup(self, name: str) -> Any:
        require(name in self.values, f"nothing defines the value {name!r}")
        found = self.values[name]
        if isinstance(found, BranchInput):
            found = self.values[name] = found.tied(self.ties)
        return found() if callable(found) else found

    def standard(self, op_type: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> list[Value]:
        """The outputs of an op of the newest standard opset, for converters that are defined in terms of one."""
        names = ["" if x is None else f"input {i}" for i, x in enumerate(inputs)]
        proto = helper.make_node(op_type, names, [f"output {i}" for i in range(outputs)], **attributes)
        return self.convert_node(replace(self, opsets={"": defs.onnx_opset_version()}, ranks={}), proto, list(inputs))

    def resolve_attributes(self, proto: NodeProto) -> dict[str, AttributeProto]:
        """The node's attributes by name. One that refers to an attribute which the caller left out is absent."""
        found = {x.name: self.attributes.get(x.ref_attr_name) if x.ref_attr_name else x for x in proto.attribute}
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def opset_of(self, domain: str) -> int:
        require(bool(domain) or "" in self.opsets, "the model does not say which opset it uses; is the file truncated?")
        return self.opsets.get(domain, 1)


def declared_ranks(infos: Iterable[ValueInfoProto]) -> dict[str, int]:
    return {x.name: len(x.type.tensor_type.shape.dim) for x in infos if x.type.tensor_type.HasField("shape")}


def _load(read: Any, tensor: Any) -> Value:
    return constant(read(tensor))
