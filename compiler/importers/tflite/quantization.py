"""Going between stored integers, real numbers and other scales, and the fused activations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from opsetc.dtypes import BYTES, FLOATS, SMALL_FLOATS, value_range
from opsetc.errors import ModelError
from opsetc.graph import Value, constant, require
from opsetc.importers.tflite.fixed_point import LARGEST_MULTIPLIER, rescale, rescale_small
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.tensors import QUANTIZED, Declaration, Quantizable, Tensor
from opsetc.relay_ops.activations import Clamp, Relu, Sigmoid
from opsetc.relay_ops.core.arithmetic import Divide, Round, Sign, clip, like, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.quantization import Dequantize, DequantizeBlocks, tabulated
from opsetc.relay_ops.core.transcendental import Tanh
from opsetc.relay_ops.declaration import require_type

# The codes of fused activations. Only NNAPI has the last.
NONE, RELU, RELU_N1_TO_1, RELU6, TANH, SIGMOID = 0, 1, 2, 3, 4, 6
BOUNDS = {NONE: (-math.inf, math.inf), RELU: (0, math.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}

Bounds = tuple[float, float]


def fused_bounds(op: Operator) -> Bounds:
    if (code := op["fused_activation_function"]) not in BOUNDS:
        raise ModelError(f"the fused activation {code} is not supported here")
    return BOUNDS[code]


def clamped(x: Value, bounds: Bounds) -> Value:
    return x if bounds == BOUNDS[NONE] else Relu()(x) if bounds == BOUNDS[RELU] else Clamp(*bounds)(x)


def activated(op: Operator, x: Value) -> Value:
    """The op's activation, on numbers that are not quantised."""
    code = op["fused_activation_function"]
    return Tanh()(x) if code == TANH else Sigmoid()(x) if code == SIGMOID else clamped(x, fused_bounds(op))


def round_away(x: Value) -> Value:
    return Round("half_away_from_zero")(x)


def rounded_quotient(a: Value, b: Value | int) -> Value:
    """Integers divided by positive integers, with ties away from zero."""
    divisor = like(a, b)
    return Divide(m_pythondiv=False)(where(a > 0, a + divisor // 2, a - divisor // 2), divisor)


def stored_range(output: Declaration, bounds: Bounds = BOUNDS[NONE]) -> tuple[int, int]:
    """The stored integers that stand for the ends of `bounds`."""
    require(output.dtype in QUANTIZED, f"{output} must be quantised, like the input")
    steps = np.array(bounds, "float32") / output.scale
    low, high = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + output.zero_point, *value_range(output.dtype))
    return int(low), int(high)


def centred(x: Tensor) -> Value:
    """The distance from the zero point, as i32."""
    return cast(x.value, "int32") - x.zero_point if x.zero_point else cast(x.value, "int32")


def stored(steps: Value, output: Declaration, bounds: Bounds = BOUNDS[NONE]) -> Value:
    """Whole steps from the zero point, as integers or floats, clamped and narrowed to the type of `output`."""
    low, high = stored_range(output, bounds)
    steps = clip(steps, low - output.zero_point, high - output.zero_point)
    return cast(cast(steps, "int32") + output.zero_point, output.dtype)


def requantized(x: Value, real: ArrayLike, output: Declaration, bounds: Bounds = BOUNDS[NONE]) -> Value:
    """The integers `x * real`, stored as `output`."""
    low, high = stored_range(output, bounds)
    if np.any(saturates := np.isfinite(real) & (np.asarray(real) >= LARGEST_MULTIPLIER)):
        # Training can leave a dead tensor with a scale such as 1e-35. Then anything but 0 is beyond its range.
        x = cast(where(constant(saturates), Sign()(x), x), "int32")
        real = np.where(saturates, 2.0**17, real)
    # The two roundings differ only on negative numbers, which a ReLU removes.
    keeps_negatives = low < output.zero_point
    if codes := rescale_small(x, real, keeps_negatives, output.zero_point):
        return cast(clip(codes, low, high), output.dtype)
    return stored(rescale(x, real, keeps_negatives), output, bounds)


def scale_ratio(x: Quantizable, output: Quantizable) -> np.float64:
    """In f64, as in the reference kernels. In f32, one result in 100,000 would be a step off."""
    return np.float64(x.scale) / output.scale


def product_ratio(a: Quantizable, b: Quantizable, output: Quantizable) -> np.float64:
    return np.float64(a.scale) * b.scale / output.scale


def dequantized(x: Tensor) -> Value:
    """The real numbers, as f32."""
    if x.dtype in FLOATS + SMALL_FLOATS:
        return cast(x.value, "float32")
    if (blocks := x.quantization) and blocks.block:
        block = (*[1] * (x.rank - 1), blocks.block)
        return DequantizeBlocks(block)(x.value, blocks.scales, blocks.zero_points.astype(x.dtype))
    if x.quantization is None or (x.quantization.scales.size == 1 and not x.value.foldable):
        return cast(centred(x), "float32") * x.scale  # in the steps that integer ops share and fuse
    return Dequantize()(x.value, *x.quantization.along_axis(x.rank, x.dtype))


def through_floats(x: Tensor, output: Declaration, function: Callable[[Value], Value]) -> Value:
    """A function of real numbers, for a tensor that may be quantised."""
    if not x.quantization:
        return function(x.value)

    def entry(codes: Value) -> Value:
        return stored(round_away(function(dequantized(Tensor(codes, x.quantization))) * (1 / output.scale)), output)

    return tabulated(x.value, entry) if x.dtype in BYTES else entry(x.value)


def in_scale_of(x: Tensor, output: Declaration) -> Value:
    """`x` with the quantisation of `output`, by the float arithmetic that CONCATENATION uses."""
    if not (x.quantization and output.quantization) or (x.scale, x.zero_point) == (output.scale, output.zero_point):
        return x.value
    ratio = x.scale * (1 / output.scale)
    return stored(round_away(cast(x.value, "float32") * ratio + np.float32(-x.zero_point) * ratio), output)


@converts("DEQUANTIZE")
def dequantize(op: Operator, x: Tensor) -> Value:
    require(op.output.dtype in FLOATS, f"{op.output} must hold floats")
    return cast(dequantized(x), op.output.dtype)


@converts("QUANTIZE")
def quantize(op: Operator, x: Tensor) -> Value:
    output = op.output
    if x.dtype not in FLOATS:
        ratio = scale_ratio(x, output)
        if output.dtype == "int32":
            return rescale(centred(x), ratio) + output.zero_point
        return requantized(centred(x), ratio, output)
    real, parameters = cast(x.value, "float32"), output.quantization
    if parameters is None or parameters.scales.size == 1:
        return stored(round_away(real / output.scale), output)
    scales, zero_points = parameters.along_axis(x.rank, "float32")
    return cast(round_away(real / scales) + zero_points, output.dtype)


@converts("FAKE_QUANT", plain=True)
def fake_quant(op: Operator, x: Value) -> Value:
    require_type(x, ["float32"])
    low, high, bits = np.float32(op["min"]), np.float32(op["max"]), op["num_bits"]
    require(low < high and 2 <= bits <= 16, f"cannot divide the range from {low} to {high} into {bits} bits")
    require(not op["narrow_range"], "a narrow range is not supported")
    levels = np.float32(2**bits - 1)
    scale = (high - low) / levels
    zero_point = np.floor(np.clip(-low / scale, 0, levels) + np.float32(0.5))
    low, high = -zero_point * scale, (levels - zero_point) * scale
    steps: Value = round_away((clip(x, low, high) - low) * (1 / scale))
    return steps * float(scale) + float(low)
