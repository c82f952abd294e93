"""Writing a model as IR version 11."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from opsetc.dtypes import HALF_FLOATS, Array, short_name
from opsetc.errors import Error, ModelError, located
from opsetc.files import replacing
from opsetc.graph import Graph, Node, Value, constant
from opsetc.graph.model import Model
from opsetc.graph.nodes import Assert
from opsetc.graph.subgraph import bodies
from opsetc.graph.tracing import named, rehearsal
from opsetc.importers.ir.attributes import LAYER_TYPES, written_attributes, written_dim
from opsetc.importers.ir.compression import compressed_form, has_compressed_form
from opsetc.importers.ir.labels import write_labels
from opsetc.importers.ir.opset_forms import needs_form, opset_form, undone_transpose
from opsetc.importers.ir.weights import packed, weights_path
from opsetc.importers.unsupported import refuse_unsupported
from opsetc.relay_ops.core.conversion import Cast, Convert, Decode, Narrow
from opsetc.relay_ops.core.movement import Expand, Transpose
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.declaration import INTERNAL, Op
from opsetc.relay_ops.mixed_precision import keep_f32_between_nodes
from opsetc.relay_ops.opset.infrastructure import If, Iterating, Loop, Slicing, WithBodies

# A port's spelling of each element type that OpenVINO has.
PRECISIONS = {
    "boolean": "BOOL",
    "u1": "BIN",
    "f16": "FP16",
    "f32": "FP32",
    "f64": "FP64",
    **{name: name.upper() for name in ("bf16", "f8e4m3", "f8e5m2", "f8e8m0", "f4e2m1", "u2")},
    **{f"{sign}{bits}": f"{sign.upper()}{bits}" for sign in "iu" for bits in (4, 8, 16, 32, 64)},
}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(model: Model, path: Path) -> None:
    """Write `path` and the .bin beside it. A failure leaves both as they were."""
    if path.suffix.lower() != ".xml":
        raise Error(f"{path}: the name of an IR file must end in .xml")
    with replacing(path) as xml, replacing(weights_path(path)) as weights, weights.open("wb") as file:
        with located(model.path):
            document = _Document(file)
            root = _element("net", name=model.name or path.stem, version=11)
            _Network(document, root).write(_without_idle_roundings(model.graph), model.output_names)
            write_labels(root, model)
            refuse_unsupported(document.refused, "OpenVINO's opsets have no exact form for")
        ElementTree.indent(root, "\t")
        ElementTree.ElementTree(root).write(xml, "utf-8", xml_declaration=True)


def _without_idle_roundings(graph: Graph) -> Graph:
    """IR would hold a `Narrow` as a Convert, which always rounds."""
    return keep_f32_between_nodes(graph) if _narrows(graph) else graph


def _narrows(graph: Graph) -> bool:
    return any(isinstance(node.op, Narrow) or any(map(_narrows, bodies(node.op))) for node in graph.nodes)


def _only_unpacks(value: Value) -> bool:
    """Whether a constant only widens or rearranges smaller weights. Folding it would enlarge them, or untie them."""
    while isinstance(value.op, View | Transpose):
        value = value.inputs[0]
    if isinstance(value.op, Cast | Convert | Decode):
        return value.dtype == "float32" and value.inputs[0].dtype in HALF_FLOATS
    return not value.node and has_compressed_form(value)


class _Document:
    """What the main graph and all bodies share."""

    def __init__(self, weights: BinaryIO) -> None:
        self.refused: dict[tuple[str, str], None] = {}
        self._weights = weights
        self._offsets: dict[bytes, int] = {}

    def store(self, array: Array) -> dict[str, int]:
        """Add a constant to the weights, unless the same bytes are there."""
        raw = packed(array).data
        if (key := hashlib.sha256(raw).digest()) not in self._offsets:
            self._weights.write(bytes(-self._weights.tell() % array.itemsize))
            self._offsets[key] = self._weights.tell()
            self._weights.write(raw or bytes(1))  # OpenVINO fails on an empty constant in an empty file
        return {"offset": self._offsets[key], "size": raw.nbytes}


class _Port(NamedTuple):
    layer: Element
    element: Element


class _Network:
    """The layers and edges of the main graph or of a body."""

    def __init__(self, document: _Document, element: Element) -> None:
        self.document = document
        self.layers, self.edges = SubElement(element, "layers"), SubElement(element, "edges")
        self.ports: dict[Value, _Port] = {}
        self.stand_ins: dict[Value, Value] = {}
        self.names: set[str] = set()

    def write(self, graph: Graph, output_names: Sequence[str] | None = None) -> tuple[list[str], list[str]]:
        """Returns the ids of the parameters and those of the results."""
        for x in graph.parameters:
            data = {"shape": ",".join(map(written_dim, x.shape)), "element_type": short_name(x.dtype)}
            self._layer("Parameter", 1, x.name if output_names else "", data, [], [x])
            if output_names:
                _add_name(self.ports[x].element, x.name)
        # The opset has no run-time checks, so only those that refuse bad input may be there to be left out.
        for sink in graph.sinks:
            if sink.node and isinstance(sink.op, Assert) and sink.op.is_assumption:
                raise ModelError(
                    f"node {sink.node.name!r} needs a run-time check, which IR cannot hold, for when {sink.op.message}"
                )
        for value in (*graph.results, *(sink for sink in graph.sinks if not isinstance(sink.op, Assert))):
            self._reach(value)
        results = []
        for position, value in enumerate(graph.results):
            name = output_names[position] if output_names else ""
            results.append(self._layer("Result", 1, name and f"{name}/sink_port_0", {}, [value], []))
            if name:
                results[-1].set("output_names", _escaped(name))
                _add_name(self.ports[self._resolved(value)].element, name)
        return [self.ports[x].layer.attrib["id"] for x in graph.parameters], [x.attrib["id"] for x in results]

    def _reach(self, target: Value) -> None:
        """Write whatever `target` needs, and then its own layer."""
        pending = [target]
        while pending:
            value = self._resolved(pending[-1])
            if value in self.ports:
                pending.pop()
            elif not value.node:
                array = value.array()
                data = {"element_type": short_name(value.dtype), "shape": ",".join(map(str, array.shape))}
                self._layer("Const", 1, "", data | self.document.store(array), [], [value])
            elif value.inputs and (undone := undone_transpose(value.node, self._resolved(value.inputs[0]).node)):
                self.stand_ins[value] = undone
            elif missing := [x for x in map(self._resolved, value.inputs) if x not in self.ports]:
                pending += reversed(missing)
            else:
                self._node(value.node)

    def _resolved(self, value: Value) -> Value:
        """What is written for `value`: a parameter, a constant, or an output of an op of the opset if possible."""
        while value not in self.ports:
            node = value.node
            if value not in self.stand_ins:
                if not node and has_compressed_form(value):
                    self.stand_ins[value] = compressed_form(value)
                    continue
                if not node or not needs_form(node):
                    break
                with named(node.name, node.op.name), rehearsal():  # IR has no run-time checks
                    if value.foldable and not (isinstance(node.op, Expand) or _only_unpacks(value)):
                        self.stand_ins[value] = value.folded()
                    elif (form := opset_form(node)) is not None:
                        self.stand_ins.update(zip(node.outputs, form, strict=True))
                    else:
                        self.document.refused[node.op.name, node.name] = None
                        break
            value = self.stand_ins[value]
        return value

    def _node(self, node: Node) -> None:
        op = node.op
        assert isinstance(op, Op)
        data = {} if isinstance(op, WithBodies) or op.since == INTERNAL else written_attributes(op)
        layer = self._layer(LAYER_TYPES.get(op.name, op.name), op.since, node.name, data, node.inputs, node.outputs)
        if isinstance(op, If):
            self._branch(layer, "then", op.then_body, op.then_inputs, len(node.inputs))
            self._branch(layer, "else", op.else_body, op.else_inputs, len(node.inputs))
        elif isinstance(op, Iterating):
            self._loop(layer, op, len(node.inputs))

    def _layer(
        self, kind: str, opset: int, name: str, data: dict[str, Any], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Element:
        id = len(self.layers)
        while not name or name in self.names:
            name = f"{name or kind}_{id}"
        self.names.add(name)
        layer = _element("layer", self.layers, id=id, name=name, type=kind, version=f"opset{opset}")
        if data:
            _element("data", layer, **data)
        self._ports(layer, "input", enumerate(inputs))
        for position, value in enumerate(inputs):
            source = self.ports[self._resolved(value)]
            ends = {"from-layer": source.layer.get("id"), "from-port": source.element.get("id")}
            _element("edge", self.edges, **ends, **{"to-layer": id, "to-port": position})
        for value, port in zip(outputs, self._ports(layer, "output", enumerate(outputs, len(inputs)))):
            self.ports[value] = _Port(layer, port)
        return layer

    def _ports(self, layer: Element, side: str, values: Iterable[tuple[int, Value]]) -> list[Element]:
        ports = []
        for id, value in values:
            if (dtype := short_name(value.dtype)) not in PRECISIONS and side == "output":
                self.document.refused[f"the element type {dtype}", layer.attrib["name"]] = None
            ports.append(_element("port", id=id, precision=PRECISIONS.get(dtype)))
            for size in value.shape:
                SubElement(ports[-1], "dim").text = str(size if isinstance(size, int) else -1)
        if ports:
            SubElement(layer, side).extend(ports)
        return ports

    def _branch(self, layer: Element, side: str, body: Graph, sources: Sequence[int], first_output: int) -> None:
        port_map = SubElement(layer, f"{side}_port_map")
        parameters, results = _Network(self.document, SubElement(layer, f"{side}_body")).write(body)
        for source, id in zip(sources, parameters):
            _port_entry(port_map, "input", source, id)
        for port, id in enumerate(results, first_output):
            _port_entry(port_map, "output", port, id)

    def _loop(self, layer: Element, op: Iterating, first_output: int) -> None:
        port_map, back_edges = SubElement(layer, "port_map"), SubElement(layer, "back_edges")
        body, condition = op.body, op.condition if isinstance(op, Loop) else None
        if isinstance(op, Loop) and condition is None:  # OpenVINO requires one
            body, condition = replace(body, results=(*body.results, constant(True))), len(body.results)
        parameters, results = _Network(self.document, SubElement(layer, "body")).write(body)
        for input, id in zip(op.inputs, parameters):
            if input.source is None:
                _port_entry(port_map, "input", -1, id).set("purpose", "current_iteration")
            else:
                _port_entry(port_map, "input", input.source, id, input.slicing)
            if input.back_edge is not None:
                _element("edge", back_edges, **{"from-layer": results[input.back_edge], "to-layer": id})
        for port, output in enumerate(op.outputs, first_output):
            _port_entry(port_map, "output", port, results[output.result], output.slicing)
            if output.iteration >= 0:
                self.document.refused["an output from one iteration", layer.attrib["name"]] = None
        if condition is not None:
            _port_entry(port_map, "output", -1, results[condition]).set("purpose", "execution_condition")


def _port_entry(port_map: Element, side: str, port: int, id: str, slicing: Slicing | None = None) -> Element:
    return _element(side, port_map, external_port_id=port, internal_layer_id=id, **(asdict(slicing) if slicing else {}))


def _element(tag: str, parent: Element | None = None, /, **attributes: Any) -> Element:
    element = Element(tag, {name: str(value) for name, value in attributes.items()})
    for value in element.attrib.values():
        if _NOT_IN_XML.search(value):
            raise ModelError(f"{value!r} has a character that XML cannot hold")
    if parent is not None:
        parent.append(element)
    return element


def _escaped(name: str) -> str:
    return name.replace(",", "\\,")


def _add_name(port: Element, name: str) -> None:
    port.set("names", ",".join(filter(None, [port.get("names"), _escaped(name)])))
