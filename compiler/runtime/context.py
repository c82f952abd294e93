"""One context of a library, and the tensors through which arrays reach it."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import addressof, c_char

import numpy as np

from opsetc.dtypes import TABLE, Array
from opsetc.errors import LibraryError
from opsetc.runtime.library import Library, run_error
from opsetc.runtime.signature import TensorInfo

_CPU = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Port:
    def __init__(self, info: TensorInfo, tensor: _Tensor) -> None:
        self.info, self.tensor, self.is_static = info, tensor, info.is_static
        self.shape = tuple(size if isinstance(size, int) else 0 for size in info.shape)
        self.sizes = (ctypes.c_int64 * len(info.shape))(*self.shape)
        tensor.device_type, tensor.ndim, tensor.lanes, tensor.shape = _CPU, len(info.shape), 1, self.sizes
        tensor.code, tensor.bits = TABLE[info.dtype.name][1:]

    def point_at(self, array: Array) -> Array:
        """Returns the array that the tensor now points at, which is a copy if `array` is not packed."""
        try:
            self.tensor.data = addressof(c_char.from_buffer(array))  # type: ignore[arg-type]  # 4x quicker than `.ctypes`
        except (TypeError, ValueError):  # read-only, strided, empty, or of a type without a buffer format
            array = np.asarray(array, order="C")
            self.tensor.data = array.ctypes.data
        if not self.is_static:
            self.sizes[:] = list(array.shape)
            self.tensor.shape = self.sizes
        return array

    def copy_out(self) -> Array:
        shape = self.tensor.shape[: self.tensor.ndim]
        memory = (c_char * (math.prod(shape) * self.info.dtype.itemsize)).from_address(self.tensor.data)
        return np.frombuffer(memoryview(memory), self.info.dtype).reshape(shape).copy()


class Context:
    def __init__(
        self, library: Library, threads: int, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
    ) -> None:
        self.functions = library.functions
        self.handle = self.functions["create"](threads)
        if not self.handle:
            raise LibraryError(self.functions["error"](None).decode())
        # The finaliser holds the library, so that it is unloaded only after the context's threads have ended.
        weakref.finalize(
            self, lambda handle, library: library.functions["destroy"](handle), self.handle, library
        ).atexit = False
        self._tensors = (_Tensor * len(inputs))(), (_Tensor * len(outputs))()
        self._inputs, self._outputs = (list(map(_Port, *pair)) for pair in zip((inputs, outputs), self._tensors))
        self._run, self._arguments = self.functions["run"], (self.handle, *map(addressof, self._tensors))

    def run(self, inputs: Sequence[Array], given: Sequence[Array | None]) -> dict[str, Array]:
        """`given` holds, for each output, a packed array to fill or None."""
        _alive = list(map(_Port.point_at, self._inputs, inputs))
        results: list[Array | None] = []
        for port, array in zip(self._outputs, given):
            if array is None and port.is_static:
                array = np.empty(port.shape, port.info.dtype)
            if array is None:
                port.tensor.data = None
            else:
                port.point_at(array)
            results.append(array)
        if code := self._run(*self._arguments):
            raise run_error(code, self.functions["error"](self.handle))
        return {port.info.name: port.copy_out() if x is None else x for port, x in zip(self._outputs, results)}

    def reset(self) -> None:
        self.functions["reset"](self.handle)
