"""A folder of compiled libraries that several processes may share."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from opsetc.compilation import compile, variant_options
from opsetc.errors import Error, file_errors
from opsetc.files import StrPath, locked
from opsetc.graph.model import Shapes
from opsetc.importers import ModelSource, State, read
from opsetc.pytest_plugin.cache_keys import key_of, source_was_edited
from opsetc.runtime.library_file import system_of
from opsetc.runtime.module import Module, load
from opsetc.schedules.options import Precision

_SHELF = "[0-9a-f]" * 2  # entries are spread over 256 folders, each with one lock for its entries
_ENTRY = "[0-9a-f]" * 64 + ".so"
_DRAFT = ".opsetc-draft"


class Cache:
    """Past `megabytes`, the entries that were used longest ago go. With 0, nothing is kept."""

    def __init__(self, folder: StrPath, megabytes: float = 1024) -> None:
        self.folder, self._limit = Path(folder), megabytes * 2**20
        self.hits = self.misses = 0
        self._unchecked_bytes = self._limit  # stored since the size of the folder was last checked

    def compile(
        self,
        model: ModelSource,
        target: str = "host",
        shapes: Shapes | None = None,
        precision: Precision = "f32",
        records: StrPath | None = None,
        threads: int | None = None,
        name: str | None = None,
        outputs: Iterable[str] | None = None,
        state: State | None = None,
        *,
        inputs: Iterable[str] | None = None,
        signature: str | None = None,
        example: Any = None,
        **others: Any,
    ) -> Module:
        """As `opsetc.compile`, through the folder. Each call gives a new module, with fresh state."""
        model = read(model, shapes, outputs, state, inputs=inputs, signature=signature, example=example)
        variants = variant_options(
            target, precision, threads, records, others.get("system")
        )  # with the settings that the records choose
        key = self._limit and key_of(model, variants, threads, name, others)

        def build() -> Module:
            self.misses += 1
            return compile(model, target, precision=precision, records=records, threads=threads, name=name, **others)

        if not key:
            return build()
        entry = self.folder / key[:2] / f"{key}.so"
        with file_errors(self.folder, "write"):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _locked(entry.parent):
                with suppress(Error, FileNotFoundError):  # an entry that is absent or damaged is built
                    os.utime(entry)
                    module = load(entry)
                    self.hits += 1
                    return module
                module = build()
                if source_was_edited():
                    return module
                _store(module, entry)
                self._unchecked_bytes += entry.stat().st_size
                module = load(entry)
            if self._unchecked_bytes >= self._limit / 16:
                self._shrink()
        return module

    def _shrink(self) -> None:
        self._unchecked_bytes = 0
        entries: list[tuple[float, int, Path]] = []
        for shelf in self.folder.glob(_SHELF):
            with suppress(BlockingIOError), _locked(shelf, waits=False):  # a busy shelf waits for the next time
                shutil.rmtree(shelf / _DRAFT, ignore_errors=True)
                entries += [((status := path.stat()).st_mtime, status.st_size, path) for path in shelf.glob(_ENTRY)]
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                with suppress(BlockingIOError), _locked(path.parent, waits=False):
                    path.unlink(missing_ok=True)


def _store(module: Module, entry: Path) -> None:
    """The entry appears whole or not at all. A kill leaves only the draft, which whoever comes next removes."""
    draft = entry.parent / _DRAFT
    draft.mkdir(exist_ok=True)
    try:
        module.save(library := draft / f"model{system_of(module.description).shared_suffix}")
        library.replace(entry)
    finally:
        shutil.rmtree(draft)


@contextmanager
def _locked(shelf: Path, waits: bool = True) -> Iterator[None]:
    is_windows = sys.platform == "win32"  # which cannot open a folder
    descriptor = os.open(shelf / ".lock", os.O_RDWR | os.O_CREAT) if is_windows else os.open(shelf, os.O_RDONLY)
    try:
        with locked(descriptor, waits):
            yield
    finally:
        os.close(descriptor)
