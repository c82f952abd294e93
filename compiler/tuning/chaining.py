"""Tuning what is fused: which neighbouring layers are joined by line buffers.

This comes before the search for settings, since it decides what workloads there are. A few builds cut every run of
layers into chains in different ways. Each run then takes its fastest cuts from among all the chains that were timed.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opsetc.lowering.fusion import LINE_BUFFER, MEMORY, Fusion, link_key
from opsetc.records import Record
from opsetc.schedules import Options, backend_for
from opsetc.schedules.site import Setting
from opsetc.tuning.devices import Devices
from opsetc.tuning.isolation import Failure
from opsetc.tuning.ledger import SMALLEST_GAIN
from opsetc.tuning.measurement import Measurement
from opsetc.tuning.preparation import Subject
from opsetc.tuning.trials import Bench, Candidate

# Whether each link of a run is joined, over and over: single layers, the longest chains, pairs both ways, and threes.
PATTERNS = ((False,), (True,), (True, False), (False, True), (True, True, False))
TURNS = 3
UNTUNED = {"algorithm": "untuned"}  # leaves a link to the backend, and says that it needs no more tuning

Links = dict[str, Setting]


@dataclass(frozen=True)
class Chaining:
    links: Links
    speedup: float  # of the whole model

    def records(self, options: Options) -> list[Record]:
        conditions = (options.target, options.threads, options.precision)
        return [Record("choice", key, *conditions, setting, None) for key, setting in self.links.items()]


class ChainTuner:
    """A kernel's label is the positions of its layers among those of all the runs, such as "4 5 6"."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.runs = [run for run in Fusion(subject.graph, backend_for(subject.options)).runs if len(run) > 1]
        self.keys = [list(itertools.starmap(link_key, itertools.pairwise(run))) for run in self.runs]
        ends = itertools.accumulate(map(len, self.runs))
        self.spans = [range(end - len(run), end) for run, end in zip(self.runs, ends)]

    def is_decided(self, records: Sequence[Record]) -> bool:
        options = self.subject.options
        wanted = ("choice", options.target, options.threads, options.precision)
        decided = {x.workload for x in records if (x.kind, x.target, x.threads, x.precision) == wanted}
        return decided.issuperset(itertools.chain(*self.keys))

    def run(self, devices: Devices, threads: int, deadline: float) -> Chaining | None:
        """None if the time runs out or the untuned model fails, which the search for settings then reports."""
        bench, start = self._bench(), time.monotonic()

        def compare(*libraries: Candidate | Failure) -> list[Measurement]:
            if not (built := [x for x in libraries if isinstance(x, Candidate)]) or built[0] is not untuned:
                return []
            (results,) = bench.measure([built], devices, TURNS, threads, deadline - start, deadline)
            return [] if isinstance(results, Failure) else [x for x in results if not x.wrong]

        settings = {f"chains{i}": links for i, links in enumerate([{}, *self._patterns()])}
        # Some time is kept back, to build the result and compare it.
        untuned, *others = bench.build(settings, math.inf, start + 0.7 * (deadline - start))
        if len(results := compare(untuned, *others)) < 2:
            return None
        best = self._links(_chain_times(results))
        unchanged = Chaining(dict.fromkeys(itertools.chain(*self.keys), UNTUNED), 1)
        if best == self._links(results[0].seconds):
            return unchanged
        if len(final := compare(untuned, *bench.build({"chains": best}, math.inf, deadline))) < 2:
            return None
        before, after = (sum(x.seconds.values()) for x in final)
        is_faster = after < (1 - SMALLEST_GAIN) * before and final[1].total < final[0].total
        return Chaining(best, final[0].total / final[1].total) if is_faster else unchanged

    def _bench(self) -> Bench:
        subject, anchors = self.subject, (group.anchor for run in self.runs for group in run)
        names = {node: f"{node.name} (layer {i} of the chains)" for i, node in enumerate(anchors)}
        positions = {name: i for i, name in enumerate(names.values())}

        def label(kernel: Mapping[str, Any]) -> str | None:
            return " ".join(map(str, sorted(positions[x] for x in kernel["nodes"] if x in positions))) or None

        witnesses = {str(i): run[-1].outputs[0] for i, run in enumerate(self.runs)}
        return Bench(subject.graph, witnesses, subject.options, subject.inputs, subject.new_folder(), names, label)

    def _patterns(self) -> list[Links]:
        patterns = [
            {
                key: LINE_BUFFER if joins else MEMORY
                for keys in self.keys
                for key, joins in zip(keys, itertools.cycle(x))
            }
            for x in PATTERNS
        ]
        return [x for i, x in enumerate(patterns) if x not in patterns[:i]]

    def _links(self, seconds: Mapping[str, float]) -> Links:
        """The fastest cuts that the timed chains allow. Links that are alike share a record, so they vote."""
        ending: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for label, time_of_chain in seconds.items():
            positions = list(map(int, label.split()))
            ending[positions[-1]].append((positions[0], time_of_chain))
        votes: Counter[str] = Counter()
        for keys, span in zip(self.keys, self.spans):
            paths: dict[int, tuple[float, list[int]]] = {span.start: (0, [])}  # the time up to a cut, and those before
            for last in span:
                ways = [(paths[first][0] + x, [*paths[first][1], first]) for first, x in ending[last] if first in paths]
                paths |= {last + 1: min(ways)} if ways else {}
            cuts = paths.get(span.stop, (0, span))[1]  # a run whose result nothing reads has no kernels
            for position, key in zip(span[1:], keys):
                votes[key] += -1 if position in cuts else 1
        return {key: LINE_BUFFER if count > 0 else MEMORY for key, count in votes.items()}


def _chain_times(results: Sequence[Measurement]) -> dict[str, float]:
    """Each chain's mean time. Those of the untuned model, which comes first, stay unless others win clearly."""
    times = defaultdict(list)
    for label, seconds in (item for result in results for item in result.seconds.items()):
        times[label].append(seconds * (1 - SMALLEST_GAIN * (label in results[0].seconds)))
    return {label: sum(x) / len(x) for label, x in times.items()}
