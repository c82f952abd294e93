"""Compiling C and linking libraries with the toolchain in the `ziglang` wheel."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import ziglang

from opsetc.errors import LibraryError, file_errors
from opsetc.targets.cpus import Cpu
from opsetc.targets.systems import ANDROID, WASM

_INCLUDE = Path(ziglang.__file__).with_name("lib") / "libc" / "include"


def run_compiler(cpu: Cpu, arguments: Sequence[str], folder: Path, cached: bool = False) -> None:
    """Run `cc` in `folder`, for the baseline of the CPU's architecture, so that the result can check for features."""
    command = ["cc", "-target", f"{cpu.architecture}-{cpu.system.zig_target}"]
    if cpu.system is ANDROID:  # Android's own triple keeps to its ABI, which reserves a register
        folders = [_INCLUDE / f"{cpu.architecture}-{ANDROID.zig_target}", _INCLUDE / "generic-musl"]
        headers = [f"-isystem{x}" for x in (_INCLUDE.parents[1] / "include", *folders)]
        command = ["clang", "-target", cpu.triple, "-nostdinc", *headers, "-fno-stack-protector"]
        command += ["-mno-outline-atomics"] * (cpu.architecture == "aarch64")
    if cpu.system is WASM:  # the C library is linked as it is, since the threads call only its arithmetic
        command += ["-matomics"] * ("-c" in arguments)
    else:
        command.append("-fPIC")
    run_tool([*command, "-g0", "-fno-sanitize=all", "-fno-addrsig", *arguments], folder, cached)


def compiled(cpu: Cpu, arguments: Sequence[str], cached: bool = False) -> bytes:
    """The object file, library or program that `cc` makes of C that ships with opsetc."""
    with file_errors(tempfile.gettempdir(), "write temporary files"), tempfile.TemporaryDirectory() as folder:
        run_compiler(cpu, ["-O2", *arguments, "-o", "result"], Path(folder), cached)
        return Path(folder, "result").read_bytes()


def run_tool(arguments: Sequence[str], folder: Path, cached: bool = False) -> None:
    """Run one of zig's tools, such as `ar`, in `folder`. What is the same for every model may be `cached`."""
    # A lasting cache would keep a copy of every model's weights, and reuse a stale `.incbin`.
    environment = os.environ | ({} if cached else {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")})
    if not environment.get("ZIG_GLOBAL_CACHE_DIR"):
        environment["ZIG_GLOBAL_CACHE_DIR"] = str(_lasting_cache() or folder / "cache")
    command = [str(Path(ziglang.__file__).with_name("zig")), *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        silence = f"zig ended with status {result.returncode}; memory or the disk of {folder} may be full"
        raise LibraryError(f"building the library failed: {result.stderr.strip()[-2000:] or silence}")


def _lasting_cache() -> Path | None:
    """zig's usual one, if it can be written. zig itself gives up without $HOME, and a user may have no home at all."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zig")
    if not cache.is_absolute():
        return None
    with suppress(OSError):
        cache.parent.mkdir(exist_ok=True)
        cache.mkdir(exist_ok=True)
    return cache if os.access(cache, os.W_OK | os.X_OK) else None


def link_shared(cpu: Cpu, objects: Sequence[str], exports: Sequence[str], file_name: str, folder: Path) -> Path:
    """A library that exports only `exports`, and that programs will ask for by `file_name`."""
    system, options = cpu.system, ["-O2", "-s", "-shared"]
    result = folder / f"library{system.shared_suffix}"
    if system.object_format == "coff":
        (folder / "exports.def").write_text(_module_definition(exports))
        options.append("exports.def")
    elif system.object_format == "mach-o":  # zig signs for Apple silicon, where that is needed
        options += ["-Xlinker", "-install_name", "-Xlinker", f"@rpath/{file_name}", "-Wl,-headerpad_max_install_names"]
    else:
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
        if system is ANDROID:
            _link_for_android(
                [*objects, "--version-script=exports", "-soname", file_name, "-o", result.name], cpu, folder
            )
            return result
        options += ["-Wl,--version-script=exports", "-Xlinker", "-soname", "-Xlinker", file_name]
    run_compiler(cpu, [*options, *objects, *system.static_needs.split(), "-o", result.name], folder)
    return result


def _link_for_android(arguments: Sequence[str], cpu: Cpu, folder: Path) -> None:
    """Empty libraries stand in for Bionic's, which a library then needs by name."""
    (folder / "empty.c").write_text("")
    run_compiler(cpu, ["-c", "empty.c", "-o", "empty.o"], folder)
    for name in ("libc.so", "libm.so"):
        run_tool(["ld.lld", "-shared", "-soname", name, "empty.o", "-o", name], folder)
    layout = ["-z", "max-page-size=16384", "-z", "now", "-z", "noexecstack", "--hash-style=both", "--eh-frame-hdr"]
    run_tool(
        ["ld.lld", "-shared", "-s", "--gc-sections", "--build-id", *layout, *arguments, "libc.so", "libm.so"], folder
    )


def import_library(architecture: str, file_name: str, exports: Sequence[str]) -> bytes:
    """What a program for Windows links, to call the DLL of that name."""
    machine = {"x86_64": "i386:x86-64", "aarch64": "arm64"}[architecture]
    with file_errors(tempfile.gettempdir(), "write temporary files"), tempfile.TemporaryDirectory() as folder:
        Path(folder, "exports.def").write_text(_module_definition(exports))
        run_tool(["dlltool", "-m", machine, "-d", "exports.def", "-D", file_name, "-l", "result"], Path(folder))
        return Path(folder, "result").read_bytes()


def _module_definition(exports: Sequence[str]) -> str:
    return "\n".join(["EXPORTS", *exports, ""])
