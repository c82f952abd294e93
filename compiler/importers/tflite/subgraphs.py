"""Building the graph of a file: wiring its operators, control flow, and state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from opsetc import limits
from opsetc.dtypes import TABLE
from opsetc.errors import ModelError
from opsetc.graph import Value, constant, dims, require
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import keep, named, rehearsal
from opsetc.importers.ranks import Case, Ranks, Uncertain
from opsetc.importers.tflite.flatbuffer import ABSENT, Step, Subgraph
from opsetc.importers.tflite.operator import Operator, converters
from opsetc.importers.tflite.tensors import Declaration, Tensor
from opsetc.relay_ops.core.control_flow import attempt, branch, repeat
from opsetc.relay_ops.core.movement import full
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.state import Assign, ReadValue
from opsetc.relay_ops.declaration import require_type, single_int

Wire: TypeAlias = Tensor | str  # a string is the handle of a resource variable


@dataclass
class Builder:
    """While the graph is built, a variable is just its latest value. Only `main` loads and stores state."""

    subgraphs: Mapping[int, Subgraph]
    entry: int  # the index of the main subgraph
    variables: dict[str, Value] = field(default_factory=dict)
    loaded: dict[str, Value] = field(default_factory=dict)  # what the variables hold when a run starts
    callers: tuple[int, ...] = ()
    tensors: dict[str, Value] = field(default_factory=dict)  # those of the main subgraph, by name
    case: Case = field(default_factory=Case)  # under which the calling step is converted

    def main(self, *inputs: Value) -> list[Value]:
        for index, subgraph in self.subgraphs.items():
            for position, tensor in enumerate(subgraph.tensors):
                if tensor.is_variable:
                    self.load(f"{index}/{position}/{tensor.name}", _initial_value(tensor))
        outputs = _values(self.call(self.entry, [Tensor(x) for x in inputs]))
        for name, first in self.loaded.items():
            last = self.variables[name]
            fits = (last.dtype, last.rank) == (first.dtype, first.rank)
            message = f"the variable {name!r} holds {first}, and cannot change to {last}"
            require(fits and dims.all_of(*map(dims.equal, first.shape, last.shape)), message)
            if last is not first:
                keep(Assign(name)(reshape(last, first.shape)))
        return outputs

    def load(self, name: str, initial: Value) -> None:
        self.variables[name] = self.loaded[name] = ReadValue(name)(initial)

    def call(self, index: int, arguments: Sequence[Wire]) -> list[Wire]:
        require(index in self.subgraphs, f"there is no subgraph {index}")
        require(index not in self.callers, f"subgraph {index} calls itself")
        limits.check_depth(len(self.callers))
        subgraph, inner = self.subgraphs[index], replace(self, callers=(*self.callers, index))
        count = len(subgraph.inputs)
        require(len(arguments) == count, f"subgraph {index} takes {count} inputs, got {len(arguments)}")
        wires = {i: _declared(subgraph.tensors[i], wire) for i, wire in zip(subgraph.inputs, arguments)}
        state = {i: f"{index}/{i}/{x.name}" for i, x in enumerate(subgraph.tensors) if x.is_variable and i not in wires}
        looked_up = (i for step in subgraph.steps if step.kind == "EMBEDDING_LOOKUP" for i in step.inputs[1:])
        tables = {_address(subgraph.tensors[i]) for i in looked_up if i != ABSENT}

        ranks, waiting = Ranks(self.case), dict[int, Uncertain]()

        def read(position: int) -> Wire:
            tensor = subgraph.tensors[position]
            if position in waiting:
                wires[position] = tensor.holding(ranks.settled(waiting.pop(position), f"{tensor}"))
            if position in wires:
                return wires[position]
            if position in state:
                return tensor.holding(self.variables[state[position]])
            if tensor.data is None:
                problem = (
                    "is read before it is written" if tensor.dtype in TABLE else "has a type that is not supported"
                )
                raise ModelError(f"{tensor} {problem}")
            held = replace(tensor.holding(constant(tensor.data)), is_table=_address(tensor) in tables)
            return wires.setdefault(position, held)

        for step in subgraph.steps:
            with named(subgraph.name_of(step), step.kind):
                if inner.may_wait(step, subgraph) and (_may_choose_rank(step) or waiting.keys() & step.inputs):
                    given = [waiting.get(i) or (None if i == ABSENT else read(i)) for i in step.inputs]
                    for i, x in zip(step.outputs, ranks.apply(partial(inner.apply_in_case, step, subgraph), given)):
                        if isinstance(x, Uncertain):
                            waiting[i] = x
                        else:
                            wires[i] = subgraph.tensors[i].holding(x)
                    continue
                inputs = [None if i == ABSENT else read(i) for i in step.inputs]
                op = _operator(step, subgraph)
                wires.update(zip(step.outputs, inner.apply(op, inputs)))
                for i, wire in zip(step.inputs, inputs):
                    if isinstance(wire, Tensor) and wire in op.updates and i in state:
                        self.variables[state[i]] = op.updates[wire]
                keep_checks()
        if not self.callers:
            for position in subgraph.outputs:
                wires[position] = read(position)
            real = {i: x.value for i, x in wires.items() if isinstance(x, Tensor) and not x.imaginary}
            self.tensors.update((subgraph.tensors[i].name, value) for i, value in real.items())
        return list(map(read, subgraph.outputs))

    def apply(self, op: Operator, inputs: Sequence[Wire | None]) -> Sequence[Wire]:
        if op.kind not in _STRUCTURAL:
            return converters()[op.kind](op, [None if x is None else _tensor(x) for x in inputs])
        given = [wire for wire in inputs if wire is not None]
        method, fewest = _STRUCTURAL[op.kind]
        require(len(given) == len(inputs) >= fewest, "an input is missing")
        results = method(self, op, given)
        op.require_outputs(len(results))
        return list(map(_declared, op.outputs, results))

    def may_wait(self, step: Step, subgraph: Subgraph) -> bool:
        """Whether `Ranks` may convert `step` later and several times: it has no effect, and real results."""
        tensors = [subgraph.tensors[i] for i in (*step.inputs, *step.outputs) if i != ABSENT]
        is_pure = step.kind not in _STRUCTURAL or (step.kind == "IF" and not self.variables)
        return is_pure and all(x.dtype in TABLE and not x.is_variable for x in tensors)

    def apply_in_case(self, step: Step, subgraph: Subgraph, case: Case, given: list[Any]) -> list[Value]:
        inputs = [subgraph.tensors[i].holding(x) if isinstance(x, Value) else x for i, x in zip(step.inputs, given)]
        with named(subgraph.name_of(step), step.kind):
            op = _operator(step, subgraph)
            if step.kind == "SQUEEZE" and not op["squeeze_dims"] and len(inputs) == 1 and inputs[0]:
                inputs = [replace(inputs[0], value=case.squeezed(inputs[0].value))]
                return _values([_declared(op.output, inputs[0])])
            results = _values(replace(self, case=case).apply(op, inputs))
            keep_checks()
        return results

    def call_in_body(
        self, index: int, arguments: Sequence[Wire], variables: Sequence[Value]
    ) -> tuple[list[Wire], list[Value]]:
        """The results of a subgraph that may not run at all, and the variables after it."""
        inner = replace(self, variables=dict(zip(self.variables, variables)), loaded={})
        results = inner.call(index, arguments)
        for name in inner.variables.keys() - self.variables.keys():
            raise ModelError(f"the variable {name!r} is used in a branch or a loop, but has no value before it")
        return results, list(inner.variables.values())

    def if_(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        def body(index: int) -> Callable[[], list[Value]]:
            def build() -> list[Value]:
                results, variables = self.call_in_body(index, inputs[1:], list(self.variables.values()))
                return [*variables, *_values(results)]

            return build

        condition, bodies = _tensor(inputs[0]).value, [body(op[f"{x}_subgraph_index"]) for x in ("then", "else")]
        if isinstance(values := attempt(partial(branch, condition, *bodies)), ModelError):
            with rehearsal():
                then_ranks, else_ranks = ([x.rank for x in build()] for build in bodies)
            if self.variables or then_ranks == else_ranks:
                raise values
            values = bodies[not self.case.choose(single_int(condition, "the condition"), True, "IF")]()
        self.variables.update(zip(self.variables, values))
        return [Tensor(value) for value in values[len(self.variables) :]]

    def while_(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        count = len(self.variables)

        def wires(values: Sequence[Value]) -> list[Wire]:
            remaining = iter(values)
            return [wire if isinstance(wire, str) else Tensor(next(remaining)) for wire in inputs]

        def tested(arguments: Sequence[Wire], variables: Sequence[Value]) -> list[Value]:
            """The condition, then the values that the loop carries."""
            handles = [[wire if isinstance(wire, str) else None for wire in side] for side in (arguments, inputs)]
            require(
                handles[0] == handles[1], "the body must give back as many values as it takes, and the same handles"
            )
            results, variables = self.call_in_body(op["cond_subgraph_index"], arguments, variables)
            require(len(results) == 1, "the condition must have one output")
            require_type(_tensor(results[0]), ["bool"], "the condition")
            return [*_values(results), *variables, *_values([x for x in arguments if not isinstance(x, str)])]

        def step(_: Value, *carried: Value) -> list[Value]:
            return tested(*self.call_in_body(op["body_subgraph_index"], wires(carried[count:]), carried[:count]))

        condition, *initial = tested(inputs, list(self.variables.values()))
        finals = repeat(-1, initial, step, condition)
        self.variables.update(zip(self.variables, finals))
        return wires(finals[count:])

    def composite(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        return self.call(op["decomposition_subgraph_index"], inputs)

    def call_once(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        """What the subgraph assigns is what the variables hold on the first run."""
        require(len(self.callers) == 1, "is supported only in the main subgraph")
        inner = replace(self, variables=dict(self.variables), loaded={})
        inner.call(op["init_subgraph_index"], [])
        require(not inner.loaded, "a variable is read before it has a value")
        for name, value in inner.variables.items():
            if name not in self.variables:
                self.load(name, value)
            else:
                require(value is self.variables[name], f"the variable {name!r} is initialised after its first use")
        return []

    def var_handle(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        return [":".join((op[part] or b"").decode(errors="replace") for part in ("container", "shared_name"))]

    def read_variable(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        name = _handle(inputs[0])
        require(len(op.outputs) == 1, "needs one output")
        if name not in self.variables:
            self.load(name, _initial_value(op.output))
        return [Tensor(self.variables[name])]

    def assign_variable(self, op: Operator, inputs: list[Wire]) -> list[Wire]:
        (self.variables[_handle(inputs[0])],) = _values(inputs[1:2])
        return []


# The ops that need more than their inputs, each with its fewest inputs.
_STRUCTURAL: dict[str, tuple[Callable[[Builder, Operator, list[Wire]], list[Wire]], int]] = {
    "ASSIGN_VARIABLE": (Builder.assign_variable, 2),
    "CALL_ONCE": (Builder.call_once, 0),
    "IF": (Builder.if_, 1),
    "READ_VARIABLE": (Builder.read_variable, 1),
    "STABLEHLO_COMPOSITE": (Builder.composite, 0),
    "VAR_HANDLE": (Builder.var_handle, 0),
    "WHILE": (Builder.while_, 0),
}


def supported_ops() -> list[str]:
    """The names of the ops that can be read. Those of custom ops start with "CUSTOM"."""
    return sorted([*converters(), *_STRUCTURAL])


def node_counts(subgraphs: Sequence[Subgraph], main: int) -> dict[int, int]:
    """For each subgraph that `main` may run, the number of operators in it and, once for each call, in its callees."""
    callers: set[int] = set()
    counts: dict[int, int] = {}

    def count(index: int) -> int:
        if index in callers or not 0 <= index < len(subgraphs):  # `Builder.call` reports these with their node
            return 0
        if index not in counts:
            limits.check_depth(len(callers))
            callers.add(index)
            steps = subgraphs[index].steps
            called = [x for step in steps for name, x in step.options.items() if name.endswith("_subgraph_index")]
            counts[index] = len(steps) + sum(map(count, called))
            callers.remove(index)
        return counts[index]

    count(main)
    return counts


def _may_choose_rank(step: Step) -> bool:
    return step.kind == "IF" or (step.kind == "SQUEEZE" and not step.options.get("squeeze_dims"))


def _operator(step: Step, subgraph: Subgraph) -> Operator:
    outputs, intermediates = ([subgraph.tensors[i] for i in listed] for listed in (step.outputs, step.intermediates))
    return Operator(step.kind, step.options, outputs, intermediates)


def _address(tensor: Declaration) -> int | None:
    """The same for tensors that name one buffer."""
    return None if tensor.data is None else tensor.data.ctypes.data


def _initial_value(tensor: Declaration) -> Value:
    """LiteRT fills an int8 variable with its zero point, and any other with zeros."""
    require(tensor.dtype in TABLE, f"{tensor} has a type that is not supported")
    fill = tensor.zero_point if tensor.dtype == "int8" and tensor.quantization else 0
    return full([1 if size < 0 else size for size in tensor.shape], fill, tensor.dtype)


def _declared(tensor: Declaration, wire: Wire) -> Wire:
    """`wire` with the quantisation that `tensor` declares."""
    if isinstance(wire, str):
        return wire
    (value,) = _values([wire])
    require(value.dtype == tensor.dtype, f"{value} does not fit {tensor}")
    return tensor.holding(value)


def _tensor(wire: Wire) -> Tensor:
    if isinstance(wire, str):
        raise ModelError(f"needs a tensor, but got the handle of the variable {wire!r}")
    return wire


def _handle(wire: Wire) -> str:
    if not isinstance(wire, str):
        raise ModelError(f"needs the handle of a variable, but got {wire}")
    return wire


def _values(wires: Sequence[Wire]) -> list[Value]:
    tensors = list(map(_tensor, wires))
    require(not any(x.imaginary for x in tensors), "complex numbers cannot enter or leave a subgraph or a variable")
    return [x.value for x in tensors]
