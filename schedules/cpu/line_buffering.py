"""A chain of layers, such as expand, depthwise and project, with only a few rows between them, which stay in cache.

Each thread takes a strip of the last layer's rows. For each band of it, every layer computes just the rows that the
next one now needs, into a ring buffer that keeps the few rows that the following band shares.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.movement import Transpose
from opsetc.relay_ops.core.windows import Window, windows_of
from opsetc.relay_ops.kernel import Expr, lift, maximum, minimum, unravel
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.choices import Algorithm, candidates, choose
from opsetc.schedules.cpu.costs import spilled_share
from opsetc.schedules.cpu.direct import Direct, PairedScaled, Scaled
from opsetc.schedules.cpu.loops import smaller
from opsetc.schedules.cpu.paired import Paired
from opsetc.schedules.cpu.products import convolution, layer_with_options
from opsetc.schedules.cpu.sliding import kernel_for, sliding
from opsetc.schedules.options import Options
from opsetc.schedules.patterns import FEW_CHANNELS
from opsetc.schedules.products import convolution_product
from opsetc.schedules.site import Site
from opsetc.schedules.template import Group, Pattern, Template
from opsetc.targets import Cpu

MOST_STAGES = 6
SHORTEST_ROW, SHORTEST_TUNED_ROW = 16, 7  # in pixels


def _obstacle(group: Group, is_first: bool, shortest_row: int) -> str | None:
    """Why a convolution or a pooling cannot be a stage of a chain."""
    node, (result,) = group.anchor, group.outputs
    if result.shape != node.outputs[0].shape or isinstance(result.op, Transpose):
        return "ends with a transpose"
    if not all(x.rank == 4 and x.is_static and x.dtype == "float32" and x.size != 0 for x in (node.inputs[0], result)):
        return "does not work on f32 images of a fixed size"
    if min(node.inputs[0].shape[2], result.shape[2]) < shortest_row:
        return f"has rows of under {shortest_row} pixels"
    if not all(x.foldable for x in node.inputs[1:]):
        return "has weights or pads that are not constant"
    if group.template.write is sliding:
        rows = windows_of(node)[0]
        return None if 0 <= rows.before < rows.span and rows.after < rows.span else "crops rows, or has rows of padding"
    if node.inputs[1].shape[0] != 1:
        return "has groups of many channels"
    if all(axis == Window(axis.size, 1) for axis in windows_of(node)) and group.nodes[0] is node:
        return None
    is_thin = dims.certain(node.inputs[0].shape[-1] <= FEW_CHANNELS) and dims.product(node.inputs[1].shape[3:]) <= 9
    return None if is_thin and is_first else "is not depthwise, plain pointwise, or a first layer with few channels"


def chain_of(stages: Sequence[Group], cpu: Cpu, is_chosen: bool) -> Group | str | None:
    """`Backend.chain`. All but the last of `stages` are a chain already."""
    previous, last = stages[-2:]
    between = previous.outputs[0]
    if not all(x.template.write in (sliding, convolution) for x in (previous, last)):
        return None
    if last.anchor.inputs[0] is not between:
        return "it is not the image that its reader slides over"
    for role, group in (("producer", previous), ("reader", last)):
        if obstacle := _obstacle(group, group is stages[0], SHORTEST_TUNED_ROW if is_chosen else SHORTEST_ROW):
            return f"its {role} {obstacle}"
    if not is_chosen and int(between.nbytes) <= cpu.l2_bytes * cpu.costs.l2_share_without_spills:
        return "it fits in the L2 cache whole"
    if len(stages) > MOST_STAGES:
        return f"a chain has at most {MOST_STAGES} layers"
    if not is_chosen and _chain(stages, "").working_set(1) > cpu.l2_bytes * cpu.costs.l2_share_for_lines:
        return "the chain's weights and rows would not fit in the L2 cache"
    return Group(stages[0].anchor, _TEMPLATE, [node for stage in stages for node in stage.nodes], stages)


@dataclass(frozen=True)
class Chain:
    key: str
    flops: int
    rows: tuple[Window, ...]  # of each stage
    row_bytes: tuple[int, ...]  # of each stage's output
    weight_bytes: int

    def new_rows(self, band: int) -> list[int]:
        """The rows of each stage's output that a band adds to those of the band before."""
        return [band * math.prod(window.stride for window in self.rows[i + 1 :]) for i in range(len(self.rows))]

    def buffer_rows(self, band: int) -> list[int]:
        """Those, and the ones that the next stage still needs."""
        readers = zip(self.new_rows(band), self.rows[1:])
        return [*(min(n + max(x.span - x.stride, 0), int(x.size)) for n, x in readers), band]

    def lead(self, band: int) -> int:
        """The bands that come before a strip's first, and only fill the buffers."""
        ahead, most = 0, 0
        for window, rows in zip(self.rows[:0:-1], self.new_rows(band)[-2::-1]):
            ahead = (ahead - 1) * window.stride + window.span
            most = max(most, -(-ahead // rows))
        return most

    def working_set(self, band: int) -> int:
        return self.weight_bytes + sum(n * size for n, size in zip(self.buffer_rows(band), self.row_bytes))


def _chain(stages: Sequence[Group], key: str, flops: int = 0) -> Chain:
    outputs = [stage.outputs[0] for stage in stages]
    weights = sum(int(x.nbytes) for stage in stages for x in stage.anchor.inputs[1:])
    row_bytes = tuple(int(dims.product(x.shape[2:])) * item_size(x.dtype) for x in outputs)
    return Chain(key, flops, tuple(windows_of(stage.anchor)[0] for stage in stages), row_bytes, weights)


@dataclass(frozen=True)
class Bands(Algorithm[Chain]):
    algorithm = "bands"
    band: int  # rows of the last layer
    strips: int  # tasks in one image
    # What the layers prefer. With 0, the cost model decides for each.
    vectors: int = 0  # of a GEMM's register tile
    pairs: int = 0  # 1 for plain products, and 2 for paired ones
    lines: int = 0  # of a depthwise layer's register tile
    plain_stores: int = 0  # as for a single GEMM

    @classmethod
    def space(cls, chain: Chain, options: Options) -> Iterator[Self]:
        for band in (1, 2, 3, 4, 6, 8, 12):
            yield from (cls(band, options.threads * n) for n in ((1, 2) if options.threads > 1 else (1,)))

    def variants(self, chain: Chain, options: Options) -> Iterator[Self]:
        pairings = (0, 1, 2) if options.cpu.spare_adders else (0,)
        heights = [0, *(n for n in (1, 2) if self.band % n == 0 and self.band > 1)]
        for vectors, pairs, lines, plain in itertools.product((0, 2, 3, 4), pairings, heights, (0, 1)):
            yield replace(self, vectors=vectors, pairs=pairs, lines=lines, plain_stores=plain)

    def objection(self, setting: Direct) -> tuple[bool, int]:
        is_paired = isinstance(setting, Paired | PairedScaled)
        return self.pairs == (1 if is_paired else 2), abs(setting.vectors - self.vectors) if self.vectors else 0

    def fits(self, chain: Chain, options: Options) -> bool:
        return self.band <= 64

    def cycles(self, chain: Chain, options: Options) -> float:
        cpu, costs = options.cpu, options.cpu.costs
        spilled = spilled_share(options, chain.working_set(self.band))
        overhead = 1 + costs.band_start / self.band + costs.band_spill * spilled + costs.strip * self.strips
        return chain.flops / (2 * cpu.fma_units * cpu.lanes * options.threads) * overhead


def _write_chain(site: Site) -> None:
    code, stages = site.code, site.group.stages
    between = [stage.outputs[0] for stage in stages[:-1]]
    # Layers index their operands as whole tensors. A buffer's origin moves so that its rows appear at their own place.
    batch = site.outputs[0].shape[0]
    origins = code.local([len(between)], "int64")
    sites = list(map(site.of_stage, stages))
    keys, flops = zip(*map(_describe, sites))
    chain = _chain(stages, " | ".join(keys), sum(flops))
    choice = choose(site, chain, [Bands])
    sites[-1].prefetches_stores = not choice.plain_stores
    sizes = chain.buffer_rows(choice.band)
    buffers = [code.scratch([count, dims.product(x.shape[2:])], x.dtype) for count, x in zip(sizes, between)]
    for i, (x, buffer) in enumerate(zip(between, buffers)):
        sites[i].placed[x] = buffer.view(x.shape, None, origins[i])
        sites[i + 1].placed[x] = buffer.view(x.shape, None, 0 if _slides(sites[i + 1]) else origins[i])
    writers = list(map(partial(_writer, choice), sites, chain.new_rows(choice.band), sizes, [None, *sizes]))

    height = int(chain.rows[-1].count)
    strip = -(-height // choice.strips)
    for image, number in code.parallel_grid(batch, -(-height // strip)):
        lows = [code.let(lift(number * strip))]
        for window in chain.rows[:0:-1]:
            lows.insert(0, code.let(maximum(window.source(lows[0], 0), 0)))
        done = list(map(code.variable, lows))  # the end of the rows that each stage has computed
        end = code.index(smaller((number + 1) * strip, height))
        for step in code.loop(-chain.lead(choice.band), (end - number * strip + (choice.band - 1)) // choice.band):
            highs = [code.let(minimum(lows[-1] + (step + 1) * choice.band, end))]
            for window in chain.rows[:0:-1]:
                highs.insert(0, code.let(minimum(window.source(highs[0] - 1, window.kernel - 1) + 1, window.size)))
            for i, (high, write) in enumerate(zip(highs, writers)):
                with code.repeat_while(done[i] < high, trips=1):
                    start, stop = code.let(done[i]), high
                    if i < len(between):
                        slot: Int = 0  # a pointwise reader takes all that the buffer holds, in one piece
                        if _slides(sites[i + 1]):
                            slot = code.index(unravel(start, [0, sizes[i]])[1])
                            stop = code.let(minimum(high, start + (sizes[i] - slot)))
                        origins[i] = (slot - start - image * between[i].shape[1]) * buffers[i].shape[1]
                    with code.outlined():
                        write(image, start, stop)
                    done[i].set(stop)


def _slides(site: Site) -> bool:
    return site.group.template.write is sliding


def _describe(site: Site) -> tuple[str, int]:
    if isinstance(site.op, Conv):
        layer = convolution_product(site).layer
        return layer.key, layer.flops
    return f"pool k{'x'.join(map(str, site.op.kernel))} s{'x'.join(map(str, site.op.strides))}", 0


def _writer(choice: Bands, site: Site, band: int, most: int, ring: int | None) -> Callable[[Int, Expr, Expr], None]:
    """Writes the code for some rows of one image: usually `band`, and at `most` so many. Its input has `ring` rows."""
    code, output = site.code, site.anchor.outputs[0]
    if _slides(site):
        lines = kernel_for(site, band, ring, choice.lines)

        def write_lines(image: Int, first: Expr, end: Expr) -> None:
            for block in code.loop(lines.blocks):
                lines.strip([image], first, end - first, most, block)

        return write_lines

    product, (height, width) = convolution_product(site), output.shape[1:3]
    algorithms = [Direct, Paired, *[Scaled, PairedScaled] * product.layer.is_pointwise]
    settings = (x for x in candidates(layer_with_options(product), algorithms, site.options) if x.rows <= width)
    best = min(settings, key=choice.objection)
    kernel = best.kernel(product, is_in_chain=True)
    return lambda image, first, end: kernel.rows((first + image * height) * width, (end - first) * width, int(width))


_TEMPLATE = Template(Pattern(()), _write_chain)  # it matches no single node
