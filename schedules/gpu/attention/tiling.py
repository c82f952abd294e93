"""The sizes of the tiles for many queries, and how the cost model picks them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from opsetc.graph import Dim, dims
from opsetc.schedules.gpu.attention.operands import Operands
from opsetc.schedules.gpu.attention.panels import Panel
from opsetc.schedules.gpu.code import QUAD, WARP
from opsetc.schedules.gpu.costs import Work, cycles_of, resident_blocks, streaming
from opsetc.schedules.gpu.tensor_tile import MMA_DEPTH
from opsetc.schedules.long_products import may_be_long
from opsetc.schedules.typical_sizes import typical

MOST_THREADS = 128  # smaller blocks wait less at their barriers, and shared memory has no room for more queries
THREAD_REGISTERS = 255
DEEPEST = 128  # slice of the depth
SHORTEST_PIECE, MOST_PIECES = 256, 32  # of the keys, where a few tiles of queries would leave cores idle
SOFTMAX_INSTRUCTIONS = 12  # for one score


@dataclass(frozen=True)
class Tiling:
    dtype: str  # of the operands of the products
    lines: int  # of a block
    keys: int  # in one step of the softmax
    columns: int  # of a block; if there are more, other blocks work out the same scores
    tall: int  # lines of a thread
    across: int  # threads that share them
    depth: int  # of a slice of the keys
    value_keys: int  # in a slice of the values
    keeps_queries: bool  # in shared memory; if not, each slice of the keys comes with one of them
    splits_keys: bool

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype != "float32"

    @property
    def threads(self) -> int:
        return self.lines // self.tall * self.across

    @property
    def wide(self) -> int:
        """A thread's scores for one query."""
        return self.keys // self.across

    @property
    def long(self) -> int:
        """And its sums."""
        return self.columns // self.across

    @property
    def weights_pitch(self) -> int:
        """With which the weights that a warp writes at once are in different banks."""
        return self.keys + self.across

    def panels(self, x: Operands) -> tuple[Panel, Panel, Panel]:
        """One slice each of the queries, the keys and the values."""
        return (
            Panel(x.queries, self.lines, self.depth, self.dtype),
            Panel(x.keys, self.keys, self.depth, self.dtype),
            Panel(x.values, self.value_keys, self.columns, self.dtype),
        )

    def slices(self, x: Operands) -> Dim:
        return dims.maximum(dims.ceildiv(x.depth, self.depth), 1)

    def buffer_words(self, x: Operands) -> int:
        """Of each of the two buffers through which the slices pass."""
        queries, keys, values = self.panels(x)
        return max(keys.words + queries.words * (not self.keeps_queries), values.words)

    def grid(self, x: Operands) -> tuple[Dim, Dim, Dim]:
        """The blocks of a group: tiles of lines, pieces of the keys, and parts of the columns."""
        tiles, parts = dims.ceildiv(x.lines, self.lines), dims.ceildiv(x.columns, self.columns)
        wanted = 2 * x.code.gpu.cores // dims.maximum(dims.product(x.groups) * tiles * parts, 1)
        pieces = dims.clamp(dims.minimum(wanted, x.length // SHORTEST_PIECE), 1, MOST_PIECES)
        return tiles, pieces if self.splits_keys else 1, parts

    def shared_bytes(self, x: Operands) -> int:
        kept = self.panels(x)[0].words * int(self.slices(x)) if self.keeps_queries else 0
        weights = 0 if self.on_tensor_cores else self.lines * self.weights_pitch
        # What a thread exchanges with others: about the limits, and without shuffles about each of its queries.
        exchanged = 3 * x.has_limits if x.code.gpu.warp > 1 else 10 * x.has_limits + 2 * self.tall
        return 4 * (kept + weights + 2 * self.buffer_words(x) + exchanged * self.threads)

    def registers(self, x: Operands) -> int:
        queries, keys, values = (panel.registers(self.threads) for panel in self.panels(x))
        operands = 2 * self.tall + 2 * QUAD if self.on_tensor_cores else QUAD * (self.tall + 2)
        scores = self.wide * (1 + may_be_long(x.depth))
        carried = max(keys + queries * (not self.keeps_queries), values)
        return self.tall * (scores + self.long + 2) + operands + carried

    def all_registers(self, x: Operands) -> int:
        """With the addresses that a GEMM would not need, and the operands that NVRTC reads early."""
        addresses = 2 * self.tall * bool(x.whole.bias) + 16 * (x.code.index_type == "int64")
        addresses += 16 * sum(not source.has_quads for source in (x.keys, x.values)) + 24 * (not self.keeps_queries)
        return self.registers(x) + addresses + (24 if self.on_tensor_cores else 40)

    def resident(self, x: Operands) -> int:
        return resident_blocks(x.code.gpu, self.threads, self.all_registers(x), self.shared_bytes(x))

    def work(self, x: Operands, sizes: _Sizes) -> list[Work]:
        tiles, parts = math.ceil(sizes.lines / self.lines), math.ceil(sizes.columns / self.columns)
        pieces = typical(self.grid(x)[1]) if self.splits_keys else 1
        blocks, rounds = sizes.groups * tiles * parts * pieces, math.ceil(sizes.length / (pieces * self.keys))
        key_slices, value_slices = math.ceil(sizes.depth / self.depth), self.keys // self.value_keys
        queries, keys, values = (panel.quads(self.threads) for panel in self.panels(x))
        fetches = key_slices * (keys + queries * (not self.keeps_queries)) + value_slices * values
        depth, scores, sums = key_slices * self.depth, self.tall * self.wide, self.tall * self.long
        softmax = SOFTMAX_INSTRUCTIONS * (scores + 3 * self.tall) + sums
        if self.on_tensor_cores:
            counts = {
                "multiply_adds": softmax,
                "matrix_products": (depth * scores + self.keys * sums) / (QUAD * MMA_DEPTH),
                "shared_reads": 4 * (depth * (8 * self.tall + self.keys) + self.keys * self.columns) / MMA_DEPTH**2,
            }
        else:
            counts = {
                "multiply_adds": softmax + depth * scores + self.keys * sums,
                "shared_reads": (depth * (self.tall + self.wide) + self.keys * (self.tall + self.long)) / QUAD,
            }
        steps, written = key_slices + value_slices, 4 * sizes.groups * sizes.lines * sizes.columns * pieces
        attending = Work(
            blocks,
            self.threads,
            registers=self.all_registers(x),
            results=sums,
            cache_bytes=blocks * rounds * fetches * self.threads * 4 * QUAD + written,
            memory_bytes=4 * sizes.groups * sizes.length * (sizes.depth + sizes.columns) + written,
            steps=rounds * steps,
            shared_bytes=self.shared_bytes(x),
            fetches=fetches / steps,
            **{name: count / steps for name, count in counts.items()},  # type: ignore[arg-type]
        )
        merging = streaming(written // (4 * QUAD * pieces) + 1, MOST_THREADS, 2 * pieces, QUAD, written)
        return [attending, merging] if pieces > 1 else [attending]


@dataclass(frozen=True)
class _Sizes:
    """To plan for."""

    groups: int
    lines: int
    length: int
    depth: int
    columns: int

    @classmethod
    def of(cls, x: Operands) -> _Sizes:
        return cls(*map(typical, (dims.product(x.groups), x.lines, x.length, x.depth, x.columns)))


def best_tiling(x: Operands) -> Tiling:
    sizes = _Sizes.of(x)
    return min(tilings(x), key=lambda tiling: cycles_of(tiling.work(x, sizes), x.code.gpu))


def tilings(x: Operands) -> Iterator[Tiling]:
    gpu = x.code.gpu
    most_registers = THREAD_REGISTERS - gpu.costs.spare_registers
    for tiling in _candidates(x, _Sizes.of(x)):
        has_registers = tiling.registers(x) <= gpu.data_registers and tiling.all_registers(x) <= most_registers
        if has_registers and tiling.shared_bytes(x) <= gpu.shared_bytes:
            yield tiling


def _candidates(x: Operands, sizes: _Sizes) -> Iterator[Tiling]:
    dtype = x.op.rounds_to or "float32"
    is_plain, most_threads = dtype == "float32", min(MOST_THREADS, x.code.gpu.most_threads)
    shapes = itertools.product((2, 4, 8), (4, 8, 16)) if is_plain else itertools.product((2, 4), (4,))
    depths = _even_parts(sizes.depth, 8 if is_plain else MMA_DEPTH, DEEPEST)
    splitting = [True] if not dims.is_static(x.length) else [False, True][: 1 + (sizes.length >= 2 * SHORTEST_PIECE)]
    for (tall, across), threads, keys in itertools.product(shapes, (WARP, 2 * WARP, 4 * WARP), (16, 32, 64)):
        lines, widest = threads // across * tall, across * min(x.code.gpu.data_registers // (2 * tall), 64)
        if threads > most_threads or lines < 8 or lines >= max(2 * sizes.lines, 32) or keys < 2 * across:
            continue
        for columns, depth in itertools.product(_even_parts(sizes.columns, QUAD * across, widest)[:2], depths):
            # The two kinds of slice take turns in the same buffers, so they should be of a size.
            alike = max(n for n in (8, 16, 32, 64) if n <= keys and (n == 8 or n * columns <= keys * depth * 1.25))
            for keeps_queries, splits_keys in itertools.product({dims.is_static(x.depth), False}, splitting):
                value_keys = alike if is_plain else keys
                yield Tiling(dtype, lines, keys, columns, tall, across, depth, value_keys, keeps_queries, splits_keys)


def _even_parts(size: int, grain: int, most: int) -> list[int]:
    """Multiples of `grain` that cover `size` in parts with little left over, the largest first."""
    fewest = math.ceil(size / max(most // grain * grain, grain))
    counts = [fewest * n for n in (1, 2, 3, 4, 5, 8)]
    return sorted({math.ceil(size / (count * grain)) * grain for count in counts}, reverse=True)
