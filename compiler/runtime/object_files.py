"""The sections of a shared library, or of the first object in a static library, in each object format."""

import mmap
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
MACH_O_MAGIC = b"\xcf\xfa\xed\xfe"  # likewise
PE_MAGIC = b"MZ"
WASM_MAGIC = b"\0asm"
ARCHIVE_MAGIC = b"!<arch>\n"
LIBRARY_MAGICS = (ELF_MAGIC, MACH_O_MAGIC, PE_MAGIC, WASM_MAGIC, ARCHIVE_MAGIC)
LC_SYMTAB, LC_SEGMENT_64 = 0x2, 0x19

_MEMBER_HEADER = struct.Struct("16s32x10s2x")
_INDEX_NAMES = (b"/ ", b"// ", b"/<ECSYMBOLS>", b"__.SYMDEF")

Image = mmap.mmap | bytes | bytearray


class Section(NamedTuple):
    name: bytes
    kind: int
    start: int  # in the file, as is `header`
    size: int
    header: int


def first_member(archive: Image) -> int:
    """Where the first object starts: after the indexes of symbols and of names."""
    at = len(ARCHIVE_MAGIC)
    while True:
        name, size = _MEMBER_HEADER.unpack_from(archive, at)
        start = at = at + _MEMBER_HEADER.size
        if name.startswith(b"#1/"):  # BSD's form, in which the name follows the header
            start += int(name[3:])
            name = archive[at:start]
        if not name.startswith(_INDEX_NAMES):
            return start
        at += abs(int(size)) + int(size) % 2


def sections(image: Image, origin: int = 0) -> list[Section]:
    magic = bytes(image[origin : origin + len(ELF_MAGIC)])
    return list(next((read for x, read in _READERS if magic.startswith(x)), _coff_sections)(image, origin))


def _elf_sections(image: Image, origin: int) -> Iterator[Section]:
    table, entry_size, count, names = struct.unpack_from("<Q10xHHH", image, origin + 40)
    headers = [origin + table + i * entry_size for i in range(count)]
    rows = [struct.unpack_from("<II16xQQ24x", image, header) for header in headers]
    for (name, kind, start, size), at in zip(rows, headers):
        text = origin + rows[names][2] + name
        yield Section(bytes(image[text : image.find(b"\0", text)]), kind, origin + start, size, at)


def load_commands(image: Image, origin: int = 0) -> Iterator[tuple[int, int]]:
    """(kind, position) of each, in a Mach-O file."""
    at = origin + 32
    for _ in range(struct.unpack_from("<I", image, origin + 16)[0]):
        kind, size = struct.unpack_from("<II", image, at)
        yield kind, at
        at += max(size, 8)


def _mach_o_sections(image: Image, origin: int) -> Iterator[Section]:
    for segment in (at for kind, at in load_commands(image, origin) if kind == LC_SEGMENT_64):
        for i in range(struct.unpack_from("<I", image, segment + 64)[0]):
            name, size, start, flags = struct.unpack_from("<16s24xQI12xI", image, at := segment + 72 + 80 * i)
            yield Section(name.rstrip(b"\0"), flags, origin + start, size, at)


def _pe_sections(image: Image, origin: int) -> Iterator[Section]:
    return _coff_sections(image, origin, struct.unpack_from("<I", image, origin + 0x3C)[0] + len(b"PE\0\0"))


def _coff_sections(image: Image, origin: int, header: int = 0) -> Iterator[Section]:
    count, optional_size = struct.unpack_from("<2xH12xH", image, origin + header)
    for i in range(count):
        at = origin + header + 20 + optional_size + 40 * i
        name, size, start, flags = struct.unpack_from("<8s8xII12xI", image, at)
        yield Section(name.rstrip(b"\0"), flags, origin + start, size, at)


def _wasm_sections(image: Image, origin: int) -> Iterator[Section]:
    """Only custom sections, of kind 0, have names."""
    at = origin + 8
    while at < len(image):
        size, body = _leb128(image, at + 1)
        length, name = (0, body) if image[at] else _leb128(image, body)
        if (end := body + size) > len(image):
            raise ValueError("a section is cut short")
        yield Section(bytes(image[name : name + length]), image[at], name + length, end - name - length, at)
        at = end


def _leb128(image: Image, at: int) -> tuple[int, int]:
    """A number of up to 32 bits, and where it ends."""
    length = 1 + [byte < 128 for byte in image[at : at + 5]].index(True)
    return sum((image[at + i] & 127) << 7 * i for i in range(length)), at + length


# An object for Windows has no magic.
_READERS: tuple[tuple[bytes, Callable[[Image, int], Iterator[Section]]], ...] = (
    (ELF_MAGIC, _elf_sections),
    (MACH_O_MAGIC, _mach_o_sections),
    (PE_MAGIC, _pe_sections),
    (WASM_MAGIC, _wasm_sections),
)
