"""Finding what converts a node, and calling it."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from onnx import NodeProto

from opsetc.errors import ModelError
from opsetc.graph import Value, require
from opsetc.graph.tracing import budget
from opsetc.importers.onnx.custom import custom_converter
from opsetc.importers.onnx.functions import call_function, call_schema_body, function_key, has_body
from opsetc.importers.onnx.labels import strings_of, with_strings
from opsetc.importers.onnx.node import REGISTERED, Converter, OnnxNode, find_schema, plain_domain
from opsetc.importers.onnx.ordering import node_label
from opsetc.importers.onnx.scope import Scope
from opsetc.importers.onnx.validation import check_against_schema
from opsetc.importers.unsupported import refuse_unsupported

# What is raised when a converter is given operands that no valid model holds.
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)

_signature = cache(inspect.signature)  # not for a partial, which is made for one node and may hold part of the model


@cache
def converters() -> dict[tuple[str, str], dict[int, Converter]]:
    """Every converter, by domain and op type, and then by first opset."""
    for module in pkgutil.walk_packages(importlib.import_module(__package__).__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return REGISTERED


def find_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    versions = converters().get((domain, op_type), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def unsupported(scope: Scope, nodes: Sequence[NodeProto]) -> Iterator[tuple[str, str]]:
    """The op type and the name of each node that nothing converts, here or in a subgraph."""
    for proto in nodes:
        if not _converter(scope, proto):
            domain = plain_domain(proto.domain)
            kind = f"{domain}.{proto.op_type}" if domain else f"{proto.op_type}"
            known = converters().get((domain, proto.op_type))
            yield f"{kind} in opset {scope.opset_of(domain)}" if known else kind, node_label(proto)
        for attribute in proto.attribute:
            yield from unsupported(scope, attribute.g.node)


def _converter(scope: Scope, proto: NodeProto) -> Converter | None:
    if function := scope.functions.get(function_key(proto)):
        return partial(call_function, function)
    domain = plain_domain(proto.domain)
    if converter := find_converter(domain, proto.op_type, scope.opset_of(domain)):
        return converter
    if has_body(find_schema(domain, proto.op_type, scope.opset_of(domain))):
        return call_schema_body
    return custom_converter(proto.op_type) if domain else None


def convert_node(scope: Scope, proto: NodeProto, inputs: list[Any]) -> list[Any]:
    budget().count_node()
    converter = _converter(scope, proto)
    if not converter:
        refuse_unsupported(unsupported(scope, [proto]))
    assert converter
    node = OnnxNode(proto, scope)
    while inputs and inputs[-1] is None:
        inputs.pop()
    check_against_schema(node, inputs)
    try:
        fitted = _fitted_to(converter, inputs, is_checked=bool(node.schema))
        result = with_strings(converter, node, *fitted) if any(map(strings_of, inputs)) else converter(node, *fitted)
    except _MISFITS as error:
        raise ModelError(f"its inputs {inputs} and attributes do not fit together ({error})") from error
    if node.domain and not node.schema and not isinstance(converter, partial):
        require(not node.unread, f"its attributes {sorted(node.unread)} are not supported")
    return list(result) if isinstance(result, list | tuple) else [result]


def _fitted_to(converter: Converter, inputs: list[Any], is_checked: bool) -> list[Any]:
    """`inputs`, with None for each further parameter that has no default. Annotations stand in for a missing schema."""
    signature = inspect.signature(converter) if isinstance(converter, partial) else _signature(converter)
    parameters = list(signature.parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        require(len(inputs) <= len(positional), f"takes at most {len(positional)} inputs, got {len(inputs)}")
    filled = inputs + [None] * (sum(p.default is p.empty for p in positional) - len(inputs))
    for parameter, given in () if is_checked else zip(positional, filled):
        if parameter.annotation == "Value" or (parameter.annotation == "Value | None" and given is not None):
            problem = "is missing" if given is None else "must be a tensor"
            require(isinstance(given, Value), f"its input {parameter.name!r} {problem}")
    return filled
