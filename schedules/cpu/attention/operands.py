"""What both of a CPU's kernels of attention do with its results."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.relay_ops.kernel import Expr, Tensor, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.attention_operands import AttentionOperands, as_f32
from opsetc.schedules.cpu.loops import vectors
from opsetc.schedules.site import Site


class Operands(AttentionOperands):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.cpu = site.cpu

    def finish(self, index: Sequence[Int], row: Int, sums: Tensor, total: Expr) -> None:
        """Store a query's weighted `sums` of values, over the `total` of its weights."""
        code, lanes = self.code, self.cpu.lanes
        total = code.let(total)
        scale = code.variable(select(self.length > 0, 1.0 / total, 0.0))  # a sum over no keys is 0, not 0 / 0
        if self.op.zeroes_nan:
            with code.when(~(total > 0)):
                scale.set(1.0)
                self._weigh_by_zero(self.head(index).values, sums)
        line = code.index(self.query_number(index, row))
        for start, count in vectors(code, self.columns, lanes):
            self.site.store(line, start, sums.vector(start, count) * scale)

    def _weigh_by_zero(self, values: Tensor, sums: Tensor) -> None:
        """It gives NaN where a value is not finite."""
        for column in self.code.loop(self.columns):
            sums[column] = 0.0
        for key, column in self.code.grid(self.length, self.columns):
            sums[column] = as_f32(values, [key, column]) * 0.0 + sums[column]
