"""Looking bytes up in a table of 256, by the instructions that shuffle the bytes of registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from opsetc.dtypes import BYTES
from opsetc.graph import Node
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, select
from opsetc.relay_ops.kernel.expr import intrinsic
from opsetc.relay_ops.movement import Take
from opsetc.schedules.loops import row_pieces, vectors
from opsetc.schedules.site import Site, schedule
from opsetc.targets import Cpu

ENTRIES = 256


def is_lookup(node: Node) -> bool:
    """A negative index counts from the end, so for both types of index its bits are the position."""
    if not isinstance(node.op, Take):
        return False
    table, indices = node.inputs
    return table.foldable and table.shape == (ENTRIES,) and table.dtype in BYTES and indices.dtype in BYTES


@schedule("injective", accepts=is_lookup)
def lookup(site: Site) -> None:
    code, width = site.code, 4 * site.cpu.lanes
    table, x, out = (tensor.flat for tensor in (*map(site.tensor, site.anchor.inputs), *site.outputs))
    for _, first, end in row_pieces(code, (), out.size):
        entries_at = _in_registers(code, site.cpu, table)
        for start, count in vectors(code, code.index(end - first), width):
            positions = code.let(x.vector(first + start, count).bitcast("uint8"))
            if count == 1:
                out[first + start] = table[positions.astype("int64")]
            else:
                whole = code.let(_repeated(positions, width))
                out[first + start] = entries_at(whole).shuffle(range(count)).bitcast(out.dtype)


def _repeated(x: Expr, lanes: int) -> Expr:
    return x.shuffle(range(lanes), *[x] * ((lanes - 1) // x.lanes))


def _in_registers(code: Code, cpu: Cpu, table: Tensor) -> Callable[[Expr], Expr]:
    """One instruction reaches only a part of the table, and gives 0 for the positions beyond it."""
    width = 4 * cpu.lanes
    instruction, registers, length = (
        (_on_neon, 4, 16)
        if cpu.architecture == "aarch64"
        else (_across_vectors, 2, width)
        if cpu.permutes_bytes
        else (_within_16_bytes, 1, 16)
    )

    def register(start: int) -> Expr:
        return code.let(_repeated(table.vector(start, length).bitcast("uint8"), width))

    parts = {
        start: [register(start + i * length) for i in range(registers)]
        for start in range(0, ENTRIES, registers * length)
    }
    return lambda positions: functools.reduce(
        operator.or_, (instruction(code.let(positions ^ start), *part) for start, part in parts.items())
    )


def _on_neon(positions: Expr, *part: Expr) -> Expr:
    return intrinsic("llvm.aarch64.neon.tbl4", *part, positions)


def _across_vectors(positions: Expr, low: Expr, high: Expr) -> Expr:
    found = intrinsic("llvm.x86.avx512.vpermi2var.qi.512", low, positions, high)
    return select(positions < 128, found, 0)


def _within_16_bytes(positions: Expr, part: Expr) -> Expr:
    """The instruction gives 0 if a position's top bit is set, which the saturating sum does from 16 on."""
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[part.lanes]
    return intrinsic(f"llvm.x86.{name}", part, intrinsic("llvm.uadd.sat", positions, const(112, "uint8", part.lanes)))
