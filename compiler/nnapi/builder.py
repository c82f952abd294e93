"""`ModelBuilder`, whose methods are the API's `ANeuralNetworksModel_` functions."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from opsetc import limits
from opsetc.errors import ModelError, located
from opsetc.graph import Graph, Value, constant, dims, parameter, require
from opsetc.graph.model import Model
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import budget, budgeted, named
from opsetc.importers.tflite.layers import SAME, VALID
from opsetc.importers.tflite.tensors import Quantization, Tensor
from opsetc.nnapi.forms import Slot, match
from opsetc.nnapi.operands import Operand, OperandCode, PaddingCode, Referenced
from opsetc.nnapi.operations import OPERATIONS, UNSUPPORTED, Operation
from opsetc.nnapi.translation import Call
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.windows import channels_first, channels_last
from opsetc.relay_ops.declaration import require_rank

_PER_CHANNEL = OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL
_SCHEMES = {PaddingCode.PADDING_SAME: SAME, PaddingCode.PADDING_VALID: VALID}


@dataclass(frozen=True)
class _Step:
    operation: Operation
    slots: list[Slot]
    inputs: list[int]
    outputs: list[int]


class ModelBuilder:
    """Operands are numbered from 0 as they are added. Operations may come in any order."""

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._steps: list[_Step] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []

    def add_operand(
        self, type: int, dimensions: Iterable[int] = (), scale: float = 0, zero_point: int = 0, name: str = ""
    ) -> int:
        """The index of a new operand. A dimension of 0 is dynamic. `name` is for the model's inputs and outputs."""
        index = len(self._operands)
        with located(f"operand {index}"):
            require(type in list(OperandCode), f"{type!r} is no operand code")
            code, sizes = OperandCode(type), _integers(dimensions, "the dimensions")
            require(min(sizes, default=0) >= 0, f"the dimensions {sizes} must not be negative")
            require(code.is_tensor or sizes in ([], [1]), f"a {code.name} scalar cannot have dimensions")
            are_numbers = isinstance(scale, Real) and isinstance(zero_point, Integral) and abs(zero_point) < 2**31
            require(are_numbers, "the scale must be a number, and the zero point a 32-bit integer")
            require(zero_point == 0 or "_SYMM" not in code.name, f"the zero point of {code.name} must be 0")
            shape = tuple(sizes) if code.is_tensor else ()
            self._operands.append(Operand(name or f"operand{index}", code, shape, Quantization.of(scale, zero_point)))
        return index

    def set_operand_value(self, index: int, value: Any) -> None:
        """Make an operand a constant: an array, numbers or raw bytes. None marks an optional operand as left out."""
        (operand,) = self._look_up([index])
        with located(f"operand {index}"):
            is_omitted = value is None or (isinstance(value, bytes) and not value)
            self._operands[index] = replace(operand, value=None if is_omitted else operand.array(value))

    def set_operand_value_from_model(self, index: int, model: ModelBuilder | Model) -> None:
        """Make a MODEL operand, for IF or WHILE, stand for a finished model, or for a builder as it is now."""
        (operand,) = self._look_up([index])
        with located(f"operand {index}"):
            require(operand.code == OperandCode.MODEL, f"only a MODEL can stand for a model, not {operand.code.name}")
            require(isinstance(model, ModelBuilder | Model), f"a {type(model).__name__} is no model or builder")
            referenced = model._referenced() if isinstance(model, ModelBuilder) else _inlined(model.graph)
            limits.check_depth(referenced.depth)
            self._operands[index] = replace(operand, model=referenced)

    def set_operand_symm_per_channel_quant_params(self, index: int, channel_dim: int, scales: Sequence[float]) -> None:
        (operand,) = self._look_up([index])
        with located(f"operand {index}"):
            require(operand.code == _PER_CHANNEL, f"only {_PER_CHANNEL.name} has a scale for each channel")
            self._operands[index] = replace(operand, quantization=Quantization.of(scales, 0, channel_dim))

    def add_operation(self, type: int, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        if not (isinstance(type, Integral) and type in OPERATIONS):
            name = UNSUPPORTED.get(type) if isinstance(type, Integral) else None
            problem = f"{name} is not supported" if name else f"{type!r} is no operation code"
            raise ModelError(f"operation {len(self._steps)}: {problem}")
        operation = OPERATIONS[type]
        with located(f"operation {len(self._steps)} ({operation.name})"):
            inputs, outputs = _integers(inputs, "the inputs"), _integers(outputs, "the outputs")
            operands = self._look_up(inputs)
            if (slots := match(operation.forms, operands)) is None:
                given = ", ".join(operand.code.name for operand in operands)
                raise ModelError(f"got {len(operands)} inputs ({given}), but {operation.usage}")
            count = len(self._look_up(outputs))
            require(count in operation.output_counts, f"cannot have {count} outputs; {operation.usage}")
        self._steps.append(_Step(operation, slots, inputs, outputs))

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        inputs, outputs = _integers(inputs, "the inputs"), _integers(outputs, "the outputs")
        self._look_up(inputs + outputs)
        self._inputs, self._outputs = inputs, outputs

    @budgeted()
    def finish(self, name: str = "") -> Model:
        """The model, for `opsetc.compile` and the rest. The builder stays as it is."""
        whole, operands = self._referenced(), self._retyped_operands()
        budget().expect_nodes(whole.size)
        inputs = [operands[index] for index in self._inputs]
        parameters = [parameter([size or dims.symbol() for size in x.dimensions], x.code.dtype, x.name) for x in inputs]
        graph = Graph.trace(parameters, lambda *arguments: whole.build(arguments))
        return Model.of(graph, [operands[index].name for index in self._outputs], name)

    def _referenced(self) -> Referenced:
        """The model as it is now, whatever is added later."""
        require(len(self._outputs) > 0, "the model has no outputs; call identify_inputs_and_outputs first")
        steps = {position: self._steps[position] for position in self._ordered_steps()}
        operands, inputs, outputs = self._retyped_operands(), self._inputs, self._outputs
        require(all(operands[i].code != OperandCode.MODEL for i in inputs), "a MODEL cannot be an input of a model")

        def build(arguments: Sequence[Value | None]) -> list[Value]:
            require(len(arguments) == len(inputs), f"the model takes {len(inputs)} inputs, got {len(arguments)}")
            values = {i: constant(x.value) for i, x in enumerate(operands) if x.value is not None}
            for index, x in zip(inputs, arguments):
                if x is not None:
                    values[index] = _as_operand(x, operands[index], f"the model is given {x}, but its operand {index}")
            for position, step in steps.items():
                with named(f"operation {position}", step.operation.name):
                    values.update(zip(step.outputs, _results(step, operands, values)))
                    keep_checks()
            for index in outputs:
                require(index in values, f"no operation writes operand {index}, which is an output of the model")
            return [values[index] for index in outputs]

        called = [model for step in self._steps for index in step.inputs if (model := operands[index].model)]
        size, depth = sum(model.size for model in called), max((model.depth for model in called), default=0)
        return Referenced(build, len(outputs), len(steps) + size, depth + 1)

    def _look_up(self, indices: Sequence[int]) -> list[Operand]:
        for index in indices:
            require(isinstance(index, Integral) and 0 <= index < len(self._operands), f"there is no operand {index!r}")
        return [self._operands[index] for index in indices]

    def _ordered_steps(self) -> list[int]:
        given = {*self._inputs, *(i for i, operand in enumerate(self._operands) if operand.value is not None)}
        for index in self._inputs:
            require(
                self._operands[index].value is None, f"operand {index} is both a constant and an input of the model"
            )
        writers: dict[int, int] = {}
        for position, step in enumerate(self._steps):
            for index in step.outputs:
                is_free = index not in given and index not in writers
                require(is_free, f"{self._title(position)} writes operand {index}, which has a value already")
                writers[index] = position
        needs = {i: [writers[x] for x in step.inputs if x in writers] for i, step in enumerate(self._steps)}
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"there is a cycle through {', '.join(map(self._title, error.args[1][1:]))}") from None

    def _title(self, position: int) -> str:
        return f"operation {position} ({self._steps[position].operation.name})"

    def _retyped_operands(self) -> list[Operand]:
        """The deprecated comparisons and logical operations date from before BOOL8, so models declare other types."""
        operands = list(self._operands)
        for step in (step for step in self._steps if step.operation.forces_bool):
            is_logical = step.operation.name.startswith("LOGICAL")
            for index in step.outputs + [i for i in step.inputs if is_logical and i in self._inputs]:
                operands[index] = replace(operands[index], code=OperandCode.TENSOR_BOOL8, quantization=None)
        return operands


def _inlined(graph: Graph) -> Referenced:
    def build(arguments: Sequence[Value | None]) -> list[Value]:
        given = [x for x in arguments if x is not None]
        fits = [(x.dtype, x.rank) for x in given] == [(x.dtype, x.rank) for x in graph.parameters]
        require(fits and len(given) == len(arguments), f"the model takes {list(graph.parameters)}, not {given}")
        return list(graph.inline(*given))

    return Referenced(build, len(graph.results), len(graph.nodes), 1)


def _integers(numbers: Any, what: str) -> list[int]:
    listed: list[Any] = list(numbers) if isinstance(numbers, Iterable) else [None]
    require(all(isinstance(number, Integral) for number in listed), f"{what} must be a list of integers")
    return list(map(int, listed))


def _call(step: _Step, operands: Sequence[Operand], values: dict[int, Value]) -> Call:
    call = Call(step.operation.builtin, {}, {}, [], [operands[index].declaration() for index in step.outputs])
    for slot, index in zip(step.slots, step.inputs):
        what = f"operand {index} ({slot.name})"
        call.operands.append(operands[index].declaration().holding(values[index]) if index in values else None)
        if model := operands[index].model:
            call.models[slot.name] = model
            continue
        if not (tensor := call.operands[-1]):
            require(slot.optional, f"{what} has no value")
            continue
        call.tensors[slot.name] = tensor
        if slot.kind == "...":
            call.listed.append(call.tensors[slot.name])
        elif slot.is_constant:
            require(values[index].size == 1, f"{what} must be one number")
            number = values[index].array(what).item()
            call.options[slot.name] = bool(number & 0xFF) if slot.kind == ":b" else number
    if "activation" in call.options:
        codes = (0, 1, 2, 3, 4, 6) if call.builtin.endswith(("LSTM", "RNN", "SVDF")) else (0, 1, 2, 3)
        require(call.options["activation"] in codes, f"the activation must be one of {codes}")
        call.options["fused_activation_function"] = call.options["activation"]
    if "padding" in call.options:
        require(call.options["padding"] in _SCHEMES, "the padding scheme must be 1 (SAME) or 2 (VALID)")
        call.options["padding"] = _SCHEMES[call.options["padding"]]
    return call


def _results(step: _Step, operands: Sequence[Operand], values: dict[int, Value]) -> list[Value]:
    try:
        call = _call(step, operands, values)
        if is_nchw := call.options.get("nchw"):
            require_rank(call["x"], 4)
            call.tensors["x"] = Tensor(channels_last(call["x"]), call.tensors["x"].quantization)
        results = [channels_first(y) if is_nchw else y for y in step.operation.translate(call)]
        return [_as_operand(y, operands[i], f"gives {y}, but operand {i}") for i, y in zip(step.outputs, results)]
    except ModelError as error:
        if any(operands[index].model for index in step.inputs):  # the error may name an operation of that model
            raise
        raise ModelError(f"{error.cause}; {step.operation.usage}") from None


def _as_operand(x: Value, declared: Operand, subject: str) -> Value:
    fits = x.dtype == declared.code.dtype and declared.fits(x.shape)
    require(fits, f"{subject} is {declared.code.name} {list(declared.dimensions)}")
    return x if x.rank else reshape(x, [1] * len(declared.dimensions))
