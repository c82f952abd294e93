"""The axes along which each op treats positions apart, so that they can hold a batch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

from opsetc.dtypes import FLOATS
from opsetc.errors import ModelError
from opsetc.graph import Dim, Node, Shape, Value, dims, vector
from opsetc.graph.labels import Labelled
from opsetc.importers.batching.layouts import Batched, Operand, Place, placed, with_batch, with_rank
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import Convert
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.coupling import MinimiseOnSimplex
from opsetc.relay_ops.core.elementwise import Broadcasting, Elementwise
from opsetc.relay_ops.core.fft import SmoothFft
from opsetc.relay_ops.core.indices import FlatPositions
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import Concat, ConstantPad, Crop, Expand, Take, Transpose, order_of
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.reductions import Reduce
from opsetc.relay_ops.core.rounded_matmul import RoundBlocks, RoundedMatMul
from opsetc.relay_ops.core.scans import Scan
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.sorting import Best
from opsetc.relay_ops.core.trees import WalkTrees
from opsetc.relay_ops.declaration import axis_mask
from opsetc.relay_ops.opset.convolution.dense import GroupConvolution
from opsetc.relay_ops.opset.image.colour import NV12toRGB
from opsetc.relay_ops.opset.movement.gathering import GatherElements, ReversePrefixes
from opsetc.relay_ops.opset.movement.scattering import Paste, Scatter
from opsetc.relay_ops.opset.pooling import AvgPoolV1
from opsetc.relay_ops.opset.quantization import FakeQuantize

Axes: TypeAlias = dict[int, int]  # from those of an input to those of the outputs


def apply_to_batch(node: Node, inputs: Sequence[Operand], shape: Shape) -> list[Batched] | None:
    """The node's outputs, which have `shape` for one sample. None if its op has no rule."""
    op, first = node.op, inputs[0]
    count = next(x.count for x in inputs if isinstance(x, Batched))
    if isinstance(op, View):
        return [first.viewed(shape)] if isinstance(first, Batched) and isinstance(inputs[1], Value) else None
    if isinstance(op, Take) and isinstance(first, Batched) and isinstance(inputs[1], Batched):
        taken = Take(op.axis + 1, op.batch_dims + 1)(first.leading(), inputs[1].leading())
        return [Batched(taken, (1, *shape), Place(0), count).viewed(shape)]
    broadcasts = _is_elementwise(node) or isinstance(op, BatchMatMul | Attention)
    wide = shape
    if broadcasts:
        wide = (1, *shape) if len(shape) == 2 and not _is_elementwise(node) and _has_batch(inputs[1:]) else shape
        inputs = [with_rank(x, len(wide)) if isinstance(x, Batched) else x for x in inputs]
    elif isinstance(op, Expand):
        inputs = [with_rank(first, len(shape)), *inputs[1:]]
    if (axes := _axes(node, inputs, wide)) is None:
        return None
    axes += [{}] * (len(inputs) - len(axes))
    place = _common_place(inputs, axes, wide)
    operands = [_at(place, x, own, wide, broadcasts, count) for x, own in zip(inputs, axes)]
    if isinstance(op, Crop | Expand):
        operands[2 if isinstance(op, Crop) else 1] = vector(with_batch(shape, place, count))
    outputs = [Batched(y, wide, place, count) for y in op.apply(*operands)]
    return outputs if wide == shape else [y.viewed(shape) for y in outputs]


def _has_batch(inputs: Sequence[Operand]) -> bool:
    return any(isinstance(x, Batched) for x in inputs)


def _is_elementwise(node: Node) -> bool:
    """The later passes look for FakeQuantize and Convert, so those are not expanded."""
    is_plain = not isinstance(node.op, Broadcasting) or node.op.auto_broadcast == "numpy"
    return isinstance(node.op, Elementwise | FakeQuantize | Convert) and is_plain


def _axes(node: Node, inputs: Sequence[Operand], shape: Shape) -> list[Axes] | None:
    """For the first inputs, the axes that may hold a batch. The other inputs must have none."""
    op, x, rank = node.op, inputs[0], len(shape)

    def but(*others: int) -> Axes:
        return {axis: axis for axis in range(rank) if axis not in [other % rank for other in others]}

    def aligned(y: Operand, allowed: Collection[int]) -> Axes:
        return {axis - rank + len(y.shape): axis for axis in allowed if axis >= rank - len(y.shape)}

    def ints(position: int) -> list[Dim]:
        if not isinstance(given := inputs[position], Value):
            raise ModelError("its sizes or axes differ from sample to sample")
        return given.ints()

    if _is_elementwise(node):
        return [aligned(y, range(rank)) for y in inputs]
    match op:
        case BatchMatMul():
            return [aligned(x, but(-1)), aligned(inputs[1], but(-2))]
        case Attention():
            return [aligned(y, but(-1, -2)) for y in inputs]
        case Conv() | Pool() | GroupConvolution() | AvgPoolV1() | FlatPositions():
            return [{0: 0}]
        case WalkTrees() | MinimiseOnSimplex():
            return [{0: 0}]
        case NV12toRGB():
            return [{0: 0}] * len(inputs)
        case Labelled():
            return [but(-1) if node.outputs[0].dtype in FLOATS else but()]
        case RoundBlocks() | RoundedMatMul():
            return [but(-1)]
        case Softmax():
            return [but(op.axis)]
        case Standardize():
            return [but(*op.axes)]
        case Reduce():
            return [but(*(axis for axis, flag in enumerate(axis_mask(ints(1), rank)) if flag != 0))]
        case Scan() | Best() | SmoothFft():
            return [{0: 0, 2: 2}]
        case Scatter():
            return [but(1) if len(y.shape) == 3 else {} for y in inputs]
        case Transpose() if order := order_of(node.outputs[0]):
            return [{axis: i for i, axis in enumerate(order)}]
        case Concat() | GatherElements():
            return [{a: a for a in but(op.axis) if isinstance(op, Concat) or x.shape[a] == shape[a]}] * len(inputs)
        case ReversePrefixes():
            return [{op.batch_axis % rank: op.batch_axis % rank}, {0: op.batch_axis % rank}]
        case Expand():
            return [{a: a for a in range(rank) if x.shape[a] == shape[a]}]
        case Crop():
            return [{a: a for a, *part in zip(range(rank), ints(1), shape, ints(3)) if part == [0, x.shape[a], 1]}]
        case Paste():
            parts = zip(range(rank), ints(2), inputs[1].shape, ints(3))
            return [{a: a for a, *part in parts if part == [0, shape[a], 1]}] * 2
        case ConstantPad():
            return [{a: a for a, *pads in zip(range(rank), ints(2), ints(3)) if pads == [0, 0]}]
        case Take():
            added, shared = rank - len(x.shape), op.batch_dims
            return [
                {a: a + added * (a > op.axis) for a in range(len(x.shape)) if a != op.axis},
                {a: a + (op.axis - shared) * (a >= shared) for a in range(len(inputs[1].shape))},
            ]
    return None


def _common_place(inputs: Sequence[Operand], axes: Sequence[Axes], shape: Shape) -> Place:
    """Where the outputs hold the batch: if possible, where every input has it already."""
    batched = [(x, own) for x, own in zip(inputs, axes) if isinstance(x, Batched)]
    options: list[list[Place]] = []
    found: list[Place] = []
    for x, own in batched:
        # A batch that has an axis to itself stays apart, though among neighbours of size 1 it may be any.
        places = [p for p in x.places(x.shape) if p.axis in own and 1 in (x.shape[p.axis], x.shape[x.place.axis] != 1)]
        if not places:
            raise ModelError(f"it works across axis {x.place.axis} of its input {list(x.shape)}, which holds the batch")
        options.append([Place(own[p.axis], p.outer) for p in places])
        found += [Place(own[p.axis], p.outer) for p in places if x.shape[p.axis] == shape[own[p.axis]]]
    if not (found := [place for place in found if all(place.axis in own.values() for _, own in batched)]):
        raise ModelError("its inputs hold the batch on axes that do not go together")
    return max(found, key=lambda place: sum(place in own for own in options))


def _at(place: Place, x: Operand, axes: Axes, shape: Shape, broadcasts: bool, count: Dim) -> Value:
    """An input, for outputs that hold the batch at `place`."""
    axis = next((own for own, output in axes.items() if output == place.axis), None)
    if isinstance(x, Value) and (axis is None or (broadcasts and dims.equal(x.shape[axis], 1) == 1)):
        return x
    assert axis is not None
    return placed(x, Place(axis, place.outer), shape[place.axis] if broadcasts else x.shape[axis], count).value
