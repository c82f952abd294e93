"""One layout across the graph.

Each convolution and pooling transposes its input to channels-last and its output back. These rules push transposes and
views past the ops that do not care about them, until they meet and cancel.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from opsetc.dtypes import FLOATS
from opsetc.graph import Dim, Node, Shape, Value, dims, vector
from opsetc.passes.rewriting import LONGEST_CLIMB, Context, Pass, Skip, climbing
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.movement import (
    Concat,
    ConstantPad,
    Crop,
    Expand,
    Take,
    Transpose,
    broadcast_to,
    order_of,
    transpose,
)
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.quantization import Dequantize
from opsetc.relay_ops.core.reductions import Reduce
from opsetc.relay_ops.core.shapes import View, reshape, static_ints
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.sorting import ArgExtreme
from opsetc.relay_ops.core.windows import channels_last
from opsetc.schedules.patterns import FEW_CHANNELS

LARGEST_SPREAD_CONSTANT = 1 << 16  # elements of a constant that is broadcast so that its op can pass a view

layout = Pass()


def _untransposed(x: Value, order: Sequence[int]) -> Value:
    """What gives `x` when it is transposed by `order`."""
    return transpose(reshape(x, [*[1] * (len(order) - x.rank), *x.shape]), np.argsort(order).tolist())


def _reordered(numbers: Value, order: Sequence[int]) -> Value:
    return vector([numbers.ints()[axis] for axis in np.argsort(order)])


def _root(x: Value) -> Value:
    """What `x` is a rearrangement of, as far back as rules can reach."""
    for _ in range(LONGEST_CLIMB):
        if not isinstance(x.op, View | Transpose):
            break
        x = x.inputs[0]
    return x


def _is_newest(x: Value, operands: Sequence[Value]) -> bool:
    """Following only the newest operand's layout means that two operands never pull the op to and fro."""
    return all(other.foldable or _root(other).serial <= _root(x).serial for other in operands)


def _shared_order(operands: Sequence[Value], rank: int) -> tuple[int, ...] | None:
    """The transpose that an op on `operands` should come before, if any."""
    newest_other: dict[tuple[int, ...], int | None] = {}  # by order: of the operands that would need a transpose
    for x in operands:
        if x.rank != rank or not (order := order_of(x)):
            continue
        if order not in newest_other:
            others = (y for y in operands if not (y.foldable or order_of(y) == order or _is_indifferent(y, order)))
            newest_other[order] = max((_root(y).serial for y in others), default=None)
        is_layout = order == (0, rank - 1, *range(1, rank - 1))  # worth transposing other operands for
        if (newest := newest_other[order]) is None or (is_layout and newest < _root(x).serial):
            return order
    return None


def _is_indifferent(x: Value, order: Sequence[int]) -> bool:
    """Whether undoing the transpose `order` on `x` would leave its elements where they are."""
    moved = [source for source, size in zip(order[::-1], x.shape[::-1]) if size != 1]
    return moved == sorted(moved, reverse=True)


@layout.rule(View)
def merge_views(node: Node, context: Context) -> Value | Skip:
    x, shape = node.inputs[0], node.outputs[0].shape
    if isinstance(x.op, View):
        return reshape(x.inputs[0], shape)
    return x if x.shape == shape else Skip("it changes the shape, and its input is not a view")


@layout.rule(Transpose)
def merge_transposes(node: Node, context: Context) -> Value | Skip:
    x, order = node.inputs[0], order_of(node.outputs[0])
    if not order:
        return Skip("its order arrives at run time")
    if inner := order_of(x):
        return transpose(x.inputs[0], [inner[axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return (
        reshape(x, node.outputs[0].shape)
        if moved == sorted(moved)
        else Skip("it moves elements, and its input is not transposed")
    )


@layout.rule(View)
@climbing
def view_before_transpose(node: Node, context: Context) -> Value | Skip:
    """Possible when the view only splits axes, or joins axes that the transpose keeps together.

    A shuffle of channels also swaps those. That part of the transpose stays in front, so that channels remain last.
    """
    x, shape = node.inputs[0], node.outputs[0].shape
    order = order_of(x)
    if not order:
        return Skip("its input is not transposed")
    if not (pairs := _matching_axes(x.shape, shape)):
        return Skip("its sizes cannot be matched with those of its input")
    kept = [axis for axis in range(x.rank) if x.inputs[0].shape[axis] != 1]
    blocks, shuffle = [], list(range(x.rank))
    for old, new in pairs:
        places = [kept.index(order[axis]) for axis in old if x.shape[axis] != 1]
        if sorted(places) != list(range(min(places), min(places) + len(places))):
            return Skip("it joins axes that the transpose parts")
        for place, origin in zip(sorted(places), places):
            shuffle[kept[place]] = kept[origin]
        blocks.append((min(places), new))
    # Leading axes of size 1 stay in front, as a batch of one does.
    leading = next(axis for axis, size in enumerate(shape) if size != 1)
    inner = [
        *range(leading),
        *(axis for _, new in sorted(blocks, key=lambda x: x[0]) for axis in new if axis >= leading),
    ]
    source = x.inputs[0]
    if shuffle != sorted(shuffle):
        if len(shape) < 3 or inner != [0, *range(2, len(shape)), 1] or shuffle[:-2] != sorted(shuffle)[:-2]:
            return Skip("it joins axes that the transpose swaps, other than in a shuffle of channels")
        source = transpose(source, shuffle)
    return transpose(reshape(source, [shape[axis] for axis in inner]), np.argsort(inner).tolist())


def _matching_axes(a: Shape, b: Shape) -> list[tuple[range, range]] | None:
    """Both shapes cut into the most runs of axes that hold equally many elements."""
    if 0 in a:
        return None
    starts: list[dict[Dim, int]] = [{dims.product(x[:axis]): axis for axis in range(len(x) + 1)} for x in (a, b)]
    cuts = [(0, 0), *((starts[0][count], starts[1][count]) for count in starts[0] if count in starts[1] and count != 1)]
    if cuts[-1] != (len(a), len(b)):
        return None
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in itertools.pairwise(cuts)]


@layout.rule(Elementwise)
@climbing
def elementwise_before_transpose(node: Node, context: Context) -> Value | Skip:
    if not (order := _shared_order(node.inputs, node.outputs[0].rank)):
        return Skip("its operands share no transpose")
    return transpose(node.op(*(x if x.rank == 0 else _untransposed(x, order) for x in node.inputs)), order)


@layout.rule(Elementwise)
@climbing
def elementwise_before_view(node: Node, context: Context) -> Value | Skip:
    """This puts the op next to its producer, with which it can then fuse."""
    shape = node.outputs[0].shape
    views = (x for x in node.inputs if isinstance(x.op, View) and x.shape == shape and _is_newest(x, node.inputs))
    inner = next((x.inputs[0] for x in views if x.inputs[0].node), None)
    if inner is None:
        return Skip("its newest operand is not a view of a computed tensor")
    if any(_root(x) is _root(inner) and x.inputs[:1] != (inner,) for x in node.inputs):
        return Skip("two operands arrange one tensor in different ways")
    operands = [_in_shape(x, shape, inner.shape) for x in node.inputs]
    return (
        reshape(node.op(*operands), shape)
        if all(operands)
        else Skip("an operand cannot be broadcast to the shape before the view")
    )


def _in_shape(x: Value, outer: Shape, inner: Shape) -> Value | None:
    """An operand that broadcasts to `outer`, made to broadcast to `inner` in the same way."""
    if x.shape == outer:
        return reshape(x, inner)
    if x.size == 1:
        return reshape(x, [])
    varying = x.rank - next(axis for axis, size in enumerate(x.shape) if size != 1)
    for length in range(varying, len(outer) + 1):
        size = dims.product(outer[-length:])
        matches = [inner[-n:] for n in range(1, len(inner) + 1) if dims.product(inner[-n:]) == size]
        if matches and (size == x.size or (x.foldable and dims.certain(size <= LARGEST_SPREAD_CONSTANT))):
            return reshape(broadcast_to(reshape(x, x.shape[-varying:]), outer[-length:]), matches[0])
    return None


@layout.rule(Concat)
@climbing
def concat_before_transpose(node: Node, context: Context) -> Value | Skip:
    assert isinstance(node.op, Concat)
    if not (order := _shared_order(node.inputs, node.outputs[0].rank)):
        return Skip("its parts share no transpose")
    return transpose(Concat(order[node.op.axis])(*(_untransposed(x, order) for x in node.inputs)), order)


@layout.rule(Crop, ConstantPad, Expand)
@climbing
def window_before_transpose(node: Node, context: Context) -> Value | Skip:
    """These take lists with an entry for each axis, which are reordered to match."""
    x, *others = node.inputs
    if not (order := order_of(x)):
        return Skip("its input is not transposed")
    if x.rank != node.outputs[0].rank:
        return Skip("it adds axes")
    return transpose(node.op(x.inputs[0], *(y if y.rank == 0 else _reordered(y, order) for y in others)), order)


@layout.rule(Take)
@climbing
def take_before_transpose(node: Node, context: Context) -> Value | Skip:
    assert isinstance(node.op, Take)
    x, indices = node.inputs
    if not (order := order_of(x)):
        return Skip("its input is not transposed")
    if indices.rank != 1 or node.op.batch_dims:
        return Skip("its indices are not one list")
    return transpose(Take(order[node.op.axis])(x.inputs[0], indices), order)


@layout.rule(Reduce)
@climbing
def reduce_before_transpose(node: Node, context: Context) -> Value | Skip:
    x, axes = node.inputs[0], static_ints(node.inputs[1])
    if not (order := order_of(x)):
        return Skip("its input is not transposed")
    if axes is None:
        return Skip("its axes arrive at run time")
    return transpose(node.op(x.inputs[0], [order[axis] for axis in axes]), order)


@layout.rule(ArgExtreme)
def search_before_transpose(node: Node, context: Context) -> Value | Skip:
    if order_of(node.inputs[0]) != (0, 2, 1):
        return Skip("its axis has not just changed places with the last")
    batch, count, length = (x := node.inputs[0].inputs[0]).shape
    return reshape(node.op(reshape(x, [batch * count, length, 1])), [batch, count])


@layout.rule(Pool)
def pool_planes_before_transpose(node: Node, context: Context) -> Value | Skip:
    """An image that has its channels first is a batch of images with one channel each."""
    x, pads = node.inputs
    if not context.backend.pools_planes or order_of(x) != (0, *range(2, x.rank), 1):
        return Skip("its input does not have its channels first, or the backend needs them last")
    planes = x.inputs[0]
    if x.dtype not in FLOATS or isinstance(planes.op, Dequantize):
        return Skip("it may come to run on bytes, between layers that have their channels last")
    if dims.certain(planes.shape[-1] < 2 * context.backend.inner_width) and not dims.certain(
        x.shape[-1] < FEW_CHANNELS
    ):
        return Skip("its channels fill vectors better than its rows")
    pooled = node.op(reshape(planes, [dims.product(planes.shape[:2]), *planes.shape[2:], 1]), pads)
    return channels_last(reshape(pooled, [*planes.shape[:2], *pooled.shape[1:-1]]))


@layout.rule(Softmax, Standardize)
@climbing
def normalisation_before_transpose(node: Node, context: Context) -> Value | Skip:
    (x,) = node.inputs
    if not (order := order_of(x)):
        return Skip("its input is not transposed")
    op = node.op
    axes = [op.axis] if isinstance(op, Softmax) else op.axes  # type: ignore[attr-defined]
    moved = tuple(order[axis] for axis in axes)
    if len(axes) == 1 and axes[0] % x.rank == x.rank - 1 and moved[0] != x.rank - 1:
        return Skip("it would no longer run along rows, which is the fast way")
    changed = {"axis": moved[0]} if isinstance(op, Softmax) else {"axes": moved}
    return transpose(dataclasses.replace(op, **changed)(x.inputs[0]), order)  # type: ignore[type-var]
