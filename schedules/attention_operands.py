"""What every kernel of attention knows of its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import Decode
from opsetc.relay_ops.kernel import Expr, Index, Tensor, const, lift, maths, maximum, minimum, select
from opsetc.relay_ops.kernel.tensor import Int, contiguous_strides, dot, is_zero
from opsetc.schedules.site import Site, Summary
from opsetc.schedules.strided_views import StridedView, broadcast_strides, strided_view
from opsetc.schedules.typical_sizes import typical

# The largest score starts here. From -inf, the weights of a query that has seen no key yet would be NaN and not 0.
LOWEST = float(np.finfo("float32").min)


class Head(NamedTuple):
    queries: Tensor  # [rows, depth]
    keys: Tensor  # [length, depth]
    values: Tensor  # [length, columns]
    bias: Tensor | None = None  # [rows, length]
    starts: Tensor | None = None  # [rows, 1], as are the next two
    ends: Tensor | None = None
    sinks: Tensor | None = None


def as_f32(x: Tensor, index: Index, lanes: int = 1) -> Expr:
    """Adjacent elements of keys or values, which may be held in 16 bits."""
    loaded = x.vector(index, lanes)
    return Decode(x.dtype).scalar(loaded) if x.dtype == "bfloat16" else loaded.astype("float32")


def rows_from(x: Tensor, first: Int) -> Tensor:
    return x.view(x.shape, x.strides, x.offset([first]))


class AttentionOperands:
    def __init__(self, site: Site) -> None:
        self.site, self.code = site, site.code
        self.op: Attention = site.op
        *self.batch, self.rows, self.columns = site.anchor.outputs[0].shape
        self.depth, self.length = site.anchor.inputs[1].shape[-2:]
        rank = len(self.batch)
        self.whole = Head(
            self._spread(0, self.rows, self.depth),
            self._spread(1, self.depth, self.length).transposed([*range(rank), rank + 1, rank]),
            self._spread(2, self.length, self.columns),
            **{
                name: self._spread(position, self.rows, self.length if name == "bias" else 1)
                for name, position in self.op.named(range(3, len(site.anchor.inputs))).items()
            },
        )
        self.has_limits = bool(self.whole.starts or self.whole.ends)

    @property
    def summary(self) -> Summary:
        products = dims.product(self.batch) * self.rows * self.length * (self.depth + self.columns)
        return Summary("attention", flops=2 * typical(products))

    @property
    def sharers(self) -> int:
        """How many neighbouring heads have the same keys and values."""
        if not self.batch or not isinstance(self.batch[-1], int):
            return 1
        shared = (self.whole.keys, self.whole.values, self.whole.starts, self.whole.ends)
        return self.batch[-1] if all(is_zero(operand.strides[-3]) for operand in shared if operand) else 1

    def view_of(self, position: int) -> StridedView:
        site, views = self.site, self.site.group.template.pattern.views
        value = site.anchor.inputs[position]
        return strided_view(value, lambda node: site.is_fused(node.outputs[0]) and views(site.anchor, position, node))

    def _spread(self, position: int, *matrix: Dim) -> Tensor:
        """The operand with all the axes of the batch, and with strides of 0 where it is broadcast."""
        view, shape = self.view_of(position), [*self.batch, *matrix]
        strides = broadcast_strides(self.site.anchor.inputs[position].shape, view.strides, shape)
        return self.site.memory(view.source).view(shape, strides, view.offset)

    def head(self, index: Sequence[Int]) -> Head:
        return Head(*(x and x.at(*index) for x in self.whole))  # type: ignore[arg-type]

    def query_number(self, index: Sequence[Int], row: Int) -> Int:
        """The row of the result, as the epilogue counts them."""
        return dot([*index, row], contiguous_strides([*self.batch, self.rows]))

    def limits(self, head: Head, row: Int) -> tuple[Expr, Expr]:
        """The keys that a query sees, as a range within those that there are."""
        start, end = (
            self.code.let(maths.clamp(x[row, 0].astype("int64"), 0, lift(self.length)) if x else default)
            for x, default in ((head.starts, 0), (head.ends, self.length))
        )
        return start, end

    def span(self, head: Head) -> tuple[Expr, Expr]:
        """The keys from which a NaN can reach a query of this head."""
        if self.op.adds_limits or not self.has_limits:
            return lift(0), lift(self.length)
        low, high = self.code.variable(lift(self.length)), self.code.variable(0)
        for row in self.code.loop(self.rows):
            start, end = self.limits(head, row)
            low.set(minimum(low, start))
            high.set(maximum(high, end))
        return self.code.let(low), self.code.let(maximum(high, low))

    def capped(self, score: Expr) -> Expr:
        cap = self.op.softcap
        return maths.tanh(score * (1 / cap)) * cap if cap > 0 else score

    def biased(self, score: Expr, bias: Expr) -> Expr:
        if not self.op.bias_replaces:
            return score + bias
        bias = self.code.let(bias.broadcast(score.lanes))
        return select(bias == 0, score, bias)

    def hidden(self, score: Expr) -> Expr:
        return score + -math.inf if self.op.adds_limits else const(-math.inf, "float32", score.lanes)
