"""Instructions of NEON that LLVM does not find by itself."""

from __future__ import annotations

from opsetc.relay_ops.kernel.dialect import Dialect
from opsetc.relay_ops.kernel.expr import Expr, intrinsic, let, tirx, unify


class NeonDialect(Dialect):
    def native(self, operation: str, a: Expr, b: Expr) -> Expr | None:
        if operation in ("Max", "Min"):
            is_supported = a.dtype in ("float32", "float64")
            return intrinsic("llvm.maximum" if operation == "Max" else "llvm.minimum", a, b) if is_supported else None
        if a.lanes % 4:
            return None
        if operation == "HighMultiply":  # it saturates, as gemmlowp does, but only if both are the lowest integer
            return _by_vectors("sqrdmulh", a, b)
        if operation == "HighMultiplyDown":
            return _by_vectors("sqdmulh", a, b)
        if operation == "ShiftTiesAway":  # srshl sends ties up, so negative numbers that are to be shifted lose 1
            a = let(a, lambda a: intrinsic("llvm.sadd.sat", a, (a & -b) >> 31))
        return _by_vectors("srshl", *unify(a, -b))


def widening_product(a: Expr, b: Expr) -> Expr:
    """i16 times i16 as i32. Left to itself, LLVM may widen the factors first and multiply at half the rate."""
    return a.astype("int32") * b.astype("int32") if a.lanes % 4 else _by_vectors("smull", a, b)


def _by_vectors(instruction: str, a: Expr, b: Expr) -> Expr:
    """An instruction that gives four i32. LLVM does not split longer vectors for it."""

    def call(x: Expr, y: Expr) -> Expr:
        tir = tirx.call_llvm_pure_intrin("int32x4", f"llvm.aarch64.neon.{instruction}", x.tir, y.tir)
        return Expr(tir, "int32", 4, [x, y])

    def split(a: Expr, b: Expr) -> Expr:
        parts = [range(start, start + 4) for start in range(0, a.lanes, 4)]
        first, *others = (call(a.shuffle(x), b.shuffle(x)) for x in parts)
        return first.shuffle(range(a.lanes), *others)

    return let(a, lambda a: let(b, lambda b: split(a, b)))
