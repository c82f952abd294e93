"""From the branches and leaves that ONNX lists to the tables of `WalkTrees`, whose only test is `x <= threshold`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from opsetc import limits
from opsetc.dtypes import Array
from opsetc.graph import Value, require
from opsetc.relay_ops.core.arithmetic import equal, where
from opsetc.relay_ops.core.trees import IDENTITIES, UFUNCS, Aggregate, Forest, WalkTrees, levels

Mode = IntEnum("Mode", "LEQ LT GTE GT EQ NEQ MEMBER", start=0)

MOST_TARGETS = 1 << 24


@dataclass(frozen=True)
class Leaves:
    """A leaf may have any number of weights."""

    count: int
    owners: Array  # for each weight, its leaf
    targets: Array
    weights: Array

    def tables(self, aggregate: Aggregate, target_count: int) -> list[Array]:
        """The weights for every target, or else, if that is smaller, only those that are given and their targets."""
        per_leaf = np.bincount(self.owners, minlength=self.count)
        width = max(int(per_leaf.max(initial=0)), 1)
        is_dense = target_count <= 2 * width
        shape = self.count, target_count if is_dense else width
        limits.check(
            shape[0] * shape[1], 64 * (self.count + len(self.weights)) + (1 << 24), "the leaves need {} weights"
        )
        weights = np.full(shape, IDENTITIES[aggregate], self.weights.dtype)
        if is_dense:
            UFUNCS[aggregate].at(weights, (self.owners, self.targets), self.weights)
            return [weights]
        order, targets = np.argsort(self.owners, kind="stable"), np.zeros(shape, "int32")
        is_given = np.arange(width) < per_leaf[:, None]
        weights[is_given], targets[is_given] = self.weights[order], self.targets[order]
        return [weights, targets]


@dataclass(frozen=True)
class Trees:
    """A node is the number of a branch, or `~n` for leaf n."""

    roots: Array
    columns: Array  # of the input. This and the next arrays have an element for each branch.
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array
    leaves: Leaves
    members: Mapping[int, Array] = field(default_factory=dict)  # by branch

    def scores(self, x: Value, aggregate: Aggregate, target_count: int) -> Value:
        """A target for which a row meets no weight gets 0."""
        require(0 < target_count <= MOST_TARGETS, f"cannot have {target_count} targets")
        require(bool(np.isin(self.leaves.targets, range(target_count)).all()), "a weight is for an unknown target")
        tables = [*self._branches[:-2], *self.leaves.tables(aggregate, target_count)]
        totals = WalkTrees(aggregate, target_count)(x, *tables)
        return totals if aggregate == "sum" else where(equal(totals, IDENTITIES[aggregate]), 0, totals)

    def meets_weight(self, x: Value, target_count: int) -> Value:
        ones = replace(self.leaves, weights=np.ones_like(self.leaves.weights))
        return replace(self, leaves=ones).scores(x, "sum", target_count) > 0

    def always_scored(self, target_count: int) -> Array:
        """For each target, whether some tree has a weight for it in every leaf. It may err towards false."""
        leaves, successors = self.leaves, self._branches.successors
        pairs = np.unique(leaves.owners * target_count + leaves.targets)
        if len(pairs) == leaves.count * target_count:
            return np.ones(target_count, bool)
        sole = np.full(len(successors) + leaves.count, -1)  # for each node, a target that all its leaves have
        sole[len(successors) + leaves.owners] = leaves.targets
        for level in levels(successors):
            low, high = sole[successors[level]].T
            sole[level] = np.where(low == high, low, -1)
        return np.isin(range(target_count), sole[self._branches.roots])

    @cached_property
    def _branches(self) -> Forest:
        """The forest without its weights."""
        require(len(self.roots) > 0, "it has no trees")
        require(bool(np.isin(self.modes, list(Mode)).all()), "a mode is unknown")
        require(bool((self.columns >= 0).all() and (self.columns < 2**31).all()), "a feature's number is out of range")
        # No comparison with NaN holds, and NEQ is the opposite of one.
        is_reversed = np.isin(self.modes, (Mode.GTE, Mode.GT)) & ~np.isnan(self.thresholds)
        thresholds = np.where(np.isin(self.modes, (Mode.LT, Mode.GTE)), _below(self.thresholds), self.thresholds)
        low, high = np.where(is_reversed, [self.if_false, self.if_true], [self.if_true, self.if_false])
        splits = _Splits(self.columns * 2 + (self.nan_is_true == is_reversed), thresholds, low, high)
        for i in np.flatnonzero(self.modes >= Mode.EQ).tolist():
            inside, outside, is_nan_inside = self.if_true[i], self.if_false[i], self.nan_is_true[i]
            if self.modes[i] == Mode.NEQ:
                inside, outside, is_nan_inside = outside, inside, False
            members = self.members.get(i, self.thresholds[i : i + 1])
            splits.test_membership(i, members[~np.isnan(members)], inside, outside, is_nan_inside)
        tests, thresholds, successors = splits.arrays()
        roots, successors = (np.where(x < 0, len(tests) + ~x, x) for x in (self.roots, successors))
        depths = np.zeros(len(tests) + self.leaves.count, "int32")
        for depth, level in enumerate(levels(successors), 1):
            depths[level] = depth
        distinct, features = np.unique(tests, return_inverse=True)
        columns, nan_is_high = (distinct // 2).astype("int32"), distinct % 2 == 1
        return Forest(roots, depths[roots], columns, nan_is_high, features, thresholds, successors, None)


class _Splits:
    """Branches of the one kind. A test is twice the column, plus 1 if NaN is high."""

    def __init__(self, tests: Array, thresholds: Array, low: Array, high: Array) -> None:
        self._fields = [tests.copy(), thresholds.copy(), low.copy(), high.copy()]
        self._added: list[tuple[int, float, int, int]] = []

    def test_membership(self, branch: int, members: Array, inside: int, outside: int, is_nan_inside: bool) -> None:
        """Make `branch` the start of a binary search among the ends of the set's runs. NaN always goes low."""
        test, members = self._fields[0][branch] & ~1, np.unique(members)
        cuts = [np.nan, *np.stack([_below(members), members], 1).ravel()]
        ends = [inside if is_nan_inside else outside, outside, *[inside, outside] * len(members)]

        def split(first: int, last: int) -> tuple[int, float, int, int]:
            middle = (first + last) // 2
            return test, cuts[middle], node(first, middle), node(middle + 1, last)

        def node(first: int, last: int) -> int:
            if first == last:
                return ends[first]
            self._added.append(split(first, last))
            return len(self._fields[0]) + len(self._added) - 1

        for array, value in zip(self._fields, split(0 if is_nan_inside or not len(members) else 1, len(cuts))):
            array[branch] = value

    def arrays(self) -> tuple[Array, Array, Array]:
        tests, thresholds, low, high = (
            np.concatenate([array, np.array([row[i] for row in self._added], array.dtype)])
            for i, array in enumerate(self._fields)
        )
        return tests, thresholds, np.stack([low, high], 1)


def _below(numbers: Array) -> Array:
    """The thresholds that are low for exactly the smaller numbers."""
    with np.errstate(all="ignore"):
        return np.where(numbers == -np.inf, np.nan, np.nextafter(numbers, -np.inf))
