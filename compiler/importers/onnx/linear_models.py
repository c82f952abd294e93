"""The preprocessing steps and linear models of classical machine learning, for numbers only."""

from __future__ import annotations

import math

from opsetc.errors import ModelError
from opsetc.graph import Value, constant, dims, require
from opsetc.importers.onnx.classical_ml import DOMAIN
from opsetc.importers.onnx.labels import class_labels, label_at
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.scores import as_pair, best_class, samples, transform_of, transformed
from opsetc.relay_ops.core.arithmetic import Abs, IsNaN, equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import concat, pad
from opsetc.relay_ops.core.reductions import l2_norm, reduce, require_all
from opsetc.relay_ops.core.shapes import reshape, squeeze, unsqueeze


@converts("Scaler", domain=DOMAIN)
def scaler(node: OnnxNode, x: Value) -> Value:
    wide = x if x.dtype == "float64" else cast(x, "float32")
    return cast((wide - node.floats_attr("offset")) * node.floats_attr("scale"), "float32")


@converts("Normalizer", domain=DOMAIN)
def normalizer(node: OnnxNode, x: Value) -> Value:
    rows = samples(x)
    match node.choice_attr("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = reduce("max", rows, [1], keep_dims=True)
        case "L1":
            norm = reduce("sum", Abs()(rows), [1], keep_dims=True)
        case _:
            norm = l2_norm(rows, [1], keep_dims=True)
    return reshape(rows / where(equal(norm, 0), 1, norm), x.shape)


@converts("Imputer", domain=DOMAIN)
def imputer(node: OnnxNode, x: Value) -> Value:
    if node.has("imputed_value_int64s"):
        return where(equal(x, node.int_attr("replaced_value_int64")), node.ints_attr("imputed_value_int64s"), x)
    missing = node.float_attr("replaced_value_float")
    return where(IsNaN()(x) if math.isnan(missing) else equal(x, missing), node.floats_attr("imputed_value_floats"), x)


@converts("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(node: OnnxNode, x: Value) -> Value:
    require(node.has("cats_int64s"), "the categories must be numbers; strings are not supported")
    matches = equal(unsqueeze(cast(x, "int64"), -1), node.ints_attr("cats_int64s"))
    if not node.bool_attr("zeros"):
        require_all(reduce("max", matches, [-1]), "a value is in none of the categories")
    return cast(matches, "float32")


@converts("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(node: OnnxNode, *inputs: Value) -> Value:
    widths = node.ints_attr("inputdimensions")
    require(len(widths) == len(inputs), f"has {len(inputs)} inputs, but {len(widths)} input dimensions")
    rows = (samples(reshape(x, [x.shape[0], dims.product(x.shape[1:])]) if x.rank > 2 else x) for x in inputs)
    return concat([pad(x, [0, 0], [0, width - x.shape[1]]) for x, width in zip(rows, widths)], 1)


def _scores(node: OnnxNode, x: Value, count: int) -> Value:
    weights = reshape(constant(node.floats_attr("coefficients"), "float32"), [count, -1])
    intercepts = constant(node.floats_attr("intercepts", [0.0]), "float32")
    rows = samples(x)
    require(
        dims.equal(rows.shape[1], weights.shape[1]), f"has coefficients for {weights.shape[1]} features, but gets {x}"
    )
    return node.standard("Gemm", rows, weights, intercepts, transB=1)


@converts("LinearRegressor", domain=DOMAIN)
def linear_regressor(node: OnnxNode, x: Value) -> Value:
    targets, transform = node.int_attr("targets"), transform_of(node)
    if targets == 1 and transform not in ("NONE", "PROBIT"):
        raise ModelError(f"{transform} is not supported for one target")
    return transformed(_scores(node, x, targets), transform)


@converts("LinearClassifier", domain=DOMAIN)
def linear_classifier(node: OnnxNode, x: Value) -> list[Value]:
    labels, count, transform = class_labels(node), len(node.floats_attr("intercepts")), transform_of(node)
    require(count == len(labels) > 1 or (count, len(labels)) == (1, 2), "needs one row of coefficients for each class")
    scores = _scores(node, x, count)
    if count == 1:
        return [label_at(cast(squeeze(scores, 1) > 0, "int64"), labels), as_pair(scores, True, transform)]
    return [label_at(best_class(scores), labels), transformed(scores, transform)]
