"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsetc.dtypes import BYTES, FLOATS
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.products import (
    Convolver,
    Layer,
    channel_scales,
    dense,
    integer_product,
    integer_sums,
    quantized_by_range,
    real_product,
    real_sums,
    with_bias,
)
from opsetc.importers.tflite.quantization import activated, centred, fused_bounds, requantized, stored
from opsetc.importers.tflite.tensors import Tensor
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.convolution import convolve_transposed
from opsetc.relay_ops.core.fixed_point import RoundedProduct
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import move_axis
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.windows import Window, padded_windows
from opsetc.relay_ops.declaration import require_rank, require_type, same_size

SAME, VALID = 0, 1


def sliding_windows(op: Operator, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Window]:
    """The windows for the op's options. NNAPI may give the amounts of padding instead of a scheme."""
    letters = "dhw"[-len(sizes) :]
    strides = [op[f"stride_{letter}"] for letter in letters]
    dilations = [op.options.get(f"dilation_{letter}_factor", 1) for letter in letters]
    if "pad_left" in op.options:
        before, after = [op["pad_top"], op["pad_left"]], [op["pad_bottom"], op["pad_right"]]
        require(dims.all_of(*(amount >= 0 for amount in before + after)), "the padding is negative")
        return padded_windows(sizes, kernel, strides, dilations, before, after)
    require(op["padding"] in (SAME, VALID), f"the padding scheme {op['padding']} is neither SAME nor VALID")
    return padded_windows(sizes, kernel, strides, dilations, (), (), "same_upper" if op["padding"] == SAME else "valid")


def _convolution(
    op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None, layer: Layer, axis: int, asymmetric: bool = True
) -> Value:
    """`axis` is that of the output channels in the weights."""
    rank = 5 if "3D" in op.kind else 4
    require_rank(x, rank)
    require_rank(weights, rank, "the weights")
    require(dims.all_of(*(size > 0 for size in weights.shape)), f"the weights {weights} are empty")
    if x.dtype in FLOATS:
        return activated(op, with_bias(real_sums(x.value, weights, layer, axis, range(1, rank), asymmetric), bias))
    sums = integer_sums(x, weights, layer)
    if bias and bias.dtype == "int32":
        sums = cast(sums, "int32")
    ratio = channel_scales(weights, axis).astype("float64") * x.scale / op.output.scale
    return requantized(with_bias(sums, bias), ratio, op.output, fused_bounds(op))


@converts("CONV_2D")
def conv_2d(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    def layer(x: Value, weights: Value, convolver: Convolver) -> Value:
        outputs, *kernel, inputs = weights.shape
        channels = x.shape[-1]
        groups = channels // inputs if dims.is_static(channels) else 1
        require(groups > 0 and dims.equal(outputs % groups, 0), f"the weights {weights} do not fit the channels of {x}")
        grouped = reshape(move_axis(weights, 3, 1), [groups, outputs // groups, inputs, *kernel])
        return convolver(x, grouped, sliding_windows(op, x.shape[1:3], kernel))

    # With hybrid arithmetic, LiteRT quantises the input asymmetrically only for groups or differing scales.
    is_grouped = dims.is_static(*x.shape[3:]) and x.shape[3:] != weights.shape[3:]
    differ = weights.quantization is not None and np.ptp(weights.quantization.scales) > 0
    return _convolution(op, x, weights, bias, layer, 0, is_grouped or bool(differ))


@converts("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    def layer(x: Value, weights: Value, convolver: Convolver) -> Value:
        # LiteRT takes the multiplier from the shapes, since some files have a wrong one.
        _, *kernel, outputs = weights.shape
        groups = x.shape[-1] if dims.is_static(x.shape[-1]) else outputs // max(op["depth_multiplier"], 1)
        require(
            groups != 0 and dims.equal(outputs % groups, 0), f"the weights {weights} do not fit the channels of {x}"
        )
        grouped = reshape(move_axis(weights, 3, 0), [groups, outputs // groups, 1, *kernel])
        return convolver(x, grouped, sliding_windows(op, x.shape[1:3], kernel))

    return _convolution(op, x, weights, bias, layer, 3)


@converts("CONV_3D")
def conv_3d(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    def layer(x: Value, weights: Value, convolver: Convolver) -> Value:
        grouped = unsqueeze(move_axis(move_axis(weights, 3, 0), 4, 0), 0)
        return convolver(x, grouped, sliding_windows(op, x.shape[1:4], weights.shape[:3]))

    return _convolution(op, x, weights, bias, layer, 4)


@converts("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transpose_conv(op: Operator, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Value:
    axis = 3 if op.kind == "CONV_3D_TRANSPOSE" else 0

    def layer(x: Value, weights: Value, convolver: Convolver) -> Value:
        require(shape.size == x.rank, f"the output shape needs {x.rank} sizes, but is {shape}")
        grouped, sizes = unsqueeze(move_axis(move_axis(weights, axis, 0), -1, 0), 0), shape.ints()[1:-1]
        # The padding is that of the forward convolution, from the output to the input.
        forward = sliding_windows(op, sizes, grouped.shape[3:])
        axes = [replace(window, size=size) for window, size in zip(forward, x.shape[1:])]
        return convolve_transposed(x, grouped, axes, sizes, convolver, x.dtype if x.dtype in FLOATS else "int32")

    return _convolution(op, x, weights, bias, layer, axis)


@converts("FULLY_CONNECTED")
def fully_connected(op: Operator, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Value:
    require(op["weights_format"] == 0, "shuffled weights are not supported")
    require_rank(weights, 2, "the weights")
    units, depth = weights.shape
    require(depth > 0, f"the weights {weights} are empty")
    rows = reshape(x.value, [1, -1, depth])
    if x.dtype in FLOATS:
        sums = real_sums(rows, weights, dense, 0, [2], op["asymmetric_quantize_inputs"])
        result = activated(op, with_bias(sums, bias))
    else:
        sums = with_bias(integer_sums(Tensor(rows, x.quantization), weights, dense), bias)
        # Unlike the convolutions, this reference kernel rescales in f64.
        ratio = channel_scales(weights, 0).astype("float64") * x.scale / op.output.scale
        result = stored(RoundedProduct()(sums, constant(ratio.view("int64"))), op.output, fused_bounds(op))
    if not op["keep_num_dims"]:
        return reshape(result, result.shape[1:])
    same_size(x.shape[-1] if x.rank else 1, depth, f"the weights {weights} do not fit the last axis of {x}")
    return reshape(result, [*x.shape[:-1], units])


@converts("BATCH_MATMUL")
def batch_matmul(op: Operator, a: Tensor, b: Tensor) -> Value:
    require(a.rank >= 2 and b.rank >= 2, f"{a} and {b} must both have at least 2 axes")
    left = Tensor(move_axis(a.value, -1, -2) if op["adj_x"] else a.value, a.quantization)
    right = Tensor(move_axis(b.value, -1, -2) if op["adj_y"] else b.value, b.quantization)
    if not right.quantization:
        return BatchMatMul()(left.value, right.value)
    scales = channel_scales(b, b.rank - 1 - op["adj_y"]) if b.dtype in BYTES else b.scale
    if b.dtype in BYTES and all(size == 1 for size in right.shape[:-2]):
        weights = Tensor(move_axis(reshape(right.value, right.shape[-2:]), 0, 1), replace(right.quantization, axis=0))
        left = Tensor(unsqueeze(left.value, *range(b.rank - a.rank)), left.quantization)
        if a.dtype in FLOATS:
            return real_product(left.value, weights, op["asymmetric_quantize_inputs"])
        sums = integer_product(left, weights)
    elif a.dtype in FLOATS:
        require_type(b, ["int8"], "the weights")
        codes, zero_point, step = quantized_by_range(left.value, [-1], op["asymmetric_quantize_inputs"])
        sums = BatchMatMul()(cast(codes, "int32") - zero_point, cast(right.value, "int32"))
        return cast(sums, "float32") * (step * scales)
    else:
        require_type(a, ("int8", "int16"))
        wide = "int32" if a.dtype == "int8" else "int64"
        sums = BatchMatMul()(cast(centred(left), wide), cast(centred(right), wide))
    if op.output.dtype == "int32":
        return cast(sums, "int32")
    return requantized(sums, np.float64(a.scale) * scales / op.output.scale, op.output)
