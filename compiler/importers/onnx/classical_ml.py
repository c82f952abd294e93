"""The feature extractors of classical machine learning, for numbers and for the labels of classes."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from opsetc.dtypes import FLOATS, Array
from opsetc.graph import Value, constant, dims, require
from opsetc.graph.labels import Labelled
from opsetc.importers.onnx.labels import class_labels, label_at, strings_of
from opsetc.importers.onnx.node import OnnxNode, converts
from opsetc.importers.onnx.tensors import strings_in
from opsetc.relay_ops.core.arithmetic import NotEqual, at_most, equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.indices import checked_positions
from opsetc.relay_ops.core.movement import full, narrow, take
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.declaration import require_shape
from opsetc.relay_ops.opset.binning import SearchSorted
from opsetc.relay_ops.opset.movement.scattering import ScatterElementsUpdate

DOMAIN = "ai.onnx.ml"
MOST_SKIPS = 64  # each adds its own nodes to the graph


@converts("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(node: OnnxNode, x: Value, indices: Value) -> Value:
    require(x.rank > 0, "the input must have an axis")
    positions = checked_positions(reshape(indices, [indices.size]), x.shape[-1], wraps=False)
    return take(x if x.rank > 1 else unsqueeze(x, 0), positions, -1)


@converts("Binarizer", domain=DOMAIN)
def binarizer(node: OnnxNode, x: Value) -> Value:
    return cast((x if x.dtype in FLOATS else cast(x, "float64")) > node.float_attr("threshold"), x.dtype)


def _listed(node: OnnxNode, prefix: str) -> Array:
    if node.has(f"{prefix}_floats"):
        return np.array(node.floats_attr(f"{prefix}_floats"), "float32")
    if node.has(f"{prefix}_int64s"):
        return np.array(node.ints_attr(f"{prefix}_int64s"), "int64")
    if node.has(f"{prefix}_strings"):
        return np.array(node.strs_attr(f"{prefix}_strings"), object)
    return _tensor(node, f"{prefix}_tensor")


def _tensor(node: OnnxNode, name: str) -> Array:
    if node.has(name) and node.attributes[name].t.data_type == TensorProto.STRING:
        return strings_in(node.attributes[name].t).ravel()
    return node.tensor_attr(name).ravel()


def _look_up(keys: Array, values: Array, x: Value, default: Any) -> Value:
    """The value of each element's key, or `default`. NaN matches NaN, and the last of equal keys wins."""
    distinct, lasts = np.unique(keys[::-1], return_index=True)
    numbers, results = constant(distinct[~np.isnan(distinct)]), values[::-1][lasts]
    place = SearchSorted()(numbers, x)
    found = where(equal(take(numbers, place), x) & (place < numbers.size), take(constant(results), place), default)
    return where(NotEqual()(x, x), results[-1], found) if np.isnan(distinct).any() else found


def _mapped(keys: Array, values: Array, x: Value, default: Any) -> Value:
    """`_look_up`, where the keys or the values may be strings."""
    require(keys.size == values.size > 0, "needs one value for each key")
    labels = strings_of(x)
    require((keys.dtype == object) == bool(labels), f"its keys do not have the type of its input {x}")
    if values.dtype == object:
        return label_at(_mapped(keys, np.arange(values.size), x, values.size), [*values, default])
    if labels:
        table = dict(zip(keys, values))
        return take(constant(np.array([table.get(label, default) for label in labels], values.dtype)), x)
    return _look_up(keys, values, x, default)


@converts("LabelEncoder", since=2, domain=DOMAIN)
def label_encoder(node: OnnxNode, x: Value) -> Value:
    keys, values = _listed(node, "keys"), _listed(node, "values")
    default: Any = node.float_attr("default_float") if values.dtype.kind == "f" else node.int_attr("default_int64")
    default = node.str_attr("default_string") if values.dtype == object else default
    fallback = (_tensor(node, "default_tensor") if node.has("default_tensor") else np.ravel(default)).astype(
        values.dtype
    )
    require(fallback.size == 1, "the default must be one value")
    return _mapped(keys, values, x, fallback[0])


@converts("CategoryMapper", "LabelEncoder", domain=DOMAIN)
def category_mapper(node: OnnxNode, x: Value) -> Value:
    """The first LabelEncoder is the same, with the strings numbered from 0."""
    strings = np.array(node.strs_attr("cats_strings" if node.has("cats_strings") else "classes_strings"), object)
    numbers = np.array(node.ints_attr("cats_int64s", range(len(strings))), "int64")
    if strings_of(x):
        return _mapped(strings, numbers, x, node.int_attr("default_int64"))
    return _mapped(numbers, strings, x, node.str_attr("default_string"))


@converts("ZipMap", domain=DOMAIN)
def zip_map(node: OnnxNode, x: Value) -> Value:
    rows, labels = cast(x if x.rank != 1 else unsqueeze(x, 0), "float32"), class_labels(node)
    require_shape(rows, [None, len(labels)], "the scores")
    return Labelled(tuple(labels))(rows)


def _pooled_grams(node: OnnxNode) -> list[tuple[int, ...]]:
    require(node.has("pool_int64s"), "the pool must be integers; strings are not supported")
    pool, starts = node.ints_attr("pool_int64s"), node.ints_attr("ngram_counts")
    grams: list[tuple[int, ...]] = []
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        require(0 <= start <= end <= len(pool) and (end - start) % length == 0, "attribute 'ngram_counts' is malformed")
        grams += [tuple(pool[i : i + length]) for i in range(start, end, length)]
    return grams


def _gram_counts(node: OnnxNode, tokens: Value, grams: list[tuple[int, ...]], columns: list[int]) -> Value:
    """How often each column's n-gram occurs in each row. Every position walks a trie of the pool, a token a step."""
    words = {word: i for i, word in enumerate(sorted({word for gram in grams for word in gram}))}
    states = {prefix: i for i, prefix in enumerate({gram[:n]: None for gram in grams for n in range(len(gram) + 1)})}
    (rows, length), spare, base = tokens.shape, max(columns) + 1, len(words) + 1
    edges = np.array([states[prefix[:-1]] * base + words[prefix[-1]] for prefix in states if prefix])
    column_of = np.full(len(states) + 1, spare)  # the last serves state -1, which is off the trie
    column_of[[states[gram] for gram in grams]] = columns
    ids = _look_up(np.array(list(words)), np.arange(len(words)), cast(tokens, "int64"), len(words))
    counts = full([rows, spare + 1], 0, "float32")
    for stride in range(1, node.int_attr("max_skip_count") + 2):
        state = full(ids.shape, 0, "int64")
        for n in range(1, min(node.int_attr("max_gram_length"), len(grams[-1])) + 1):
            offset = dims.minimum((n - 1) * stride, length)
            keys = narrow(state, 1, 0, length - offset) * base + narrow(ids, 1, offset, length - offset)
            state = _look_up(edges, np.arange(1, len(states)), keys, -1)
            if n >= node.int_attr("min_gram_length") and (n > 1 or stride == 1):
                ones = full(state.shape, 1, "float32")
                counts = ScatterElementsUpdate("sum")(counts, take(constant(column_of), state), ones, 1)
    return narrow(counts, 1, 0, spare)


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(node: OnnxNode, x: Value) -> Value:
    require(x.rank in (1, 2), f"the input must have one or two axes, but is {x}")
    grams, columns = _pooled_grams(node), node.ints_attr("ngram_indexes")
    require(len(grams) == len(columns) > 0 and min(columns) >= 0, "needs an output position for each n-gram")
    require(0 <= node.int_attr("max_skip_count") <= MOST_SKIPS, f"can skip from 0 to {MOST_SKIPS} tokens")
    counts = _gram_counts(node, x if x.rank == 2 else unsqueeze(x, 0), grams, columns)
    mode = node.choice_attr("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = at_most(counts, 1)
    if mode != "TF" and node.has("weights"):
        weights, by_column = node.floats_attr("weights"), np.ones(max(columns) + 1)
        require(len(weights) == len(columns), "needs a weight for each n-gram")
        by_column[columns] = weights
        counts = counts * by_column
    return reshape(counts, [*x.shape[:-1], counts.shape[1]])
