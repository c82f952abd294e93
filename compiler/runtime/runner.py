"""Building runner.c, and speaking to it. Its opening comment defines the requests and the replies."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import IO, Any

import numpy as np

from opsetc.dtypes import TABLE, Array
from opsetc.runtime.library import run_error
from opsetc.targets.systems import LINUX, MUSL, System

_FEED, _RUN, _RESET, _PROFILE, _COMPARE = range(1, 6)
FIRST_UNUSABLE = struct.pack("<q", 100)  # how the replies start if the first library cannot


@cache
def runner_program(architecture: str, system: System = LINUX) -> bytes:
    options = ["-dynamic"] * (system is MUSL)  # a static program could load no library
    return linked(str(files("opsetc.runtime") / "runner.c"), architecture, *options, system=system)


def linked(source: str, architecture: str, *options: str, system: System = LINUX) -> bytes:
    """The program or library that one C file gives, for any CPU of the architecture."""
    from opsetc.targets.cpus import BASELINES
    from opsetc.targets.linker import compiled

    cpu = replace(BASELINES[architecture], system=system)
    return compiled(cpu, ["-s", *options, source, *system.static_needs.split()], cached=True)


def feed_request(index: int, array: Array) -> bytes:
    return _numbers(_FEED, index) + _layout(array) + array.tobytes()


def run_request(library: int, given: Sequence[Array | None]) -> bytes:
    outputs = (_numbers(0) if array is None else _numbers(1) + _layout(array) for array in given)
    return _numbers(_RUN, library, len(given)) + b"".join(outputs)


def reset_request(library: int) -> bytes:
    return _numbers(_RESET, library)


def profile_request(library: int, outputs: int, kernels: int, most_runs: int, seconds: float) -> bytes:
    return _numbers(_PROFILE, library, outputs, kernels, most_runs, int(1e9 * seconds))


def compare_request(library: int, outputs: int, first: int) -> bytes:
    return _numbers(_COMPARE, library, outputs, first)


class Replies:
    """Raises `EOFError` where they break off."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def check(self) -> None:
        """Read the start of a reply, and raise the error that it may be."""
        if code := self._number():
            raise run_error(code, self.array([max(self._number(), 0)], "uint8").tobytes())

    def output(self, dtype: np.dtype[Any]) -> Array:
        return self.array(self.array([self._number()], "int64").tolist(), dtype)

    def array(self, shape: Sequence[int], dtype: np.dtype[Any] | str) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        data = bytearray()
        while len(data) < size:  # a pipe gives a little at a time
            if not (piece := self._stream.read(min(size - len(data), 1 << 20))):
                raise EOFError
            data += piece
        return np.frombuffer(data, dtype).reshape(shape)

    def _number(self) -> int:
        return int(self.array([], "int64"))


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _layout(array: Array) -> bytes:
    return _numbers(*TABLE[array.dtype.name][1:], array.ndim, *array.shape)
