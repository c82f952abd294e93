"""The part of a block's product that one thread holds for tensor cores, and the forms that those take operands in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from opsetc.dtypes import BYTES, FLOATS, Array, numpy_type
from opsetc.relay_ops.kernel import Expr
from opsetc.relay_ops.kernel.dialect import tirx
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, WARP, GpuCode
from opsetc.schedules.gpu.dialect import call
from opsetc.schedules.gpu.staging import Slice

MMA_ROWS, MMA_COLUMNS = 16, 8
MMA_WORDS = 8  # the depth of one instruction, whatever the words hold
MMA_DEPTH = 16  # the same in floats
PANEL = 32  # columns of the weights that are packed together
LARGEST_SPLIT_WEIGHT = 128
_HIGH_HALF = 0xFFFF0000

Parts: TypeAlias = Sequence[Sequence[Expr]]  # an instruction's operand, or its high and its low part, as words


@dataclass(frozen=True)
class Arithmetic:
    """What a GEMM multiplies, and what the 32-bit words of its slices hold."""

    operand_type: str = "float32"  # for bytes, that of the left; the right's are i8
    # An f32 is the sum of two bf16, and three of the four products of those are taken. That leaves errors near 2^-16 of
    # a product. TF32 would be 1.5 times as fast, but deep networks then pass 1e-3.
    is_split: bool = False
    converts_left: bool = False  # it is f32 in shared memory, and each warp rounds or splits what it reads
    # The right side is packed for one reader, or else is a plain matrix: of words of two halves, or likewise of f32.
    right: Literal["fragments", "words", "floats"] = "fragments"

    @property
    def sum_type(self) -> str:
        return "float32" if self.operand_type in FLOATS else "int32"

    @property
    def byte_type(self) -> str | None:
        return self.operand_type if self.operand_type in BYTES else None

    @property
    def step(self) -> int:
        """The words of the left side that one round of instructions takes."""
        return MMA_DEPTH if self.converts_left or self.is_split else MMA_WORDS

    @property
    def right_density(self) -> int:
        """How many words of the left side's depth each of the right side's serves."""
        return 2 if self.converts_left and not (self.is_split or self.right == "floats") else 1

    @property
    def lane_spacing(self) -> int:
        """How far apart along the depth of a plain right side the lanes of a warp read."""
        return {"fragments": 0, "words": 1 + self.converts_left, "floats": QUAD}[self.right]

    @property
    def products(self) -> tuple[tuple[int, int], ...]:
        """The parts of the left and the right that are multiplied, the small ones first."""
        return ((1, 0), (0, 1), (0, 0)) if self.is_split else ((0, 0),)

    def parts(self, code: GpuCode, floats: Sequence[Expr]) -> Parts:
        """A word for each two of `floats`.

        High parts stop at the largest finite bf16. So an infinity goes into the low part, which meets only the weights'
        high parts: their low parts may be 0, or have the other sign.
        """

        def word(function: str, a: Expr, b: Expr) -> Expr:
            return code.let(Expr(call(f"opsetc_{function}_pair", "float32", a.tir, b.tir), "float32", 1, [a, b]))

        pairs = list(zip(floats[::2], floats[1::2]))
        if not self.is_split:
            return [[word(self.operand_type, *pair) for pair in pairs]]
        highs, lows = [word("finite_bfloat16", *pair) for pair in pairs], []
        for (a, b), bits in zip(pairs, (x.bitcast("uint32") for x in highs)):
            rests = [code.let(x - high.bitcast("float32")) for x, high in ((a, bits << 16), (b, bits & _HIGH_HALF))]
            lows.append(word("bfloat16", *rests))
        return [highs, lows]

    def fragments(self, matrix: Array) -> Array:
        """[groups, depth, columns] of f32, or of words of bytes, in the form that `TensorTile` reads."""
        groups, _, columns = matrix.shape
        words = matrix if self.byte_type else self._words(matrix)
        # Lane 8a + 4b + t has two words w of a fragment's eight. For a panel's instruction 2p + q, its column is
        # 16p + 4a + 2q + b.
        depth, sizes = ("tw", (4, 2)) if self.converts_left else ("wt", (2, 4))
        words = words.reshape(groups, -1, *sizes, columns // PANEL, 2, 4, 2, 2)
        return np.asarray(
            np.einsum(f"gf{depth}npaqb->gfpanbtqw", words).reshape(groups, -1, columns).view(matrix.dtype)
        )

    def _words(self, matrix: Array) -> Array:
        """`parts` along the depth. Each fragment of high parts is followed by that of their low parts."""

        def bits(x: Array) -> Array:
            with np.errstate(over="ignore"):
                return x.astype(numpy_type(self.operand_type)).view("uint16").astype("uint32")

        parts = [bits(matrix)]
        if self.is_split:
            (high,) = parts
            high[(high & 0x7FFF == 0) & (matrix != 0)] |= (
                1  # an infinity must not meet a 0 that the model does not have
            )
            parts.append(bits(matrix - (high << 16).view("float32")))
        pairs = (x[:, ::2] | x[:, 1::2] << 16 for x in parts)
        return np.stack([x.reshape(len(x), -1, MMA_WORDS, x.shape[-1]) for x in pairs], 2)


def can_be_split(weights: Array) -> bool:
    """Whether their low parts are too small to overflow, perhaps with the wrong sign, beside any finite input."""
    return bool((np.abs(weights) < LARGEST_SPLIT_WEIGHT).all())


class TensorTile:
    """A warp takes a grid of PTX's mma.m16n8k16, or for bytes of mma.m16n8k32, whose fragments are the same in words.

    The order of the columns is free, so they are dealt in quads, which a thread can store whole. So is the order of the
    depth: where the left side is converted, lane 4g + t takes depths 4t to 4t + 3 of slots g and g + 8.
    """

    def __init__(self, code: GpuCode, block: tuple[int, int], tall: int, wide: int, arithmetic: Arithmetic) -> None:
        self.code, self.down, self.across, self.arithmetic = code, tall // 2, wide // 2, arithmetic
        self.sums = code.holding([0] * (tall * wide), arithmetic.sum_type).view([self.down, self.across, 2, 2])
        height, width = MMA_ROWS * self.down, MMA_COLUMNS * self.across
        y, x, self.lane = code.indices(code.thread, [block[0] // height, block[1] // width, WARP])
        self.group, self.place = code.indices(self.lane, [8, 4])
        self.top, self.column = code.index(y * height), code.index(x * width)

    def accumulate(self, left: Slice, right: Slice) -> None:
        code, arithmetic = self.code, self.arithmetic
        for k in range(0, left.depth, arithmetic.step):
            rows = [self._left(left, MMA_ROWS * i, k) for i in range(self.down)]
            for panel in range(self.across // 4):
                columns = self._right(right, panel, k // arithmetic.right_density)
                # Successive instructions go to different sums, so none waits for the one before.
                for (a, b), i, n in itertools.product(arithmetic.products, range(self.down), range(4)):
                    sums = tirx.address_of(self.sums.element(self.sums.offset([i, 4 * panel + n])))
                    words = (x.tir for x in (*rows[i][a], *columns[n][b]))
                    code.perform(f"opsetc_mma_{arithmetic.operand_type}", sums, *words)

    def _left(self, left: Slice, later: int, k: int) -> Parts:
        code, arithmetic = self.code, self.arithmetic
        if not arithmetic.converts_left:
            slot, quad = self.top + self.lane % MMA_ROWS, self.lane // MMA_ROWS
            starts = range(k, k + arithmetic.step, MMA_WORDS)
            return [code.read_matrices(left.cells, left.offset(slot, later, quad + x // QUAD)) for x in starts]
        upper, lower = (
            left.read(left.offset(self.top + self.group, later + x, self.place + k // QUAD)) for x in (0, 8)
        )
        return arithmetic.parts(code, [*upper[:2], *lower[:2], *upper[2:], *lower[2:]])

    def _right(self, right: Slice, panel: int, k: int) -> list[Parts]:
        """For each of a panel's four instructions."""
        arithmetic, number = self.arithmetic, self.column // QUAD + self.group
        first = k + arithmetic.lane_spacing * self.place
        if arithmetic.right == "floats":
            return [arithmetic.parts(self.code, x) for x in zip(*right.square(number, panel * PANEL // QUAD, first))]
        if arithmetic.right == "words":
            start, gap = right.offset_across(number, first) + panel * PANEL, 1 if arithmetic.converts_left else QUAD
            return [[words] for words in zip(right.read(start), right.read(start + gap * right.extent))]
        line, quad = self.code.indices(self.lane, [4, PANEL // QUAD])
        own = right.start + (line * right.extent + self.column + quad * QUAD)
        starts = range(k, k + MMA_WORDS * (1 + arithmetic.is_split), MMA_WORDS)
        halves = [[right.read(own + ((x + half) * right.extent + panel * PANEL)) for x in starts] for half in (0, 4)]
        return [[words[i : i + 2] for words in parts] for parts in halves for i in (0, 2)]

    def quads(self, left: Slice) -> Iterator[tuple[Int, Int, list[Expr]]]:
        """(row, column, sums) within the block."""
        code = self.code
        sums: list[tuple[Int, Int]]
        for i, lower, panel, half in code.grid(self.down, 2, self.across // 4, 2, unroll=True):
            row = left.position_of(self.top + self.group + code.narrow(i * MMA_ROWS + 8 * lower))
            if self.arithmetic.right != "fragments":
                quad, sums = 2 * self.place + code.narrow(half), [(n, half) for n in range(QUAD)]
            else:
                quad, sums = self.place + code.narrow(4 * half), [(2 * half + n // 2, n % 2) for n in range(QUAD)]
            column = self.column + quad * QUAD + code.narrow(panel * PANEL)
            yield row, column, [self.sums[i, 4 * panel + n, lower, j] for n, j in sums]
