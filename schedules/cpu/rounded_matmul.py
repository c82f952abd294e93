"""Activations in 8 bits times packed codes, by dot products of bytes. Each block's integer sums are then scaled."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from opsetc.graph import Node, dims
from opsetc.relay_ops.core.rounded_matmul import LARGEST_STEP, RoundedMatMul
from opsetc.relay_ops.kernel import Expr, Tensor, const, maths, maximum, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.choices import Algorithm, choose
from opsetc.schedules.cpu.costs import in_parallel
from opsetc.schedules.cpu.instructions import multiply_add
from opsetc.schedules.cpu.loops import piece_length, smaller, vectors
from opsetc.schedules.cpu.operands import packed_weights
from opsetc.schedules.cpu.register_tile import CACHE_LINE, hidden_count, micro_kernel_for, panels, row_cycles
from opsetc.schedules.layer import Layer, Product
from opsetc.schedules.options import Options
from opsetc.schedules.products import matmul_product
from opsetc.schedules.site import Site
from opsetc.schedules.weight_formats import Codes, format_of
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel

SPARE_REGISTERS = 4  # for a broadcast, a product, the mask and the word that codes are cut from
MOST_SINGLE_ROWS = 2  # more that are left over take a whole tile
LONGEST_PIECE = 128  # of a block: the channels between two scalings


def _byte_kernel(cpu: Cpu, bits: int) -> MicroKernel | None:
    """One whose left operand can be codes of so many bits."""
    fitting = (x for x in cpu.micro_kernels if x.right == "int8" and x.rows == 1 and bits <= x.most_left_bits)
    return max(fitting, key=lambda x: (x.depth, x.left == "uint8"), default=None)


def has_kernel(cpu: Cpu, node: Node) -> bool:
    assert isinstance(node.op, RoundedMatMul)
    (x, weights), block = node.inputs, node.op.block
    format = format_of(weights, 0) if x.dtype == "float32" and weights.rank == 2 else None
    if not isinstance(format, Codes) or format.levels or format.zero_point_type != "uint8":
        return False
    divides = block % 16 == 0 and weights.shape[0] % block == 0 and format.block % block == 0
    return divides and bool(_byte_kernel(cpu, format.bits))


@dataclass(frozen=True)
class _Workload:
    layer: Layer
    micro_kernel: MicroKernel

    @property
    def key(self) -> str:
        return f"{self.layer.key} rounded"

    @property
    def flops(self) -> int:
        return self.layer.flops


@dataclass(frozen=True)
class ByteBlocks(Algorithm[_Workload]):
    algorithm = "int8_blocks"
    rows: int  # of the register tile
    vectors: int
    tiles: int  # in a task

    @classmethod
    def space(cls, workload: _Workload, options: Options) -> Iterator[Self]:
        return itertools.starmap(cls, itertools.product(range(2, 13), (2, 3, 4), (4, 8, 16, 32)))

    @classmethod
    def workload_of(cls, layer: Layer, options: Options) -> _Workload:
        assert layer.weight_format
        micro_kernel = _byte_kernel(options.cpu, layer.weight_format.bits)
        assert micro_kernel
        return _Workload(layer, micro_kernel)

    def fits(self, workload: _Workload, options: Options) -> bool:
        return (self.rows + 1) * self.vectors + SPARE_REGISTERS <= options.cpu.registers and self.tiles <= 1024

    def holds_totals(self, cpu: Cpu) -> bool:
        """Whether the scaled totals find room in registers beside the integer sums."""
        return (2 * self.rows + 1) * self.vectors + SPARE_REGISTERS <= cpu.registers

    def cycles(self, workload: _Workload, options: Options) -> float:
        cpu, layer = options.cpu, workload.layer
        count, all_vectors = -(-layer.rows // self.rows), -(-layer.columns // cpu.lanes)
        step = row_cycles(cpu, self.rows, self.vectors, all_vectors, workload.micro_kernel)
        step += 0 if self.holds_totals(cpu) else cpu.costs.totals_in_memory * self.rows * all_vectors
        blocks = -(-count // self.tiles)
        products = count * layer.depth / 4 * (step + cpu.costs.unpack_quad * all_vectors)
        reading = blocks * layer.stored_weight_bytes / cpu.costs.l3_bandwidth
        return in_parallel(products + reading, blocks * -(-all_vectors // self.vectors), options)


def rounded_matmul(site: Site) -> None:
    product = matmul_product(site)
    workload = ByteBlocks.workload_of(product.layer, site.options)
    _Kernel(product, workload.micro_kernel, choose(site, workload, [ByteBlocks])).write()


class _Kernel:
    def __init__(self, product: Product, micro_kernel: MicroKernel, choice: ByteBlocks) -> None:
        self.product, self.micro_kernel, self.choice = product, micro_kernel, choice
        self.code, self.cpu, self.weights = product.site.code, product.site.cpu, packed_weights(product)
        self.block, self.depth, self.width = product.site.op.block, product.layer.depth, choice.vectors * self.cpu.lanes
        format = self.weights.format
        assert isinstance(format, Codes)
        self.flip = 128 * (micro_kernel.left == "int8" and format.bits == 8)  # taken off codes and zero points alike
        self.zero_point = None if format.zero_point is None else int(format.zero_point) - self.flip
        # Sums of 16 bits take only so many products of a code and a step.
        most = 2**15 // (2**format.bits * LARGEST_STEP) * 2 if micro_kernel.sums == "int16" else LONGEST_PIECE
        self.piece = math.gcd(self.block, 1 << (min(most, LONGEST_PIECE).bit_length() - 1))
        rows, pieces = product.rows + choice.rows, self.depth // self.piece  # a last tile reads spare rows
        self.steps = self.code.temporary([rows, self.depth + CACHE_LINE * (self.depth % 1024 == 0)], "int8")
        self.scales = self.code.temporary([rows, pieces], "float32")
        self.corrections = self.code.temporary([rows, pieces], "int32")  # the sum of the steps, times the zero point

    def write(self) -> None:
        code, product, rows, tiles = self.code, self.product, self.choice.rows, self.choice.tiles
        for row in code.parallel(product.rows):
            self._round(product.sources(0)[0].at(0, row), row)
        totals = code.scratch([rows, self.width], "float32")
        blocks, panel_count = dims.ceildiv(product.rows, rows * tiles), dims.ceildiv(product.columns, self.width)
        for block, number in code.parallel_grid(blocks, panel_count):
            first, count = code.index(block * (rows * tiles)), piece_length(code, product.rows, block, rows * tiles)
            whole = code.index((count + (rows - 1 - min(MOST_SINGLE_ROWS, rows - 1))) // rows)
            for panel, columns in panels(code, number, number + 1, product.columns, self.width):
                assert isinstance(columns, int)
                for tile in code.loop(whole):
                    top = code.index(first + tile * rows)
                    self._multiply(totals, top, rows, panel, columns)
                    self._store(totals, top, smaller(count - tile * rows, rows), panel, columns)
                for row in code.loop(smaller(whole * rows, count), count):
                    self._multiply(totals, first + row, 1, panel, columns)
                    self._store(totals, first + row, 1, panel, columns)

    def _round(self, source: Tensor, row: Int) -> None:
        code, lanes = self.code, math.gcd(self.cpu.lanes, self.piece)
        is_rounded = self.product.site.op.is_rounded
        for block in code.loop(self.depth // self.block):
            # The bits of magnitudes are ordered as those are, with NaN on top.
            bits = code.variable(const(0, "int32", lanes))
            for start, _ in vectors(code, self.block, lanes, unroll=True):
                bits.set(maximum(bits, source.vector(block * self.block + start, lanes).bitcast("int32") & 0x7FFFFFFF))
            largest = maths.across_lanes(bits, maximum).bitcast("float32")
            step = code.let(1.0 if is_rounded else largest / LARGEST_STEP)
            divisor = code.let(select(step == 0, 1.0, step))
            for piece in code.loop(block * (self.block // self.piece), (block + 1) * (self.block // self.piece)):
                total = code.variable(const(0, "int32", lanes))
                for start, _ in vectors(code, self.piece, lanes, unroll=True):
                    # A subnormal step is coarse, so the quotient can pass the largest step.
                    ratio = maths.clamp(
                        source.vector(piece * self.piece + start, lanes) / divisor, -127.0 - is_rounded, 127.0
                    )
                    steps = code.let((ratio + maths.ROUNDER).bitcast("int32").astype("int8"))
                    self.steps[row, piece * self.piece + start] = steps
                    total.set(total + steps.astype("int32"))
                self.scales[row, piece] = step
                factor = 1 if self.zero_point is None else self.zero_point
                self.corrections[row, piece] = maths.across_lanes(total, operator.add) * -factor

    def _multiply(self, totals: Tensor, top: Int, rows: int, panel: Int, columns: int) -> None:
        code, lanes, weights, micro_kernel = self.code, self.cpu.lanes, self.weights, self.micro_kernel
        strips = [code.index(panel * self.choice.vectors + i) for i in range(-(-columns // lanes))]
        is_narrow = micro_kernel.sums == "int16"
        sums = code.local([rows, len(strips), lanes * (1 + is_narrow)], micro_kernel.sums)
        in_registers = rows == 1 or self.choice.holds_totals(self.cpu)
        if in_registers:
            totals, stored = code.local([rows, self.width], "float32"), totals
        for row, i in code.grid(rows, len(strips), unroll=True):
            totals[row, i * lanes] = const(0, "float32", lanes)
        for piece in code.loop(self.depth // self.piece):
            first = code.index(piece * self.piece)

            def correction(row: Int, strip: Int) -> Expr:
                own = self.corrections[top + row, piece].broadcast(lanes)  # noqa: B023  (called at once)
                if self.zero_point is not None:
                    return own
                return (weights.zero_point(0, strip, 0, first).astype("int32") - self.flip) * own  # noqa: B023

            for row in code.loop(rows, unroll=True):
                for i, strip in enumerate(strips):
                    sums[row, i, 0] = const(0, "int16", 2 * lanes) if is_narrow else correction(row, strip)
            words = self.piece // weights.per_word
            # Unrolled, sums of 16 bits would be added in another order, and spill.
            for word in code.loop(hidden_count(code, words) if is_narrow and rows > 1 else words):
                for strip in strips:
                    weights.prefetch(0, strip, first + word * weights.per_word, len(strips))
                for quad in code.loop(weights.per_word // 4, unroll=True):
                    channel = first + word * weights.per_word + 4 * quad
                    codes = [
                        code.let(weights.quad(0, strip, 0, channel) ^ -0x7F7F7F80 * bool(self.flip)) for strip in strips
                    ]
                    for row in code.loop(rows, unroll=True):
                        steps = self.steps.vector([top + row, channel], 4).bitcast("int32").broadcast(lanes)
                        steps = code.let(steps.bitcast("int8"))
                        for i, own in enumerate(codes):
                            total = sums.vector([row, i, 0], int(sums.shape[2]))
                            sums[row, i, 0] = multiply_add(self.cpu, micro_kernel, total, own, steps)
            for i, strip in enumerate(strips):
                code.prefetch(
                    weights.scales, weights.scales.offset([0, strip + len(strips), 0, weights.block_of(first)])
                )
                scale = code.let(weights.scale(0, strip, 0, first))
                for row in code.loop(rows, unroll=True):
                    total = sums.vector([row, i, 0], int(sums.shape[2]))
                    if is_narrow:
                        pairs, ones = micro_kernel_for(self.cpu, "int16"), const(1, "int16", 2 * lanes)
                        total = multiply_add(self.cpu, pairs, correction(row, strip), total, ones)
                    scaled = total.astype("float32") * scale
                    totals[row, i * lanes] = scaled * self.scales[top + row, piece] + totals.vector(
                        [row, i * lanes], lanes
                    )
        if in_registers:
            for row, i in code.grid(rows, len(strips), unroll=True):
                stored[row, i * lanes] = totals.vector([row, i * lanes], lanes)

    def _store(self, totals: Tensor, top: Int, rows: Int, panel: Int, columns: int) -> None:
        for row in self.code.loop(rows):
            for column, count in vectors(self.code, columns, self.cpu.lanes):
                self.product.store(0, top + row, panel * self.width + column, totals.vector([row, column], count))
