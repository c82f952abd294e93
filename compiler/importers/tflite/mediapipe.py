"""MediaPipe's custom ops for images and landmarks."""

from __future__ import annotations

import itertools
from dataclasses import replace

from opsetc import limits
from opsetc.graph import Dim, Value, dims, require, vector
from opsetc.importers.tflite.arithmetic import atan2
from opsetc.importers.tflite.custom_options import Flexbuffer, struct_options
from opsetc.importers.tflite.layers import SAME, VALID, sliding_windows, transpose_conv
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.quantization import activated
from opsetc.importers.tflite.tensors import Tensor
from opsetc.relay_ops.core.arithmetic import Floor, equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import along_axis, arange, concat, crop, full, item, narrow, pad, stack, take
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.reductions import mean, reduce
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.transcendental import Cos, Sin
from opsetc.relay_ops.declaration import require_rank, require_shape, require_type

_SCHEMES = {1: SAME, 2: VALID}  # LiteRT's C enum, which is not the schema's
_STRIDES = ("padding", "stride_w", "stride_h")
_POOL = (*_STRIDES, "filter_width", "filter_height", "fused_activation_function")
_INDEX_MARGIN = 0.1  # positions are floats, and this lets them survive rounding on a GPU
_BATCH_NORM_EPSILON = _BATCH_NORM_MOMENTUM = 0.001  # the kernel ignores the file's


def _with_struct(op: Operator, *fields: str) -> Operator:
    options = struct_options(op, *fields)
    require(options["padding"] in _SCHEMES, f"the padding scheme {options['padding']} is neither SAME nor VALID")
    require(min(options["stride_w"], options["stride_h"]) > 0, "the strides must be positive")
    return replace(op, options=options | {"padding": _SCHEMES[options["padding"]]})


def _require_image(x: Value, what: str = "the input") -> None:
    require_rank(x, 4, what)
    require_type(x, ["float32"], what)


@converts("CUSTOM Convolution2DTransposeBias")
def transpose_conv_bias(op: Operator, x: Tensor, weights: Tensor, bias: Tensor) -> Value:
    op = _with_struct(op, *_STRIDES)
    _require_image(x.value)
    _require_image(weights.value, "the weights")

    def sizes(axis: int, stride: int) -> tuple[Dim, Dim]:
        """The output's size, and the padding in front of it."""
        size, kernel = x.shape[axis], weights.shape[axis]
        count = whole = (size - 1) * stride + kernel
        if op["padding"] == SAME:
            # Unless the stride divides the size, MediaPipe's kernel gives less than LiteRT's. The file tells which.
            shorter = whole - dims.maximum(kernel - 1 - (size - 1) % stride, 0)
            count = shorter if op.output.shape[axis : axis + 1] == (shorter,) else size * stride
        return count, dims.maximum(whole - count, 0) // 2

    (height, top), (width, left) = sizes(1, op["stride_h"]), sizes(2, op["stride_w"])
    pads = {"pad_top": top, "pad_left": left, "pad_bottom": weights.shape[1], "pad_right": weights.shape[2]}
    shape = Tensor(vector([x.shape[0], height, width, weights.shape[0]]))
    return transpose_conv(replace(op, options={**op.options, **pads}), shape, weights, x, bias)


@converts("CUSTOM MaxPoolingWithArgmax2D", plain=True)
def max_pool_with_argmax(op: Operator, x: Value) -> list[Value]:
    """The second output is the position of the first maximum within its window."""
    op = _with_struct(op, *_POOL)
    _require_image(x)
    rows, columns = axes = sliding_windows(op, x.shape[1:3], [op["filter_height"], op["filter_width"]])
    limits.check(rows.kernel * columns.kernel, limits.MAX_PARTS, "a window has {} taps")
    largest = pool("max", x, axes)
    padded = pad(x, [0, rows.before, columns.before, 0], [0, rows.after, columns.after, 0], float("-inf"))
    position = full(largest.shape, 0, x.dtype)
    for row, column in reversed(list(itertools.product(range(rows.kernel), range(columns.kernel)))):
        tap = crop(padded, [0, row, column, 0], largest.shape, [1, rows.stride, columns.stride, 1])
        position = where(equal(tap, largest), row * columns.kernel + column, position)
    return [activated(op, largest), position + _INDEX_MARGIN]


@converts("CUSTOM MaxUnpooling2D", plain=True)
def max_unpool(op: Operator, x: Value, positions: Value) -> Value:
    op = _with_struct(op, *_POOL)
    _require_image(x)
    _require_image(positions, "the positions")
    require_shape(positions, x.shape, "the positions")
    rows, columns = op["filter_height"], op["filter_width"]
    require(
        (rows, columns) == (op["stride_h"], op["stride_w"]), "strides other than the window's size are not supported"
    )
    taps = reshape(arange(rows * columns), [rows, 1, columns, 1])
    spread = where(equal(unsqueeze(cast(positions, "int64"), 2, 4), taps), unsqueeze(x, 2, 4), 0)
    batch, height, width, channels = x.shape
    return reshape(spread, [batch, height * rows, width * columns, channels])


def _sampled(image: Value, x: Value, y: Value, is_valid: Value) -> Value:
    """Bilinear samples at points of [batch, rows, columns], with zeros round the image."""
    batch, height, width, channels = image.shape
    pixels, left, top = reshape(image, [batch, height * width, channels]), Floor()(x), Floor()(y)

    def pixel(right: int, down: int) -> Value:
        column, row = cast(left, "int64") + right, cast(top, "int64") + down
        is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        return take(pixels, where(is_inside, row * width + column, height * width), 1, 1)

    across, along = unsqueeze(x - left, 3), unsqueeze(y - top, 3)
    upper, lower = (pixel(0, down) * (1 - across) + pixel(1, down) * across for down in (0, 1))
    return where(unsqueeze(is_valid, 3), upper * (1 - along) + lower * along, 0)


@converts("CUSTOM Resampler", plain=True)
def resampler(op: Operator, image: Value, points: Value) -> Value:
    _require_image(image)
    _require_image(points, "the points")
    require_shape(points, [image.shape[0], None, None, 2], "the points")
    x, y = item(points, 3, 0), item(points, 3, 1)
    return _sampled(image, x, y, (x > -1) & (y > -1) & (x < image.shape[2]) & (y < image.shape[1]))


def _require_version_2(op: Operator) -> None:
    require(op["version"] == 2, f"version {op['version']} of this op is not supported, only version 2")


def _transformed(matrices: Value, x: Value, y: Value) -> list[Value]:
    """Points of the plane z = 0, which have the batch as their first axis, under matrices of [batch, 4, 4]."""
    require_type(matrices, ["float32"], "the matrix")
    entries = reshape(matrices, [-1, 16])

    def entry(row: int, column: int) -> Value:
        return along_axis(item(entries, 1, 4 * row + column), 0, x.rank)

    return [entry(row, 0) * x + entry(row, 1) * y + entry(row, 3) for row in (0, 1)]


@converts("CUSTOM TransformTensorBilinear", plain=True)
def transform_tensor_bilinear(op: Operator, image: Value, matrices: Value) -> Value:
    _require_version_2(op)
    _require_image(image)
    height, width = (Flexbuffer(op).integer(f"output_{side}") for side in ("height", "width"))
    require(min(height, width) > 0, "the height and the width must be positive")
    rows, columns = (cast(arange(size), "float32") + 0.5 for size in (height, width))
    x, y = (position - 0.5 for position in _transformed(matrices, unsqueeze(columns, 0, 1), unsqueeze(rows, 0, 2)))
    return _sampled(image, x, y, (x >= 0) & (y >= 0) & (x <= image.shape[2] - 1) & (y <= image.shape[1] - 1))


@converts("CUSTOM TransformLandmarks", plain=True)
def transform_landmarks(op: Operator, landmarks: Value, matrices: Value) -> Value:
    _require_version_2(op)
    require_rank(landmarks, 3, "the landmarks")
    require(landmarks.shape[2] in (2, 3), f"the landmarks {landmarks} must have 2 or 3 coordinates")
    moved = _transformed(matrices, narrow(landmarks, 2, 0, 1), narrow(landmarks, 2, 1, 1))
    return concat([*moved, narrow(landmarks, 2, 2, landmarks.shape[2] - 2)], 2)


@converts("CUSTOM Landmarks2TransformMatrix", plain=True)
def landmarks_to_transform_matrix(op: Operator, landmarks: Value) -> Value:
    """From the pixels of a crop to those of the image. The crop is the turned bounding box of some landmarks."""
    _require_version_2(op)
    require_type(landmarks, ["float32"])
    require(landmarks.rank > 1, f"the landmarks {landmarks} lack a batch axis")
    options, points = Flexbuffer(op), reshape(landmarks, [landmarks.shape[0], -1, 3])
    ends = [options.integer(f"{side}_rotation_idx") for side in ("left", "right")]
    subset, sizes = options.integers("subset_idxs"), [options.integer(f"output_{x}") for x in ("width", "height")]
    require(len(subset) > 0 and min(sizes) > 0, "the subset must not be empty, and the crop's size must be positive")
    require(min(ends + subset) >= 0 and max(ends + subset) < points.shape[1], "a landmark's index is out of range")

    line = narrow(points, 1, ends[1], 1) - narrow(points, 1, ends[0], 1)
    angle = options.real("target_rotation_radians", 0) - atan2(op, item(line, 2, 1), item(line, 2, 0))
    cos, sin = Cos()(angle), Sin()(angle)
    x, y = (take(item(points, 2, axis), subset, 1) for axis in (0, 1))
    steps, origin = [], []
    for turned, size, name in zip((cos * x - sin * y, sin * x + cos * y), sizes, ("scale_x", "scale_y")):
        low, high = reduce("min", turned, [1], keep_dims=True), reduce("max", turned, [1], keep_dims=True)
        steps.append((high - low) * options.real(name, 1) / size)
        origin.append((low + high) * 0.5 - steps[-1] * (size / 2))
    zero, one = full(cos.shape, 0, "float32"), full(cos.shape, 1, "float32")
    rows = (
        [cos * steps[0], sin * steps[1], zero, cos * origin[0] + sin * origin[1]],
        [-sin * steps[0], cos * steps[1], zero, cos * origin[1] - sin * origin[0]],
        [zero, zero, one, zero],
        [zero, zero, zero, one],
    )
    return stack([concat(row, 1) for row in rows], 1)


@converts("CUSTOM FusedBatchNormV3", plain=True)
def fused_batch_norm(op: Operator, x: Value, scale: Value, offset: Value, *running: Value) -> list[Value]:
    """Always as in training. It also gives the new running mean and variance, those of `x`, and a spare tensor."""
    _require_image(x)
    require(len(running) == 2, "needs a running mean and a running variance")
    axes, count = (0, 1, 2), cast(vector([dims.product(x.shape[:3])]), "float32")
    average = mean(x, axes)
    variance = mean((x - average) * (x - average), axes)
    unbiased = variance * count / where(count > 1, count - 1, 1)
    updated = [old + (new - old) * _BATCH_NORM_MOMENTUM for old, new in zip(running, (average, unbiased))]
    y = Standardize(axes, _BATCH_NORM_EPSILON)(x) * scale + offset
    return [y, *updated, average, variance, full([1], 0, "float32")]
