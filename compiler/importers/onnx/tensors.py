"""ONNX's element types and stored tensors: inline, sparse, or in files beside the model."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from opsetc.dtypes import TABLE, Array, numpy_type
from opsetc.errors import ModelError, file_errors, located
from opsetc.graph import TensorType, Value, constant, require
from opsetc.graph.labels import Labelled
from opsetc.graph.tracing import budget
from opsetc.importers.external_data import data_file


def dtype_of(code: int) -> str:
    """The element type that ONNX numbers `code`."""
    require(code in TensorProto.DataType.values(), f"{code} is not one of ONNX's element types")
    dtype = helper.tensor_dtype_to_np_dtype(code).name if code else ""
    require(dtype in TABLE, f"the element type {TensorProto.DataType.Name(code)} is not supported")
    return dtype


def strings_in(tensor: TensorProto) -> Array:
    strings = np.array([text.decode(errors="replace") for text in tensor.string_data], object)
    shape = TensorType(tensor.dims, "int64").shape
    require(0 < strings.size == math.prod(shape), f"a tensor of the shape {list(shape)} has {strings.size} strings")
    return strings.reshape(tensor.dims)


def string_constant(strings: Array) -> Value:
    """As indices into its distinct strings."""
    numbers = {text: i for i, text in enumerate(dict.fromkeys(strings.flat))}
    return Labelled(tuple(numbers))(np.array([numbers[x] for x in strings.flat], "int64").reshape(strings.shape))


@dataclass(frozen=True)
class TensorReader:
    model: Path | None  # external data may lie in its folder
    files_read: set[Path] = field(default_factory=set)  # not behind their links, which may come to lead elsewhere
    _ranges: dict[tuple[Path, int, int], Array] = field(default_factory=dict)
    _bytes_read: Counter[Path] = field(default_factory=Counter)

    def value(self, tensor: TensorProto) -> Value:
        is_text = tensor.data_type == TensorProto.STRING
        return string_constant(strings_in(tensor)) if is_text else constant(self.dense(tensor))

    def dense(self, tensor: TensorProto) -> Array:
        with located(f"tensor {tensor.name!r}" if tensor.name else None):
            declared = TensorType(tensor.dims, dtype_of(tensor.data_type))
            try:
                if tensor.data_location == TensorProto.EXTERNAL:
                    return self._external(tensor, declared)
                return numpy_helper.to_array(tensor)
            except (ValueError, TypeError) as error:
                raise ModelError(f"the data is not that of {declared}: {error}") from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        with located(f"tensor {tensor.values.name!r}"):
            shape = TensorType(tensor.dims, values.dtype.name).shape
            budget().check_unpacking(math.prod(tensor.dims) * values.itemsize, values.nbytes)
        array = np.zeros(shape, values.dtype)
        try:
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
            require(flat.shape == values.shape and (flat >= 0).all(), "a sparse tensor needs one index for each value")
            array.reshape(-1)[flat] = values
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"the sparse tensor {tensor.values.name!r} has bad indices: {error}") from None
        return array

    def _external(self, tensor: TensorProto, declared: TensorType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.model is None:
            raise ModelError(f"its data is in the file {location!r}; read the model from its path, or load that data")
        path = data_file(self.model, location)
        self.files_read.add(self.model.parent / location)
        bits = TABLE[declared.dtype][2]
        offset, length = int(entries.get("offset", 0)), -(-math.prod(tensor.dims) * bits // 8)
        require(int(entries.get("length", length)) == length, f"{declared} takes {length} bytes, not the length given")
        with file_errors(path, "read"):
            require(0 <= offset <= path.stat().st_size - length, f"the file {location!r} is too short for its data")
            data = self._range(path, offset, length)
        if bits >= 8:
            return data.view(numpy_type(declared.dtype)).reshape(tensor.dims)
        return self.dense(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()))

    def _range(self, path: Path, offset: int, length: int) -> Array:
        if (path, offset, length) not in self._ranges:
            self._bytes_read[path] += length
            if self._bytes_read[path] > 2 * path.stat().st_size:
                budget().check_unpacking(length, 0)
            self._ranges[path, offset, length] = np.fromfile(path, "uint8", length, offset=offset)
        return self._ranges[path, offset, length]
