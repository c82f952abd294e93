"""What an exported folder says about its candidates: enough to turn their results into records without the model."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from opsetc.errors import Error, file_errors
from opsetc.records import Conditions
from opsetc.tuning.ledger import Round
from opsetc.tuning.measurement import Kernels, Method
from opsetc.tuning.workloads import Workload

FORMAT_VERSION = 2  # of the whole folder, the results included; version 1 lacks `weight_bits`
MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    export: str  # random; every result starts with it
    name: str  # of the records file, by default
    architecture: str
    conditions: Conditions
    workloads: list[Workload]
    method: Method
    turns: int
    rounds: list[Round]  # for each library, the untuned one first
    kernels: list[Kernels]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Of each workload's candidates it keeps only those that were built."""
    used = {x.key: sorted({tried.get(x.key, 0) for tried in manifest.rounds}) for x in manifest.workloads}
    workloads = [
        replace(x, candidates=[x.candidates[i] for i in used[x.key]], estimates=[x.estimates[i] for i in used[x.key]])
        for x in manifest.workloads
    ]
    rounds = [{key: used[key].index(i) for key, i in x.items()} for x in manifest.rounds]
    entry = asdict(replace(manifest, workloads=workloads, rounds=rounds))
    (folder / MANIFEST_NAME).write_text(json.dumps({"format_version": FORMAT_VERSION, **entry}))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not path.is_file():
        raise Error(f"{folder}: not an exported folder or its folder `results`, since it has no {MANIFEST_NAME}")
    try:
        with file_errors(path, "read"):
            entry = json.loads(path.read_bytes())
        if (version := entry.pop("format_version")) > FORMAT_VERSION:
            raise Error(f"{folder}: the export has format version {version}, which needs a newer opsetc")
        entry["conditions"], entry["method"] = Conditions(*entry["conditions"]), Method(**entry["method"])
        entry["workloads"] = [Workload(**x) for x in entry["workloads"]]
        manifest = Manifest(**entry)
        counts = {x.key: len(x.candidates) for x in manifest.workloads}
        is_whole = len(manifest.rounds) == len(manifest.kernels) > 0
        if is_whole and all(position in range(counts[key]) for x in manifest.rounds for key, position in x.items()):
            return manifest
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise Error(f"{path}: the manifest is damaged")
