"""The options of custom ops, which are bytes: a FlexBuffer map, or a C struct of integers."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from opsetc.errors import ModelError
from opsetc.graph import require
from opsetc.importers.tflite.operator import Operator

T = TypeVar("T")


class Flexbuffer:
    """Only the entries that are asked for are decoded, since a few bytes can stand for a huge tree."""

    def __init__(self, op: Operator) -> None:
        self._bytes: bytes = op["custom_options"]

    def integer(self, key: str, default: int | None = None) -> int:
        return self._entry(key, _integer, default)

    def real(self, key: str, default: float | None = None) -> float:
        return self._entry(key, lambda entry: float(np.float32(entry.AsFloat)), default)

    def integers(self, key: str) -> list[int]:
        def listed(entry: Any) -> list[int]:
            items = entry.AsTypedVector if entry.IsTypedVector else entry.AsVector
            require(len(items) <= len(self._bytes), f"the option {key!r} is longer than the options")
            return [_integer(items[i]) for i in range(len(items))]

        return self._entry(key, listed, None)

    def _entry(self, key: str, decode: Callable[[Any], T], default: T | None) -> T:
        try:
            entries = flexbuffers.GetRoot(self._bytes).AsMap
            try:
                entry = entries[key]
            except KeyError:
                if default is None:
                    raise ModelError(f"the option {key!r} is missing") from None
                return default
            return decode(entry)
        except (struct.error, LookupError, ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"the option {key!r} is damaged ({error})") from None


def _integer(entry: Any) -> int:
    return int(np.int32(int(entry.AsInt)))


def struct_options(op: Operator, *fields: str) -> dict[str, int]:
    """The leading fields of one of LiteRT's C structs."""
    raw: bytes = op["custom_options"]
    require(len(raw) >= 4 * len(fields), f"its options have {len(raw)} bytes, too few for {', '.join(fields)}")
    return dict(zip(fields, struct.unpack_from(f"<{len(fields)}i", raw)))
