"""Telling a fault from rounding that a model amplifies.

A tensor within the accuracy contract is right. For one beyond it, the interpreter runs again with noise on every
rounded result, which shows how far rounding alone can move that tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opsetc.dtypes import FLOATS, HALF_FLOATS, Array, float_info
from opsetc.errors import Error
from opsetc.graph import Graph, Node, Value
from opsetc.progress import report
from opsetc.relay_ops.core.state import Stateful
from opsetc.testing import compare, contract_bound, element_errors
from opsetc.verification.findings import Verdict
from opsetc.verification.references import Interpreter, Runs, holds, trace

# The contract allows 10 times what runtimes differ by in f32, 500 times in `fast`, and twice for int8. The noise takes
# all of that but a factor of 2: its effect grows with it in floats, and levels off where values are quantised.
RUNTIME_ROUNDING = 2.0**-22  # what two runtimes differ by on one result, as a fraction of it
NOISE = {"f32": 5 * RUNTIME_ROUNDING, "fast": 250 * RUNTIME_ROUNDING}
MARGIN = 2
TRIALS = 8  # a value near a threshold crosses it in only some
SAMPLED_ELEMENTS = 16
# Rounding that moves a tensor by such a share of its size would hide a gross fault. That of an int8 transformer moves
# its worst element by a tenth of the largest.
LARGE_TYPICAL_SHARE, LARGE_WORST_SHARE = 0.1, 0.25


class Excuse(NamedTuple):
    reason: str
    is_conclusive: bool


@dataclass
class Spread:
    """The most that the noise has moved a tensor."""

    largest: float = 0
    typical: float = 0  # as a root mean square
    changes_shape: bool = False

    def include(self, got: Array, want: Array) -> None:
        if got.shape != want.shape:
            self.changes_shape = True
        elif got.size:
            errors = np.nan_to_num(element_errors(got, want), posinf=0)
            self.largest, self.typical = max(self.largest, errors.max()), max(self.typical, _root_mean_square(errors))

    def large_share(self, want: Array) -> float | None:
        """Of the tensor's size, or None. A few integers may flip to any value, so there only the typical counts."""
        sizes = np.abs(np.nan_to_num(want.astype("float64"), posinf=0, neginf=0))
        if not sizes.any():
            return 1
        typical = self.typical / _root_mean_square(sizes)
        worst = self.largest / sizes.max() if want.dtype.name in FLOATS else 0
        return max(typical, worst) if typical >= LARGE_TYPICAL_SHARE or worst >= LARGE_WORST_SHARE else None


class Judge:
    def __init__(self, reference: Interpreter, precision: str) -> None:
        self._reference, self._precision = reference, precision
        self._graph, self._tensors = reference.model.graph, reference.model.tensors
        self._spreads: dict[tuple[int, Value], Spread] = defaultdict(Spread)
        self._trials = 0

    def verdicts(self, got: Runs, want: Runs) -> Iterator[Verdict]:
        """Run by run, in the order of `got`."""
        for run, (ours, theirs) in enumerate(zip(got, want)):
            for name, array in ours.items():
                difference = compare(array, theirs[name], contract_bound(theirs[name], self._precision))
                may_be_excused = not difference.is_close and array.dtype == theirs[name].dtype
                excuse = self._excuse(self._tensors[name], run, array, theirs[name]) if may_be_excused else None
                yield Verdict(name, run, difference, *(excuse or ()))

    def _excuse(self, value: Value, run: int, got: Array, want: Array) -> Excuse | None:
        if value in self._random:
            return Excuse("not compared, since it depends on random numbers", False)
        if got.shape != want.shape:
            is_unsteady = not value.is_static and any(x.changes_shape for x in self._growing_spreads(run, value))
            return Excuse("not compared, since rounding alone changes its shape", False) if is_unsteady else None
        errors, bound = element_errors(got, want), contract_bound(want, self._precision)
        if np.isinf(errors).any():
            return None
        largest, typical = errors.max(), _root_mean_square(errors)
        for spread in self._growing_spreads(run, value):
            if largest <= MARGIN * spread.largest and typical <= max(MARGIN * spread.typical, bound):
                reason = f"the largest error is {largest:.3g}, but rounding alone moves it by {spread.largest:.3g}"
                if not (share := spread.large_share(want)):
                    return Excuse(reason, True)
                return Excuse(f"{reason}, or {share:.0%} of its size", False)
        return None

    def _growing_spreads(self, run: int, value: Value) -> Iterator[Spread]:
        """The spread so far, and again after each further trial."""
        yield self._spreads[run, value]
        while self._trials < TRIALS:
            report(f"beyond the bound, so measuring what rounding does: trial {self._trials + 1}", self._trials, TRIALS)
            self._trials += 1
            self._try_noise(np.random.default_rng(self._trials))
            yield self._spreads[run, value]

    def _try_noise(self, rng: np.random.Generator) -> None:
        def disturb(array: Array, inputs: Sequence[Array]) -> Array:
            if array.dtype.name not in FLOATS or _is_exact(array, inputs, rng):
                return array
            size = float_info(array.dtype.name).eps if array.dtype.name in HALF_FLOATS else NOISE[self._precision]
            with np.errstate(all="ignore"):
                return np.asarray(array * (1 + float(size) * rng.standard_normal(array.shape, "float32")), array.dtype)

        clean, named = self._reference.values, set(self._tensors.values())
        with suppress(Error):  # the noise has pushed a size or an index out of range, so this trial shows nothing
            for run, noisy in enumerate(trace(self._graph, self._reference.arrays, len(clean), disturb)):
                for value, array in noisy.items():
                    if value in named and not value.foldable:
                        self._spreads[run, value].include(array, clean[run][value])

    @cached_property
    def _random(self) -> set[Value]:
        return _downstream(self._graph, lambda node: holds(node, self._reference.unrepeatable))


def _downstream(graph: Graph, is_source: Callable[[Node], bool]) -> set[Value]:
    """The outputs of such nodes, and all that depends on them, in this run or through a variable in a later one."""
    reached: set[Value] = set()
    variables: set[str | None] = set()
    sources = set(filter(is_source, graph.nodes))
    while True:
        count = len(reached)
        for node in graph.nodes:
            variable = node.op.variable_id if isinstance(node.op, Stateful) else None
            if node in sources or not reached.isdisjoint(node.inputs) or (variable and variable in variables):
                reached.update(node.outputs)
                variables.add(variable)
        if len(reached) == count:
            return reached


def _is_exact(array: Array, inputs: Sequence[Array], rng: np.random.Generator) -> bool:
    """Whether the elements seem to be whole numbers or copies of the inputs', on which all runtimes agree."""
    with np.errstate(all="ignore"):
        fractions = array[array != np.rint(array)]
    sample = rng.choice(fractions, SAMPLED_ELEMENTS) if fractions.size else ()
    return all(any((x == element).any() for x in inputs if x.dtype.name in FLOATS) for element in sample)


def _root_mean_square(errors: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(errors))))
