"""Which sizes of the inputs that share a name are really one size.

Exporters give one name to sizes that differ, such as the lengths of queries and of keys. But a model runs fastest if
the sizes that its ops make equal are one symbol. So the graph is first converted with a symbol for each axis, and two
of one name are tied when a node's checks show that they go together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto, NodeProto

from opsetc.errors import LimitError, ModelError
from opsetc.graph import Dim, Graph, Node, Value, dims, parameter, vector
from opsetc.graph.dims import Atom
from opsetc.graph.labels import labels_of
from opsetc.graph.nodes import MAX_SYMBOLIC_SIZE, ancestors, objects
from opsetc.graph.tracing import budget, current_trace, tracing
from opsetc.importers.onnx.custom import custom_converter
from opsetc.importers.onnx.functions import function_key
from opsetc.importers.onnx.node import plain_domain
from opsetc.importers.onnx.scope import Scope
from opsetc.limits import Budget
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.shapes import reshape

TRIAL_SIZE = 192  # usual strides divide it, and its half
# The positions of the inputs that hold past keys and values.
CACHES = {
    ("", "Attention"): slice(4, 6),
    ("com.microsoft", "Attention"): slice(4, 5),
    ("com.microsoft", "GroupQueryAttention"): slice(3, 5),
    ("com.microsoft", "MultiHeadAttention"): slice(6, 8),
    ("com.microsoft", "QAttention"): slice(8, 9),
}


class _AllTied(Exception):
    """The rest of the graph can show nothing more."""


def with_needed_ties(graph: GraphProto, scope: Scope, parameters: Sequence[Value]) -> list[Value]:
    """`parameters`, which have a symbol for each dynamic axis, with one symbol for the sizes that go together."""
    ties = _Ties([atom for x in parameters for size in x.shape if (atom := dims.as_atom(size)) and atom.name])
    if ties.are_complete:
        return list(parameters)

    # Only sizes matter here, so a node that is like an earlier one of its graph shows nothing new. A graph is known
    # by its list of sinks, which is held so that no other gets its id.
    graphs: dict[int, tuple[list[Value], dict[Hashable, list[Any]]]] = {}

    def convert_node(inner: Scope, proto: NodeProto, inputs: list[Any]) -> list[Any]:
        trace, start = current_trace(), next(dims.serials)
        assert trace.checks is not None and trace.sinks is not None
        for cache in inputs[CACHES.get((plain_domain(proto.domain), proto.op_type), slice(0))]:
            if isinstance(cache, Value):
                ties.learn_from_cache(cache)
        earlier, inputs = len(trace.sinks), [*map(ties.applied, inputs)]
        _, converted = graphs.setdefault(id(trace.sinks), (trace.sinks, {}))
        key = None if inner.callers or inner.case.answers else _likeness(proto, inputs)
        if key in converted:
            return converted[key]
        results = scope.convert_node(inner, proto, list(inputs))
        if key and all(_follows_from_sizes(y, start) for y in results):
            converted[key] = results
        if proto.domain and custom_converter(proto.op_type):  # a user's kernel may count on names that it never checks
            ties.tie([*dims.symbols(*(size for x in inputs if isinstance(x, Value) for size in x.shape))])
        made = [x for x in (*results, *trace.sinks[earlier:]) if isinstance(x, Value)]
        for check in trace.checks:
            ties.learn(check.condition)
        for node in _nodes_since(start, made):
            for check in node.checks:
                ties.learn(check.condition, on_scores=isinstance(node.op, Elementwise) and node.outputs[0].rank >= 4)
        if ties.are_complete:
            raise _AllTied
        return results

    def convert(*_: Value) -> list[Value]:
        inner = replace(scope, convert_node=convert_node).enter(graph, {x.name: x for x in parameters})
        return inner.run_nodes(graph.node, [])

    try:
        with tracing(current_trace()._replace(budget=Budget(most_nodes=budget().most_nodes))):
            Graph.trace(parameters, convert)
    except LimitError:
        raise
    except (_AllTied, ModelError):  # a node that needs fixed shapes hides the rest, so then the names are believed
        ties.tie_all()
    own: dict[Dim, Dim] = {}
    shapes = [[ties.of(size) for size in x.shape] for x in parameters]
    return [
        parameter([own.setdefault(n, dims.copy_of(a)) if (a := dims.as_atom(n)) else n for n in shape], x.dtype, x.name)
        for x, shape in zip(parameters, shapes)
    ]


def _likeness(proto: NodeProto, inputs: Sequence[Any]) -> Hashable:
    """What is equal for two nodes that do the same with sizes. None if that is not easily told."""

    def of_input(x: Value) -> Hashable:
        if x.foldable:
            return x.type, x.array().tobytes() if dims.certain(x.size <= MAX_SYMBOLIC_SIZE) else None
        return (x.type, *x.ints()) if x.symbolic is not None else x if x.could_hold_dims else x.type

    is_plain = all(x is None or (isinstance(x, Value) and not labels_of(x)) for x in inputs)
    if not is_plain or any(x.HasField("g") or math.prod(x.t.dims) > MAX_SYMBOLIC_SIZE for x in proto.attribute):
        return None
    attributes = tuple(x.SerializeToString() for x in proto.attribute)
    return function_key(proto), attributes, tuple(map(bool, proto.output)), *(x and of_input(x) for x in inputs)


def _follows_from_sizes(y: Any, start: int) -> bool:
    """Whether the result of a node that began at `start` has no size, and can give none, that depends on its data."""
    if not isinstance(y, Value):
        return y is None
    if y.could_hold_dims and y.symbolic is None and not y.foldable:
        return False
    return all(atom.serial < start for atom in dims.symbols(*y.shape, *(() if y.symbolic is None else y.symbolic.flat)))


def _nodes_since(start: int, values: Sequence[Value]) -> Iterator[Node]:
    for node in ancestors(values, stop=lambda value: value.serial < start):
        yield node
        yield from _nodes_since(node.serial, [*(node.expansion or ()), *node.sinks])


class _Ties:
    def __init__(self, atoms: Sequence[Atom]) -> None:
        self._tied: dict[Atom, Dim] = {atom: atom.dim for atom in atoms}  # to the first of those that go together
        self._names = {atom.name: dims.symbol(atom.name) for atom in atoms}
        self._seen: set[Dim] = set()
        self._caches: dict[str, Value] = {}  # the first of each declared type
        self._solvers: dict[Dim, Atom] = {}  # of each equation, with the name's own symbol for the unknown

    @property
    def are_complete(self) -> bool:
        return len(set(self._tied.values())) == len(self._names)

    def of(self, dim: Dim) -> Dim:
        changes = {
            atom: new for atom in dims.symbols(dim) if dims.as_atom(new := self._tied.get(atom, 0)) not in (None, atom)
        }
        return dims.substitute(dim, changes) if changes else dim

    def applied(self, x: Any) -> Any:
        """`x` in terms of the sizes as they are tied by now, which keeps formulas short."""
        if not isinstance(x, Value):
            return x
        if x.symbolic is not None and (elements := [*map(self.of, x.ints())]) != x.ints():
            return vector(objects(elements).reshape(x.symbolic.shape), x.dtype)
        return x if x.is_static else reshape(x, [*map(self.of, x.shape)])

    def tie_all(self) -> None:
        self.tie(list(self._tied))

    def learn(self, condition: Dim, on_scores: bool = False) -> None:
        pending = [self.of(condition)]
        while pending:
            if (part := pending.pop()) not in self._seen:
                self._seen.add(part)
                if (atom := dims.as_atom(part)) and atom.kind == "min":  # both must hold
                    pending += atom.arguments
                else:
                    self._learn_from(part)
                    if on_scores:
                        self._learn_from_mask(part)

    def learn_from_cache(self, cache: Value) -> None:
        """No op makes the caches of two layers equal, but the layers share their kernels only if they are."""
        for pair in zip(self._caches.setdefault(str(cache.type), cache).shape, cache.shape):
            self.tie([*dims.symbols(*pair)])

    def _learn_from(self, condition: Dim) -> None:
        """Sizes are tried, since one equation has many forms. No trial is 1, so sizes that broadcast go together."""
        trial: dict[Atom, Dim] = dict.fromkeys(dims.symbols(condition), TRIAL_SIZE)
        own = sorted(trial.keys() & self._tied.keys(), key=lambda atom: atom.serial)
        changes = (TRIAL_SIZE // 2, TRIAL_SIZE * 4)
        pinned = [x for x in own if not any(dims.substitute(condition, trial | {x: size}) for size in changes)]
        if len(pinned) > 1 and dims.substitute(condition, trial):
            self.tie(pinned)
        for atom in pinned:  # two sizes that must each equal a third, as the caches of two layers do a mask's
            equation = dims.substitute(condition, {atom: self._names[atom.name]})
            self.tie([self._solvers.setdefault(equation, atom), atom])

    def _learn_from_mask(self, condition: Dim) -> None:
        """Attention crops its mask to the keys, so the mask could be longer. But then it might also have to broadcast,
        which the fused kernels do not take. So inputs of one shape, such as the caches of two layers, go together."""
        alike = defaultdict(list)
        for atom in sorted(dims.symbols(condition) & self._tied.keys(), key=lambda atom: atom.serial):
            assert atom.source
            alike[atom.name, str(atom.source.value.shape)].append(atom)
        for first, *others in alike.values():
            if others and dims.certain(dims.substitute(condition, dict.fromkeys(others, first.dim))):
                self.tie([first, *others])

    def tie(self, atoms: Sequence[Atom]) -> None:
        groups = defaultdict(set)
        for atom in filter(self._tied.__contains__, atoms):
            groups[atom.name].add(self._tied[atom])
        firsts: dict[str, Dim] = {}
        for atom, size in self._tied.items():
            if size in groups[atom.name]:
                self._tied[atom] = firsts.setdefault(atom.name, size)
