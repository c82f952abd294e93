"""Converters for RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from opsetc.errors import ModelError
from opsetc.graph import Value, dims, require
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.relay_ops.activations import Elu, Relu, Sigmoid, SoftPlus, SoftSign, leaky
from opsetc.relay_ops.core.arithmetic import clip, where
from opsetc.relay_ops.core.conversion import narrowed, widened
from opsetc.relay_ops.core.movement import concat, full, move_axis, split
from opsetc.relay_ops.core.recurrent_cells import (
    Activation,
    Cell,
    GatedCell,
    MemoryCell,
    PlainCell,
    run_directions,
)
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.transcendental import Tanh
from opsetc.relay_ops.declaration import require_rank, require_shape

# Each function, and the defaults of the alpha and beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (Relu(), ()),
    "tanh": (Tanh(), ()),
    "sigmoid": (Sigmoid(), ()),
    "softsign": (SoftSign(), ()),
    "softplus": (SoftPlus(), ()),
    "elu": (lambda alpha, x: Elu(alpha)(x), (1.0,)),
    "leakyrelu": (lambda alpha, x: leaky(x, alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: where(x < alpha, 0, x), (1.0,)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: Tanh()(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}


def _activations(node: OnnxNode, defaults: list[str], directions: int) -> list[list[Activation]]:
    """The functions of each direction. Those that have parameters consume the lists of alphas and betas in order."""
    names = node.strs_attr("activations") if node.has("activations") else defaults * directions
    count = len(defaults)
    require(len(names) >= count * directions, f"needs {count * directions} activations, but got {names}")
    given = [iter(node.floats_attr(f"activation_{name}", [])) for name in ("alpha", "beta")]
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in ACTIVATIONS:
            raise ModelError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
        function, parameters = ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, *map(next, given, parameters)))
    return [functions[d * count : (d + 1) * count] for d in range(directions)]


def _run(
    node: OnnxNode,
    make_cell: Callable[..., Cell],
    defaults: list[str],
    x: Value,
    parameters: Sequence[Value | None],
    lengths: Value | None,
    initial: Sequence[Value | None],
) -> list[Value]:
    """`make_cell(direction, activations, clip, *parameters)` makes the cell of one direction."""
    direction = node.choice_attr("direction", "forward", "reverse", "bidirectional")
    directions, batch_first = 1 + (direction == "bidirectional"), node.bool_attr("layout")
    recurrent = parameters[1]
    assert recurrent
    for value in filter(None, (x, recurrent, *initial)):
        require_rank(value, 3, "X, R and the initial state")
    size = recurrent.shape[2]
    require(dims.equal(node.int_attr("hidden_size", size), size), f"hidden_size does not fit R, which is {recurrent}")
    activations = _activations(node, defaults, directions)

    def arranged(value: Value) -> Value:
        return widened(move_axis(value, 0, 1) if batch_first else value)

    sequence = arranged(x)
    outputs, *last = run_directions(
        lambda d, *own: make_cell(d, activations[d], node.float_attr("clip", 0.0), *own),
        [value and widened(value) for value in parameters],
        sequence,
        [arranged(s) if s else full([directions, sequence.shape[1], size], 0, sequence.dtype) for s in initial],
        lengths,
        direction,
    )
    if lengths:  # ONNX Runtime's reading: an empty sequence has no last state
        last = [where(reshape(lengths, [lengths.size, 1]) > 0, state, 0) for state in last]
    results = [move_axis(outputs, 0, 1), *last]
    return [narrowed(move_axis(result, -2, 0) if batch_first else result, x.dtype) for result in results]


def _bias_halves(b: Value, w: Value) -> list[Value]:
    require_shape(b, [2 * w.shape[0]], "B of one direction")
    return split(b, 0, [w.shape[0]] * 2)


def _summed_bias(b: Value | None, w: Value) -> Value | None:
    if not b:
        return None
    of_input, of_state = _bias_halves(b, w)
    return of_input + of_state


@converts("RNN", since=7)
def rnn(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
) -> list[Value]:
    def cell(_: int, activations: list[Activation], threshold: float, w: Value, r: Value, b: Value | None) -> Cell:
        return PlainCell(w, r, _summed_bias(b, w), activations, threshold)

    return _run(node, cell, ["Tanh"], x, [w, r, b], lengths, [hidden])


@converts("GRU", since=7)
def gru(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
) -> list[Value]:
    def cell(_: int, activations: list[Activation], threshold: float, w: Value, r: Value, b: Value | None) -> Cell:
        if not node.bool_attr("linear_before_reset"):
            return GatedCell(w, r, _summed_bias(b, w), activations, threshold)
        size = r.shape[1]
        of_input, of_state = _bias_halves(b or full([6 * size], 0, w.dtype), w)
        outer, inner = split(of_state, 0, [2 * size, size])
        return GatedCell(w, r, of_input + concat([outer, full([size], 0, w.dtype)]), activations, threshold, inner)

    return _run(node, cell, ["Sigmoid", "Tanh"], x, [w, r, b], lengths, [hidden])


@converts("LSTM", since=7)
def lstm(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    p: Value | None = None,
) -> list[Value]:
    return run_lstm(
        node, lambda direction, *arguments: MemoryCell(*arguments), x, [w, r, b, p], lengths, [hidden, memory]
    )


def run_lstm(
    node: OnnxNode,
    make_cell: Callable[..., Cell],
    x: Value,
    parameters: Sequence[Value | None],
    lengths: Value | None,
    initial: Sequence[Value | None],
) -> list[Value]:
    """`make_cell` is given the direction, and the arguments of a `MemoryCell`."""

    def cell(
        direction: int,
        activations: list[Activation],
        threshold: float,
        w: Value,
        r: Value,
        b: Value | None,
        p: Value | None,
    ) -> Cell:
        coupled = "f" if node.bool_attr("input_forget") else None
        return make_cell(direction, w, r, _summed_bias(b, w), activations, threshold, "iofc", p, "iof", coupled)

    return _run(node, cell, ["Sigmoid", "Tanh", "Tanh"], x, parameters, lengths, initial)
