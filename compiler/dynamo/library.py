"""One compiled form of a graph, for one set of weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opsetc.compilation import compile
from opsetc.dynamo.splitting import Split
from opsetc.graph import require
from opsetc.importers.pytorch.tensors import as_array, as_tensor
from opsetc.importers.pytorch.translation import Translation


class Exportable(torch.nn.Module):  # type: ignore[misc]
    """A graph that owns its weights, and that takes from its tensors the sizes that it is passed as integers."""

    def __init__(self, graph: Any, weights: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph = graph
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["val"] for node in nodes]
        self.count, self.weights = len(nodes), list(weights)
        for position, weight in weights.items():
            self.register_buffer(f"weight_{position}", weight)
        read = [i for i, node in enumerate(nodes) if node.users and i not in weights]
        tensors = [i for i in read if isinstance(examples[i], torch.Tensor)]
        axes = {
            size.node.expr: (i, axis)
            for i in tensors
            for axis, size in enumerate(examples[i].shape)
            if isinstance(size, torch.SymInt)
        }
        integers = {i: examples[i].node.expr for i in read if isinstance(examples[i], torch.SymInt)}
        self.sizes = {i: axes[expr] for i, expr in integers.items() if expr in axes}
        self.inputs = [i for i in read if i not in self.sizes]
        require(all(i in tensors or i in integers for i in self.inputs), "it takes more than tensors and integers")
        dynamic = torch.export.Dim.AUTO
        self.dynamic_shapes = tuple(
            {axis: dynamic for axis, size in enumerate(examples[i].shape) if isinstance(size, torch.SymInt)}
            if i in tensors
            else dynamic
            for i in self.inputs
        )

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self.inputs, inputs)) | {i: getattr(self, f"weight_{i}") for i in self.weights}
        given |= {i: given[tensor].shape[axis] for i, (tensor, axis) in self.sizes.items()}
        return tuple(self.graph(*map(given.get, range(self.count))))


class Library:
    """The core of a graph, compiled for such arguments, with `weights` in place of those at their positions."""

    def __init__(
        self, parts: Split, arguments: Sequence[Any], weights: Mapping[int, Any], options: Mapping[str, Any]
    ) -> None:
        graph, self._shapes = parts.core, parts.shapes.forward
        exportable = Exportable(graph, weights).eval()
        self._positions = exportable.inputs
        examples = [
            x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x
            for x in map(arguments.__getitem__, self._positions)
        ]
        translation = Translation(exportable, examples, (exportable.dynamic_shapes,) if examples else None)
        outputs = [f"output_{i}" for i in range(len(graph.graph.output_node().args[0]))]
        model = translation.read([f"input_{i}" for i in self._positions], outputs)
        self._module = compile(model, **{"threads": torch.get_num_threads(), **options})

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        given = map(arguments.__getitem__, self._positions)
        arrays = [
            np.array(x, info.dtype, ndmin=len(info.shape)) if isinstance(x, int) else as_array(x)
            for info, x in zip(self._module.inputs, given)
        ]
        # The library would keep an output of a dynamic shape in its own memory, from which it must be copied.
        shapes = self._shapes(*arguments)
        room = {info.name: np.empty(x, info.dtype) for info, x in zip(self._module.outputs, shapes) if x}
        results = self._module.run(arrays, room or None)
        return [as_tensor(results[info.name]) for info in self._module.outputs]
