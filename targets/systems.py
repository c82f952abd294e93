"""The systems that libraries are built for. Each has a header in `runtime/` for its threads, memory and clocks."""

import platform
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from opsetc.errors import Error


@dataclass(frozen=True)
class System:
    name: str
    title: str
    object_format: Literal["elf", "coff", "mach-o", "wasm"]
    triple: str  # LLVM's, after the architecture. It holds the oldest version that a library runs on.
    zig_target: str  # likewise, of the headers and libraries that `zig cc` takes
    shared_suffix: str
    static_suffixes: tuple[str, ...] = (".a",)
    static_needs: str = ""  # what a program must link beside a static library
    architectures: tuple[str, ...] = ("x86_64", "aarch64")
    most_weight_bytes: int = 1 << 40

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self.shared_suffix, *self.static_suffixes


LINUX = System("linux", "Linux", "elf", "linux-gnu", "linux-gnu.2.17", ".so", static_needs="-lm -lpthread -ldl")
MUSL = System("musl", "Linux with musl", "elf", "linux-musl", "linux-musl", ".so")
# zig has no headers for Bionic. Those of musl declare the few functions that the runtime calls in the same way.
ANDROID = System("android", "Android", "elf", "linux-android21", "linux-musl", ".so", static_needs="-lm")
_WITHIN_2_GB = (2 << 30) - (64 << 20)  # of an image, less room for the code
MACOS = System("macos", "macOS", "mach-o", "apple-macosx11.0", "macos.11.0", ".dylib", most_weight_bytes=_WITHIN_2_GB)
# Kernels call MSVC's stack probe, which MinGW can link too.
WINDOWS = System(
    "windows",
    "Windows",
    "coff",
    "pc-windows-msvc",
    "windows-gnu",
    ".dll",
    (".lib", ".a"),
    most_weight_bytes=_WITHIN_2_GB,
)
# It takes only arithmetic from WASI's C library, so a module imports nothing of WASI.
WASM = System("wasm", "WebAssembly", "wasm", "unknown-wasi", "wasi", ".wasm", (), "", ("wasm32",), _WITHIN_2_GB)
SYSTEMS = {system.name: system for system in (LINUX, MUSL, ANDROID, MACOS, WINDOWS, WASM)}

# Suffixes that promise something that no system's library is.
_OTHER_FORMATS = {
    **dict.fromkeys([".pyd", ".exe"], "another kind of file for Windows"),
    **dict.fromkeys([".bundle", ".framework", ".xcframework", ".jnilib", ".tbd"], "another kind of file for macOS"),
    ".wat": "WebAssembly as text",
    **dict.fromkeys([".js", ".mjs"], "JavaScript"),
    **dict.fromkeys([".o", ".obj"], "an object file"),
}


def find_system(name: str) -> System:
    if name not in SYSTEMS:
        raise Error(f"unknown system {name!r}: use {', '.join(SYSTEMS)}")
    return SYSTEMS[name]


@cache
def host_system() -> System:
    if other := {"darwin": MACOS, "win32": WINDOWS, "android": ANDROID}.get(sys.platform):
        return other
    return MUSL if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "") else LINUX


@cache
def host_architecture() -> str:
    """As Linux spells it."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def system_for(path: Path) -> System:
    """The one that a library's suffix means. If it suits this machine's, or means nothing, it is that one."""
    return next((x for x in (host_system(), *SYSTEMS.values()) if path.suffix.lower() in x.suffixes), host_system())


def check_library_name(path: Path, system: System) -> None:
    suffix = path.suffix.lower()
    if suffix == ".h" or not path.name:
        raise Error(f"{path}: give the library a name such as net{system.shared_suffix}")
    others = (f"a library for {x.title}" for x in SYSTEMS.values() if suffix in x.suffixes)
    if suffix not in system.suffixes and (promised := next(others, _OTHER_FORMATS.get(suffix))):
        names = " or ".join(system.suffixes)
        raise Error(
            f"{path}: {path.suffix} means {promised}, but this is a library for {system.title}: name it {names}"
        )
