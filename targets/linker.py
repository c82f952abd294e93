"""Compiling C and linking libraries with the toolchain in the `ziglang` wheel."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from opsetc.errors import LibraryError, file_errors
from opsetc.targets.cpus import Cpu

OLDEST_GLIBC = "2.17"


def run_compiler(cpu: Cpu, arguments: Sequence[str], folder: Path, cached: bool = False) -> None:
    """Run `cc` in `folder`, for the baseline of the CPU's architecture, so that the result can check for features."""
    target = f"{cpu.triple}.{OLDEST_GLIBC}"
    run_tool(["cc", "-target", target, "-fPIC", "-g0", "-fno-sanitize=all", "-fno-addrsig", *arguments], folder, cached)


def compiled(cpu: Cpu, arguments: Sequence[str], cached: bool = False) -> bytes:
    """The object file, library or program that `cc` makes of C that ships with opsetc."""
    with file_errors(tempfile.gettempdir(), "write temporary files"), tempfile.TemporaryDirectory() as folder:
        run_compiler(cpu, ["-O2", *arguments, "-o", "result"], Path(folder), cached)
        return Path(folder, "result").read_bytes()


def run_tool(arguments: Sequence[str], folder: Path, cached: bool = False) -> None:
    """Run one of zig's tools, such as `ar`, in `folder`. What is the same for every model may be `cached`."""
    # A lasting cache would keep a copy of every model's weights, and reuse a stale `.incbin`.
    environment = os.environ | ({} if cached else {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")})
    if not os.access(Path.home(), os.W_OK):
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(folder / "cache"))
    command = [str(Path(ziglang.__file__).with_name("zig")), *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode:
        silence = f"zig ended with status {result.returncode}; memory or the disk of {folder} may be full"
        raise LibraryError(f"building the library failed: {result.stderr.strip()[-2000:] or silence}")


def link_shared(cpu: Cpu, objects: Sequence[str], exports: Sequence[str], soname: str, folder: Path) -> Path:
    (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
    options = ["-O2", "-s", "-shared", "-Wl,--version-script=exports", "-Xlinker", "-soname", "-Xlinker", soname]
    run_compiler(cpu, [*options, *objects, "-lm", "-lpthread", "-ldl", "-o", "library.so"], folder)
    return folder / "library.so"
