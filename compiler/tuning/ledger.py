"""The account of a tuning run: what to try next, what each result means, and the records that come of it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from opsetc.records import Conditions, Kind, Record, append_records, chosen_settings
from opsetc.schedules.site import Setting
from opsetc.tuning.isolation import Failure
from opsetc.tuning.measurement import Measurement
from opsetc.tuning.report import LayerResult, TuningReport
from opsetc.tuning.search import Search
from opsetc.tuning.workloads import Workload

SMALLEST_GAIN = 0.015  # a setting that wins by less may only have been lucky
CLEAR_GAIN = 0.05  # a setting that wins by this much needs no second measurement
FULL_ATTENTION = 0.02  # a workload with this share of the time is tried in every round; smaller ones in fewer

Round = dict[str, int]  # by workload, the position of a candidate; others keep their best so far


class Ledger:
    def __init__(self, workloads: Sequence[Workload], conditions: Conditions, path: Path) -> None:
        self.searches = {workload.key: Search(workload) for workload in workloads}
        self.conditions, self.path = conditions, path
        self.trials = 0
        self.holders: Round = {}  # what earlier runs chose
        self.untuned = Measurement(0, {}, None)  # its first measurement, to which all others are scaled
        self._retries: list[Round] = []
        self._credit = dict.fromkeys(self.searches, 1.0)

    @property
    def defaults(self) -> Round:
        return dict.fromkeys(self.searches, 0)

    def recall(self, records: Sequence[Record]) -> None:
        """Take up where earlier runs stopped."""
        for record in records:
            is_alike = Conditions(record.target, record.threads, record.precision) == self.conditions
            if record.kind == "trial" and is_alike and record.workload in self.searches:
                self.searches[record.workload].observe(record.parameters, record.seconds)
        for key, setting in chosen_settings(records, self.conditions).items():
            if key in self.searches and (position := self.searches[key].position_of(setting)) is not None:
                self.holders[key] = position

    def settings(self, tried: Round) -> dict[str, Setting]:
        return {key: x.workload.candidates[tried.get(key, x.best)] for key, x in self.searches.items()}

    # Searching

    def begin(self, untuned: Measurement) -> None:
        self.untuned = untuned
        self.record("trial", self.defaults, untuned.seconds)

    def next_rounds(self, count: int, left: float) -> list[Round]:
        rounds = [self._retries.pop() for _ in range(min(len(self._retries), count))]
        while len(rounds) < count:
            shares = {
                key: self._layer_time(key, search.best) / self.untuned.total
                for key, search in self.searches.items()
                if not search.is_exhausted
            }
            largest = max(shares.values(), default=0)
            if not largest:
                break
            rounds.append({})
            for key, share in shares.items():
                self._credit[key] += min(share / min(FULL_ATTENTION, largest), 1)
                if self._credit[key] >= 1 and share and (position := self.searches[key].propose(left)) is not None:
                    self._credit[key] -= 1
                    rounds[-1][key] = position
        return rounds

    def enter(self, tried: Round, result: Sequence[Measurement] | Failure) -> None:
        """Take in a round's measurement, which follows that of the untuned model beside it."""
        if isinstance(result, Failure):
            return self._blame(tried, result.reason)
        beside, measured = result
        if measured.wrong in tried:
            self.record("trial", {measured.wrong: tried[measured.wrong]}, {}, "its output was wrong")
            self._retries += [others] if (others := {k: x for k, x in tried.items() if k != measured.wrong}) else []
        elif measured.wrong:
            self._blame(tried, "its output was wrong")
        else:  # scaling evens out devices that differ, and one that slows as it warms up
            ratios = [self.untuned.seconds[key] / x for key, x in beside.seconds.items() if x]
            scale = statistics.median(ratios or [1])
            for key, seconds in beside.seconds.items():  # so that no single time of it decides what counts as a gain
                self.searches[key].observe(self.searches[key].workload.candidates[0], scale * seconds)
            self.record("trial", tried, {key: scale * x for key, x in measured.seconds.items()})

    def _blame(self, tried: Round, reason: str) -> None:
        """Halving a failed round finds the one candidate at fault, and loses none of the others."""
        items = list(tried.items())
        if len(items) > 1:
            self._retries += [dict(items[::2]), dict(items[1::2])]
        else:
            self.record("trial", tried, {}, reason)

    # Deciding

    def predicted_total(self, chosen: Round) -> float:
        others = self.untuned.total - sum(
            x * len(self.searches[key].workload.nodes) for key, x in self.untuned.seconds.items()
        )
        return max(others, 1e-9) + sum(self._layer_time(key, chosen.get(key, 0)) for key in self.searches)

    def clear_winners(self) -> Round:
        """From single trials, for when there is no way to confirm them."""
        return {
            key: search.best
            for key, search in self.searches.items()
            if self._layer_time(key, search.best) < (1 - CLEAR_GAIN) * self._layer_time(key, 0)
        }

    def times_of(self, chosen: Round) -> dict[str, float]:
        return {key: self.searches[key].time_of(x) for key, x in chosen.items() if self.searches[key].seconds.get(x)}

    def choose(self, chosen: Round, before: Mapping[str, float], after: Mapping[str, float]) -> list[LayerResult]:
        self.record("choice", chosen, after)
        workloads = ((self.searches[key].workload, position) for key, position in chosen.items())
        return [
            LayerResult(x.key, x.nodes, x.flops, x.candidates[position], before.get(x.key, 0), after.get(x.key, 0))
            for x, position in workloads
        ]

    def settle(self, chosen: Round, notes: Sequence[str]) -> TuningReport:
        """Choose settings that have not run together."""
        layers = self.choose(chosen, self.times_of(self.defaults), self.times_of(chosen))
        totals = self.predicted_total({}), self.predicted_total(chosen)
        notes = [*notes, "the totals are estimates, from each layer's own time"]
        return TuningReport(self.path, layers, *totals, self.trials, notes=notes)

    def record(self, kind: Kind, tried: Round, seconds: Mapping[str, float], error: str | None = None) -> None:
        records = []
        for key, position in tried.items():
            workload = self.searches[key].workload
            setting = workload.candidates[position]
            measured = float(f"{seconds[key]:.4g}") if key in seconds else None
            records.append(Record(kind, key, *self.conditions, setting, measured, error, workload.weight_bits))
            if kind == "trial":
                self.searches[key].observe(setting, measured)
                self.trials += 1
        append_records(self.path, records)

    def _layer_time(self, key: str, position: int) -> float:
        search = self.searches[key]
        return search.time_of(position) * len(search.workload.nodes) if search.seconds.get(position) else 0
