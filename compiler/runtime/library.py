"""A compiled library in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import mmap
import os
import shutil
import struct
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opsetc.errors import Error, InputError, LibraryError, file_errors

FORMAT_VERSION = 1
DESCRIPTION_SECTION = ".opsetc"

_INPUT_FAULTS = (1, 2)  # of the error codes
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "create": (ctypes.c_void_p, [ctypes.c_int]),
    "run": (ctypes.c_int, [ctypes.c_void_p] * 3),
    "error": (ctypes.c_char_p, [ctypes.c_void_p]),
    "reset": (None, [ctypes.c_void_p]),
    "destroy": (None, [ctypes.c_void_p]),
    "profile": (None, [ctypes.c_void_p] * 2),
}


def read_description(path: Path, shown: object = None) -> dict[str, Any]:
    """What a library says about itself, read from its ELF section without running any of it."""
    shown = shown or path
    with file_errors(shown, "read"), path.open("rb") as file:
        if file.read(6) != b"\x7fELF\x02\x01":
            raise LibraryError(f"{shown}: not a compiled library")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            try:
                table, entry_size, count, names = struct.unpack_from("<Q10xHHH", image, 40)
                sections = [struct.unpack_from("<I20xQQ24x", image, table + i * entry_size) for i in range(count)]
                wanted = DESCRIPTION_SECTION.encode() + b"\0"
                for name, start, size in sections:
                    if image[sections[names][1] + name :][: len(wanted)] == wanted:
                        description: dict[str, Any] = json.loads(image[start : start + size].rstrip(b"\0"))
                        break
                else:
                    raise LibraryError(f"{shown}: a shared library, but not one that opsetc compiled")
            except (struct.error, IndexError, ValueError, OverflowError):
                raise LibraryError(f"{shown}: the library is truncated or damaged") from None
    if description["format_version"] > FORMAT_VERSION:
        raise LibraryError(f"{shown}: format version {description['format_version']} needs a newer opsetc")
    return description


def architecture_of(description: Mapping[str, Any]) -> str:
    return str(description.get("architecture", "x86_64"))  # the first release had no other


def is_foreign(description: Mapping[str, Any]) -> bool:
    return architecture_of(description) != os.uname().machine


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
        self.description = read_description(self.copy, shown=path)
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


def _unload(descriptor: int, handles: list[int]) -> None:
    for handle in handles:
        _ctypes.dlclose(handle)
    os.close(descriptor)  # only now may another library come to have this path
