"""Where a tensor holds its batch, and how to give it another place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opsetc.errors import ModelError
from opsetc.graph import Dim, Shape, Value, dims
from opsetc.relay_ops.core.movement import broadcast_to, transpose
from opsetc.relay_ops.core.shapes import reshape


class Place(NamedTuple):
    """An axis of one sample's tensor, which with the batch is laid out as [outer, batch, the rest]."""

    axis: int
    outer: Dim = 1


@dataclass(frozen=True)
class Batched:
    """The tensors of all samples in `value`. Each has the given `shape`."""

    value: Value
    shape: Shape
    place: Place
    count: Dim

    @property
    def before(self) -> Dim:
        """How many elements of a sample lie outside the batch, in memory."""
        return dims.product(self.shape[: self.place.axis]) * self.place.outer

    def places(self, shape: Shape) -> list[Place]:
        """Those that the batch has if the same memory is seen under `shape`. Axes of size 1 come first."""
        found = []
        for axis, size in enumerate(shape):
            outer = dims.floordiv(self.before, leading := dims.product(shape[:axis]))
            if outer * leading == self.before and dims.floordiv(size, outer) * outer == size:
                found.append(Place(axis, outer))
        return sorted(found, key=lambda x: (shape[x.axis] != 1, shape != self.shape or x != self.place, x.outer != 1))

    def viewed(self, shape: Shape, place: Place | None = None) -> Batched:
        if not place:
            if not (places := self.places(shape)):
                raise ModelError(f"no axis of the shape {list(shape)} can hold the samples apart")
            place = places[0]
        return Batched(reshape(self.value, with_batch(shape, place, self.count)), shape, place, self.count)

    def leading(self) -> Value:
        """[batch, *shape]"""
        parts = reshape(self.value, [self.before, self.count, dims.floordiv(dims.product(self.shape), self.before)])
        return reshape(self.value if self.before == 1 else transpose(parts, [1, 0, 2]), [self.count, *self.shape])


Operand: TypeAlias = Value | Batched  # a plain value is the same for all samples


def with_batch(shape: Shape, place: Place, count: Dim) -> list[Dim]:
    return [size * count if axis == place.axis else size for axis, size in enumerate(shape)]


def with_rank(x: Operand, rank: int) -> Operand:
    """`x` with leading axes of size 1, as broadcasting adds them."""
    shape = (*[1] * (rank - len(x.shape)), *x.shape)
    return reshape(x, shape) if isinstance(x, Value) else x.viewed(shape)


def placed(x: Operand, place: Place, size: Dim, count: Dim) -> Batched:
    """`x` with the batch at `place`, on whose axis each sample is broadcast to `size`."""
    before, after, own = x.shape[: place.axis], x.shape[place.axis + 1 :], x.shape[place.axis]
    shape, outer = (*before, size, *after), 1 if own == 1 else place.outer
    if isinstance(x, Batched) and own == size and place in x.places(shape):
        return x.viewed(shape, place)
    inner, split = dims.floordiv(own, outer), place.axis + 1
    if isinstance(x, Value):
        parts = reshape(x, [*before, outer, 1, inner, *after])
    elif Place(place.axis, outer) in x.places(x.shape):
        parts = reshape(x.value, [*before, outer, count, inner, *after])
    else:
        parts = reshape(x.leading(), [count, *before, outer, inner, *after])
        parts = transpose(parts, [*range(1, split + 1), 0, *range(split + 1, parts.rank)])
    whole = broadcast_to(parts, [*before, place.outer, count, dims.floordiv(size, place.outer), *after])
    return Batched(reshape(whole, with_batch(shape, place, count)), shape, place, count)
