"""Running PyTorch's ONNX exporter, and reading what it gives."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir
import torch

from opsetc.errors import ModelError
from opsetc.graph import require
from opsetc.graph.model import Model, Shapes
from opsetc.importers.cutting import Cut
from opsetc.importers.onnx import read_proto
from opsetc.importers.pytorch.guards import Guards
from opsetc.importers.pytorch.names import distinct

LONGEST_CAUSE = 600  # characters; the whole of PyTorch's error stays in `__cause__`
LAYOUT_OPS = ("clone", "contiguous", "alias", "view", "_unsafe_view", "reshape")


@contextmanager
def torch_errors(action: str) -> Iterator[None]:
    """Report PyTorch's failure to do `action` by its first cause, and hide its notes about its own internals."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "torch.export"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    except Exception as error:  # a module's own code may raise anything
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = " ".join(re.sub(r"\x1b\[\d+m", "", str(cause)).split())[:LONGEST_CAUSE]
        raise ModelError(f"PyTorch cannot {action}: {type(cause).__name__}: {text}") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


class Translation:
    """An `ExportedProgram`, or a module called on `arguments`, in ONNX."""

    def __init__(self, source: Any, arguments: Sequence[Any] = (), dynamic_shapes: Any = None) -> None:
        with torch_errors("export the model"):
            # Our own passes fold and fuse, so ONNX Script's optimiser would only add time.
            self._onnx = torch.onnx.export(
                source, tuple(arguments), dynamic_shapes=dynamic_shapes, optimize=False, verbose=False
            )
        self._program = self._onnx.exported_program
        self.guards = Guards(self._program, checks_two=not isinstance(source, torch.export.ExportedProgram))
        signature = self._program.graph_signature
        changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
        names = ", ".join(repr(name.removeprefix("module.")) for name in changed[:3])
        require(
            not changed, f"each call changes the model's own {names}; export it in eval mode, or pass state in and out"
        )

    def read(
        self, inputs: Sequence[str], outputs: Sequence[str], shapes: Shapes | None = None, cut: Cut | None = None
    ) -> Model:
        """The model, with these names for the inputs and outputs that are not constants."""
        _rename(self._onnx.model, inputs, distinct(outputs, inputs))
        return self.guards.added_to(read_proto(self._onnx.model_proto, shapes, cut=cut), inputs)

    @property
    def computation(self) -> list[Any]:
        """The ops that do more than lay elements out anew, each with the numbers among its arguments."""
        return [
            (node.target, [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)])
            for node in self._program.graph.nodes
            if isinstance(node.target, torch._ops.OpOverload)
            and node.target.overloadpacket.__name__ not in LAYOUT_OPS
            and not isinstance(node.meta.get("val"), torch.SymInt)
        ]


def _rename(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph, ports = model.graph, {*inputs, *outputs}
    values = [x for inner in model.graphs() for x in (*inner.inputs, *inner.initializers.values())]
    values += [x for node in graph.all_nodes() for x in node.outputs]
    clashing = [x for x in values if x.name in ports]
    for value, name in zip(clashing, distinct([x.name for x in clashing], {*ports, *(x.name for x in values)})):
        value.name = name
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for position, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        # An output may also be an input, a weight or another output.
        copy = onnx_ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(onnx_ir.node("Identity", [value], outputs=[copy], name=name))
        graph.outputs[position] = copy
