"""Linear algebra at compile time: scales and pads folded into their layers, and layers merged or moved."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Node, Value, constant, dims
from opsetc.passes.patterns import operand_pairs
from opsetc.passes.rewriting import Context, Pass, Skip, climbing, scalar_of
from opsetc.relay_ops.core.arithmetic import Add, Divide, Multiply, Subtract, like
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import ConstantPad, Take, narrow, order_of, transpose
from opsetc.relay_ops.core.reductions import Reduce
from opsetc.relay_ops.core.shapes import static_ints
from opsetc.relay_ops.core.windows import Window, pads_of, windows_of
from opsetc.schedules.layer import channel_axis_of
from opsetc.schedules.weight_formats import format_of

TINY = np.finfo("float32").smallest_normal
PANEL_WIDTH = 128  # columns of a matrix that stay in cache while NumPy multiplies by them
ROUNDING_BIAS = 2.0**22  # adding such a number and taking it off again is a way to round

_PACKED = Skip("the weights would no longer fit the bits that the model gave them")
_NO_LAYER = Skip("it does not follow an f32 layer with constant weights")

algebra = Pass()


def _is_finite(*arrays: Array | None) -> bool:
    return all(array is None or np.isfinite(array).all() for array in arrays)


def _is_whole(weights: Array) -> bool:
    return all((part == np.rint(part)).all() for part in (weights.flat[:64], weights))  # most are settled by a few


def _is_layer(value: Value) -> bool:
    """Whether `value` is an f32 convolution or product with constant weights."""
    return type(value.op) in (Conv, BatchMatMul) and value.dtype == "float32" and value.inputs[1].foldable


def _is_pointwise(value: Value) -> bool:
    if not _is_layer(value):
        return False
    if isinstance(value.op, BatchMatMul):
        return value.inputs[1].rank == 2
    assert value.node
    return value.inputs[1].shape[0] == 1 and all(x == Window(x.size, 1) for x in windows_of(value.node))


def _per_channel(value: Value, beside: Value) -> Array | None:
    """The finite constant in `value` as one number for each channel of `beside`, if that is what it is."""
    channels = beside.shape[-1] if beside.rank else None
    if not (value.foldable and isinstance(channels, int) and value.rank <= beside.rank):
        return None
    if not (value.size == 1 or value.size == value.shape[-1] == channels) or not np.isfinite(value.array()).all():
        return None
    return np.broadcast_to(value.array().reshape(-1), channels)


def _split_bias(value: Value, context: Context) -> tuple[Value, Array | None] | Skip:
    """(layer, bias) if `value` is a layer plus an optional bias, and nothing else reads either."""
    biased = ((x, _per_channel(y, x)) for x, y in operand_pairs(value, Add) if _is_layer(x))
    layer, bias = next(((x, numbers) for x, numbers in biased if numbers is not None), (value, None))
    if not _is_layer(layer):
        return _NO_LAYER
    is_private = context.has_one_reader(value) and context.has_one_reader(layer)
    return (layer, bias) if is_private else Skip("something else reads the layer before it")


def _is_packed(layer: Value) -> bool:
    assert layer.node
    return bool(format_of(layer.inputs[1], channel_axis_of(layer.node)))


def _with_weights(layer: Value, x: Value, weights: Array) -> Value:
    assert layer.op
    return layer.op(x, constant(weights, "float32"), *layer.inputs[2:])


@algebra.rule(Multiply, Divide)
def fold_scale_into_layer(node: Node, context: Context) -> Value | Skip:
    skip = _NO_LAYER
    for x, factor in [node.inputs] if isinstance(node.op, Divide) else operand_pairs(node.outputs[0], Multiply):
        if isinstance(found := _split_bias(x, context), Skip):
            skip = found if skip is _NO_LAYER else skip
            continue
        if (scale := _per_channel(factor, x)) is None:
            skip = Skip("its factor is not one finite constant for each channel")
            continue
        layer, bias = found
        if _is_packed(layer):
            skip = _PACKED
            continue
        weights = layer.inputs[1].array()
        apply = np.divide if isinstance(node.op, Divide) else np.multiply
        spread = scale.reshape(*weights.shape[:2], *[1] * (weights.ndim - 2)) if isinstance(layer.op, Conv) else scale
        with np.errstate(all="ignore"):
            scaled, bias = apply(weights, spread), bias if bias is None else apply(bias, scale)
        underflows = ((np.abs(scaled) < TINY) & (np.abs(weights) >= TINY) & (spread != 0)).any()
        # Whole weights count exactly: the nine ninths of a box filter do not add up to 1.
        spoils_counts = _is_whole(weights) and not _is_whole(scaled) and (np.abs(np.frexp(scale)[0]) != 0.5).any()
        if _is_finite(scaled, bias) and not (underflows or spoils_counts):
            result = _with_weights(layer, layer.inputs[0], scaled)
            return result if bias is None else result + bias
        skip = Skip("whole weights would be rounded" if spoils_counts else "the weights would leave the range of f32")
    return skip


@algebra.rule(Add, Subtract)
def merge_biases(node: Node, context: Context) -> Value | Skip:
    is_subtraction = isinstance(node.op, Subtract)
    for x, term in [node.inputs] if is_subtraction else operand_pairs(node.outputs[0], Add):
        found = _split_bias(x, context)
        if found and (shift := _per_channel(term, x)) is not None and (is_subtraction or found[1] is not None):
            layer, bias = found
            if bias is None or (np.abs(bias) < ROUNDING_BIAS).all():
                return layer + ((0 if bias is None else bias) + (-shift if is_subtraction else shift))
            return Skip("the bias before it is large enough to round, which may be its purpose")
    return Skip("it does not shift each channel of a biased layer that nothing else reads")


@algebra.rule(Conv)
@climbing
def fold_pad_into_convolution(node: Node, context: Context) -> Value | Skip:
    assert isinstance(node.op, Conv)
    x, weights, _ = node.inputs
    # An input is padded before it is transposed.
    x, order = (x.inputs[0], found) if (found := order_of(x)) else (x, tuple(range(x.rank)))
    if not isinstance(x.op, ConstantPad):
        return Skip("its input is not padded with a constant")
    if scalar_of(x.inputs[1]) != node.op.pad_value:
        return Skip("a convolution can only add zeros")
    before, after = ([amounts.ints()[axis] for axis in order] for amounts in x.inputs[2:])
    if any(amounts[end] != 0 for amounts in (before, after) for end in (0, -1)):
        return Skip("the batch or channel axis is padded")
    if not all(dims.certain(amount >= 0) for amount in before + after):
        return Skip("a pad may be negative, and the layer would pad what has been cropped")
    axes = [
        replace(w, before=w.before + a, after=w.after + b) for w, a, b in zip(windows_of(node), before[1:], after[1:])
    ]
    return node.op(transpose(x.inputs[0], order), weights, pads_of(axes))


@algebra.rule(Conv)
def drop_taps_that_only_see_padding(node: Node, context: Context) -> Value | Skip:
    x, weights, _ = node.inputs
    axes = windows_of(node)
    for i, axis in enumerate(axes):
        if not (weights.foldable and dims.is_static(axis.size, axis.before, axis.after) and axis.count <= axis.kernel):
            continue
        used = [k for k in range(axis.kernel) if any(0 <= axis.source(n, k) < axis.size for n in range(axis.count))]
        if used and used[-1] - used[0] + 1 < axis.kernel and np.isfinite(weights.array()).all():
            dropped = (used[0] * axis.dilation, (axis.kernel - 1 - used[-1]) * axis.dilation)
            axes[i] = replace(axis, before=axis.before - dropped[0], after=axis.after - dropped[1])
            return node.op(x, narrow(weights, 3 + i, used[0], used[-1] - used[0] + 1), pads_of(axes))
    return Skip("its outer taps may see the input, or its weights are not finite constants")


@algebra.rule(Conv, BatchMatMul)
@climbing
def merge_adjacent_layers(node: Node, context: Context) -> Value | Skip:
    """A pointwise layer straight after another layer becomes part of it, where that takes fewer multiplications."""
    (second,), found = node.outputs, _split_bias(node.inputs[0], context)
    if isinstance(found, Skip):
        return found
    if not (_is_pointwise(second) and type(found[0].op) is type(node.op)):
        return Skip("it is not pointwise, or the layer before it is of another kind")
    first, bias = found
    if _is_packed(first) or _is_packed(second):
        return _PACKED
    inner, outer = first.inputs[1].array(), second.inputs[1].array()
    is_convolution = isinstance(node.op, Conv)
    if inner.shape[0] != 1 if is_convolution else inner.ndim != 2:
        return Skip("the layer before it has groups or batches")
    a, b = (x.reshape(x.shape[1], math.prod(x.shape[2:])).T if is_convolution else x for x in (inner, outer))
    if len(a) * b.shape[1] >= a.size + b.size:
        return Skip("one layer would take no fewer multiplications than the two")
    if not _is_finite(a, b):
        return Skip("some weights are not finite")
    # An infinity comes through both layers only where all its paths agree in sign. Otherwise it ends as NaN.
    agrees = np.abs(np.sign(a) @ np.sign(b)) == len(b)
    if agrees.any() and not agrees.all():
        return Skip("the two layers let an infinity through to only some outputs")
    # Not `@`: the rounding of BLAS depends on the number of cores, and builds must be the same everywhere.
    left = np.ascontiguousarray(a, "float64")
    panels = np.array_split(b, max(-(-b.shape[1] // PANEL_WIDTH), 1), 1)
    merged = np.hstack([np.einsum("ik,kj->ij", left, np.ascontiguousarray(x, "float64")) for x in panels])
    shift = None if bias is None else np.einsum("k,kj->j", bias.astype("float64"), b)
    sizes = np.abs(merged[merged != 0] if shift is None else np.append(merged[merged != 0], shift[shift != 0]))
    if ((sizes < TINY) | (sizes > np.finfo("float32").max)).any():
        return Skip("the merged weights would leave the range of f32")
    weights = merged.T.reshape(1, b.shape[1], *inner.shape[2:]) if is_convolution else merged
    layer = _with_weights(first, first.inputs[0], weights)
    if not agrees.all():
        layer += layer - layer  # NaN in place of an infinity, which a ReLU or a tanh would make finite
    return layer if shift is None else layer + shift


@algebra.rule(Conv)
@climbing
def convolve_before_upsampling(node: Node, context: Context) -> Value | Skip:
    x, weights, pads = node.inputs
    if not (isinstance(x.op, Take) and _is_pointwise(node.outputs[0]) and context.has_one_reader(x)):
        return Skip("it is not a pointwise layer that alone reads a gather")
    if not _is_finite(weights.array()):  # an index out of range would give 0 in place of 0 * infinity
        return Skip("some weights are not finite")
    small, indices = x.inputs
    is_spatial = indices.rank == 1 and x.op.batch_dims == 0 and x.op.axis < x.rank - 1
    grows = dims.certain(indices.size >= small.shape[x.op.axis]) and indices.size != small.shape[x.op.axis]
    return (
        x.op(node.op(small, weights, pads), indices)
        if is_spatial and grows
        else Skip("the gather does not enlarge a spatial axis")
    )


@algebra.rule(Reduce)
def sum_before_widening(node: Node, context: Context) -> Value | Skip:
    """Squeeze-and-excitation sums a layer's output. Summing its narrower input lets the layer fuse with the gate."""
    x, axes = node.inputs[0], static_ints(node.inputs[1])
    layer, bias = next(((y, c) for y, c in operand_pairs(x, Add) if _per_channel(c, y) is not None), (x, None))
    if node.op != Reduce("sum") or axes is None or not _is_pointwise(layer):
        return Skip("it is not a sum over fixed axes of a pointwise layer")
    if any(axis % x.rank == x.rank - 1 for axis in axes) or not dims.certain(layer.inputs[0].shape[-1] <= x.shape[-1]):
        return Skip("it sums channels, or the layer has more inputs than outputs")
    if not _is_finite(layer.inputs[1].array()):
        return Skip("some weights are not finite")
    assert layer.op
    narrow_input, count = layer.inputs[0], dims.product(x.shape[axis] for axis in {axis % x.rank for axis in axes})
    context.readers[narrow_input] += 1
    # Two no-data values of -3.4e38 overflow before small weights can bring them down. Powers of two cost no digits.
    headroom = 2.0 ** int(min(dims.bounds(count)[1], 1 << 24)).bit_length()
    total = layer.op(node.op(narrow_input * (1 / headroom), node.inputs[1]), *layer.inputs[1:]) * headroom
    return total if bias is None else total + bias * like(bias, count)
