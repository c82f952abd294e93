"""The last pass: giving nodes the forms in which their kernels are fastest."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsetc.dtypes import FLOATS, item_size
from opsetc.graph import Dim, Node, Value, dims
from opsetc.passes import layout
from opsetc.passes.rewriting import LONGEST_CLIMB, Context, Pass, Skip
from opsetc.relay_ops.core.convolution import Conv, convolve
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import (
    Concat,
    Crop,
    Transpose,
    arange,
    concat,
    crop,
    move_axis,
    narrow,
    order_of,
    pad,
    stack,
    take,
    transpose,
)
from opsetc.relay_ops.core.reductions import Reduce
from opsetc.relay_ops.core.shapes import View, reshape, static_ints, unsqueeze
from opsetc.relay_ops.core.sorting import MOST_SWAPPED, Best
from opsetc.relay_ops.core.windows import pads_of, windows_of
from opsetc.schedules.patterns import FEW_CHANNELS, INTERLEAVE, MOST_INTERLEAVED

MOST_SHIFTS = 16  # whose crops and sums still fit one kernel
SHIFTED_SUM_COST = 4  # of one element, in multiply-adds of vectors (Zen 5)
MOST_OUTER_PRODUCTS = 4
MOST_PARTS = 64  # of one concatenation; LLVM's time grows with the square of a kernel's operands

kernel_forms = Pass()
kernel_forms.rule(View)(layout.merge_views)
kernel_forms.rule(Transpose)(layout.merge_transposes)


@kernel_forms.rule(Conv)
def settle_dynamic_channels(node: Node, context: Context) -> Value | Skip:
    """Exporters leave even the number of channels dynamic, but the weights allow only one."""
    x, weights, pads = node.inputs
    if dims.is_static(x.shape[-1]) or not weights.is_static:
        return Skip("its number of channels is fixed already, or its weights do not fix it")
    source, order = _before_transpose(x, context)
    channels = weights.shape[0] * weights.shape[2]
    settled = reshape(source, [channels if axis == order[-1] else size for axis, size in enumerate(source.shape)])
    return node.op(transpose(settled, order), weights, pads)


def _before_transpose(x: Value, context: Context) -> tuple[Value, tuple[int, ...]]:
    """The kernel can read through a transpose of its input, as long as nothing comes between them."""
    order = order_of(x) if context.has_one_reader(x) else None
    return (x.inputs[0], order) if order else (x, tuple(range(x.rank)))


@kernel_forms.rule(Conv)
def fill_vectors_with_taps(node: Node, context: Context) -> Value | Skip:
    """A few outputs leave most lanes idle. So a pointwise layer takes every tap, and its shifted results are added."""
    assert isinstance(node.op, Conv)
    x, weights, _ = node.inputs
    if context.backend.options.gpu or x.dtype != "float32" or not (weights.foldable and weights.shape[0] == 1):
        return Skip("it is not one group of constant f32 weights on a CPU")
    axes, lanes, (_, outputs, inputs, *kernel) = windows_of(node), context.backend.inner_width, map(int, weights.shape)
    taps = math.prod(kernel)
    work = inputs * -(-taps * outputs // lanes) + SHIFTED_SUM_COST * taps * outputs
    if taps > MOST_SHIFTS or 1.3 * work >= inputs * taps or any(axis.stride != 1 for axis in axes) or not outputs:
        return Skip("adding shifted results would cost more than its idle lanes")
    stacked = reshape(
        transpose(weights, [0, *range(3, weights.rank), 1, 2]), [1, taps * outputs, inputs, *[1] * len(axes)]
    )
    products = convolve(x, stacked, [replace(axis, kernel=1, dilation=1) for axis in axes])
    parts = (
        crop(products, [0, *(n * axis.dilation for n, axis in zip(tap, axes)), i * outputs], node.outputs[0].shape)
        for i, tap in enumerate(np.ndindex(*kernel))
    )
    return functools.reduce(operator.add, parts)


@kernel_forms.rule(Conv)
def pad_thin_inputs_first(node: Node, context: Context) -> Value | Skip:
    """With few channels, testing each tap for padding would cost as much as its multiplications."""
    assert isinstance(node.op, Conv)
    x, weights, _ = node.inputs
    axes = windows_of(node)
    if not any(axis.is_padded for axis in axes):
        return Skip("it has no padding")
    if not (dims.certain(x.shape[-1] * item_size(x.dtype) <= 4 * FEW_CHANNELS) and weights.shape[0] == 1):
        return Skip("it has groups, or enough channels to test each tap for padding")
    before, after = [0, *(axis.before for axis in axes), 0], [0, *(axis.after for axis in axes), 0]
    fill = node.op.pad_value
    source, order = _before_transpose(x, context)
    inverse = np.argsort(order)
    padded = transpose(pad(source, [before[i] for i in inverse], [after[i] for i in inverse], fill), order)
    return node.op(padded, weights, pads_of([replace(axis, before=0, after=0) for axis in axes]))


@kernel_forms.rule(Conv)
def fill_vectors_of_small_groups(node: Node, context: Context) -> Value | Skip:
    """Kernels vectorise over the outputs of one group, or over the groups if each has one channel."""
    x, weights, pads = node.inputs
    if not (weights.foldable and weights.is_static and weights.size != 0):
        return Skip("its weights are not constant, or are empty")
    groups, outputs, inputs, *kernel = map(int, weights.shape)
    if groups == 1 or outputs == inputs == 1 or outputs >= context.backend.inner_width:
        return Skip("its vectors are full already")
    if inputs == 1:
        repeated = take(x, arange(groups * outputs) // outputs, -1)
        return node.op(repeated, reshape(weights, [groups * outputs, 1, 1, *kernel]), pads)
    together = max(n for n in range(1, context.backend.inner_width // outputs + 1) if groups % n == 0)
    if together == 1:
        return Skip("no whole number of its groups fits one vector")
    if x.dtype in FLOATS:
        return Skip("the zeros between groups of floats would pass on NaNs")
    blocks = weights.array().reshape(groups // together, together, outputs, inputs, *kernel)
    diagonal = np.zeros((len(blocks), together, outputs, together, inputs, *kernel), blocks.dtype)
    for i in range(together):
        diagonal[:, i, :, i] = blocks[:, i]
    return node.op(x, diagonal.reshape(len(blocks), together * outputs, together * inputs, *kernel), pads)


@kernel_forms.rule(BatchMatMul)
def add_outer_products(node: Node, context: Context) -> Value | Skip:
    """With so few terms, writing the result takes all the time, and an element-wise kernel writes it in order."""
    a, b = node.inputs
    depth, is_wide = a.shape[-1], dims.certain(b.shape[-1] >= 4 * context.backend.inner_width)
    if (
        depth != b.shape[-2]
        or b.quantized
        or not (depth == 1 or (is_wide and depth in range(1, MOST_OUTER_PRODUCTS + 1)))
    ):
        return Skip("it sums many products, or has few columns or packed weights")
    return functools.reduce(operator.add, (narrow(a, -1, i, 1) * narrow(b, -2, i, 1) for i in range(depth)))


@kernel_forms.rule(BatchMatMul)
def turn_few_columns_into_rows(node: Node, context: Context) -> Value | Skip:
    """A large left operand that is transposed is then read along its own rows."""
    a, b = node.inputs
    if order_of(a) != (*range(a.rank - 2), a.rank - 1, a.rank - 2) or not context.has_one_reader(a):
        return Skip("its left operand is not a transposed matrix of its own")
    if not (dims.certain(b.shape[-1] <= FEW_CHANNELS) and dims.certain(a.shape[-2] > FEW_CHANNELS)):
        return Skip("it has many columns, or may have few rows")
    return move_axis(BatchMatMul()(move_axis(b, -1, -2), a.inputs[0]), -1, -2)


@kernel_forms.rule(Best)
def search_along_rows(node: Node, context: Context) -> Sequence[Value] | Skip:
    x, k = node.inputs
    if context.backend.options.gpu or x.shape[2] == 1 or not dims.certain(node.outputs[0].shape[1] > MOST_SWAPPED):
        return Skip("its lists are rows already, or can be searched side by side")
    batch, length, columns = x.shape
    results = node.op.apply(reshape(move_axis(x, 1, 2), [batch * columns, length, 1]), k)
    return [move_axis(reshape(y, [batch, columns, y.shape[1]]), 2, 1) for y in results]


@kernel_forms.rule(Transpose)
def shuffle_by_interleaving(node: Node, context: Context) -> Value | Skip:
    """A shuffle of channels stacks their groups, which often come from a concatenation that is then not needed."""
    (x, _), (result,) = node.inputs, node.outputs
    if context.backend.options.gpu or order_of(result) != (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        return Skip("it does not swap the last two axes on a CPU")
    *rows, groups, size = x.shape
    if not (isinstance(x.op, View) and x.inputs[0].shape == (*rows, groups * size) and x.rank > 3):
        return Skip("its input is not a tensor whose channels are split into groups")
    if not (isinstance(groups, int) and 1 < groups <= MOST_INTERLEAVED and dims.certain(size >= groups)):
        return Skip("its groups are too many, or too small")
    whole = x.inputs[0]
    if isinstance(whole.op, Concat) and all(part.shape == (*rows, size) for part in whole.inputs):
        return stack(whole.inputs, -1)
    return concat([narrow(unsqueeze(whole, -1), -2, i * size, size) for i in range(groups)], -1)


@kernel_forms.rule(Crop)
def crop_before_interleaving(node: Node, context: Context) -> Value | Skip:
    """When shuffled channels are split again, each piece is interleaved by itself, and the whole is never stored."""
    (x, starts, _, steps), (result,) = node.inputs, node.outputs
    stacked = x.inputs[0] if isinstance(x.op, View) else x
    if not (stacked.node and INTERLEAVE.matches(stacked.node) and stacked.shape[:-2] == x.shape[:-1] and x.rank):
        return Skip("its input is not interleaved channels")
    start, size, groups = starts.ints()[-1], result.shape[-1], len(stacked.inputs)
    is_of_channels = result.shape[:-1] == x.shape[:-1] and all(step == 1 for step in steps.ints())
    if not (is_of_channels and stacked.rank == x.rank + 1 and start % groups == 0 and size % groups == 0):
        return Skip("it does not take the same channels of every group")
    return reshape(concat([narrow(y, -2, start // groups, size // groups) for y in stacked.inputs], -1), result.shape)


@kernel_forms.rule(Concat)
def concatenate_in_stages(node: Node, context: Context) -> Value | Skip:
    assert isinstance(node.op, Concat)
    parts = node.inputs
    if len(parts) <= MOST_PARTS:
        return Skip("its parts are few enough for one kernel")
    return node.op(*(concat(parts[i : i + MOST_PARTS], node.op.axis) for i in range(0, len(parts), MOST_PARTS)))


@kernel_forms.rule(Reduce)
def join_the_last_axes_of_a_reduction(node: Node, context: Context) -> Value | Skip:
    """The inner loop runs along the last axis, so that should be long."""
    x, axes = node.inputs[0], static_ints(node.inputs[1])
    if axes is None or x.rank == 0 or not dims.certain(x.shape[-1] < 4 * context.backend.inner_width):
        return Skip("its axes arrive at run time, or its last axis may be long already")
    reduced = {axis % x.rank for axis in axes}
    runs = [
        (flag, list(run))
        for flag, run in itertools.groupby((i for i, n in enumerate(x.shape) if n != 1), reduced.__contains__)
    ]
    if not runs or len(runs[-1][1]) == 1 or not any(flag for flag, _ in runs):
        return Skip("its last axis has no neighbour that is reduced or kept alike")
    joined = _reshaped_early(x, [dims.product(x.shape[axis] for axis in run) for _, run in runs], context)
    return reshape(node.op(joined, [i for i, (flag, _) in enumerate(runs) if flag]), node.outputs[0].shape)


def _reshaped_early(x: Value, shape: list[Dim], context: Context, budget: int = LONGEST_CLIMB) -> Value:
    """Ahead of the element-wise ops that give `x`, since a reshape after them would keep them out of their reader."""
    is_plain = isinstance(x.op, Elementwise) and all(y.shape == x.shape or y.size == 1 for y in x.inputs)
    if not (budget and x.op and is_plain and context.has_one_reader(x)):
        return reshape(x, shape)
    return x.op(*(reshape(y, []) if y.size == 1 else _reshaped_early(y, shape, context, budget - 1) for y in x.inputs))


@kernel_forms.rule(Reduce)
def reduce_lines_first(node: Node, context: Context) -> Value | Skip:
    """Pooling a whole image line by line gives the threads tasks, and keeps the rounding errors of sums small."""
    x, axes = node.inputs[0], static_ints(node.inputs[1]) or ()
    long = sorted({axis % x.rank for axis in axes if x.shape[axis] != 1})
    if len(long) < 2 or long[-1] == x.rank - 1 or dims.certain(dims.product(x.shape[axis] for axis in long) < 1024):
        return Skip("it is small, has one long axis, or runs along the last axis")
    return node.op(node.op(x, long[-1:]), long[:-1])
