"""Keeping tables and other large constants as small as the model had them, and storing shared weights once."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from opsetc.dtypes import HALF_FLOATS
from opsetc.graph import Graph, Node, Value, constant, dims
from opsetc.graph.nodes import quantized_constant
from opsetc.graph.quantized import QuantizedTensor
from opsetc.graph.subgraph import graphs_in
from opsetc.passes import layout
from opsetc.passes.properties import Property
from opsetc.passes.rewriting import Context, Pass, Skip
from opsetc.relay_ops.core.arithmetic import where
from opsetc.relay_ops.core.conversion import cast, widened
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import Crop, Take, Transpose, move_axis, take, transpose
from opsetc.relay_ops.core.packed_constants import Embedding, Widen
from opsetc.relay_ops.core.rounded_matmul import RoundedMatMul
from opsetc.relay_ops.core.shapes import View, reshape
from opsetc.schedules import Backend
from opsetc.schedules.weight_formats import SMALLEST_BLOCK, format_of, narrowest_float_type

FEWEST_ELEMENTS = 1 << 15  # of a constant; for fewer, another kernel takes about as much room as it saves
FEWEST_TO_BROADCAST = 1 << 19  # such an operand is widened by a kernel of its own, in every run
SHORTEST_ROW = 16
SAMPLES = 64  # along each axis of a matrix, for telling it from others


def pack_constants(graph: Graph, context: Context) -> Graph:
    has_work = context.backend.packs_weights and any(_is_large(x) for node in _all_nodes(graph) for x in node.inputs)
    return _rules_for(graph)(graph, context) if has_work else graph


def are_packed(graph: Graph, backend: Backend) -> bool:
    return not backend.packs_weights or Property.settled_by("", _rules_for(graph)).holds(graph, backend)


def _rules_for(graph: Graph) -> Pass:
    shared, rules = _shared_matrices(list(_all_nodes(graph))), Pass()
    rules.rule(View)(layout.merge_views)
    rules.rule(Transpose)(layout.merge_transposes)

    @rules.rule(BatchMatMul)
    def share_weights(node: Node, context: Context) -> Value | Skip:
        if node.op != BatchMatMul() or _weights_key(node) not in shared:
            return Skip("no gather and no layer of another size reads its weights, or it shares them already")
        return BatchMatMul(shares_weights=True)(*node.inputs)

    @rules.rule(Take)
    def gather_from_packed_table(node: Node, context: Context) -> Value | Skip:
        return _gather(node, is_tied=_table_key(node) in shared)

    rules.rule(Take, Crop)(move_before_widening)
    rules.rule(Elementwise)(widen_operand_in_kernel)
    return rules


def _all_nodes(graph: Graph) -> Iterator[Node]:
    return (node for inner in graphs_in(graph) for node in inner.nodes)


def _is_large(x: Value) -> bool:
    return x.foldable and x.dtype in ("float32", *HALF_FLOATS) and x.is_static and int(x.size) >= FEWEST_ELEMENTS


def _shared_matrices(nodes: list[Node]) -> set[Hashable]:
    """The keys of weights whose readers would each pack them in their own way."""
    readers: dict[Hashable, set[Hashable]] = defaultdict(set)
    for node in nodes:
        if key := _weights_key(node):
            readers[key].add(dims.product(node.inputs[0].shape[:-1]))
    tables = set(map(_table_key, nodes))
    return {key for key, rows in readers.items() if len(rows) > 1 or key in tables}


def _weights_key(node: Node) -> Hashable:
    is_layer = isinstance(node.op, BatchMatMul | RoundedMatMul) and node.outputs[0].dtype == "float32"
    return _key(node.inputs[1], is_transposed=False) if is_layer else None


def _table_key(node: Node) -> Hashable:
    is_gather = isinstance(node.op, Take) and not node.op.batch_dims
    return _key(node.inputs[0], is_transposed=node.op == Take(0)) if is_gather else None


def _key(matrix: Value, is_transposed: bool) -> Hashable:
    """Equal for equal matrices. A sample will do, since the library shares only bytes that turn out equal."""
    if not (_is_large(matrix) and matrix.rank == 2):
        return None
    array = matrix.quantized.codes() if matrix.quantized else matrix.array()
    array = array.T if is_transposed else array
    sample = array[tuple(slice(None, None, -(-size // SAMPLES)) for size in array.shape)]
    return array.shape, hashlib.sha256(sample.astype("float32").tobytes()).digest()


def _gather(node: Node, is_tied: bool) -> Value | Skip:
    assert isinstance(node.op, Take)
    (x, indices), (result,), axis = node.inputs, node.outputs, node.op.axis
    if not _is_large(x) or node.op.batch_dims:
        return Skip("its table is not a large constant, or has batches")
    if not is_tied and (x.dtype in HALF_FLOATS or not (x.quantized or _half_type(x))):
        return Skip("its table has no smaller form, and is not the weights of a matmul")
    if not (is_tied or x.quantized) and (axis or x.size // x.shape[0] < SHORTEST_ROW):
        return Skip("it does not gather long rows")
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    table = reshape(move_axis(widened(x), axis, 0), [x.shape[axis], dims.product(others)])
    tensor = None if is_tied else table.quantized
    if tensor and tensor.block[0] >= SMALLEST_BLOCK and tensor.block[1] < tensor.shape[1] and tensor.bits <= 8:
        rows = _scaled_after_gathering(tensor, indices)
    elif is_tied or format_of(table, 1):
        rows = Embedding(is_tied)(table, indices)
    else:
        return Skip("its codes and scales would take about as much room as its floats")
    order = [*range(indices.rank, indices.rank + axis), *range(indices.rank), *range(indices.rank + axis, result.rank)]
    return transpose(reshape(cast(rows, x.dtype), [*indices.shape, *others]), order)


def _scaled_after_gathering(tensor: QuantizedTensor, indices: Value) -> Value:
    """For a table whose rows share their scales, such as one with a scale for each column."""
    (count, width), (height, length) = tensor.shape, tensor.block
    bare = quantized_constant(tensor.bare())
    given = cast(indices, "int64")
    position = where(given < 0, given + count, given)
    block = where((position >= 0) & (position < count), position // height, count)  # out of range, its scale is 0
    scales, zero_points = (
        take(constant(x.astype("float32")[:, np.arange(width) // length]), block)
        for x in (tensor.scales, tensor.zero_points)
    )
    return (Embedding()(bare, indices) - zero_points) * scales


def _half_type(x: Value) -> str | None:
    """A type of 16 bits that holds a large f32 constant exactly."""
    dtype = narrowest_float_type(x.array()) if _is_large(x) and x.dtype == "float32" else None
    return dtype if dtype in HALF_FLOATS else None


def _cheap_half_type(x: Value, context: Context) -> str | None:
    dtype = _half_type(x)
    return dtype if dtype != "float16" or context.backend.converts_float16 else None


def move_before_widening(node: Node, context: Context) -> Value | Skip:
    x, *others = node.inputs
    if not (dtype := _cheap_half_type(x, context)):
        return Skip("it reads no large constant that fits 16 bits")
    return widened(node.op(cast(x, dtype), *others))


def widen_operand_in_kernel(node: Node, context: Context) -> Value | Skip:
    (result,) = node.outputs
    for position, x in enumerate(node.inputs):
        is_whole = x.size == result.size
        if _is_large(x) and (is_whole or x.size >= FEWEST_TO_BROADCAST) and (dtype := _cheap_half_type(x, context)):
            operand = Widen(dtype)(cast(reshape(x, result.shape) if is_whole else x, dtype))
            return node.op(*node.inputs[:position], operand, *node.inputs[position + 1 :])
    return Skip("it reads no large constant that fits 16 bits")
