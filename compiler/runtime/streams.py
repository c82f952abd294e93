"""Runs that are queued on the caller's CUDA stream, and the tensors that they borrow meanwhile."""

from __future__ import annotations

import operator
import os
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from opsetc.errors import Error, InputError, LibraryError
from opsetc.runtime.dlpack import LEGACY_STREAM
from opsetc.runtime.library import Library, run_error, takes_cuda_memory


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t`. The default stream gets the number that both CUDA and DLPack know it by."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        version, handle = protocol() if callable(protocol) else protocol  # early releases of cuda.core had a property
        if version != 0:
            raise InputError(f"the stream speaks version {version} of `__cuda_stream__`, not version 0")
    if isinstance(handle, bool) or not hasattr(handle, "__index__") or not 0 <= operator.index(handle) < 2**64:
        raise InputError(
            f"`stream` must be a handle, or have `__cuda_stream__`, `cuda_stream` or `ptr`, but is {stream!r}"
        )
    return operator.index(handle) or LEGACY_STREAM


def check_takes_streams(description: Mapping[str, Any]) -> None:
    if not takes_cuda_memory(description):
        target = description["target"]
        raise LibraryError(f"only a CUDA library for this machine takes a stream, and this one is for {target}")
    if "takes_streams" not in description:
        raise LibraryError("this library is from before runs could take a stream; compile the model again")


class QueuedRuns:
    """Those of one context, which end in the order that they were queued."""

    def __init__(self, library: Library, handle: int) -> None:
        self._library, self._handle, self._process = library, handle, os.getpid()
        self._borrowed: deque[list[object]] = deque()  # by each run that may not have ended

    def add(self, enqueue: Callable[[], int], tensors: list[object]) -> int:
        """Keeps `tensors` alive for the run that `enqueue` starts, and gives its error code."""
        self._borrowed.append(tensors)
        code = None
        try:
            code = enqueue()
        finally:
            # It may not count as pending, and an earlier run's tensors must not go in its place.
            if code != 0 and len(self._borrowed) > 1:
                self._borrowed[-2] += self._borrowed[-1]
                self._borrowed.pop()
        if code == 0:  # after a refusal, asking could spoil the caller's capture
            for _ in range(len(self._borrowed) - self._library.functions["pending"](self._handle)):
                self._borrowed.popleft()
        return code

    def wait(self) -> None:
        code = self._library.functions["wait"](self._handle)
        self._borrowed.clear()
        if code:
            raise run_error(code, self._library.functions["error"](self._handle))

    def close(self) -> None:
        try:
            if os.getpid() == self._process:
                self.wait()
        except Error as error:
            warnings.warn(f"a module was dropped after {error}", RuntimeWarning, stacklevel=1)
