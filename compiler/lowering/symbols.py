"""Keeping a library's own symbols to itself in COFF and Mach-O, where the linker cannot be told to."""

import base64
import hashlib
import mmap
import re
import struct
from collections.abc import Sequence

from opsetc.runtime.object_files import LC_SYMTAB, MACH_O_MAGIC, Image, load_commands, sections
from opsetc.targets.systems import System

_INTERNAL = b"opsetc_"
_ROUNDING_HELPER = b"__truncdfhf2"  # the runtime's one function whose name LLVM dictates
_COFF_SYMBOL = struct.Struct("<8sIhHBB")  # name, value, section, type, class, and the records that follow as its own
_STATIC, _WEAK_EXTERNAL, _ABSOLUTE = 3, 105, -1  # two classes, and a section
_MACH_O_SYMBOL_BYTES = 16
_DEFINED_GLOBAL, _PRIVATE_EXTERNAL = 0x0F, 0x10  # of a Mach-O symbol's type


def with_hidden_symbols(kernels: bytes, system: System) -> bytes:
    """TVM marks every function for export."""
    image = bytearray(kernels)
    if system.object_format == "coff":
        for directives in (x for x in sections(image) if x.name == b".drectve"):
            image[directives.start : directives.start + directives.size] = b" " * directives.size
        _keep_coff_helpers_local(image)
    elif system.object_format == "mach-o":
        first, count, _, _ = _mach_o_table(image)
        for at in range(first + 4, first + count * _MACH_O_SYMBOL_BYTES, _MACH_O_SYMBOL_BYTES):
            image[at] |= _PRIVATE_EXTERNAL * (image[at] == _DEFINED_GLOBAL)
    return bytes(image)


def _keep_coff_helpers_local(image: bytearray) -> None:
    """Each object has weak copies of TVM's helpers, which MSVC refuses, and names `_fltused`, which MinGW lacks."""
    first, count = struct.unpack_from("<II", image, 8)
    at, size = first, _COFF_SYMBOL.size
    while at < first + count * size:
        name, _, _, _, kind, records = _COFF_SYMBOL.unpack_from(image, at)
        if kind == _WEAK_EXTERNAL:  # its record points at the definition
            defined = first + size * struct.unpack_from("<I", image, at + size)[0]
            own_name, *place, _, own_records = _COFF_SYMBOL.unpack_from(image, defined)
            _COFF_SYMBOL.pack_into(image, defined, own_name, *place, _STATIC, own_records)
            _COFF_SYMBOL.pack_into(image, at, name, *place, _STATIC, 0)
        if kind == _WEAK_EXTERNAL or name == b"_fltused":
            _COFF_SYMBOL.pack_into(image, at + size * records, b"unused", 0, _ABSOLUTE, 0, _STATIC, 0)
        at += size * (1 + records)


def rename_internals(image: mmap.mmap, exports: Sequence[str]) -> None:
    """Replace the prefix of the runtime's and the kernels' symbols by one as long, which depends on `exports`."""
    if is_mach_o := image[:4] == MACH_O_MAGIC:
        _, _, start, size = _mach_o_table(image)
    else:
        first, count = struct.unpack_from("<II", image, 8)
        start = first + count * _COFF_SYMBOL.size + 4
        size = struct.unpack_from("<I", image, start - 4)[0] - 4
    tag = b"o" + base64.b32encode(hashlib.sha256(exports[0].encode()).digest())[: len(_INTERNAL) - 1]
    kept = {b"_" * is_mach_o + name.encode() for name in exports}

    def renamed(symbol: re.Match[bytes]) -> bytes:
        own = symbol[0].replace(_INTERNAL, tag).replace(_ROUNDING_HELPER, tag + _ROUNDING_HELPER[len(tag) :])
        return symbol[0] if symbol[0] in kept else own

    image[start : start + size] = re.sub(rb"[^\0]+", renamed, image[start : start + size])


def _mach_o_table(image: Image) -> tuple[int, ...]:
    """Where the symbols are and how many, and where their names are and how many bytes."""
    return struct.unpack_from("<4I", image, next(at for kind, at in load_commands(image) if kind == LC_SYMTAB) + 8)
