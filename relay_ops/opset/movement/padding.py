"""Pad, in all its modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from opsetc.graph import Dim, Value, dims, require
from opsetc.relay_ops.core.arithmetic import clip
from opsetc.relay_ops.core.movement import arange, concat, pad, take
from opsetc.relay_ops.core.sampling import reflected
from opsetc.relay_ops.core.shapes import Movement
from opsetc.relay_ops.declaration import op


def pad_from_inside(x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: str) -> Value:
    """Pad with elements of `x` itself, by NumPy's `edge`, `reflect`, `symmetric` or `wrap`. Negative amounts crop."""
    require(len(before) == len(after) == x.rank, f"needs one pad for each end of each axis of {x}")
    padded = [axis for axis, pads in enumerate(zip(before, after)) if pads != (0, 0)]

    def taken(part: Value, axis: int, first: Dim, count: Dim) -> Value:
        size, position = x.shape[axis], arange(count) + first
        if mode == "edge":
            return take(part, clip(position, 0, size - 1), axis)
        if mode == "wrap":
            return take(part, position % dims.maximum(size, 1), axis)
        return take(part, reflected(position, size, repeats_end=mode == "symmetric"), axis)

    for axis in padded:
        is_possible = dims.any_of(x.shape[axis] > 0, before[axis] + after[axis] <= 0)
        require(is_possible, f"an empty axis of {x} has no elements to pad with")
    parts = [x]
    if padded and dims.certain(dims.all_of(before[padded[-1]] >= 0, after[padded[-1]] >= 0)):
        # Gathering short runs is slow, so the middle of each row is a plain copy.
        last = padded.pop()
        parts = [taken(x, last, -before[last], before[last]), x, taken(x, last, x.shape[last], after[last])]
    # Each part is padded on its own, so that the concatenation is the only kernel.
    for axis in padded:
        parts = [taken(part, axis, -before[axis], before[axis] + x.shape[axis] + after[axis]) for part in parts]
    return concat(parts, last) if len(parts) > 1 else parts[0]


@op(since=1, name="Pad")
class PadV1(Movement):
    pad_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    def expand(self, x: Value, pads_begin: Value, pads_end: Value, pad_value: Value | None = None) -> Value:
        if self.pad_mode == "constant":
            return pad(x, pads_begin.ints(), pads_end.ints(), pad_value or 0)
        return pad_from_inside(x, pads_begin.ints(), pads_end.ints(), self.pad_mode)


@op(since=12)
class Pad(PadV1):
    pass
