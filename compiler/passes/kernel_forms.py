"""The last pass: giving nodes the forms in which their kernels are fastest."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from opsetc.dtypes import FLOATS, item_size
from opsetc.graph import Node, Value, dims
from opsetc.passes import layout
from opsetc.passes.rewriting import Context, Pass, Skip
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import Concat, Transpose, arange, concat, order_of, pad, take, transpose
from opsetc.relay_ops.core.reductions import Reduce
from opsetc.relay_ops.core.shapes import View, reshape, static_ints
from opsetc.relay_ops.core.windows import pads_of, windows_of
from opsetc.schedules.patterns import FEW_CHANNELS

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
def multiply_outer_products(node: Node, context: Context) -> Value | Skip:
    a, b = node.inputs
    if a.shape[-1] != 1 or b.shape[-2] != 1 or b.quantized:
        return Skip("it sums several products, or has packed weights")
    return a * b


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
    joined = reshape(x, [dims.product(x.shape[axis] for axis in run) for _, run in runs])
    return reshape(node.op(joined, [i for i, (flag, _) in enumerate(runs) if flag]), node.outputs[0].shape)


@kernel_forms.rule(Reduce)
def reduce_lines_first(node: Node, context: Context) -> Value | Skip:
    """Pooling a whole image line by line gives the threads tasks, and keeps the rounding errors of sums small."""
    x, axes = node.inputs[0], static_ints(node.inputs[1]) or ()
    long = sorted({axis % x.rank for axis in axes if x.shape[axis] != 1})
    if len(long) < 2 or long[-1] == x.rank - 1 or dims.certain(dims.product(x.shape[axis] for axis in long) < 1024):
        return Skip("it is small, has one long axis, or runs along the last axis")
    return node.op(node.op(x, long[-1:]), long[:-1])
