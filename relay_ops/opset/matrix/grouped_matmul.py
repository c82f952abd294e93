"""Matrix products in which each run of rows has its own weights, as in a mixture of experts."""

from __future__ import annotations

from opsetc.dtypes import INTEGERS
from opsetc.graph import Value, dims
from opsetc.relay_ops.core.arithmetic import where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import arange, concat, item, narrow, pad, take
from opsetc.relay_ops.core.reductions import reduce, require_all
from opsetc.relay_ops.core.scans import scan
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import Op, op, require_rank, require_shape, require_type, same_size
from opsetc.relay_ops.opset.matrix.matmul import MatMul


@op(since=17)
class GroupedMatMul(Op):
    def expand(self, a: Value, b: Value, offsets: Value | None = None) -> Value:
        require_rank(b, 3, "the weights")
        if offsets is None:
            require_rank(a, 3, "without offsets, the input")
            same_size(a.shape[0], b.shape[0], f"{a} and {b} differ in their number of groups")
            return MatMul(transpose_b=True)(a, b)
        require_rank(a, 2, "with offsets, the input")
        require_type(offsets, INTEGERS, "the offsets")
        require_shape(offsets, b.shape[:1], "the offsets")
        return multiply_runs(a, b, cast(offsets, "int64"), transposed=True)


def multiply_runs(rows: Value, weights: Value, ends: Value, transposed: bool) -> Value:
    """The rows up to each of `ends` times that group's matrix. Rows after the last end give zeros.

    Constant matrices, which are packed when they are compiled, each get a product of their own. Otherwise the runs are
    cut into tiles of the average length, which makes one batched product of at most twice the work.
    """
    count, groups = rows.shape[0], weights.shape[0]
    starts = narrow(pad(ends, [1], [0]), 0, 0, groups)
    require_all((starts <= ends) & (ends <= count), "the offsets must not decrease, or exceed the number of rows")
    if weights.foldable and ends.could_hold_dims and groups != 0:
        # The trip through floats gives each length a symbol of its own. A difference of two would be planned as 0.
        lengths = [dims.clamp(n, 0, count) for n in cast(cast(ends - starts, "float64"), "int64").ints()]
        runs = (narrow(rows, 0, dims.clamp(first, 0, count - n), n) for first, n in zip(starts.ints(), lengths))
        joined = concat([MatMul(transpose_b=transposed)(run, item(weights, 0, i)) for i, run in enumerate(runs)])
        return reshape(pad(joined, [0, 0], [count - joined.shape[0], 0]), [count, joined.shape[1]])
    height = dims.maximum(dims.ceildiv(count, groups), 1)
    tiles = (ends - starts + (height - 1)) // height
    tile_ends = scan("sum", tiles, 0)
    shifts = (tile_ends - tiles) * height - starts  # from a row to its place in the tiles
    total = dims.clamp(reduce("sum", tiles, [0]).ints()[0], 0, 2 * groups)
    owners = _run_of(arange(total), tile_ends)
    sources = unsqueeze(arange(total) * height - take(shifts, owners), 1) + arange(height)
    products = MatMul(transpose_b=transposed)(take(rows, sources), take(weights, owners))
    numbers = _run_of(arange(count), ends)
    places = where(numbers < groups, arange(count) + take(shifts, numbers), total * height)
    return take(reshape(products, [total * height, products.shape[2]]), places)


def _run_of(positions: Value, ends: Value) -> Value:
    return reduce("sum", cast(ends <= unsqueeze(positions, 1), "int64"), [1])
