"""Ops that read or write at positions given by a tensor, or that find such positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opsetc.dtypes import FLOATS
from opsetc.graph import Dim, Value, require, vector
from opsetc.importers.relax.converters import RelaxCall, as_onnx, converts
from opsetc.importers.relax.movement import flattened_unless
from opsetc.importers.relax.numbers import as_tensor, scalar
from opsetc.relay_ops.core import movement
from opsetc.relay_ops.core.arithmetic import clip, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.elementwise import broadcast_shape
from opsetc.relay_ops.core.movement import broadcast_to, stack
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.opset.binning import SearchSorted
from opsetc.relay_ops.opset.generation.ranges import OneHot
from opsetc.relay_ops.opset.movement.gathering import GatherElements, GatherND, ReverseSequence
from opsetc.relay_ops.opset.movement.nonzero import NonZero
from opsetc.relay_ops.opset.movement.scattering import ScatterElementsUpdate, SliceScatter, scatter_nd
from opsetc.relay_ops.opset.movement.unique import Unique

REDUCTIONS = {"update": "none", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


@converts("take")
def take(call: RelaxCall, x: Value, given: Any) -> Value:
    (x, axis), indices = flattened_unless(x, call.axis), as_tensor(given)
    mode, size = call.choice("mode", {name: name for name in ("fast", "wrap", "clip", "nan")}), x.shape[axis]
    if mode == "fast":  # TVM reads outside the tensor, where ONNX's Gather reports an error
        return as_onnx("Gather", x, indices, axis=axis)
    indices = cast(indices, "int64")
    if mode != "nan":
        return movement.take(x, indices % size if mode == "wrap" else clip(indices, 0, size - 1), axis)
    require(x.dtype in FLOATS, f"{x} cannot hold the NaN for an index out of range")
    is_inside = reshape((indices >= 0) & (indices < size), [*indices.shape, *[1] * (x.rank - axis - 1)])
    return where(is_inside, movement.take(x, indices, axis), float("nan"))


@converts("gather_elements")
def gather_elements(call: RelaxCall, x: Value, indices: Value) -> Value:
    return GatherElements(call.axis)(x, indices)


@converts("gather_nd")
def gather_nd(call: RelaxCall, x: Value, indices: Value) -> Value:
    return GatherND(call.batch_dims)(x, indices)


def _coordinates(indices: Value | Sequence[Value]) -> Value:
    """NumPy's tensors of indices, one for each leading axis, as rows of coordinates."""
    indices = [indices] if isinstance(indices, Value) else indices
    shape = broadcast_shape(*(x.shape for x in indices))
    return stack([broadcast_to(cast(x, "int64"), shape) for x in indices], len(shape))


@converts("index_tensor")
def index_tensor(call: RelaxCall, x: Value, indices: Sequence[Value]) -> Value:
    return as_onnx("Gather", x, indices[0]) if len(indices) == 1 else GatherND()(x, _coordinates(indices))


@converts("index_put")
def index_put(call: RelaxCall, x: Value, indices: Value | Sequence[Value], updates: Value) -> Value:
    rows = _coordinates(indices)
    shape = [*rows.shape[:-1], *x.shape[int(rows.shape[-1]) :]]
    if updates.rank > len(shape) or (updates.is_static and updates.size == rows.size // rows.shape[-1] != 1):
        updates = reshape(updates, shape)  # TVM takes as many updates as positions in order, whatever their shape
    return scatter_nd(x, rows, broadcast_to(updates, shape), "sum" if call.accumulate else "none")


@converts("scatter_elements")
def scatter_elements(call: RelaxCall, x: Value, indices: Value, updates: Value) -> Value:
    return ScatterElementsUpdate(call.choice("reduction", REDUCTIONS))(x, indices, updates, call.axis)


@converts("scatter_nd")
def scatter_slices(call: RelaxCall, x: Value, indices: Value, updates: Value) -> Value:
    return scatter_nd(x, indices, updates, call.choice("reduction", REDUCTIONS))


@converts("slice_scatter")
def slice_scatter(call: RelaxCall, x: Value, updates: Value, start: Dim, stop: Dim, step: Dim) -> Value:
    return SliceScatter()(x, updates, *(vector([n]) for n in (start, stop, step, call.axis)))


@converts("reverse_sequence")
def reverse_sequence(call: RelaxCall, x: Value, lengths: Value) -> Value:
    return ReverseSequence(call.batch_axis, call.seq_axis)(x, lengths)


@converts("one_hot")
def one_hot(call: RelaxCall, indices: Value, on: Any, off: Any) -> Value:
    return OneHot(call.axis)(indices, call.depth, scalar(on, call.result_type()), scalar(off, call.result_type()))


@converts("bucketize")
def bucketize(call: RelaxCall, x: Value, boundaries: Value) -> Value:
    return SearchSorted(bool(call.right), call.result_type())(boundaries, x)


@converts("nonzero")
def nonzero(call: RelaxCall, x: Value) -> Value:
    return NonZero()(x if x.rank else reshape(x, [1]))


@converts("unique")
def unique(
    call: RelaxCall, x: Value, is_sorted: int, firsts: int, inverse: int, counts: int, *axis: int
) -> Value | tuple[Value, ...]:
    distinct, *others = Unique(bool(is_sorted)).apply(x, *axis)
    wanted = [other for other, flag in zip(others, (firsts, inverse, counts)) if flag]
    return (distinct, *wanted) if wanted else distinct
