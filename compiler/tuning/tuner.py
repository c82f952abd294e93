"""`opsetc.tune`: rounds of trials until the time is nearly spent, then a final between the best of them."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from opsetc.compilation import options_for
from opsetc.errors import Error, located
from opsetc.files import StrPath
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, read
from opsetc.lowering.build import runtime_object
from opsetc.passes import optimise
from opsetc.runtime.signature import Feeds, in_order, sample_inputs
from opsetc.schedules import Options
from opsetc.schedules.options import Precision
from opsetc.targets import usable_cores
from opsetc.tuning.isolation import Failure, run_isolated
from opsetc.tuning.records import Kind, Record, append_records, chosen_settings, read_records
from opsetc.tuning.report import LayerResult, TuningReport, progress_bar
from opsetc.tuning.search import Search
from opsetc.tuning.trials import Bench, Measurement
from opsetc.tuning.workloads import find_workloads

FINALISTS = 2  # of each workload, beside the cost model's choice
SMALLEST_GAIN = 0.015  # a setting that wins by less may only have been lucky
MOST_BUILDERS = 4  # each holds a copy of the packed weights
FULL_ATTENTION = 0.02  # a workload with this share of the time is tried in every round; smaller ones in fewer

Round = dict[str, int]  # by workload, the position of a candidate; others keep their best so far


def tune(
    model: ModelSource,
    minutes: float = 2,
    records: StrPath | None = None,
    threads: int | None = None,
    target: str = "host",
    shapes: Shapes | None = None,
    precision: Precision = "f32",
    typical: Mapping[str, Sequence[int]] | None = None,
    inputs: Feeds | None = None,
    progress: bool | None = None,
) -> TuningReport:
    """Search for faster kernels for `minutes`, and add what is found to `records`, by default `<model's name>.jsonl`.

    The model runs on `inputs`, or on made-up ones. For those, `typical` gives the shapes of inputs with open sizes.
    `progress` shows a bar; by default it does on a terminal.
    """
    if not (isinstance(minutes, int | float) and 0 <= minutes < 1e6):
        raise Error(f"the minutes must be a number from 0 up, not {minutes!r}")
    start = time.monotonic()
    options, model = options_for(target, precision, threads), read(model, shapes)
    path = Path(records or f"{model.path.stem if model.path else 'model'}.jsonl")
    known = read_records(path) if path.exists() else []
    append_records(path, [])
    with located(model.path), tempfile.TemporaryDirectory(prefix="opsetc-") as folder:
        arrays = in_order(model.inputs, sample_inputs(model.inputs, typical) if inputs is None else inputs)
        graph = optimise(model.graph)
        workloads = find_workloads(graph, options)
        if not workloads or minutes == 0:
            return TuningReport(path, [], 0, 0, 0, options)
        runtime_object(options.cpu)  # once, not in every child
        bench = Bench(graph, workloads, options, arrays, Path(folder))
        tuner = Tuner(bench, [Search(workload) for workload in workloads], path, start + 60 * minutes)
        with progress_bar(start, tuner.deadline, progress) as show:
            return tuner.run(known, show)


class Tuner:
    def __init__(self, bench: Bench, searches: Sequence[Search], path: Path, deadline: float) -> None:
        self.bench, self.path, self.deadline = bench, path, deadline
        self.searches = {search.workload.key: search for search in searches}
        self.options: Options = bench.options
        self.trials = 0
        self._retries: list[Round] = []
        self._credit = dict.fromkeys(self.searches, 1.0)
        self._builders = min(usable_cores(), MOST_BUILDERS)
        self._patience = self._remaining  # for one step of a round

    @property
    def _remaining(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, known: Sequence[Record], show: Callable[[int, float], None]) -> TuningReport:
        start = time.monotonic()
        (library,) = self._build([dict.fromkeys(self.searches, 0)], ["untuned"])
        first = library if isinstance(library, Failure) else self._measure([library])
        if isinstance(first, Failure) and self._remaining <= 0:
            return self._report({}, 0, 0)
        if isinstance(first, Failure):
            raise Error(f"the untuned model does not run: {first.reason}; if it needs particular inputs, give them")
        assert isinstance(library, Path)
        self._untuned = first[0]
        self._record("trial", dict.fromkeys(self.searches, 0), self._untuned.seconds)
        wanted = ("trial", self.options.target, self.options.threads, self.options.precision)
        for record in known:
            if (
                record.workload in self.searches
                and (record.kind, record.target, record.threads, record.precision) == wanted
            ):
                self.searches[record.workload].observe(record.parameters, record.seconds)
        duration = 1.3 * (time.monotonic() - start)
        self._patience = 10 + 5 * duration
        try:
            # The final takes up to three rounds.
            while self._remaining > 4 * duration and (rounds := self._next_rounds()):
                start = time.monotonic()
                self._try(rounds)
                duration = min(max(0.8 * duration, time.monotonic() - start), 2 * duration)
                show(self.trials, self._untuned.total / self._predicted_total())
            return self._final(library, chosen_settings(known, self.options))
        except KeyboardInterrupt:
            self._record("choice", *self._clear_winners())
            raise

    # Searching

    def _best(self, key: str) -> int:
        return next(iter(self.searches[key].ranking()), 0)

    def _layer_time(self, key: str, position: int) -> float:
        search = self.searches[key]
        return search.time_of(position) * len(search.workload.nodes) if search.seconds.get(position) else 0

    def _predicted_total(self) -> float:
        saved = sum(self._layer_time(key, 0) - self._layer_time(key, self._best(key)) for key in self.searches)
        return max(self._untuned.total - saved, 1e-9)

    def _next_rounds(self) -> list[Round]:
        rounds = [self._retries.pop() for _ in range(min(len(self._retries), self._builders))]
        while len(rounds) < self._builders:
            shares = {
                key: self._layer_time(key, self._best(key)) / self._untuned.total
                for key, search in self.searches.items()
                if len(search.tried) < len(search.workload.candidates)
            }
            largest = max(shares.values(), default=0)
            if not largest:
                break
            rounds.append({})
            for key, share in shares.items():
                self._credit[key] += min(share / min(FULL_ATTENTION, largest), 1)
                if self._credit[key] >= 1 and share and (position := self.searches[key].propose()) is not None:
                    self._credit[key] -= 1
                    rounds[-1][key] = position
        return rounds

    def _try(self, rounds: Sequence[Round]) -> None:
        for tried, library in zip(rounds, self._build(rounds, [f"round{i}" for i in range(len(rounds))])):
            result = library if isinstance(library, Failure) else self._measure([library])
            if isinstance(result, Failure):
                self._blame(tried, result.reason)
            elif (wrong := result[0].wrong) in tried:
                self._record("trial", {wrong: tried[wrong]}, {}, "its output was wrong")
                self._retries += [others] if (others := {k: x for k, x in tried.items() if k != wrong}) else []
            elif wrong:
                self._blame(tried, "its output was wrong")
            else:
                self._record("trial", tried, result[0].seconds)

    def _blame(self, tried: Round, reason: str) -> None:
        """Halving a failed round finds the one candidate at fault, and loses none of the others."""
        items = list(tried.items())
        if len(items) > 1:
            self._retries += [dict(items[::2]), dict(items[1::2])]
        elif self._remaining > 0:
            self._record("trial", tried, {}, reason)

    def _build(self, rounds: Sequence[Round], names: Sequence[str]) -> list[Path | Failure]:
        def settings(tried: Round) -> dict[str, dict[str, object]]:
            return {key: x.workload.candidates[tried.get(key, self._best(key))] for key, x in self.searches.items()}

        jobs = [partial(self.bench.build, settings(tried), name) for tried, name in zip(rounds, names)]
        batches = (jobs[i : i + self._builders] for i in range(0, len(jobs), self._builders))
        return [result for batch in batches for result in run_isolated(batch, min(self._patience, self._remaining))]

    def _measure(self, libraries: Sequence[Path], turns: int = 1) -> list[Measurement] | Failure:
        timeout = min(self._patience * len(libraries), self._remaining)
        return run_isolated([partial(self.bench.measure, libraries, turns)], timeout)[0]

    # Deciding

    def _clear_winners(self) -> tuple[Round, dict[str, float]]:
        """From single trials, for when there is no time to confirm them."""
        best = {key: self._best(key) for key in self.searches}
        winners = {key: x for key, x in best.items() if self._layer_time(key, x) < 0.95 * self._layer_time(key, 0)}
        return winners, {key: self.searches[key].time_of(x) for key, x in winners.items()}

    def _final(self, untuned: Path, earlier: Mapping[str, object]) -> TuningReport:
        """The finalists run side by side with the untuned model; then the winners do, together."""
        places = {}
        for key, search in self.searches.items():
            holder = [i for i, setting in enumerate(search.workload.candidates) if setting == earlier.get(key)]
            places[key] = [x for x in dict.fromkeys(holder + search.ranking()) if x != 0][:FINALISTS]
        count = max(map(len, places.values()))
        rounds = [
            dict.fromkeys(places, 0),
            *({key: (x[i:] or [0])[0] for key, x in places.items()} for i in range(count)),
        ]
        results = self._compare(untuned, rounds[1:])
        if not results:
            return self._report({}, self._untuned.total, self._untuned.total)
        winners = {}
        for key, usual in results[0].seconds.items():
            seconds, position = min((result.seconds[key], tried[key]) for tried, result in zip(rounds, results))
            winners[key] = position if seconds < (1 - SMALLEST_GAIN) * usual else 0
        confirmed = self._compare(untuned, [winners]) if any(winners.values()) else results[:1]
        if not confirmed:
            return self._report({}, self._untuned.total, self._untuned.total)
        before, after = confirmed[0], confirmed[-1]
        if after.total >= before.total:
            winners, after = dict.fromkeys(winners, 0), before
        self._record("choice", winners, after.seconds)
        layers = {key: (position, before.seconds[key], after.seconds[key]) for key, position in winners.items()}
        return self._report(layers, before.total, after.total)

    def _compare(self, untuned: Path, rounds: Sequence[Round]) -> list[Measurement]:
        """Measurements of the untuned model and then of each round, or none if any of them fails."""
        libraries = [x for x in self._build(rounds, [f"final{i}" for i in range(len(rounds))]) if isinstance(x, Path)]
        results = self._measure([untuned, *libraries], turns=3) if len(libraries) == len(rounds) else Failure("")
        return [] if isinstance(results, Failure) or any(result.wrong for result in results) else results

    def _report(self, layers: Mapping[str, tuple[int, float, float]], before: float, after: float) -> TuningReport:
        results = []
        for key, (position, *times) in layers.items():
            workload = self.searches[key].workload
            results.append(LayerResult(key, workload.nodes, workload.flops, workload.candidates[position], *times))
        return TuningReport(self.path, results, before, after, self.trials, self.options)

    def _record(self, kind: Kind, tried: Round, seconds: Mapping[str, float], error: str | None = None) -> None:
        records = []
        for key, position in tried.items():
            search, options = self.searches[key], self.options
            setting, measured = (
                search.workload.candidates[position],
                float(f"{seconds[key]:.4g}") if key in seconds else None,
            )
            records.append(
                Record(kind, key, options.target, options.threads, options.precision, setting, measured, error)
            )
            if kind == "trial":
                search.observe(setting, measured)
                self.trials += 1
        append_records(self.path, records)
