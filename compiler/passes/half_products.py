"""Letting the products of an f16 or bf16 model round their operands to that type, as the contract allows on a GPU."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opsetc.dtypes import FLOATS, HALF_FLOATS, Array, float_info, numpy_type
from opsetc.graph import Graph, Node, Value, constant, dims
from opsetc.graph.quantized import QuantizedTensor
from opsetc.graph.subgraph import graphs_in
from opsetc.passes import layout
from opsetc.passes.rewriting import Context, Pass, Skip
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import Convert, ConvertLike, cast
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.half_products import HalfConv, HalfMatMul
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.shapes import View, reshape
from opsetc.schedules import Backend
from opsetc.schedules.layer import channel_axis_of
from opsetc.schedules.strided_views import is_widening
from opsetc.schedules.typical_sizes import typical

LARGEST_EXPONENT = 14  # of an output's weights after scaling; those 2^28 times smaller then still have all their bits
FEWEST_ROWS = 8  # fewer may go to a kernel that streams the weights, and reads f32
FLOAT16 = float_info("float16")


def half_types(model: Graph) -> dict[str, str]:
    """By name, the nodes of a model whose floats come and go in one type of 16 bits, and that type.

    Names last through the passes, which take away every other trace of it. Constants do not count.
    """
    types: dict[str, set[str]] = defaultdict(set)
    for graph in graphs_in(model):
        crossing: list[tuple[Node | None, Value]] = [(None, x) for x in graph.results]
        crossing += [(node, x) for node in graph.nodes for x in node.inputs if not x.node or x.node.name != node.name]
        for reader, x in crossing:
            for node in (reader, x.node):
                if node and x.dtype in FLOATS and not x.foldable:
                    types[node.name].add(x.dtype)
        for node in graph.nodes:  # as within a function that multiplies in f32 on purpose
            if isinstance(node.op, Convert | ConvertLike) and node.outputs[0].dtype in FLOATS:
                types[node.name].add(node.outputs[0].dtype)
    return {name: dtype for name, (dtype, *others) in types.items() if name and dtype in HALF_FLOATS and not others}


def round_operands(graph: Graph, context: Context) -> Graph:
    if not (context.backend.multiplies_halves and context.half_types):
        return graph
    rules, fed_floats = Pass(), {node.name for inner in graphs_in(graph) for node in _fed_floats(inner, context)}
    rules.rule(View)(layout.merge_views)

    @rules.rule(Attention)
    def round_in_attention(node: Node, context: Context) -> Value | Skip:
        assert isinstance(node.op, Attention)
        if node.op.rounds_to or node.name not in context.half_types or not context.backend.template_for(node):
            return Skip("it is not of an f16 or bf16 model, has no template, or may round already")
        return replace(node.op, rounds_to=context.half_types[node.name])(*node.inputs)

    @rules.rule(Conv, BatchMatMul)
    def round_in_layer(node: Node, context: Context) -> Value | Skip:
        if not (dtype := _rounding_type(node, context)):
            return Skip("it is not a GEMM of an f16 or bf16 model, its weights would not fit, or it may round already")
        (x, weights, *rest), scales = node.inputs, None
        if _can_read_halves(node):
            source = _unviewed(x)
            if is_widening(source) and source.inputs[0].dtype == dtype:
                x = reshape(source.inputs[0], x.shape)
            elif node.name not in fed_floats:
                x = reshape(cast(source, dtype), x.shape)
        if dtype == "float16" and weights.foldable and not weights.quantized and not _is_exact(weights.array(), dtype):
            weights, scales = _normalised(node)
        y = (HalfConv if isinstance(node.op, Conv) else HalfMatMul)(**vars(node.op), rounds_to=dtype)(x, weights, *rest)
        return y * scales if scales else y

    return rules(graph, context)


def _rounding_type(node: Node, context: Context) -> str | None:
    dtype = context.half_types.get(node.name)
    if not dtype or type(node.op) not in (Conv, BatchMatMul) or not context.backend.is_gemm(node):
        return None
    codes = node.inputs[1].quantized if node.inputs[1].foldable else None
    return None if dtype == "float16" and codes and not _suits_float16(codes) else dtype


def _suits_float16(codes: QuantizedTensor) -> bool:
    """Whether any factor that was folded into their scales has left them within the range of f16."""
    steps = np.abs(codes.levels).max() if codes.levels is not None else 2.0**codes.bits
    largest = (steps + np.abs(codes.zero_points.astype("float32"))) * np.abs(codes.scales)
    return bool(largest.max() <= FLOAT16.max and np.median(largest) >= FLOAT16.tiny / FLOAT16.eps**0.5)


def _is_exact(weights: Array, dtype: str) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(weights.astype(numpy_type(dtype)), weights, equal_nan=True)


def _normalised(layer: Node) -> tuple[Value, Value]:
    """Its weights over a power of two for each output, and those. A folded batch norm can leave the range of f16."""
    weights, is_matrix = layer.inputs[1].array(), isinstance(layer.op, BatchMatMul)
    summed = (-2,) if is_matrix else tuple(range(channel_axis_of(layer), weights.ndim))
    largest = np.abs(weights).max(summed, keepdims=True, initial=0, where=np.isfinite(weights))
    scales = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - LARGEST_EXPONENT, np.finfo("float32").minexp))
    return constant(weights / scales), constant(scales if is_matrix else scales.ravel())


def _can_read_halves(layer: Node) -> bool:
    """A kernel does so in quads of words, and only beside weights that it lays out for itself."""
    weights = layer.inputs[1]
    if not weights.foldable or weights.quantized or weights.shape[channel_axis_of(layer)] % 8:
        return False
    rows = dims.product(layer.outputs[0].shape[:-1])
    if isinstance(layer.op, BatchMatMul):
        return weights.rank == 2 and not layer.op.shares_weights and dims.certain(rows >= FEWEST_ROWS)
    return typical(rows) >= FEWEST_ROWS


def _unviewed(x: Value) -> Value:
    return x.inputs[0] if isinstance(x.op, View) else x


def _fed_floats(graph: Graph, context: Context) -> list[Node]:
    """The layers whose input stays f32, since something else needs that, or rounding it would take another kernel."""
    layers = {node: dtype for node in graph.nodes if (dtype := _rounding_type(node, context))}
    uses: dict[Value, set[str | None]] = defaultdict(set)
    for x in graph.results:
        uses[_unviewed(x)].add(None)
    for node in (node for node in graph.nodes if not isinstance(node.op, View)):
        for position, x in enumerate(node.inputs):
            uses[_unviewed(x)].add(layers[node] if node in layers and not position and _can_read_halves(node) else None)
    sources = {node: _unviewed(node.inputs[0]) for node in layers}
    return [node for node, x in sources.items() if len(uses[x]) > 1 or not _ends_in_epilogue(x, context.backend)]


def _ends_in_epilogue(x: Value, backend: Backend) -> bool:
    template = x.node and backend.template_for(x.node)
    return bool(template and (template.pattern.has_epilogue or isinstance(x.op, Elementwise)))
