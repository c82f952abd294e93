"""The labels of classes. A tensor of strings is read as indices into its labels, and a ZipMap as its tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from opsetc.errors import ModelError
from opsetc.graph import Value, constant, require
from opsetc.graph.labels import Labelled, labels_of
from opsetc.importers.onnx.node import Converter, OnnxNode
from opsetc.relay_ops.core.movement import take

# The ops that only move strings, with the inputs that they take them from.
_FIRST = (
    "ArrayFeatureExtractor Expand Flatten Gather GatherElements Identity Reshape Slice Split Squeeze Tile Transpose"
)
MOVERS = {**dict.fromkeys([*_FIRST.split(), "Unsqueeze"], slice(1)), "Concat": slice(None), "Where": slice(1, None)}
READERS = ("CategoryMapper", "LabelEncoder", "Shape", "Size")


def strings_of(x: Any) -> tuple[str | int, ...] | None:
    return labels_of(x) if isinstance(x, Value) and x.dtype == "int64" else None


def class_labels(node: OnnxNode) -> Sequence[str | int]:
    strings = node.strs_attr("classlabels_strings", [])
    labels: Sequence[str | int] = strings or node.ints_attr(
        "classlabels_ints", node.ints_attr("classlabels_int64s", [])
    )
    require(len(labels) > 0, "it has no labels for its classes")
    return labels


def label_at(positions: Value, labels: Sequence[str | int]) -> Value:
    if not isinstance(labels[0], str):
        return _renumbered(positions, labels)
    distinct = {label: i for i, label in enumerate(dict.fromkeys(labels))}
    return Labelled(tuple(distinct))(_renumbered(positions, [distinct[label] for label in labels]))


def _renumbered(positions: Value, numbers: Sequence[Any]) -> Value:
    return positions if list(numbers) == list(range(len(numbers))) else take(constant(numbers, "int64"), positions)


def with_strings(converter: Converter, node: OnnxNode, *inputs: Any) -> Any:
    """Convert a node that is given strings, whose indices must not pass for numbers."""
    if node.op_type in READERS:
        return converter(node, *inputs)
    if node.op_type == "Cast" and node.int_attr("to") == TensorProto.STRING:
        return inputs[0]
    moved = MOVERS.get(node.op_type, slice(0))
    sources = [labels for x in inputs[moved] if (labels := strings_of(x))]
    if not len(sources) == len(inputs[moved]) == sum(map(bool, map(strings_of, inputs))):
        raise ModelError("the element type STRING is not supported here; strings can only be moved to an output")
    joined = {label: i for i, label in enumerate(dict.fromkeys(label for labels in sources for label in labels))}
    indices = list(inputs)
    indices[moved] = [
        _renumbered(x.inputs[0], [joined[label] for label in labels]) for x, labels in zip(inputs[moved], sources)
    ]
    results = converter(node, *indices)
    return [Labelled(tuple(joined))(y) for y in (results if isinstance(results, list | tuple) else [results])]
