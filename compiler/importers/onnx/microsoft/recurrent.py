"""The LSTM that dynamic quantisation writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opsetc.graph import Value, require
from opsetc.importers.onnx.microsoft import converts_contrib
from opsetc.importers.onnx.microsoft.quantized import dynamic_quantize_matmul
from opsetc.importers.onnx.node import OnnxNode
from opsetc.importers.onnx.recurrent import run_lstm
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import item, transpose
from opsetc.relay_ops.core.recurrent_cells import Cell, MemoryCell
from opsetc.relay_ops.declaration import require_rank


@converts_contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    memory: Value | None,
    p: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
) -> list[Value]:
    """The whole input is rounded to bytes at once, and the hidden state at each step."""
    for matrices, *parameters in ((w, w_scale, w_zero), (r, r_scale, r_zero)):
        require_rank(matrices, 3, "W and R")
        require(all(y.rank in (1, 2) for y in parameters), "scales and zero points must have 1 or 2 axes")

    def cell(direction: int, *arguments: Any) -> Cell:
        def own(*values: Value) -> Sequence[Value]:
            return [item(value, 0, direction) for value in values]

        of_input, of_state = own(w, w_scale, w_zero), own(r, r_scale, r_zero)

        @dataclass(frozen=True)
        class RoundingCell(MemoryCell):
            def times_weights(self, rows: Value) -> Value:
                return dynamic_quantize_matmul(node, rows, of_input[0], of_input[1], of_input[2], None)

            def times_recurrent(self, hidden: Value) -> Value:
                return dynamic_quantize_matmul(node, hidden, of_state[0], of_state[1], of_state[2], None)

        return RoundingCell(*arguments)

    # The cell takes only its sizes from these.
    w_real, r_real = (transpose(cast(codes, "float32"), [0, 2, 1]) for codes in (w, r))
    return run_lstm(node, cell, x, [w_real, r_real, b, p], lengths, [hidden, memory])
