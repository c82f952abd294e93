"""The object file of the weights."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from opsetc.errors import ModelError
from opsetc.lowering.memory import ALIGNMENT, Weights
from opsetc.runtime.object_files import ELF_MAGIC
from opsetc.targets import Cpu
from opsetc.targets.linker import run_compiler
from opsetc.targets.systems import System

# From the ELF specification and the x86-64 ABI.
_HEADER, _SECTION, _SYMBOL = map(struct.Struct, ("<6sB9xHHI16xQ4xH4xHHH", "<IIQ8xQQIIQQ", "<IBBHQQ"))
_MACHINES = {"x86_64": 62, "aarch64": 183}
_EV_CURRENT, _ET_REL = 1, 1
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_STRTAB = 1, 2, 3
_SHF_ALLOC, _SHF_X86_64_LARGE = 2, 0x10000000
_GLOBAL_OBJECT, _STV_HIDDEN = 0x11, 2

_NAMES = b"\0.lrodata\0.symtab\0.strtab\0opsetc_weights\0"
_DATA_SECTION, _NAMES_SECTION = 1, 3


# The directives that start the symbol `opsetc_weights`, by object format.
_OPENINGS = {
    "coff": '.section .rdata,"dr"\n.globl opsetc_weights\n.balign {}\nopsetc_weights:',
    "mach-o": ".const\n.private_extern _opsetc_weights\n.balign {}\n_opsetc_weights:",
}


def weights_object(path: Path, cpu: Cpu) -> AbstractContextManager[Weights]:
    """What is added to the weights becomes the symbol `opsetc_weights`. For WebAssembly, it is the whole file."""
    if cpu.system.object_format == "wasm":
        return _plain_file(path, cpu.system)
    return _elf_object(path, cpu.architecture) if cpu.system.object_format == "elf" else _assembled_object(path, cpu)


@contextmanager
def _plain_file(path: Path, system: System) -> Iterator[Weights]:
    with path.open("wb") as file:
        yield (weights := Weights(file))
        file.write(bytes(ALIGNMENT))  # a linker may drop an empty section
    if weights.size > system.most_weight_bytes:
        sizes = (
            f"{weights.size / 1e9:.2f} GB, but a library for {system.title} holds {system.most_weight_bytes / 1e9:.2f}"
        )
        raise ModelError(f"the weights take {sizes}; `quantize` can make them smaller")


@contextmanager
def _assembled_object(path: Path, cpu: Cpu) -> Iterator[Weights]:
    data, source, system = path.with_suffix(".bin"), path.with_suffix(".s"), cpu.system
    with _plain_file(data, system) as weights:
        yield weights
    source.write_text(f'{_OPENINGS[system.object_format].format(ALIGNMENT)}\n.incbin "{data.name}"\n')
    run_compiler(cpu, ["-c", source.name, "-o", path.name], path.parent)
    data.unlink()


@contextmanager
def _elf_object(path: Path, architecture: str) -> Iterator[Weights]:
    """In the section for large data. It is written round them, since an assembler holds them all in memory twice."""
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
