"""Static libraries: one object, in which only the model's own functions are global."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opsetc.runtime.elf import sections
from opsetc.targets.linker import run_tool

# From the ELF specification.
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("place", "<u8", 2)])
_RELOCATION = np.dtype([("offset", "<u8"), ("kind", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SHT_SYMTAB, _SHT_RELA, _SHN_UNDEF = 2, 4, 0
_BINDING = 0xF0  # the bits of a symbol's `info` that are 0 if it is local
_SH_INFO = 44  # where a symbol table's header counts the local symbols


def link_static(objects: Sequence[str], exports: Sequence[str], member: str, folder: Path) -> Path:
    (folder / "strip.ld").write_text("SECTIONS { /DISCARD/ : { *(.debug_*) } }")  # a partial link ignores --strip-debug
    run_tool(["ld.lld", "--relocatable", "--force-group-allocation", "-T", "strip.ld", *objects, "-o", "all.o"], folder)
    with (folder / "all.o").open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        _make_local(image, exports)
    (folder / "member").mkdir()
    (folder / "all.o").rename(folder / "member" / member)
    run_tool(["ar", "--format=gnu", "rcsD", "library.a", f"member/{member}"], folder)
    return folder / "library.a"


def _make_local(image: mmap.mmap, exports: Sequence[str]) -> None:
    """What `objcopy --keep-global-symbols` does, which zig's cannot."""
    found = sections(image)
    table = next(x for x in found if x.kind == _SHT_SYMTAB)
    names = next(image[x.start : x.start + x.size] for x in found if x.name == b".strtab")
    symbols = np.frombuffer(image[table.start : table.start + table.size], _SYMBOL).copy()
    is_exported = [names[start : names.index(0, start)].decode() in exports for start in symbols["name"]]
    symbols["info"][(symbols["section"] != _SHN_UNDEF) & ~np.array(is_exported)] &= 0xFF ^ _BINDING

    # Local symbols must come first, and relocations name symbols by position.
    is_global = symbols["info"] & _BINDING != 0
    order = np.argsort(is_global, kind="stable")
    positions = np.argsort(order)
    image[table.start : table.start + table.size] = symbols[order].tobytes()
    struct.pack_into("<I", image, table.header + _SH_INFO, np.count_nonzero(~is_global))
    for section in (x for x in found if x.kind == _SHT_RELA):
        span = slice(section.start, section.start + section.size)
        relocations = np.frombuffer(image[span], _RELOCATION).copy()
        relocations["symbol"] = positions[relocations["symbol"]]
        image[span] = relocations.tobytes()
