"""Finding the first node that departs, and the first that gives a NaN.

Making a tensor an output stops it from being fused or rewritten away, which can hide the fault. So the search compiles
prefixes of the model, whose only outputs are the tensors that the rest would read.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from opsetc.dtypes import FLOATS, Array
from opsetc.graph import Graph, Value
from opsetc.graph.model import Model
from opsetc.graph.nodes import Assert, Dims, ancestors
from opsetc.passes import stages
from opsetc.progress import as_one_stage
from opsetc.schedules import Backend
from opsetc.verification.findings import Departure, NanSource, Verdict
from opsetc.verification.judgement import Judge
from opsetc.verification.references import Interpreter, Runs, interpreted


class Search:
    def __init__(
        self, reference: Interpreter, judge: Judge, compile_and_run: Callable[[Model], Runs], backend: Backend
    ) -> None:
        self._backend = backend
        self._reference, self._judge, self._compile_and_run = reference, judge, compile_and_run
        self._model = self._departing = model = reference.model
        names = {value: name for name, value in reversed(list(model.tensors.items()))}
        names |= zip(model.graph.results, model.output_names)
        computed = (
            value for node in model.graph.nodes for value in node.outputs if value.dtype not in reference.hidden_types
        )
        self._steps = [names[value] for value in computed if value in names and value in model.graph.reader_counts]

    def first_departure(self, known: Verdict | None) -> Departure | None:
        """`known` is on an output of the whole model. Without it, only the inner tensors can show a fault."""
        outputs, is_exposed = self._steps, True
        with as_one_stage("comparing every tensor"):
            verdict = self._first_wrong(self._exposed) if outputs else None
        if known and (not verdict or known.run < verdict.run):
            outputs, is_exposed, verdict = list(self._model.output_names), False, known
            # What goes into a variable is wrong one run before any output is.
            if known.run and (stored := self._probe(frontier := self._frontier(len(self._steps)))):
                outputs, verdict = frontier, stored
        if not verdict:
            return None
        good, bad = 0, self._steps.index(verdict.tensor) + 1 if is_exposed else len(self._steps)
        middle = bad - 1 if is_exposed else bad // 2  # a fault that survives exposure is nearly always the first
        halvings = bad.bit_length()
        while good < middle:
            with as_one_stage(f"bisecting: {bad - good} tensors left", halvings - (bad - good).bit_length(), halvings):
                found = self._probe(frontier := self._frontier(middle))
            if found and found.run <= verdict.run:
                bad, outputs, is_exposed, verdict = middle, frontier, False, found
            else:
                good = middle
            middle = (good + bad) // 2
        self._departing = self._model.with_outputs(outputs)
        name, ops, sources = self._origin(self._steps[bad - 1] if bad else verdict.tensor)
        return Departure(name, ops, verdict, self._cause(outputs, verdict), () if is_exposed else sources)

    def first_nan(self, ours: Runs, departure: Departure | None) -> NanSource | None:
        """Where NaNs begin: in the compiled code, whose outputs are `ours`, or else in the reference."""
        inputs = dict(zip(self._model.input_names, self._reference.arrays))
        for run, (got, want) in enumerate(zip(ours, self._reference.outputs)):
            shown = [name for name in want if has_nan(got[name]) or has_nan(want[name])]
            if not shown:
                continue
            with as_one_stage("looking for the first NaN"):
                are_alike = all(np.array_equal(np.isnan(got[name]), np.isnan(want[name])) for name in shown)
                is_ours = not are_alike and any(has_nan(got[name]) for name in shown)
                theirs = self._wanted[run]
                tensors: Mapping[str, Array] = {**inputs, **(self._exposed[run] if is_ours else theirs)}
            if not (name := self._nan_origin(tensors, shown)):  # it appears only where nodes are fused
                if not departure:
                    return None
                name, tensors = departure.verdict.tensor, self._compile_and_run(self._departing)[run]
                if not has_nan(tensors[name]):
                    return None
            title = self._reference.title
            is_shared = are_alike or (is_ours and has_nan({**inputs, **theirs}[name]))
            seen_in = f"the code and {title} alike" if is_shared else "the code only" if is_ours else f"{title} only"
            places = np.argwhere(np.isnan(tensors[name]))
            node, ops, _ = self._origin(name)
            return NanSource(node, ops, name, len(places), tuple(map(int, places[0])), seen_in)
        return None

    def _nan_origin(self, tensors: Mapping[str, Array], outputs: Sequence[str]) -> str | None:
        """Walks back only through tensors that hold a NaN, since models also make some that they then mask."""
        named = self._model.tensors
        clean = {named[name] for name, array in tensors.items() if not has_nan(array)}
        reached = {named[name] for name in outputs} - clean
        for node in reversed(self._model.graph.nodes):
            if not reached.isdisjoint(node.outputs):
                reached.update(x for x in node.inputs if x not in clean)
        return next((name for name in tensors if named[name] in reached), None)

    def _origin(self, tensor: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """The file's node that gives a tensor, the ops that it was read as, and the nodes that it reads."""
        last = self._model.tensors[tensor].node
        if not last:
            return tensor, (), ()
        namesakes = (x for x in self._model.graph.nodes if last.name and x.name == last.name)
        parts = [*(x for x in namesakes if not (x.outputs[0].foldable or isinstance(x.op, Assert | Dims))), last]
        sources = (x.node.name for part in parts for x in part.inputs if x.node and not x.foldable)
        ops = tuple(dict.fromkeys(x.op.name for x in parts))
        return last.name or tensor, ops, tuple(dict.fromkeys(x for x in sources if x != last.name))

    @cached_property
    def _wanted(self) -> Runs:
        return self._reference.tensors(list(dict.fromkeys([*self._steps, *self._model.output_names])))

    @cached_property
    def _exposed(self) -> Runs:
        return self._compile_and_run(self._model.with_outputs(self._steps or self._model.output_names))

    def _frontier(self, count: int) -> list[str]:
        """Of the first `count` steps, the tensors that something beyond them reads."""
        values: list[Value] = [self._model.tensors[name] for name in self._steps[:count]]
        inside = Counter(value for node in ancestors(values) for value in node.inputs)
        return [name for name, x in zip(self._steps, values) if inside[x] < self._model.graph.reader_counts[x]]

    def _probe(self, outputs: Sequence[str]) -> Verdict | None:
        return self._first_wrong(self._compile_and_run(self._model.with_outputs(outputs)))

    def _first_wrong(self, got: Runs) -> Verdict | None:
        return next((verdict for verdict in self._judge.verdicts(got, self._wanted) if verdict.departs), None)

    def _cause(self, outputs: Sequence[str], verdict: Verdict) -> str:
        """Interpret the graph that departs, as it was read and after some of the passes."""
        graph, position = self._departing.graph, outputs.index(verdict.tensor)

        def departs(stage: tuple[str, Graph]) -> bool:
            name, graph = stage
            with as_one_stage(f"interpreting the graph {f'after the pass {name!r}' if name else 'as it was read'}"):
                runs = interpreted(graph, self._reference.arrays, verdict.run + 1)
                return bool(self._first_wrong([{verdict.tensor: held[graph.results[position]]} for held in runs]))

        if departs(("", graph)):
            return f"the interpreter departs too, so opsetc and {self._reference.title} differ on what it means"
        passed = list(stages(graph, self._backend))
        if not departs(passed[-1]):
            return "the graph is right after the passes, so the fault is in the generated code"
        return f"the graph is right until the pass {passed[bisect_left(passed[:-1], True, key=departs)][0]!r}"


def has_nan(array: Array) -> bool:
    return array.dtype.name in FLOATS and bool(np.isnan(array).any())
