"""The labels of a model's outputs, which IR holds as JSON in the model's run-time information."""

from __future__ import annotations

import json
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement

from opsetc.dtypes import FLOATS
from opsetc.errors import ModelError
from opsetc.graph import Value, require
from opsetc.graph.labels import Labelled
from opsetc.graph.model import Model

_TAG = "opsetc_labels"


def write_labels(root: Element, model: Model) -> None:
    if labels := {info.name: info.labels for info in model.outputs if info.labels}:
        SubElement(SubElement(root, "rt_info"), _TAG, value=json.dumps(labels))


def with_labels(model: Model, root: Element) -> Model:
    """OpenVINO keeps the labels when it changes an output, so those that no longer fit are left out."""
    if (element := root.find(f"rt_info/{_TAG}")) is None:
        return model
    damaged = f"<{_TAG}> must hold a list of strings or integers for each name, as JSON"
    try:
        labels = json.loads(element.get("value", ""))
    except (ValueError, RecursionError):
        raise ModelError(damaged) from None
    are_lists = isinstance(labels, dict) and all(isinstance(x, list) for x in labels.values())
    require(are_lists and all(type(label) in (str, int) for x in labels.values() for label in x), damaged)

    def labelled(name: str, y: Value) -> Value:
        own = tuple(labels.get(name, ()))
        fits = y.shape[-1:] == (len(own),) if y.dtype in FLOATS else y.dtype == "int64"
        return Labelled(own)(y) if own and fits else y

    graph = replace(model.graph, results=tuple(map(labelled, model.output_names, model.graph.results)))
    renewed = dict(zip(model.graph.results, graph.results))
    tensors = {name: renewed.get(x, x) if x.node else x for name, x in model.tensors.items()}
    return Model.of(graph, model.output_names, model.name, model.path, tensors, model.data_files)
