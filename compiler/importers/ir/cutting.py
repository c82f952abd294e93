"""Rewiring a network to the part between some of its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element, SubElement

from opsetc.errors import ModelError
from opsetc.importers.cutting import Cut, Wiring
from opsetc.importers.ir.document import Layer, Network
from opsetc.importers.ir.writer import PRECISIONS

Port: TypeAlias = tuple[Layer, int]  # a position among the layer's outputs


def cut_network(
    network: Network, cut: Cut, input_names: Sequence[str], output_names: Sequence[str], tensors: Mapping[str, Port]
) -> list[str]:
    """Give `network` new Parameter and Result layers, and drop what they do not need. Returns the outputs' names."""
    layers = [layer for layer in network.order if layer.type != "Result"]
    wirings = [Wiring(x.name, x.inputs, [(x, i) for i in range(len(x.outputs))], _has_state(x)) for x in layers]
    wirings += [Wiring(x.name, [(x, 0), *x.inputs], [], True) for x in layers if x.type == "Assign"]
    part = cut.part(
        [(name, (layer, 0)) for name, layer in zip(input_names, network.parameters)],
        [(name, layer.inputs[0]) for name, layer in zip(output_names, network.results)],
        tensors,
        wirings,
    )
    given = {port: port[0] if port[0] in network.parameters else _parameter(name, port) for name, port in part.inputs}
    network.parameters, network.results = list(given.values()), [_result(*output) for output in part.outputs]
    needed = [layers[i] for i in part.nodes if i < len(layers) and layers[i].type != "Parameter"]
    network.order = [*network.parameters, *needed, *network.results]
    for layer in network.order:
        layer.sources = {id: (given[port], 0) if port in given else port for id, port in layer.sources.items()}
    return [name for name, _ in part.outputs]


def _has_state(layer: Layer) -> bool:
    return any(x.get("type") in ("ReadValue", "Assign") for x in layer.element.iter("layer"))


def _parameter(name: str, port: Port) -> Layer:
    """With the type that the file gives the port."""
    declared = port[0].outputs[port[1]]
    types = {precision: dtype for dtype, precision in PRECISIONS.items()}
    if (precision := declared.get("precision", "")) not in types:
        raise ModelError(f"tensor {name!r} cannot be an input, since its port has the precision {precision!r}")
    element = Element("layer", id="-1", name=name, type="Parameter")
    shape = ",".join((dim.text or "").strip() for dim in declared.findall("dim"))
    SubElement(element, "data", shape=shape, element_type=types[precision])
    SubElement(SubElement(element, "output"), "port", id="0")
    return Layer(element, 0)


def _result(name: str, port: Port) -> Layer:
    element = Element("layer", id="-1", name=name, type="Result")
    SubElement(SubElement(element, "input"), "port", id="0")
    layer = Layer(element, 0)
    layer.sources[0] = port
    return layer
