"""Signatures: the named entry points of a file, each with its subgraph and its own names for the ports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opsetc.errors import ModelError
from opsetc.graph import require
from opsetc.importers.tflite.tensors import Declaration

DEFAULT = "serving_default"

Port: TypeAlias = tuple[str, int]  # a name, and the index of a tensor


@dataclass(frozen=True)
class Signature:
    subgraph: int = 0
    inputs: Sequence[Port] = ()
    outputs: Sequence[Port] = ()


def choose_signature(signatures: Mapping[str, Signature], key: str | None) -> Signature:
    """A file without signatures is its first subgraph."""
    listed = ", ".join(map(repr, signatures))
    if key is not None:
        known = f"its signatures are {listed}" if signatures else "it has none"
        require(isinstance(key, str) and key in signatures, f"the model has no signature {key!r}; {known}")
        return signatures[key]
    if DEFAULT in signatures:
        return signatures[DEFAULT]
    if len(signatures) > 1:
        raise ModelError(f"the model has the signatures {listed}; choose one with `signature`")
    return next(iter(signatures.values()), Signature())


def named_ports(indices: Sequence[int], named: Sequence[Port], tensors: Sequence[Declaration]) -> list[Port]:
    """In the subgraph's order, which callers in C go by. A tensor that the signature leaves out keeps its own name."""
    remaining, ports = list(named), []
    for index in indices:
        found = next((i for i, (_, tensor) in enumerate(remaining) if tensor == index), None)
        ports.append((tensors[index].name, index) if found is None else remaining.pop(found))
    return ports + remaining
