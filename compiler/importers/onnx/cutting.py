"""The part of an ONNX model between some of its tensors, as a model of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, shape_inference
from onnx.checker import ValidationError

from opsetc.errors import ModelError
from opsetc.graph.model import Model
from opsetc.importers.cutting import Cut, Wiring
from opsetc.importers.onnx.functions import function_key, imported_opsets
from opsetc.importers.onnx.node import find_schema, plain_domain
from opsetc.importers.onnx.ordering import names_read, node_label, stored_names
from opsetc.relay_ops.core.control_flow import attempt


def cut_model(proto: ModelProto, cut: Cut, read: Callable[[ModelProto], Model]) -> ModelProto:
    """`read` imports the part before a new input, to learn its type."""
    graph, stored = proto.graph, stored_names(proto.graph)
    inputs = {info.name: info for info in graph.input if info.name not in stored}
    wirings = [Wiring(node_label(x), names_read(x) - {""}, [name for name in x.output if name]) for x in graph.node]
    names = [*sorted(stored, key=str), *(name for node in wirings for name in node.writes)]
    part = cut.part(
        [(name, name) for name in inputs],
        [(info.name, info.name) for info in graph.output],
        {name: name for name in names if isinstance(name, str)},
        wirings,
    )
    inner = [name for name, _ in part.inputs if name not in inputs]
    used = {name for name, _ in part.outputs}.union(cut.inputs or (), *(wirings[i].reads for i in part.nodes))
    declared = {info.name: info for info in (*graph.value_info, *graph.output)}

    result = ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
    result.metadata_props.extend(proto.metadata_props)
    kept = result.graph
    kept.name = str(graph.name)
    kept.node.extend(graph.node[i] for i in part.nodes)
    for node in kept.node:  # one that is needed for another output must not define a new input again
        for position in (i for i, name in enumerate(node.output) if name in inner):
            node.output[position] += " (replaced by an input)"
    kept.initializer.extend(x for x in graph.initializer if x.name in used and x.name not in inner)
    kept.sparse_initializer.extend(x for x in graph.sparse_initializer if x.values.name in used - set(inner))
    kept.value_info.extend(graph.value_info)
    kept.output.extend(declared.get(name) or ValueInfoProto(name=name) for name, _ in part.outputs)
    inputs |= {info.name: info for info in _inputs(proto, inner, read)}
    kept.input.extend(inputs[name] for name, _ in part.inputs if name in used or _holds_numbers(inputs[name]))
    functions = {function_key(function): function for function in proto.functions}
    pending = list(_all_nodes(kept.node))
    while pending:
        if function := functions.pop(function_key(pending.pop()), None):
            result.functions.append(function)
            pending += _all_nodes(function.node)
    return result


def _holds_numbers(info: ValueInfoProto) -> bool:
    return info.type.tensor_type.elem_type not in (TensorProto.UNDEFINED, TensorProto.STRING)


def _all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _inputs(proto: ModelProto, names: Sequence[str], read: Callable[[ModelProto], Model]) -> list[ValueInfoProto]:
    """The types of inner tensors. What a file declares comes second, since it is often absent, vague or stale."""
    if not names:
        return []
    head = cut_model(proto, Cut(outputs=names), read)
    if not isinstance(model := attempt(lambda: read(head)), ModelError):
        return [
            helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for x in model.outputs
        ]
    if len(names) == 1:
        return [_declared(proto, head, names[0])]
    return [info for name in names for info in _inputs(proto, [name], read)]


def _declared(proto: ModelProto, head: ModelProto, name: str) -> ValueInfoProto:
    with suppress(shape_inference.InferenceError, ValidationError):
        head = shape_inference.infer_shapes(head)
    declared = next(
        (x for x in (*head.graph.output, *head.graph.value_info) if x.name == name and x.type.ByteSize()), None
    )
    return declared or helper.make_tensor_value_info(name, _type_for_readers(proto, name), None)


def _type_for_readers(proto: ModelProto, name: str) -> int:
    """The element type of a tensor that only the nodes which read it tell anything about."""
    graph: GraphProto = proto.graph
    known = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    known |= {x.name: x.data_type for x in graph.initializer}
    opsets, usual = imported_opsets(proto.opset_import), ["float", "int64", "int32", "uint8", "int8", "bool"]
    for node in (x for x in graph.node if name in x.input):
        domain = plain_domain(node.domain)
        if not (schema := find_schema(domain, node.op_type, opsets.get(domain, 1))) or not schema.inputs:
            continue
        formals = {x: schema.inputs[min(i, len(schema.inputs) - 1)] for i, x in enumerate(node.input)}
        formals |= dict(zip(node.output, schema.outputs))
        for other, formal in formals.items():
            if formal.type_str == formals[name].type_str and known.get(other):
                return int(known[other])
        usual = [x for x in usual if f"tensor({x})" in formals[name].types] or usual
    return int(TensorProto.DataType.Value(usual[0].upper()))
