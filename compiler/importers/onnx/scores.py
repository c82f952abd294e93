"""What the classifiers and regressors of ai.onnx.ml share: rows of features in, and transformed scores out."""

from __future__ import annotations

import math

import numpy as np

from opsetc.graph import Value, require
from opsetc.importers.onnx.node import OnnxNode
from opsetc.relay_ops.activations import Sigmoid
from opsetc.relay_ops.core.arithmetic import Abs, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.shapes import unsqueeze
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.transcendental import ErfInv
from opsetc.relay_ops.opset.sort import arg_extreme

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def samples(x: Value, dtype: str = "float32") -> Value:
    """One row of features for each sample. A list is one sample."""
    require(x.rank in (1, 2), f"the features must have 1 or 2 axes, but are {x}")
    return cast(x if x.rank == 2 else unsqueeze(x, 0), dtype)


def transform_of(node: OnnxNode) -> str:
    return node.choice_attr("post_transform", *TRANSFORMS)


def transformed(scores: Value, transform: str) -> Value:
    match transform:
        case "SOFTMAX":
            return Softmax(1)(scores)
        case "LOGISTIC":
            return Sigmoid()(scores)
        case "SOFTMAX_ZERO":  # scores of zero stay zero
            is_zero = Abs()(scores) <= 1e-7
            return where(is_zero, 0, Softmax(1)(where(is_zero, -np.inf, scores)))
        case "PROBIT":
            return ErfInv()(scores * 2 - 1) * math.sqrt(2)
    return scores


def as_pair(score: Value, is_probability: bool, transform: str) -> Value:
    """Two classes' scores from the second's. Of the transforms, ONNX Runtime applies only LOGISTIC here."""
    require(transform != "PROBIT", "PROBIT is not supported for one score of two classes")
    if transform == "LOGISTIC":
        return Sigmoid()(score * [-1, 1])
    return score * [-1, 1] + [1, 0] if is_probability else score * [-1, 1]


def best_class(scores: Value) -> Value:
    """Of equal ones, the first."""
    return arg_extreme(scores, 1)
