"""Convolutions: dense, grouped and transposed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opsetc import limits
from opsetc.dtypes import NUMBERS, Array
from opsetc.graph import Dim, Node, TensorType, Value, dims
from opsetc.graph.nodes import constant
from opsetc.graph.types import Typed
from opsetc.relay_ops.core.matmul import product_effort, summing_type
from opsetc.relay_ops.core.movement import concat, crop, full, move_axis, transpose
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.windows import (
    Window,
    output_sizes,
    pads_of,
    read_window,
    shifted_inputs,
    sliding_effort,
    windows,
)
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_type, same_size, same_type
from opsetc.relay_ops.kernel import Expr, Fold, Index, Operand, const, unravel


@op(INTERNAL, schedule="convolution")
class Conv(Op):
    """[batch, *spatial, channels] with weights [groups, outputs a group, inputs a group, *kernel]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def pad_value(self) -> int:
        """What the padding holds: the element that stands for zero."""
        return 0

    def windows(self, x: Typed, weights: Typed, pads: Typed) -> list[Window]:
        return windows(x.shape[1:-1], weights.shape[3:], self.strides, self.dilations, pads.ints())

    def infer(self, x: Value, weights: Value, pads: Value) -> TensorType:
        require_type(x, NUMBERS)
        groups, outputs, inputs = weights.shape[:3]
        same_size(x.shape[-1], groups * inputs, f"the input has {x.shape[-1]} channels, the weights {groups * inputs}")
        sizes = output_sizes(self.windows(x, weights, pads))
        return TensorType([x.shape[0], *sizes, groups * outputs], same_type(x, weights))

    def compute(self, index: Index, out: TensorType, x: Operand, weights: Operand, pads: Operand) -> Fold:
        axes, inputs = self.windows(x, weights, pads), weights.shape[2]
        group, output = unravel(index[-1], weights.shape[:2])

        def term(position: Index) -> Expr:
            *taps, channel = position
            element = read_window(x, axes, index, taps, group * inputs + channel, const(0, x.dtype))
            return element * weights[[group, output, channel, *taps]]

        return Fold("sum", [*weights.shape[3:], inputs], term)

    def effort(self, node: Node) -> float:
        return sliding_effort(node) + product_effort(node.outputs[0], dims.product(node.inputs[1].shape[2:]))

    def reference(self, x: Array, weights: Array, pads: Array) -> Array:
        axes = self.windows(*map(constant, (x, weights, pads)))
        groups, outputs, inputs = weights.shape[:3]
        x = x.astype(summing_type(x, math.prod(weights.shape[2:])), copy=False)
        leading = (len(x), *(int(axis.count) for axis in axes))
        total = np.zeros((groups, math.prod(leading), outputs), x.dtype)
        for taps, under in shifted_inputs(x, axes, 0):
            rows = under.reshape(total.shape[1], groups, inputs).swapaxes(0, 1)
            total += rows @ np.ascontiguousarray(weights.T[taps[::-1]].transpose(2, 0, 1))
        return total.swapaxes(0, 1).reshape(*leading, groups * outputs)


def convolve(x: Value, weights: Value, axes: Sequence[Window]) -> Value:
    """The core convolution, with channels last."""
    return Conv(tuple(axis.stride for axis in axes), tuple(axis.dilation for axis in axes))(x, weights, pads_of(axes))


def convolve_transposed(
    x: Value,
    weights: Value,
    axes: Sequence[Window],
    sizes: Sequence[Dim],
    convolve: Callable[[Value, Value, Sequence[Window]], Value] = convolve,
    dtype: str | None = None,
) -> Value:
    """The transposed convolution with channels last, and weights [groups, inputs a group, outputs a group, *kernel].

    Output positions that agree modulo the strides, a phase, are an ordinary convolution with some of the taps. So no
    zeros are multiplied. Each of `axes` gives the input's size, and as `before` how much of the full output to drop.
    `convolve` computes a phase, and `dtype` is the type of its result if that is not the type of `x`.
    """
    weights = move_axis(weights, 1, 2)
    groups, outputs = weights.shape[:2]
    rank, strides = len(axes), [axis.stride for axis in axes]
    limits.check(math.prod(strides), limits.MAX_PARTS, "its strides make {} phases")
    limits.check(max(axis.kernel for axis in axes), limits.MAX_PARTS**2 // math.prod(strides), "a kernel has {} taps")
    firsts = [axis.before // axis.stride for axis in axes]
    counts = [dims.ceildiv(axis.before + size, axis.stride) - first for axis, size, first in zip(axes, sizes, firsts)]

    def phase_window(axis: Window, taps: Sequence[int], first: Dim, count: Dim) -> Window:
        dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
        window = Window(axis.size, len(taps), 1, dilation, taps[-1] * axis.dilation // axis.stride - first)
        return replace(window, after=count - window.count)

    def phase_convolution(offsets: Sequence[int]) -> Value:
        taps = [[k for k in range(w.kernel) if k * w.dilation % w.stride == p] for w, p in zip(axes, offsets)]
        if not all(taps):
            return full([x.shape[0], *counts, groups * outputs], 0, dtype or x.dtype)
        steps = [-axis.stride // math.gcd(axis.stride, axis.dilation) for axis in axes]
        part = crop(
            weights, [0, 0, 0, *(k[-1] for k in taps)], [*weights.shape[:3], *map(len, taps)], [1, 1, 1, *steps]
        )
        return convolve(x, part, list(map(phase_window, axes, taps, firsts, counts)))

    if all(axis.dilation == 1 and axis.kernel % axis.stride == 0 for axis in axes):
        # All phases have one geometry, so they are further outputs of one convolution.
        lengths = [axis.kernel // axis.stride for axis in axes]
        split = reshape(weights, [*weights.shape[:3], *itertools.chain(*zip(lengths, strides))])
        ordered = transpose(split, [0, *range(4, 3 + 2 * rank, 2), 1, 2, *range(3, 3 + 2 * rank, 2)])
        merged = reshape(ordered, [groups, math.prod(strides) * outputs, weights.shape[2], *lengths])
        merged = crop(merged, [0, 0, 0, *(n - 1 for n in lengths)], merged.shape, [1, 1, 1, *[-1] * rank])
        taps = [range(0, axis.kernel, axis.stride) for axis in axes]
        phases = convolve(x, merged, list(map(phase_window, axes, taps, firsts, counts)))
        apart = [groups] if groups != 1 else []  # each group has its own phases
    else:
        phases, apart = concat([phase_convolution(offsets) for offsets in np.ndindex(*strides)], -1), []
    phases = reshape(phases, [x.shape[0], *counts, *apart, *strides, outputs if apart else groups * outputs])
    pairs = itertools.chain(*((1 + i, 1 + rank + len(apart) + i) for i in range(rank)))
    woven = transpose(phases, [0, *pairs, *[1 + rank] * len(apart), phases.rank - 1])
    whole = reshape(woven, [x.shape[0], *(count * stride for count, stride in zip(counts, strides)), groups * outputs])
    return crop(whole, [0, *(axis.before % axis.stride for axis in axes), 0], [x.shape[0], *sizes, groups * outputs])
