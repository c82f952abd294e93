"""The types that OpenVINO gives to the inputs and outputs of IR version 10, which are those of its first API."""

from __future__ import annotations

from collections.abc import Container

from opsetc.graph import parameter
from opsetc.graph.model import Model
from opsetc.relay_ops.core.conversion import cast, narrowed

_AS_I32 = ("int32", "uint32", "int64", "uint64")


def with_legacy_ports(model: Model, names: Container[str]) -> Model:
    """`names` are those of the file's own ports. Inner tensors at which it was cut keep their types."""
    old = model.graph
    input_types = ["float32" if x.name in names and x.dtype == "float16" else x.dtype for x in old.parameters]
    output_types = [
        y.dtype if name not in names else "int32" if y.dtype in _AS_I32 else "float32"
        for name, y in zip(model.output_names, old.results)
    ]
    if input_types + output_types == [value.dtype for value in old.parameters + old.results]:
        return model
    return model.with_parameters(
        [parameter(x.shape, dtype, x.name) for x, dtype in zip(old.parameters, input_types)],
        lambda *inputs: (narrowed(x, declared.dtype) for x, declared in zip(inputs, old.parameters)),
        lambda *results: map(cast, results, output_types),
    )
