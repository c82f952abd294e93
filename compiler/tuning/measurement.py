"""What a runner is asked about candidates, and what its replies mean. It is the same wherever the runner is."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opsetc.errors import Error
from opsetc.runtime.runner import Replies, compare_request, feed_request, profile_request
from opsetc.tuning.isolation import Failure

PREFIX = "candidate"  # of the symbols in every library that the tuner builds
SECONDS_A_MEASUREMENT = 0.25
MOST_RUNS = 200

Kernels = Sequence[str | None]  # for each kernel of a library, its workload if it has one


@dataclass(frozen=True)
class Measurement:
    total: float
    seconds: dict[str, float]  # of one layer with each workload
    wrong: str | None  # the first workload whose output departs from the untuned model's


@dataclass(frozen=True)
class Method:
    """For libraries whose last input is a flag, which makes them hand out a result of each workload last."""

    flag: int  # its position
    outputs: int
    tolerance: float  # as a share of the largest magnitude in a result
    slacks: dict[str, float]  # what each workload's result may be off by besides

    def requests(self, libraries: Sequence[Kernels], turns: int) -> bytes:
        """The first library is the untuned one. They take turns, so that they all see the same state of the machine."""
        checks = [compare_request(i, self.outputs, self.outputs - len(self.slacks)) for i in range(len(libraries))]
        turn = [
            profile_request(i, self.outputs, len(kernels), MOST_RUNS, SECONDS_A_MEASUREMENT / turns)
            for i, kernels in enumerate(libraries)
        ]
        raised, lowered = (feed_request(self.flag, np.array(value)) for value in (True, False))
        return b"".join([raised, *checks, lowered, *turn * turns])

    def read(self, answer: bytes, libraries: Sequence[Kernels], turns: int) -> list[Measurement] | Failure:
        replies = Replies(io.BytesIO(answer))

        def numbers(*shape: int) -> np.ndarray:
            replies.check()
            return replies.array(shape, "float64")

        try:
            replies.check()
            checks = [numbers(len(self.slacks), 2) for _ in libraries]
            samples = [[numbers(len(kernels)) for kernels in libraries] for _ in range(turns)]
        except EOFError:
            return Failure("it crashed")
        except Error as error:
            return Failure(str(error))
        if not all(np.all((times >= 0) & (times < 1e6)) for turn in samples for times in turn):
            return Failure("its times are damaged")
        return list(map(self._measurement, libraries, checks, zip(*samples)))

    def _measurement(self, kernels: Kernels, checks: np.ndarray, samples: Sequence[np.ndarray]) -> Measurement:
        times, layers = np.min(samples, axis=0), defaultdict(list)  # a disturbance only ever adds time
        for workload, seconds in zip(kernels, times):
            layers[workload].append(seconds)
        wrong = (
            key
            for (key, slack), (largest, difference) in zip(self.slacks.items(), checks)
            if not difference <= self.tolerance * largest + slack
        )
        seconds = {key: float(np.mean(x)) for key, x in layers.items() if key}
        return Measurement(float(times.sum()), seconds, next(wrong, None))
