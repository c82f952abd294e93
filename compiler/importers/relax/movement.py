"""Ops that make tensors, or that reshape, join, slice and pad them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from opsetc.dtypes import FLOATS
from opsetc.graph import Dim, Value, dims, require, vector
from opsetc.importers.relax.converters import RelaxCall, Sizes, converts
from opsetc.importers.relax.numbers import scalar
from opsetc.relay_ops.core import movement
from opsetc.relay_ops.core.arithmetic import equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import along_axis, broadcast_to, transpose
from opsetc.relay_ops.core.shapes import reshape, squeeze, unsqueeze
from opsetc.relay_ops.core.transcendental import Cos
from opsetc.relay_ops.declaration import positive_axis
from opsetc.relay_ops.opset.generation.ranges import Range, diagonal_numbers
from opsetc.relay_ops.opset.movement.padding import pad_from_inside
from opsetc.relay_ops.opset.movement.repetition import tile
from opsetc.relay_ops.opset.movement.slicing import slice_axes


def flattened_unless(x: Value, axis: int | None) -> tuple[Value, int]:
    """Without an axis, many ops work along all the elements."""
    return (reshape(x, [x.size]), 0) if axis is None else (x, positive_axis(axis, x.rank))


@converts("shape_of")
def shape_of(call: RelaxCall, x: Value) -> Sizes:
    return Sizes(x.shape)


@converts("size")
def size(call: RelaxCall, x: Value) -> Value:
    return vector(x.size)


@converts("shape_to_tensor")
def shape_to_tensor(call: RelaxCall, shape: Sizes) -> Value:
    return vector(list(shape))


@converts("tensor_to_shape")
def tensor_to_shape(call: RelaxCall, x: Value) -> Sizes:
    return Sizes(x.ints())


@converts("full", "full_like", "zeros", "zeros_like", "ones", "ones_like")
def filled(call: RelaxCall, shape: Sizes | Value, fill: Any = None) -> Value:
    fill = int(call.name.startswith("ones")) if fill is None else fill
    return broadcast_to(scalar(fill, call.result_type()), shape.shape if isinstance(shape, Value) else shape)


@converts("arange")
def arange(call: RelaxCall, *numbers: Any) -> Value:
    wide = "float64" if any(isinstance(x, float | Value) for x in numbers) else "int64"
    return cast(Range(wide)(*(scalar(x, wide) for x in numbers)), call.result_type())


@converts("eye")
def eye(call: RelaxCall, rows: Dim, columns: Dim, diagonal: Dim) -> Value:
    return cast(equal(diagonal_numbers(rows, columns), diagonal), call.result_type())


@converts("eye_like")
def eye_like(call: RelaxCall, x: Value, diagonal: Dim) -> Value:
    return eye(call, x.shape[0], x.shape[1], diagonal)


@converts("tril", "triu")
def triangle(call: RelaxCall, x: Value, diagonal: Dim | Value) -> Value:
    diagonals, limit = diagonal_numbers(*x.shape[-2:]), scalar(diagonal, "int64")
    return where(diagonals >= limit if call.name == "triu" else diagonals <= limit, x, 0)


@converts("hamming_window")
def hamming_window(call: RelaxCall, length: Dim, is_periodic: int, alpha: float, beta: float) -> Value:
    require(call.result_type() in FLOATS, "the window must have a floating-point type")
    angles = cast(movement.arange(length), "float64") * math.tau / dims.maximum(length - 1 + bool(is_periodic), 1)
    return cast(where(vector(length > 1, "bool"), alpha - Cos()(angles) * beta, 1), call.result_type())


@converts("meshgrid")
def meshgrid(call: RelaxCall, lists: Sequence[Value]) -> tuple[Value, ...]:
    axes = list(range(len(lists)))
    if call.indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [lists[axis].size for axis in axes]
    return tuple(broadcast_to(along_axis(x, axis, len(lists)), shape) for x, axis in zip(lists, axes))


@converts("reshape")
def reshaped(call: RelaxCall, x: Value, shape: Sizes) -> Value:
    return reshape(x, shape)


@converts("flatten")
def flatten(call: RelaxCall, x: Value) -> Value:
    return reshape(x, [x.size])


@converts("nn.batch_flatten")
def batch_flatten(call: RelaxCall, x: Value) -> Value:
    return reshape(x, [x.shape[0], dims.product(x.shape[1:])])


@converts("expand_dims")
def expand_dims(call: RelaxCall, x: Value) -> Value:
    return unsqueeze(x, *call.axis)


@converts("squeeze")
def squeezed(call: RelaxCall, x: Value) -> Value:
    """Named axes whose size is not 1 stay."""
    if call.axis is None:
        require(dims.all_of(*(1 - dims.equal(n, 1) for n in x.shape if n != 1)), f"a dynamic size of {x} is 1")
        return reshape(x, [n for n in x.shape if n != 1])
    axes = [positive_axis(axis, x.rank) for axis in call.axis]
    return squeeze(x, *(axis for axis in axes if dims.equal(x.shape[axis], 1) != 0))


@converts("broadcast_to")
def broadcast(call: RelaxCall, x: Value, shape: Sizes) -> Value:
    return broadcast_to(x, shape)


@converts("permute_dims")
def permute_dims(call: RelaxCall, x: Value) -> Value:
    order = reversed(range(x.rank)) if call.axes is None else call.axes
    return transpose(x, [positive_axis(axis, x.rank) for axis in order])


@converts("concat")
def concat(call: RelaxCall, parts: Sequence[Value]) -> Value:
    flat, axes = zip(*(flattened_unless(x, call.axis) for x in parts))
    return movement.concat(flat, axes[0])


@converts("stack")
def stack(call: RelaxCall, parts: Sequence[Value]) -> Value:
    return movement.stack(parts, positive_axis(call.axis or 0, parts[0].rank + 1))


@converts("split")
def split(call: RelaxCall, x: Value) -> Value | tuple[Value, ...]:
    axis, cuts = positive_axis(call.axis, x.rank), call.indices_or_sections
    whole = x.shape[axis]
    if isinstance(cuts, int):  # the last part may be smaller
        cuts = [i * dims.ceildiv(whole, cuts) for i in range(1, cuts)]
    ends = [0, *(dims.clamp(cut, 0, whole) for cut in cuts), whole]
    parts = tuple(movement.narrow(x, axis, start, dims.maximum(end - start, 0)) for start, end in pairwise(ends))
    return parts if call.gives_tuple else parts[0]


@converts("strided_slice")
def strided_slice(
    call: RelaxCall, x: Value, axes: Sizes, starts: Sizes, stops: Sizes, steps: Sequence[Dim] | None = None
) -> Value:
    return slice_axes(x, starts, stops, steps or [1] * len(axes), axes)


@converts("dynamic_strided_slice")
def dynamic_strided_slice(call: RelaxCall, x: Value, starts: Value, stops: Value, steps: Value) -> Value:
    return slice_axes(x, starts.ints(), stops.ints(), steps.ints(), range(x.rank))


@converts("flip")
def flip(call: RelaxCall, x: Value) -> Value:
    return movement.flip(x, positive_axis(call.axis, x.rank))


@converts("tile")
def tiled(call: RelaxCall, x: Value) -> Value:
    return tile(x, call.repeats)


@converts("repeat")
def repeat(call: RelaxCall, x: Value) -> Value:
    x, axis = flattened_unless(x, call.axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(unsqueeze(x, axis + 1), [*before, length, call.repeats, *after])
    return reshape(copies, [*before, length * call.repeats, *after])


@converts("nn.pad")
def pad(call: RelaxCall, x: Value) -> Value:
    before, after = call.pad_width[::2], call.pad_width[1::2]
    mode = call.choice("pad_mode", {"constant": "", "reflect": "reflect", "replicate": "edge", "circular": "wrap"})
    if mode:
        return pad_from_inside(x, before, after, mode)
    return movement.pad(x, before, after, scalar(call.pad_value, x.dtype))


@converts("nn.pixel_shuffle")
def pixel_shuffle(call: RelaxCall, x: Value) -> Value:
    (*batch, depth, height, width), side = x.shape, call.upscale_factor
    blocks = reshape(x, [dims.product(batch), depth // side**2, side, side, height, width])
    return reshape(transpose(blocks, [0, 1, 4, 2, 5, 3]), [*batch, depth // side**2, height * side, width * side])
