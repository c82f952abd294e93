"""Recurrent cells, and running one over a sequence. Every format's RNN, GRU and LSTM is built on these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from opsetc.dtypes import FLOATS, INTEGERS
from opsetc.graph import Dim, Value, dims, require, vector
from opsetc.relay_ops.activations import Clamp
from opsetc.relay_ops.core.arithmetic import where
from opsetc.relay_ops.core.control_flow import repeat
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import flip, item, narrow, split, stack, transpose
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import require_rank, require_shape, require_type, same_type

Activation = Callable[[Value], Value]
Direction = Literal["forward", "reverse", "bidirectional"]


def scan_time(
    step: Callable[..., Sequence[Value]],
    sequence: Value,
    state: Sequence[Value],
    lengths: Value | None = None,
    reverse: bool = False,
) -> list[Value]:
    """Run `state = step(sequence[t], *state)` over [time, batch, ...], with each part of the state [batch, size].

    Gives the first part of the state at every time, then the last state. From its length on, a sequence keeps its
    state and gives zeros.
    """
    steps, batch = sequence.shape[:2]
    ends = None
    if lengths:
        require_type(lengths, INTEGERS, "the sequence lengths")
        require_shape(lengths, [batch], "the sequence lengths")
        is_known = lengths.foldable or lengths.symbolic is not None
        if not (is_known and all(length == steps for length in lengths.ints())):
            ends = reshape(cast(lengths, "int64"), [batch, 1])

    def body(iteration: Value, *old: Value) -> list[Value | bool]:
        time = steps - 1 - iteration.ints()[0] if reverse else iteration.ints()[0]
        new = step(item(sequence, 0, time), *old)
        if not ends:
            return [True, *new, new[0]]
        is_running = ends > time
        return [True, *(where(is_running, a, b) for a, b in zip(new, old)), where(is_running, new[0], 0)]

    *last, outputs = repeat(vector(steps), state, body)
    return [flip(outputs, 0) if reverse else outputs, *last]


@dataclass(frozen=True)
class Cell:
    """The gates lie one after another in `weights` [gates * hidden, input], `recurrent` and `bias`."""

    weights: Value
    recurrent: Value
    bias: Value | None
    activations: Sequence[Activation]
    clip: float = 0  # of what enters the gates; 0 for none

    gates: ClassVar[int]
    advance: ClassVar[Callable[..., list[Value]]]  # from the projected input and the state to the next state

    def __post_init__(self) -> None:
        require_rank(self.weights, 2, "W of one direction")
        require_rank(self.recurrent, 2, "R of one direction")
        require_type(self.weights, FLOATS, "W")
        rows = self.gates * self.hidden
        require_shape(self.weights, [rows, self.weights.shape[1]], "W of one direction")
        require_shape(self.recurrent, [rows, self.hidden], "R of one direction")
        if self.bias:
            require_shape(self.bias, [rows], "B of one direction")
        require(self.clip >= 0, f"the clip threshold {self.clip} is negative")
        # Made now, so that no loop body has to transpose it.
        self.feedback  # noqa: B018

    @property
    def hidden(self) -> Dim:
        return self.recurrent.shape[1]

    @cached_property
    def feedback(self) -> list[Value]:
        """The matrices that multiply the hidden state from the right."""
        return [transpose(self.recurrent, [1, 0])]

    def step(self, x: Value, *state: Value) -> list[Value]:
        """The next state for one input [batch, input]."""
        require_rank(x, 2, "X")
        return self.advance(self._projected(x, state), *state)

    def run(self, x: Value, state: Sequence[Value], lengths: Value | None = None, reverse: bool = False) -> list[Value]:
        """As `scan_time`, for the inputs [time, batch, input]."""
        require_rank(x, 3, "X")
        return scan_time(self.advance, self._projected(x, state), state, lengths, reverse)

    def _projected(self, x: Value, state: Sequence[Value]) -> Value:
        """What the inputs of all times add to the gates, from one matrix product."""
        same_type(x, self.weights, self.recurrent, *state)
        require_shape(x, [*x.shape[:-1], self.weights.shape[1]], "X")
        for part in state:
            require_shape(part, [x.shape[-2], self.hidden], "the initial state of one direction")
        rows = reshape(x, [dims.product(x.shape[:-1]), x.shape[-1]])
        product = self.times_weights(rows)
        return reshape(product + self.bias if self.bias else product, [*x.shape[:-1], product.shape[1]])

    def times_weights(self, rows: Value) -> Value:
        return BatchMatMul()(rows, transpose(self.weights, [1, 0]))

    def times_recurrent(self, hidden: Value) -> Value:
        return BatchMatMul()(hidden, self.feedback[0])

    def _gate(self, activation: int, x: Value) -> Value:
        return self.activations[activation](Clamp(-self.clip, self.clip)(x) if self.clip else x)


@dataclass(frozen=True)
class PlainCell(Cell):
    gates = 1

    def advance(self, projected: Value, hidden: Value) -> list[Value]:
        return [self._gate(0, self.times_recurrent(hidden) + projected)]


@dataclass(frozen=True)
class GatedCell(Cell):
    """The GRU, with the gates update, reset and candidate."""

    # With this, the reset gate applies after the candidate's recurrent product, to which this is added.
    inner_bias: Value | None = None
    gates = 3

    @cached_property
    def feedback(self) -> list[Value]:
        sizes = [3 * self.hidden] if self.inner_bias else [2 * self.hidden, self.hidden]
        return [transpose(part, [1, 0]) for part in split(self.recurrent, 0, sizes)]

    def advance(self, projected: Value, hidden: Value) -> list[Value]:
        size = self.hidden
        given, fed = split(projected, 1, [size] * 3), self.times_recurrent(hidden)
        update, reset = (self._gate(0, given[i] + narrow(fed, 1, i * size, size)) for i in range(2))
        if self.inner_bias:
            recalled = reset * (narrow(fed, 1, 2 * size, size) + self.inner_bias)
        else:
            recalled = BatchMatMul()(reset * hidden, self.feedback[1])
        return [(1 - update) * self._gate(1, given[2] + recalled) + update * hidden]


@dataclass(frozen=True)
class MemoryCell(Cell):
    """The LSTM. Its state is (hidden, memory), and its gates are input, forget, candidate and output, in `order`."""

    order: str = "fico"
    peepholes: Value | None = None
    peephole_order: str = "fio"
    coupled: Literal["i", "f"] | None = None  # the gate that is one minus the other of these two
    gates = 4

    def advance(self, projected: Value, hidden: Value, memory: Value) -> list[Value]:
        sums = dict(zip(self.order, split(self.times_recurrent(hidden) + projected, 1, [self.hidden] * 4)))
        peepholes = {}
        if self.peepholes:
            require_shape(self.peepholes, [3 * self.hidden], "P of one direction")
            peepholes = dict(zip(self.peephole_order, split(self.peepholes, 0, [self.hidden] * 3)))

        def gate(name: str, seen: Value) -> Value:
            if name == self.coupled:
                return 1 - gate("f" if name == "i" else "i", seen)
            return self._gate(0, sums[name] + peepholes[name] * seen if peepholes else sums[name])

        memory = gate("f", memory) * memory + gate("i", memory) * self._gate(1, sums["c"])
        return [gate("o", memory) * self.activations[2](memory), memory]


def run_directions(
    make_cell: Callable[..., Cell],
    parameters: Sequence[Value | None],
    x: Value,
    state: Sequence[Value],
    lengths: Value | None,
    direction: str,
) -> list[Value]:
    """Run `make_cell(d, *parameters[d])` from `state[d]` for each direction d. The results are stacked likewise."""
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    for value in filter(None, (*parameters, *state)):
        fits = value.rank > 1 and dims.equal(value.shape[0], len(backwards))
        require(fits, f"the direction is {direction}, so {value} must have {len(backwards)} on its direction axis")
    runs = [
        make_cell(d, *(p and item(p, 0, d) for p in parameters)).run(
            x, [item(s, 0, d) for s in state], lengths, reverse
        )
        for d, reverse in enumerate(backwards)
    ]
    return [stack(parts) for parts in zip(*runs)]
