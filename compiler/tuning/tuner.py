"""`opsetc.tune`: rounds of trials until the time is up, and then a final among the best of them."""

from __future__ import annotations

import platform
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from opsetc.errors import Error
from opsetc.files import StrPath
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, State, example_or, read
from opsetc.progress import Draw, bar
from opsetc.records import append_records, open_records
from opsetc.runtime.signature import Feeds
from opsetc.schedules import Options
from opsetc.schedules.options import Precision
from opsetc.tuning.chaining import ChainTuner
from opsetc.tuning.devices import Devices, ThisMachine
from opsetc.tuning.isolation import Failure
from opsetc.tuning.ledger import SMALLEST_GAIN, Ledger, Round
from opsetc.tuning.measurement import Measurement
from opsetc.tuning.preparation import budget_seconds, prepared, records_path, tunable_options
from opsetc.tuning.report import TuningReport
from opsetc.tuning.rpc import DevicePool
from opsetc.tuning.rpc_services import DEFAULT_KEY
from opsetc.tuning.ssh import SshPool
from opsetc.tuning.trials import Bench, Candidate

FINALISTS = 2  # of each workload, beside the cost model's choice
CHAINING_SHARE = 0.35  # the most of the time that goes to choosing what is fused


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
    rpc: str | None = None,
    key: str = DEFAULT_KEY,
    ssh: str | Sequence[str] | None = None,
    state: State | None = None,
    example: Any = None,
) -> TuningReport:
    """Search for faster kernels for `minutes`, and add what is found to `records`, by default `<model's name>.jsonl`.

    The model runs on `inputs`, or on made-up ones. For those, `typical` gives the shapes of inputs with dynamic sizes.
    `progress` shows a bar; by default it does on a terminal. With `rpc`, the HOST:PORT of a tracker, it runs on
    the devices that the tracker has under `key`, and not on this machine. With `ssh`, it runs on that host or those.
    """
    deadline = time.monotonic() + budget_seconds(minutes)
    options = tunable_options(target, precision, threads)
    model = read(model, shapes, state=state, example=example_or(example, model, inputs))
    devices_of_run, path = _devices(options, rpc, key, ssh), records_path(records, model)
    known = open_records(path)
    with prepared(model, options, typical, inputs) as subject:
        bench, ledger = subject.for_settings(known, path)
        if not ledger.searches or minutes == 0:
            return TuningReport(path, [], 0, 0, 0)
        with devices_of_run as devices, bar("tuning", progress) as draw:
            chains, chaining, given_threads = ChainTuner(subject), None, options.threads if threads else 0
            if not chains.is_decided(known):
                draw("choosing what to fuse", 0, 1)
                now = time.monotonic()
                chaining = chains.run(devices, given_threads, now + CHAINING_SHARE * (deadline - now))
            if chaining:
                append_records(path, links := chaining.records(options))
                bench, ledger = subject.for_settings([*known, *links], path)
            report = Tuner(bench, ledger, devices, given_threads, deadline).run(draw)
    report = replace(report, before=report.before * chaining.speedup) if chaining else report
    return report if rpc or ssh or options.gpu else replace(report, options=options)


def _devices(
    options: Options, rpc: str | None, key: str, ssh: str | Sequence[str] | None
) -> AbstractContextManager[Devices]:
    if rpc is not None and ssh is not None:
        raise Error("give only one of `rpc` and `ssh`")
    if ssh is not None:
        return SshPool(ssh, options.cpu)
    if rpc is not None:
        return DevicePool(rpc, key, options.cpu)
    if options.cpu.architecture != platform.machine():
        raise Error(
            f"this machine cannot time code for {options.cpu.architecture}, and times under qemu mean nothing: "
            "tune on a device, with --ssh (`ssh=`), --rpc (`rpc=`) or --export (`export_tuning`)"
        )
    return nullcontext(ThisMachine(options.cpu.architecture))


class Tuner:
    def __init__(self, bench: Bench, ledger: Ledger, devices: Devices, threads: int, deadline: float) -> None:
        self.bench, self.ledger, self.devices, self.threads, self.deadline = bench, ledger, devices, threads, deadline
        self._budget = self._patience = self._remaining  # the patience is for one step of a round

    @property
    def _remaining(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, draw: Draw) -> TuningReport:
        ledger, start = self.ledger, time.monotonic()
        draw("building the untuned model", 0, self._budget)
        (untuned,) = self._build([ledger.defaults], "untuned")
        first = untuned if isinstance(untuned, Failure) else self._measure([[untuned]], turns=1)[0]
        if isinstance(first, Failure) and self._remaining <= 0:
            return self._undecided()
        if isinstance(first, Failure):
            raise Error(f"the untuned model does not run: {first.reason}; if it needs particular inputs, give them")
        assert isinstance(untuned, Candidate)
        ledger.begin(first[0])
        duration = 1.3 * (time.monotonic() - start)
        self._patience = 10 + 5 * duration
        try:
            # The final has three builds, of kernels that are compiled already.
            while self._remaining > (2 + 2 / self.bench.builders) * duration and (rounds := self._next_rounds()):
                start = time.monotonic()
                self._try(untuned, rounds)
                duration = min(max(0.8 * duration, time.monotonic() - start), 2 * duration)
                best = {key: search.best for key, search in ledger.searches.items()}
                gain = ledger.predicted_total({}) / ledger.predicted_total(best)
                draw(f"{ledger.trials} trials, {gain:.2f}x so far", self._budget - self._remaining, self._budget)
            return self._final(untuned)
        except (KeyboardInterrupt, Error):  # such as the loss of the last device
            winners = ledger.clear_winners()
            ledger.record("choice", winners, ledger.times_of(winners))
            raise

    def _next_rounds(self) -> list[Round]:
        return self.ledger.next_rounds(max(self.bench.builders, self.devices.count), self._remaining / self._budget)

    def _try(self, untuned: Candidate, rounds: Sequence[Round]) -> None:
        built = self._build(rounds, "round")
        measured = iter(self._measure([[untuned, x] for x in built if isinstance(x, Candidate)], turns=2))
        for tried, candidate in zip(rounds, built):
            result = candidate if isinstance(candidate, Failure) else next(measured)
            if self._remaining > 0 or not isinstance(result, Failure):  # the end of the time is no candidate's fault
                self.ledger.enter(tried, result)

    def _build(self, rounds: Sequence[Round], name: str) -> list[Candidate | Failure]:
        settings = {f"{name}{i}": self.ledger.settings(tried) for i, tried in enumerate(rounds)}
        return self.bench.build(settings, self._patience, self.deadline)

    def _measure(self, groups: Sequence[Sequence[Candidate]], turns: int) -> list[list[Measurement] | Failure]:
        return self.bench.measure(groups, self.devices, turns, self.threads, self._patience, self.deadline)

    def _final(self, untuned: Candidate) -> TuningReport:
        """The finalists run side by side with the untuned model; then the winners do, together."""
        ledger = self.ledger
        places = {
            key: [x for x in dict.fromkeys([ledger.holders.get(key, 0), *search.finalists()]) if x != 0][:FINALISTS]
            for key, search in ledger.searches.items()
        }
        count = max(map(len, places.values()))
        rounds = [ledger.defaults, *({key: (x[i:] or [0])[0] for key, x in places.items()} for i in range(count))]
        results = self._compare(untuned, rounds[1:])
        if not results:
            return self._undecided()
        winners = {}
        for key, usual in results[0].seconds.items():
            seconds, position = min((result.seconds[key], tried[key]) for tried, result in zip(rounds, results))
            winners[key] = position if seconds < (1 - SMALLEST_GAIN) * usual else 0
        confirmed = self._compare(untuned, [winners]) if any(winners.values()) else results[:1]
        if not confirmed:
            return self._undecided()
        before, after = confirmed[0], confirmed[-1]
        if after.total >= before.total:
            winners, after = dict.fromkeys(winners, 0), before
        layers = ledger.choose(winners, before.seconds, after.seconds)
        return TuningReport(ledger.path, layers, before.total, after.total, ledger.trials)

    def _compare(self, untuned: Candidate, rounds: Sequence[Round]) -> list[Measurement]:
        """Measurements of the untuned model and then of each round, or none if any of them fails."""
        built = [x for x in self._build(rounds, "final") if isinstance(x, Candidate)]
        results = self._measure([[untuned, *built]], turns=3)[0] if len(built) == len(rounds) else Failure("")
        return [] if isinstance(results, Failure) or any(result.wrong for result in results) else results

    def _undecided(self) -> TuningReport:
        """If only the time was lacking for a final, the clear winners are chosen without one."""
        ledger = self.ledger
        if self._remaining > 0 or not ledger.trials:
            return TuningReport(ledger.path, [], ledger.untuned.total, ledger.untuned.total, ledger.trials)
        return ledger.settle(ledger.defaults | ledger.holders | ledger.clear_winners(), ["time ran out for a final"])
