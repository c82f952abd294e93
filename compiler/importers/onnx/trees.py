"""The ensembles of decision trees of ai.onnx.ml. Where the specification is vague, ONNX Runtime decides."""

from __future__ import annotations

import math

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Value, require
from opsetc.importers.onnx.classical_ml import DOMAIN
from opsetc.importers.onnx.forests import Leaves, Mode, Trees
from opsetc.importers.onnx.half_precision import in_full_precision
from opsetc.importers.onnx.labels import class_labels, label_at
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.scores import TRANSFORMS, as_pair, best_class, samples, transform_of, transformed
from opsetc.relay_ops.core.arithmetic import where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import concat, full, narrow
from opsetc.relay_ops.core.shapes import squeeze
from opsetc.relay_ops.core.trees import Aggregate
from opsetc.relay_ops.declaration import require_rank

AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
LEAF = -1
MODE_NAMES = {"LEAF": LEAF, **{f"BRANCH_{mode.name}": mode for mode in Mode if mode != Mode.MEMBER}}


def _numbers(node: OnnxNode, name: str, count: int, end: float | Array = math.inf, start: float = 0) -> Array:
    array = np.array(node.ints_attr(name, None) or [0] * count, "int64")
    require(array.size == count and np.all((array >= start) & (array < end)), f"attribute {name!r} is malformed")
    return array


def _reals(node: OnnxNode, name: str, dtype: str) -> Array:
    has_tensor = node.has(f"{name}_as_tensor")
    return np.ravel(node.tensor_attr(f"{name}_as_tensor") if has_tensor else node.floats_attr(name, [])).astype(dtype)


def _aggregated(trees: Trees, x: Value, aggregate: str, target_count: int) -> Value:
    scores = trees.scores(x, AGGREGATES[aggregate], target_count)
    return scores / len(trees.roots) if aggregate == "AVERAGE" else scores


def _numbered_trees(node: OnnxNode, dtype: str) -> Trees:
    """Those of TreeEnsemble, which lists branches and leaves apart."""
    thresholds, weights = (node.tensor_attr(name).astype(dtype).ravel() for name in ("nodes_splits", "leaf_weights"))
    modes, count = node.tensor_attr("nodes_modes").astype("int64").ravel(), len(thresholds)
    require(len(modes) == count, "attribute 'nodes_modes' is malformed")

    def successors(side: str) -> Array:
        is_leaf = _numbers(node, f"nodes_{side}leafs", count, 2)
        numbers = _numbers(node, f"nodes_{side}nodeids", count, np.where(is_leaf, len(weights), count))
        return np.where(is_leaf, ~numbers, numbers)

    listed = node.tensor_attr("membership_values", np.zeros(0)).astype(dtype).ravel()
    sets, owners = np.split(listed, np.flatnonzero(np.isnan(listed))), np.flatnonzero(modes == Mode.MEMBER).tolist()
    require(len(sets) >= len(owners), "attribute 'membership_values' has too few sets")
    return Trees(
        _numbers(node, "tree_roots", len(node.ints_attr("tree_roots")), count),
        _numbers(node, "nodes_featureids", count),
        modes,
        thresholds,
        successors("true"),
        successors("false"),
        _numbers(node, "nodes_missing_value_tracks_true", count, 2) == 1,
        Leaves(len(weights), np.arange(len(weights)), _numbers(node, "leaf_targetids", len(weights)), weights),
        dict(zip(owners, sets)),
    )


@converts("TreeEnsemble", domain=DOMAIN)
@in_full_precision
def tree_ensemble(node: OnnxNode, x: Value) -> Value:
    require_rank(x, 2)
    aggregate, transform = node.int_attr("aggregate_function"), node.int_attr("post_transform")
    is_known = 0 <= aggregate < len(AGGREGATES) and 0 <= transform < len(TRANSFORMS)
    require(is_known, "the aggregate function or the transform is unknown")
    scores = _aggregated(_numbered_trees(node, x.dtype), x, list(AGGREGATES)[aggregate], node.int_attr("n_targets"))
    return transformed(scores, TRANSFORMS[transform])


def _named_trees(node: OnnxNode, prefix: str, dtype: str) -> Trees:
    """Those of the older ops, which name each node by the id of its tree and its own. A tree starts with its root."""
    names = node.strs_attr("nodes_modes")
    require(MODE_NAMES.keys() >= set(names), f"the modes {sorted(set(names) - MODE_NAMES.keys())} are unknown")
    modes, count = np.array([MODE_NAMES[name] for name in names], "int64"), len(names)
    is_leaf, thresholds = modes == LEAF, _reals(node, "nodes_values", dtype)
    require(len(thresholds) == count > 0, "needs a value for each node")

    def ids(name: str, count: int) -> Array:
        return _numbers(node, name, count, 2**31, -(2**31))

    trees = ids("nodes_treeids", count)
    known, places = np.unique((trees << 32) + ids("nodes_nodeids", count), return_index=True)
    require(len(known) == count, "two nodes of a tree have the same id")
    numbers = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)

    def find(trees: Array, nodes: Array) -> Array:
        wanted = (trees << 32) + nodes
        found = np.minimum(np.searchsorted(known, wanted), count - 1)
        if (absent := np.flatnonzero(known[found] != wanted)).size:
            require(False, f"tree {trees[absent[0]]} has no node {nodes[absent[0]]}")
        return np.asarray(numbers[places[found]])

    weights = _reals(node, f"{prefix}_weights", dtype)
    owners = find(*(ids(f"{prefix}_{kind}ids", len(weights)) for kind in ("tree", "node")))
    used = owners < 0  # old exporters give weights to branches too
    targets = _numbers(node, f"{prefix}_ids", len(weights))
    return Trees(
        numbers[np.sort(np.unique(trees, return_index=True)[1])],
        ids("nodes_featureids", count)[~is_leaf],
        modes[~is_leaf],
        thresholds[~is_leaf],
        find(trees[~is_leaf], ids("nodes_truenodeids", count)[~is_leaf]),
        find(trees[~is_leaf], ids("nodes_falsenodeids", count)[~is_leaf]),
        ids("nodes_missing_value_tracks_true", count)[~is_leaf] == 1,
        Leaves(int(is_leaf.sum()), ~owners[used], targets[used], weights[used]),
    )


def _features(node: OnnxNode, x: Value) -> Value:
    is_wide = x.dtype == "float64" or node.tensor_attr("nodes_values_as_tensor", np.zeros(0, "f")).itemsize == 8
    return samples(x, "float64" if is_wide else "float32")


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(node: OnnxNode, x: Value) -> Value:
    x, count = _features(node, x), node.int_attr("n_targets")
    aggregate, transform = node.choice_attr("aggregate_function", *AGGREGATES), transform_of(node)
    scores = _aggregated(_named_trees(node, "target", x.dtype), x, aggregate, count)
    base = _reals(node, "base_values", x.dtype)
    require(len(base) in (0, count), f"has {count} targets, but {len(base)} base values")
    scores = scores + base if base.any() else scores
    return cast(transformed(scores, transform) if count > 1 or transform == "PROBIT" else scores, "float32")


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(node: OnnxNode, x: Value) -> list[Value]:
    x, labels, transform = _features(node, x), class_labels(node), transform_of(node)
    trees, base, count = _named_trees(node, "class", x.dtype), _reals(node, "base_values", x.dtype), len(labels)
    require(len(base) <= count, f"has {count} classes, but {len(base)} base values")
    if count == 2:
        winners, scores = _two_classes(trees, x, base, transform)
    else:
        scores = trees.scores(x, "sum", count)
        scores = scores + np.pad(base, (0, count - len(base))) if base.any() else scores
        # A class that meets neither a weight nor a base value cannot win, though its score is 0.
        has_base = np.arange(count) < len(base)
        is_plain = (not len(base) and (trees.leaves.weights > 0).all()) or (has_base | trees.always_scored(count)).all()
        winners = best_class(scores if is_plain else where(trees.meets_weight(x, count) | has_base, scores, -np.inf))
        scores = transformed(scores, transform)
    return [label_at(winners, labels), cast(scores, "float32")]


def _two_classes(trees: Trees, x: Value, base: Array, transform: str) -> tuple[Value, Value]:
    """Exporters give the weights of the second class, and list them under the first."""
    has_first, has_second = np.isin([0, 1], trees.leaves.targets)
    is_probability = has_first != has_second and bool((trees.leaves.weights >= 0).all())
    sums = trees.scores(x, "sum", 2 if trees.leaves.targets.any() else 1)
    first, zeros = narrow(sums, 1, 0, 1) if has_second else sums, full([x.shape[0], 1], 0, x.dtype)
    if has_second and len(base) == 2:
        deciding = first + base[1]
        scores = transformed(concat([-deciding if has_first else zeros, deciding], 1), transform)
    else:
        first = first + base[0] if base.any() and has_first else first
        deciding = narrow(sums, 1, 1, 1) if has_second else first
        if has_second or len(base) == 2:
            scores = transformed(concat([first, deciding if has_second else zeros], 1), transform)
        else:
            scores = as_pair(first, is_probability, transform)
    return cast(squeeze(deciding, 1) > (0.5 if is_probability else 0), "int64"), scores
