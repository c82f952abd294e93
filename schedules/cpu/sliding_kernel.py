"""The loops of depthwise convolution, small groups and pooling.

A register tile is one vector of channels, for a run of outputs along the last axis, on a few lines. A small block of
channels can go through a whole strip of lines before the next, so that shared lines stay in the L1 cache.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from opsetc.dtypes import BYTES, Array, item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.windows import Window, windows_of
from opsetc.relay_ops.kernel import Expr, Tensor, Variable, const, lift, unravel
from opsetc.relay_ops.kernel.fold import combine, identity
from opsetc.relay_ops.kernel.summation import BLOCK, BlockedSum
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot
from opsetc.schedules.cpu.instructions import multiply
from opsetc.schedules.cpu.loops import smaller, vectors
from opsetc.schedules.cpu.register_tile import hidden_count, micro_kernel_for
from opsetc.schedules.site import Site
from opsetc.schedules.sliding_windows import blocked_taps, group_shape, taps_by_outputs
from opsetc.schedules.typical_sizes import typical
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

MOST_UNROLLED_TAPS = 9
MOST_UNROLLED_STEPS = 24  # taps times the inputs of a group
TAPS_A_TRIP = 4  # of the loop over a longer window
MOST_SHARED_INPUTS = 4  # of a group, for which a vector that is loaded may stay in its register
LONGEST_TESTED_RUN = 8  # with a branch for each input and output, longer ones take long to compile
MOST_EDGE_RUNS = 3  # runs that touch a static border get code of their own, with the tests resolved

Weights: TypeAlias = Callable[[int], list[Expr]]  # loads those of some taps along a line, for one input of a group
Taker: TypeAlias = tuple[list[Variable], Weights]  # a line of a tile's sums, and what it multiplies a line of inputs by


def lane_kernel(dtype: str, cpu: Cpu) -> MicroKernel:
    """Each lane takes one product. Where no instruction for integers does that, bytes are quickest as f32."""
    own = micro_kernel_for(cpu, "int16" if dtype in BYTES else dtype)
    return own if own.depth == 1 else micro_kernel_for(cpu, "float32")


def taps_at_once(axis: Window, inputs: int) -> int:
    """How many taps along a line share the loads of their inputs, for groups of that many inputs."""
    most = min(MOST_UNROLLED_TAPS, MOST_UNROLLED_STEPS // inputs)
    return axis.kernel if axis.kernel <= most else min(most, TAPS_A_TRIP)


def uses_of(axis: Window, outputs: int, taps: int, spacing: int = 1) -> dict[int, list[tuple[int, int]]]:
    """For each input, by its distance from the first: the (output, tap) that take it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for i, k in np.ndindex(outputs, taps):
        uses.setdefault(i * spacing * axis.stride + k * axis.dilation, []).append((i, k))
    return dict(sorted(uses.items()))


def _interior(axis: Window) -> tuple[Dim, Dim]:
    """The range of the windows that lie wholly inside the input."""
    first = dims.clamp(dims.ceildiv(axis.before, axis.stride), 0, axis.count)
    return first, dims.clamp((axis.size + axis.before - axis.span) // axis.stride + 1, first, axis.count)


@dataclass(frozen=True)
class Vectors:
    """How vectors cover the outputs.

    Where a pixel has too few channels to fill one, it runs on along the line. It may end within a pixel, which the next
    vector then computes again. Otherwise the last vector of a pixel moves back, over channels that are done already.
    """

    channels: int
    lanes: int

    @classmethod
    def of(cls, cpu: Cpu, dtype: str, channels: int, outputs: int, axis: Window) -> Self:
        """`outputs` are those of one group."""
        lanes, (first, end) = 4 * cpu.lanes // item_size(dtype), _interior(axis)
        if 2 * channels <= lanes and typical(end - first) > lanes // channels:
            return cls(channels, lanes)
        return cls(channels, min(max(lanes // outputs, 1) * outputs, channels))

    @property
    def count(self) -> int:
        """In one pixel."""
        return -(-self.channels // self.lanes)

    @property
    def pixels(self) -> int:
        """The whole ones in a vector."""
        return max(self.lanes // self.channels, 1)

    def inside(self, axis: Window) -> tuple[Dim, Dim]:
        """The range of the outputs that whole vectors can cover with no tests."""
        first, end = _interior(axis)
        return first, end - (self.pixels > 1 and self.lanes % self.channels != 0)

    def along(self, axis: Window) -> int:
        """The vectors that runs have to share in a line."""
        first, end = self.inside(axis)
        return typical(axis.count) if self.pixels == 1 else max(typical(end - first) // self.pixels, 1)


class Run(NamedTuple):
    start: Int
    length: int  # in vectors
    is_guarded: bool  # it may cross a border, so its vectors keep to one pixel

    @property
    def is_tested(self) -> bool:
        """Whether it finds the border only at run time."""
        return self.is_guarded and not isinstance(self.start, int)


class Channels(NamedTuple):
    number: Int  # of the vector in a pixel
    first: Int
    lanes: int


class SlidingKernel:
    def __init__(self, site: Site, run: int, lines: int, block: int, ring: int | None) -> None:
        """If the input is a line buffer, it wraps round after `ring` lines."""
        self.site, self.code, self.run, self.lines, self.ring = site, site.code, run, lines, ring
        axes, x, shape = windows_of(site.anchor), site.tensor(site.anchor.inputs[0]), site.anchor.outputs[0].shape
        if len(axes) == 1:  # as an image of one line
            axes, x, shape = [Window(1, 1), *axes], x.view([x.shape[0], 1, *x.shape[1:]]), (shape[0], 1, *shape[1:])
        (*self.outer, self.down, self.axis), self.x, self.shape = axes, x, shape
        self.outputs, self.inputs = group_shape(site.anchor)
        self.taps = taps_at_once(self.axis, self.inputs)
        if isinstance(site.op, Pool):
            self.kind, self.dtype, self.sum_type, self.zero_point = site.op.kind, x.dtype, x.dtype, 0
        else:
            self.micro_kernel, self.kind, self.zero_point = lane_kernel(x.dtype, site.cpu), "sum", site.op.pad_value
            self.dtype, self.sum_type = self.micro_kernel.left, self.micro_kernel.sums
        channels = shape[-1] if isinstance(shape[-1], int) else 4 * site.cpu.lanes
        self.vectors = Vectors.of(site.cpu, self.dtype, channels, self.outputs, self.axis)
        self.weights = None if isinstance(site.op, Pool) else self._packed_weights()
        self._ones = self.code.table(np.ones(self.inputs, "int32"))
        self._block = min(block or self.vectors.count, self.vectors.count)
        self.blocks = -(-self.vectors.count // self._block) if isinstance(shape[-1], int) else 1

    def _packed_weights(self) -> Tensor:
        """As [vectors of a pixel, *kernel, inputs of a group, lanes]."""
        channels, lanes, dtype = self.vectors.channels, self.vectors.lanes, self.dtype
        firsts = np.minimum(np.arange(self.vectors.count) * lanes, max(channels - lanes, 0))
        columns = (firsts[:, None] + np.arange(lanes)) % channels

        def pack(weights: Array) -> Array:
            return np.moveaxis(taps_by_outputs(weights)[..., columns], 2, 0).astype(dtype)

        shape = [len(firsts), *(axis.kernel for axis in (*self.outer, self.down, self.axis)), self.inputs, lanes]
        code, source = self.code, self.site.tensor(weights := self.site.anchor.inputs[1])
        if weights.foldable:
            return code.packed(shape, dtype, pack, source)
        packed, places, taps = code.temporary(shape, dtype), code.table(columns), dims.product(source.shape[3:])
        target, source = (
            packed.view([len(firsts), taps, self.inputs, lanes]),
            source.view([channels, self.inputs, taps]),
        )
        for vector in code.parallel(len(firsts)):
            for tap, i, lane in code.grid(*target.shape[1:]):
                target[vector, tap, i, lane] = source[places[vector, lane], i, tap]
        return packed

    def strip(
        self, index: Sequence[Int], first: Int, count: Int, most: int, block: Int, part: tuple[Int, Int] | None = None
    ) -> None:
        """One block of the channels of `count` lines from `first` on, at `index` of the axes before them.

        `count` is at most `most`. If `part` is given, the other outputs of each line may be left out.
        """
        code = self.code
        is_whole = isinstance(count, int) and count % self.lines == 0
        end = None if is_whole else code.index(first + count)
        for step in code.loop(-(-most // self.lines)):
            line = code.index(first + step * self.lines)
            with nullcontext() if end is None else code.when(lift(line < end)):
                for run in self._runs(part):
                    for channels in self._channels(block, run):
                        if self.lines > 1 and not run.is_tested:  # runs with tests are few, and their code is long
                            self._tile_of_lines(index, line, end, run, channels)
                            continue
                        lines = self.lines if end is None or self.lines == 1 else smaller(end - line, self.lines)
                        for i in code.loop(lines):
                            self._tile_of_one_line([*index, line + i], run, channels)

    def _runs(self, part: tuple[Int, Int] | None) -> Iterator[Run]:
        code, axis, run, pixels = self.code, self.axis, self.run, self.vectors.pixels
        inner, outer = self.vectors.inside(axis)
        is_static = dims.is_static(inner, outer, axis.before, axis.size)
        if part is None and is_static and self.taps == axis.kernel and pixels == 1:
            starts = range(0, int(axis.count), run)
            low, high = -(-int(inner) // run), int(outer) // run
            plain = starts[low:high]
            if len(starts) - len(plain) <= MOST_EDGE_RUNS:
                for start in (*starts[:low], *plain[:1], *starts[max(low, high) :]):
                    if start not in plain:
                        yield Run(start, min(run, int(axis.count) - start), is_guarded=True)
                    else:
                        yield from (Run(code.index(i * run + start), run, False) for i in code.loop(len(plain)))
                return
        first, end = part or (0, axis.count)
        length, position = run * pixels, code.variable(first, "int64")
        edge = min(run if pixels == 1 else max(typical(inner), typical(axis.count - outer)), run, LONGEST_TESTED_RUN)
        with code.repeat_while(position < end, trips=-(-typical(axis.count) // length)):
            here = code.let(position)
            # Vectors of one pixel are slow where whole ones hold several, so then the last run moves back.
            start = here if pixels == 1 else code.let(smaller(here, outer - length))
            with code.when((start >= inner) & (start + length <= outer) & (here < outer)):
                yield Run(start, run, is_guarded=False)
                position.set(start + length)
            with code.otherwise():
                yield Run(here, edge, is_guarded=True)
                position.set(here + edge)

    def _channels(self, block: Int, run: Run) -> Iterator[Channels]:
        code, channels, lanes, count = self.code, self.shape[-1], self.vectors.lanes, self.vectors.count
        if not isinstance(channels, int):
            yield from (Channels(0, *vector) for vector in vectors(code, channels, lanes))
        elif count == 1:
            yield Channels(0, 0, channels if run.is_guarded else lanes)
        else:
            for i in code.loop(self._block):
                number = code.index(block * self._block + i)
                first = number * lanes if channels % lanes == 0 else smaller(number * lanes, channels - lanes)
                with code.when(lift(number < count)) if count % self._block else nullcontext():
                    yield Channels(number, code.index(first), lanes)

    def _tile_of_lines(self, index: Sequence[Int], line: Int, end: Int | None, run: Run, channels: Channels) -> None:
        """Lines from `end` on are left out, and so are the inputs that only they need."""
        code, down = self.code, self.down
        totals = [self._totals(run, channels) for _ in range(self.lines)]
        limit = down.size if end is None else smaller(down.source(end - 1, down.kernel), down.size)
        # Where lines are further apart than an address can reach, LLVM would keep a pointer for many of their pixels.
        one = hidden_count(code, 1) if self.site.cpu.multiplies_by_lane else 1
        weights = [self._weights_of([k], 0, self.taps, channels) for k in range(down.kernel)]
        if self.inputs == 1:  # a line of the window then stays in registers, from its first use to its last
            weights = list(map(functools.cache, weights))
        for distance, users in uses_of(down, self.lines, down.kernel).items():
            position = code.index(down.source(line, 0) + distance * one)
            for _, k in users if self.inputs == 1 else ():
                weights[k](0)  # outside the branch
            with code.when(lift(position >= 0) & (position < limit)):
                takers = [(totals[j], weights[k]) for j, k in users]
                self._add(takers, self._line([*index, position]), 0, self.taps, run, channels)
            for j in (j for j, k in users if k == down.kernel - 1):
                with code.when(lift(line + j < end)) if j and end is not None else nullcontext():
                    self._store(totals[j], [*index, line + j * one], run, channels)

    def _tile_of_one_line(self, index: Sequence[Int], run: Run, channels: Channels) -> None:
        code, totals, windows = self.code, self._totals(run, channels), [*self.outer, self.down]
        is_by_lines = self.axis.kernel <= BLOCK  # counting the taps of a short line would cost as much as adding them
        block = BLOCK // (self.axis.kernel if is_by_lines else self.taps)
        cells, terms = [total.cell for total in totals], blocked_taps(self.site.anchor)
        sums = BlockedSum(code, self.kind, cells, terms, channels.lanes, block)
        padded = [i for i, window in enumerate(windows) if window.is_padded]
        trips, rest = divmod(self.axis.kernel, self.taps)

        def add(line: Tensor, taps: Sequence[Int], tap: Int, count: int) -> None:
            self._add([(totals, self._weights_of(taps, tap, count, channels))], line, tap, count, run, channels)

        # Unrolled, the lines of a dynamic image would each need a pointer, for which ARM has no registers to spare.
        is_hidden = self.site.cpu.multiplies_by_lane and not dims.is_static(self.axis.size)
        for taps in code.grid(*(hidden_count(code, x.kernel) if is_hidden else x.kernel for x in windows)):
            place = [code.index(window.source(i, tap)) for window, i, tap in zip(windows, index[1:], taps)]
            with code.when(is_inside(place, self.x.shape[1:], padded)):
                line = self._line([index[0], *place])
                for trip in code.loop(trips):
                    add(line, taps, trip * self.taps, self.taps)
                    if not is_by_lines:
                        sums.step()
                add(line, taps, trips * self.taps, rest)
                if is_by_lines:
                    sums.step()
        sums.finish()
        self._store(totals, index, run, channels)

    def _totals(self, run: Run, channels: Channels) -> list[Variable]:
        start = identity(self.kind, self.sum_type).broadcast(channels.lanes)
        return [self.code.variable(start) for _ in range(run.length)]

    def _weights_of(self, taps: Sequence[Int], tap: Int, count: int, channels: Channels) -> Weights:
        """`count` from `tap` on, in the line of the window at `taps`. A pooling has none."""
        table = self.weights and self.weights.at(channels.number, *taps)
        return lambda source: [
            self.code.let(table.vector([tap + k, source, 0], channels.lanes)) for k in range(count) if table
        ]

    def _line(self, index: Sequence[Int]) -> Tensor:
        if self.ring:
            return self.x.at(0, self.code.index(unravel(index[-1], [0, self.ring])[1]))
        return self.x.at(*index)

    def _add(self, takers: list[Taker], line: Tensor, tap: Int, count: int, run: Run, channels: Channels) -> None:
        """Add `count` taps from `tap` on. Each input is loaded once, for all the outputs that it reaches."""
        code, axis = self.code, self.axis
        corner = code.index(axis.source(run.start, tap))
        row = line.at(corner, channels.first // self.outputs * self.inputs)
        uses = uses_of(axis, run.length, count, 1 if run.is_guarded else self.vectors.pixels)
        if run.is_guarded and not run.is_tested:
            uses = {distance: users for distance, users in uses.items() if 0 <= corner + distance < axis.size}
        for source in self._sources() if uses else ():
            lines = [(totals, weights(source)) for totals, weights in takers]
            for distance, users in uses.items():
                with code.when(is_inside([corner + distance], [axis.size])) if run.is_tested else nullcontext():
                    element = code.let(self._elements(row, distance * line.strides[0], source, channels.lanes))
                    for (totals, factors), (i, k) in itertools.product(lines, users):
                        term = multiply(self.site.cpu, self.micro_kernel, element, factors[k]) if factors else element
                        totals[i].set(term + totals[i] if factors else combine(self.kind, totals[i], term))

    def _sources(self) -> Iterator[int]:
        """The inputs of a group, each behind a branch that is always taken.

        Otherwise LLVM loads each vector once for them all, and has to spill it.
        """
        if self.inputs <= MOST_SHARED_INPUTS:
            yield from range(self.inputs)
            return
        for source in range(self.inputs):
            with self.code.when(self._ones[source] != 0):
                yield source

    def _elements(self, row: Tensor, offset: Int, source: int, lanes: int) -> Expr:
        """For each lane, that input of its own group and pixel."""
        width = self.vectors.channels if self.vectors.pixels > 1 else lanes
        pixels, groups = np.divmod(np.arange(lanes), width)
        firsts = (pixels * self.axis.stride * (width // self.outputs) + groups // self.outputs) * self.inputs
        # LLVM loads a vector of an odd length piece by piece, so the last of several moves back instead.
        count = int(firsts[-1]) + self.inputs
        size = min(count, max(self.vectors.lanes, self.inputs))
        starts = [*range(0, count - size, size), count - size]
        first, *others = (row.load(offset + start, size) for start in starts)
        picks = [int(x) if x < len(others) * size else int(x) + -count % size for x in firsts + source]
        element = (first.broadcast(lanes) if count == 1 else first.shuffle(picks, *others)).astype(self.dtype)
        return element - const(self.zero_point, self.dtype) if self.zero_point else element

    def _store(self, totals: list[Variable], index: Sequence[Int], run: Run, channels: Channels) -> None:
        code, site = self.code, self.site
        first = code.index(dot([*index, run.start], contiguous_strides(self.shape[:-1])))
        pixels = 1 if run.is_guarded else self.vectors.pixels
        for i, total in enumerate(totals):
            result = total.astype(site.anchor.outputs[0].dtype)
            with code.when(lift(run.start + i < self.axis.count)) if run.is_tested and i else nullcontext():
                if pixels > 1:
                    site.store_rows(first + i * pixels, result)
                else:
                    site.store(first + i, channels.first, result)
