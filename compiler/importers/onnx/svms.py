"""Support vector machines, in LIBSVM's layout."""

from __future__ import annotations

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Value, constant, require
from opsetc.importers.onnx.classical_ml import DOMAIN
from opsetc.importers.onnx.labels import class_labels, label_at
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.scores import as_pair, best_class, samples, transform_of, transformed
from opsetc.relay_ops.activations import Sigmoid
from opsetc.relay_ops.core.arithmetic import NotEqual, clip, like, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.coupling import MinimiseOnSimplex
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import concat, narrow, take, transpose
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import unsqueeze
from opsetc.relay_ops.declaration import require_rank, require_shape

LEAST_PROBABILITY = 1e-7


def squared_distances(a: Value, b: Value) -> Value:
    """From each row of `a` to each of `b`. A matmul would lose them to cancellation where features are far from 0."""
    gaps = unsqueeze(a, 2) - transpose(b, [1, 0])
    return reduce("sum", gaps * gaps, [1])


@converts("CDist", domain="com.microsoft")
def distances(node: OnnxNode, a: Value, b: Value) -> Value:
    require_rank(a, 2)
    require_shape(b, [None, a.shape[1]], "the second input")
    is_squared = node.choice_attr("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return squared_distances(a, b) if is_squared else node.standard("Sqrt", squared_distances(a, b))


def _floats(node: OnnxNode, name: str, count: int) -> Array:
    array = np.array(node.floats_attr(name), "float32")
    require(len(array) >= count, f"attribute {name!r} needs {count} numbers, but has {len(array)}")
    return array[:count]


def _rows(node: OnnxNode, name: str, count: int, x: Value) -> Array:
    """An attribute that holds `count` rows of features."""
    array = np.array(node.floats_attr(name), "float32")
    require(array.size % count == 0, f"attribute {name!r} does not hold {count} rows")
    require_shape(x, [None, array.size // count], "the input")
    return array.reshape(count, -1)


def _linear_scores(node: OnnxNode, x: Value, count: int) -> Value:
    return BatchMatMul()(x, _rows(node, "coefficients", count, x).T) + _floats(node, "rho", 1)


def _kernel(node: OnnxNode, x: Value, count: int) -> Value:
    """Of each row with each support vector."""
    vectors, kind = (
        _rows(node, "support_vectors", count, x),
        node.choice_attr("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
    )
    gamma, offset, degree = _floats(node, "kernel_params", 3) if node.floats_attr("kernel_params", []) else (0, 0, 0)
    if kind == "RBF":
        return node.standard("Exp", squared_distances(x, constant(vectors)) * -gamma)
    products = BatchMatMul()(x, vectors.T)
    if kind == "POLY":
        return node.standard("Pow", products * gamma + offset, like(x, degree))
    return node.standard("Tanh", products * gamma + offset) if kind == "SIGMOID" else products


@converts("SVMRegressor", domain=DOMAIN)
def svm_regressor(node: OnnxNode, x: Value) -> Value:
    """ONNX Runtime leaves its transform out."""
    x, count = samples(x), node.int_attr("n_supports")
    require(count >= 0, "attribute 'n_supports' is negative")
    if count:
        y = BatchMatMul()(_kernel(node, x, count), _floats(node, "coefficients", count)[:, None])
        y = y + _floats(node, "rho", 1)
    else:
        y = _linear_scores(node, x, 1)
    return where(y > 0, like(y, 1), -1) if node.bool_attr("one_class") else y


@converts("SVMClassifier", domain=DOMAIN)
def svm_classifier(node: OnnxNode, x: Value) -> list[Value]:
    x, labels, transform = samples(x), class_labels(node), transform_of(node)
    sizes, count = node.ints_attr("vectors_per_class", []), len(labels)
    if not any(sizes):
        scores = _linear_scores(node, x, count)
        winners = best_class(scores)
        if count == 2 and not node.floats_attr("prob_a", []):  # ONNX Runtime then takes the best score as the second's
            best = reduce("max", scores, [1])
            winners = where(best >= 0.5 if min(node.floats_attr("coefficients")) >= 0 else best > 0, 1, winners)
        return [label_at(winners, labels), transformed(scores, transform)]
    require(len(sizes) == count > 1 and min(sizes) >= 0, "needs a number of vectors for each of two or more classes")
    require(count * (count - 1) // 2 <= len(node.floats_attr("rho")), "attribute 'rho' needs a number for each pair")
    # A matrix over the classes is read from a list of the pairs. Above the diagonal, a class is the first of its pair.
    is_first, pair_of = ~np.tri(count, dtype=bool), np.zeros((count, count), "int64")
    pair_of[is_first] = pair_of.T[is_first] = range(is_first.sum())
    margins = _margins(node, _kernel(node, x, sum(sizes)), sizes)
    wins = NotEqual()(take(margins, pair_of, 1) > 0, ~is_first) & ~np.eye(count, dtype=bool)
    winners = best_class(reduce("sum", cast(wins, "int32"), [2]))
    if node.floats_attr("prob_a", []):
        slopes, offsets = (_floats(node, name, int(margins.shape[1])) for name in ("prob_a", "prob_b"))
        chances = clip(Sigmoid()(-(margins * slopes + offsets)), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        scores = transformed(_coupled(take(chances, pair_of, 1), is_first), transform)
    else:
        scores = transformed(margins, transform) if count > 2 else as_pair(margins, transform != "NONE", transform)
    return [label_at(winners, labels), scores]


def _margins(node: OnnxNode, kernel: Value, sizes: list[int]) -> Value:
    """For each pair of classes. The vectors of a class have a coefficient for each of the other classes."""
    others, starts = len(sizes) - 1, np.cumsum([0, *sizes]).tolist()
    coefficients = _floats(node, "coefficients", others * starts[-1]).reshape(others, -1).T
    parts = [BatchMatMul()(narrow(kernel, 1, at, n), coefficients[at : at + n]) for at, n in zip(starts, sizes)]
    sums, (first, second) = concat(parts, 1), np.triu_indices(len(sizes), 1)
    margins = take(sums, first * others + second - 1, 1) + take(sums, second * others + first, 1)
    return margins + _floats(node, "rho", len(first))


def _coupled(chances: Value, is_first: Array) -> Value:
    """The probability of each class, from the chances that the first class of each pair wins."""
    is_diagonal = constant(np.eye(len(is_first), dtype=bool))
    wins, losses = (where(constant(side), chances, 1 - chances) for side in (is_first, ~is_first))
    squares = reduce("sum", where(is_diagonal, 0, losses * losses), [2], keep_dims=True)
    return MinimiseOnSimplex()(where(is_diagonal, squares, -wins * losses))
