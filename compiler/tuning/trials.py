"""Building the whole model with some choice of settings.

Timing a layer inside its model gives it the caches and the threads that it will really have, and one build tries a
candidate for every layer at once.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opsetc.dtypes import FLOATS, Array
from opsetc.errors import Error, file_errors
from opsetc.graph import Graph, Node, Value, parameter
from opsetc.graph.model import Model
from opsetc.graph.tracing import named
from opsetc.lowering.build import Build, runtime_object
from opsetc.relay_ops.core.control_flow import branch
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import full
from opsetc.runtime.runner import feed_request
from opsetc.schedules import Options
from opsetc.schedules.site import Setting
from opsetc.targets import usable_cores
from opsetc.tuning.devices import Devices, Job
from opsetc.tuning.isolation import Failure, run_isolated
from opsetc.tuning.measurement import PREFIX, Kernels, Measurement, Method

# Of a layer's largest output. Other layers' settings change its input a little, so this is wider than the contract.
TOLERANCE = {"f32": 1e-3, "fast": 1e-2}
MOST_BUILDERS = 4  # each holds a copy of the packed weights
LINKER_BYTES = 16 << 20  # of temporary files, beside the copies of the weights


@dataclass(frozen=True)
class Candidate:
    path: Path
    kernels: Kernels


class Bench:
    """A copy of the model with one more input: a flag that makes it hand out a result of each workload as well.

    The benches of one run have their folders side by side, and share the compiled kernels that lie beside those.
    """

    def __init__(
        self,
        graph: Graph,
        witnesses: Mapping[str, Value],
        options: Options,
        inputs: Sequence[Array],
        folder: Path,
        names: Mapping[Node, str] | None = None,
        label: Callable[[Mapping[str, Any]], str | None] = lambda kernel: kernel.get("workload"),
    ) -> None:
        """`label` says what a kernel's time counts for. It may go by the new `names` that some nodes are given."""
        self._label = label
        self.options, self.folder, self.builders = options, folder, min(usable_cores(), MOST_BUILDERS)
        watched = {value: key for key, value in reversed(list(witnesses.items()))}
        copies: dict[str, Value] = {}
        flag = parameter([], "bool", "".join(x.name for x in graph.parameters) + " flag")

        def visit(node: Node, *inputs: Value) -> Sequence[Value]:
            with named((names or {}).get(node, node.name), node.op.name):
                outputs = node.op.apply(*inputs)
            for old, new in zip(node.outputs, outputs):
                if old in watched:
                    copies[watched[old]] = _copy_if(flag, new)
            return outputs

        traced = Graph.trace(
            [*graph.parameters, flag], lambda *x: [*graph.inline(*x[:-1], visit=visit), *copies.values()]
        )
        self._model = Model.of(traced, list(map(str, range(len(traced.results)))))
        # Integers that follow a float layer may round the other way.
        slacks = {key: 1e-5 if witnesses[key].dtype in FLOATS else 1 for key in copies}
        self.method = Method(len(inputs), len(traced.results), TOLERANCE[options.precision], slacks)
        self.inputs = folder / "inputs"  # the requests that feed them
        self._largest = 0
        with file_errors(folder, "write temporary files"):
            self.inputs.write_bytes(b"".join(feed_request(*item) for item in enumerate([*inputs, np.array(False)])))
            runtime_object(options.cpu)  # once, not in every child

    def build(
        self, settings: Mapping[str, Mapping[str, Setting]], patience: float, deadline: float
    ) -> list[Candidate | Failure]:
        """A library for each name in `settings`, in place of any earlier one of that name."""
        jobs = [partial(self._build, *item) for item in settings.items()]
        results: list[Candidate | Failure] = []
        for first in range(0, len(jobs), self.builders):
            results += run_isolated(jobs[first : first + self.builders], min(patience, deadline - time.monotonic()))
        built = [x.path.stat().st_size for x in results if isinstance(x, Candidate)]
        self._largest = max([self._largest, *built])
        needed = self.builders * (4 * self._largest + LINKER_BYTES)
        if len(built) < len(results) and shutil.disk_usage(self.folder).free < needed:  # no candidate's fault
            raise Error(f"{tempfile.gettempdir()}: the disk is too full to build in; free some space, or set TMPDIR")
        return results

    def measure(
        self,
        groups: Sequence[Sequence[Candidate]],
        devices: Devices,
        turns: int,
        threads: int,
        patience: float,
        deadline: float,
    ) -> list[list[Measurement] | Failure]:
        """The libraries of a group run side by side, on one device."""
        method, kernels = self.method, [[x.kernels for x in group] for group in groups]
        jobs = [
            Job([x.path for x in group], self.inputs, method.requests(lists, turns), threads, patience * len(group))
            for group, lists in zip(groups, kernels)
        ]
        answers = devices.run(jobs, deadline)
        return [x if isinstance(x, Failure) else method.read(x, lists, turns) for x, lists in zip(answers, kernels)]

    def _build(self, name: str, settings: Mapping[str, Setting]) -> Candidate:
        tempfile.tempdir = str(self.folder)  # this runs in a child, which may be killed before it can tidy up
        build = Build(
            self._model,
            self._model.graph,
            replace(self.options, choices={**self.options.choices, **settings}),
            kept=self.folder.parent,
        )
        with build.link(f"{name}.so", PREFIX) as built:
            path = built.replace(self.folder / f"{name}.so")
        return Candidate(path, list(map(self._label, build.description["kernels"])))


def _copy_if(flag: Value, x: Value) -> Value:
    return branch(flag, lambda: [cast(x, "float32")], lambda: [full([0] * x.rank, 0, "float32")])[0]
