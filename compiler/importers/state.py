"""`read`'s `state=`: pairs of an input and an output become variables that the context keeps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from opsetc.errors import ModelError, located
from opsetc.graph import Dim, Graph, Node, Value, dims, require, vector
from opsetc.graph.model import Model
from opsetc.graph.nodes import Dims
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import keep, named
from opsetc.relay_ops.core.arithmetic import Select
from opsetc.relay_ops.core.control_flow import Branch
from opsetc.relay_ops.core.movement import full
from opsetc.relay_ops.core.state import Assign, ReadState, ReadValue, StateSizes, StoreState
from opsetc.relay_ops.opset.infrastructure import If
from opsetc.runtime.signature import by_name

if TYPE_CHECKING:
    from opsetc.importers import State

PAST, PRESENT = "past_key_values.", "present."


def with_state(model: Model, state: State, wanted: Sequence[str] | None = None) -> Model:
    """`model` with a variable, named after the input, in place of each pair. `wanted` replaces its outputs."""
    if state == {}:
        return model
    with located(model.path):
        pairs = _pairs(model, state)
        results = dict(zip(model.output_names, model.graph.results))
        kept = [x for x in model.graph.parameters if x.name not in pairs]
        outputs = [name for name in model.output_names if name not in pairs.values()]
        require(bool(outputs or wanted), "`state` would leave the model with no output")
        new = {value: value for value in model.tensors.values() if value.foldable}

        def copied(node: Node, *inputs: Value) -> tuple[Value, ...]:
            # As a `Branch`, an If shows what its bodies do to a variable.
            made = tuple(node.op.expand(*inputs)) if isinstance(node.op, If) else node.op.apply(*inputs)
            if isinstance(node.op, Dims) and made[0].symbolic is not None:  # a variable's sizes do not need its value
                made = (vector(made[0].symbolic, made[0].dtype),)
            new.update(zip(node.outputs, made))
            return made

        def build(*_: Value) -> list[Value]:
            variables, parameters = _Variables(kept), model.graph.parameters
            arguments = [variables.read(x, results[pairs[x.name]]) if x.name in pairs else x for x in parameters]
            new.update(zip(parameters, arguments))
            given = dict(zip(model.output_names, model.graph.inline(*arguments, visit=copied)))
            keep(*(variables.write(name, given[output]) for name, output in pairs.items()))
            return [given[name] for name in outputs]

        graph = Graph.trace(kept, build)
    tensors = {name: new[value] for name, value in model.tensors.items() if value in new}
    return Model.of(graph, outputs, model.name, model.path, tensors, model.data_files).with_outputs(wanted)


def feeds_state(state: State | None, output: str) -> bool:
    return output in state.values() if isinstance(state, Mapping) else state == "cache" and output.startswith(PRESENT)


def _pairs(model: Model, state: State) -> Mapping[str, str]:
    if state == "cache":
        pairs = {name: PRESENT + name.removeprefix(PAST) for name in model.input_names if name.startswith(PAST)}
        if found := {past: present for past, present in pairs.items() if present in model.output_names}:
            return found
        raise ModelError(f"no input {PAST}* has an output {PRESENT}* to form a cache; name the pairs in `state`")
    if not isinstance(state, Mapping):
        raise ModelError(f"`state` must be 'cache' or a dict from inputs to outputs, not {state!r}")
    outputs = {alias: info.name for info in model.outputs for alias in info.aliases}
    state = {name: outputs.get(output, output) for name, output in by_name(model.inputs, state).items()}
    for role, names, known in (("input", state, model.input_names), ("output", state.values(), model.output_names)):
        if unknown := [name for name in names if name not in known]:
            listed = ", ".join(map(repr, known))
            raise ModelError(f"`state` names the {role} {unknown[0]!r}, but the {role}s are {listed}")
    return state


def _key(dim: Dim) -> Hashable:
    """Inputs that only a branch reads have sizes of their own, which only their names connect."""
    return atom.name if (atom := dims.as_atom(dim)) and atom.name else dim


def _comes_from_branch(value: Value) -> bool:
    """Even through a cast, such as a model that was converted to f16 has before its f32 outputs."""
    while not isinstance(value.op, Branch) and [x.shape for x in value.inputs] == [value.shape]:
        value = value.inputs[0]
    return isinstance(value.op, Branch)


class _Variables:
    """A variable's dynamic size follows the remaining inputs if it can. Otherwise it is its own, and starts at 0."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._input_symbols = dims.symbols(*(dim for x in inputs for dim in x.shape))
        self._batches = [x.shape[0] for x in inputs if x.rank > 1]
        self._sizes: dict[Hashable, Dim] = {_key(dim): dim for dim in reversed(self._batches)}
        self._own: set[Dim] = set()
        self._read: dict[str, Value] = {}

    def read(self, past: Value, present: Value) -> Value:
        with named(past.name, "variable"):
            is_alike = (past.rank, past.dtype) == (present.rank, present.dtype)
            require(is_alike, f"the input is {past}, so it cannot take the output {present}")
            self._read[past.name] = value = self._value(past, self._shape(past, present))
        return value

    def write(self, name: str, present: Value) -> Value:
        past = self._read[name]
        with named(name, "variable"):
            # Where a merged decoder leaves a cache as it is, the branch gives a placeholder with a batch of 0.
            if _comes_from_branch(present) and present.rank and past.shape[0] not in self._own:
                return StoreState(name, skips_empty_batch=True)(present)
            agree = (dims.equal(a, b) for a, b in zip(past.shape, present.shape) if a not in self._own)
            require(dims.all_of(*agree), f"the input is {past}, so it cannot take the output {present}")
            keep_checks()  # under the variable's name
            return Assign(name)(present)

    def _value(self, past: Value, shape: Sequence[Dim]) -> Value:
        if dims.is_static(*shape):
            return ReadValue(past.name)(full(shape, 0, past.dtype))
        stored, is_set = ReadState(past.name, past.dtype).apply(vector(list(shape)))
        return stored if self._own & set(shape) else Select()(is_set, stored, full([], 0, past.dtype))

    def _follows(self, dim: Dim, following: Dim) -> bool:
        """Whether the size differs from an input's only in that it could be 1 and broadcast."""
        own, other = dims.as_atom(dim), dims.as_atom(following)
        return bool(own and other in self._input_symbols and other and own.origin == other.origin)

    def _shape(self, past: Value, present: Value) -> list[Dim]:
        own: dict[Hashable, int] = {}
        for axis, (dim, following) in enumerate(zip(past.shape, present.shape)):
            if dims.symbols(dim) <= self._input_symbols:
                self._sizes[_key(dim)] = dim
            elif _key(dim) in self._sizes:
                continue
            elif leaders := [x for x in self._input_symbols if self._follows(dim, x.dim)]:
                self._sizes[_key(dim)] = min(leaders, key=lambda x: x.serial).dim
            elif dims.is_static(following) or (following in self._batches and not isinstance(_key(dim), str)):
                self._sizes[_key(dim)] = following
            elif following != dim:
                own[_key(dim)] = axis
            else:  # no run changes it, so it cannot start at 0
                is_batch = axis == 0 and bool(self._batches)
                require(is_batch, f"no other input settles axis {axis} of {past}; give its size in `shapes`")
                self._sizes[_key(dim)] = self._batches[0]
        if len(own) > 1 and own.get(_key(past.shape[0])) == 0 and self._batches:  # a branch hides that it never changes
            del own[_key(past.shape[0])]
            self._sizes[_key(past.shape[0])] = self._batches[0]
        if own:
            names = tuple(key if isinstance(key, str) else "" for key in own)
            shape = StateSizes(past.name, past.rank, tuple(own.values()), names)().shape
            self._sizes.update((key, shape[axis]) for key, axis in own.items())
            self._own.update(shape[axis] for axis in own.values())
        return [self._sizes[_key(dim)] for dim in past.shape]
