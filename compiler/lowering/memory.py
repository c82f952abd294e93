"""Where tensors live: the weights file, the arena for static sizes, and slots that grow for the others."""

from __future__ import annotations

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from opsetc.dtypes import Array

ALIGNMENT = 64  # a cache line, and the widest vector
LARGEST_COPY = 16 << 20


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Weights:
    """Appends constants to a file, in the order of their first use, and each content once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}
        self.size = 0

    def add(self, array: Array) -> int:
        if array.nbytes <= LARGEST_COPY:
            array = np.ascontiguousarray(array)
        hasher = hashlib.sha256()
        for piece in _pieces(array):
            hasher.update(piece)
        if (digest := hasher.digest()) not in self._offsets:
            self._offsets[digest] = self.size
            self._file.writelines(_pieces(array))
            self._file.write(bytes(aligned(array.nbytes) - array.nbytes))
            self.size += aligned(array.nbytes)
        return self._offsets[digest]


def _pieces(array: Array) -> Iterator[memoryview]:
    """The bytes of the elements in order, whatever the strides, with no copy of a large array as a whole."""
    if array.nbytes <= LARGEST_COPY:
        yield np.ascontiguousarray(array).reshape(-1).view("uint8").data
        return
    for half in np.array_split(array, 2) if len(array) > 1 else array:
        yield from _pieces(half)


@dataclass(frozen=True)
class Block:
    offset: int
    size: int


class Arena:
    """Plans offsets in the order of the run. Reusing the smallest hole that fits keeps the working set in cache."""

    def __init__(self) -> None:
        self.size = 0
        self._top = 0  # the end of the last block in use
        self._holes: list[tuple[int, int]] = []  # the gaps below that, as (size, offset), in order
        self._hole_ends: dict[int, int] = {}  # by start
        self._hole_starts: dict[int, int] = {}  # by end

    def take(self, size: int) -> Block:
        size = aligned(max(size, 1))
        best = bisect_left(self._holes, (size, 0))
        if best == len(self._holes):
            offset, self._top = self._top, self._top + size
            self.size = max(self.size, self._top)
        else:
            offset = self._holes[best][1]
            self._open_hole(offset + size, self._close_hole(offset))
        return Block(offset, size)

    def give_back(self, block: Block) -> None:
        start, end = block.offset, block.offset + block.size
        if start in self._hole_starts:
            start = self._hole_starts[start]
            self._close_hole(start)
        if end == self._top:
            self._top = start
        else:
            self._open_hole(start, self._close_hole(end) if end in self._hole_ends else end)

    def _open_hole(self, start: int, end: int) -> None:
        if start < end:
            insort(self._holes, (end - start, start))
            self._hole_ends[start], self._hole_starts[end] = end, start

    def _close_hole(self, start: int) -> int:
        """Returns where the hole ended."""
        end = self._hole_ends.pop(start)
        del self._hole_starts[end], self._holes[bisect_left(self._holes, (end - start, start))]
        return end


class Slots:
    """Numbers the buffers that grow at run time. Tensors whose lives do not overlap share one."""

    def __init__(self) -> None:
        self.count = 0
        self._free: list[int] = []

    def take(self) -> int:
        return self._free.pop() if self._free else self.take_for_good()

    def take_for_good(self) -> int:
        self.count += 1
        return self.count - 1

    def give_back(self, slot: int) -> None:
        self._free.append(slot)
