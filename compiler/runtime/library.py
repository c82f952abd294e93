"""A compiled library in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import os
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opsetc.errors import Error, InputError, LibraryError, file_errors
from opsetc.runtime.library_file import read_description

_INPUT_FAULTS = (1, 2)  # of the error codes
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "create": (ctypes.c_void_p, [ctypes.c_int]),
    "run": (ctypes.c_int, [ctypes.c_void_p] * 3),
    "error": (ctypes.c_char_p, [ctypes.c_void_p]),
    "reset": (None, [ctypes.c_void_p]),
    "destroy": (None, [ctypes.c_void_p]),
    "describe": (ctypes.c_char_p, []),
    "profile": (None, [ctypes.c_void_p] * 2),
}


def architecture_of(description: Mapping[str, Any]) -> str:
    return str(description.get("architecture", "x86_64"))  # the first release had no other


def is_foreign(description: Mapping[str, Any]) -> bool:
    return architecture_of(description) != os.uname().machine


def is_on_gpu(description: Mapping[str, Any]) -> bool:
    return str(description["target"]).startswith(("cuda", "opencl"))


def run_error(code: int, message: bytes) -> Error:
    return (InputError if code in _INPUT_FAULTS else LibraryError)(message.decode(errors="replace"))


class Library:
    """A private copy of the file, since `dlopen` would hand back whatever it once loaded from the same path.

    One for another architecture is only copied, and has no `functions`.
    """

    def __init__(self, path: Path) -> None:
        with file_errors(path, "read"):
            self.descriptor = descriptor = os.memfd_create("opsetc")
            handles: list[int] = []
            # At exit, other threads may still be running the code.
            weakref.finalize(self, _unload, descriptor, handles).atexit = False
            self.copy = Path(f"/proc/self/fd/{descriptor}")
            shutil.copyfile(path, self.copy)
        self.description = read_description(self.copy, shown=path, to_load=True)
        if is_foreign(self.description):
            return
        try:
            dll = ctypes.CDLL(str(self.copy))
        except OSError as error:
            raise LibraryError(f"{path}: cannot load a library for {self.description['target']}: {error}") from None
        handles.append(dll._handle)
        self.functions = {name: dll[f"{self.description['name']}_{name}"] for name in _SIGNATURES}
        for name, function in self.functions.items():
            function.restype, function.argtypes = _SIGNATURES[name]
        if "variants" in self.description:  # several x86 targets, of which the library has just chosen one
            self.description = json.loads(self.functions["describe"]())


def _unload(descriptor: int, handles: list[int]) -> None:
    for handle in handles:
        _ctypes.dlclose(handle)
    os.close(descriptor)  # only now may another library come to have this path
