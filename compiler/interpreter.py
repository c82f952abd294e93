"""`opsetc.interpret`: running a model on the ops' NumPy references."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opsetc.dtypes import Array
from opsetc.errors import InputError, located
from opsetc.graph import Dim, dims
from opsetc.graph.model import Model
from opsetc.graph.tracing import named
from opsetc.importers import ModelSource, State, example_or, read
from opsetc.relay_ops.mixed_precision import keep_f32_between_nodes
from opsetc.runtime.signature import Feeds, in_order, with_aliases


def interpret(
    model: ModelSource, inputs: Feeds = (), outputs: Iterable[str] | None = None, state: State | None = None
) -> dict[str, Array]:
    """The outputs by name, for inputs by name or in order. Variables start from their initial values.

    `outputs` names the tensors, inner ones too, to give in place of the model's outputs. `state` is as for `read`.
    """
    model = read(model, outputs=outputs, state=state, example=example_or(None, model, inputs))
    with located(model.path):
        results = keep_f32_between_nodes(model.graph).evaluate(checked_inputs(model, inputs))
        with named("", "the outputs"):  # a broadcast takes its memory only when it is copied
            return with_aliases(model.outputs, dict(zip(model.output_names, map(np.array, results))))


def checked_inputs(model: Model, inputs: Feeds) -> list[Array]:
    """The arrays in order, if their types fit and their dynamic sizes are in range and agree."""
    arrays = in_order(model.inputs, inputs)
    sizes: dict[Dim, int] = {}
    for value, array in zip(model.graph.parameters, arrays):
        for axis, (dim, size) in enumerate(zip(value.shape, array.shape)):
            low, high = dims.bounds(dim)
            if sizes.setdefault(dim, size) != size or not low <= size <= high:
                expected = sizes[dim] if sizes[dim] != size else f"from {low} to {high}"
                raise InputError(f"axis {axis} of input {value.name!r} ({dim}) must be {expected}, but is {size}")
    return arrays
