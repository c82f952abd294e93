"""Writing a graph as Relax bindings. Subclasses say what one node becomes; branches and loops are the same for all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Node, Operation, TensorType, Value, constant, dims, require, vector
from opsetc.graph.nodes import ancestors
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import Rewriter, keep, named, restating
from opsetc.relax.sizes import expression, expressions, relax_type
from opsetc.relay_ops.core.control_flow import CHANGING_PIECE, Branch, Repeat
from opsetc.relay_ops.core.movement import concat, full
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.state import Stateful

LOOP_LEVELS = 40  # a loop runs at most 2**40 times
FUSES = "opsetc.fuse"  # the attribute of a function whose ops may be legalised together
NO_STATE = "a Relax function keeps no state between calls; use opsetc.compile for this model"


class Translation:
    """The bindings of one Relax function."""

    def __init__(self, builder: Any, is_pure: bool = True) -> None:
        self.builder, self.is_pure = builder, is_pure
        self.tensors: dict[Value, Any] = {}
        self.sizes: dict[Dim, Any] = {}

    @staticmethod
    def expands(op: Operation, inputs: Sequence[Value]) -> bool:
        """Whether a composite op gives way to its expansion."""
        raise NotImplementedError

    def emit(self, node: Node) -> Sequence[Any]:
        raise NotImplementedError

    def for_body(self) -> Self:
        return type(self)(self.builder, self.is_pure)

    @classmethod
    def trace(cls, parameters: Sequence[Value], build: Callable[..., Iterable[Value]]) -> Graph:
        def rewrite(op: Operation, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
            if isinstance(op, Stateful):
                raise ModelError(NO_STATE)
            if cls.expands(op, inputs) and (expansion := op.decompose(inputs)) is not None:
                return expansion
            keep_checks()  # bindings run in order, so what an expansion requires must come before its kernels
            return Node(op, inputs).outputs

        return Graph.trace(parameters, build, Rewriter(rewrite))

    def write(self, graph: Graph) -> list[Any]:
        """Emit `graph`, whose parameters are bound, and return its results."""
        self.write_steps(graph)
        return [self.tensor(value) for value in graph.results]

    def write_steps(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not all(map(self.is_known, node.outputs)):
                self._node(node)

    def is_known(self, value: Value) -> bool:
        """Whether `value` is written already, or is a constant or a shape, which wait until a tensor is needed."""
        return value in self.tensors or value.foldable or self.as_shape(value) is not None

    def as_shape(self, value: Value) -> Any:
        if value.symbolic is None or value.dtype != "int64" or value.rank > 1:
            return None
        elements = expressions(list(value.symbolic.flat), self.sizes)
        return None if elements is None else relax.ShapeExpr(elements) if value.rank else elements[0]

    def tensor(self, value: Value) -> Any:
        if value not in self.tensors:
            if value.foldable:
                relax_type(value, {})
                self.tensors[value] = relax.const(np.array(value.array(), order="C"), value.dtype)
            else:
                for node in ancestors([value], stop=lambda x: x is not value and self.is_known(x)):
                    self._node(node)
        return self.tensors[value]

    def declare(self, value: Value) -> Any:
        """The type of `value`, with a new variable for each size that cannot be told from the earlier ones."""
        for dim in value.shape:
            if expression(dim, self.sizes) is None:
                atom = dims.as_atom(dim)
                self.sizes[dim] = tirx.Var(atom.name if atom and atom.name else "size", "int64")
        return relax_type(value, self.sizes)

    def bind(self, value: Value, tensor: Any) -> None:
        type = self.declare(value)
        same = tvm_ffi.structural_equal(tensor.ty, type)
        self.tensors[value] = tensor if same else self.builder.match_cast(tensor, type)

    def fields(self, result: Any, count: int) -> list[Any]:
        result = self.builder.emit(result)
        if not isinstance(result.ty, tvm.ir.TupleType):
            return [result]
        return [self.builder.emit(relax.TupleGetItem(result, i)) for i in range(count)]

    def _node(self, node: Node) -> None:
        write = self._branch if isinstance(node.op, Branch) else self._repeat if isinstance(node.op, Repeat) else None
        with named(node.name, node.op.name), restating([node]):
            for value, tensor in zip(node.outputs, (write or self.emit)(node), strict=True):
                self.bind(value, tensor)

    # Control flow. It goes into functions of its own, since a dataflow block can hold none.

    def _block(self, write: Callable[[], Any], parameters: Sequence[Any] | None = None) -> Any:
        self.builder.begin_scope(parameters)
        self.builder._begin_binding_block()
        result = self.builder.emit(write())
        body = self.builder.normalize(relax.SeqExpr([self.builder._end_block()], result))
        self.builder.end_scope()
        return body

    def _function(self, parameters: Sequence[Value], results: Sequence[Value], write: Callable[..., Any]) -> Any:
        """A function that leaves dynamic sizes out of its signature, so that they may change from call to call."""
        variables = [relax.Var(f"argument{i}", relax_type(value, {})) for i, value in enumerate(parameters)]
        body = self._block(lambda: write(*variables), variables)
        return relax.Function(variables, body, _tuple_type(results), self.is_pure).with_attr(FUSES, True)

    def _body(self, graph: Graph, arguments: Sequence[Any]) -> Any:
        inner = self.for_body()
        for parameter, argument in zip(graph.parameters, arguments, strict=True):
            inner.bind(parameter, argument)
        return relax.Tuple(inner.write(graph))

    def _if(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return relax.If(condition, self._block(then), self._block(otherwise))

    def _branch(self, node: Node) -> list[Any]:
        op = node.op
        assert isinstance(op, Branch)

        def choose(condition: Any, *arguments: Any) -> Any:
            return self._if(
                condition, lambda: self._body(op.then_body, arguments), lambda: self._body(op.else_body, arguments)
            )

        function = self.builder.add_func(self._function(node.inputs, node.outputs, choose), "branch")
        return self.fields(relax.Call(function, [self.tensor(x) for x in node.inputs]), len(node.outputs))

    def _repeat(self, node: Node) -> list[Any]:
        assert isinstance(node.op, Repeat)
        step, count = self._step(node.op), node.op.carried
        trips, first, *arguments = node.inputs
        stacks = node.outputs[count:]
        initial = [_goes_on(first, constant(0), trips), trips, constant(0), *arguments]
        for stack in stacks:
            piece = [dim if expression(dim, self.sizes) is not None else 0 for dim in stack.shape[1:]]
            initial += [full([0], 0, stack.dtype), vector(piece)]
        call = relax.Call(self._loop(step), [self.tensor(x) for x in (constant(LOOP_LEVELS), *initial)])
        state = self.fields(call, len(initial))

        def unflatten(done: Value, flat: Value, piece: Value) -> list[Value]:
            return [reshape(flat, [*done.ints(), *piece.ints()])]

        results = state[3 : 3 + count]
        for i in range(len(initial) - 2 * len(stacks), len(initial), 2):
            graph = self.trace([_like(step.parameters[j]) for j in (2, i, i + 1)], unflatten)
            results += self._body(graph, [state[j] for j in (2, i, i + 1)]).fields
        return results

    def _step(self, op: Repeat) -> Graph:
        """One iteration, on (go on, most trips, iteration, *carried, *invariants, *(flat stack, shape of a piece))."""
        body = op.body
        iteration, invariants = body.parameters[0], body.parameters[1 + op.carried :]
        carried, pieces = body.results[1 : 1 + op.carried], body.results[1 + op.carried :]
        types = [(TensorType([dims.symbol()], x.dtype), TensorType([x.rank], "int64")) for x in pieces]
        stacks = [(Value(flat), Value(shape)) for flat, shape in types]

        def build(go_on: Value, trips: Value, *others: Value) -> Iterable[Value]:
            keep(*body.sinks)
            following = iteration + 1
            yield from (_goes_on(body.results[0], following, trips), trips, following, *carried, *invariants)
            for piece, (flat, shape) in zip(pieces, stacks):
                if not piece.is_static:
                    same = dims.all_of(*map(dims.equal, piece.shape, shape.ints()))
                    require(dims.any_of(dims.equal(iteration.ints()[0], 0), same), CHANGING_PIECE)
                yield from (concat([flat, reshape(piece, [piece.size])]), vector(list(piece.shape)))

        controls = [Value(TensorType([], "bool")), Value(TensorType([], "int64"))]
        return self.trace([*controls, *body.parameters, *(x for pair in stacks for x in pair)], build)

    def _loop(self, step: Graph) -> Any:
        """`loop(level, *state)`, which runs up to 2**level steps.

        Relax loops by recursion, on the machine's own stack. Calling itself twice keeps that shallow.
        """
        level = Value(TensorType([], "int64"))
        descend = self.trace([level], lambda level: [level > 0, level - 1])
        signature = [relax.Var("argument", relax_type(value, {})) for value in (level, *step.parameters)]
        name = self.builder.get_unique_name("loop")
        loop = self.builder.add_func(
            relax.Function.create_empty(signature, _tuple_type(step.parameters), self.is_pure), name
        )

        def write(level: Any, *state: Any) -> Any:
            def advance() -> Any:
                is_deep, lower = self._body(descend, [level]).fields

                def twice() -> Any:
                    return relax.Call(loop, [lower, *self.fields(relax.Call(loop, [lower, *state]), len(state))])

                return self._if(is_deep, twice, lambda: self._body(step, state))

            return self._if(state[0], advance, lambda: relax.Tuple(state))

        self.builder.update_func(loop, self._function([level, *step.parameters], step.parameters, write))
        return loop


def _goes_on(condition: Value, iteration: Value, trips: Value) -> Value:
    return condition & ((trips < 0) | (iteration < trips))


def _like(value: Value) -> Value:
    return Value(TensorType([dim if dims.is_static(dim) else dims.symbol() for dim in value.shape], value.dtype))


def _tuple_type(values: Sequence[Value]) -> Any:
    return tvm.ir.TupleType([relax_type(value, {}) for value in values])
