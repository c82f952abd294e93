"""Recurrent layers. Their state comes in as inputs, and its new value goes to `Operator.updates`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opsetc.dtypes import FLOATS, value_range
from opsetc.errors import ModelError
from opsetc.graph import Value, dims, require
from opsetc.importers.tflite.fixed_point import rescale
from opsetc.importers.tflite.lstm import Cell, Gate, IntegerLstm, RealLstm
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.products import integer_product, real_product, with_bias
from opsetc.importers.tflite.quantization import activated, dequantized, product_ratio, requantized
from opsetc.importers.tflite.tensors import Tensor
from opsetc.relay_ops.core.arithmetic import clip
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import concat, item, move_axis, narrow
from opsetc.relay_ops.core.recurrent_cells import scan_time
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import require_rank, require_type

Step = Callable[..., Sequence[Value]]  # from one step's input and the states to the new states, the output first


def _scan(op: Operator, inputs: Value, states: Sequence[Tensor], step: Step, backwards: bool = False) -> Value:
    """The outputs for `inputs`, which are [batch, features] for one step, or have a time axis too."""
    require(inputs.rank in (2, 3), f"the input must have 2 or 3 axes, not {inputs.rank}")
    time_axis = 0 if op["time_major"] or op.kind == "LSTM" else 1
    sequence = unsqueeze(inputs, 0) if inputs.rank == 2 else move_axis(inputs, time_axis, 0)
    length, batch, width = sequence.shape
    for state in states:
        require(
            state.rank == 2 and dims.equal(state.shape[0], batch), f"the state {state} is not for a batch of {batch}"
        )
    sequence = reshape(sequence, [length, states[0].shape[0], width])

    def checked_step(terms: Value, *old: Value) -> list[Value]:
        return [reshape(new, before.shape) for new, before in zip(step(terms, *old), old)]

    if length == 1:
        finals = checked_step(item(sequence, 0, 0), *(state.value for state in states))
        outputs = unsqueeze(finals[0], 0)
    else:
        outputs, *finals = scan_time(checked_step, sequence, [state.value for state in states], reverse=backwards)
    op.updates.update(zip(states, finals))
    return item(outputs, 0, 0) if inputs.rank == 2 else move_axis(outputs, 0, time_axis)


def _present(tensor: Tensor | None, what: str) -> Tensor:
    if tensor is None:
        raise ModelError(f"{what} is missing")
    return tensor


def _optional(inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    """Exactly `count` inputs. Old files leave one out by making it empty."""
    require(len(inputs) <= count, f"takes at most {count + 1} inputs")
    return [None if x is None or x.size == 0 else x for x in inputs] + [None] * (count - len(inputs))


def _cell(weights: Sequence[Tensor | None], norms: Sequence[Tensor | None] = (None,) * 4) -> Cell:
    """From the 17 inputs that hold an LSTM's weights."""
    peepholes = [*weights[8:10], None, weights[10]]
    gates = {
        name: Gate(
            _present(weights[i], f"the input weight of the {name} gate"),
            _present(weights[4 + i], f"the recurrent weight of the {name} gate"),
            _present(weights[11 + i], f"the bias of the {name} gate"),
            peepholes[i],
            norms[i],
        )
        for i, name in enumerate(("input", "forget", "cell", "output"))
        if i > 0 or weights[0] or weights[4]
    }
    return Cell(gates, *weights[15:17])


def _lstm(op: Operator, x: Tensor, cell: Cell, states: Sequence[Tensor | None], backwards: bool = False) -> Value:
    hidden, memory = _present(states[0], "the output state"), _present(states[1], "the cell state")
    lstm = RealLstm(op, cell) if x.dtype in FLOATS else IntegerLstm(op, cell, hidden, memory)
    return _scan(op, lstm.input_terms(x), [hidden, memory], lstm.step, backwards)


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator, x: Tensor, *others: Tensor | None) -> Value:
    require(op["kernel_type"] == 0, "the basic kernel is not supported")
    require(not op["diagonal_recurrent_tensors"], "diagonal recurrent weights are not supported")
    inputs = _optional(others, 23)
    return _lstm(op, x, _cell(inputs[:17], inputs[19:]), inputs[17:19])


def _both_ways(op: Operator, forward: Value, backward: Value) -> list[Value]:
    return [concat([forward, backward], -1)] if op["merge_outputs"] else [forward, backward]


def _linked(
    x: Tensor, auxiliary: Tensor | None, weights: Sequence[Tensor | None], extra: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """The input and its weights, widened by an auxiliary input if that has the `extra` weights."""
    if not any(extra):
        return x, list(weights)

    def joined(own: Tensor | None, other: Tensor | None) -> Tensor:
        parts = [_present(part, "the auxiliary input or one of its weights").value for part in (own, other)]
        require(all(part.dtype in FLOATS for part in parts), "quantised auxiliary weights are not supported")
        return Tensor(concat(parts, -1))

    return joined(x, auxiliary), [joined(*pair) if any(pair) else None for pair in zip(weights, extra)]


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: Operator, x: Tensor, *others: Tensor | None) -> list[Value]:
    """An auxiliary input without weights replaces `x` on the way back. Only NNAPI has the last 8, for normalisation."""
    inputs, results = _optional(others, 55), []
    for back in (False, True):
        own, extra = inputs[17 * back :][:17], inputs[39 + 4 * back :][:4]
        source, weights = _linked((inputs[38] or x) if back and not any(extra) else x, inputs[38], own[:4], extra)
        cell = _cell(weights + own[4:], inputs[47 + 4 * back :][:4])
        results.append(_lstm(op, source, cell, inputs[34 + 2 * back :][:2], back))
    return _both_ways(op, *results)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op: Operator, x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor) -> Value:
    return _rnn(op, x, weights, recurrent, bias, state, backwards=False)


def _rnn(
    op: Operator, x: Tensor, weights: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor, *, backwards: bool
) -> Value:
    asymmetric = op["asymmetric_quantize_inputs"]

    def step(terms: Value, hidden: Value) -> list[Value]:
        return [activated(op, terms + real_product(hidden, recurrent, asymmetric))]

    return _scan(op, with_bias(real_product(x.value, weights, asymmetric), bias), [state], step, backwards)


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(op: Operator, x: Tensor, *others: Tensor | None) -> list[Value]:
    inputs, results = _optional(others, 11), []
    for back in (False, True):
        own, extra = inputs[4 * back :][:4], inputs[9 + back]
        source, weights = _linked((inputs[8] or x) if back and not extra else x, inputs[8], own[:1], [extra])
        given = [_present(tensor, f"input {4 * back + i + 1}") for i, tensor in enumerate(weights + own[1:])]
        results.append(_rnn(op, source, *given, backwards=back))
    return _both_ways(op, *results)


@converts("SVDF")
def svdf(op: Operator, x: Tensor, *others: Tensor | None) -> Value:
    """Each filter is a projection of the input, whose latest values are weighted by their age and summed."""
    inputs = _optional(others, 4)
    features, ages, state = (_present(inputs[i], f"input {i + 1}") for i in (0, 1, 3))
    require_rank(x, 2)
    require_rank(ages, 2, "the time weights")
    (filters, length), batch, rank = ages.shape, x.shape[0], op["rank"]
    require(rank > 0 and dims.equal(filters % rank, 0), f"{filters} filters do not make units of rank {rank}")
    if x.quantization:
        require_type(state, ("int8", "int16"), "the state")
        newest = rescale(integer_product(x, features), product_ratio(x, features, state))
        newest, weights = cast(clip(newest, *value_range(state.dtype)), state.dtype), cast(ages.value, "int32")
    else:
        newest = real_product(x.value, features, op["asymmetric_quantize_inputs"])
        weights = cast(dequantized(ages), x.dtype)
    older = narrow(reshape(state.value, [batch, filters, length]), 2, 1, length - 1)
    history = concat([older, unsqueeze(newest, 2)], 2)
    op.updates[state] = reshape(history, state.shape)
    terms = reshape(cast(history, weights.dtype) * weights, [batch, filters // rank, rank * length])
    sums = with_bias(reduce("sum", terms, [2]), inputs[2])
    return (
        requantized(sums, product_ratio(state, ages, op.output), op.output) if x.quantization else activated(op, sums)
    )
