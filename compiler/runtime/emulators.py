"""The programs that run a library for another architecture or system on this machine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from opsetc.errors import LibraryError
from opsetc.files import descriptors, memory_file, temporary_file
from opsetc.runtime.library import Library
from opsetc.runtime.library_file import architecture_of, system_of
from opsetc.runtime.runner import runner_program
from opsetc.targets.systems import LINUX, MUSL, WASM, WINDOWS, host_architecture, host_system

# By architecture: Debian's name for it, and its dynamic loader.
_SYSROOTS = {"aarch64": ("arm64", "lib/ld-linux-aarch64.so.1"), "x86_64": ("amd64", "lib64/ld-linux-x86-64.so.2")}
# Without the last, a first start would offer to download .NET and a browser engine.
_WINE_SETTINGS = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe="}
# Its server takes no clients while it shuts down, which on Debian it does whenever its last program ends.
WINE_IS_BUSY = "a wine server seems to be running"


@dataclass(frozen=True)
class Launch:
    """How to start a runner. Its own arguments follow `command`, and end with `library`."""

    name: str
    command: Sequence[str]
    library: str
    descriptors: Sequence[int] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def launched(library: Library) -> Iterator[Launch]:
    """The files that it names last until the block ends, by when the runner must have loaded them."""
    architecture, system = architecture_of(library.description), system_of(library.description)
    is_native, is_on_linux = architecture == host_architecture(), host_system() in (LINUX, MUSL)
    if system is WASM:
        with library.as_file() as copy:
            yield Launch("Node", [node(), str(Path(__file__).with_name("runner.mjs"))], str(copy), descriptors(copy))
    elif system is WINDOWS and is_native and is_on_linux:
        command = [wine()]
        with temporary_file("runner.exe") as program, library.as_file() as copy:
            program.write_bytes(runner_program(architecture, system))
            shutil.copyfile(copy, program.with_name("model.dll"))
            settings = {name: value for name, value in _WINE_SETTINGS.items() if name not in os.environ}
            yield Launch("Wine", [*command, str(program)], "model.dll", environment=settings)
    elif is_on_linux and (system is LINUX or (system is MUSL and is_native)):
        name, command = ("qemu", emulator(architecture)) if system is LINUX else ("musl", [musl_loader()])
        with memory_file() as program, library.as_file() as copy:
            program.write_bytes(runner_program(architecture, system))
            yield Launch(name, [*command, str(program)], str(copy), descriptors(program, copy))
    else:
        raise LibraryError(f"the library is for {system.title} on {architecture}, which this machine cannot run")


def emulator(architecture: str) -> list[str]:
    """The words that run a program for Linux on `architecture`, when put before it."""
    if architecture not in _SYSROOTS:
        raise LibraryError(f"the library is for {architecture}, which this opsetc cannot run")
    debian_name, loader = _SYSROOTS[architecture]
    qemu = shutil.which(f"qemu-{architecture}") or shutil.which(f"qemu-{architecture}-static")
    root = os.environ.get("QEMU_LD_PREFIX", f"/usr/{architecture}-linux-gnu")
    if qemu and Path(root, loader).exists():
        return [qemu, "-L", root]
    missing = f"{Path(root, loader)} is missing" if qemu else f"qemu-{architecture} is not on the PATH"
    raise LibraryError(
        f"a library for {architecture} runs here only under qemu, and {missing}: install qemu-user and "
        f"libc6-{debian_name}-cross (apt), or qemu and a sysroot, with QEMU_LD_PREFIX set to it"
    )


def wine() -> str:
    """Debian's wine64 package puts nothing on the PATH."""
    if found := next(filter(None, map(shutil.which, ["wine64", "/usr/lib/wine/wine64", "wine"])), None):
        return found
    raise LibraryError("a library for Windows runs here only under Wine, which is missing: install wine64 (apt)")


def node() -> str:
    if found := shutil.which("node"):
        return found
    raise LibraryError("a library for WebAssembly runs here only in Node, which is not on the PATH: install nodejs")


def musl_loader() -> str:
    if not (loader := Path(f"/lib/ld-musl-{host_architecture()}.so.1")).exists():
        raise LibraryError(f"a library for musl runs here only with {loader}, which is missing: install musl (apt)")
    return str(loader)
