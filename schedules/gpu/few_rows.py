"""Matmuls of a few rows, which go as fast as their weights stream from memory into registers."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from opsetc.graph import Value, dims
from opsetc.relay_ops.kernel import Expr, Tensor, lift, minimum
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, WARP
from opsetc.schedules.gpu.costs import LayerAlgorithm, Work, resident_blocks
from opsetc.schedules.gpu.packed_weights import Raw, lanes_of, packed_weights
from opsetc.schedules.gpu.site import GpuSite, gpu_of, run_length
from opsetc.schedules.layer import Layer, Product, has_whole_output, is_unit
from opsetc.schedules.options import Options
from opsetc.schedules.weight_formats import UNPACKED, Codes
from opsetc.schedules.weight_strips import ByTaps, quantized
from opsetc.targets import Gpu

MOST_ROWS = 4  # each costs a weight an instruction or more; the shortest tile of a GEMM costs it 16
COLUMNS, THREADS, LOADS = (4, 8, 16, 32, 64, 128), (32, 64, 128, 256), (1, 2, 4, 8)
MOST_UNROLLED = 512  # multiply-adds of a round
ROUNDS_A_CARRY = 8
SECTOR = 32  # the fewest bytes that come from the L2 cache
UNPACKING = {2: 2.6, 4: 2.5, 8: 2.3, 16: 1, 32: 0}  # instructions a weight, by its bits, in NVRTC's machine code


@dataclass(frozen=True)
class FewRows(LayerAlgorithm):
    """One kernel. A team of threads shares the depth of four columns, and then adds up its sums."""

    algorithm = "few_rows"
    columns: int  # of a block
    threads: int
    loads: int  # of 16 bytes, which a thread starts before it uses the first

    @property
    def team(self) -> int:
        return self.threads * QUAD // self.columns

    @classmethod
    def space(cls, layer: Layer, options: Options) -> Iterator[Self]:
        words = -(-layer.depth // _per_word(layer))
        for setting in itertools.starmap(cls, itertools.product(COLUMNS, THREADS, LOADS)):
            is_busy = setting.columns < 2 * layer.columns and setting.team * setting.loads < 2 * words
            if is_busy or setting == cls(COLUMNS[0], THREADS[0], LOADS[0]):
                yield setting

    def fits(self, layer: Layer, options: Options) -> bool:
        gpu = gpu_of(options)
        is_known = self.columns in COLUMNS and self.threads in THREADS and self.loads in LOADS
        is_small = self.threads <= gpu.most_threads and self.registers(layer) <= gpu.data_registers
        is_short = self.loads * _per_word(layer) * QUAD * _rows_together(layer) <= MOST_UNROLLED
        is_float = layer.has_float_weights and layer.dtype == "float32"
        return is_float and layer.rows <= MOST_ROWS and is_known and is_small and is_short

    def registers(self, layer: Layer) -> int:
        rows, scales = _rows_together(layer), QUAD * isinstance(layer.weight_format, Codes)
        return 2 * QUAD * rows + self.loads * (QUAD + scales) + min(self.loads, 2) * _per_word(layer) * rows

    def work(self, layer: Layer, gpu: Gpu) -> list[Work]:
        format, per_word, rows = layer.weight_format or UNPACKED, _per_word(layer), _rows_together(layer)
        passes, size = -(-layer.rows // rows), layer.groups * layer.stored_weight_bytes
        blocks = layer.groups * -(-layer.columns // self.columns) * passes
        words = -(-layer.depth // (per_word * self.team))
        steps = -(-words // self.loads)
        adjacent = 4 * (self.columns if self.columns < lanes_of(layer) else self.team * QUAD)  # bytes that a warp reads
        lines = max(4 * WARP / adjacent, 1)  # that a load touches, against the fewest possible
        rounds = math.ceil(math.log2(self.team)) + 4 * (self.team > gpu.warp)  # of adding up; a barrier is worth four
        cached = passes * size * max(SECTOR / adjacent, 1) + 4 * min(blocks, gpu.cores) * rows * layer.depth
        work = Work(
            blocks,
            self.threads,
            registers=self.registers(layer),
            results=QUAD * rows * (2 + rounds) // 2,
            cache_bytes=cached * max(gpu.cores / blocks, 1),  # an idle core's share of the bandwidth is lost
            memory_bytes=size,
            steps=steps,
            multiply_adds=words / steps * per_word * QUAD * (rows + UNPACKING[format.bits]),
            loads=words / steps * (lines + isinstance(format, Codes) + rows * -(-per_word // QUAD)) / 2,
        )
        return [work]

    def write(self, site: GpuSite, product: Product) -> None:
        """It does nothing in a run that has more rows."""
        FewRowsKernel(site, product, self).write()


def _per_word(layer: Layer) -> int:
    return 32 // (layer.weight_format or UNPACKED).bits


def _rows_together(layer: Layer) -> int:
    """A dynamic count is usually 1. Any other rows go to the next blocks, which find the weights in the L2 cache."""
    return 1 if layer.is_dynamic else layer.rows


class FewRowsKernel:
    def __init__(self, site: GpuSite, product: Product, choice: FewRows) -> None:
        self.site, self.code, self.product, self.choice = site, site.code, product, choice
        self.weights, self.rows = packed_weights(site.code, product), _rows_together(product.layer)
        self.unit = self._unit()

    def _unit(self) -> float | None:
        """A word's products are summed and then scaled, which saves each weight an instruction; or None if not.

        Its steps are made so small by this power of two that their sum cannot overflow before the scale shrinks it.
        """
        format = self.weights.format
        if not isinstance(format, Codes) or (reach := format.largest_step) is None or not 2**-8 <= reach <= 2**9:
            return None
        if self.site.ask(partial(_may_count, reach, self.product.by_taps), self.site.anchor.inputs[1]):
            return None
        return min(2.0 ** -math.ceil(math.log2(reach * self.weights.run)), 1)

    def write(self) -> None:
        code, product, choice, team = self.code, self.product, self.choice, self.choice.team
        passes = dims.select(product.rows <= MOST_ROWS, product.rows // self.rows, 0)
        grid = product.groups, dims.ceildiv(product.columns, choice.columns), passes
        # Told nothing, NVRTC saves registers by starting each load only just before it is needed.
        resident = resident_blocks(code.gpu, choice.threads, choice.registers(product.layer), 0)
        for self.group, block, first_row in code.blocks(*grid, threads=choice.threads, resident=resident):
            self.weights.start_streaming(self.unit or 1.0)
            across = min(choice.columns, self.weights.lanes) // QUAD  # adjacent threads that share a strip
            strip, self.member, lane = code.indices(code.thread, [choice.threads // (team * across), team, across])
            column = code.let(block * choice.columns + (strip * across + lane) * QUAD)
            self.column = code.let(minimum(column, self.weights.columns - QUAD))
            self.x = [product.sources(self.group)[0].at(0, first_row + i) for i in range(self.rows)]
            self.sums = code.holding([0] * (self.rows * QUAD), "float32")
            self._add_all()
            totals = code.each_across([self.sums[i] for i in range(self.rows * QUAD)], operator.add, team, across)
            totals = [code.let(x * (1 / self.unit)) for x in totals] if self.unit else totals
            run = run_length(product.columns)
            for row, i in itertools.product(range(self.rows), range(0, QUAD, run)):
                with code.when(lift(self.member == 0, "bool") & (column + i < product.columns)):
                    position = product.position(self.group, first_row + row, column + i)
                    self.site.store_run(*position, totals[row * QUAD + i :][:run])

    def _add_all(self) -> None:
        """In a step, each thread of the team takes a run. Only the last step can reach beyond the depth."""
        code, loads, stride = self.code, self.choice.loads, self.choice.team * self.weights.run
        whole, steps = self.weights.depth // stride, -(-self.weights.depth // stride)
        narrow, rounds = self.weights.depth_type, whole // loads
        start = code.let(lift(self.member).astype(narrow) * self.weights.run)
        carried = BlockedSum(code, "sum", [self.sums], steps, block=ROUNDS_A_CARRY)
        for number in code.counting(rounds):
            self._add(code.let(start + lift(number).astype(narrow) * (loads * stride)), range(loads), False)
            carried.step()
        self._add(start, range(rounds * loads, steps), steps > whole)
        carried.finish()

    def _add(self, first: Expr, steps: range, is_last_ragged: bool) -> None:
        code, weights, stride = self.code, self.weights, self.choice.team * self.weights.run
        runs = [(i * stride, weights.registers(), is_last_ragged and i == steps[-1]) for i in steps]
        for later, raw, is_ragged in runs:
            with code.when(first + later < weights.depth if is_ragged else True):
                weights.load(raw, self.group, self.column, first, later)
        inputs = [[self._inputs(x, first, later, is_ragged) for x in self.x] for later, _, is_ragged in runs]
        for (later, raw, _), rows in zip(runs, inputs):
            self._multiply(raw, first + later, rows)

    def _inputs(self, x: Tensor, first: Expr, later: int, is_ragged: bool) -> list[Expr]:
        """Zeros beyond the depth."""
        run, depth, values = self.weights.run, self.weights.depth, []
        count = QUAD if is_unit(x.strides[0]) and depth % QUAD == run % QUAD == 0 else 1
        for i in range(later, later + run, count):
            cells = self.code.holding([0] * count, "float32") if is_ragged else self.code.local([count], "float32")
            with self.code.when(first + i < depth if is_ragged else True):
                self.code.move(cells, 0, x, x.offset([first.astype(self.code.index_type) + i]), count)
            values += [cells[n] for n in range(count)]
        return values

    def _multiply(self, raw: Raw, k: Int, rows: list[list[Expr]]) -> None:
        code, weights = self.code, self.weights
        lines = (weights.steps if self.unit else weights.weights)(raw, k, weights.run)
        scales = weights.scales(raw) if self.unit else None
        for (row, x), i in itertools.product(enumerate(rows), range(QUAD)):
            cell = row * QUAD + i
            total = x[0] * lines[0][i] if scales else x[0] * lines[0][i] + self.sums[cell]
            for element, line in zip(x[1:], lines[1:]):
                total = element * line[i] + code.let(total)
            self.sums[cell] = code.let(total) * scales[i] + self.sums[cell] if scales else total


def _may_count(largest_step: float, by_taps: ByTaps, weights: Value) -> bool:
    """Whether some output has whole weights. They may be whole only once they are scaled and rounded."""
    tensor = quantized(weights)
    return bool(np.abs(tensor.scales).max() * largest_step > 0.99) and has_whole_output(by_taps(tensor.floats()))
