"""`read`'s `inputs=` and `outputs=`: the part of a model that lies between some of its tensors.

An importer cuts its file before it looks at any op, so that what is left out need not be supported.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from opsetc.errors import located
from opsetc.graph import Dim, Graph, Node, Value, dims, parameter, require, vector
from opsetc.graph.dims import Atom
from opsetc.graph.model import Model, unknown_tensor
from opsetc.graph.nodes import Assert, Dims, ancestors, objects
from opsetc.graph.subgraph import bodies
from opsetc.relay_ops.core.state import Stateful

T = TypeVar("T", bound=Hashable)  # what a format identifies a tensor by


class Wiring(NamedTuple, Generic[T]):
    """What cutting needs to know of a node."""

    name: str
    reads: Iterable[T]
    writes: Iterable[T]
    may_use_state: bool = False


class Part(NamedTuple, Generic[T]):
    inputs: list[tuple[str, T]]
    outputs: list[tuple[str, T]]
    nodes: list[int]  # their positions


@dataclass(frozen=True)
class Cut:
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    feeds_state: Callable[[str], bool] = lambda output: False  # such an output stays, for `state=` to take

    def part(
        self,
        inputs: Sequence[tuple[str, T]],
        outputs: Sequence[tuple[str, T]],
        tensors: Mapping[str, T],
        nodes: Sequence[Wiring[T]],
    ) -> Part[T]:
        """What is left of a graph with these ports, named tensors and nodes."""
        for role, names in (("inputs", self.inputs), ("outputs", self.outputs)):
            require(names is None or len(names) > 0, f"the list of {role} is empty")
        known = {**tensors, **dict(inputs), **dict(outputs)}
        producers = {tensor: i for i, node in enumerate(nodes) for tensor in node.writes}

        def found(name: str) -> tuple[str, T]:
            if name not in known:
                makers = {
                    x: nodes[producers[tensor]].name if tensor in producers else "" for x, tensor in known.items()
                }
                raise unknown_tensor(name, makers)
            return name, known[name]

        starts = list(map(found, self.inputs or ()))
        given = {tensor for _, tensor in starts}
        require(len(given) == len(starts), "two of the names in `inputs` are those of one tensor")
        if self.outputs is not None:
            stateful = {tensor for name, tensor in known.items() if self.feeds_state(name)}
            kept = [port for port in outputs if port[1] in stateful]
            outputs = list(dict.fromkeys([*map(found, self.outputs), *kept]))
        needed: set[int] = set()
        read: set[T] = set()

        def need(wanted: Iterable[T]) -> None:
            pending = list(wanted)
            while pending:
                read.add(tensor := pending.pop())
                if tensor not in given and tensor in producers and producers[tensor] not in needed:
                    needed.add(producers[tensor])
                    pending += nodes[producers[tensor]].reads

        need(tensor for _, tensor in outputs)
        if any(nodes[i].may_use_state for i in needed):
            for i, node in enumerate(nodes):
                if node.may_use_state and not node.writes:
                    needed.add(i)
                    need(node.reads)
        rest = [port for port in inputs if port[1] not in given and (self.inputs is None or port[1] in read)]
        return Part(starts + rest, list(outputs), sorted(needed))


def listed(names: Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))


def with_inputs(model: Model, names: Sequence[str] | None) -> Model:
    """The cut of a model that has been read: those tensors are its first inputs, then come any that it still needs."""
    if names is None:
        return model
    with located(model.path):
        require(len(names) > 0, "the list of inputs is empty")
        sizes: dict[Dim, Dim] = {}
        cut = {}
        for name in names:
            old = model.tensor(name)
            require(old not in cut, "two of the names in `inputs` are those of one tensor")
            cut[old] = parameter([sizes.setdefault(n, _own_size(n)) for n in old.shape], old.dtype, name)
        known = _solved(sizes)
        others = {
            x: parameter([sizes.setdefault(n, _own_size(n)) for n in x.shape], x.dtype, x.name)
            for x in model.graph.parameters
            if x not in cut
        }
        known |= {atom: sizes[n] for x in others for n in x.shape if (atom := dims.as_atom(n))}
        new_symbols = dims.symbols(*sizes.values())
        new = {value: value for value in model.tensors.values() if value.foldable} | cut | others
        start = min(value.serial for value in cut)

        def copied(node: Node, *inputs: Value) -> Sequence[Value]:
            made: Sequence[Value] = node.op.apply(*inputs)
            if isinstance(node.op, Dims):  # it reads a size from the first tensor that has it, which may be cut away
                elements = [sizes[n] if n in sizes else dims.substitute(n, known) for n in node.outputs[0].ints()]
                if dims.symbols(*elements) <= new_symbols:
                    made = [vector(objects(elements).reshape(node.op.shape), node.op.dtype)]
            made = [cut.get(old, value) for old, value in zip(node.outputs, made)]
            new.update(zip(node.outputs, made))
            return made

        sinks = tuple(x for x in model.graph.sinks if not isinstance(x.op, Assert) or x.serial > start)
        constants = [x for x in cut if not x.node and x not in model.graph.parameters]
        whole = Graph((*model.graph.parameters, *constants), model.graph.results, sinks)
        traced = Graph.trace([], lambda: whole.inline(*map(new.__getitem__, whole.parameters), visit=copied))
        has_state = any(isinstance(node.op, Stateful) or bodies(node.op) for node in ancestors(traced.results))
        stores = [x for x in traced.sinks if not isinstance(x.op, Assert)]
        needed = Graph((), (*traced.results, *(stores if has_state else ()))).reader_counts
        left = {x for x in others.values() if x not in needed}  # out, with all that is computed from them
        for node in ancestors([*traced.sinks, *new.values()]):
            left.update(node.outputs if not left.isdisjoint(node.inputs) else ())
        parameters = (*cut.values(), *(x for x in others.values() if x in needed))
        graph = Graph(parameters, traced.results, tuple(x for x in traced.sinks if x not in left))
        tensors = {name: new[x] for name, x in model.tensors.items() if x in new and new[x] not in left}
        return Model.of(graph, model.output_names, model.name, model.path, tensors, model.data_files)


def _own_size(size: Dim) -> Dim:
    if dims.is_static(size):
        return size
    atom = dims.as_atom(size)
    return dims.symbol(atom.name if atom else "", *(min(max(n, 0), dims.MAX_SIZE) for n in dims.bounds(size)))


def _solved(sizes: Mapping[Dim, Dim]) -> dict[Atom, Dim]:
    """The atoms that can be worked out from the new sizes: those of which an old one is a multiple, plus a number."""
    solved = {}
    for old, new in sizes.items():
        terms = dict(dims.terms(old))
        offset = terms.pop((), 0)
        if len(terms) == 1 and len(monomial := next(iter(terms))) == 1:
            solved[monomial[0]] = dims.floordiv(new - offset, terms[monomial])
    return solved
