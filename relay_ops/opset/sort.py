"""The ops that pick the largest or smallest elements, in the order that `core/sorting.py` defines."""

from __future__ import annotations

from typing import Literal

from opsetc.dtypes import ElementType
from opsetc.graph import Dim, Value, dims, require, vector
from opsetc.relay_ops.core.indices import as_index_type
from opsetc.relay_ops.core.shapes import around_axis, reshape
from opsetc.relay_ops.core.sorting import ArgExtreme, Best
from opsetc.relay_ops.declaration import Op, op, positive_axis, single_int


def top_k(x: Value, k: Dim, axis: int = -1, largest: bool = True, by_position: bool = False) -> tuple[Value, Value]:
    """The `k` best elements along `axis`, best first, and their i64 positions. `k` may not exceed the axis."""
    axis = positive_axis(axis, x.rank)
    values, positions = Best(largest, by_position).apply(around_axis(x, axis), vector(k))
    shape = [*x.shape[:axis], values.shape[1], *x.shape[axis + 1 :]]
    return reshape(values, shape), reshape(positions, shape)


def arg_extreme(x: Value, axis: Dim, largest: bool = True, last: bool = False, keep_dims: bool = False) -> Value:
    """The i64 position of the first, or `last`, maximum or minimum along `axis`. A NaN counts as both."""
    axis = positive_axis(axis, x.rank)
    rows = around_axis(x, axis)
    size = rows.shape[1]
    require(dims.any_of(size > 0, dims.equal(rows.shape[0] * rows.shape[2], 0)), f"axis {axis} of {x} is empty")
    require(size < 2**31, f"axis {axis} of {x} is too long to search")
    found = ArgExtreme(largest, last)(rows)
    if keep_dims:
        shape = [dims.select(dims.equal(axis, i), 1, size) for i, size in enumerate(x.shape)]
    else:
        shape = [dims.select(axis > i, x.shape[i], x.shape[i + 1]) for i in range(x.rank - 1)]
    return reshape(found, shape)


@op(since=1, name="TopK")
class TopKV1(Op):
    axis: int
    mode: Literal["max", "min"] = "max"
    sort: Literal["value", "index", "none"] = "value"
    index_element_type: ElementType = "int32"

    def expand(self, x: Value, k: Value) -> tuple[Value, Value]:
        count = dims.minimum(single_int(k, "k"), x.shape[positive_axis(self.axis, x.rank)])
        require(count >= 0, "k is negative")
        values, positions = top_k(x, dims.maximum(count, 0), self.axis, self.mode == "max", self.sort == "index")
        return values, as_index_type(positions, self.index_element_type)


@op(since=3, name="TopK")
class TopKV3(TopKV1):
    pass


@op(since=11)
class TopK(TopKV1):
    stable: bool = False  # it always is
