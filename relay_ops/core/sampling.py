"""The taps that read an image at positions that are data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opsetc.graph import Dim, Value, constant, dims
from opsetc.relay_ops.core.arithmetic import Abs, Floor, Round, clip, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import arange, item, take
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.resampling import LINEAR, Filter, cubic
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import INTERNAL, Op, op

CUBIC_COEFFICIENT = -0.75


def reflected(indices: Value, size: Dim, repeats_end: bool) -> Value:
    period = dims.maximum(2 * (size - 1 + repeats_end), 1)
    indices %= period
    return where(indices < size, indices, period - repeats_end - indices)


@dataclass(frozen=True)
class Taps:
    """What to read from `size` elements, as tables [batch, taps, samples]. An index out of range reads a zero."""

    size: Dim
    indices: Value
    weights: Value

    @classmethod
    def around(cls, positions: Value, size: Dim, filter: Filter) -> Taps:
        """For `positions` [batch, samples] on one axis."""
        positions, offsets = unsqueeze(positions, 1), unsqueeze(arange(2 * filter.radius) + (1 - filter.radius), 1)
        below = Floor()(positions)
        weights = filter.weight(Abs()(cast(offsets, positions.dtype) - (positions - below)))
        return cls(size, cast(below, "int64") + offsets, weights)

    @property
    def inside(self) -> Value:
        return (self.indices >= 0) & (self.indices < self.size)


def flattened(axes: Sequence[Taps]) -> Taps:
    """Every combination of one tap from each axis, as taps on the flattened image."""
    plane, rank = dims.product(axis.size for axis in axes), len(axes)
    flat, weights, inside = constant(0), constant(1, axes[0].weights.dtype), constant(True)
    for i, axis in enumerate(axes):
        batch, taps, samples = axis.indices.shape
        shape = [batch, *[1] * i, taps, *[1] * (rank - 1 - i), samples]
        spread = replace(axis, indices=reshape(axis.indices, shape))
        flat, inside = flat * axis.size + spread.indices, inside & spread.inside
        weights *= reshape(axis.weights, shape)
    shape = [flat.shape[0], dims.product(flat.shape[1:-1]), flat.shape[-1]]
    return Taps(plane, reshape(where(inside, flat, plane), shape), reshape(weights, shape))


@op(INTERNAL, schedule="grid_sample")
class SampleGrid(Op):
    """[batch, planes, *spatial, channels] at points [batch, samples, axes] gives [batch, planes, samples, channels]."""

    align_corners: bool
    mode: Literal["bilinear", "bicubic", "nearest"]
    padding_mode: Literal["zeros", "border", "reflection"]

    @property
    def filter(self) -> Filter:
        return LINEAR if self.mode == "bilinear" else cubic(CUBIC_COEFFICIENT)

    def expand(self, image: Value, points: Value) -> Value:
        taps = self.taps(points, image.shape[2:-1])
        terms = take(reshape(image, [*image.shape[:2], taps.size, image.shape[-1]]), taps.indices, 2, 1)
        return reduce("sum", terms * unsqueeze(unsqueeze(cast(taps.weights, terms.dtype), 1), 4), [2])

    def taps(self, points: Value, sizes: Sequence[Dim]) -> Taps:
        return flattened([self._taps(item(points, 2, len(sizes) - 1 - i), size) for i, size in enumerate(sizes)])

    def _taps(self, coordinates: Value, size: Dim) -> Taps:
        positions = (coordinates + 1) * (size - 1) / 2 if self.align_corners else ((coordinates + 1) * size - 1) / 2
        if self.mode == "nearest":
            positions = unsqueeze(positions, 1)
            taps = Taps(size, cast(Round("half_to_even")(positions), "int64"), positions)  # the weights go unused
        else:
            taps = Taps.around(positions, size, self.filter)
        if self.padding_mode == "border":
            return replace(taps, indices=clip(taps.indices, 0, size - 1))
        if self.padding_mode == "reflection":
            return replace(taps, indices=reflected(taps.indices, size, repeats_end=not self.align_corners))
        return taps
