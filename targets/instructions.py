"""Instructions as records. A CPU lists those that it has, and templates build their loops from the fields."""

from dataclasses import dataclass, replace
from typing import Literal

from opsetc.dtypes import item_size


@dataclass(frozen=True)
class MicroKernel:
    """A multiply-add. Each of its sums takes the dot product of two words, of `depth` elements each.

    Weights are packed by those words.
    """

    name: str
    left: str  # the type of the activations
    right: str  # of the weights
    sums: str
    depth: int = 1
    rows: int = 1  # with 2, a vector of sums is two rows by two columns, and one of either operand is two words
    intrinsic: str | None = None  # LLVM's, for one vector of sums; None if it is a plain `left * right + sums`
    accumulates: bool = True  # the intrinsic takes the sums first; otherwise its result is added to them
    takes_right_first: bool = False
    spare_registers: int = 1  # that a tile must leave free, or LLVM spills
    most_left_bits: int = 64  # with wider left elements it could saturate
    cycles: float = 1  # for which it occupies a multiply-add unit
    in_place: str | None = None  # as LLVM's inline assembly, if other forms overwrite a factor and not the sums
    is_paired: bool = False
    narrow: "MicroKernel | None" = None  # if it is that instruction, and a second that adds up its sums two by two

    def widened(self) -> "MicroKernel":
        """For sums of 16 bits: followed by a multiplication by ones, which gives sums of 32."""
        return replace(self, sums="int32", depth=2 * self.depth, cycles=2 * self.cycles, spare_registers=3, narrow=self)

    def paired(self) -> "MicroKernel":
        """The same instruction in a `PairedTile`, which takes three steps with two of them and two additions."""
        return replace(self, is_paired=True, cycles=self.cycles * 2 / 3, spare_registers=4)

    @property
    def word_bytes(self) -> int:
        return self.depth * item_size(self.left)

    @property
    def word_type(self) -> str:
        return self.sums if self.word_bytes == 4 else f"int{8 * self.word_bytes}"


@dataclass(frozen=True)
class ByteShuffle:
    """Picks bytes from a table that lies in registers."""

    intrinsic: str
    registers: int
    entries: int  # in each of them; a longer register repeats its entries
    positions_operand: int  # where the positions go among the registers
    gives_zero: Literal["beyond the table", "from 128 on", "never"]


@dataclass(frozen=True)
class Intrinsics:
    """LLVM's names for instructions that it does not find by itself. Without one, kernels use plain operators."""

    maximum: str | None = None  # of floats, keeping NaN
    minimum: str | None = None
    high_multiply: str | None = None  # the high half of twice the product of two i32, rounded to nearest
    high_multiply_down: str | None = None
    rounding_shift: str | None = None  # of i32 to the left, or by a negative amount to the right with ties going up
    compress: str | None = None  # gathers the chosen lanes of a vector at its front
    sign_bits: str | None = None  # of a vector of f32, as an i32. With a table, it and the next replace `compress`.
    permute: str | None = None  # picks any lanes of a vector of i32
    multiply_add: str | None = None  # for a product of f32 that is added to, where LLVM does not fuse the two
    converts_float16: bool = True  # LLVM finds that instruction, but where there is none it calls a scalar function
