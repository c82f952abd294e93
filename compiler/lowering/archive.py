"""Static libraries: several of which can go into one program."""

from __future__ import annotations

import mmap
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opsetc.lowering.symbols import rename_internals
from opsetc.runtime.object_files import sections
from opsetc.targets.linker import run_tool
from opsetc.targets.systems import System

# From the ELF specification.
_SYMBOL = np.dtype([("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("place", "<u8", 2)])
_RELOCATION = np.dtype([("offset", "<u8"), ("kind", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SHT_SYMTAB, _SHT_RELA, _SHN_UNDEF = 2, 4, 0
_BINDING = 0xF0  # the bits of a symbol's `info` that are 0 if it is local
_SH_INFO = 44  # where a symbol table's header counts the local symbols


def link_static(system: System, objects: Sequence[str], exports: Sequence[str], prefix: str, folder: Path) -> Path:
    """The first of `objects` holds the description."""
    (folder / "members").mkdir()
    if system.object_format == "elf":
        members = [_joined(objects, exports, folder).rename(folder / "members" / f"{prefix}.o")]
    else:  # these formats have no partial link here, so what the objects share gets names of the model's own
        members = [folder / "members" / f"{prefix}_{i}.o" for i in range(len(objects))]
        for source, member in zip(objects, members):
            with shutil.copyfile(folder / source, member).open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
                rename_internals(image, exports)
    kind = {"elf": "gnu", "mach-o": "darwin", "coff": "coff"}[system.object_format]
    run_tool(["ar", f"--format={kind}", "rcsD", "library.a", *(f"members/{x.name}" for x in members)], folder)
    return folder / "library.a"


def _joined(objects: Sequence[str], exports: Sequence[str], folder: Path) -> Path:
    """One ELF object, in which only `exports` are global."""
    (folder / "strip.ld").write_text("SECTIONS { /DISCARD/ : { *(.debug_*) } }")  # a partial link ignores --strip-debug
    run_tool(["ld.lld", "--relocatable", "--force-group-allocation", "-T", "strip.ld", *objects, "-o", "all.o"], folder)
    with (folder / "all.o").open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        _make_local(image, exports)
    return folder / "all.o"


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
