"""TFLite and Circle files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opsetc.dtypes import TABLE
from opsetc.graph import Graph, dims, parameter, require
from opsetc.graph.model import Model, Shapes, set_shapes
from opsetc.graph.tracing import budget, budgeted
from opsetc.importers.cutting import Cut
from opsetc.importers.tflite.cutting import cut_subgraph
from opsetc.importers.tflite.flatbuffer import parse
from opsetc.importers.tflite.signatures import choose_signature, named_ports
from opsetc.importers.tflite.subgraphs import Builder, node_counts, supported_ops
from opsetc.importers.unsupported import refuse_unsupported

__all__ = ["read_file", "supported_ops"]


@budgeted()
def read_file(path: Path, shapes: Shapes | None = None, cut: Cut | None = None, signature: str | None = None) -> Model:
    file = parse(path)
    entry, subgraphs = choose_signature(file.signatures, signature), list(file.subgraphs)
    main = subgraphs[entry.subgraph]
    inputs = named_ports(main.inputs, entry.inputs, main.tensors)
    outputs = named_ports(main.outputs, entry.outputs, main.tensors)
    require(len(inputs) == len(main.inputs), "the signature has an input that its subgraph does not take")
    subgraphs[entry.subgraph] = replace(main, outputs=[index for _, index in outputs])
    if cut:
        main, inputs, outputs = cut_subgraph(subgraphs, entry.subgraph, inputs, outputs, cut, shapes or {})
        subgraphs[entry.subgraph] = main
    counts = node_counts(subgraphs, entry.subgraph)
    budget().expect_nodes(counts[entry.subgraph])
    used, supported = {index: subgraphs[index] for index in sorted(counts)}, supported_ops()
    refuse_unsupported(
        (step.kind, subgraph.name_of(step))
        for subgraph in used.values()
        for step in subgraph.steps
        if step.kind not in supported
    )
    for tensor in (main.tensors[index] for _, index in inputs + outputs):
        require(tensor.dtype in TABLE, f"{tensor} has a type that a model cannot take or give")
    declared = [(name, main.tensors[index]) for name, index in inputs]
    parameters = [parameter([dims.symbol() if n < 0 else n for n in x.shape], x.dtype, name) for name, x in declared]
    names = {x.name: name for name, x in declared} | {name: name for name, _ in declared}
    shapes = {names.get(name, name): shape for name, shape in (shapes or {}).items()}
    builder = Builder(used, entry.subgraph)
    graph = Graph.trace(set_shapes(parameters, shapes), builder.main)
    return Model.of(graph, [name for name, _ in outputs], path.stem, path, builder.tensors, file.data_files)
