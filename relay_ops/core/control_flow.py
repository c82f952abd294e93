"""The core ops with subgraphs, and functions that build them from Python callables.

A body is a closed graph. Each time its node is made, it is fitted to the node's inputs: constants are moved in, and
dynamic sizes become symbols of the body's own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from opsetc.dtypes import BOOLEAN, HALF_FLOATS, Array, numpy_type
from opsetc.errors import LimitError, ModelError
from opsetc.graph import Dim, Graph, Node, OpKind, TensorType, Value, as_value, dims, require
from opsetc.graph.dims import Atom
from opsetc.graph.nodes import ValueLike, objects
from opsetc.graph.subgraph import capture
from opsetc.graph.tracing import nested, without_rewriting
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type

T = TypeVar("T")
OuterShape = list[Dim | None]  # None stands for a size that the enclosing graph cannot work out


def _fit(body: Graph, arguments: Sequence[Value]) -> tuple[Graph, list[OuterShape]]:
    """`body` for `arguments`, and the shapes of its results in terms of theirs."""
    inner: dict[Dim, Dim] = {}
    for dim in (dim for value in arguments for dim in value.shape if not dims.is_static(dim)):
        inner.setdefault(
            dim,
            dims.symbol(
                atom.label if (atom := dims.as_atom(dim)) else "",
                *(min(max(n, 0), dims.MAX_SIZE) for n in dims.bounds(dim)),
            ),
        )
    parameters = [Value(TensorType([inner.get(dim, dim) for dim in x.shape], x.dtype)) for x in arguments]
    for parameter, argument in zip(parameters, arguments):
        if argument.symbolic is not None:
            for i, dim in enumerate(argument.symbolic.flat):
                if not dims.is_static(dim) and dim not in inner:
                    inner[dim] = parameter.element_symbol(i)
            parameter.symbolic = objects([inner.get(dim, dim) for dim in argument.symbolic.flat]).reshape(
                argument.shape
            )
    # Folding would round a computed f16 or bf16. It is moved in later, as f32.
    is_moved = [x.foldable and not (x.node and x.dtype in HALF_FLOATS) for x in arguments]
    used = [x.folded() if flag else parameter for x, flag, parameter in zip(arguments, is_moved, parameters)]
    with nested():
        fitted = Graph.trace(parameters, lambda *_: body.inline(*used))
    outer: dict[Atom, Dim] = {atom: dim for dim, own in inner.items() for atom in dims.symbols(own)}
    shapes = [
        [dims.substitute(dim, outer) if dims.symbols(dim) <= outer.keys() else None for dim in result.shape]
        for result in fitted.results
    ]
    return fitted, shapes


def _traced(parameters: Sequence[Value], build: Callable[..., Iterable[Value]]) -> tuple[Graph, list[Value]]:
    # A pass gets its turn when the body is fitted. Here it would share nodes, and their checks, with other graphs.
    with without_rewriting(), nested():
        return capture(parameters, build)


def attempt(build: Callable[[], T]) -> T | ModelError:
    """What `build` gives, or why it failed, for a caller that has another way to try."""
    try:
        return build()
    except LimitError:
        raise
    except ModelError as error:
        return error


def _settled(shape: Iterable[Dim | None], dtype: str) -> TensorType:
    return TensorType([dims.symbol() if dim is None else dim for dim in shape], dtype)


class Subgraphs(Op):
    op_kind = OpKind.DRIVER
    widens_halves = False
    output_types: tuple[TensorType, ...]

    def infer(self, *inputs: Value) -> Sequence[TensorType]:
        return self.output_types


@op(INTERNAL)
class Branch(Subgraphs):
    """Takes a condition, then the arguments that both bodies receive."""

    then_body: Graph
    else_body: Graph
    output_types: tuple[TensorType, ...] = field(default=(), repr=False)
    # If one body does not fit the inputs: the condition that chooses the other, and what is wrong.
    only_choice: tuple[bool, str] | None = field(default=None, repr=False)

    def specialise(self, inputs: tuple[Value, ...]) -> Branch:
        if inputs[0].foldable:  # the other body may not even be valid for these inputs
            return self
        fitted = []
        for side, body in ((True, self.then_body), (False, self.else_body)):
            if isinstance(outcome := attempt(partial(_fit, body, inputs[1:])), ModelError):
                return Branch(self.then_body, self.else_body, only_choice=(not side, str(outcome)))
            fitted.append(outcome)
        (then_body, then_shapes), (else_body, else_shapes) = fitted
        require(len(then_shapes) == len(else_shapes), "the branches differ in their number of outputs")
        types = []
        for a, b, then_shape, else_shape in zip(then_body.results, else_body.results, then_shapes, else_shapes):
            require((a.rank, a.dtype) == (b.rank, b.dtype), f"the branches give {a} and {b}; rank and type must agree")
            types.append(_settled([m if m == n else None for m, n in zip(then_shape, else_shape)], a.dtype))
        return Branch(then_body, else_body, tuple(types))

    def decompose(self, inputs: tuple[Value, ...]) -> tuple[Value, ...] | None:
        if inputs[0].foldable:
            side = bool(inputs[0].array())
        elif self.only_choice:
            side, problem = self.only_choice
            _require_choice(inputs[0], side, problem)
        else:
            return None
        return tuple((self.then_body if side else self.else_body).inline(*inputs[1:]))


def branch(
    condition: Value, then: Callable[[], Iterable[Value]], otherwise: Callable[[], Iterable[Value]]
) -> list[Value]:
    """The results of one of two functions, which may use any value made so far."""
    require_type(condition, BOOLEAN, "the condition")
    condition = reshape(condition, [])
    if condition.foldable:
        return list((then if condition.array() else otherwise)())
    (then_body, then_uses), (else_body, else_uses) = _traced([], then), _traced([], otherwise)
    arguments = list(dict.fromkeys(then_uses + else_uses))
    for body in (then_body, else_body):
        body.__dict__["parameters"] = tuple(arguments)
    return list(Branch(then_body, else_body).apply(condition, *arguments))


def branch_where_valid(
    condition: Value, then: Callable[[], Iterable[Value]], otherwise: Callable[[], Iterable[Value]]
) -> list[Value]:
    """Like `branch`, but a function that does not fit the shapes is an error only in a run that chooses it."""
    require_type(condition, BOOLEAN, "the condition")
    if isinstance(outcome := attempt(partial(branch, condition, then, otherwise)), list):
        return outcome
    for side, own, other in ((True, then, otherwise), (False, otherwise, then)):
        if not condition.foldable and isinstance(problem := attempt(partial(_traced, [], own)), ModelError):
            _require_choice(reshape(condition, []), not side, str(problem))
            return list(other())
    raise outcome


def _require_choice(condition: Value, side: bool, problem: str) -> None:
    message = f"these inputs choose a branch that does not fit their shapes: {problem}"
    require(dims.equal(condition.ints()[0], int(side)), message)


def _widen(
    types: Sequence[TensorType],
    results: Sequence[Value],
    shapes: Sequence[Sequence[Dim | None]],
    dynamic_dims: set[Dim],
) -> list[TensorType]:
    """The types of carried values, with a new symbol for each size that an iteration changes."""
    widened = []
    for old, result, shape in zip(types, results, shapes):
        require((len(old.shape), old.dtype) == (result.rank, result.dtype), f"a carried {old} comes back as {result}")
        new = _settled([a if a == b or a in dynamic_dims else None for a, b in zip(old.shape, shape)], old.dtype)
        dynamic_dims.update(set(new.shape) - set(old.shape))
        widened.append(new)
    return widened


@op(INTERNAL)
class Repeat(Subgraphs):
    """A loop. It takes (most trips or -1, condition, *carried, *invariants), and gives (*carried, *stacked).

    The body takes (iteration, *carried, *invariants), and gives (condition, *carried, *pieces). The pieces of all
    iterations are stacked along a new first axis.
    """

    body: Graph
    carried: int
    output_types: tuple[TensorType, ...] = field(default=(), repr=False)

    def specialise(self, inputs: tuple[Value, ...]) -> Repeat:
        trips, condition, *arguments = inputs
        types = [value.type for value in arguments[: self.carried]]
        changing: set[Dim] = set()
        while True:
            variables = [Value(TensorType([], "int64")), *map(Value, types)]
            body, shapes = _fit(self.body, [*variables, *arguments[self.carried :]])
            types, before = _widen(types, body.results[1:], shapes[1:], changing), types
            if types == before:
                break

        def steady(shape: Iterable[Dim | None]) -> OuterShape:
            return [None if dim is None or dims.symbols(dim) & dims.symbols(*changing) else dim for dim in shape]

        (limit,) = trips.ints()
        never_stops = all(x.foldable and x.array() for x in (condition, body.results[0]))
        count = dims.maximum(limit, 0) if never_stops and limit != -1 else dims.symbol()
        pieces = list(zip(body.results, shapes))[1 + self.carried :]
        finals = [_settled(steady(type.shape), type.dtype) for type in types]
        stacks = [_settled([count, *steady(shape)], piece.dtype) for piece, shape in pieces]
        return replace(self, body=body, output_types=(*finals, *stacks))

    def effort(self, node: Node) -> float:
        return math.inf  # a loop on constants may be long, or endless

    def reference(self, trips: Array, condition: Array, *arguments: Array) -> tuple[Array, ...]:
        carried, invariants = list(arguments[: self.carried]), arguments[self.carried :]
        pieces: list[list[Array]] = []
        for iteration in itertools.count() if trips == -1 else range(int(trips)):
            if not condition:
                break
            condition, *results = self.body.evaluate([np.array(iteration), *carried, *invariants])
            carried = results[: self.carried]
            pieces.append(results[self.carried :])
            require([x.shape for x in pieces[-1]] == [x.shape for x in pieces[0]], CHANGING_PIECE)
        if pieces:
            return (*carried, *map(np.stack, zip(*pieces)))
        stacks = self.output_types[self.carried :]
        return (
            *carried,
            *(np.zeros([0, *(dims.bounds(n)[0] for n in x.shape[1:])], numpy_type(x.dtype)) for x in stacks),
        )


CHANGING_PIECE = "an output that is collected over the iterations changes its shape"


def repeat(
    trips: ValueLike, initial: Sequence[Value], step: Callable[..., Sequence[ValueLike]], condition: ValueLike = True
) -> list[Value]:
    """Run `step(iteration, *carried) -> (go on, *carried, *pieces)` at most `trips` times, or without limit for -1.

    `step` may use any value made so far. The result is the carried values, then each piece stacked on a first axis.
    """

    def normalised(*parameters: Value) -> list[Value]:
        go_on, *results = map(as_value, step(*parameters))
        return [reshape(go_on, []), *results]

    # `step` may build on the sizes that it sees, so it is traced again whenever one turns out to change.
    types = [value.type for value in initial]
    changing: set[Dim] = set()
    while True:
        body, captured = _traced([Value(TensorType([], "int64")), *map(Value, types)], normalised)
        carried = body.results[1:]
        types, before = _widen(types, carried, [value.shape for value in carried], changing), types
        if types == before:
            break
        types = [TensorType([dims.symbol() if dim in changing else dim for dim in x.shape], x.dtype) for x in types]
        changing.update(dim for new, old in zip(types, before) for dim in set(new.shape) - set(old.shape))
    limit, first = reshape(cast(as_value(trips), "int64"), []), reshape(as_value(condition), [])
    return list(Repeat(body, len(initial)).apply(limit, first, *initial, *captured))
