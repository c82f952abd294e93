"""Giving a batch to a model whose file fixes it at 1.

Exporters fold that 1 into constants, so inferring the types again is not enough. The model is read for one sample, and
each node is then applied to all samples at once, by a rule that keeps them apart. A node that has none is an error.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from opsetc.errors import LimitError, ModelError, located
from opsetc.graph import Dim, Graph, Node, Value, dims, parameter, require, vector
from opsetc.graph.dims import Atom
from opsetc.graph.model import Model, Shapes
from opsetc.graph.nodes import Assert, Dims, ancestors, objects
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import budgeted, keep, named, rehearsal
from opsetc.importers.batching.layouts import Batched, Operand, Place, placed, with_batch
from opsetc.importers.batching.rules import apply_to_batch
from opsetc.relay_ops.core.arithmetic import Maximum, Minimum, equal, where
from opsetc.relay_ops.core.control_flow import Branch, Repeat, attempt, branch, repeat
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import item
from opsetc.relay_ops.core.reductions import Reduce, require_all
from opsetc.relay_ops.core.shapes import View, reshape
from opsetc.relay_ops.core.state import Stateful
from opsetc.relay_ops.opset.detection.detection_output import SingleShotOutput
from opsetc.runtime.signature import by_name

_ON_TENSORS: dict[str, Callable[..., Value]] = {
    "floordiv": lambda a, b: a // where(equal(b, 0), 1, b),
    "min": Minimum(),
    "max": Maximum(),
    "select": lambda condition, a, b: where(condition > 0, a, b),
    "zero": lambda a: cast(equal(a, 0), "int64"),
    "negative": lambda a: cast(a < 0, "int64"),
}


@budgeted()
def with_new_batch(model: Model, shapes: Shapes | None) -> Model:
    """`model`, in which `set_shapes` has left the batch at 1, with the batch that `shapes` gives."""
    given = by_name(model.inputs, shapes or {})
    numbered = [x for x in model.graph.parameters if _is_left_dynamic(x, given)]
    if not numbered:
        return _batched(model, given)

    def with_leading(size: Callable[[Value], Any]) -> Model:
        fixed = {x.name: (size(x), *(n if isinstance(n, int) else None for n in x.shape[1:])) for x in numbered}
        return _batched(model.with_shapes(fixed), given)

    # Eight texts beside eight images are all shown to each image, as seven would be, if the model allows it.
    shared = attempt(lambda: with_leading(lambda x: given[x.name][0]))
    return with_leading(lambda x: 1) if isinstance(shared, ModelError) else shared


def _is_left_dynamic(x: Value, shapes: Shapes) -> bool:
    """Whether the leading size of `x` was given the number of the batch, which it may or may not be."""
    size = next(iter(shapes.get(x.name, ())), None)
    return size not in (None, -1) and not isinstance(size, str) and not dims.is_static(x.shape[0])


def _batched(model: Model, shapes: Shapes) -> Model:
    asked = {
        x: (axis, None if size == -1 else size)
        for x in model.graph.parameters
        for axis, size in reversed(list(enumerate(shapes.get(x.name, ()))))
        if x.shape[axis] == 1 and size != 1
    }
    if not asked:
        return model
    with located(model.path):
        size, *others = dict.fromkeys(size for _, size in asked.values())
        require(not others, f"the inputs that are fixed at a batch of 1 must all get one batch, not {[size, *others]}")
        count = dims.symbol(size or "") if size is None or isinstance(size, str) else int(size)
        batch, own = _Batch(count, model.graph), dict[Dim, Dim]()
        for x in model.graph.parameters:
            shape = tuple(own.setdefault(n, dims.copy_of(atom)) if (atom := dims.as_atom(n)) else n for n in x.shape)
            axis = asked[x][0] if x in asked else None
            new = parameter([count if i == axis else n for i, n in enumerate(shape)], x.dtype, x.name)
            batch.made[x] = new if axis is None else Batched(new, shape, Place(axis), count)
        arguments = [batch.operand(x) for x in model.graph.parameters]
        # Where axes of size 1 leave the choice, an output that has the shape of an input is laid out like it.
        usual = {x.shape: x.place for x in arguments if isinstance(x, Batched)}

        def laid_out(x: Operand) -> Value:
            if isinstance(x, Batched):
                x = x.viewed(x.shape, usual[x.shape] if usual.get(x.shape) in x.places(x.shape) else None)
            return _held(x)

        graph = Graph.trace([*map(_held, arguments)], lambda *_: map(laid_out, batch.run(model.graph, arguments)))
        made = {name: batch.made.get(x, x if x.foldable else None) for name, x in model.tensors.items()}
        tensors = {name: _held(x) for name, x in made.items() if isinstance(x, Value | Batched)}
        return Model.of(graph, model.output_names, model.name, model.path, tensors, model.data_files)


def _held(x: Operand) -> Value:
    return x.value if isinstance(x, Batched) else x


class _Batch:
    def __init__(self, count: Dim, graph: Graph) -> None:
        self.count = count
        self.unread = {x for x in graph.results if graph.reader_counts[x] == 1}
        # What stands for each value of one sample. A failure waits until it is needed, since a check may not need it.
        self.made: dict[Value, Operand | ModelError] = {}

    def operand(self, old: Value) -> Operand:
        if isinstance(new := self.made.get(old, old), ModelError):
            raise new
        return new

    def run(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        self.made.update(zip(graph.parameters, arguments, strict=True))
        self._copy(graph.nodes, graph.sinks)
        return list(map(self.operand, graph.results))

    def _copy(self, nodes: Iterable[Node], sinks: Iterable[Value]) -> None:
        for node in nodes:
            try:
                with named(node.name, node.op.name):
                    outputs: Sequence[Operand | ModelError] = self._outputs(node)
                    keep_checks()
            except LimitError:
                raise
            except ModelError as error:
                outputs = [error] * len(node.outputs)
            self.made.update(zip(node.outputs, outputs))
        keep(*(_held(self.operand(sink)) for sink in sinks))

    def _outputs(self, node: Node) -> Sequence[Operand]:
        op = node.op
        if isinstance(op, Assert) and (holds := self._for_each_sample(node.inputs[0])):
            if op.is_assumption:
                raise _refusal("what it does depends on the values in a sample")
            require_all(holds, op.message)
            return [vector(1, "bool")]
        if isinstance(op, Dims):
            return [vector(objects([*map(self._size, node.outputs[0].ints())]).reshape(op.shape), op.dtype)]
        inputs = list(map(self.operand, node.inputs))
        plain = [x for x in inputs if isinstance(x, Value)]
        if len(plain) == len(inputs):
            return op.apply(*plain)
        if all(y.foldable for y in node.outputs):
            return [y.folded() for y in node.outputs]
        if isinstance(op, Branch | Repeat) and node.expansion is None:
            return self._branch(op, inputs) if isinstance(op, Branch) else self._repeat(op, inputs)
        outputs: Sequence[Operand] | None = None
        if not any(atom.source and atom.source.value.node is node for atom in dims.symbols(*node.outputs[0].shape)):
            shape = tuple(map(self._size, node.outputs[0].shape))
            try:
                outputs = apply_to_batch(node, inputs, shape)
            except LimitError:
                raise
            except ModelError as error:
                raise _refusal(error.cause) from None
        if outputs is None:
            if isinstance(op, Stateful):
                raise _refusal(f"the variable {op.variable_id!r} holds one sample")
            if isinstance(op, SingleShotOutput) and node.outputs[0] in self.unread and inputs[0].shape[0] == 1:
                # It numbers its images and lists the boxes of all together, which no later node would expect.
                return op.apply(
                    *(placed(x, Place(0), 1, self.count).value if isinstance(x, Batched) else x for x in inputs)
                )
            if node.expansion is None:
                raise _refusal("it is not known to treat each sample apart")
            inner = ancestors([*node.expansion, *node.sinks], stop=lambda value: value.serial < node.serial)
            self._copy(inner, node.sinks)
            for condition, message in node.checks:
                require(self._size(condition), message)
            outputs = list(map(self.operand, node.expansion))
        return outputs

    def _size(self, dim: Dim) -> Dim:
        """One sample's."""
        values: dict[Atom, Dim] = {}
        for atom in dims.symbols(dim):
            assert atom.source
            x = self.operand(atom.source.value)
            if atom.source.is_element and isinstance(x, Batched):
                raise _refusal("it needs a size or an index that differs from sample to sample")
            values[atom] = (_held(x).ints() if atom.source.is_element else x.shape)[atom.source.position]
        return dims.substitute(dim, values)

    def _for_each_sample(self, old: Value) -> Value | None:
        """Booleans that are all true if the condition `old` holds for every sample, unless it is the same for all."""
        while isinstance(old.op, View) or (isinstance(old.op, Reduce) and old.op.kind == "min"):
            old = old.inputs[0]
        if isinstance(new := self.made.get(old), Batched):
            return new.value
        if isinstance(old.op, Dims) and isinstance(new, ModelError):
            return self._on_tensors(dims.all_of(*old.ints())) > 0
        return None

    def _on_tensors(self, dim: Dim) -> Value:
        """A formula's value for each sample."""

        def of_atom(atom: Atom) -> Value:
            if atom.kind in _ON_TENSORS:
                return _ON_TENSORS[atom.kind](*map(self._on_tensors, atom.arguments))
            if atom.source and atom.source.is_element and isinstance(x := self.operand(atom.source.value), Batched):
                rows = reshape(x.leading(), [self.count, dims.product(x.shape)])
                return cast(item(rows, 1, atom.source.position), "int64")
            return vector(self._size(atom.dim))

        products = (reduce(operator.mul, map(of_atom, atoms), vector(factor)) for atoms, factor in dims.terms(dim))
        return reduce(operator.add, products)

    # Subgraphs. What leaves one holds the batch where a rehearsal first shows it, on every path.

    def _branch(self, op: Branch, inputs: Sequence[Operand]) -> list[Operand]:
        condition, *arguments = inputs
        if isinstance(condition, Batched):
            raise _refusal("its condition differs from sample to sample")
        with rehearsal():
            pairs = zip(self.run(op.then_body, arguments), self.run(op.else_body, arguments))
        forms = [a if isinstance(a, Batched) else b for a, b in pairs]

        def side(body: Graph) -> Callable[[], list[Value]]:
            return lambda: list(map(self._as, self.run(body, arguments), forms))

        return list(map(_like, branch(condition, side(op.then_body), side(op.else_body)), forms))

    def _repeat(self, op: Repeat, inputs: Sequence[Operand]) -> list[Operand]:
        trips, go_on, *arguments = inputs
        initial, invariants = arguments[: op.carried], arguments[op.carried :]
        if isinstance(trips, Batched) or isinstance(go_on, Batched):
            raise _refusal("its number of iterations differs from sample to sample")
        forms, pieces = list(initial), list[Operand]()
        gained: dict[int, int] = {}  # the carried values that come back with a batch, and its axis

        def step(iteration: Value, *carried: Value) -> list[Value]:
            condition, *results = self.run(op.body, [iteration, *map(_like, carried, forms), *invariants])
            if isinstance(condition, Batched):
                raise _refusal("its number of iterations differs from sample to sample")
            pieces[:] = results[op.carried :]
            for i, result in enumerate(results[: op.carried]):
                if isinstance(result, Batched) and not isinstance(forms[i], Batched):
                    gained[i] = result.place.axis
            return [condition, *(carried if gained else map(self._as, results, forms)), *map(_held, pieces)]

        while True:
            with rehearsal():
                repeat(trips, [*map(_held, forms)], step, go_on)
            if not gained:
                break
            while gained:
                i, axis = gained.popitem()
                forms[i] = placed(initial[i], Place(axis), initial[i].shape[axis], self.count)
        outputs = repeat(trips, [*map(_held, forms)], step, go_on)
        stacks = [_like(stack, piece, new_axes=1) for stack, piece in zip(outputs[op.carried :], pieces)]
        return [*map(_like, outputs, forms), *stacks]

    def _as(self, x: Operand, form: Operand) -> Value:
        if isinstance(form, Value):
            return _held(x)
        if x.shape[form.place.axis] != form.shape[form.place.axis]:
            raise _refusal("the axis that holds the batch changes its size")
        return placed(x, form.place, form.shape[form.place.axis], self.count).value


def _like(value: Value, form: Operand, new_axes: int = 0) -> Operand:
    """`value`, which holds the batch as `form` does, if at all."""
    if isinstance(form, Value):
        return value
    place, size = Place(form.place.axis + new_axes, form.place.outer), form.shape[form.place.axis]
    shape = tuple(size if axis == place.axis else n for axis, n in enumerate(value.shape))
    return Batched(reshape(value, with_batch(shape, place, form.count)), shape, place, form.count)


def _refusal(reason: str) -> ModelError:
    return ModelError(f"the batch of 1 cannot be changed, since {reason}")
