"""The object file of the weights. It is written round them, since an assembler would hold them all in memory twice."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opsetc.lowering.memory import ALIGNMENT, Weights
from opsetc.runtime.elf import ELF_MAGIC

# From the ELF specification and the x86-64 ABI.
_HEADER, _SECTION, _SYMBOL = map(struct.Struct, ("<6sB9xHHI16xQ4xH4xHHH", "<IIQ8xQQIIQQ", "<IBBHQQ"))
_MACHINES = {"x86_64": 62, "aarch64": 183}
_EV_CURRENT, _ET_REL = 1, 1
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_STRTAB = 1, 2, 3
_SHF_ALLOC, _SHF_X86_64_LARGE = 2, 0x10000000
_GLOBAL_OBJECT, _STV_HIDDEN = 0x11, 2

_NAMES = b"\0.lrodata\0.symtab\0.strtab\0opsetc_weights\0"
_DATA_SECTION, _NAMES_SECTION = 1, 3


@contextmanager
def weights_object(path: Path, architecture: str) -> Iterator[Weights]:
    """What is added to the weights becomes the symbol `opsetc_weights`, in the section for large data."""
    with path.open("wb") as file:
        file.seek(_HEADER.size)
        yield (weights := Weights(file))

        size, name = weights.size + ALIGNMENT, _NAMES.index  # a linker may drop an empty section
        symbol = _SYMBOL.pack(name(b"opsetc_weights"), _GLOBAL_OBJECT, _STV_HIDDEN, _DATA_SECTION, 0, size)
        symbols, symbols_at = bytes(_SYMBOL.size) + symbol, _HEADER.size + size
        names_at, flags = symbols_at + len(symbols), _SHF_ALLOC | _SHF_X86_64_LARGE * (architecture == "x86_64")
        sections = [
            bytes(_SECTION.size),
            _SECTION.pack(name(b".lrodata"), _SHT_PROGBITS, flags, _HEADER.size, size, 0, 0, ALIGNMENT, 0),
            _SECTION.pack(
                name(b".symtab"), _SHT_SYMTAB, 0, symbols_at, len(symbols), _NAMES_SECTION, 1, 8, len(symbol)
            ),
            _SECTION.pack(name(b".strtab"), _SHT_STRTAB, 0, names_at, len(_NAMES), 0, 0, 1, 0),
        ]
        file.write(bytes(ALIGNMENT) + symbols + _NAMES.ljust(ALIGNMENT, b"\0"))
        table = (file.tell(), _HEADER.size, _SECTION.size, len(sections), _NAMES_SECTION)
        file.writelines(sections)
        file.seek(0)
        file.write(_HEADER.pack(ELF_MAGIC, _EV_CURRENT, _ET_REL, _MACHINES[architecture], _EV_CURRENT, *table))
