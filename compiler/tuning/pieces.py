"""Sending files that have much in common, as candidate libraries have their weights, with each part sent once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ROW_BYTES = 64  # the alignment of a library's constants: wherever one moves to, its rows stay the same
CUT_BITS = 8  # a piece ends where that many bits of a row's hash are zero: every 16 KB on average
SHORTEST, LONGEST = 4 << 10, 64 << 10  # bytes of a piece; a run of zeros has no cuts of its own
PACK_BYTES = 4 << 20  # so that one upload is short, even over a slow link

# In the shell: `assemble RECIPE FILE`, in the folder that holds the packs.
ASSEMBLE = """\
assemble() {
  while read -r pack start size; do
    tail -c "+$start" "$pack" 2>/dev/null | head -c "$size" || return
  done < "$1" > "$2"
}
"""


class Packer:
    """Remembers which pieces the other side has."""

    def __init__(self) -> None:
        self.packs: list[str] = []
        self.size = 0
        self._places: dict[bytes, tuple[str, int]] = {}

    def pack(self, path: Path, recipe_name: str) -> Iterator[tuple[str, bytearray]]:
        """The files to add, by name: packs of the pieces that are new, and last the recipe for `assemble`."""
        spans: list[tuple[str, int, int]] = []
        content = bytearray()
        for piece in _pieces(path):
            digest = hashlib.sha256(piece).digest()
            if digest not in self._places:
                if not content:
                    self.packs.append(f"{len(self.packs)}.pack")
                self._places[digest] = self.packs[-1], len(content)
                content += piece
                self.size += len(piece)
            pack, start = self._places[digest]
            end = start + len(piece)
            if spans and (spans[-1][0], spans[-1][2]) == (pack, start):
                start = spans.pop()[1]
            spans.append((pack, start, end))
            if len(content) >= PACK_BYTES:
                yield self.packs[-1], content
                content = bytearray()
        if content:
            yield self.packs[-1], content
        yield recipe_name, bytearray("".join(f"{pack} {a + 1} {b - a}\n" for pack, a, b in spans), "ascii")


def _pieces(path: Path) -> Iterator[memoryview]:
    """Cuts that depend on the content, and not on the offset, fall in the same places in two copies of a tensor."""
    data = np.memmap(path, "uint8", "r")
    rows = data[: data.size - data.size % ROW_BYTES].view("uint64").reshape(-1, ROW_BYTES // 8)
    hashes = rows @ (np.random.default_rng(0).integers(1 << 64, size=ROW_BYTES // 8, dtype="uint64") | 1)
    cuts = (np.flatnonzero((hashes >> 64 - CUT_BITS == 0) & (hashes != 0)) + 1) * ROW_BYTES
    start = 0
    for cut in [*cuts.tolist(), data.size]:
        if cut - start >= SHORTEST or cut == data.size:
            yield from (data.data[at : min(at + LONGEST, cut)] for at in range(start, cut, LONGEST))
            start = cut
