"""The part of a subgraph between some of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opsetc.graph.model import Shapes
from opsetc.importers.cutting import Cut, Wiring
from opsetc.importers.tflite.flatbuffer import ABSENT, Step, Subgraph
from opsetc.importers.tflite.signatures import Port

VARIABLE_OPS = ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE")


def cut_subgraph(
    subgraphs: Sequence[Subgraph], index: int, inputs: Sequence[Port], outputs: Sequence[Port], cut: Cut, shapes: Shapes
) -> tuple[Subgraph, list[Port], list[Port]]:
    """What is left of subgraph `index`, which has these ports, and its new ports."""
    main = subgraphs[index]
    callees_use_state = any(x.kind in VARIABLE_OPS for other in subgraphs if other is not main for x in other.steps)

    def may_use_state(step: Step) -> bool:
        calls = any(name.endswith("_subgraph_index") for name in step.options)
        return step.kind in VARIABLE_OPS or (calls and callees_use_state)

    wirings = [Wiring(main.name_of(x), set(x.inputs) - {ABSENT}, x.outputs, may_use_state(x)) for x in main.steps]
    # A branch or a loop may be there only for what it assigns.
    wirings += [Wiring("", x.outputs, [], True) for x in main.steps if x.kind not in VARIABLE_OPS and may_use_state(x)]
    part = cut.part(inputs, outputs, {tensor.name: i for i, tensor in enumerate(main.tensors)}, wirings)
    given = [tensor for _, tensor in part.inputs]
    # A step that is needed for another output writes to a spare tensor, and not over an input.
    spares = {tensor: len(main.tensors) + i for i, tensor in enumerate(given)}
    tensors = [*main.tensors, *(replace(main.tensors[i], name=f"{main.tensors[i].name} (replaced)") for i in given)]
    for name, i in part.inputs:
        if i not in main.inputs and not tensors[i].shape:  # which is also how a file leaves the rank open
            tensors[i] = replace(tensors[i], shape=(-1,) * len(shapes.get(name, ())))
    steps = [main.steps[i] for i in part.nodes if i < len(main.steps)]
    steps = [replace(step, outputs=[spares.get(i, i) for i in step.outputs]) for step in steps]
    ends = [tensor for _, tensor in part.outputs]
    return replace(main, tensors=tensors, inputs=given, outputs=ends, steps=steps), part.inputs, part.outputs
