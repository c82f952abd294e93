"""Fused activations, normalisations, matrix products and convolutions."""

from __future__ import annotations

from opsetc.errors import ModelError
from opsetc.graph import Value, constant, require
from opsetc.importers.onnx.half_precision import in_full_precision
from opsetc.importers.onnx.microsoft import converts_contrib
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.relay_ops.core.arithmetic import equal
from opsetc.relay_ops.core.conversion import cast, narrowed, widened
from opsetc.relay_ops.core.movement import arange, full, move_axis, split
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.declaration import require_rank

LAYER_NORM_EPSILON = 1e-12


def plus(x: Value, *addends: Value | None) -> Value:
    for addend in filter(None, addends):
        x += addend
    return x


@converts_contrib("Gelu", "BiasGelu", "FastGelu")
@in_full_precision
def gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return node.standard("Gelu", plus(x, bias), approximate="tanh" if node.op_type == "FastGelu" else "none")


@converts_contrib("GemmFastGelu")
@in_full_precision
def gemm_fast_gelu(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return node.standard("Gelu", plus(node.standard("MatMul", x, weights), bias), approximate="tanh")


@converts_contrib("QuickGelu")
def quick_gelu(node: OnnxNode, x: Value) -> Value:
    return node.standard("Swish", x, alpha=node.float_attr("alpha", 1.702))


@converts_contrib("BiasSplitGelu")
@in_full_precision
def bias_split_gelu(node: OnnxNode, x: Value, bias: Value) -> Value:
    require(x.rank > 0 and x.shape[-1] % 2 < 1, f"the last axis of {x} has no two halves")
    linear, gate = split(x + bias, -1, [x.shape[-1] // 2] * 2)
    return linear * node.standard("Gelu", gate)


@converts_contrib("BiasAdd")
@in_full_precision
def bias_add(node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@converts("SimplifiedLayerNormalization")  # ONNX Runtime puts it in the standard domain
def simplified_layer_normalization(node: OnnxNode, x: Value, scale: Value) -> Value:
    axis, epsilon = node.int_attr("axis", -1), node.float_attr("epsilon", 1e-5)
    return node.standard("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


@converts_contrib("SkipLayerNormalization")
def skip_layer_normalization(
    node: OnnxNode, x: Value, skip: Value, scale: Value, shift: Value | None, bias: Value | None
) -> list[Value | None]:
    total = plus(widened(x), widened(skip), bias and widened(bias))
    kind = "RMSNormalization" if "Simplified" in node.op_type else "LayerNormalization"
    epsilon = node.float_attr("epsilon", LAYER_NORM_EPSILON)
    normalised = node.standard(kind, total, widened(scale), shift and widened(shift), epsilon=epsilon)
    return [narrowed(normalised, x.dtype), None, None, narrowed(total, x.dtype)]  # the statistics are only for training


@converts_contrib("SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None
) -> list[Value | None]:
    return skip_layer_normalization(node, x, skip, scale, None, bias)


@converts_contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    node: OnnxNode,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    position_ids: Value | None,
) -> list[Value]:
    node.int_attr("mask_index_type", 0)  # says only whether the second output is worth computing
    require_rank(ids, 2, "the ids")
    lookups = [(words, ids), (positions, position_ids or arange(ids.shape[1])), (segments, segment_ids)]
    total = plus(*(widened(node.standard("Gather", table, rows)) for table, rows in lookups if table and rows))
    epsilon = node.float_attr("epsilon", LAYER_NORM_EPSILON)
    normalised = node.standard("LayerNormalization", total, widened(scale), widened(shift), epsilon=epsilon)
    lengths = reduce("sum", cast(equal(mask, 1), "int32"), [1]) if mask else full(ids.shape[:1], 0, "int32")
    return [narrowed(normalised, words.dtype), lengths, narrowed(total, words.dtype)]


@converts_contrib("FusedMatMul", "TransposeMatMul")
@in_full_precision
def fused_matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    def arranged(x: Value, which: str) -> Value:
        rows_come_first, is_transposed = node.bool_attr(f"transBatch{which}"), node.bool_attr(f"trans{which}")
        x = move_axis(x, 0, -2) if rows_come_first else x
        return move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    product, alpha = node.standard("MatMul", arranged(a, "A"), arranged(b, "B")), node.float_attr("alpha", 1.0)
    return product if alpha == 1 else product * alpha


@converts_contrib("FusedGemm")
@in_full_precision
def fused_gemm(node: OnnxNode, a: Value, b: Value, c: Value | None) -> Value:
    y = node.standard("Gemm", a, b, c, **node.passed_on("alpha", "beta", "transA", "transB"))
    coefficients = {name: node.float_attr(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    return node.standard(node.str_attr("activation", "Identity"), y, **coefficients)


@converts_contrib("FusedConv")
@in_full_precision
def fused_conv(node: OnnxNode, x: Value, weights: Value, bias: Value | None, residual: Value | None) -> Value:
    geometry = node.passed_on("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    y = plus(node.standard("Conv", x, weights, bias, **geometry), residual)
    activation, coefficients = node.str_attr("activation", "Identity"), node.floats_attr("activation_params", [])
    if activation == "Clip":
        return node.standard("Clip", y, *(constant(bound, y.dtype) for bound in coefficients))
    if activation == "HardSwish":  # its coefficients are fixed
        return node.standard(activation, y)
    if len(coefficients) > 2:
        raise ModelError(f"{activation} cannot take the parameters {coefficients}")
    return node.standard(activation, y, **dict(zip(("alpha", "beta"), coefficients)))
