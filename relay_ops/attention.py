"""Scaled dot-product attention with its masks, heads and rotary positions, on top of the core `Attention`."""

from __future__ import annotations

import math

from opsetc.dtypes import FLOATS
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.relay_ops.arithmetic import where
from opsetc.relay_ops.conversion import cast
from opsetc.relay_ops.declaration import Op, op, require_rank, require_shape, require_type, same_type
from opsetc.relay_ops.matmul import BatchMatMul
from opsetc.relay_ops.movement import arange, broadcast_to, concat, move_axis, narrow, stack
from opsetc.relay_ops.resampling import real
from opsetc.relay_ops.shapes import reshape, unsqueeze
from opsetc.relay_ops.softmax import Attention, Softmax
from opsetc.relay_ops.transcendental import Sqrt


@op(since=13)
class ScaledDotProductAttention(Op):
    causal: bool = False  # in place of the mask

    def expand(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        scale: Value | None = None,
        sink: Value | None = None,
    ) -> Value:
        require_type(query, FLOATS, "the query")
        same_type(query, key, value)
        require(min(query.rank, key.rank, value.rank) >= 3, "the query, key and value need at least 3 axes")
        if self.causal:
            mask = arange(key.shape[-2]) <= unsqueeze(arange(query.shape[-2]), 1)
        elif mask and mask.rank == 0 and mask.foldable and not mask.array():  # how a model says that it has no mask
            mask = None
        bias, keys = mask and as_bias(mask, query.dtype), move_axis(key, -1, -2)
        if not sink:
            return attend(query, keys, value, attention_scale(query, scale), bias)
        scores = BatchMatMul()(query, keys) * attention_scale(query, scale)
        scores = scores + bias if bias else scores
        shares = Softmax(-1)(concat([scores, broadcast_to(sink, [*scores.shape[:-1], 1])], -1))
        return BatchMatMul()(narrow(shares, -1, 0, scores.shape[-1]), value)


def attention_scale(query: Value, given: Value | None = None) -> Value:
    """The scalar that multiplies the scores."""
    if not given:
        return 1 / Sqrt()(real(query.shape[-1], query.dtype))
    require(given.size == 1, f"the scale must be one number, but is {given}")
    return cast(reshape(given, []), query.dtype)


def as_bias(mask: Value, dtype: str) -> Value:
    """What a mask adds to the scores. A boolean one is true where a query may attend."""
    return where(mask, constant(0, dtype), -math.inf) if mask.dtype == "bool" else cast(mask, dtype)


def attend(queries: Value, keys: Value, values: Value, scale: Value, bias: Value | None = None) -> Value:
    """`Attention` for a scale that may be known only at run time. The keys come transposed."""
    operands = (keys, values, bias) if bias else (keys, values)
    if scale.foldable:
        return Attention(float(scale.array()))(queries, *operands)
    return Attention(1)(queries * scale, *operands)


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


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """Rotary positions: pairs from the start of the last axis turn, one pair for each element of `cos` and `sin`.

    A pair is two neighbours if `interleaved`, and otherwise one element from each half of the part that turns.
    """
    pairs = cos.shape[-1]
    require_shape(sin, cos.shape, "the sines")
    require(2 * pairs <= x.shape[-1], f"{x} is too narrow for {pairs} angles")
    first, second = (narrow(x, -1, i, pairs, 2) if interleaved else narrow(x, -1, i * pairs, pairs) for i in (0, 1))
    turned = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        turned = [reshape(stack(turned, -1), [*x.shape[:-1], 2 * pairs])]
    rest = [] if x.shape[-1] == 2 * pairs else [narrow(x, -1, 2 * pairs, x.shape[-1] - 2 * pairs)]
    return concat([*turned, *rest], -1)
