"""Compiling kernels with LLVM."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opsetc.files import memory_file
from opsetc.lowering.symbols import with_hidden_symbols
from opsetc.progress import tracked
from opsetc.targets import Cpu, usable_cores

KERNELS_A_MODULE = 8


def generate_code(functions: dict[str, Any], cpu: Cpu) -> Any:
    """An LLVM module of `functions`, which take raw pointers and need no TVM runtime.

    Templates have already laid out loops and vectors, so of TVM's passes only those run that code generation needs.
    Those that simplify must not: they reason about floats, and about integers that wrap, as if they were indices.
    """
    target = tvm.target.Target(cpu.llvm_options())
    attributes = {"calling_conv": 1, "tirx.noalias": True, "target": target}
    module = tvm.IRModule({name: f.with_attr({"global_symbol": name, **attributes}) for name, f in functions.items()})
    return tvm.get_global_func("target.build.llvm")(tirx.transform.UnrollLoop()(module), target)


def write_objects(functions: dict[str, Any], cpu: Cpu, folder: Path, batch: int = KERNELS_A_MODULE) -> list[Path]:
    """Object files for `functions`. LLVM runs without the GIL, so the cores share the batches."""
    items = list(functions.items())

    def write(first: int) -> Path:
        path = folder / f"{items[first][0]}.o"
        module = generate_code(dict(items[first : first + batch]), cpu)
        with memory_file() as draft:  # LLVM ends the process if it meets a full disk
            module.write_to_file(str(draft), "o")
            path.write_bytes(with_hidden_symbols(draft.read_bytes(), cpu.system))
        return path

    with ThreadPoolExecutor(usable_cores()) as pool:
        firsts = range(0, len(items), batch)
        return list(tracked(pool.map(write, firsts), "generating code", len(firsts)))


def name_by_content(function: Any) -> str:
    return f"opsetc_code_{tvm_ffi.structural_hash(function) % 2**64:016x}"


def kept_objects(functions: dict[str, Any], cpu: Cpu, folder: Path, kept: Path) -> list[Path]:
    """For functions that are named by their content. Only those that are not yet in the folder `kept` are compiled.

    They are written in `folder` first, since several builds share the other, and one may be killed.
    """
    missing = {name: function for name, function in functions.items() if not (kept / f"{name}.o").exists()}
    for path in write_objects(missing, cpu, folder, batch=1):
        path.replace(kept / path.name)
    return [kept / f"{name}.o" for name in functions]
