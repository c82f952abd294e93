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
_COFF_SYMBOL_BYTES, _MACH_O_SYMBOL_BYTES = 18, 16
_DEFINED_GLOBAL, _PRIVATE_EXTERNAL = 0x0F, 0x10  # of a Mach-O symbol's type


def with_hidden_symbols(kernels: bytes, system: System) -> bytes:
    """TVM marks every function for export."""
    image = bytearray(kernels)
    if system.object_format == "coff":
        for directives in (x for x in sections(image) if x.name == b".drectve"):
            image[directives.start : directives.start + directives.size] = b" " * directives.size
    elif system.object_format == "mach-o":
        first, count, _, _ = _mach_o_table(image)
        for at in range(first + 4, first + count * _MACH_O_SYMBOL_BYTES, _MACH_O_SYMBOL_BYTES):
            image[at] |= _PRIVATE_EXTERNAL * (image[at] == _DEFINED_GLOBAL)
    return bytes(image)


def rename_internals(image: mmap.mmap, exports: Sequence[str]) -> None:
    """Replace the prefix of the runtime's and the kernels' symbols by one as long, which depends on `exports`."""
    if is_mach_o := image[:4] == MACH_O_MAGIC:
        _, _, start, size = _mach_o_table(image)
    else:
        first, count = struct.unpack_from("<II", image, 8)
        start = first + count * _COFF_SYMBOL_BYTES + 4
        size = struct.unpack_from("<I", image, start - 4)[0] - 4
    tag = b"o" + base64.b32encode(hashlib.sha256(exports[0].encode()).digest())[: len(_INTERNAL) - 1]
    kept = {b"_" * is_mach_o + name.encode() for name in exports}
    image[start : start + size] = re.sub(
        rb"[^\0]+", lambda x: x[0] if x[0] in kept else x[0].replace(_INTERNAL, tag), image[start : start + size]
    )


def _mach_o_table(image: Image) -> tuple[int, ...]:
    """Where the symbols are and how many, and where their names are and how many bytes."""
    return struct.unpack_from("<4I", image, next(at for kind, at in load_commands(image) if kind == LC_SYMTAB) + 8)
