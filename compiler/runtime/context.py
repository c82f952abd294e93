"""One context of a library, and the tensors through which arrays reach it."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import addressof, c_char
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from opsetc.dtypes import TABLE, Array
from opsetc.errors import LibraryError
from opsetc.runtime.dlpack import CPU, CUDA, CudaArray, Tensor
from opsetc.runtime.interrupts import InterruptibleRun
from opsetc.runtime.library import Library, run_error, takes_cuda_memory
from opsetc.runtime.signature import TensorInfo
from opsetc.runtime.streams import QueuedRuns

_shape_of = attrgetter("shape")


class _Port:
    def __init__(self, info: TensorInfo, tensor: Tensor) -> None:
        self.info, self.tensor, self.is_static = info, tensor, info.is_static
        # What an output will have, or None if only the run tells.
        self.shape: tuple[Any, ...] | None = info.shape if self.is_static else None
        self.sources: list[Any] | None = None  # of an output's sizes, as in the description's "output_sizes"
        self.sizes = (ctypes.c_int64 * len(info.shape))(*(size if isinstance(size, int) else 0 for size in info.shape))
        self.held: tuple[int, ...] | None = None  # what the tensor's shape is known to be; ctypes is slow to set it
        tensor.device_type, tensor.ndim, tensor.lanes, tensor.shape = CPU, len(info.shape), 1, self.sizes
        tensor.code, tensor.bits = TABLE[info.dtype.name][1:]

    def point_at(self, array: Array) -> Array:
        """Returns the array that the tensor now points at, which is a copy if `array` is not packed."""
        try:
            self.tensor.data = addressof(c_char.from_buffer(array))  # type: ignore[arg-type]  # 4x quicker than `.ctypes`
        except (TypeError, ValueError):  # read-only, strided, empty, or of a type without a buffer format
            array = np.asarray(array, order="C")
            self.tensor.data = array.ctypes.data
        if not self.is_static and array.shape != self.held:
            self.held = None  # in case of an interrupt
            self.sizes[:] = list(array.shape)
            self.tensor.shape, self.held = self.sizes, array.shape
        return array

    def expect(self, input_shapes: Sequence[Sequence[int]]) -> None:
        """Knowing a dynamic output's shape spares a copy, of a decoder's logits, say."""
        if self.sources is not None:
            self.shape = tuple([x if type(x) is int else input_shapes[x[0]][x[1]] for x in self.sources])

    def copy_out(self) -> Array:
        shape = self.tensor.shape[: self.tensor.ndim]
        memory = (c_char * (math.prod(shape) * self.info.dtype.itemsize)).from_address(self.tensor.data)
        return np.frombuffer(memoryview(memory), self.info.dtype).reshape(shape).copy()


class _CudaPort(_Port):
    def point_at(self, array: Any) -> Any:
        tensor = self.tensor
        if type(array) is not CudaArray:
            tensor.device_type, tensor.device_id = CPU, 0
            return super().point_at(array)
        self.held = None
        self.sizes[:] = list(array.shape)
        tensor.device_type, tensor.device_id, tensor.shape = CUDA, array.device_id, self.sizes
        tensor.data = array.address or 1  # an empty tensor may have none, and null would leave an output to the library
        return array


class Context:
    def __init__(
        self, library: Library, threads: int, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
    ) -> None:
        self.functions = library.functions
        self.handle = self.functions["create"](threads)
        if not self.handle:
            raise LibraryError(self.functions["error"](None).decode())
        self.queued = QueuedRuns(library, self.handle) if "enqueue" in self.functions else None
        # The finaliser holds the library, so that it is unloaded only after the context's threads have ended.
        weakref.finalize(self, _destroy, self.handle, library, self.queued).atexit = False
        self._tensors = (Tensor * len(inputs))(), (Tensor * len(outputs))()
        port = _CudaPort if takes_cuda_memory(library.description) else _Port
        self._inputs, self._outputs = (list(map(port, *pair)) for pair in zip((inputs, outputs), self._tensors))
        self._point_at = port.point_at
        for output, sizes in zip(self._outputs, library.description.get("output_sizes", ())):
            output.sources = sizes
        self._follow_inputs = [x for x in self._outputs if x.sources is not None and not x.is_static]
        self._input_shapes: list[tuple[int, ...]] | None = None  # of the last run
        has_loops = library.description.get("has_loops")  # any other run ends by itself
        self._run = InterruptibleRun(self.functions) if has_loops else self.functions["run"]
        self._enqueue = self._run if has_loops else self.functions.get("enqueue")
        self._arguments = self.handle, *map(addressof, self._tensors)

    def run(
        self, inputs: Sequence[Array], given: Sequence[Array | None], stream: int | None = None
    ) -> dict[str, Array]:
        """`given` holds, for each output, a packed array to fill or None."""
        alive = list(map(self._point_at, self._inputs, inputs))
        if self._follow_inputs and (shapes := list(map(_shape_of, inputs))) != self._input_shapes:
            self._input_shapes = None  # in case of an interrupt
            for port in self._follow_inputs:
                port.expect(shapes)
            self._input_shapes = shapes
        results: list[Array | None] = []
        for port, array in zip(self._outputs, given):
            if array is None and port.shape is not None:
                try:
                    array = np.empty(port.shape, port.info.dtype)
                except (MemoryError, ValueError):  # the library says what is wrong with inputs that ask for so much
                    if port.is_static:
                        raise
            if array is None:
                port.tensor.data = port.held = None  # the library then gives the tensor a shape of its own
            else:
                port.point_at(array)
            results.append(array)
        if stream is None:
            code = self._run(*self._arguments)
        else:
            assert self.queued and self._enqueue
            code = self.queued.add(partial(self._enqueue, *self._arguments, stream), [*alive, *results])
        if code:
            raise run_error(code, self.functions["error"](self.handle))
        return {port.info.name: port.copy_out() if x is None else x for port, x in zip(self._outputs, results)}

    def reset(self) -> None:
        self.functions["reset"](self.handle)


def _destroy(handle: int, library: Library, queued: QueuedRuns | None) -> None:
    try:
        if queued:
            queued.close()
    finally:  # a warning may be an error
        library.functions["destroy"](handle)
