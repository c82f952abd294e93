"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.importers.onnx.microsoft import converts_contrib
from opsetc.importers.onnx.microsoft.fused import plus
from opsetc.importers.onnx.microsoft.quantized import matmul_integer_to_float
from opsetc.importers.onnx.node import OnnxNode
from opsetc.relay_ops.core.arithmetic import Abs, at_least, at_most, like, where
from opsetc.relay_ops.core.attention import attend_by_groups, attention_scale
from opsetc.relay_ops.core.conversion import cast, narrowed, widened
from opsetc.relay_ops.core.movement import arange, broadcast_to, concat, item, narrow, split, stack, take, transpose
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import require_rank, require_shape, single_int


def _by_head(node: OnnxNode, x: Value) -> Value:
    """[batch, tokens, heads * size] as [batch, heads, tokens, size]. What has four axes is that already."""
    require(x.rank in (3, 4), f"queries, keys and values must have 3 or 4 axes, but one is {x}")
    return x if x.rank == 4 else transpose(reshape(x, [*x.shape[:2], node.int_attr("num_heads"), -1]), [0, 2, 1, 3])


def _visible(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys the queries may see, from lengths, from ends and starts, or from zeros and ones."""
    if mask.rank > 1:
        require(mask.rank <= 3, f"a mask such as {mask} is not supported")
        return unsqueeze(mask > 0, *[1, 2][: 4 - mask.rank])
    has_starts = 1 - dims.equal(mask.size, batch)
    require(dims.equal(mask.size, batch + has_starts * batch), f"a mask such as {mask} is not supported")
    ends, starts = (unsqueeze(narrow(cast(mask, "int64"), 0, at, batch), 1, 2, 3) for at in (0, mask.size - batch))
    return (arange(keys) < ends) & (arange(keys) >= starts * has_starts)


def _causal(queries: Dim, keys: Dim, past: Dim) -> Value:
    """Query i sees the past and the first i + 1 new keys. ONNX Runtime lets the last one see all, however many."""
    rows = unsqueeze(arange(queries), 1)
    in_order = arange(keys) <= rows + past
    return in_order if keys == past + queries else in_order | (rows >= queries - 1)


def _attend(
    node: OnnxNode, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None, past: Dim
) -> Value:
    """On tensors that are split by head, giving one that is not. The first `past` keys come from a cache."""
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    penalty, zero = node.float_attr("mask_filter_value", -10000.0), like(widened(query), 0)
    masking = where(_visible(mask, batch, keys), zero, penalty) if mask else None
    is_causal = node.bool_attr("unidirectional")
    is_plain = not (mask or bias) and keys == past + queries  # a range of keys then says it all
    if is_causal and not is_plain:
        # In ONNX Runtime the future has the lowest finite score, so it ties with padding whose penalty is that too.
        future = np.finfo("float32").min if mask else -np.inf
        masking = where(_causal(queries, keys, past), masking or zero, future)
    offsets = [x for x in (bias and widened(bias), masking) if x]
    offset = plus(*offsets) if offsets else None
    scale = node.float_attr("scale", 0.0) or None
    operands = [widened(x) for x in (query, key, value)]
    if is_causal and is_plain:
        ends = unsqueeze(arange(queries), 0, 1, 3) + (past + 1)
        factor = attention_scale(operands[0], constant(scale) if scale else None)
        y = attend_by_groups(operands[0], operands[1], operands[2], factor, adds_limits=True, ends=ends)
    else:
        y = node.standard("Attention", *operands, offset, scale=scale)
    return narrowed(reshape(transpose(y, [0, 2, 1, 3]), [batch, queries, heads * y.shape[3]]), query.dtype)


@converts_contrib("Attention")
def attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
) -> list[Value]:
    widths = _widths(node, x, weights)
    biases = split(bias, 0, widths) if bias else [None] * 3
    projected = [
        plus(node.standard("MatMul", x, part), offset) for part, offset in zip(split(weights, 1, widths), biases)
    ]
    return _self_attention(node, projected, mask, past, attention_bias)


@converts_contrib("QAttention")
def quantized_attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    w_zero: Value | None,
    past: Value | None,
) -> list[Value]:
    """Only the projections are on integers."""
    widths = _widths(node, x, weights)

    def thirds(y: Value | None) -> Sequence[Any]:
        return split(y, -1, widths) if y and y.size != 1 else [y] * 3

    parts = zip(*map(thirds, (weights, w_scale, w_zero, bias)))
    projected = [matmul_integer_to_float(node, x, w, x_scale, scale, x_zero, zero, b) for w, scale, zero, b in parts]
    return _self_attention(node, projected, mask, past, None)


def _widths(node: OnnxNode, x: Value, weights: Value) -> Sequence[Dim]:
    """Of the queries, the keys and the values."""
    for name in ("do_rotary", "past_present_share_buffer"):
        require(not node.bool_attr(name), f"{name} is not supported")
    node.int_attr("rotary_embedding_dim", 0)  # it means nothing without do_rotary
    require_rank(x, 3)
    require_rank(weights, 2, "the weights")
    widths: Sequence[Dim] = node.ints_attr("qkv_hidden_sizes", []) or [weights.shape[1] // 3] * 3
    require(len(widths) == 3 and dims.equal(sum(widths), weights.shape[1]), f"{widths} do not make up {weights}")
    return widths


def _self_attention(
    node: OnnxNode, projected: Sequence[Value], mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    query, key, value = (_by_head(node, x) for x in projected)
    if past:
        key, value = (concat([item(past, 0, i), new], 2) for i, new in enumerate((key, value)))
    y = _attend(node, query, key, value, mask, bias, key.shape[2] - query.shape[2])
    return [y, stack([key, value])] if node.wants(1) else [y]


def _unpacked(x: Value, count: int) -> list[Value]:
    """From [batch, tokens, heads, count, size], each as [batch, tokens, heads * size]."""
    require_shape(x, [None, None, None, count, None], "a packed input")
    return [reshape(item(x, 3, i), [*x.shape[:2], x.shape[2] * x.shape[4]]) for i in range(count)]


@converts_contrib("MultiHeadAttention")
def multi_head_attention(
    node: OnnxNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
) -> list[Value]:
    if key is None:
        query, key, value = _unpacked(query, 3)
    elif value is None:
        key, value = _unpacked(key, 2)
    if bias:
        require_rank(query, 3, "the query")
        width = query.shape[2]
        biases = split(bias, 0, [width, width, bias.size - 2 * width])
        # Keys and values that are split by head come from a cache, and have their bias already.
        query, key, value = (x + offset if x.rank == 3 else x for x, offset in zip((query, key, value), biases))
    query, key, value = (_by_head(node, x) for x in (query, key, value))
    past: Dim = 0
    if past_key and past_value:
        key, value, past = concat([past_key, key], 2), concat([past_value, value], 2), past_key.shape[2]
    return [_attend(node, query, key, value, mask, attention_bias, past), key, value]


@converts_contrib("RelativePositionBias")
def relative_position_bias(node: OnnxNode, table: Value, queries: Value, keys: Value) -> Value:
    """T5's: a bucket for each short distance, and then ones that grow geometrically. The table lies head by head."""
    require_rank(table, 2, "the table")
    is_two_sided, farthest = node.bool_attr("is_bidirectional"), node.int_attr("max_distance")
    buckets = int(table.shape[0]) // (1 + is_two_sided)
    exact = buckets // 2
    require(0 < exact < farthest, f"a max_distance of {farthest} does not suit the table {table}")
    ahead = arange(single_int(keys, "key_length")) - unsqueeze(arange(single_int(queries, "query_length")), 1)
    distances = Abs()(ahead) if is_two_sided else at_least(-ahead, 0)
    growth = node.standard("Log", cast(at_least(distances, exact), "float32") / exact) / math.log(farthest / exact)
    chosen = where(
        distances < exact, distances, at_most(exact + cast(growth * (buckets - exact), "int64"), buckets - 1)
    )
    chosen = where(ahead > 0, chosen + buckets, chosen) if is_two_sided else chosen
    return unsqueeze(take(reshape(table, table.shape[::-1]), chosen, 1), 0)


@converts_contrib("RotaryEmbedding")
def rotary_embedding(node: OnnxNode, x: Value, positions: Value, cosines: Value, sines: Value) -> Value:
    require(not node.bool_attr("is_packed_batching"), "is_packed_batching is not supported")
    require(node.float_attr("scale", 1.0) == 1, "a scale is not supported")
    require(x.rank in (3, 4), f"the input must have 3 or 4 axes, but is {x}")
    require(cosines.rank == 2 and cosines.shape[1] != 0, f"the cache must be a matrix with columns, but is {cosines}")
    batch, tokens = x.shape[0], x.shape[-2]
    if positions.rank < 2:  # only the first token's position is given
        positions = broadcast_to(arange(tokens) + positions, [batch, tokens])
    heads = node.int_attr("num_heads", 0) or (int(x.shape[2] // (2 * cosines.shape[1])) if x.rank == 3 else None)
    pairs = node.int_attr("rotary_embedding_dim", 0) // 2
    if pairs > 0 and dims.certain(cosines.shape[1] > pairs):
        size = x.shape[3] if x.rank == 4 else x.shape[2] // max(heads or 0, 1)
        require(dims.equal(cosines.shape[1], size // 2), f"the cache {cosines} suits neither the heads nor what turns")
        require_shape(sines, cosines.shape, "sin_cache")
        # ONNX Runtime takes a cache as wide as half a head, but reads it as if its rows had just the angles needed.
        rows = cosines.shape[0]
        cosines, sines = (
            reshape(narrow(reshape(y, [y.size]), 0, 0, rows * pairs), [rows, pairs]) for y in (cosines, sines)
        )
    options = node.passed_on("interleaved", "rotary_embedding_dim")
    return node.standard("RotaryEmbedding", x, cosines, sines, positions, num_heads=heads, **options)
