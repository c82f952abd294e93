"""Products, convolutions, pooling, normalisation and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsetc.dtypes import BYTES, HALF_FLOATS
from opsetc.graph import Value, constant, dims, require, vector
from opsetc.importers.relax.converters import RelaxCall, as_onnx, converts, in_layout
from opsetc.relay_ops.core.arithmetic import Subtract
from opsetc.relay_ops.core.attention import attend_by_groups, attention_scale
from opsetc.relay_ops.core.conversion import Cast, Convert, cast, narrowed, widened
from opsetc.relay_ops.core.integer_convolution import in_bytes_if_possible, multiply_integers
from opsetc.relay_ops.core.movement import arange, full, move_axis, transpose
from opsetc.relay_ops.core.pooling import average_pool
from opsetc.relay_ops.core.reductions import mean
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.softmax import LogSoftmax, Softmax
from opsetc.relay_ops.core.transcendental import Sqrt
from opsetc.relay_ops.core.windows import channels_first, channels_last
from opsetc.relay_ops.declaration import positive_axis
from opsetc.relay_ops.opset.convolution import dense
from opsetc.relay_ops.opset.matrix.einsum import Einsum
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.normalization import MVN, BatchNormInference, GroupNormalization
from opsetc.relay_ops.opset.pooling import AdaptiveAvgPool, AvgPool, MaxPool
from opsetc.relay_ops.opset.reductions import ReduceMean


def _of_each_rank(*patterns: str) -> list[str]:
    return [f"nn.{pattern.format(rank)}" for pattern in patterns for rank in (1, 2, 3)]


def spatial_axes(x: Value) -> str:
    """The letters that layouts give them."""
    return "DHW"[2 - x.rank :]


def _operands(call: RelaxCall, *operands: Value) -> list[Value]:
    """A product is summed in the type of its result."""
    dtype = call.result_type()
    return [cast(x, "float32" if dtype in HALF_FLOATS and x.dtype != dtype else dtype) for x in operands]


def _as_integers(x: Value, weights: Value) -> tuple[Value, Value, Value | int] | None:
    """Bytes, weights and a zero point, from the i32 operands that TVM makes of those of MatMulInteger."""

    def as_bytes(wide: Value) -> Value | None:
        return wide.inputs[0] if isinstance(wide.op, Cast | Convert) and wide.inputs[0].dtype in BYTES else None

    if x.dtype != "int32" or not weights.foldable or np.abs(weights.array().astype("int64")).max(initial=0) > 255:
        return None
    wide, shift = x.inputs if isinstance(x.op, Subtract) and x.inputs[1].rank == 0 else (x, None)
    codes, zero_point = as_bytes(wide), as_bytes(shift) if shift else None
    if not codes or (shift and not (zero_point and zero_point.dtype == codes.dtype)):
        return None
    return codes, in_bytes_if_possible(cast(weights, "int16")), zero_point or 0


@converts("matmul")
def matmul(call: RelaxCall, a: Value, b: Value) -> Value:
    a, b = _operands(call, a, b)
    if b.rank == 2 and (integers := _as_integers(a, b)):
        x, weights, zero_point = integers
        rows = reshape(x, [dims.product(x.shape[:-1]), x.shape[-1]])
        return reshape(multiply_integers(rows, transpose(weights, [1, 0]), zero_point), [*x.shape[:-1], b.shape[1]])
    return cast(MatMul()(a, b), call.result_type())


@converts("outer")
def outer(call: RelaxCall, a: Value, b: Value) -> Value:
    return unsqueeze(a, 1) * b


@converts("einsum")
def einsum(call: RelaxCall, operands: Sequence[Value]) -> Value:
    return Einsum(call.subscripts.replace(" ", ""))(*operands)


def _sliding(call: RelaxCall) -> dict[str, Any]:
    rank = len(call.strides)
    pads = {"pads_begin": call.padding[:rank], "pads_end": call.padding[rank:]}
    return {"strides": call.strides, "dilations": call.dilation, **pads}


@converts(*_of_each_rank("conv{}d", "conv{}d_transpose"))
def convolution(call: RelaxCall, x: Value, weights: Value) -> Value:
    (x, weights), axes, is_transposed = _operands(call, x, weights), spatial_axes(x), call.name.endswith("transpose")
    x = in_layout(x, call.data_layout, f"NC{axes}")
    weights = in_layout(weights, call.kernel_layout, f"IO{axes}" if is_transposed else f"OI{axes}")
    if call.groups > 1:
        weights = reshape(weights, [call.groups, weights.shape[0] // call.groups, *weights.shape[1:]])
    if is_transposed:
        transposed = dense.GroupConvolutionBackpropData if call.groups > 1 else dense.ConvolutionBackpropData
        y = transposed(**_sliding(call), output_padding=call.output_padding)(x, weights)
    else:
        y = (dense.GroupConvolution if call.groups > 1 else dense.Convolution)(**_sliding(call))(x, weights)
    return cast(in_layout(y, f"NC{axes}", call.out_layout), call.result_type())


@converts(*_of_each_rank("max_pool{}d", "avg_pool{}d"))
def pooling(call: RelaxCall, x: Value) -> Value:
    layout = f"NC{spatial_axes(x)}"
    window = _sliding(call)
    window.update(kernel=call.pool_size, rounding_type="ceil_torch" if call.ceil_mode else "floor")
    op = MaxPool(**window) if "max" in call.name else AvgPool(**window, exclude_pad=not call.count_include_pad)
    x = in_layout(x, call.layout, layout)
    if isinstance(op, AvgPool) and call.count_include_pad and call.ceil_mode:
        # As in PyTorch, what ceil_mode adds past the pads does not count.
        y = narrowed(channels_first(average_pool(channels_last(widened(x)), op.windows(x), op.rounding, True)), x.dtype)
    else:
        y = op(x)
    return in_layout(y, layout, call.out_layout)


@converts(*_of_each_rank("adaptive_avg_pool{}d"))
def adaptive_pooling(call: RelaxCall, x: Value) -> Value:
    layout = f"NC{spatial_axes(x)}"
    x = in_layout(x, call.layout, layout)
    if call.output_size is not None and set(call.output_size) == {1}:
        x = ReduceMean(keep_dims=True)(x, list(range(2, x.rank)))
    elif call.output_size is not None:
        x = AdaptiveAvgPool()(x, vector(list(call.output_size)))
    return in_layout(x, layout, call.out_layout)


@converts("nn.softmax", "nn.log_softmax")
def softmax(call: RelaxCall, x: Value) -> Value:
    return (Softmax if call.name == "nn.softmax" else LogSoftmax)(call.axis)(x)


def _placed(numbers: Value, axes: Sequence[int], x: Value) -> Value:
    """`numbers`, which have an axis for each of `axes`, shaped and typed to broadcast over `x`."""
    axes = [positive_axis(axis, x.rank) for axis in axes]
    numbers = cast(numbers, x.dtype)
    if axes == list(range(x.rank - len(axes), x.rank)):
        return numbers
    ordered = transpose(numbers, sorted(range(len(axes)), key=axes.__getitem__))
    return unsqueeze(ordered, *(axis for axis in range(x.rank) if axis not in axes))


def _affine(call: RelaxCall, y: Value, gamma: Value, beta: Value, axes: Sequence[int]) -> Value:
    y = y * _placed(gamma, axes, y) if call.scale else y
    return y + _placed(beta, axes, y) if call.center else y


@converts("nn.batch_norm")
def batch_norm(call: RelaxCall, x: Value, gamma: Value, beta: Value, *moving: Value) -> tuple[Value, ...]:
    data = move_axis(widened(x), positive_axis(call.axis, x.rank), 1) if call.axis != 1 else widened(x)
    used = [cast(numbers, data.dtype) for numbers in moving]
    if call.training:
        axes = [0, *range(2, x.rank)]
        centred = data - mean(data, axes, keep_dims=True)
        old, used = used, [mean(data, axes), mean(centred * centred, axes)]
        updated = (a * (1 - call.momentum) + b * call.momentum for a, b in zip(old, used))
        moving = tuple(narrowed(new, given.dtype) for new, given in zip(updated, moving))
    gamma = cast(gamma, data.dtype) if call.scale else full(gamma.shape, 1, data.dtype)
    beta = cast(beta, data.dtype) if call.center else full(beta.shape, 0, data.dtype)
    y = BatchNormInference(call.epsilon)(data, gamma, beta, *used)
    return narrowed(move_axis(y, 1, positive_axis(call.axis, x.rank)) if call.axis != 1 else y, x.dtype), *moving


@converts("nn.layer_norm")
def layer_norm(call: RelaxCall, x: Value, gamma: Value, beta: Value) -> Value:
    standard = MVN(eps=call.epsilon)(widened(x), list(call.axes))
    return narrowed(_affine(call, standard, gamma, beta, call.axes), x.dtype)


@converts("nn.instance_norm")
def instance_norm(call: RelaxCall, x: Value, gamma: Value, beta: Value) -> Value:
    standard = MVN(eps=call.epsilon)(widened(x), list(call.axes))
    return narrowed(_affine(call, standard, gamma, beta, [call.channel_axis]), x.dtype)


@converts("nn.group_norm")
def group_norm(call: RelaxCall, x: Value, gamma: Value, beta: Value) -> Value:
    channel, axes = positive_axis(call.channel_axis, x.rank), [positive_axis(axis, x.rank) for axis in call.axes]
    if (channel, sorted(axes)) == (1, list(range(2, x.rank))) and call.scale and call.center:
        return GroupNormalization(call.num_groups, call.epsilon)(x, gamma, beta)
    groups = [*x.shape[:channel], call.num_groups, x.shape[channel] // call.num_groups, *x.shape[channel + 1 :]]
    standard = MVN(eps=call.epsilon)(reshape(widened(x), groups), [channel + 1, *(n + (n > channel) for n in axes)])
    return narrowed(_affine(call, reshape(standard, x.shape), gamma, beta, [channel]), x.dtype)


@converts("nn.rms_norm")
def rms_norm(call: RelaxCall, x: Value, weights: Value) -> Value:
    data = widened(x)
    squares = mean(data * data, call.axes, keep_dims=True)
    return narrowed(data * (1 / Sqrt()(squares + call.epsilon)) * _placed(weights, call.axes, data), x.dtype)


@converts("nn.attention", "nn.attention_bias")
def attention(call: RelaxCall, queries: Value, keys: Value, values: Value, bias: Value | None = None) -> Value:
    """On [batch, tokens, heads, size]."""
    require(call.window_size is None, "a window is not supported")
    dtype = queries.dtype
    queries, keys, values = (move_axis(widened(x), 1, 2) for x in (queries, keys, values))
    bias, ends = bias and reshape(cast(bias, queries.dtype), [*[1] * (4 - bias.rank), *bias.shape]), None
    if call.causal_mask is not None:
        count = queries.shape[2]
        shift = call.choice("causal_mask", {"TopLeft": 0, "BottomRight": abs(keys.shape[2] - count)})
        ends = reshape(arange(count) + (shift + 1), [1, 1, count, 1])
    scale = attention_scale(queries, None if call.scale is None else constant(call.scale, queries.dtype))
    return narrowed(move_axis(attend_by_groups(queries, keys, values, scale, bias=bias, ends=ends), 1, 2), dtype)


@converts("nn.nll_loss")
def nll_loss(call: RelaxCall, logs: Value, labels: Value, weights: Value | None = None) -> Value:
    if logs.rank == 1:
        return reshape(nll_loss(call, unsqueeze(logs, 0), unsqueeze(labels, 0), weights), [])
    attributes = {"reduction": call.reduction, "ignore_index": call.ignore_index}
    return as_onnx("NegativeLogLikelihoodLoss", logs, cast(labels, "int64"), weights, **attributes)
