"""Labels of classes, which a model's description gives beside the tensors that stand for them."""

from __future__ import annotations

from dataclasses import dataclass

from opsetc.dtypes import Array
from opsetc.graph.nodes import Operation, OpKind, Value


@dataclass(frozen=True)
class Labelled(Operation):
    """Its input. Integers are indices into `labels`, and floats have one label for each element of the last axis."""

    name = "Labelled"
    op_kind = OpKind.COMPOSITE
    labels: tuple[str | int, ...]

    def decompose(self, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        return inputs

    def reference(self, x: Array) -> Array:
        return x


def labels_of(value: Value) -> tuple[str | int, ...] | None:
    return value.op.labels if isinstance(value.op, Labelled) else None
