"""Converters for constants, and for ops that read or change a shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opsetc.dtypes import HALF_FLOATS
from opsetc.errors import ModelError
from opsetc.graph import Dim, Value, constant, dims, require, vector
from opsetc.graph.nodes import ancestors, objects
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import current_trace, named
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.tensors import string_constant
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.elementwise import broadcast_shape
from opsetc.relay_ops.core.movement import broadcast_to, pad
from opsetc.relay_ops.core.shapes import reshape, squeeze, unsqueeze
from opsetc.relay_ops.declaration import positive_axis, same_type
from opsetc.relay_ops.opset.generation.ranges import Range
from opsetc.relay_ops.opset.shapes import Reshape


@converts("Constant")
def constant_node(node: OnnxNode) -> Value:
    match list(node.attributes):
        case ["value"]:
            return node.scope.tensors.value(node.attributes["value"].t)
        case ["sparse_value"]:
            return constant(node.scope.tensors.sparse(node.attributes["sparse_value"].sparse_tensor))
        case ["value_float"]:
            return constant(node.float_attr("value_float"), "float32")
        case ["value_floats"]:
            return constant(node.floats_attr("value_floats"), "float32")
        case ["value_int"]:
            return constant(node.int_attr("value_int"), "int64")
        case ["value_ints"]:
            return constant(node.ints_attr("value_ints"), "int64")
        case ["value_string"]:
            return string_constant(objects(node.str_attr("value_string")))
        case ["value_strings"]:
            return string_constant(objects(node.strs_attr("value_strings")))
    raise ModelError(f"needs exactly one value, but has the attributes {list(node.attributes)}")


def _sized(node: OnnxNode, integers: Value, length_for_rank: Callable[[int], int]) -> Value:
    """A shape or list of axes. If only the run knows its length, that follows from the output's declared rank."""
    if integers.is_static:
        return integers
    if (rank := node.declared_rank()) is None:
        raise ModelError(
            f"the length of {integers} leaves the output's rank unknown; declare it, or fix the input shapes"
        )
    return reshape(integers, [length_for_rank(rank)])


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    fill = node.tensor_attr("value", np.zeros(1, "float32"))
    require(fill.size == 1, f"the value must have one element, but has {fill.size}")
    return broadcast_to(constant(fill.reshape(())), _sized(node, shape, lambda rank: rank).ints())


@converts("Identity")
def identity(node: OnnxNode, x: Value) -> list[Value]:
    return [x]


def _checked_sizes(node: OnnxNode, x: Value, sizes: Sequence[Dim]) -> list[Dim]:
    """`sizes` of `x`. Their formulas may rest on a Reshape's check, which is lost if nothing reads the elements."""
    if not dims.is_static(*sizes):
        measured = node.scope.measured
        for earlier in ancestors([x], stop=lambda value: value.is_static or value.node in measured):
            measured.add(earlier)
            for condition, message in earlier.checks if isinstance(earlier.op, Reshape) else ():
                with named(earlier.name, earlier.op.name):
                    require(condition, message)
                    keep_checks()
    return list(sizes)


@converts("Shape")
def shape_of(node: OnnxNode, x: Value) -> Value:
    return vector(_checked_sizes(node, x, x.shape[node.int_attr("start", 0) : node.int_attr("end", None)]))


@converts("Size")
def size_of(node: OnnxNode, x: Value) -> Value:
    return vector(dims.product(_checked_sizes(node, x, x.shape)))


@converts("Reshape", since=5)
def reshape_node(node: OnnxNode, x: Value, shape: Value) -> Value:
    op, shape = Reshape(special_zero=not node.bool_attr("allowzero")), _sized(node, shape, lambda rank: rank)
    return (
        op.reshaped(x, shape, keeps_formulas=False) if current_trace().node_name in node.scope.copying else op(x, shape)
    )


@converts("Flatten")
def flatten(node: OnnxNode, x: Value) -> Value:
    axis = node.int_attr("axis")
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x}")  # this axis may equal the rank
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


def given_ints(node: OnnxNode, name: str, given: Value | None) -> list[Dim] | None:
    """Integers that are the input `given` in newer opsets and the attribute `name` in older ones."""
    if given is not None:
        return given.ints()
    return list(node.ints_attr(name)) if node.has(name) else None


@converts("Squeeze")
def squeeze_node(node: OnnxNode, x: Value, axes: Value | None) -> Value:
    if named := given_ints(node, "axes", axes and _sized(node, axes, lambda rank: x.rank - rank)):
        return squeeze(x, *(dict.fromkeys(positive_axis(axis, x.rank) for axis in named)))
    return node.scope.case.squeezed(x, node.declared_rank())


@converts("Unsqueeze")
def unsqueeze_node(node: OnnxNode, x: Value, axes: Value | None) -> Value:
    return unsqueeze(x, *(_sized(node, axes, lambda rank: rank - x.rank).ints() if axes else node.ints_attr("axes")))


@converts("Expand")
def expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    if not shape.is_static and node.declared_rank() == x.rank:  # the shape may be shorter than that
        shape = pad(shape, [x.rank - shape.size], [0], 1)
    shape = _sized(node, shape, lambda rank: rank)
    return broadcast_to(x, broadcast_shape(x.shape, tuple(shape.ints())))


@converts("Range")
def range_node(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    dtype = same_type(start, limit, delta)
    return cast(
        Range(node.type_attr("stash_type", dtype) if dtype in HALF_FLOATS else dtype)(start, limit, delta), dtype
    )
