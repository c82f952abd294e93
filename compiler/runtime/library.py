"""A compiled library in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import json
import mmap
import os
import shutil
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from opsetc.errors import Error, InputError, LibraryError, file_errors
from opsetc.files import HAS_NAMELESS_FILES, memory_file, temporary_file
from opsetc.runtime.header import functions_of
from opsetc.runtime.library_file import architecture_of, read_description, system_of
from opsetc.targets.systems import host_architecture, host_system

_INPUT_FAULTS = (1, 2)  # of the error codes
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "create": (ctypes.c_void_p, [ctypes.c_int]),
    "run": (ctypes.c_int, [ctypes.c_void_p] * 3),
    "error": (ctypes.c_char_p, [ctypes.c_void_p]),
    "reset": (None, [ctypes.c_void_p]),
    "destroy": (None, [ctypes.c_void_p]),
    "describe": (ctypes.c_char_p, []),
    "profile": (None, [ctypes.c_void_p] * 2),
    "set_interrupt": (None, [ctypes.c_void_p] * 3),
    "enqueue": (ctypes.c_int, [ctypes.c_void_p] * 4),
    "wait": (ctypes.c_int, [ctypes.c_void_p]),
    "pending": (ctypes.c_int, [ctypes.c_void_p]),
}


def is_foreign(description: Mapping[str, Any]) -> bool:
    return (architecture_of(description), system_of(description)) != (host_architecture(), host_system())


def is_on_gpu(description: Mapping[str, Any]) -> bool:
    return str(description["target"]).startswith(("cuda", "opencl"))


def takes_cuda_memory(description: Mapping[str, Any]) -> bool:
    return str(description["target"]).startswith("cuda") and not is_foreign(description)


def run_error(code: int, message: bytes) -> Error:
    return (InputError if code in _INPUT_FAULTS else LibraryError)(message.decode(errors="replace"))


class Library:
    """A private copy of the file, since `dlopen` would hand back whatever it once loaded from the same path.

    On Linux only mappings hold the copy, so the program may close every descriptor, as a daemon does. One for another
    architecture or system is only copied, and has no `functions`.
    """

    def __init__(self, path: Path) -> None:
        with file_errors(path, "read"), ExitStack() as held:
            # Windows would add its suffix to a name that has none.
            copy = held.enter_context(memory_file() if HAS_NAMELESS_FILES else temporary_file("model.dll"))
            shutil.copyfile(path, copy)
            self.description = read_description(copy, shown=path, to_load=True)
            self._kept: memoryview | Path = self._mapped(copy) if HAS_NAMELESS_FILES else copy
            name = _unique_spelling(copy) if HAS_NAMELESS_FILES else str(copy)
            try:
                dll = None if is_foreign(self.description) else ctypes.CDLL(name)
            except OSError as error:
                cause = str(error).removeprefix(f"{name}: ")
                raise LibraryError(f"{path}: cannot load a library for {self.description['target']}: {cause}") from None
            # At exit, other threads may still be running the code.
            weakref.finalize(self, _unload, dll, None if HAS_NAMELESS_FILES else held.pop_all()).atexit = False
        if not dll:
            return
        self.functions = {name: dll[f"{self.description['name']}_{name}"] for name in functions_of(self.description)}
        for name, function in self.functions.items():
            function.restype, function.argtypes = _SIGNATURES[name]
        if "variants" in self.description:  # several x86 targets, of which the library has just chosen one
            self.description = json.loads(self.functions["describe"]())

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """A `memory_file` with the bytes that were loaded."""
        with memory_file() as copy:
            copy.write_bytes(self._kept.read_bytes() if isinstance(self._kept, Path) else self._kept)
            yield copy

    def _mapped(self, copy: Path) -> memoryview:
        """Python's own `mmap` keeps a descriptor, and closes it at the end, whoever has that number by then."""
        size, libc = copy.stat().st_size, _libc()
        if (address := libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, int(copy.name), 0)) == -1:
            raise OSError(os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, address, size).atexit = False
        return memoryview((ctypes.c_char * size).from_address(address))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _unload(dll: ctypes.CDLL | None, files: ExitStack | None) -> None:
    if dll:
        getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")(dll._handle)
    if files:
        files.close()


def _unique_spelling(path: Path) -> str:
    """`dlopen` knows a library by the text of its path, and descriptors' numbers come round again.

    So the path spells out the file's inode number in binary, with steps that lead nowhere.
    """
    steps = f"{path.stat().st_ino:b}".replace("0", "/").replace("1", "./")
    return f"{path.parent}/{steps}{path.name}"
