"""From nodes to a model, and from any model back to nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opsetc.errors import ModelError
from opsetc.graph import Dim, Graph, Value, dims, parameter, require
from opsetc.graph.model import Model
from opsetc.opsets.element_types import Type
from opsetc.opsets.node import Node, Output, all_outputs, as_output
from opsetc.opsets.partial_shapes import Dimension, PartialShape, Shape, Symbol
from opsetc.opsets.terminals import Constant, Parameter, Result
from opsetc.opsets.variables import Variable

_FORMS = "Model(results, [sinks,] parameters, [variables,] name)"


class Network:
    """The nodes of a model, with the methods that OpenVINO's `Model` has for looking at them."""

    def __init__(self, results: Sequence[Result], sinks: Sequence[Node], parameters: Sequence[Parameter]) -> None:
        self.results, self.sinks, self.parameters = list(results), list(sinks), list(parameters)
        self._aliases: dict[str, Parameter] = {}  # the other names that a file has for its inputs

    @classmethod
    def of(cls, model: Model) -> Network:
        """Nodes for a model that was read from a file."""
        outputs: dict[Value, Output] = {}

        def output(value: Value) -> Output:
            return outputs.get(value) or outputs.setdefault(value, Constant(value.array(), True).output(0))

        parameters = [Parameter(x.dtype, map(Dimension.of, x.shape), x.name) for x in model.graph.parameters]
        outputs.update((value, node.output(0)) for value, node in zip(model.graph.parameters, parameters))
        for node in model.graph.nodes:
            outputs.update(zip(node.outputs, Node(node.op, [*map(output, node.inputs)], node.name).outputs()))
        for name, value in model.tensors.items():
            if value.node and value in outputs:
                outputs[value].add_names({name})
        results = [Result(output(value)) for value in model.graph.results]
        for end, name in zip([*parameters, *results], model.input_names + model.output_names):
            end.output(0).set_names({name})
        network = cls(results, [output(value).node for value in model.graph.sinks], parameters)
        network._aliases = {alias: node for info, node in zip(model.inputs, parameters) for alias in info.aliases}
        return network

    def get_parameters(self) -> list[Parameter]:
        return list(self.parameters)

    def get_results(self) -> list[Result]:
        return list(self.results)

    def get_sinks(self) -> list[Node]:
        return list(self.sinks)

    def get_result(self) -> Result:
        require(len(self.results) == 1, f"the model has {len(self.results)} results, not one")
        return self.results[0]

    def get_ordered_ops(self) -> list[Node]:
        """Every node, each after its inputs."""
        done: dict[Node, None] = dict.fromkeys(self.parameters)
        started: set[Node] = set()
        pending: list[Node] = [*self.results, *self.sinks][::-1]
        while pending:
            node = pending[-1]
            missing = [source.node for source in node.sources if source.node not in done]
            if not missing:
                done[pending.pop()] = None
                continue
            require(node not in started, f"{node.friendly_name!r} depends on its own output")
            started.add(node)
            pending += reversed(missing)
        return list(done)

    get_ops = get_ordered_ops

    def get_parameter_index(self, parameter: Any) -> int:
        node = parameter.node if isinstance(parameter, Output) else parameter
        return next((i for i, x in enumerate(self.parameters) if x is node), -1)

    def get_result_index(self, value: Any) -> int:
        """The position of a result, or of the one that gives `value`; -1 if there is none."""
        output = as_output(value)
        return next((i for i, x in enumerate(self.results) if output in (x.output(0), x.input_value(0))), -1)

    def input(self, key: int | str | None = None) -> Output:
        if isinstance(key, str) and key in self._aliases:
            key = _input_name(self._aliases[key])
        return _find(self.parameters, [_input_name(x) for x in self.parameters], key, "input")

    def output(self, key: int | str | None = None) -> Output:
        return _find(self.results, _output_names(self.results), key, "output")

    def get_output_size(self) -> int:
        return len(self.results)

    def get_output_op(self, index: int) -> Node:
        return self.output(index).node

    def get_output_element_type(self, index: int) -> Type:
        return self.output(index).get_element_type()

    def get_output_shape(self, index: int) -> Shape:
        return self.output(index).get_shape()

    def get_output_partial_shape(self, index: int) -> PartialShape:
        return self.output(index).get_partial_shape()

    def is_dynamic(self) -> bool:
        return not all(value.is_static for node in self.get_ordered_ops() for value in node.values)

    def set_shapes(self, shapes: Any) -> None:
        for key, shape in (shapes if isinstance(shapes, Mapping) else {None: shapes}).items():
            position = self.get_parameter_index(key if isinstance(key, Node | Output) else self.input(key))
            require(position >= 0, f"{key!r} is not an input of the model")
            self.parameters[position].set_partial_shape(shape)

    def to_model(self, name: str) -> Model:
        sizes = _shared_sizes(self.parameters)
        values: dict[Node, Sequence[Value]] = {}
        for x in self.parameters:
            shape = [sizes[size.get_symbol()] if size.has_symbol() else size.to_dim() for size in x.partial_shape]
            values[x] = [parameter(shape, x.element_type.name, _input_name(x))]
        for node in self.get_ordered_ops():
            if node not in values:
                if isinstance(node, Parameter):
                    raise ModelError(f"the parameter {node.friendly_name!r} is used, but is not among the parameters")
                values[node] = node.applied([values[x.node][x.index] for x in node.sources])
        parameters, results, sinks = (
            tuple(value for node in nodes for value in values[node])
            for nodes in (self.parameters, self.results, self.sinks)
        )
        tensors = {alias: values[x][0] for alias, x in self._aliases.items() if x in values} | _tensors(values)
        model = Model.of(Graph(parameters, results, sinks), _output_names(self.results), name, tensors=tensors)
        model.network = self
        return model


def assemble(results: Any, *arguments: Any, **keywords: Any) -> Model:
    if isinstance(results, Model):
        return results
    lists = list(arguments)
    name = keywords.pop("name") if "name" in keywords else lists.pop() if lists and isinstance(lists[-1], str) else ""
    lists += [keywords.pop(key) for key in ("sinks", "parameters", "variables") if key in keywords]
    require(not keywords and all(isinstance(x, list | tuple) for x in lists), f"expected {_FORMS}, with lists")
    # ReadValue and Assign name their variables, so the list of those adds nothing.
    if len(lists) == 3 or (len(lists) == 2 and _holds(lists[0], Parameter)) or (lists and _holds(lists[-1], Variable)):
        require(all(isinstance(x, Variable) for x in lists.pop()), f"expected {_FORMS}; a variable is no Variable")
    require(len(lists) in (1, 2), f"expected {_FORMS}")
    for x in lists[-1]:
        require(isinstance(x, Parameter), f"expected {_FORMS}, but {x!r} is not a parameter")
    sinks = lists[0] if len(lists) == 2 else []
    for x in (*(results if isinstance(results, list | tuple) else [results]), *sinks):
        require(isinstance(x, Node | Output), f"results and sinks must be nodes or outputs, not {x!r:.80}")
    ends = [x.node if isinstance(x.node, Result) else Result(x) for x in all_outputs(results)]
    return Network(ends, [x if isinstance(x, Node) else x.node for x in sinks], lists[-1]).to_model(name)


def _holds(items: Sequence[Any], kind: type) -> bool:
    return bool(items) and isinstance(items[0], kind)


def _shared_sizes(parameters: Iterable[Parameter]) -> dict[Symbol | None, Dim]:
    """A dim of the model's own for each symbol, within the bounds of every dimension that has it."""
    bounds: dict[Symbol, tuple[int, int]] = {}
    for size in (size for node in parameters for size in node.partial_shape):
        if symbol := size.get_symbol():
            lows, highs = zip(size.bounds, bounds.get(symbol, size.bounds))
            bounds[symbol] = max(lows), min(highs)
            require(max(lows) <= min(highs), f"no size fits all the dimensions that have {symbol}")
    return {
        symbol: low if low == high else dims.symbol(symbol.name, low, high) for symbol, (low, high) in bounds.items()
    }


def _tensors(values: Mapping[Node, Sequence[Value]]) -> dict[str, Value]:
    """By friendly name, as `name` or `name:1`, and by tensor name, which wins a clash."""
    ports = [(node, i, value) for node, made in values.items() for i, value in enumerate(made)]
    return {
        **{f"{node.friendly_name}:{i}": value for node, i, value in ports if len(values[node]) > 1},
        **{node.friendly_name: value for node, i, value in ports if i == 0},
        **{name: value for node, i, value in ports for name in node.output(i).names},
    }


def _input_name(node: Parameter) -> str:
    names = node.output(0).names
    return node.friendly_name if not names or node.friendly_name in names else min(names)


def _output_names(results: Sequence[Result]) -> list[str]:
    """A tensor's name if it has one, and otherwise that of the result or of the node before it."""
    names: dict[str, None] = {}
    for result in results:
        source = result.input_value(0)
        name = source.node.friendly_name + (f":{source.index}" if source.node.get_output_size() > 1 else "")
        if result.friendly_name != result.name:
            name = result.friendly_name
        name = min(result.output(0).names or source.names or {name})
        while name in names:
            name = f"{name}_{len(names)}"
        names[name] = None
    return list(names)


def _find(nodes: Sequence[Node], names: list[str], key: int | str | None, what: str) -> Output:
    for index, (node, name) in enumerate(zip(nodes, names)):
        known = {name, *(name for port in (node.output(0), *node.sources) for name in port.names)}
        if key == index or key in known or (key is None and len(nodes) == 1):
            return node.output(0)
    raise ModelError(f"the model has no {what} {key!r}; its {what}s are {', '.join(map(repr, names))}")
