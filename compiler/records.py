"""Tuning records: a file of JSON lines that can be committed, concatenated and written by several tuners at once."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, NamedTuple

from opsetc.errors import Error, file_errors
from opsetc.files import StrPath, locked
from opsetc.schedules import Options
from opsetc.schedules.site import Setting

FORMAT_VERSION = 1
_LINE_START = '{"version":'

Kind = Literal["trial", "choice"]


class Conditions(NamedTuple):
    """Those under which a record holds."""

    target: str
    threads: int
    precision: str


@dataclass(frozen=True)
class Record:
    # A `trial` is one measurement, kept so that tuning can resume. A `choice` is what `compile` should use.
    kind: Kind
    workload: str
    target: str
    threads: int
    precision: str
    parameters: Setting
    seconds: float | None  # None if the trial failed
    error: str | None = None
    weight_bits: int | None = None  # if float weights are packed, which the workload does not say


def read_records(path: StrPath) -> list[Record]:
    """The file's records, without those that are damaged."""
    with file_errors(path, "read"):
        text = Path(path).read_text("utf-8-sig", "replace")
    records = []
    for line in text.splitlines():
        try:  # a line that was cut short may have the next file's first line glued to it
            entry = json.loads(line[max(line.rfind(_LINE_START), 0) :])
            if entry["version"] > FORMAT_VERSION:
                raise Error(f"{path}: the records have format version {entry['version']}, which needs a newer opsetc")
            record = Record(**{field.name: entry.get(field.name) for field in fields(Record)})
        except (ValueError, TypeError, KeyError):
            continue
        is_typed = isinstance(record.seconds, float | int | None) and isinstance(record.threads, int)
        is_typed &= isinstance(record.weight_bits, int | None)
        if is_typed and isinstance(record.parameters, dict) and isinstance(record.workload, str):
            records.append(record)
    if not records and not _LINE_START.startswith(text.strip()[: len(_LINE_START)]):
        raise Error(f"{path}: not a file of tuning records")
    return records


def append_records(path: StrPath, records: Iterable[Record]) -> None:
    """Add whole lines at the end, creating the file if need be."""
    entries = ({"version": FORMAT_VERSION, **asdict(record)} for record in records)
    lines = "".join(json.dumps({k: v for k, v in entry.items() if v is not None}) + "\n" for entry in entries)
    with file_errors(path, "write"), open(path, "a+b") as file, locked(file.fileno()):
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        is_mid_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * (is_mid_line and bool(lines)) + lines.encode())
        file.flush()


def open_records(path: Path) -> list[Record]:
    """The records of a file that is about to be added to. It is made if need be."""
    known = read_records(path) if path.exists() else []
    append_records(path, [])
    return known


def chosen_settings(records: Sequence[Record], options: Options | Conditions) -> dict[str, Setting]:
    """The latest choice for each workload, from the nearest number of threads that has one."""
    relevant = [x for x in records if (x.kind, x.target, x.precision) == ("choice", options.target, options.precision)]
    return {x.workload: x.parameters for x in sorted(relevant, key=lambda x: -abs(x.threads - options.threads))}
