"""Reductions, running totals and sorting."""

from __future__ import annotations

from opsetc.graph import Value, require, vector
from opsetc.importers.relax.converters import RelaxCall, converts
from opsetc.importers.relax.movement import flattened_unless
from opsetc.relay_ops.core.conversion import cast, narrowed, widened
from opsetc.relay_ops.core.movement import narrow
from opsetc.relay_ops.core.reductions import mean
from opsetc.relay_ops.core.scans import scan
from opsetc.relay_ops.core.shapes import reshape, squeeze
from opsetc.relay_ops.core.transcendental import Sqrt
from opsetc.relay_ops.opset import reductions
from opsetc.relay_ops.opset.sort import arg_extreme, top_k

# For numbers, and for booleans.
SAME_IN_OPSET = {
    "sum": (reductions.ReduceSum, reductions.ReduceLogicalOr),
    "prod": (reductions.ReduceProd, reductions.ReduceLogicalAnd),
    "max": (reductions.ReduceMax, reductions.ReduceLogicalOr),
    "min": (reductions.ReduceMin, reductions.ReduceLogicalAnd),
    "mean": (reductions.ReduceMean, reductions.ReduceMean),
}


def _axes(call: RelaxCall, x: Value) -> list[int]:
    return list(range(x.rank) if call.axis is None else call.axis)


@converts(*SAME_IN_OPSET)
def reduction(call: RelaxCall, x: Value) -> Value:
    return SAME_IN_OPSET[call.name][x.dtype == "bool"](bool(call.keepdims))(x, vector(_axes(call, x)))


@converts("variance", "std")
def variance(call: RelaxCall, x: Value) -> Value:
    centred = widened(x) - mean(widened(x), _axes(call, x), keep_dims=True)
    squares = mean(centred * centred, _axes(call, x), bool(call.keepdims))
    return narrowed(Sqrt()(squares) if call.name == "std" else squares, x.dtype)


@converts("argmax", "argmin")
def arg_max_or_min(call: RelaxCall, x: Value) -> Value:
    positions = arg_extreme(*flattened_unless(x, call.axis), call.name == "argmax", keep_dims=bool(call.keepdims))
    return cast(
        reshape(positions, [1] * x.rank) if call.keepdims and call.axis is None else positions, call.result_type()
    )


@converts("median")
def median(call: RelaxCall, x: Value) -> Value | tuple[Value, ...]:
    """The lower of the two middle elements, and along an axis its position too."""
    require(len(call.axis or ()) <= 1, "a median over several axes is not supported")
    rows, axis = flattened_unless(x, call.axis[0] if call.axis else None)
    middle = (rows.shape[axis] - 1) // 2
    found = [narrow(y, axis, middle, 1) for y in top_k(rows, middle + 1, axis, largest=False)]
    if not call.axis:
        return reshape(found[0], [1] * x.rank if call.keepdims else [])
    return tuple(y if call.keepdims else squeeze(y, axis) for y in found)


@converts("cumsum", "cumprod")
def running_total(call: RelaxCall, x: Value) -> Value:
    x, axis = flattened_unless(cast(x, call.result_type()), call.axis)
    return narrowed(scan("sum" if call.name == "cumsum" else "prod", widened(x), axis, bool(call.exclusive)), x.dtype)


@converts("sort", "argsort")
def sort(call: RelaxCall, x: Value) -> Value:
    ordered, positions = top_k(x, x.shape[call.axis], call.axis, largest=bool(call.descending))
    return ordered if call.name == "sort" else cast(positions, call.result_type())


@converts("topk")
def topk(call: RelaxCall, x: Value) -> Value | tuple[Value, Value]:
    count = call.k if call.k > 0 else x.shape[call.axis]
    require(count <= x.shape[call.axis], f"k is larger than axis {call.axis} of {x}")
    best, positions = top_k(x, count, call.axis, bool(call.largest))
    if call.gives_tuple:
        return best, cast(positions, call.result_type(1))
    return best if call.ret_type == "values" else cast(positions, call.result_type())
