"""The names of the tensors among a module's arguments and results, however those are nested."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def named_leaves(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """What containers hold. Each level adds its key, field or position to the name."""
    fields: Iterable[tuple[Any, Any]]
    if isinstance(item, Mapping):
        fields = item.items()
    elif dataclasses.is_dataclass(item):
        fields = ((field.name, getattr(item, field.name)) for field in dataclasses.fields(item))
    elif isinstance(item, list | tuple):
        fields = zip(getattr(item, "_fields", range(len(item))), item)
    else:
        yield name or "output", item
        return
    for key, field in fields:
        yield from named_leaves(f"{name}_{key}" if name else key if isinstance(key, str) else f"output_{key}", field)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """`names`, with a number after any that would repeat."""
    used, result = set(taken), []
    for name in names:
        free, count = name, 0
        while free in used:
            free = f"{name}_{(count := count + 1)}"
        used.add(free)
        result.append(free)
    return result
