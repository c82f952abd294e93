"""The core op of attention, and what its other forms need to arrive at it: scales, masks and heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.relay_ops.core.arithmetic import equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import arange, broadcast_to, concat, move_axis, narrow
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.resampling import real
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.transcendental import Sqrt, Tanh
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_rank

T = TypeVar("T")
EXTRAS = ("bias", "starts", "ends", "sinks")


@op(INTERNAL, schedule="attention")
class Attention(Op):
    """softmax(scale * queries @ keys + bias) @ values. The keys come transposed.

    The inputs after the values broadcast over the scores, and all but the bias have one number for a query:

    - `starts` and `ends`: the query sees only the keys in that range. What no query sees may hold anything.
    - `sinks`: one more score, whose share of the softmax is dropped.
    """

    scale: float
    extras: tuple[str, ...] = ("bias",)  # which of `EXTRAS` the inputs after the values are
    softcap: float = 0  # if positive, tanh keeps the scores below it, before the bias is added
    zeroes_nan: bool = False  # weights that are NaN count as 0, as PyTorch has it for a query that sees no key
    bias_replaces: bool = False  # where the bias is not 0, it takes the place of the score
    adds_limits: bool = False  # `starts` and `ends` stand for a bias of -inf, which does not hide a NaN
    rounds_to: str | None = None  # the 16-bit type to which a kernel may round the operands of the two products

    def named(self, extras: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.extras, extras))

    def expand(self, queries: Value, keys: Value, values: Value, *extras: Value) -> Value:
        bias, starts, ends, sinks = map(self.named(extras).get, EXTRAS)
        count = keys.shape[-1]
        is_visible = visible(count, starts, ends)
        if is_visible and self.adds_limits:
            assert not self.bias_replaces
            mask = as_bias(is_visible, queries.dtype)
            rest = {"bias": mask + bias if bias else mask} | ({"sinks": sinks} if sinks else {})
            return replace(self, extras=tuple(rest), adds_limits=False)(queries, keys, values, *rest.values())
        scores = BatchMatMul()(queries, keys) * self.scale
        scores = Tanh()(scores / self.softcap) * self.softcap if self.softcap > 0 else scores
        if bias:
            scores = where(equal(bias, 0), scores, bias) if self.bias_replaces else scores + bias
        if is_visible:
            scores = where(is_visible, scores, -math.inf)
            values = where(move_axis(reduce("max", is_visible, [-2], keep_dims=True), -1, -2), values, 0)
        if sinks:
            scores = concat([scores, broadcast_to(sinks, [*scores.shape[:-1], 1])], -1)
        weights = Softmax(-1)(scores)
        weights = where(equal(weights, weights), weights, 0) if self.zeroes_nan else weights
        return BatchMatMul()(narrow(weights, -1, 0, count) if sinks else weights, values)


def visible(count: Dim, starts: Value | None, ends: Value | None) -> Value | None:
    """Which of `count` keys each query sees, if there are limits."""
    if starts and ends:
        return (arange(count) >= starts) & (arange(count) < ends)
    return arange(count) >= starts if starts else ends and arange(count) < ends


def attention_scale(query: Value, given: Value | None = None) -> Value:
    """The scalar that multiplies the scores."""
    if not given:
        return 1 / Sqrt()(real(query.shape[-1], query.dtype))
    require(given.size == 1, f"the scale must be one number, but is {given}")
    return cast(reshape(given, []), query.dtype)


def as_bias(mask: Value, dtype: str) -> Value:
    """What a mask adds to the scores. A boolean one is true where a query may attend."""
    return where(mask, constant(0, dtype), -math.inf) if mask.dtype == "bool" else cast(mask, dtype)


def attend(
    queries: Value,
    keys: Value,
    values: Value,
    scale: Value,
    softcap: float = 0,
    adds_limits: bool = False,
    **extras: Value | None,
) -> Value:
    """`Attention` for a scale that may be known only at run time. The keys come transposed."""
    given = {name: x for name, x in extras.items() if x}
    queries, factor = (queries, float(scale.array())) if scale.foldable else (queries * scale, 1.0)
    return Attention(factor, tuple(given), softcap, adds_limits=adds_limits)(queries, keys, values, *given.values())


def attend_by_groups(
    queries: Value,
    keys: Value,
    values: Value,
    scale: Value,
    softcap: float = 0,
    adds_limits: bool = False,
    **extras: Value | None,
) -> Value:
    """On [batch, heads, tokens, size], where several heads of queries may share one of keys and values."""
    shape, groups = [*queries.shape[:3], values.shape[3]], keys.shape[1]
    keys = move_axis(keys, 2, 3)
    if queries.shape[1] != groups:
        queries, keys, values = (by_groups(x, groups) for x in (queries, keys, values))
        extras = {name: x and by_groups(x, groups) for name, x in extras.items()}
    return reshape(attend(queries, keys, values, scale, softcap, adds_limits, **extras), shape)


def split_heads(x: Value, heads: Dim) -> Value:
    """From [batch, tokens, heads * width] to [batch, heads, tokens, width]."""
    require_rank(x, 3)
    require(dims.all_of(heads > 0, dims.equal(x.shape[2] % dims.maximum(heads, 1), 0)), f"{x} has no {heads} heads")
    return move_axis(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 2, 1)


def join_heads(x: Value) -> Value:
    return reshape(move_axis(x, 1, 2), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def by_groups(x: Value, groups: Dim) -> Value:
    """[batch, heads, ...] as [batch, groups, heads a group, ...], so that a group's queries share its keys.

    A single head stays single, and broadcasts.
    """
    groups = dims.select(dims.equal(x.shape[1], 1), 1, groups)
    heads = dims.floordiv(x.shape[1], groups)
    require(dims.equal(heads * groups, x.shape[1]), f"the heads of {x} do not make {groups} groups")
    return reshape(x, [x.shape[0], groups, heads, *x.shape[2:]])
