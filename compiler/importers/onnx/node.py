"""How a converter is declared, and the node that it is given.

    @converts("Flatten", since=1)
    def flatten(node: OnnxNode, x: Value) -> Value:
        axis = node.int_attr("axis")

A converter serves every opset from `since` until the next converter of that op. Optional inputs that are absent
arrive as None. It returns a value, or one for each output up to the last that `node.wants`. Before it is called, the
number of inputs and the names and types of the attributes are checked against ONNX's schema.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar, overload

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from opsetc import limits
from opsetc.dtypes import Array
from opsetc.errors import ModelError
from opsetc.graph import Value
from opsetc.graph.labels import labels_of
from opsetc.importers.onnx.ordering import stored_names
from opsetc.importers.onnx.scope import Scope
from opsetc.importers.onnx.tensors import dtype_of

Converter = Callable[..., Any]
F = TypeVar("F", bound=Converter)
T = TypeVar("T")

REGISTERED: dict[tuple[str, str], dict[int, Converter]] = defaultdict(dict)
_REQUIRED: Any = object()


def converts(*op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    def register(converter: F) -> F:
        for op_type in op_types:
            assert since not in REGISTERED[domain, op_type], f"{op_type} has two converters for opset {since}"
            REGISTERED[domain, op_type][since] = converter
        return converter

    return register


@cache
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    key = str(op_type), opset, str(domain)  # protobuf gives bytes for text that is not UTF-8
    return onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class OnnxNode:
    """A node with typed attributes. One that is absent takes the schema's default, then `default`, or is an error."""

    def __init__(self, proto: NodeProto, scope: Scope) -> None:
        self.proto, self.scope = proto, scope
        self.op_type: str = proto.op_type
        self.domain = plain_domain(proto.domain)
        self.opset = scope.opset_of(self.domain)
        self.schema = find_schema(self.domain, self.op_type, self.opset)
        self.output_count = len(proto.output)
        self.attributes = scope.resolve_attributes(proto)
        self.unread = set(self.attributes)

    def wants(self, output: int) -> bool:
        """Whether the node names this output."""
        return output < self.output_count and bool(self.proto.output[output])

    def declared_rank(self, output: int = 0) -> int | None:
        """The rank that the model declares for an output. It is a last resort, since exporters leave stale ones."""
        return self.scope.ranks.get(self.proto.output[output]) if self.wants(output) else None

    def standard(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        """The first output of an op of the newest standard opset. Attributes that are None are left out."""
        return self.scope.standard(op_type, *inputs, **attributes)[0]

    def passed_on(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that the node has, as keywords for `standard`."""
        self.unread.difference_update(names)
        return {name: onnx.helper.get_attribute_value(self.attributes[name]) for name in names if self.has(name)}

    def run_subgraph(self, name: str, *arguments: Any) -> list[Any]:
        """The outputs of the graph in attribute `name`."""
        graph = self.graph_attr(name)
        stored = stored_names(graph)
        inputs = [info.name for info in graph.input if len(graph.input) == len(arguments) or info.name not in stored]
        if len(inputs) != len(arguments):
            raise ModelError(f"its {name} must take {len(arguments)} inputs, but takes {len(inputs)}")
        limits.check_depth(self.scope.depth + 1)
        results = replace(self.scope, depth=self.scope.depth + 1).run_graph(graph, dict(zip(inputs, arguments)))
        if any(isinstance(y, Value) and labels_of(y) for y in results):
            raise ModelError(f"its {name} gives a map or the element type STRING, which is not supported there")
        return results

    def has(self, name: str) -> bool:
        """Whether the node itself gives this attribute."""
        return name in self.attributes

    @overload
    def int_attr(self, name: str) -> int: ...
    @overload
    def int_attr(self, name: str, default: T) -> int | T: ...
    def int_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.INT, default, lambda found: found.i)

    def bool_attr(self, name: str, default: bool = False) -> bool:
        return bool(self.int_attr(name, default))

    @overload
    def float_attr(self, name: str) -> float: ...
    @overload
    def float_attr(self, name: str, default: T) -> float | T: ...
    def float_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.FLOAT, default, lambda found: found.f)

    @overload
    def str_attr(self, name: str) -> str: ...
    @overload
    def str_attr(self, name: str, default: T) -> str | T: ...
    def str_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.STRING, default, lambda found: _text(found.s))

    def choice_attr(self, name: str, *choices: str) -> str:
        """A string that must be one of `choices`. Without a default in the schema, the first is the default."""
        if (text := self.str_attr(name, choices[0])) not in choices:
            raise ModelError(f"attribute {name!r} must be one of {', '.join(map(repr, choices))}, not {text!r}")
        return text

    @overload
    def ints_attr(self, name: str) -> list[int]: ...
    @overload
    def ints_attr(self, name: str, default: T) -> list[int] | T: ...
    def ints_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.INTS, default, lambda found: list(found.ints))

    @overload
    def floats_attr(self, name: str) -> list[float]: ...
    @overload
    def floats_attr(self, name: str, default: T) -> list[float] | T: ...
    def floats_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.FLOATS, default, lambda found: list(found.floats))

    @overload
    def strs_attr(self, name: str) -> list[str]: ...
    @overload
    def strs_attr(self, name: str, default: T) -> list[str] | T: ...
    def strs_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.STRINGS, default, lambda found: list(map(_text, found.strings)))

    @overload
    def tensor_attr(self, name: str) -> Array: ...
    @overload
    def tensor_attr(self, name: str, default: T) -> Array | T: ...
    def tensor_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._read(name, AttributeProto.TENSOR, default, lambda found: self.scope.tensors.dense(found.t))

    @overload
    def type_attr(self, name: str) -> str: ...
    @overload
    def type_attr(self, name: str, default: T) -> str | T: ...
    def type_attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """An element type, which ONNX gives as a number. The number 0 counts as absent."""
        code = self.int_attr(name) if default is _REQUIRED else self.int_attr(name, 0)
        return dtype_of(code) if code or default is _REQUIRED else default

    def graph_attr(self, name: str) -> GraphProto:
        graph: GraphProto = self._read(name, AttributeProto.GRAPH, _REQUIRED, lambda found: found.g)
        return graph

    def _read(self, name: str, kind: int, default: Any, extract: Callable[[AttributeProto], Any]) -> Any:
        self.unread.discard(name)
        found = self.attributes.get(name)
        if found is None and self.schema and (declared := self.schema.attributes.get(name)):
            found = declared.default_value if declared.default_value.type else None
        if found is None:
            if default is _REQUIRED:
                raise ModelError(f"attribute {name!r} is missing")
            return default
        check_attribute_type(found, kind)
        return extract(found)


def check_attribute_type(attribute: AttributeProto, kind: int) -> None:
    if attribute.type != kind:
        wanted, found = (AttributeProto.AttributeType.Name(code).lower() for code in (kind, attribute.type))
        raise ModelError(f"attribute {attribute.name!r} must have the type {wanted}, but has the type {found}")


def _text(encoded: bytes) -> str:
    return encoded.decode(errors="replace")
