"""Layers on images whose channels come last, as the optimisers for quantised and for diffusion models write them."""

from __future__ import annotations

from opsetc.graph import Value
from opsetc.importers.onnx.microsoft import converts_contrib
from opsetc.importers.onnx.microsoft.fused import plus
from opsetc.importers.onnx.node import OnnxNode
from opsetc.relay_ops.core.conversion import narrowed, widened
from opsetc.relay_ops.core.movement import along_axis, move_axis
from opsetc.relay_ops.core.shapes import unsqueeze
from opsetc.relay_ops.declaration import require_rank

_WINDOWS = ("auto_pad", "ceil_mode", "dilations", "group", "kernel_shape", "pads", "strides")


def _on_channels_last(node: OnnxNode, op_type: str, x: Value, *others: Value | None) -> Value:
    return move_axis(node.standard(op_type, move_axis(x, -1, 1), *others, **node.passed_on(*_WINDOWS)), 1, -1)


@converts_contrib("NhwcConv")
def convolution(node: OnnxNode, x: Value, weights: Value, bias: Value | None) -> Value:
    return _on_channels_last(node, "Conv", x, move_axis(weights, -1, 1), bias)


@converts_contrib("NhwcMaxPool")
def max_pool(node: OnnxNode, x: Value) -> Value:
    return _on_channels_last(node, "MaxPool", x)


@converts_contrib("QLinearConv")
def quantized_convolution(node: OnnxNode, x: Value, *others: Value) -> Value:
    """Its weights keep their channels first."""
    if node.bool_attr("channels_last"):
        return _on_channels_last(node, "QLinearConv", x, *others)
    return node.standard("QLinearConv", x, *others, **node.passed_on(*_WINDOWS))


@converts_contrib("GroupNorm", "SkipGroupNorm")
def group_norm(
    node: OnnxNode, x: Value, scale: Value, shift: Value, skip: Value | None, bias: Value | None
) -> list[Value]:
    require_rank(x, 4)
    axis = 3 if node.bool_attr("channels_last", True) else 1
    if skip and skip.rank == 2:
        skip = move_axis(unsqueeze(skip, 2, 3), 1, axis)
    total = plus(widened(x), skip and widened(skip), bias and along_axis(widened(bias), axis, 4))
    options = {"num_groups": node.int_attr("groups"), "epsilon": node.float_attr("epsilon", 1e-5)}
    y = node.standard("GroupNormalization", move_axis(total, axis, 1), widened(scale), widened(shift), **options)
    y = node.standard("Swish", y) if node.bool_attr("activation") else y
    return [narrowed(move_axis(y, 1, axis), x.dtype), narrowed(total, x.dtype)]
