"""Fitting a target's cost coefficients to the trials in tuning records.

The fit is a robust least squares in the logarithms of times and of coefficients, which keeps those positive. A prior
holds each coefficient near the shipped one. A trial's time is the estimate times the length of a cycle, which no record
gives, and times a factor for its workload, which takes up what no setting changes, such as an epilogue.
"""

from __future__ import annotations

import contextlib
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opsetc.dtypes import Array
from opsetc.records import Record
from opsetc.schedules import Options, backend_for
from opsetc.schedules.choices import Algorithm, from_parameters
from opsetc.schedules.layer import Layer
from opsetc.schedules.options import Costs
from opsetc.targets.costs import FIXED

# All in logarithms.
COEFFICIENT_SPREAD = 0.6  # how far a device's coefficient is likely to be from the shipped one
WORKLOAD_SPREAD = 0.12  # of a workload's factor
ERROR = 0.08  # of a trial, where the model fits; far larger ones count for little
LONGEST_STEP = 1.0
FARTHEST = math.log(8)  # that a coefficient moves in all

TRIALS_A_WORKLOAD = 8  # the errors within a workload are alike, so more trials weigh no more than so many
FEWEST_WORKLOADS = 4
FOLDS = 8
MOST_TRIALS = 1000  # in the fit that `compile` makes, which takes time in proportion
ITERATIONS = 5

T = TypeVar("T")


class Trial(NamedTuple):
    algorithm: Algorithm[Any]
    workload: Any
    threads: int
    seconds: float


@dataclass(frozen=True)
class Refit:
    """What `compile` ranks settings by. It is fitted only once some workload turns out to have no recorded choice."""

    options: Options
    records: tuple[Record, ...]  # only those that bear on it, since they are part of the key of a cached library

    @classmethod
    def of(cls, records: Iterable[Record], options: Options) -> Refit | None:
        own = _timed_on(options.target, records)
        return cls(options, tuple(own)) if len({x.workload for x in own}) >= FEWEST_WORKLOADS else None

    @cached_property
    def costs(self) -> Costs:
        return fitted_costs(_thinned(trials_of(self.records, self.options)), self.options)


def _timed_on(target: str, records: Iterable[Record]) -> list[Record]:
    return [x for x in records if (x.kind, x.target) == ("trial", target) and 0 < (x.seconds or 0) < 1e6]


def trials_of(records: Iterable[Record], options: Options) -> list[list[Trial]]:
    """The trials on the target that the cost model can price: a list for each workload that has several.

    A setting that was measured more than once has its median time. The order of the records makes no difference.
    """
    times: dict[tuple[str, int, str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for x in _timed_on(options.target, records):
        group = times[x.workload, x.threads, str(x.precision), x.weight_bits or 0]
        group[json.dumps(x.parameters, sort_keys=True)].append(x.seconds or 0)
    algorithms, groups = backend_for(options).algorithms, []
    for (key, threads, _, weight_bits), settings in sorted(times.items()):
        group_trials = []
        for text, seconds in sorted(settings.items()):
            # Records are outside input, and `fits` needs facts about the weights that they lack.
            with contextlib.suppress(ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
                if (algorithm := from_parameters(json.loads(text), algorithms)) and not algorithm.depends_on_data:
                    workload = algorithm.workload_of(Layer.from_key(key, weight_bits), options)
                    trial = Trial(algorithm, workload, threads, statistics.median(seconds))
                    if workload.key == key and threads > 0 and np.isfinite(log_estimates([trial], options)).all():
                        group_trials.append(trial)
        groups.append(group_trials)
    return [group for group in groups if len(group) > 1]


def log_estimates(trials: Sequence[Trial], options: Options) -> Array:
    on = {threads: replace(options, threads=threads) for threads in {x.threads for x in trials}}
    return np.array([math.log(x.algorithm.cycles(x.workload, on[x.threads])) for x in trials])


def regrets(groups: Sequence[Sequence[Trial]], options: Options) -> Array:
    """For each workload, the time of the trial that the cost model ranks first, over that of the fastest."""
    firsts = (group[int(log_estimates(group, options).argmin())] for group in groups)
    return np.array([first.seconds / min(x.seconds for x in group) for first, group in zip(firsts, groups)])


def fitted_costs(groups: Sequence[Sequence[Trial]], options: Options, is_checked: bool = True) -> Costs:
    """If it `is_checked`, the target's own coefficients stay unless the fit predicts unseen workloads better."""
    if len({group[0].workload.key for group in groups}) < FEWEST_WORKLOADS:
        return options.costs
    problem = _Problem(groups, options)
    point = np.zeros(len(problem.names))
    errors = shipped = problem.errors(point)
    for _ in range(ITERATIONS):
        start, at_start, slopes = point, errors, problem.slopes(point, errors)
        step = np.clip(problem.solve(start, at_start, slopes) - start, -LONGEST_STEP, LONGEST_STEP)
        for share in (1, 1 / 2, 1 / 4):
            trying = np.clip(start + share * step, -FARTHEST, FARTHEST)
            if problem.loss(trying, there := problem.errors(trying)) < problem.loss(point, errors):
                point, errors = trying, there
                break
        else:
            break
    # Cross-validation, on the linear model round the fit.
    folds, unseen = problem.workload_of % FOLDS, errors.copy()
    for fold in np.unique(folds):
        moved = problem.solve(point, errors, slopes, folds != fold) - point
        unseen[folds == fold] -= slopes[folds == fold] @ moved
    gains = problem.ranking_losses(shipped) - problem.ranking_losses(unseen)
    is_better = gains.mean() > 2 * gains.std(ddof=1) / math.sqrt(len(gains))
    return problem.costs(point, digits=3) if is_better or not is_checked else options.costs


class _Problem:
    """A point holds the logarithms of the coefficients over the shipped ones. An error is log(time / estimate)."""

    def __init__(self, groups: Sequence[Sequence[Trial]], options: Options) -> None:
        self.options, self.trials = options, [x for group in groups for x in group]
        sizes = np.array(list(map(len, groups)))
        self.group_of = np.repeat(np.arange(len(groups)), sizes)
        self.workload_of = np.unique([x.workload.key for x in self.trials], return_inverse=True)[1]
        self.weights = np.minimum(TRIALS_A_WORKLOAD / sizes, 1)[self.group_of]
        self.log_times = np.log([x.seconds for x in self.trials])
        self.readers: dict[str, list[int]] = defaultdict(list)  # the trials whose estimates read each coefficient
        watched = _Watched(options.costs)
        watching = options.with_costs(watched)
        for i, trial in enumerate(self.trials):
            watched.read.clear()
            log_estimates([trial], watching)
            for name in watched.read:
                self.readers[name].append(i)
        self.names = [x.name for x in fields(options.costs) if x.name in self.readers and x.metadata != FIXED]

    def costs(self, point: Array, digits: int = 17) -> Costs:
        """Rounding keeps the last bits of a machine's linear algebra out of the choices."""
        values = (getattr(self.options.costs, name) * math.exp(x) for name, x in zip(self.names, point))
        rounded: dict[str, Any] = {name: float(f"{x:.{digits}g}") for name, x in zip(self.names, values)}
        return replace(self.options.costs, **rounded)

    def errors(self, point: Array, rows: Sequence[int] | None = None) -> Array:
        rows = range(len(self.trials)) if rows is None else rows
        estimates = log_estimates([self.trials[i] for i in rows], self.options.with_costs(self.costs(point)))
        return np.asarray(self.log_times[rows] - estimates)

    def slopes(self, point: Array, errors: Array, step: float = 0.01) -> Array:
        """Of the estimates, for each trial and coefficient."""
        result = np.zeros((len(self.trials), len(self.names)))
        for i, (name, moved) in enumerate(zip(self.names, point + step * np.eye(len(point)))):
            rows = self.readers[name]
            result[rows, i] = (errors[rows] - self.errors(moved, rows)) / step
        return result

    def _split(self, errors: Array) -> tuple[Array, Array]:
        """Each group's factor, and what is left of each trial's error."""
        medians = np.array([np.median(x) for x in np.split(errors, np.flatnonzero(np.diff(self.group_of)) + 1)])
        return medians - np.median(medians), errors - medians[self.group_of]

    def ranking_losses(self, errors: Array) -> Array:
        """For each workload, the mean loss of what its factor does not explain."""
        losses = _loss(self._split(errors)[1] / ERROR)
        return np.bincount(self.workload_of, losses) / np.bincount(self.workload_of)

    def loss(self, point: Array, errors: Array) -> float:
        factors, rest = self._split(errors)
        prior = np.sum((point / COEFFICIENT_SPREAD) ** 2)
        return float(self.weights @ _loss(rest / ERROR) + _loss(factors / WORKLOAD_SPREAD).sum() + prior)

    def solve(self, point: Array, errors: Array, slopes: Array, used: Array | bool = True) -> Array:
        """The best point if the estimates were linear, by reweighted least squares on the `used` trials."""
        design = np.column_stack([slopes, np.ones(len(errors))])  # the last unknown is the length of a cycle
        targets, prior = errors + slopes @ point, np.diag([COEFFICIENT_SPREAD**-2] * len(point) + [1e-9])
        for _ in range(4):
            factors, rest = self._split(targets - slopes @ point)
            weights = used * self.weights * _weight(rest / ERROR) / ERROR**2
            # The factors are eliminated: each takes most of its group's weighted mean.
            sums = np.zeros((len(factors), design.shape[1]))
            np.add.at(sums, self.group_of, weights[:, None] * design)
            shares = sums.T / (sums[:, -1] + _weight(factors / WORKLOAD_SPREAD) / WORKLOAD_SPREAD**2)
            matrix = (design.T * weights) @ design - shares @ sums + prior
            vector = design.T @ (weights * targets) - shares @ np.bincount(self.group_of, weights * targets)
            point = np.linalg.solve(matrix, vector)[:-1]
        return point


def _loss(x: Array) -> Array:
    """That of Student's t with four degrees of freedom: the square for small errors."""
    return np.asarray(4 * np.log1p(x * x / 4))


def _weight(x: Array) -> Array:
    """The slope of `_loss` over that of the square."""
    return np.asarray(1 / (1 + x * x / 4))


class _Watched:
    """Coefficients that note which of them are read."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._costs, name)


def _thinned(groups: Sequence[Sequence[Trial]]) -> list[list[Trial]]:
    kept = _evenly(groups, MOST_TRIALS // TRIALS_A_WORKLOAD)
    return [_evenly(group, MOST_TRIALS // len(kept)) for group in kept]


def _evenly(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[i * len(items) // count] for i in range(count)]
