"""Running Python's signal handlers while a library is in a Loop, so that Ctrl-C stops it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

_Callback = ctypes.CFUNCTYPE(ctypes.c_int)


class InterruptibleRun:
    """Stands in for one context's `run` and `enqueue`, and raises what a signal handler raised meanwhile."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions, self._set_interrupt = functions, functions["set_interrupt"]
        self._thread: int | None = None  # that `_callback` was chosen for
        self._callback: Any = None
        self._raised: list[BaseException] = []

    def __call__(self, handle: int, inputs: int, outputs: int, *stream: int) -> int:
        if threading.get_ident() != self._thread or self._raised:
            self._prepare(handle)
        code: int = self._functions["enqueue" if stream else "run"](handle, inputs, outputs, *stream)
        if self._raised:
            self._thread = None  # the callback is spent
            raise self._raised.pop()
        return code

    def _prepare(self, handle: int) -> None:
        self._raised, callback = [], None
        # Handlers run on the main thread alone. Others would only wait for the GIL, or outlive the interpreter.
        if threading.get_ident() == threading.main_thread().ident:
            answers = _should_stop(self._raised)
            if next(answers):
                raise self._raised.pop()
            callback = _Callback(partial(next, answers))
        self._thread, self._callback = None, callback
        self._set_interrupt(handle, callback, None)
        self._thread = threading.get_ident()


def _should_stop(raised: list[BaseException]) -> Iterator[int]:
    """A generator resumes inside its `try`. In a function, a handler would raise before it, and ctypes drop that."""
    try:
        while True:
            ctypes.pythonapi.PyErr_CheckSignals()
            yield 0
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
    yield 1
