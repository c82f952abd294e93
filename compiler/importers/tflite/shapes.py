"""Ops that read or change a shape, or make a tensor from a few numbers."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.dtypes import NUMBERS, item_size
from opsetc.graph import Dim, Value, constant, dims, require, vector
from opsetc.importers.ranks import Case
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.tensors import Tensor
from opsetc.relay_ops.core.arithmetic import equal, where
from opsetc.relay_ops.core.conversion import Reinterpret
from opsetc.relay_ops.core.elementwise import broadcast_shape
from opsetc.relay_ops.core.movement import broadcast_to, full, pad
from opsetc.relay_ops.core.shapes import as_scalar, squeeze, unsqueeze
from opsetc.relay_ops.declaration import require_rank, single_int
from opsetc.relay_ops.opset.generation.ranges import OneHot, RangeV0, diagonal_numbers
from opsetc.relay_ops.opset.shapes import Reshape


def sizes_in(shape: Value) -> list[Dim]:
    require_rank(shape, 1, "the shape")
    require(dims.all_of(*(size >= 0 for size in shape.ints())), f"the shape {shape.ints()} has a negative size")
    return shape.ints()


def _integers(op: Operator, numbers: Sequence[Dim]) -> Value:
    require(op.output.dtype in ("int32", "int64"), f"{op.output} must be int32 or int64")
    return vector(list(numbers), op.output.dtype)


@converts("RESHAPE", plain=True)
def reshape(op: Operator, x: Value, shape: Value | None = None) -> Value:
    if shape is None or shape.rank != 1 or (shape.dtype != "int32" and op["new_shape"]):
        sizes = op["new_shape"] or []
        shape = constant([] if sizes == [0] else sizes, "int64")  # old files spell a scalar's shape [0]
    return Reshape()(x, shape)


@converts("SQUEEZE", plain=True)
def remove_axes(op: Operator, x: Value) -> Value:
    if not (axes := op["squeeze_dims"]):
        return Case().squeezed(x)
    return squeeze(x, *dict.fromkeys(axis + x.rank if -x.rank <= axis < 0 else axis for axis in axes))


@converts("EXPAND_DIMS", plain=True)
def expand_dims(op: Operator, x: Value, axis: Value) -> Value:
    return unsqueeze(x, single_int(axis, "the axis"))


@converts("SHAPE", takes_complex=True, plain=True)
def shape_of(op: Operator, x: Value) -> Value:
    return _integers(op, x.shape)


@converts("RANK", takes_complex=True, plain=True)
def rank_of(op: Operator, x: Value) -> Value:
    return constant(x.rank, "int32")


@converts("BROADCAST_ARGS", plain=True)
def broadcast_args(op: Operator, a: Value, b: Value) -> Value:
    return _integers(op, broadcast_shape(tuple(sizes_in(a)), tuple(sizes_in(b))))


@converts("BROADCAST_TO", plain=True)
def broadcast(op: Operator, x: Value, shape: Value) -> Value:
    return broadcast_to(x, sizes_in(shape))


@converts("FILL", plain=True)
def fill(op: Operator, shape: Value, value: Value) -> Value:
    return broadcast_to(as_scalar(value, "the value"), sizes_in(shape))


@converts("ZEROS_LIKE")
def zeros_like(op: Operator, x: Tensor) -> Value:
    return full(x.shape, x.zero_point if x.quantization else 0, x.dtype)


@converts("DENSIFY", plain=True)
def densify(op: Operator, x: Value) -> Value:
    """Sparse constants are made dense as the file is read."""
    return x


@converts("BITCAST", plain=True)
def bitcast(op: Operator, x: Value) -> Value:
    dtype = op.output.dtype
    is_supported = x.dtype in NUMBERS and dtype in NUMBERS and item_size(dtype) == item_size(x.dtype)
    require(is_supported, "only casts between number types of one size are supported")
    return Reinterpret(dtype)(x)


@converts("RANGE", plain=True)
def numbers_from(op: Operator, start: Value, limit: Value, delta: Value) -> Value:
    return RangeV0()(start, limit, delta)


@converts("ONE_HOT", plain=True)
def one_hot(op: Operator, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return OneHot(op["axis"])(indices, depth, on, off)


@converts("MATRIX_DIAG", plain=True)
def matrix_diag(op: Operator, diagonal: Value) -> Value:
    require(diagonal.rank > 0, "the diagonal cannot be a scalar")
    return matrix_set_diag(op, full([*diagonal.shape, diagonal.shape[-1]], 0, diagonal.dtype), diagonal)


@converts("MATRIX_SET_DIAG", plain=True)
def matrix_set_diag(op: Operator, x: Value, diagonal: Value) -> Value:
    require(x.rank == diagonal.rank + 1 >= 2, f"{diagonal} is no diagonal of {x}")
    rows, columns = x.shape[-2:]
    require(dims.equal(diagonal.shape[-1], dims.minimum(rows, columns)), f"{diagonal} is no diagonal of {x}")
    row = pad(diagonal, [0] * diagonal.rank, [*[0] * (diagonal.rank - 1), columns - diagonal.shape[-1]])
    return where(equal(diagonal_numbers(rows, columns), 0), unsqueeze(row, -2), x)
