"""Ensembles of decision trees, with no branch that depends on the data.

A few rows walk down several trees at once, since one walk is a chain of dependent loads. Many rows sweep small trees
instead: they lie in the lanes of vectors, and every branch is put to all of them. Both compare ordered integers in
place of floats, which settles missing values once for each feature and not at each branch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import dims
from opsetc.relay_ops.core.indices import parallel_spans
from opsetc.relay_ops.core.trees import IDENTITIES, Forest, WalkTrees, levels, total_type
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, select
from opsetc.relay_ops.kernel.expr import tirx
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.site import Site

# The numbers are from Zen 5.
WALKS = 8  # at once. They hide the latency of a step, and fit x86's registers.
WALKING_ROWS = 128  # of a task, which all go through some trees while those are in the cache
SHALLOW = 8  # down to this depth, taking every step costs less than finding out when all walks have ended
STEPS_BEFORE_TESTS, STEPS_BETWEEN_TESTS = 4, 2  # in deeper trees
SWEPT_VECTORS = 4
BRANCHES_A_WALK = 16  # one row's walk down a tree takes as long as sweeping one vector over so many


def trees(site: Site) -> None:
    code, op, (out,) = site.code, site.op, site.outputs
    x, *tables = map(site.tensor, site.anchor.inputs)
    forest, lanes = Forest(*tables), site.cpu.lanes * 4 // item_size(x.dtype)
    branches = forest.features.size / forest.roots.size
    is_many = x.shape[0] > 1 + int(SWEPT_VECTORS * branches / BRANCHES_A_WALK)
    sweeps = is_many if branches <= BRANCHES_A_WALK * lanes else 0
    most = WALKING_ROWS if sweeps == 0 else SWEPT_VECTORS * lanes
    for _, first, count in parallel_spans(code, 1, x.shape[0], most):
        held = dims.minimum(x.shape[0], most) if sweeps == 0 else most
        keys = code.scratch([held, 1 + forest.columns.size], _key_type(forest))
        totals = code.scratch([most, op.target_count], total_type(x.dtype, forest.roots.size))
        rows = x.view(x.shape, offset=first * x.shape[1])
        for i in code.loop(count * op.target_count):
            totals.flat[i] = IDENTITIES[op.aggregate]
        if sweeps != 0:
            with code.when(sweeps):
                _sweep(code, op, forest, rows, count, keys.view(keys.shape[::-1]), totals, lanes)
        if sweeps != 1:
            with code.when(1 - sweeps):
                _Walker(code, op, forest).walk(rows, count, keys, totals)
        for i in code.loop(count * op.target_count):
            out.flat[first * op.target_count + i] = totals.flat[i].astype(out.dtype)


def _key_type(forest: Forest) -> str:
    return f"uint{8 * item_size(forest.thresholds.dtype)}"


def _ordered_keys(numbers: Array) -> Array:
    """Unsigned integers in the order of the floats, with one for both zeros. NaN gets 0, below them all."""
    bits = numbers.view(f"uint{8 * numbers.itemsize}")
    sign = bits.dtype.type(1 << (8 * numbers.itemsize - 1))
    return np.where(np.isnan(numbers), 0, np.where(bits >= sign, sign - (bits & ~sign), bits | sign))


def _key(code: Code, forest: Forest, row: Tensor, feature: Int) -> Expr:
    """Likewise, but NaN gets the highest key where it is to be high."""
    dtype, value = _key_type(forest), code.let(row[forest.columns[feature]])
    sign, bits = 1 << (8 * item_size(dtype) - 1), code.let(value.bitcast(dtype))
    missing = code.let(select(forest.nan_is_high[feature], const(2 * sign - 1, dtype), 0))
    return select(value != value, missing, select(bits >= sign, sign - (bits & (sign - 1)), bits | sign))


def _sweep(
    code: Code, op: WalkTrees, forest: Forest, x: Tensor, count: Int, keys: Tensor, totals: Tensor, lanes: int
) -> None:
    """Each lane holds the node that its row has come to. The lanes beyond `count` reach some leaf, which is ignored."""
    branches, dtype, starts = forest.features.size, keys.dtype, range(0, int(keys.shape[1]), lanes)
    sources = forest.roots, forest.features, forest.thresholds, forest.successors
    table = code.packed([branches + forest.roots.size, 4], dtype, _sweep_table, *sources)
    for feature, row in code.grid(forest.columns.size, count):
        keys[feature, row] = _key(code, forest, x.at(row), feature)
    leaves = code.local([int(keys.shape[1])], dtype)
    for tree in code.loop(branches, branches + forest.roots.size):
        nodes = [code.variable(table[tree, 0].broadcast(lanes)) for _ in starts]
        for branch in code.loop(table[tree, 0].astype("int64"), table[tree, 1].astype("int64")):
            feature, threshold, low, high = (code.let(table[branch, i]) for i in range(4))
            for start, node in zip(starts, nodes):
                onward = code.let(select(keys.vector([feature, start], lanes) > threshold, high, low))
                node.set(select(node == lift(branch).astype(dtype), onward, node))
        for start, node in zip(starts, nodes):
            leaves[start] = node - branches
        for row in code.loop(count):
            op.take_weights(code, forest, totals.at(row), [code.let(leaves[row].astype("int64"))])


def _sweep_table(roots: Array, features: Array, thresholds: Array, successors: Array) -> Array:
    """The branches tree by tree, each before its successors; then each tree's root and the end of its branches."""
    count, keys, by_height = len(features), _ordered_keys(thresholds), levels(successors)
    size = max(count, roots.max() + 1, successors.max(initial=0) + 1)
    owners, heights = np.full(size, -1), np.zeros(count, "int64")
    np.maximum.at(owners, roots, np.arange(len(roots)))  # a shared branch goes with the last tree that has it
    for height, level in reversed(list(enumerate(by_height))):
        heights[level] = height
        np.maximum.at(owners, successors[level], owners[level, None])
    order, places = np.lexsort((-heights, owners[:count])), np.arange(size)
    places[order] = range(count)
    ends = np.where(places < count, places + 1, 0)
    for level in by_height:
        ends[level] = np.maximum(ends[level], ends[successors[level]].max(1))
    table = np.zeros((count + len(roots), 4), keys.dtype)
    table[:count, 0], table[:count, 1], table[:count, 2:] = features[order], keys[order], places[successors[order]]
    table[count:, 0], table[count:, 1] = places[roots], ends[roots]
    return table


THRESHOLD, KEY, SUCCESSOR, FIELDS = range(4)  # of a node's record, in a walk


class _Walker:
    """The successors of a branch have adjacent records, so a step adds the outcome of a comparison to an index.

    A leaf leads to itself: it compares key 0, which is above no threshold, so its threshold is free to hold its number.
    """

    def __init__(self, code: Code, op: WalkTrees, forest: Forest) -> None:
        self._code, self._op, self._forest = code, op, forest
        trees = forest.roots.size
        self._groups, self._rest = divmod(trees, WALKS)

        def steps(depths: Array) -> Array:
            deepest = np.maximum.reduceat(depths, range(0, trees, WALKS))
            return np.where(deepest <= SHALLOW, deepest, STEPS_BEFORE_TESTS).astype("int32")

        sources = forest.roots, forest.features, forest.thresholds, forest.successors
        self._records = code.packed([trees + 2 * forest.features.size, FIELDS], _key_type(forest), _records, *sources)
        self._steps = code.packed([-(-trees // WALKS)], "int32", steps, forest.depths)

    def walk(self, x: Tensor, count: Int, keys: Tensor, totals: Tensor) -> None:
        code = self._code
        for row in code.loop(count):
            keys[row, 0] = 0
            for feature in code.loop(self._forest.columns.size):
                keys[row, 1 + feature] = _key(code, self._forest, x.at(row), feature)
        for group, row in code.grid(self._groups, count):
            self._walk_tile(group, WALKS, [row], keys, totals)
        if self._rest:  # too few trees to fill a tile, so it takes several rows
            height = WALKS // self._rest
            whole = code.index(count // height)
            for tile in code.loop(whole):
                self._walk_tile(self._groups, self._rest, [tile * height + i for i in range(height)], keys, totals)
            for row in code.loop(whole * height, count) if height > 1 else ():
                self._walk_tile(self._groups, self._rest, [row], keys, totals)

    def _walk_tile(self, group: Int, trees: int, rows: Sequence[Int], keys: Tensor, totals: Tensor) -> None:
        code, records = self._code, self._records
        nodes = [[code.variable(group * WALKS + tree, "int64") for tree in range(trees)] for _ in rows]
        walks = [(keys.at(code.index(row)), node) for row, of_row in zip(rows, nodes) for node in of_row]

        def step() -> None:
            for keys, node in walks:
                is_high = keys[records[node, KEY]] > records[node, THRESHOLD]
                node.set(_kept_scalar(records[node, SUCCESSOR].astype("int64") + is_high.astype("int64")))

        for _ in code.loop(self._steps[group].astype("int64")):
            step()
        pending = (_kept_scalar(records[node, KEY]) for _, node in walks)
        with code.repeat_while(functools.reduce(operator.or_, pending) != 0):
            for _ in range(STEPS_BETWEEN_TESTS):
                step()
        for row, of_row in zip(rows, nodes):
            leaves = [code.let(records[node, THRESHOLD].astype("int64")) for node in of_row]
            self._op.take_weights(code, self._forest, totals.at(row), leaves)


def _kept_scalar(x: Expr) -> Expr:
    """`x`, through a call that gives no code. LLVM would make the walks one vector, whose gathers are far slower."""
    null = tirx.reinterpret("handle", tirx.IntImm("uint64", 0))
    return Expr(
        tirx.call_llvm_intrin(x.dtype, "llvm.annotation", x.tir, null, null, tirx.IntImm("int32", 0)), x.dtype, 1, [x]
    )


def _records(roots: Array, features: Array, thresholds: Array, successors: Array) -> Array:
    """The roots, then the two successors of each branch."""
    branches, keys, nodes = len(features), _ordered_keys(thresholds), np.concatenate([roots, successors.ravel()])
    records = np.stack([nodes - branches, np.zeros_like(nodes), np.arange(len(nodes))], 1).astype(keys.dtype)
    is_branch = nodes < branches
    at = nodes[is_branch]
    for field, values in ((THRESHOLD, keys[at]), (KEY, 1 + features[at]), (SUCCESSOR, len(roots) + 2 * at)):
        records[is_branch, field] = values
    return records
