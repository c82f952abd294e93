"""A closed graph: a function from parameters to results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from opsetc.dtypes import Array
from opsetc.errors import ModelError
from opsetc.graph import dims
from opsetc.graph.nodes import Assert, Node, Operation, Value, ancestors, vector
from opsetc.graph.tracing import Rewriter, budget, current_trace, keep, named, require, tracing

Visit: TypeAlias = Callable[..., Sequence[Value]]  # (old node, *new inputs) -> new outputs


@dataclass(frozen=True, eq=False)
class Graph:
    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    sinks: tuple[Value, ...] = ()  # computed for their effect: run-time checks and assignments to state

    @classmethod
    def trace(
        cls, parameters: Sequence[Value], build: Callable[..., Iterable[Value]], rewriter: Rewriter | None = None
    ) -> Graph:
        """The graph of `build(*parameters)`, with whatever it passes to `require` or `keep` as sinks.

        Without a `rewriter` of its own it takes that of the enclosing graph, so that a pass reaches into bodies.
        """
        kept: list[Value] = []
        outer = current_trace()
        with tracing(outer._replace(checks=[], sinks=kept, rewriter=rewriter or outer.rewriter, budget=budget())):
            results = tuple(build(*parameters))
            keep_checks()
        return cls(tuple(parameters), results, tuple(dict.fromkeys(kept)))

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the results or sinks need, each after its inputs."""
        return ancestors(self.results + self.sinks)

    @cached_property
    def reader_counts(self) -> Counter[Value]:
        return Counter([*self.results, *(value for node in self.nodes for value in node.inputs)])

    def copy(self, visit: Visit | None = None, rewriter: Rewriter | None = None) -> Graph:
        """The graph made again on the same parameters, as a pass does."""
        return Graph.trace(self.parameters, partial(self.inline, visit=visit), rewriter)

    def inline(self, *arguments: Value, visit: Visit | None = None) -> list[Value]:
        """Apply the graph's ops to `arguments`, inferring all types again. `visit(node, *inputs)` may stand in."""
        new = dict(zip(self.parameters, arguments, strict=True))
        counts = rewriter.readers if (rewriter := current_trace().rewriter) else Counter()
        for old, value in new.items():
            counts[value] += self.reader_counts[old]
        unread = Counter(self.sinks) + self.reader_counts
        for node in self.nodes:
            inputs = [new.get(value, value) for value in node.inputs]
            with named(node.name, node.op.name):
                outputs = visit(node, *inputs) if visit else node.op.apply(*inputs)
                keep_checks()
            for old, value in zip(node.outputs, outputs, strict=True):
                new[old] = value
                if not value.foldable:
                    counts[value] += self.reader_counts[old] - (value in inputs)
            for old in node.inputs:  # a chain of folded constants keeps only its last array
                unread[old] -= 1
                if not unread[old]:
                    new.pop(old, None)
        keep(*(new[sink] for sink in self.sinks if sink in new))
        return [new.get(value, value) for value in self.results]

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        """The results for these arguments, by the ops' NumPy references."""
        held = dict(zip(self.parameters, arrays, strict=True))
        remaining = self.reader_counts.copy()
        for node in self.nodes:
            inputs = [held[value] if value in held else value.array() for value in node.inputs]
            held.update(zip(node.outputs, node.evaluate(inputs)))
            remaining.subtract(node.inputs)
            for value in node.inputs:
                if not remaining[value]:
                    held.pop(value, None)
        return [held[value] if value in held else value.array() for value in self.results]

    def check_closed(self) -> None:
        known = set(self.parameters)
        for value in self.reader_counts:
            if not (value.node or value.foldable or value in known):
                raise ModelError(f"the parameter {value.name!r} is used, but is not listed among the parameters")


def bodies(op: Operation) -> list[Graph]:
    return [value for value in vars(op).values() if isinstance(value, Graph)]


def graphs_in(graph: Graph) -> Iterator[Graph]:
    """The graph, and every body at any depth."""
    yield graph
    for node in graph.nodes:
        for body in bodies(node.op):
            yield from graphs_in(body)


def assume_that(condition: dims.Dim, message: str) -> None:
    """`require`, for a condition that is ours and not the model's: only the case in which it holds is converted."""
    if dims.is_static(condition):
        require(condition, message)
    else:
        keep(Assert(message, is_assumption=True)(vector(condition, "bool")))


def keep_checks() -> None:
    """Turn what has been passed to `require` outside any core op into sinks, under the current node's name."""
    trace = current_trace()
    while trace.checks:
        condition, message = trace.checks.pop(0)
        keep(Assert(message)(vector(condition, "bool")))


def capture(parameters: Sequence[Value], build: Callable[..., Iterable[Value]]) -> tuple[Graph, list[Value]]:
    """Trace `build`, which may read values of the enclosing graph. Those become extra parameters, and are returned."""
    start = next(dims.serials)
    traced = Graph.trace(parameters, build)

    def is_outside(value: Value) -> bool:
        return value.serial < start

    roots = traced.results + traced.sinks
    inner = ancestors(roots, stop=is_outside)
    used = dict.fromkeys([*(value for node in inner for value in node.inputs), *roots])
    outer = [value for value in used if is_outside(value) and (value.node or not value.foldable)]
    own = set(parameters)
    captured = [value for value in outer if value not in own]
    graph = Graph((*parameters, *captured), traced.results, traced.sinks)
    graph.__dict__["nodes"] = inner  # the captured values are parameters here, so their own nodes stay outside
    return graph, captured
