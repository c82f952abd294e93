"""`opsetc.export_tuning`: a folder of candidates, for a device that has nothing but a shell."""

from __future__ import annotations

import math
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from opsetc.errors import Error, file_errors
from opsetc.files import StrPath
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, example_or, read
from opsetc.progress import Draw, bar
from opsetc.records import read_records
from opsetc.runtime.runner import runner_program
from opsetc.runtime.signature import Feeds
from opsetc.schedules.options import Precision
from opsetc.tuning.isolation import Failure
from opsetc.tuning.ledger import Ledger, Round
from opsetc.tuning.manifest import MANIFEST_NAME, Manifest, write_manifest
from opsetc.tuning.measurement import PREFIX, Kernels
from opsetc.tuning.pieces import ASSEMBLE, Packer
from opsetc.tuning.preparation import budget_seconds, prepared, records_path, tunable_options
from opsetc.tuning.size_budget import SizeBudget
from opsetc.tuning.trials import Bench, Candidate

TURNS = 4  # more than in a live search, since there is no final
PLANNED_SHARE = 0.9  # of the size: what a setting will take is only a guess
BUILD_SECONDS = 3600  # after which one build counts as hung


@dataclass(frozen=True)
class Export:
    folder: Path
    candidates: int  # libraries beside the untuned one
    workloads: int
    size: int  # in bytes
    limit: str | None  # why there are fewer candidates than were asked for

    @property
    def summary(self) -> str:
        return (
            f"{self.folder}: {self.candidates} candidates for {self.workloads} workloads, in {self.size / 1e6:.1f} MB"
            f"{f' ({self.limit})' if self.limit else ''}\n"
            "copy it to the device and run `sh run.sh` there; then bring its folder `results` to `opsetc tune --import`"
        )


def export_tuning(
    model: ModelSource,
    folder: StrPath,
    target: str = "host",
    threads: int | None = None,
    shapes: Shapes | None = None,
    precision: Precision = "f32",
    records: StrPath | None = None,
    candidates: int = 24,
    megabytes: float = 1000,
    minutes: float = 2,
    typical: Mapping[str, Sequence[int]] | None = None,
    inputs: Feeds | None = None,
    progress: bool | None = None,
    example: Any = None,
) -> Export:
    """Fill a new folder with libraries to measure, and the script `run.sh` that does it. `import_tuning` comes after.

    It builds until it reaches `candidates`, `megabytes` or `minutes`. It only reads `records`, to carry on from the
    trials there. The other arguments are those of `tune`.
    """
    deadline, folder = time.monotonic() + budget_seconds(minutes), Path(folder)
    if not (isinstance(candidates, int) and candidates >= 1 and isinstance(megabytes, int | float) and megabytes > 0):
        raise Error(f"an export needs at least 1 candidate and some megabytes, not {candidates!r} and {megabytes!r}")
    options = tunable_options(target, precision, threads)
    model = read(model, shapes, example=example_or(example, model, inputs))
    path = records_path(records, model)
    known = read_records(path) if path.exists() else []
    with _new_folder(folder), prepared(model, options, typical, inputs) as subject:
        bench, ledger = subject.for_settings(known, path)
        exporter = _Exporter(bench, ledger, folder / "data")
        with bar("exporting", progress) as draw:
            limit = exporter.fill(candidates, 1e6 * megabytes, deadline, draw)
        manifest = Manifest(
            secrets.token_hex(8),
            path.stem,
            options.cpu.architecture,
            ledger.conditions,
            [search.workload for search in ledger.searches.values()],
            bench.method,
            TURNS,
            exporter.rounds,
            exporter.kernels,
        )
        write_manifest(folder, manifest)
        script = files("opsetc.tuning").joinpath("run.sh").read_text()
        fields = {"EXPORT": manifest.export, "LAST": len(exporter.rounds) - 1, "PREFIX": PREFIX, "ASSEMBLE": ASSEMBLE}
        for name, value in {**fields, "THREADS": options.threads if threads else 0}.items():
            script = script.replace(f"@{name}@", str(value))
        (folder / "run.sh").write_text(script)  # last, so that a folder with a script is whole
        (folder / "run.sh").chmod(0o755)
        size = sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())
    return Export(folder, len(exporter.rounds) - 1, len(ledger.searches), size, limit)


class _Exporter:
    def __init__(self, bench: Bench, ledger: Ledger, data: Path) -> None:
        self.bench, self.ledger, self.data, self.packer = bench, ledger, data, Packer()
        self.rounds: list[Round] = []
        self.kernels: list[Kernels] = []

    def fill(self, count: int, size: float, deadline: float, draw: Draw) -> str | None:
        """Gives the limit that stopped it short of `count`."""
        draw("building the untuned model", 0, count)
        (untuned,) = self._build([self.ledger.defaults])
        if isinstance(untuned, Failure):
            raise Error(f"the untuned model does not build: {untuned.reason}")
        self.data.mkdir()
        (self.data / "runner").write_bytes(runner_program(self.bench.options.cpu.architecture))
        self._write(self.bench.inputs, "inputs", math.inf)
        self._add(self.ledger.defaults, untuned, math.inf)
        size_budget = SizeBudget({key: search.workload.weight_bytes for key, search in self.ledger.searches.items()})
        proposals = self._proposals(size_budget)
        while left := count + 1 - len(self.rounds):
            if len(self.rounds) > 1 and time.monotonic() > deadline:
                return "the minutes allowed no more"
            size_budget.plan(self.packer.size, PLANNED_SHARE * size - self.packer.size, left)
            if not (rounds := list(islice(proposals, min(left, self.bench.builders)))):
                return "there are no more to try"
            for tried, candidate in zip(rounds, self._build(rounds)):
                if isinstance(candidate, Candidate) and not self._add(tried, candidate, size):
                    if len(self.rounds) == 1:
                        needed = math.ceil(self.packer.size / 1e6)
                        raise Error(f"the untuned model and one candidate take {needed} MB: allow more megabytes")
                    return "the megabytes allowed no more"
            draw(f"{len(self.rounds) - 1} candidates, {self.packer.size / 1e6:.0f} MB", len(self.rounds) - 1, count)
        return None

    def _proposals(self, size_budget: SizeBudget) -> Iterator[Round]:
        """Earlier choices come first, since they must win again to stay."""
        searches = self.ledger.searches
        for search in searches.values():
            search.tried.add(0)
        tried = {key: position for key, position in self.ledger.holders.items() if position}
        for key, position in tried.items():
            searches[key].tried.add(position)
        while (unfinished := [key for key, search in searches.items() if not search.is_exhausted]) or tried:
            allowed = [key for key in size_budget.next_round() if key in unfinished]
            # If none can afford a change, the lightest makes one, and the limit on the size has the last word.
            for key in allowed or sorted(unfinished, key=lambda key: searches[key].workload.weight_bytes)[:1]:
                if key not in tried and (proposed := searches[key].propose()) is not None:
                    tried[key] = proposed
            for key in tried:
                size_budget.charge(key)
            yield tried
            tried = {}

    def _build(self, rounds: Sequence[Round]) -> list[Candidate | Failure]:
        settings = {f"round{i}": self.ledger.settings(self.ledger.defaults | x) for i, x in enumerate(rounds)}
        return self.bench.build(settings, BUILD_SECONDS, math.inf)

    def _add(self, tried: Round, candidate: Candidate, size: float) -> bool:
        number = len(self.rounds)
        if not self._write(candidate.path, str(number), size):
            return False
        requests = self.bench.method.requests([*self.kernels[:1], candidate.kernels], TURNS)
        (self.data / f"{number}.requests").write_bytes(requests)
        self.rounds.append(tried)
        self.kernels.append(candidate.kernels)
        return True

    def _write(self, path: Path, name: str, size: float) -> bool:
        """Nothing is left of a file that takes the packs past `size`, and none may follow it."""
        written = []
        for file_name, content in self.packer.pack(path, f"{name}.recipe"):
            written.append(self.data / file_name)
            written[-1].write_bytes(content)
        for file in written if self.packer.size > size else ():
            file.unlink()
        return self.packer.size <= size


@contextmanager
def _new_folder(folder: Path) -> Iterator[None]:
    """One that is empty, and is so again if the block fails."""
    with file_errors(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise Error(f"{folder}: the folder is not empty; export into a new one")
        try:
            yield
        except BaseException:
            shutil.rmtree(folder / "data", ignore_errors=True)
            for name in (MANIFEST_NAME, "run.sh"):
                (folder / name).unlink(missing_ok=True)
            raise
