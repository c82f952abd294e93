"""The key of a compilation: a digest of all that the library depends on.

A model is digested as the graph that it has been read into. That covers every format, and the files beside it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import os
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

import opsetc
from opsetc.graph import Graph, Value
from opsetc.graph.dims import Atom, Formula
from opsetc.graph.model import Model

PACKAGES = ("opsetc", "opsetc.relay_ops", "opsetc.schedules", "opsetc.targets")  # apart in an editable install
TOOLS = ("opsetc", "apache-tvm", "apache-tvm-ffi", "ml_dtypes", "numpy", "nvidia-cuda-nvrtc", "ziglang")


class _OpaqueError(Exception):
    """Something's content cannot be digested."""


def key_of(model: Model, *settings: Any) -> str | None:
    """None for a model with an op from outside opsetc, since that op's code may depend on anything."""
    digest = _Digest()
    switches = {name: value for name, value in sorted(os.environ.items()) if name.startswith("OPSETC_")}
    try:
        names = [(info.name, info.aliases) for info in model.inputs + model.outputs]
        digest.add((_compiler(), switches, settings, names, model.graph))
    except _OpaqueError:
        return None
    return digest.hash.hexdigest()


def source_was_edited() -> bool:
    """Whether the code that this process runs may differ from the files that keys are made from."""
    return any(not path.exists() or path.stat().st_ctime_ns >= opsetc.IMPORTED_AT_NS for path in _sources().values())


@cache
def _sources() -> dict[str, Path]:
    folders = {name: Path(importlib.import_module(name).__path__[0]) for name in PACKAGES}
    return {
        f"{name}/{path.relative_to(folder)}": path
        for name, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".py", ".c", ".h", ".mjs")
    }


@cache
def _compiler() -> bytes:
    digest = _Digest()
    digest.add([[found.version for found in distributions(name=name)] for name in TOOLS])
    digest.add({name: path.read_bytes() for name, path in _sources().items()})
    return digest.hash.digest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._numbers: dict[Value | Atom, int] = {}  # in order of appearance, which is the same in every process

    def add(self, item: Any) -> None:
        if item is None or isinstance(item, str | int | float | np.generic):
            self.hash.update(f"{item!r};".encode())
        elif isinstance(item, tuple | list):
            self.hash.update(b"(")
            for part in item:
                self.add(part)
            self.hash.update(b")")
        elif isinstance(item, bytes):
            self.hash.update(b"%d:%b" % (len(item), item))
        elif isinstance(item, np.ndarray) and item.dtype != object:
            self.add((item.dtype.name, item.shape))
            self.hash.update(item.ravel().view("uint8").data)
        elif isinstance(item, Value | Atom):
            self._add_once(item)
        else:
            self.add((type(item).__module__, type(item).__qualname__, _parts(item)))

    def _add_once(self, item: Value | Atom) -> None:
        is_new = item not in self._numbers
        self.hash.update(b"#%d;" % self._numbers.setdefault(item, len(self._numbers)))
        if is_new and isinstance(item, Value):
            self.add((item.type, item.name, None if item.node else item.constant))
        elif is_new and isinstance(item, Atom):
            self.add((item.kind, item.arguments, item.low, item.high, item.name, item.source))


def _parts(item: Any) -> Any:
    if isinstance(item, Graph):
        nodes = [(node.name, node.op, node.inputs, node.outputs) for node in item.nodes]
        return item.parameters, nodes, item.results, item.sinks
    if isinstance(item, Formula):
        return item.terms
    if isinstance(item, Mapping):
        return list(item.items())
    if dataclasses.is_dataclass(item) and type(item).__module__.startswith("opsetc."):
        return [getattr(item, field.name) for field in dataclasses.fields(item)]
    raise _OpaqueError
