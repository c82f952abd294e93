"""The sections of a shared library, or of the one object in a static library."""

import mmap
import struct
from typing import NamedTuple

ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
ARCHIVE_MAGIC = b"!<arch>\n"

_MEMBER_HEADER = struct.Struct("48x10s2x")


class Section(NamedTuple):
    name: bytes
    kind: int
    start: int  # in the file, as is `header`
    size: int
    header: int


def first_member(archive: mmap.mmap) -> int:
    """Where the first object starts: after the index of symbols."""
    (size,) = _MEMBER_HEADER.unpack_from(archive, len(ARCHIVE_MAGIC))
    return len(ARCHIVE_MAGIC) + 2 * _MEMBER_HEADER.size + int(size) + int(size) % 2


def sections(image: mmap.mmap, origin: int = 0) -> list[Section]:
    table, entry_size, count, names = struct.unpack_from("<Q10xHHH", image, origin + 40)
    headers = [origin + table + i * entry_size for i in range(count)]
    rows = [struct.unpack_from("<II16xQQ24x", image, header) for header in headers]

    def text(offset: int) -> bytes:
        start = origin + rows[names][2] + offset
        return image[start : image.find(b"\0", start)]

    return [Section(text(name), kind, origin + start, size, at) for (name, kind, start, size), at in zip(rows, headers)]
