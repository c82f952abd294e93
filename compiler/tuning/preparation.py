"""What tuning starts from, whether the candidates are then measured or exported."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from opsetc.compilation import options_for
from opsetc.cost_fit import Refit
from opsetc.dtypes import Array
from opsetc.errors import Error, file_errors, located
from opsetc.files import StrPath
from opsetc.graph import Graph
from opsetc.graph.model import Model
from opsetc.lowering.fusion import LINE_BUFFER, MEMORY
from opsetc.passes import optimise
from opsetc.records import Conditions, Record, chosen_settings
from opsetc.relay_ops.core.state import Stateful, StateSizes
from opsetc.runtime.signature import Feeds, in_order, sample_inputs
from opsetc.schedules import Options, backend_for
from opsetc.schedules.options import Precision
from opsetc.targets.systems import LINUX, WASM
from opsetc.tuning.ledger import Ledger
from opsetc.tuning.trials import Bench
from opsetc.tuning.workloads import find_workloads


def budget_seconds(minutes: float) -> float:
    if not (isinstance(minutes, int | float) and 0 <= minutes < 1e6):
        raise Error(f"the minutes must be a number from 0 up, not {minutes!r}")
    return 60 * minutes


def records_path(records: StrPath | None, model: Model) -> Path:
    return Path(records or f"{model.path.stem if model.path else 'model'}.jsonl")


def _repeatable(graph: Graph) -> Graph:
    """Trials run again and again on the same inputs, so a cache must stay empty."""
    if not any(isinstance(node.op, StateSizes) for node in graph.nodes):
        return graph
    return Graph(graph.parameters, graph.results, tuple(x for x in graph.sinks if not isinstance(x.op, Stateful)))


@dataclass(frozen=True)
class Subject:
    graph: Graph  # optimised
    options: Options
    inputs: Sequence[Array]
    folder: Path

    def new_folder(self) -> Path:
        """Each bench needs its own, since a device keeps the untuned library for as long as its path is the same."""
        with file_errors(self.folder, "write temporary files"):
            return Path(tempfile.mkdtemp(dir=self.folder))

    def for_settings(self, known: Sequence[Record], path: Path) -> tuple[Bench, Ledger]:
        """For the search of each workload's settings, in the model as the `known` records fuse it."""
        links = {key: x for key, x in chosen_settings(known, self.options).items() if x in (LINE_BUFFER, MEMORY)}
        options = replace(self.options, choices=links)
        workloads, witnesses = find_workloads(self.graph, replace(options, fit=Refit.of(known, self.options)))
        ledger = Ledger(workloads, Conditions(options.target, options.threads, options.precision), path)
        ledger.recall(known)
        return Bench(self.graph, witnesses, options, self.inputs, self.new_folder()), ledger


def tunable_options(target: str, precision: Precision, threads: int | None) -> Options:
    options = options_for(target, precision, threads)
    if options.cpu.system is WASM:
        raise Error(f"{target} cannot be tuned, since its code runs on whatever CPU opens the page")
    if options.cpu.system is not LINUX:
        raise Error(f"tuning needs Linux with glibc, not {options.cpu.system.title}; its records then serve any system")
    return options


@contextmanager
def prepared(
    model: Model, options: Options, typical: Mapping[str, Sequence[int]] | None, inputs: Feeds | None
) -> Iterator[Subject]:
    with file_errors("the temporary folder", "write"):
        temporary = tempfile.TemporaryDirectory(prefix="opsetc-", ignore_cleanup_errors=True)
    with temporary as folder, located(model.path):
        arrays = in_order(model.inputs, sample_inputs(model.inputs, typical) if inputs is None else inputs)
        yield Subject(optimise(_repeatable(model.graph), backend_for(options)), options, arrays, Path(folder))
