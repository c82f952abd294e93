"""Sums and means of bags of rows from a table."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from opsetc.dtypes import INTEGERS, NUMBERS, Array
from opsetc.graph import TensorType, Value, constant, dims, require, vector
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.indices import checked_array, checked_index, checked_positions, parallel_spans
from opsetc.relay_ops.core.movement import arange, concat, take
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import (
    INTERNAL,
    Op,
    op,
    require_rank,
    require_shape,
    require_type,
    same_type,
    single_int,
)
from opsetc.relay_ops.kernel import Code, Tensor, maximum
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.opset.binning import SearchSorted
from opsetc.relay_ops.opset.sort import top_k

BagReduction = Literal["sum", "mean"]

MOST_COLUMNS = 256  # of a task, whose sums are in registers or near them
_BAD_OFFSETS = "the offsets must not decrease, or lie outside the indices"


@op(INTERNAL)
class SumBags(Op):
    """Bag `b` holds the rows `indices[bounds[b] : bounds[b + 1]]`. An empty one gives row `default`, or 0 for -1."""

    mean: bool

    def infer(
        self, table: Value, indices: Value, bounds: Value, default: Value, weights: Value | None = None
    ) -> TensorType:
        return TensorType([bounds.size - 1, table.shape[1]], table.dtype)

    def program(
        self,
        code: Code,
        outputs: list[Tensor],
        table: Tensor,
        indices: Tensor,
        bounds: Tensor,
        default: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        (out,), (rows, width) = outputs, table.shape
        most = min(code.task_length(MOST_COLUMNS), dims.bounds(width)[1])
        for bag, column, count in parallel_spans(code, out.shape[0], width, most):
            start, end = code.let(bounds[bag]), code.let(bounds[bag + 1])
            code.check((start >= 0) & (start <= end) & (end <= indices.size), _BAD_OFFSETS)
            sums = code.local([most], out.dtype)
            for i in code.loop(most):
                sums[i] = 0
            blocks = BlockedSum(code, "sum", [sums], indices.size)
            for entry in code.loop(start, end):
                row = checked_index(code, indices[entry], rows, wraps=False)
                for i in code.loop(count):
                    term = table[row, column + i]
                    sums[i] = sums[i] + (term * weights[entry] if weights else term)
                blocks.step()
            blocks.finish()
            with code.when((start == end) & (default[()] != -1)):
                row = checked_index(code, default[()], rows, wraps=False)
                for i in code.loop(count):
                    sums[i] = table[row, column + i]
            wide = "int64" if out.dtype in INTEGERS and out.dtype != "uint64" else out.dtype
            size = code.let(maximum(end - start, 1).astype(wide))
            for i in code.loop(count):
                out[bag, column + i] = (sums[i].astype(wide) / size).astype(out.dtype) if self.mean else sums[i]

    def reference(
        self, table: Array, indices: Array, bounds: Array, default: Array, weights: Array | None = None
    ) -> Array:
        require(np.all(np.diff(bounds, prepend=0, append=indices.size) >= 0), _BAD_OFFSETS)
        result = np.zeros((bounds.size - 1, table.shape[1]), table.dtype)
        for bag, (start, end) in enumerate(zip(bounds[:-1].tolist(), bounds[1:].tolist())):
            if start < end:
                rows = table[checked_array(indices[start:end], len(table), wraps=False)]
                terms = rows if weights is None else rows * weights[start:end, None]
                total: Any = terms.sum(0, "float64" if table.dtype.kind == "f" else table.dtype)
                if self.mean and table.dtype.kind == "f":
                    total = total / (end - start)
                elif self.mean:
                    total = [abs(number) // (end - start) * (1 if number >= 0 else -1) for number in total.tolist()]
                result[bag] = total
            elif default != -1:
                result[bag] = table[checked_array(default, len(table), wraps=False)]
        return result


def _bags(
    reduction: BagReduction, table: Value, indices: Value, bounds: Value, default: Value | None, weights: Value | None
) -> Value:
    require_type(table, NUMBERS, "the table")
    require(table.rank > 0, "the table must have an axis")
    require_type(indices, INTEGERS, "the indices")
    default = default or constant(-1, "int64")
    require(default.size == 1 and default.dtype in INTEGERS, f"the default index must be one integer, not {default}")
    rows = reshape(table, [table.shape[0], dims.product(table.shape[1:])])
    operands = [rows, reshape(indices, [indices.size]), bounds, cast(reshape(default, []), "int64")]
    if weights:
        require(reduction == "sum", "weights cannot be used with the mean")
        require_shape(weights, indices.shape, "the weights")
        same_type(table, weights)
        operands.append(reshape(weights, [indices.size]))
    return reshape(SumBags(reduction == "mean")(*operands), [bounds.size - 1, *table.shape[1:]])


@op(since=15)
class EmbeddingBagOffsets(Op):
    reduction: BagReduction = "sum"

    def expand(
        self, table: Value, indices: Value, offsets: Value, default: Value | None = None, weights: Value | None = None
    ) -> Value:
        require_rank(indices, 1, "the indices")
        require_rank(offsets, 1, "the offsets")
        require_type(offsets, INTEGERS, "the offsets")
        bounds = concat([cast(offsets, "int64"), vector([indices.size])])
        return _bags(self.reduction, table, indices, bounds, default, weights)


@op(since=3)
class EmbeddingBagOffsetsSum(Op):
    def expand(
        self, table: Value, indices: Value, offsets: Value, default: Value | None = None, weights: Value | None = None
    ) -> Value:
        return EmbeddingBagOffsets().expand(table, indices, offsets, default, weights)


@op(since=15)
class EmbeddingBagPacked(Op):
    reduction: BagReduction = "sum"

    def expand(self, table: Value, indices: Value, weights: Value | None = None) -> Value:
        require_rank(indices, 2, "the indices")
        return _bags(self.reduction, table, indices, arange(indices.shape[0] + 1) * indices.shape[1], None, weights)


@op(since=3)
class EmbeddingBagPackedSum(Op):
    def expand(self, table: Value, indices: Value, weights: Value | None = None) -> Value:
        return EmbeddingBagPacked().expand(table, indices, weights)


@op(since=3)
class EmbeddingSegmentsSum(Op):
    def expand(
        self,
        table: Value,
        indices: Value,
        segment_ids: Value,
        num_segments: Value,
        default: Value | None = None,
        weights: Value | None = None,
    ) -> Value:
        require_rank(indices, 1, "the indices")
        require_shape(segment_ids, indices.shape, "the segment ids")
        require_shape(weights or indices, indices.shape, "the weights")
        count = single_int(num_segments, "the number of segments")
        require(count >= 0, "the number of segments is negative")
        ids = checked_positions(segment_ids, count, False, "a segment id is out of range")
        ids, order = top_k(ids, ids.size, largest=False)
        bounds = SearchSorted()(ids, arange(count + 1))
        return _bags("sum", table, take(indices, order), bounds, default, weights and take(weights, order))
