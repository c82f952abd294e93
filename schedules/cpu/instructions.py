"""Emitting the instructions that a `Cpu` lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsetc.relay_ops.kernel import Code, maths, select
from opsetc.relay_ops.kernel.dialect import Dialect
from opsetc.relay_ops.kernel.expr import Expr, const, intrinsic, let, tir_type, tirx, unify
from opsetc.targets import Cpu
from opsetc.targets.instructions import MicroKernel


class CpuDialect(Dialect):
    def __init__(self, cpu: Cpu) -> None:
        self._lanes, self._names = cpu.lanes, cpu.intrinsics

    def cast(self, x: Any, source: str, dtype: str, lanes: int) -> Any:
        if source != "float16" or self._names.converts_float16:
            return super().cast(x, source, dtype, lanes)
        # For WebAssembly, LLVM 22 makes an invalid call of a load that widens f16 to f64. The fence keeps two steps.
        single = self.intrinsic("llvm.arithmetic.fence", "float32", lanes, [super().cast(x, source, "float32", lanes)])
        return single if dtype == "float32" else super().cast(single, "float32", dtype, lanes)

    def operator(self, node: str, dtype: str, *operands: Any) -> Any:
        if (name := self._names.multiply_add) and (node, dtype) == ("Add", "float32"):
            for product, other in (operands, operands[::-1]):
                if isinstance(product, tirx.Mul):
                    return tirx.call_llvm_pure_intrin(product.ty, name, product.a, product.b, other)
        return super().operator(node, dtype, *operands)

    def native(self, operation: str, a: Expr, b: Expr) -> Expr | None:
        names = self._names
        if operation in ("Max", "Min"):
            name = names.maximum if operation == "Max" else names.minimum
            return intrinsic(name, a, b) if name and a.dtype in ("float32", "float64") else None
        # The first saturates, as gemmlowp does, but only if both are the lowest integer.
        products = {"HighMultiply": names.high_multiply, "HighMultiplyDown": names.high_multiply_down}
        shifts = dict.fromkeys(["ShiftTiesAway", "ShiftTiesUp"], names.rounding_shift)
        if a.lanes % self._lanes or not (name := (products | shifts).get(operation)):
            return None
        if operation == "ShiftTiesAway":  # the shift sends ties up, so negative numbers that are to be shifted lose 1
            a = let(a, lambda a: intrinsic("llvm.sadd.sat", a, (a & -b) >> 31))
        return _by_vectors(name, "int32", self._lanes, *((a, b) if operation in products else unify(a, -b)))


def multiply_add(cpu: Cpu, kernel: MicroKernel, sums: Expr, words: Expr, right: Expr) -> Expr:
    """`words` holds a word of the left operand in each lane."""
    if not kernel.intrinsic:
        return words * right + sums
    left = words.bitcast(kernel.left)
    if kernel.narrow:
        pairs, by_ones = multiply(cpu, kernel.narrow, left, right), cpu.micro_kernel(kernel.narrow.sums, None)
        assert by_ones
        return multiply_add(cpu, by_ones, sums, pairs, const(1, pairs.dtype, pairs.lanes))
    factors = (right, left) if kernel.takes_right_first else (left, right)
    return intrinsic(kernel.intrinsic, sums, *factors) if kernel.accumulates else sums + multiply(cpu, kernel, *factors)


def in_place_multiply_add(code: Code, cpu: Cpu, kernel: MicroKernel) -> Callable[[Expr, Expr, Expr], Expr]:
    """`multiply_add` for factors that die in it. LLVM would put the sum in a factor's register, and then spill."""
    if not kernel.in_place:
        return partial(multiply_add, cpu, kernel)
    vector, name = f"<{cpu.lanes} x float>", f"opsetc_multiply_add_{cpu.lanes}"
    operands = f"{vector} %sums, {vector} %a, {vector} %b"
    code.import_llvm(f"""
        define {vector} @{name}({operands}) {{
          %result = call {vector} asm "{kernel.in_place}", "=v,0,v,v"({operands}) nounwind memory(none)
          ret {vector} %result
        }}""")

    def call(*parts: Expr) -> Expr:
        tir = tirx.call_pure_extern(tir_type(kernel.sums, cpu.lanes), name, *(x.tir for x in parts))
        return Expr(tir, kernel.sums, cpu.lanes, parts)

    return call


def multiply(cpu: Cpu, kernel: MicroKernel, a: Expr, b: Expr) -> Expr:
    """By an instruction that does not accumulate. Left to itself, LLVM may widen the factors and halve the rate."""
    if not kernel.intrinsic or a.lanes % (cpu.lanes * kernel.depth):
        return a.astype(kernel.sums) * b.astype(kernel.sums)
    if kernel.depth > 1:
        return intrinsic(kernel.intrinsic, a, b, dtype=kernel.sums)
    return _by_vectors(kernel.intrinsic, kernel.sums, cpu.lanes, a, b)


def can_compress(cpu: Cpu) -> bool:
    return bool(cpu.intrinsics.compress or cpu.intrinsics.permute)


def compress(code: Code, cpu: Cpu, kept: Expr, vectors: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """Each vector with the `kept` lanes at its front, and how many those are."""
    names = cpu.intrinsics
    if names.compress:
        return [intrinsic(names.compress, x, kept, const(0, x.dtype, x.lanes)) for x in vectors], maths.count_true(kept)
    assert names.sign_bits and names.permute
    is_dropped = ~np.arange(1 << cpu.lanes)[:, None] >> np.arange(cpu.lanes) & 1
    orders = code.table(np.argsort(is_dropped, 1, kind="stable").astype("uint8"))
    signs = select(kept, const(-1, "int32", cpu.lanes), 0).bitcast("float32")
    bits = code.let(Expr(tirx.call_llvm_pure_intrin("int32", names.sign_bits, signs.tir), "int32", 1, [signs]))
    order = code.let(orders.vector([bits.astype("int64"), 0], cpu.lanes).astype("int32"))
    moved = [intrinsic(names.permute, x.bitcast("int32"), order).bitcast(x.dtype) for x in vectors]
    return moved, intrinsic("llvm.ctpop", bits).astype("int64")


def _by_vectors(name: str, dtype: str, lanes: int, a: Expr, b: Expr) -> Expr:
    """An intrinsic that gives `lanes` elements. LLVM does not split longer vectors for it."""

    def call(x: Expr, y: Expr) -> Expr:
        return Expr(tirx.call_llvm_pure_intrin(f"{dtype}x{lanes}", name, x.tir, y.tir), dtype, lanes, [x, y])

    def split(a: Expr, b: Expr) -> Expr:
        parts = [range(start, start + lanes) for start in range(0, a.lanes, lanes)]
        first, *others = (call(a.shuffle(x), b.shuffle(x)) for x in parts)
        return first.shuffle(range(a.lanes), *others)

    return let(a, lambda a: let(b, lambda b: split(a, b)))
