"""`opsetc.to_relax`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from tvm import relax

from opsetc.errors import located
from opsetc.graph import Graph, Node, Operation, Value
from opsetc.graph.model import Shapes
from opsetc.graph.nodes import Dims
from opsetc.graph.subgraph import bodies
from opsetc.importers import ModelSource, read
from opsetc.relax.formulas import as_formulas
from opsetc.relax.registration import relax_call
from opsetc.relax.sizes import is_packed
from opsetc.relax.translation import FUSES, Translation
from opsetc.relay_ops.core.quantization import DequantizeBlocks
from opsetc.relay_ops.mixed_precision import keep_f32_between_nodes


class Export(Translation):
    """Each node is a call of its own Relax op."""

    @staticmethod
    def expands(op: Operation, inputs: Sequence[Value]) -> bool:
        # An expansion converts packed constants, and that folds away.
        return bool(bodies(op)) or any(map(is_packed, inputs))

    def tensor(self, value: Value) -> Any:
        """Quantised weights keep their codes, from which integer kernels and packed forms are made."""
        weights = value.quantized if value.foldable and value not in self.tensors else None
        if weights and weights.levels is None and weights.dtype == "float32":
            codes = weights.codes()
            is_whole = np.array_equal(weights.zero_points.astype(codes.dtype), weights.zero_points)
            arrays = codes, weights.scales, weights.zero_points.astype(codes.dtype if is_whole else "float32")
            call = relax_call(DequantizeBlocks(weights.block), [relax.const(np.array(x, order="C")) for x in arrays])
            self.tensors[value] = self.builder.emit(call)
        return super().tensor(value)

    def emit(self, node: Node) -> Sequence[Any]:
        op: Operation = as_formulas(node.op) if isinstance(node.op, Dims) else node.op
        shapes = [None if x.foldable else self.as_shape(x) for x in node.inputs]
        arguments = [self.tensor(x) if shape is None else shape for x, shape in zip(node.inputs, shapes)]
        return self.fields(relax_call(op, arguments), len(node.outputs))


def _is_pure(graph: Graph) -> bool:
    return all(node.op.pure and all(map(_is_pure, bodies(node.op))) for node in graph.nodes)


def to_relax(model: ModelSource, shapes: Shapes | None = None, example: Any = None) -> Any:
    """A `tvm.IRModule` of a model, or of whatever `read` takes, which stock `tvm.compile` can build.

    Its `main` takes the inputs in order, and gives the one output or a tuple of them all. It is made of ops named
    `opsetc.*`, with the weights as constants. A model that keeps state is refused.
    """
    model = read(model, shapes, example=example)
    with located(model.path):
        graph = Export.trace(model.graph.parameters, keep_f32_between_nodes(model.graph).inline)
        builder = relax.BlockBuilder()
        is_pure = _is_pure(graph)
        export = Export(builder, is_pure)
        for name, value in zip(model.input_names, graph.parameters):
            export.tensors[value] = relax.Var(name, export.declare(value))
        with builder.function("main", list(export.tensors.values()), attrs={FUSES: True}, pure=is_pure):
            with builder.dataflow() if is_pure else nullcontext():
                results = export.write(graph)
                result = results[0] if len(results) == 1 else relax.Tuple(results)
                result = builder.emit_output(result) if is_pure else result
            builder.emit_func_output(result)
        return builder.get()
