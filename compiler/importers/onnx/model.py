"""From an ONNX file or `ModelProto` to a `Model`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, ValueInfoProto

from opsetc.errors import ModelError, located
from opsetc.graph import Dim, Graph, Value, dims, parameter, require
from opsetc.graph.model import Model, Shapes, set_shapes
from opsetc.graph.tracing import budget, budgeted
from opsetc.importers.cutting import Cut
from opsetc.importers.onnx.branch_inputs import BranchInput, with_own_sizes
from opsetc.importers.onnx.broadcast_inputs import with_broadcast_inputs
from opsetc.importers.onnx.cutting import cut_model
from opsetc.importers.onnx.dispatch import convert_node, unsupported
from opsetc.importers.onnx.functions import function_key, imported_opsets, node_count
from opsetc.importers.onnx.ordering import stored_names
from opsetc.importers.onnx.scope import Scope
from opsetc.importers.onnx.sequence_outputs import with_items_as_outputs
from opsetc.importers.onnx.size_names import with_needed_ties
from opsetc.importers.onnx.tensors import TensorReader, dtype_of
from opsetc.importers.ranks import made
from opsetc.importers.unsupported import refuse_unsupported
from opsetc.importers.zero_sizes import copying_reshapes
from opsetc.relay_ops.opset.shapes import Reshape

# Names that exporters give to any size that is dynamic, with no claim that two of them are equal.
PLACEHOLDERS = {"", "?", "*", "-1", "none", "unk", "unknown", "dynamic"}


def read_file(path: Path, shapes: Shapes | None = None, cut: Cut | None = None) -> Model:
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise ModelError("the file is not an ONNX model, or it is truncated, or nested too deeply") from None
    return read_proto(proto, shapes, path, cut)


def read_proto(
    proto: ModelProto, shapes: Shapes | None = None, path: Path | None = None, cut: Cut | None = None
) -> Model:
    """`path` is the model's file, beside which its external data lies."""
    require(len(proto.graph.output) > 0, "this is not a whole ONNX model: it has no graph with outputs")
    proto = with_items_as_outputs(proto)
    if cut:
        proto = cut_model(proto, cut, lambda head: _read(head, None, path))
    return _read(proto, shapes, path)


@budgeted()
def _read(proto: ModelProto, shapes: Shapes | None, path: Path | None) -> Model:
    names = [info.name for info in (*proto.graph.input, *proto.graph.output)]
    require(all(isinstance(name, str) for name in names), "the name of an input or output is not valid UTF-8")
    functions = {function_key(function): function for function in proto.functions}
    budget().expect_nodes(node_count(proto.graph.node, functions))
    reader = TensorReader(path)
    scope = Scope(convert_node, imported_opsets(proto.opset_import), reader, functions)
    refuse_unsupported(_unsupported(proto, scope))
    parameters = _parameters(proto.graph, scope, shapes or {})
    graph, tensors = _trace(proto.graph, scope, parameters)
    # Converters build on the sizes that they see, so it is too late for a pass to change those.
    while more := _copying(graph, tensors) - scope.copying:
        scope = replace(scope, copying=scope.copying | more)
        graph, tensors = _trace(proto.graph, scope, parameters)
    output_names = [output.name for output in proto.graph.output]
    model = Model.of(graph, output_names, str(proto.graph.name), path, tensors, reader.files_read)
    return with_broadcast_inputs(model, proto.graph)


def _copying(graph: Graph, tensors: dict[str, Value]) -> set[str]:
    """A Reshape of which only the shape is read is no part of `graph`, but counts too."""
    reshaped = (x for x in tensors.values() if isinstance(x.op, Reshape) and not x.is_static)
    return {node.name for node in copying_reshapes(Graph(graph.parameters, (*graph.results, *reshaped)))}


def _unsupported(proto: ModelProto, scope: Scope) -> Iterator[tuple[str, str]]:
    yield from unsupported(scope, proto.graph.node)
    for function in proto.functions:
        opsets = {**scope.opsets, **imported_opsets(function.opset_import)}
        yield from unsupported(replace(scope, opsets=opsets), function.node)


def _trace(graph: GraphProto, scope: Scope, parameters: list[Value]) -> tuple[Graph, dict[str, Value]]:
    tensors: dict[str, Value] = {}
    given = with_own_sizes(graph, parameters)
    inputs = {old.name: x for old, x in zip(parameters, given)}
    parameters = [x.parameter if isinstance(x, BranchInput) else x for x in given]
    ties = {dim: dim for x in inputs.values() if isinstance(x, Value) for dim in x.shape}

    def results(*_: Value) -> list[Value]:
        inner = replace(scope, ties=ChainMap(ties)).enter(graph, inputs)
        values = inner.run_nodes(graph.node, [output.name for output in graph.output])
        for info, value in zip(graph.output, values):
            require(isinstance(value, Value), f"only tensors can be outputs, but {info.name!r} is {value}")
        names = (name for node in graph.node for name in (*node.input, *node.output) if name and isinstance(name, str))
        tensors.update((name, value) for name in names if isinstance(value := made(inner.lookup(name)), Value))
        return values

    return Graph.trace(parameters, results), tensors


def _parameters(graph: GraphProto, scope: Scope, shapes: Shapes) -> list[Value]:
    constants = stored_names(graph)
    declared = [_parameter(info, shapes) for info in graph.input if info.name not in constants]
    if any(not x.is_static and any(n in (None, -1) for n in shapes.get(x.name, [None])) for x in declared):
        declared = with_needed_ties(graph, scope, declared)
    return set_shapes(declared, shapes) if shapes else declared


def _parameter(info: ValueInfoProto, shapes: Shapes) -> Value:
    with located(f"input {info.name!r}"):
        kind = (info.type.WhichOneof("value") or "no_type").removesuffix("_type").replace("_", " ")
        require(kind == "tensor", f"only tensors can be inputs, but its type is {kind!r}")
        tensor = info.type.tensor_type
        dtype = dtype_of(tensor.elem_type)
        if not tensor.HasField("shape"):
            require(info.name in shapes, "its rank is unknown; give its shape in `shapes`, or with --shape")
            return parameter([dims.symbol() for _ in shapes[info.name]], dtype, info.name)
        names = [str(dim.dim_param) for dim in tensor.shape.dim]
        shape: list[Dim] = []
        for dim, name in zip(tensor.shape.dim, names):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif name.lower() in PLACEHOLDERS or names.count(name) > 1:  # exporters reuse a name for height and width
                shape.append(dims.symbol())
            else:
                shape.append(dims.symbol(name))
        return parameter(shape, dtype, info.name)
