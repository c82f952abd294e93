"""The internal ops in terms of the opset, so that a model from any format can be written as IR.

A form takes an op and its inputs, and gives the same outputs from other ops, or None if it cannot do so exactly. Any
internal ops that it uses get their own forms in turn.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from opsetc.dtypes import FLOATS, value_range
from opsetc.graph import Dim, Node, Operation, Value, constant, dims, vector
from opsetc.graph.dims import Atom
from opsetc.graph.nodes import Dims
from opsetc.relay_ops.activations import Clamp, Silu, Swish
from opsetc.relay_ops.core.arithmetic import Maximum, Minimum, NotEqual, Round, equal, where
from opsetc.relay_ops.core.control_flow import Branch, Repeat
from opsetc.relay_ops.core.conversion import Cast, Convert, Decode, Encode, cast
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.indices import FlatPositions
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import (
    ConstantPad,
    Crop,
    Expand,
    Iota,
    Take,
    Transpose,
    broadcast_to,
    concat,
    full,
    pad,
    take,
)
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.quantization import QUANTIZED, Dequantize, Quantize
from opsetc.relay_ops.core.reductions import Reduce, reduce
from opsetc.relay_ops.core.rounded_matmul import RoundBlocks
from opsetc.relay_ops.core.scans import CumSum, Scan
from opsetc.relay_ops.core.shapes import View, reshape, squeeze, static_ints, unsqueeze
from opsetc.relay_ops.core.sorting import Best
from opsetc.relay_ops.core.state import Assign, ReadState, ReadValue, StoreState
from opsetc.relay_ops.core.trees import IDENTITIES, Forest, WalkTrees
from opsetc.relay_ops.core.windows import Window, channels_first, channels_last
from opsetc.relay_ops.declaration import INTERNAL, Op, find_op
from opsetc.relay_ops.opset.convolution.dense import Convolution, GroupConvolution
from opsetc.relay_ops.opset.infrastructure import BodyInput, BodyOutput, If, Loop, Slicing
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.gathering import GatherElements, ReversePrefixes, ReverseSequence
from opsetc.relay_ops.opset.movement.nonzero import NonZero, TruePositions
from opsetc.relay_ops.opset.movement.padding import Pad
from opsetc.relay_ops.opset.movement.scattering import Scatter, ScatterElementsUpdate
from opsetc.relay_ops.opset.movement.slicing import Gather, Slice
from opsetc.relay_ops.opset.normalization import MVN
from opsetc.relay_ops.opset.reductions import ReduceMax, ReduceMin
from opsetc.relay_ops.opset.shapes import Reshape, ShapeOf

Form = Callable[..., Value | Sequence[Value] | None]
F = TypeVar("F", bound=Form)

MOST_SPATIAL_AXES = 3  # of the opset's convolutions and pools


def _versioned(name: str, opset: int, **attributes: Any) -> Op:
    cls = find_op(name, opset)
    assert cls, f"opset{opset} lacks {name}"
    return cls(**attributes)


FORMS: dict[type[Operation], Form] = {
    BatchMatMul: lambda op, a, b: MatMul()(a, b),
    Cast: lambda op, x: Convert(op.dtype)(x),
    ConstantPad: lambda op, x, fill, before, after: Pad()(x, before, after, fill),
    Decode: lambda op, x: Convert(op.result_type(x))(x),
    Encode: lambda op, x: Convert(op.dtype)(x),
    Expand: lambda op, x, shape: _versioned("Broadcast", 3)(x, shape),
    Iota: lambda op, count: _versioned("Range", 4, output_type="int64")(0, reshape(count, []), 1),
    RoundBlocks: lambda op, x: x,  # a model only permits the rounding
    ReadState: lambda op, shape: [ReadValue(op.variable_id)(full(shape.ints(), 0, op.dtype)), constant(True)],
    ReversePrefixes: lambda op, x, lengths: ReverseSequence(op.batch_axis, op.seq_axis)(x, lengths),
    Scan: lambda op, x: CumSum(op.exclusive, op.reverse)(x, 1) if op.kind == "sum" else None,
    Silu: lambda op, x: Swish()(x),
    Standardize: lambda op, x: MVN(eps=op.epsilon)(x, list(op.axes)),
    StoreState: lambda op, x: Assign(op.variable_id)(x),
    Take: lambda op, x, indices: Gather(op.batch_dims)(x, indices, op.axis),
    TruePositions: lambda op, mask, count: NonZero()(mask),
    View: lambda op, x, shape: Reshape()(x, shape),
}


def needs_form(node: Node) -> bool:
    """Whether the node's op is internal, or is used here beyond what OpenVINO allows."""
    is_logical = isinstance(node.op, (ReduceMax, ReduceMin)) and node.inputs[0].dtype == "bool"
    return is_logical or node.op.since == INTERNAL


def opset_form(node: Node) -> Sequence[Value] | None:
    """What stands for the outputs of a node that needs a form."""
    made = FORMS[type(node.op)](node.op, *node.inputs) if type(node.op) in FORMS else None
    return node.expansion if made is None else [made] if isinstance(made, Value) else made


def _form(cls: type[Operation]) -> Callable[[F], F]:
    def register(form: F) -> F:
        FORMS[cls] = form
        return form

    return register


def undone_transpose(outer: Node, inner: Node | None) -> Value | None:
    """The input of `inner`, if `outer` only transposes it back, as happens between layers with channels last."""
    if not (inner and isinstance(outer.op, Transpose) and isinstance(inner.op, Transpose)):
        return None
    first, second = static_ints(inner.inputs[1]), static_ints(outer.inputs[1])
    return inner.inputs[0] if first and second and [first[axis] for axis in second] == sorted(first) else None


def _quotient(a: Value, b: Value) -> Value:
    # The division is made exact, since OpenVINO's CPU plugin does not always round integers down.
    divisor = b if b.foldable else where(equal(b, 0), 1, b)
    quotient = (a - a % divisor) // divisor
    return quotient if b.foldable else where(equal(b, 0), 0, quotient)


_DIM_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "floordiv": _quotient,
    "min": Minimum(),
    "max": Maximum(),
    "select": lambda condition, a, b: where(cast(condition, "bool"), a, b),
    "zero": lambda a: cast(equal(a, 0), "int64"),
    "negative": lambda a: cast(a < 0, "int64"),
}


@_form(Dims)
def _dims(op: Dims, *sources: Value) -> Value:
    source_of = dict(zip(op.unknowns, sources))

    @functools.cache
    def of_atom(atom: Atom) -> Value:
        if not atom.source:
            return _DIM_FUNCTIONS[atom.kind](*map(of_dim, atom.arguments))
        source = source_of[atom]
        numbers = reshape(cast(source, "int64"), [source.size]) if atom.source.is_element else ShapeOf()(source)
        return Gather()(numbers, [atom.source.position], 0)

    def of_term(atoms: Sequence[Atom], factor: int) -> Value:
        scale = [constant([factor])] if factor != 1 or not atoms else []
        return functools.reduce(operator.mul, [*map(of_atom, atoms), *scale])

    def of_dim(dim: Dim) -> Value:
        return functools.reduce(operator.add, (of_term(*term) for term in dims.terms(dim)))

    return cast(reshape(concat([of_dim(element) for element in op.elements]), op.shape), op.dtype)


@_form(Crop)
def _crop(op: Crop, x: Value, starts: Value, sizes: Value, steps: Value) -> Value:
    windows = []
    for axis, (whole, start, size, step) in enumerate(zip(x.shape, starts.ints(), sizes.ints(), steps.ints())):
        if (start, size, step) != (0, whole, 1):
            stop = start + size * step  # below 0, Slice would count it from the end
            stop = dims.select(dims.equal(size, 0), start, dims.select(stop < 0, -1 - whole, stop))
            windows.append((start, stop, step, axis))
    return Slice()(x, *map(vector, zip(*windows))) if windows else x


@_form(Reduce)
def _reduce(op: Reduce, x: Value, axes: Value) -> Value:
    logical = {"max": "LogicalOr", "min": "LogicalAnd"}
    kind = logical[op.kind] if x.dtype == "bool" else op.kind.capitalize()
    return _versioned(f"Reduce{kind}", 1, keep_dims=True)(x, axes)


@_form(Best)
def _best(op: Best, x: Value, k: Value) -> Sequence[Value]:
    mode, sort = "max" if op.largest else "min", "index" if op.by_position else "value"
    top = _versioned("TopK", 11, axis=1, mode=mode, sort=sort, index_element_type="int64", stable=True)
    return top.apply(x, reshape(k, []))


@_form(FlatPositions)
def _flat_positions(op: FlatPositions, coordinates: Value, sizes: Value) -> Value:
    wide, extents = cast(coordinates, "int64"), sizes.ints()
    strides = vector([dims.product(extents[axis + 1 :]) for axis in range(len(extents))])
    return reduce("sum", (where(wide < 0, wide + sizes, wide) if op.wraps else wide) * strides, [1])


@_form(Scatter)
def _scatter(op: Scatter, x: Value, positions: Value, updates: Value) -> Value | None:
    if op.reduction in ("sub", "xor"):
        return None
    positions = reshape(positions, [1, positions.size, 1]) if positions.rank == 1 else positions
    shape = [x.shape[0], positions.shape[1], x.shape[2]]
    update = _versioned("ScatterElementsUpdate", 12, reduction=op.reduction, use_init_val=op.keeps_initial)
    return update(x, broadcast_to(positions, shape), broadcast_to(updates, shape), 1)


@_form(Quantize)
def _quantize(op: Quantize, x: Value, scale: Value, zero_point: Value) -> Value:
    steps = Round()(x / scale) + cast(zero_point, x.dtype)
    return cast(Clamp(*value_range(zero_point.dtype))(steps), zero_point.dtype)


@_form(Dequantize)
def _dequantize(op: Dequantize, x: Value, scale: Value, zero_point: Value) -> Value:
    wide = scale.dtype if x.dtype in QUANTIZED else "int64"
    return cast(cast(x, wide) - cast(zero_point, wide), scale.dtype) * scale


def _padded(x: Value, axes: Sequence[Window], fill: float) -> tuple[Value, dict[str, Any]]:
    """`x` with channels first, and the attributes for `axes`. Pads that attributes cannot give are applied here."""
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    x = channels_first(x)
    if not all(isinstance(n, int) and 0 <= n < axis.span for axis in axes for n in (axis.before, axis.after)):
        x = pad(x, [0, 0, *before], [0, 0, *after], fill)
        before = after = [0] * len(axes)
    return x, {"strides": [axis.stride for axis in axes], "pads_begin": before, "pads_end": after}


@_form(Conv)
def _convolution(op: Conv, x: Value, weights: Value, pads: Value) -> Value | None:
    axes = op.windows(x, weights, pads)
    if not 1 <= len(axes) <= MOST_SPATIAL_AXES:
        return None
    x, attributes = _padded(x, axes, 0)
    if weights.shape[0] == 1:
        return channels_last(Convolution(dilations=op.dilations, **attributes)(x, squeeze(weights, 0)))
    return channels_last(GroupConvolution(dilations=op.dilations, **attributes)(x, weights))


@_form(Pool)
def _pool(op: Pool, x: Value, pads: Value) -> Value | None:
    axes = op.windows(x, pads)
    if not 1 <= len(axes) <= MOST_SPATIAL_AXES or (op.kind == "sum" and x.dtype not in FLOATS):
        return None
    x, attributes = _padded(x, axes, value_range(x.dtype)[0] if op.kind == "max" else 0)
    opset = 1
    if set(op.dilations) != {1}:
        opset, attributes["dilations"] = 16, op.dilations
    if op.kind == "max":
        return channels_last(_versioned("MaxPool", opset, kernel=op.kernel, **attributes)(x))
    mean = _versioned("AvgPool", opset, kernel=op.kernel, exclude_pad=False, **attributes)(x)
    return channels_last(mean * math.prod(op.kernel))


@_form(WalkTrees)
def _trees(op: WalkTrees, x: Value, *tables: Value) -> Value:
    """Every row takes one step at a time in every tree. At a leaf the lookups give zeros, which are not used."""
    forest, rows = Forest(*tables), x.shape[0]
    nodes, branches = broadcast_to(forest.roots, [rows, forest.roots.size]), forest.features.size
    for _ in range(forest.depths.array().max()):
        feature = take(forest.features, nodes)
        value = GatherElements(1)(x, take(forest.columns, feature))
        is_high = where(
            NotEqual()(value, value), take(forest.nan_is_high, feature), ~(value <= take(forest.thresholds, nodes))
        )
        nodes = where(
            nodes < branches, take(reshape(forest.successors, [-1]), nodes * 2 + cast(is_high, "int64")), nodes
        )
    weights = take(forest.weights, nodes - branches)
    if forest.targets is None:
        return reduce(op.aggregate, weights, [1])
    entries = (reshape(y, [rows, dims.product(y.shape[1:])]) for y in (take(forest.targets, nodes - branches), weights))
    return ScatterElementsUpdate(op.aggregate)(
        full([rows, op.target_count], IDENTITIES[op.aggregate], x.dtype), *entries, 1
    )


@_form(Branch)
def _branch(op: Branch, condition: Value, *arguments: Value) -> Sequence[Value] | None:
    if condition.foldable:
        return None
    sources = tuple(range(1, 1 + len(arguments)))
    return If(op.then_body, op.else_body, sources, sources).apply(condition, *arguments)


@_form(Repeat)
def _repeat(op: Repeat, trips: Value, condition: Value, *arguments: Value) -> Sequence[Value]:
    kept, pieces = op.body.results[: 1 + op.carried], op.body.results[1 + op.carried :]
    body = replace(op.body, results=(*kept, *(unsqueeze(piece, 0) for piece in pieces)))
    inputs = [BodyInput(2 + i, back_edge=1 + i if i < op.carried else None) for i in range(len(arguments))]
    outputs = [BodyOutput(i, None if i < len(kept) else Slicing(0)) for i in range(1, len(body.results))]
    return Loop(body, (BodyInput(None), *inputs), tuple(outputs), 0).apply(trips, condition, *arguments)
