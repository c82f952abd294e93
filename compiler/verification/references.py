"""What compiled code is compared with: the interpreter, or ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opsetc.dtypes import OPAQUE, Array
from opsetc.errors import Error
from opsetc.graph import Graph, Node, Operation, Value
from opsetc.graph.model import Model
from opsetc.graph.nodes import ancestors
from opsetc.interpreter import checked_inputs
from opsetc.relay_ops.core.random_bits import FreshSeeds, MersenneTwister, Philox
from opsetc.relay_ops.core.state import (
    AssignV3,
    LoadState,
    ReadState,
    ReadValue,
    ReadValueV3,
    Stateful,
    StateSizes,
    StoreState,
)
from opsetc.relay_ops.mixed_precision import keep_f32_between_nodes
from opsetc.runtime.signature import Feeds, TensorInfo

Runs: TypeAlias = Sequence[Mapping[str, Array]]  # tensors by name, for each of some consecutive runs
Disturbance: TypeAlias = Callable[[Array, Sequence[Array]], Array]  # changes a result, given what it was made from

RUNS_WITH_STATE = 3  # the second reads what the first stored, and the third what was stored over that


def trace(
    graph: Graph, arrays: Sequence[Array], runs: int, disturb: Disturbance = lambda array, inputs: array
) -> Iterator[dict[Value, Array]]:
    """Every value of the graph, in each of some runs on the same inputs. Variables last from run to run."""
    variables: dict[str, Array] = {}
    for _ in range(runs):
        before = dict(variables)
        held = {value: value.array() for value in graph.reader_counts if value.foldable}
        held |= {value: disturb(array, ()) for value, array in zip(graph.parameters, arrays)}
        for node in graph.nodes:
            op, inputs = node.op, [held[value] for value in node.inputs]
            if isinstance(op, ReadValue | ReadValueV3 | LoadState | ReadState) and op.variable_id in before:
                held.update(zip(node.outputs, [before[op.variable_id], np.array(True)]))
            elif not all(value in held for value in node.outputs):
                held.update((x, disturb(array, inputs)) for x, array in zip(node.outputs, node.evaluate(inputs)))
            if isinstance(op, AssignV3) or (
                isinstance(op, StoreState) and (not op.skips_empty_batch or len(inputs[0]))
            ):
                variables[op.variable_id] = inputs[0]
        yield held


def interpreted(graph: Graph, arrays: Sequence[Array], runs: int) -> Iterator[dict[Value, Array]]:
    """As `trace`, but with f32 between the nodes of an f16 or bf16 model, as `interpret` has it."""
    values = (*graph.parameters, *graph.results, *(value for node in graph.nodes for value in node.outputs))
    wide = keep_f32_between_nodes(Graph(graph.parameters, values, graph.sinks))
    for held in trace(wide, arrays, runs):
        yield held | {old: held[new] for old, new in zip(values, wide.results)}


def holds(node: Node, kinds: tuple[type[Operation], ...]) -> bool:
    """Whether the node is one of those ops, or has one in its expansion or its subgraphs."""
    inner = ancestors(node.expansion or (), stop=lambda value: value.serial < node.serial)
    inner += [x for body in vars(node.op).values() if isinstance(body, Graph) for x in body.nodes]
    return isinstance(node.op, kinds) or any(holds(x, kinds) for x in inner)


def run_count(graph: Graph) -> int:
    """`trace` follows only the variables of the main graph. The same inputs need not fit a variable that has grown."""
    if any(isinstance(node.op, StateSizes) for node in graph.nodes):
        return 1
    users = [node for node in graph.nodes if holds(node, (Stateful,))]
    return RUNS_WITH_STATE if users and all(isinstance(node.op, Stateful) for node in users) else 1


class Interpreter:
    title = "the interpreter"
    unrepeatable: tuple[type[Operation], ...] = (FreshSeeds,)  # the ops whose numbers compiled code does not share
    hidden_types: tuple[str, ...] = ()  # of the inner tensors that it cannot give

    def __init__(self, model: Model, inputs: Feeds) -> None:
        """Runs the model, so that inputs which do not fit it are refused here."""
        self.model, self.arrays = model, checked_inputs(model, inputs)
        self.outputs = self.tensors(model.output_names)

    @cached_property
    def runs(self) -> int:
        return run_count(self.model.graph)

    @cached_property
    def values(self) -> list[dict[Value, Array]]:
        return list(interpreted(self.model.graph, self.arrays, self.runs))

    def tensors(self, names: Sequence[str]) -> Runs:
        return [{name: held[self.model.tensors[name]] for name in names} for held in self.values]


class OnnxRuntime(Interpreter):
    """Its optimisations are off, so it computes each node as the file has it."""

    title = "ONNX Runtime"
    unrepeatable = (FreshSeeds, MersenneTwister, Philox)
    hidden_types = OPAQUE

    def __init__(self, model: Model, inputs: Feeds, source: Any) -> None:
        """`source` is the `ModelProto` or the path that `model` was read from."""
        self._source = source
        super().__init__(model, inputs)

    def tensors(self, names: Sequence[str]) -> Runs:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnx
        import onnxruntime

        from opsetc.importers.onnx.sequence_outputs import with_items_as_outputs

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = 1  # the sums of trees and the ranges of quantised LSTMs depend on their number
        if isinstance(self._source, onnx.ModelProto):
            proto = onnx.ModelProto.FromString(self._source.SerializeToString())
        else:
            proto = onnx.ModelProto.FromString(Path(self._source).read_bytes())
            folder = str(Path(self._source).absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        proto = with_items_as_outputs(proto)
        listed = {output.name for output in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in listed)
        try:
            session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
            arrays = dict(zip(names, session.run(list(names), dict(zip(self.model.input_names, self.arrays)))))
        except Exception as error:  # its exceptions share no other base
            raise Error(f"ONNX Runtime cannot run the model: {' '.join(str(error).split())}") from None
        return [{info.name: _as_read(arrays[info.name], info) for info in self.model.with_outputs(names).outputs}]


def _as_read(given: Any, info: TensorInfo) -> Array:
    """ONNX Runtime gives maps and strings where opsetc has labelled tensors, and 8-bit floats as their bits."""
    if not info.labels:
        return np.asarray(given).view(info.dtype) if info.dtype.name in OPAQUE else np.asarray(given)
    if isinstance(given, list):
        return np.array([[row[x] for x in info.labels] for row in given], info.dtype).reshape(-1, len(info.labels))
    numbers = {label: i for i, label in enumerate(info.labels)}
    return np.array([numbers.get(text, -1) for text in given.flat], info.dtype).reshape(given.shape)
