"""What LiteRT's schema has gained since the `tflite` bindings were generated. Its fields are read by their numbers."""

from __future__ import annotations

import sys
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from opsetc.dtypes import Array
from opsetc.errors import file_errors
from opsetc.graph import require
from opsetc.importers.external_data import data_file

NEWER_NAMES = {
    "TensorType": {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"},
    "BuiltinOperator": {209: "STABLEHLO_CASE"},
    "QuantizationDetails": {2: "BlockwiseQuantization", 3: "MultiAxisQuantization"},
}
_NEWER_OPTIONS = {("FullyConnectedOptions", 5): "quant_spec"}

_BLOCK_SHAPE = 3  # of a BlockwiseQuantization
_EXTERNAL_BUFFER = 10  # of a Tensor
_GROUPS, _BUFFERS = 8, 9  # of the Model
_NAME = 0  # of an ExternalBufferGroup
_ID, _GROUP, _OFFSET, _LENGTH, _PACKING = range(5)  # of an ExternalBuffer


def _place(table: Table, field: int) -> int:
    """Where a field lies in its table, or 0 if it is left out."""
    return int(table.Offset(4 + 2 * field))


def _number(table: Table, field: int, kind: Any = number_types.Uint32Flags) -> int:
    return int(table.Get(kind, table.Pos + place)) if (place := _place(table, field)) else 0


def _string(table: Table, field: int) -> str:
    return str(table.String(table.Pos + place).decode()) if (place := _place(table, field)) else ""


def _tables(table: Table, field: int) -> list[Table]:
    if not (place := _place(table, field)):
        return []
    starts = (table.Vector(place) + 4 * i for i in range(table.VectorLen(place)))
    return [Table(table.Bytes, table.Indirect(start)) for start in starts]


def block_shape(details: Table) -> list[int]:
    place = _place(details, _BLOCK_SHAPE)
    return list(details.GetVectorAsNumpy(number_types.Int32Flags, place).tolist()) if place else []


@cache
def _field_count(module: str, name: str) -> int:
    """The bindings state it only in the call with which they start to write a table."""
    counts: list[int] = []
    getattr(sys.modules[module], f"{name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def unknown_field(options: Any) -> str | None:
    """The name of a field that is set in a table of options, but that its binding would pass over."""
    table, name = options._tab, type(options).__name__
    vtable = table.Pos - table.Get(number_types.SOffsetTFlags, table.Pos)
    for field in range(_field_count(options.__module__, name), table.Get(number_types.VOffsetTFlags, vtable) // 2 - 2):
        if place := _place(table, field):
            if (name, field) not in _NEWER_OPTIONS:
                return f"field {field} of {name}, from a newer schema"
            return _NEWER_OPTIONS[name, field] if table.VectorLen(place) else None
    return None


class ExternalBuffers:
    """Constants that are slices of other files. Each group of them is one file, named relative to the model."""

    def __init__(self, model: Table, path: Path) -> None:
        self._model, self._path = model, path
        self.files: dict[Path, Array] = {}

    @cached_property
    def _by_id(self) -> dict[int, Table]:
        return {_number(buffer, _ID): buffer for buffer in _tables(self._model, _BUFFERS)}

    @cached_property
    def _groups(self) -> list[Table]:
        return _tables(self._model, _GROUPS)

    def of_tensor(self, tensor: Table) -> Array | None:
        if not (number := _number(tensor, _EXTERNAL_BUFFER)):
            return None
        require(number in self._by_id, f"its data is in external buffer {number}, which the file does not list")
        buffer = self._by_id[number]
        group, packing = _number(buffer, _GROUP), _string(buffer, _PACKING)
        require(packing in ("", "unpacked"), f"external buffers with the packing {packing!r} are not supported")
        require(group < len(self._groups), f"its data is in external group {group}, which the file does not list")
        path = data_file(self._path, _string(self._groups[group], _NAME))
        if path not in self.files:
            with file_errors(path, "read"):
                self.files[path] = np.frombuffer(path.read_bytes(), "uint8")
        start, length = (_number(buffer, field, number_types.Uint64Flags) for field in (_OFFSET, _LENGTH))
        require(start + length <= self.files[path].size, f"its data runs past the end of {path.name!r}")
        return self.files[path][start : start + length]
