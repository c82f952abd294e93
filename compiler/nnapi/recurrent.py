"""Recurrent operations. TFLite's converters keep state in variables; here it enters and leaves as operands."""

from __future__ import annotations

from dataclasses import replace

from opsetc.dtypes import FLOATS, value_range
from opsetc.graph import Value, require
from opsetc.importers.tflite import fixed_point
from opsetc.importers.tflite.fixed_point import multiply, rescale, rounding_shift
from opsetc.importers.tflite.products import integer_product, with_bias
from opsetc.importers.tflite.tensors import Declaration, Quantization, Tensor
from opsetc.nnapi.translation import Call
from opsetc.relay_ops.core.arithmetic import clip
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import concat, full, pad
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.declaration import require_rank, require_shape, require_type

GATES = ("input", "forget", "cell", "output")


def _new_states(call: Call, *names: str) -> list[Value]:
    return [call.updates[call.tensors[name]] for name in names]


def rnn(call: Call) -> list[Value]:
    require_rank(call["x"], 2)
    return replace(call, outputs=call.outputs[1:]).convert() * 2


LSTM_WEIGHTS = [
    *(f"{source}_to_{gate}" for source in ("input", "recurrent") for gate in GATES),
    *(f"cell_to_{gate}" for gate in ("input", "forget", "output")),
    *(f"{part}_bias" for part in GATES),
    "projection",
    "projection_bias",
]
LSTM_NORMS = [f"{gate}_norm" for gate in GATES]


def _lstm(call: Call, output: Declaration) -> list[Value]:
    """The output, and the new h and c."""
    inputs = [call.tensors.get(name) for name in ("x", *LSTM_WEIGHTS, "h", "c", *LSTM_NORMS)]
    return [*replace(call, outputs=[output]).convert(inputs), *_new_states(call, "h", "c")]


def lstm(call: Call) -> list[Value]:
    require_rank(call["x"], 2)
    require_type(call["x"], FLOATS)
    y, h, c = _lstm(call, call.outputs[3])
    gates = 4 if "input_to_input" in call.tensors else 3
    return [full([c.shape[0], gates * c.shape[1]], 0, call.outputs[0].dtype), h, c, y]


def sequence_lstm(call: Call) -> list[Value]:
    require_rank(call["x"], 3)
    require_type(call["x"], FLOATS)
    return _lstm(call, call.outputs[0])[: len(call.outputs)]


def sequence_rnn(call: Call) -> list[Value]:
    require_rank(call["x"], 3)
    require(call.options["time_major"] in (0, 1), "time_major must be 0 or 1")
    return [*replace(call, outputs=call.outputs[:1]).convert(), *_new_states(call, "state")][: len(call.outputs)]


def _bidirectional(call: Call, inputs: list[Tensor | None], *states: str) -> list[Value]:
    require_rank(call["x"], 3)
    require_type(call["x"], FLOATS)
    count = 1 if call.options["merge_outputs"] else 2
    require(len(call.outputs) in (count, count + len(states)), f"needs {count} or {count + len(states)} outputs")
    results = replace(call, outputs=call.outputs[:count]).convert(inputs)
    return [*results, *_new_states(call, *states)][: len(call.outputs)]


def bidirectional_rnn(call: Call) -> list[Value]:
    return _bidirectional(call, call.operands[:12], "fw_state", "bw_state")


def bidirectional_lstm(call: Call) -> list[Value]:
    return _bidirectional(call, call.operands[:48] + call.operands[53:], "fw_h", "fw_c", "bw_h", "bw_c")


def svdf(call: Call) -> list[Value]:
    """Each filter's memory ends with a free place, where TFLite's starts with an outdated one."""
    require_rank(call["time_weights"], 2, "the time weights")
    require_type(call["x"], FLOATS)
    (filters, length), state = call["time_weights"].shape, call["state"]
    require_shape(state, [None, filters * length], "the state")

    def shifted(memory: Value, places: int) -> Value:
        rows = reshape(memory, [state.shape[0], filters, length])
        return reshape(pad(rows, [0, 0, places], [0, 0, -places]), state.shape)

    call = replace(call.having(state=shifted(state, 1)), outputs=call.outputs[1:])
    (y,) = call.convert([call.tensors.get(name) for name in ("x", "feature_weights", "time_weights", "bias", "state")])
    return [shifted(call.updates[call.tensors["state"]], -1), y]


def quantized_lstm(call: Call) -> list[Value]:
    require_rank(call["x"], 2)
    require_type(call["x"], ["int8"])
    parameters = [Quantization.of(call.options[f"{gate}_scale"], 0) for gate in GATES]
    parameters.append(Quantization.of(call.options["hidden_scale"], call.options["hidden_zero_point"]))
    inner = list(map(Declaration, (*GATES, "hidden"), ["int16"] * 4 + ["int8"], [()] * 5, parameters))
    y, h, c = _lstm(replace(call, intermediates=inner), call.outputs[2])
    return [h, c, y]


def lstm_16bit(call: Call) -> list[Value]:
    """The gates' sums are Q3, the cell is Q4, and the input and the output are Q0 in 8 bits."""
    tensors = call.tensors
    for name in ("x", "h"):
        require_rank(call[name], 2, name)
        require(
            (call[name].dtype, float(tensors[name].scale), tensors[name].zero_point) == ("uint8", 2**-7, 128),
            f"{name} must be 8 bits with a scale of 1/128 and a zero point of 128",
        )
    require(call["c"].dtype == "int16" and tensors["c"].scale == 2**-11, "c must be 16 bits with a scale of 2^-11")
    require_shape(call["c"], call["h"].shape, "c")
    joined = replace(tensors["x"], value=concat([call["x"], call["h"]], 1))

    def saturated(x: Value) -> Value:
        return clip(x, *value_range("int16"))

    def gate(name: str) -> Value:
        weights, recurrent = tensors[f"input_to_{name}"], tensors[f"recurrent_to_{name}"]
        same = (weights.scale, weights.zero_point) == (recurrent.scale, recurrent.zero_point)
        require(same, "all weights must have the same scale and zero point")
        # Android joins the weights in the opposite order to what they multiply, and LiteRT's delegate counts on that.
        sums = integer_product(joined, replace(weights, value=concat([recurrent.value, weights.value], -1)))
        total = saturated(rescale(with_bias(sums, tensors[f"{name}_bias"]), weights.scale * 2.0 ** (12 - 7)))
        return fixed_point.tanh16(total, 3) if name == "cell" else fixed_point.logistic16(total)

    added = rounding_shift(multiply(gate("input"), gate("cell"), 16), 4)
    memory = saturated(added + multiply(gate("forget"), cast(call["c"], "int32"), 16))
    y = multiply(gate("output"), fixed_point.tanh16(fixed_point.saturating_shift(memory, 1, 16), 3), 16)
    return [cast(memory, "int16"), cast(clip(rounding_shift(y, 8), -128, 127) + 128, "uint8")]
