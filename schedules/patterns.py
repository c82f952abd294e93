"""The kinds of node that have templates. Each backend lists those that it writes, in its own order."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from opsetc.dtypes import BYTES, item_size
from opsetc.graph import Node, dims
from opsetc.relay_ops.core.kv_cache import WriteCache
from opsetc.relay_ops.core.movement import Concat, Expand, Take, order_of
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.rounded_matmul import RoundBlocks
from opsetc.relay_ops.core.sampling import SampleGrid
from opsetc.relay_ops.core.softmax import LogSoftmax, Softmax
from opsetc.relay_ops.core.sorting import ArgExtreme, Best
from opsetc.relay_ops.core.trees import WalkTrees
from opsetc.relay_ops.core.windows import windows_of
from opsetc.schedules.operand_views import fewest_axes
from opsetc.schedules.strided_views import is_widening
from opsetc.schedules.template import Pattern
from opsetc.schedules.typical_sizes import typical

MOST_JOINED = 4  # each input of an absorbed concatenation gets its own copy of the inner loops
FEW_CHANNELS = 8
# Of a group. With more inputs, the shuffles cost more than the lanes that a GEMM leaves idle (Zen 5).
MOST_INPUTS, MOST_OUTPUTS = 8, 15
SHORTEST_ROW = 8  # shorter ones are better vectorised across rows, by the ops' expansions
SHORTEST_SIDE = 8  # of a matrix that is worth transposing by squares
SHORTEST_FILTERED_LINE = 16
LONGEST_TRANSPOSED = 128  # list that is searched beside others
MOST_RANKED = 512  # of a row's best elements; the work grows with their square
MOST_TAPS = 16  # of one sample of an image, whose code is unrolled
MOST_INTERLEAVED = 4
ENTRIES = 256  # of a table of bytes


def _is_convolution(node: Node) -> bool:
    x, weights, _ = node.inputs
    is_typed = x.dtype == "float32" or (x.dtype in BYTES and weights.foldable and node.outputs[0].dtype == "int32")
    return is_typed and weights.is_static and weights.size != 0


def _convolution_absorbs(anchor: Node, position: int, producer: Node) -> bool:
    x, weights, _ = anchor.inputs
    if position != 0 or x.dtype != "float32" or not weights.foldable or weights.shape[0] != 1:
        return False
    if isinstance(producer.op, Concat):
        is_static = all(dims.is_static(part.shape[-1]) and part.shape[-1] != 0 for part in producer.inputs)
        return producer.op.axis % x.rank == x.rank - 1 and len(producer.inputs) <= MOST_JOINED and is_static
    # An image with its channels first is read where it is, unless Winograd, which needs them last, has much to gain.
    axes = windows_of(anchor)
    overlap = math.prod(axis.kernel / axis.stride for axis in axes)
    is_unpadded = not any(axis.is_padded for axis in axes)
    return (
        bool(order_of(producer.outputs[0]))
        and dims.certain(x.shape[-1] <= FEW_CHANNELS)
        and overlap <= 9
        and is_unpadded
    )


def _is_matmul(node: Node, dtypes: tuple[str, ...] = ("float32",)) -> bool:
    a, b = node.inputs
    # A single column known only at run time is a set of dot products, which the general schedule vectorises.
    return a.dtype in dtypes and a.shape[-1] != 0 and (b.foldable or b.shape[-1] != 1)


def _has_small_groups(node: Node, takes_any_floats: bool = False) -> bool:
    x, weights, _ = node.inputs
    is_known = weights.foldable or (takes_any_floats and weights.is_static and weights.dtype == "float32")
    if not (is_known and dims.certain(weights.shape[0] > 1)):
        return False
    if weights.shape[1:3] != (1, 1):
        outputs, inputs = weights.shape[1:3]
        return x.dtype == "float32" and outputs in range(1, MOST_OUTPUTS + 1) and inputs in range(1, MOST_INPUTS + 1)
    if x.dtype in BYTES and node.outputs[0].dtype == "int32":  # the sums must be exact in f32
        return bool(255 * np.abs(weights.array().astype("int64")).reshape(weights.shape[0], -1).sum(1).max() < 2**24)
    return x.dtype == "float32"


def _is_better_by_axes(node: Node) -> bool:
    """Whether a pooling has too few channels for a vector, or windows that overlap enough to share their work."""
    (*outer, last), channels = windows_of(node), node.inputs[0].shape[-1]
    lines = math.prod(axis.kernel for axis in outer)
    by_axes = last.stride * (lines + 2 + min(last.kernel / last.stride, 4 * math.log2(last.kernel)))
    return isinstance(channels, int) and (channels < FEW_CHANNELS or 1.5 * by_axes < lines * last.kernel)


def _is_filter(node: Node) -> bool:
    """Whether it has one group, a window, long lines, and no more channels than an image or a sound has."""
    x, weights, _ = node.inputs
    if not (x.dtype == "float32" and weights.foldable and weights.size != 0 and weights.shape[0] == 1):
        return False
    (outputs, inputs, *kernel), axis = map(int, weights.shape[1:]), windows_of(node)[-1]
    is_thin = max(outputs, inputs) <= 4 and inputs * axis.stride <= 4 * outputs  # or the shuffles cost too much
    return is_thin and math.prod(kernel) > 1 and not dims.certain(axis.count < SHORTEST_FILTERED_LINE)


def _is_attention(node: Node) -> bool:
    queries, keys, values, *extras = node.inputs
    batch = node.outputs[0].shape[:-2]
    # The bias must neither widen the scores nor leave it open whether it varies along the keys.
    fits = all(
        x.rank <= len(batch) + 2
        and all(a in (1, b) for a, b in zip(x.shape[::-1], (keys.shape[-1], queries.shape[-2])))
        for x in extras
    )
    return (
        queries.dtype == "float32"
        and fits
        and min(x.rank for x in (queries, keys, values)) >= 2
        and values.shape[-2] != 0
    )


def _attention_views(anchor: Node, position: int, producer: Node) -> bool:
    """Vectors need adjacent elements, and only keys and values may be read in 16 bits."""
    (x,) = producer.outputs
    if isinstance(producer.op, Expand):
        return producer.inputs[0].shape[-1:] == x.shape[-1:]
    return position in (1, 2) or not is_widening(x)


def _is_over_rows(node: Node, axes: tuple[int, ...]) -> bool:
    (x,) = node.inputs
    is_trailing = bool(axes) and sorted(axis % x.rank for axis in axes) == list(range(x.rank - len(axes), x.rank))
    return x.dtype == "float32" and is_trailing and not dims.certain(x.shape[-1] < SHORTEST_ROW)


def _is_search_across_lanes(node: Node) -> bool:
    """Whether one best element is sought in each of many lists, which lie side by side or are short."""
    is_one = isinstance(node.op, ArgExtreme) or (_is_best(node) and node.outputs[0].shape[1] == 1)
    if not is_one or (x := node.inputs[0]).dtype == "bool":
        return False
    rows, length, columns = x.shape
    if columns != 1:
        return True
    return isinstance(length, int) and SHORTEST_ROW <= length <= LONGEST_TRANSPOSED and typical(rows) >= SHORTEST_ROW


def _is_best(node: Node) -> bool:
    return isinstance(node.op, Best) and not node.op.by_position


def _is_top_k_of_rows(node: Node) -> bool:
    if not _is_best(node):
        return False
    x, k = node.inputs[0], node.outputs[0].shape[1]
    is_long = not dims.certain(x.shape[1] < 2 * SHORTEST_ROW)
    return x.dtype != "bool" and x.shape[2] == 1 and is_long and dims.certain(k <= MOST_RANKED)


def _is_small_grid_sample(node: Node) -> bool:
    assert isinstance(node.op, SampleGrid)
    image, points = node.inputs
    return image.dtype == points.dtype == "float32" and (2 * node.op.filter.radius) ** (image.rank - 3) <= MOST_TAPS


def is_lookup(node: Node) -> bool:
    """A negative index counts from the end, so for both types of index its bits are the position."""
    if not isinstance(node.op, Take):
        return False
    table, indices = node.inputs
    return table.foldable and table.shape == (ENTRIES,) and table.dtype in BYTES and indices.dtype in BYTES


def _moves_last_axis(node: Node, most_bytes: int = 4) -> bool:
    (result,) = node.outputs
    if not (order := order_of(result)) or item_size(result.dtype) > most_bytes or result.dtype == "bool":
        return False
    shape, joined = fewest_axes(node.inputs[0].shape, order)
    is_moved = len(shape) > 1 and joined[-1] != len(shape) - 1
    return is_moved and not any(dims.certain(shape[axis] < SHORTEST_SIDE) for axis in (-1, joined[-1]))


def _interleaves(node: Node) -> bool:
    (result,) = node.outputs
    is_stack = result.rank > 1 and result.shape[-1] == len(node.inputs) and all(x.shape[-1] == 1 for x in node.inputs)
    return is_stack and 1 < len(node.inputs) <= MOST_INTERLEAVED and result.dtype != "bool"


def _is_transpose(node: Node) -> bool:
    return bool(order_of(node.outputs[0]))


_CONVOLUTIONS = ("convolution", "integer_convolution")

SMALL_GROUPS = Pattern(_CONVOLUTIONS, _has_small_groups, has_epilogue=True)
ANY_SMALL_GROUPS = replace(SMALL_GROUPS, accepts=partial(_has_small_groups, takes_any_floats=True))
FILTER = Pattern(("convolution",), _is_filter, has_epilogue=True)
POOL = Pattern(("pool",), has_epilogue=True)
SEPARABLE_POOL = Pattern(("pool",), _is_better_by_axes)
CONVOLUTION = Pattern(_CONVOLUTIONS, _is_convolution, has_epilogue=True, absorbs=_convolution_absorbs)
MATMUL = Pattern(("matmul",), _is_matmul, has_epilogue=True, absorbs=lambda anchor, i, x: _is_transpose(x))
HALF_CONVOLUTION = Pattern(("half_convolution",), has_epilogue=True, absorbs=_convolution_absorbs)
HALF_MATMUL = Pattern(
    ("half_matmul",),
    has_epilogue=True,
    absorbs=lambda anchor, i, x: _is_transpose(x) and x.inputs[0].dtype == "float32",
)
WIDE_MATMUL = replace(MATMUL, accepts=partial(_is_matmul, dtypes=("float64", "int32", "int64")))
BYTE_MATMUL = Pattern(("byte_matmul",), has_epilogue=True)
ATTENTION = Pattern(("attention",), _is_attention, has_epilogue=True, views=_attention_views)
EMBEDDING = Pattern(("embedding",), has_epilogue=True)
ROUNDED_MATMUL = Pattern(("rounded_matmul",), has_epilogue=True)
SOFTMAX = Pattern(
    ("softmax",), lambda node: isinstance(node.op, Softmax) and _is_over_rows(node, (node.op.axis,)), has_epilogue=True
)
LOG_SOFTMAX = Pattern(
    ("log_softmax",),
    lambda node: isinstance(node.op, LogSoftmax) and _is_over_rows(node, (node.op.axis,)),
    has_epilogue=True,
)
STANDARDIZE = Pattern(
    ("standardize",),
    lambda node: isinstance(node.op, Standardize) and _is_over_rows(node, node.op.axes),
    has_epilogue=True,
)
REDUCTION = Pattern(("reduce",), inlines_producers=True)
EXTREMES = Pattern(("extremes",), lambda node: node.inputs[0].dtype == "float32")
OTHER_FOLD = Pattern((*_CONVOLUTIONS, "matmul"))  # in the element types that the faster templates leave
TRANSPOSE = Pattern(("injective",), _moves_last_axis, is_injective=True)
ANY_TRANSPOSE = replace(TRANSPOSE, accepts=partial(_moves_last_axis, most_bytes=8))
LOOKUP = Pattern(("injective",), is_lookup, is_injective=True)
WRITE_CACHE = Pattern(
    ("injective",), lambda node: isinstance(node.op, WriteCache), inlines_producers=True, is_injective=True
)
CONCAT = Pattern(("concat",), inlines_producers=True, is_injective=True)
INTERLEAVE = replace(CONCAT, accepts=_interleaves)
APPEND = Pattern(("append",), inlines_producers=True, is_injective=True)
PAD = Pattern(("pad",), inlines_producers=True, is_injective=True)
INJECTIVE = Pattern(("injective", "elementwise"), inlines_producers=True, is_inlinable=True, is_injective=True)
TREES = Pattern(("program",), lambda node: isinstance(node.op, WalkTrees))
BEST_ACROSS_LANES = Pattern(("arg_extreme", "program"), _is_search_across_lanes)
TOP_K_OF_ROWS = Pattern(("program",), _is_top_k_of_rows)
GRID_SAMPLE = Pattern(("grid_sample",), _is_small_grid_sample)
ROUND_BLOCKS = Pattern(("program",), lambda node: isinstance(node.op, RoundBlocks))
PROGRAM = Pattern(("program",))
