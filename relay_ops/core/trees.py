"""Ensembles of decision trees."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import TensorType, Value, require
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_rank, require_type
from opsetc.relay_ops.kernel import Code, Expr, Tensor, lift, maximum, minimum, select
from opsetc.relay_ops.kernel.tensor import Int

Aggregate = Literal["sum", "min", "max"]

IDENTITIES = {"sum": 0.0, "min": math.inf, "max": -math.inf}
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum}

LONGEST_NARROW_SUM = 1024  # trees


class Forest(NamedTuple):
    """The tables of `WalkTrees`, as arrays, values or tensors. The nodes are the branches, then the leaves."""

    roots: Any  # [trees]: nodes
    depths: Any  # [trees]
    columns: Any  # [features]: of the input. One may be listed twice, to treat NaN in both ways.
    nan_is_high: Any  # [features]
    features: Any  # [branches]
    thresholds: Any  # [branches]: a number is low if it is at most this, so none is for NaN
    successors: Any  # [branches, 2]: the nodes for low and high
    weights: Any  # [leaves, width]
    targets: Any = None  # [leaves, width]: what each weight is for. By default, a leaf has one for every target.


@op(INTERNAL)
class WalkTrees(Op):
    """For each row and target, the aggregate of the weights in the leaves that the row reaches, in the trees' order."""

    aggregate: Aggregate
    target_count: int
    takes_any_values = True

    def infer(self, x: Value, *tables: Value) -> TensorType:
        require_rank(x, 2)
        require_type(x, ("float32", "float64"))
        needed = int(Forest(*tables).columns.array().max(initial=-1)) + 1
        require(x.shape[1] >= needed, f"the trees read {needed} features, but the input is {x}")
        return TensorType([x.shape[0], self.target_count], x.dtype)

    def program(self, code: Code, outputs: list[Tensor], x: Tensor, *tables: Tensor) -> None:
        """For GPUs. CPUs have a template."""
        forest = Forest(*tables)
        totals = code.temporary(outputs[0].shape, total_type(x.dtype, forest.roots.size))
        for row in code.parallel(x.shape[0]):
            for target in code.loop(self.target_count):
                totals[row, target] = IDENTITIES[self.aggregate]
            for tree in code.loop(forest.roots.size):
                node = code.variable(forest.roots[tree])
                with code.repeat_while(node < forest.features.size):
                    feature = code.let(forest.features[node])
                    value = code.let(x[row, forest.columns[feature]])
                    is_high = select(value != value, forest.nan_is_high[feature], ~(value <= forest.thresholds[node]))
                    node.set(forest.successors[node, is_high.astype("int64")])
                self.take_weights(code, forest, totals.at(row), [code.let(node - forest.features.size)])
            for target in code.loop(self.target_count):
                outputs[0][row, target] = totals[row, target].astype(x.dtype)

    def take_weights(self, code: Code, forest: Forest, totals: Tensor, leaves: Sequence[Expr]) -> None:
        combine: Any = {"sum": operator.add, "min": minimum, "max": maximum}[self.aggregate]
        width = forest.weights.shape[1]

        def weight(leaf: Expr, i: Int) -> Expr:
            return lift(forest.weights[leaf, i]).astype(totals.dtype)

        if forest.targets is None:
            for i in code.loop(width):
                totals[i] = functools.reduce(combine, (weight(leaf, i) for leaf in leaves), totals[i])
            return
        for leaf in leaves:
            for i in code.loop(width):
                target = code.let(forest.targets[leaf, i])
                totals[target] = combine(totals[target], weight(leaf, i))

    def reference(self, x: Array, *tables: Array) -> Array:
        forest, rows = Forest(*tables), np.arange(len(x))
        branches = len(forest.features)
        nodes = np.tile(forest.roots, (len(x), 1))
        while (walking := np.nonzero(nodes < branches))[0].size:
            at = nodes[walking]
            feature = forest.features[at]
            value = x[walking[0], forest.columns[feature]]
            is_high = np.where(np.isnan(value), forest.nan_is_high[feature], ~(value <= forest.thresholds[at]))
            nodes[walking] = forest.successors[at, is_high.astype("int64")]
        shape, dtype = (len(x), self.target_count), total_type(x.dtype.name, len(forest.roots))
        totals = np.full(shape, IDENTITIES[self.aggregate], dtype)
        for leaves in nodes.T - branches:
            targets = np.arange(self.target_count) if forest.targets is None else forest.targets[leaves]
            UFUNCS[self.aggregate].at(totals, (rows[:, None], targets), forest.weights[leaves].astype(dtype))
        return totals


def total_type(dtype: str, trees: int) -> str:
    """Short sums round as ONNX Runtime's do, so that a tied vote goes the same way."""
    return dtype if trees <= LONGEST_NARROW_SUM else "float64"


def levels(successors: Array) -> list[Array]:
    """The branches by their height, from those that lead only to leaves."""
    count, edges, found = len(successors), np.argsort(successors.ravel()), []
    starts = np.searchsorted(successors.ravel()[edges], np.arange(count + 1))  # of the edges that lead to each branch
    waiting = (successors < count).sum(1)
    level = np.flatnonzero(waiting == 0)
    while level.size:  # each edge is seen once, however deep the trees are
        found.append(level)
        sizes = starts[level + 1] - starts[level]
        parents = edges[np.repeat(starts[level + 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())] // 2
        np.subtract.at(waiting, parents, 1)
        level = np.unique(parents[waiting[parents] == 0])
    require(not waiting.any(), "the branches form a cycle")
    return found
