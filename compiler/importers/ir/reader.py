"""From the layers of an IR file to a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opsetc.errors import ModelError
from opsetc.graph import Graph, Value, constant, dims, parameter, require
from opsetc.graph.model import Model, Shapes, set_shapes
from opsetc.graph.subgraph import keep_checks
from opsetc.graph.tracing import budget, budgeted, keep, named
from opsetc.importers.cutting import Cut
from opsetc.importers.ir.attributes import DYNAMIC_RANK, op_class, read_attributes, read_shape
from opsetc.importers.ir.cutting import Port, cut_network
from opsetc.importers.ir.document import Layer, Network, parse, split_names, text
from opsetc.importers.ir.labels import with_labels
from opsetc.importers.ir.legacy_ports import with_legacy_ports
from opsetc.importers.ir.port_maps import READERS
from opsetc.importers.ir.weights import Weights
from opsetc.importers.ranks import Case, Ranks
from opsetc.importers.unsupported import refuse_unsupported
from opsetc.relay_ops.core.shapes import unsqueeze
from opsetc.relay_ops.declaration import Op, positive_axis, single_int
from opsetc.relay_ops.opset.infrastructure import If
from opsetc.relay_ops.opset.shapes import Squeeze, SqueezeV0

STRUCTURAL = ("Parameter", "Result", "Const", "Constant")


@budgeted()
def read_file(path: Path, shapes: Shapes | None = None, cut: Cut | None = None) -> Model:
    root = parse(path)
    budget().expect_nodes(sum(1 for _ in root.iter("layer")))
    network = Network(root)
    if not network.results:
        raise ModelError("the model has no Result layer")
    output_names = _output_names(network)
    ends = {*((layer, 0) for layer in network.parameters), *(layer.inputs[0] for layer in network.results)}
    own_ports = {*output_names, *(name for name, port in _ports(network).items() if port in ends)}
    if cut:
        input_names = [*map(_input_name, network.parameters)]
        output_names = cut_network(network, cut, input_names, output_names, _ports(network))
    reader = Reader(network, Weights(path))
    parameters = [_input(layer, shapes or {}) for layer in network.parameters]
    graph = reader.graph(network, set_shapes(parameters, shapes) if shapes else parameters)
    tensors = {name: reader.made[layer][i] for name, (layer, i) in _ports(network).items()}
    tensors = {name: x for name, x in tensors.items() if isinstance(x, Value)}
    model = Model.of(graph, output_names, root.get("name", ""), path, tensors, reader.weights.files_read)
    return with_legacy_ports(model, own_ports) if root.get("version") == "10" else with_labels(model, root)


class Reader:
    def __init__(self, network: Network, weights: Weights) -> None:
        self.weights = weights
        self.made: dict[Layer, Sequence[Value]] = {}  # the outputs of every layer that has been read
        layers = [layer for layer in network.all_layers() if layer.type not in STRUCTURAL]
        found = {key: op_class(*key) for key in {(layer.type, layer.version) for layer in layers}}
        self.classes = {key: cls for key, cls in found.items() if cls}
        refuse_unsupported((f"{x.type} of {x.version}", x.name) for x in layers if not found[x.type, x.version])

    def graph(self, network: Network, parameters: Sequence[Value]) -> Graph:
        def build(*arguments: Value) -> list[Value]:
            made: dict[Layer, Sequence[Any]] = {layer: [x] for layer, x in zip(network.parameters, arguments)}
            ranks = Ranks()
            for layer in network.order:
                with named(layer.name, layer.type):
                    if layer not in made:
                        inputs = [made[source][i] for source, i in layer.inputs]
                        if layer.type in ("Assign", "ReadValue", "Result"):
                            inputs = [ranks.settled(x, f"the input of {layer}") for x in inputs]
                        made[layer] = ranks.apply(partial(self._outputs, layer), inputs)
                    count = len(made[layer])
                    require(len(layer.outputs) <= count, f"has {len(layer.outputs)} output ports for {count} outputs")
                    keep_checks()
            self.made |= {layer: [*map(ranks.current, outputs)] for layer, outputs in made.items()}
            return [made[layer][0] for layer in network.results]

        return Graph.trace(parameters, build)

    def _outputs(self, layer: Layer, case: Case, inputs: list[Value]) -> Sequence[Value]:
        if layer.type == "Result":
            return inputs
        if layer.type in STRUCTURAL:
            return [self.weights.constant(layer.data)]
        cls = self.classes[layer.type, layer.version]
        op = (
            READERS[cls.name](layer, inputs, self.graph)
            if cls.name in READERS
            else read_attributes(cls, layer.data.attrib)
        )
        with named(layer.name, layer.type):
            outputs = op.apply(*_with_rank_chosen(op, inputs, case))
        if cls.name == "Assign":
            keep(*outputs)
        return outputs


def _with_rank_chosen(op: Op, inputs: list[Value], case: Case) -> list[Value]:
    """The inputs of `op`, with a constant for that which would leave the rank of its result to the run."""
    if isinstance(op, If) and [x.rank for x in op.then_body.results] != [x.rank for x in op.else_body.results]:
        return [constant(case.choose(single_int(inputs[0], "the condition"), True, "If")), *inputs[1:]]
    if not isinstance(op, SqueezeV0) or not inputs or inputs[0].is_static:
        return inputs
    x, listed = inputs[0], inputs[1].ints() if len(inputs) > 1 else []
    if listed and not (isinstance(op, Squeeze) and op.allow_axis_skip and dims.is_static(*listed)):
        return inputs
    axes = [positive_axis(axis, x.rank) for axis in listed] or range(x.rank)
    ones = [axis for axis in axes if case.choose(dims.equal(x.shape[axis], 1), bool(listed), "Squeeze")]
    return [x, constant(ones)] if ones else [unsqueeze(x, 0), constant([0])]  # no axes would mean all


def _input_name(layer: Layer) -> str:
    with named(layer.name, layer.type):
        require(len(layer.outputs) == 1, "must have one output port")
        return _preferred(layer.tensor_names(0), layer.name)


def _input(layer: Layer, shapes: Shapes) -> Value:
    name = _input_name(layer)
    with named(layer.name, layer.type):
        shape = read_shape(text(layer.data, "shape"))
        if shape is None:
            require(
                name in shapes, f"its shape is {DYNAMIC_RANK!r}, so even the rank is dynamic; give {name!r} a shape"
            )
            shape = [dims.symbol() for _ in shapes[name]]
        return parameter(shape, text(layer.data, "element_type"), name)


def _preferred(names: Sequence[str], *layer_names: str) -> str:
    """One of a tensor's names, if possible that of its layer. Version 10 has only the latter."""
    return next((name for name in layer_names if name in names), names[0] if names else layer_names[-1])


def _ports(network: Network) -> dict[str, Port]:
    """By layer, as `name` or `name.1`, and by tensor name, which wins a clash."""
    ports = [(layer, i) for layer in network.order for i in range(len(layer.outputs))]
    return {
        **{f"{layer.name}.{i}": (layer, i) for layer, i in ports if len(layer.outputs) > 1},
        **{x.name: (x, 0) if x.outputs else x.inputs[0] for x in network.order if x.outputs or x.type == "Result"},
        **{name: (layer, i) for layer, i in ports for name in layer.tensor_names(i)},
    }


def _output_names(network: Network) -> list[str]:
    chosen: list[str] = []
    for result in network.results:
        ((source, position),) = result.inputs
        names = split_names(result.element.get("output_names", "")) or source.tensor_names(position)
        own = result.name.removesuffix("/sink_port_0")
        fallback = source.name if len(source.outputs) == 1 else f"{source.name}.{position}"
        name = _preferred([name for name in names if name not in chosen], own, fallback)
        chosen.append(next(x for x in (name, result.name, f"{result.name}.{result.id}") if x and x not in chosen))
    return chosen
