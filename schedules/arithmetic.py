"""The kinds of multiply-add that a register tile can be made of, and the instructions for each."""

from __future__ import annotations

from dataclasses import dataclass

from opsetc.dtypes import item_size
from opsetc.relay_ops.kernel import Expr
from opsetc.relay_ops.kernel.expr import intrinsic
from opsetc.schedules.neon import widening_product
from opsetc.targets import Cpu


@dataclass(frozen=True)
class Arithmetic:
    """One instruction adds to each of its sums the dot product of two words, of `per_word` elements each."""

    left: str
    right: str
    sums: str
    per_word: int

    @property
    def word_bytes(self) -> int:
        return self.per_word * item_size(self.left)

    @property
    def word_type(self) -> str:
        return self.sums if self.word_bytes == 4 else f"int{8 * self.word_bytes}"

    @property
    def is_matrix(self) -> bool:
        """Whether a vector of sums is two rows by two columns, so that a vector of either operand is two words."""
        return self.word_bytes == 8

    def is_fused(self, cpu: Cpu) -> bool:
        """Whether one instruction both multiplies and adds."""
        return cpu.has_fma if self == F32 else self == HALVES or cpu.has_byte_dots

    def multiply_add(self, cpu: Cpu, total: Expr, words: Expr, right: Expr) -> Expr:
        if self == F32:
            return words * right + total
        on_architecture = _on_aarch64 if cpu.architecture == "aarch64" else _on_x86
        return on_architecture(self, cpu, total, words.bitcast(self.left), right)


F32 = Arithmetic("float32", "float32", "float32", 1)
PAIRS = Arithmetic("int16", "int16", "int32", 2)
HALVES = Arithmetic("int16", "int16", "int32", 1)


def bytes_by(per_word: int, left: str) -> Arithmetic:
    return Arithmetic(left, "int8", "int32", per_word)


def integer_arithmetic(cpu: Cpu, left: str, right: str | None) -> Arithmetic:
    """The dot products that suit operands of those types. AVX2 has one for bytes too, but it saturates."""
    if not (cpu.has_byte_dots and right == "int8"):
        return HALVES if cpu.has_widening_products else PAIRS
    return bytes_by(4, left if left in cpu.byte_factors else cpu.byte_factors[0])


def _on_x86(arithmetic: Arithmetic, cpu: Cpu, total: Expr, left: Expr, right: Expr) -> Expr:
    if cpu.has_byte_dots:
        name = "vpdpwssd" if arithmetic == PAIRS else "vpdpbusd"
        return intrinsic(f"llvm.x86.avx512.{name}.{32 * cpu.lanes}", total, left, right)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[cpu.lanes]
    return total + intrinsic(f"llvm.x86.{name}", left, right, dtype=arithmetic.sums)


def _on_aarch64(arithmetic: Arithmetic, cpu: Cpu, total: Expr, left: Expr, right: Expr) -> Expr:
    if arithmetic == HALVES:
        return total + widening_product(right, left)
    signs = "us" if arithmetic.left == "uint8" else "s"
    if arithmetic.is_matrix:
        return intrinsic(f"llvm.aarch64.neon.{signs}mmla", total, left, right)
    # The words are a lane of a register. sdot takes that as its second factor, and usdot's unsigned one is its first.
    return intrinsic(f"llvm.aarch64.neon.{signs}dot", total, *((left, right) if signs == "us" else (right, left)))
