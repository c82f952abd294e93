"""Choosing which setting of a workload to measure next."""

from __future__ import annotations

import json
import math
from collections import defaultdict

import numpy as np

from opsetc.dtypes import Array
from opsetc.schedules.site import Setting
from opsetc.tuning.workloads import Workload

# All in the logarithm of time.
MODEL_ERROR = 0.12  # how far the cost model is usually off
NOISE = 0.02  # of one measurement
FAMILY = ("algorithm", "height", "width")  # settings that share these run the same algorithm
OPTIMISM = 1.2  # standard deviations of benefit of the doubt
NEW_ALGORITHM = 0.4  # and what one that is untried gets besides: some depend on the data, as the cost model cannot


class Search:
    """A Gaussian process learns the cost model's error from the trials: settings that share parameters share errors."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.seconds: dict[int, list[float]] = defaultdict(list)  # by position among the candidates
        self.tried: set[int] = set()
        self._positions = {_identity(setting): i for i, setting in enumerate(workload.candidates)}
        self._prior = np.log(workload.estimates)
        names = sorted({name for setting in workload.candidates for name in setting})
        features = [
            ("algorithm",),
            FAMILY,
            FAMILY,
            ("rows", "vectors"),
            *((name,) for name in names if name not in FAMILY),
        ]
        self._features = np.array(
            [[hash(tuple(map(x.get, feature))) for feature in features] for x in workload.candidates]
        )

    @property
    def best(self) -> int:
        return next(iter(self.ranking()), 0)

    @property
    def is_exhausted(self) -> bool:
        return len(self.tried) == len(self._prior)

    def position_of(self, setting: Setting) -> int | None:
        return self._positions.get(_identity(setting))

    def observe(self, setting: Setting, seconds: float | None) -> None:
        if (position := self.position_of(setting)) is not None:
            self.tried.add(position)
            if seconds:
                self.seconds[position].append(seconds)

    def time_of(self, position: int) -> float:
        return float(np.median(self.seconds[position]))

    def ranking(self) -> list[int]:
        """The measured candidates, fastest first."""
        return sorted(self.seconds, key=self.time_of)

    def finalists(self) -> list[int]:
        """The measured candidates, the likeliest to be fastest first: a lucky time counts for less than its like's."""
        scores = self._scores()
        return sorted(self.seconds, key=lambda position: scores[position])

    def _scores(self) -> Array:
        if not (known := list(self.seconds)):
            return self._prior.copy()
        errors = np.array([math.log(self.time_of(i)) for i in known]) - self._prior[known]
        return np.asarray(self._prior + self._regression(known)[0] @ (errors - errors.mean()))

    def propose(self, left: float = 1) -> int | None:
        """It explores less as the share of the time that is `left` falls.

        Candidates that still await their results count as explored, so that a batch spreads out.
        """
        if self.is_exhausted:
            return None
        scores = self._scores()
        if self.tried:
            scores -= left * OPTIMISM * self._regression(list(self.tried))[1]
        scores[~np.isin(self._features[:, 0], self._features[list(self.tried), 0])] -= left * NEW_ALGORITHM
        scores[list(self.tried)] = np.inf
        position = int(scores.argmin())
        self.tried.add(position)
        return position

    def _regression(self, known: list[int]) -> tuple[Array, Array]:
        """For each candidate, the weights of the `known` ones in its error, and the deviation that they leave."""
        shared = (self._features[:, None] == self._features[known]).mean(-1)
        covariance = MODEL_ERROR**2 * (shared + shared**4) / 2
        weights = np.linalg.solve(covariance[known] + NOISE**2 * np.eye(len(known)), covariance.T).T
        return weights, np.sqrt(np.maximum(MODEL_ERROR**2 - (weights * covariance).sum(1), 0))


def _identity(setting: Setting) -> str:
    return json.dumps(setting, sort_keys=True)
