"""From a call of an NNAPI operation to values: through TFLite's converters, or directly where TFLite has no such op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opsetc.dtypes import FLOATS, INTEGERS, value_range
from opsetc.errors import ModelError
from opsetc.graph import Value, constant, dims, require, vector
from opsetc.importers.tflite.hashing import SPARSE
from opsetc.importers.tflite.operator import Operator, converters
from opsetc.importers.tflite.quantization import activated, dequantized, in_scale_of, round_away
from opsetc.importers.tflite.shapes import sizes_in
from opsetc.importers.tflite.tensors import Declaration, Tensor
from opsetc.nnapi.operands import Referenced
from opsetc.relay_ops.activations import Elu
from opsetc.relay_ops.core import shapes
from opsetc.relay_ops.core.arithmetic import IsFinite, clip, where
from opsetc.relay_ops.core.control_flow import branch
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import along_axis, arange, concat, flip, move_axis, narrow, split
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.random_bits import FreshSeeds, Philox
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import drop_axes, reshape
from opsetc.relay_ops.core.transcendental import Sqrt
from opsetc.relay_ops.declaration import axis_mask, positive_axis, require_rank, require_shape, require_type, single_int
from opsetc.relay_ops.opset.generation.random import Multinomial, RandomUniform
from opsetc.relay_ops.opset.generation.ranges import diagonal_numbers
from opsetc.relay_ops.opset.matrix.einsum import Einsum

_SCRAMBLING_KEY = 0x02461E29_3EC8F720  # of TensorFlow's stateless generators


@dataclass(frozen=True)
class Call:
    """Operands go by their names in the form, which are those of the converter's parameters and options."""

    builtin: str  # the TFLite op that does the same
    tensors: dict[str, Tensor]  # every operand that has a value
    options: dict[str, Any]  # the constants among them, as numbers
    listed: list[Tensor]  # those of a slot that takes any number
    outputs: Sequence[Declaration]
    operands: list[Tensor | None] = field(default_factory=list)  # all of them, in order
    models: dict[str, Referenced] = field(default_factory=dict)
    intermediates: Sequence[Declaration] = ()
    updates: dict[Tensor, Value] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Value:
        return self.tensors[name].value

    def having(self, **values: Value) -> Call:
        return replace(self, tensors=self.tensors | {name: Tensor(value) for name, value in values.items()})

    def convert(self, inputs: Sequence[Tensor | None] | None = None, **options: Any) -> list[Value]:
        converter = converters()[self.builtin]
        if inputs is None:
            inputs = self.listed or [self.tensors.get(parameter.name) for parameter in converter.parameters]
        op = Operator(self.builtin, self.options | options, self.outputs, self.intermediates, self.updates)
        return [result.value for result in converter(op, inputs)]

    def text(self, name: str) -> str:
        require_type(self[name], ["uint8"], f"the {name}")
        return self[name].array(f"the {name}").tobytes().decode(errors="replace").rstrip("\0")


def with_common_scale(call: Call) -> list[Value]:
    """TFLite takes `a` and `b` to be quantised like the output; NNAPI does not."""
    return call.having(**{name: in_scale_of(call.tensors[name], call.outputs[0]) for name in "ab"}).convert()


def on_booleans(call: Call) -> list[Value]:
    return call.having(**{name: cast(call[name], "bool") for name in call.tensors}).convert()


def divide(call: Call) -> list[Value]:
    """Integers round down, where TFLite's round towards zero."""
    if call["a"].dtype not in INTEGERS or call.tensors["a"].quantization:
        return call.convert()
    return [activated(Operator(call.builtin, call.options, call.outputs), call["a"] // call["b"])]


def saturating_cast(call: Call) -> list[Value]:
    """Integers are clamped to the output's range, where TFLite's wrap round."""
    return call.having(x=_within(call["x"], call.outputs[0].dtype)).convert()


def _within(x: Value, dtype: str) -> Value:
    if x.dtype not in INTEGERS or dtype not in INTEGERS:
        return x
    lows, highs = zip(value_range(x.dtype), value_range(dtype))
    return x if (max(lows), min(highs)) == value_range(x.dtype) else clip(x, max(lows), min(highs))


def compare(call: Call) -> list[Value]:
    """By the real numbers. TFLite's fixed point cannot tell those apart that are closer than 1/256."""
    if not all(x.quantization for x in call.tensors.values()):
        return call.convert()
    return call.having(**{name: dequantized(x) for name, x in call.tensors.items()}).convert()


def reduction(call: Call) -> list[Value]:
    """Axes that arrive at run time may repeat, so the declared rank tells how many of them differ."""
    keeps_axes, declared = call.options["keep_dims"] > 0, call.outputs[0].shape
    if keeps_axes or call["axes"].foldable or not declared:
        return call.convert(keep_dims=keeps_axes)
    (y,) = call.convert(keep_dims=True)
    if declared == (1,):  # which also stands for a scalar
        return [reshape(y, declared)]
    require(len(declared) <= y.rank, f"the output has more axes than {call['x']}")
    return [drop_axes(y, axis_mask(call["axes"].ints(), y.rank), y.rank - len(declared))]


def pad(call: Call) -> list[Value]:
    if "value" not in call.tensors:
        return call.convert()
    fits = (call["value"].dtype in FLOATS) == (call["x"].dtype in FLOATS)
    require(fits, f"{call['value']} cannot fill {call['x']}")
    return call.having(value=cast(_within(call["value"], call["x"].dtype), call["x"].dtype)).convert()


def squeeze(call: Call) -> list[Value]:
    if "axes" in call.tensors and call["axes"].size != 0 and not call["axes"].foldable:
        return [shapes.squeeze(call["x"], *call["axes"].ints())]
    axes = call["axes"].array("the axes").ravel().tolist() if "axes" in call.tensors else []
    return call.convert(squeeze_dims=axes)


def transpose(call: Call) -> list[Value]:
    return (call if "perm" in call.tensors else call.having(perm=vector([]))).convert()


def one_hot(call: Call) -> list[Value]:
    return call.convert(axis=call.options.get("axis", -1))


def resize(call: Call) -> list[Value]:
    require_rank(call["x"], 4)
    if call.builtin == "RESIZE_BILINEAR" and call["x"].dtype == "int8":
        # TFLite rounds the step between positions to 10 bits for this type, so they drift along a row.
        floats = replace(call, outputs=[replace(call.outputs[0], dtype="float32", quantization=None)])
        return [cast(round_away(y), "int8") for y in resize(floats.having(x=cast(call["x"], "float32")))]
    if "width" in call.options:
        return call.having(size=vector([call.options["height"], call.options["width"]])).convert()
    scales = constant([call.options["height_scale"], call.options["width_scale"]], "float32")
    return call.having(size=cast(cast(vector(call["x"].shape[1:3]), "float32") * scales, "int32")).convert()


def top_k(call: Call) -> list[Value]:
    """Of equal elements, the header wants the last first."""
    x = call["x"]
    require(x.rank > 0, "the input cannot be a scalar")
    values, positions = call.having(x=flip(x, -1)).convert()
    return [values, -positions + (x.shape[-1] - 1)]


def pack(call: Call) -> list[Value]:
    return call.convert(values_count=len(call.listed))


def mirror_pad(call: Call) -> list[Value]:
    require(call.options["mode"] in (0, 1), "the mode must be 0 (reflect) or 1 (symmetric)")
    return call.convert()


def elu(call: Call) -> list[Value]:
    return [Elu(call.options["alpha"])(call["x"])]


def channel_shuffle(call: Call) -> list[Value]:
    x, groups = call["x"], call.options["groups"]
    axis = positive_axis(call.options["axis"], x.rank)
    require(groups > 0 and dims.equal(x.shape[axis] % groups, 0), f"axis {axis} of {x} does not make {groups} groups")
    grouped = reshape(x, [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])
    return [reshape(move_axis(grouped, axis, axis + 1), x.shape)]


def grouped_conv(call: Call) -> list[Value]:
    x, weights, groups = call["x"], call["weights"], call.options["groups"]
    fits = x.rank == weights.rank == 4 and dims.equal(x.shape[3], groups * weights.shape[3])
    require(fits, f"the weights {weights} do not fit {groups} groups of the channels of {x}")
    sized = reshape(x, [*x.shape[:3], groups * weights.shape[3]])  # CONV_2D finds the groups from fixed sizes
    return replace(call, tensors=call.tensors | {"x": replace(call.tensors["x"], value=sized)}).convert()


def transpose_conv(call: Call) -> list[Value]:
    x, weights, options = call["x"], call["weights"], call.options
    require_rank(x, 4)
    require_rank(weights, 4, "the weights")
    if "shape" in call.tensors:
        require_shape(call["shape"], [4], "the output shape")
        sizes = call["shape"].ints()[2:] if options["nchw"] else call["shape"].ints()[1:3]
    else:
        pads = options["pad_top"] + options["pad_bottom"], options["pad_left"] + options["pad_right"]
        axes = zip(x.shape[1:3], (options["stride_h"], options["stride_w"]), weights.shape[1:3], pads)
        sizes = [(size - 1) * stride + kernel - padding for size, stride, kernel, padding in axes]
    require(dims.all_of(*(size > 0 for size in sizes)), "the output's height and width must be positive")
    return call.having(shape=vector([x.shape[0], *sizes, weights.shape[0]])).convert()


def instance_norm(call: Call) -> list[Value]:
    require_rank(call["x"], 4)
    return [Standardize((1, 2), call.options["epsilon"])(call["x"]) * call.options["gamma"] + call.options["beta"]]


def lsh_projection(call: Call) -> list[Value]:
    """Type 3 is TFLite's sparse type, with a range of its own for each hash function."""
    if call.options["type"] != 3:
        return call.convert()
    (buckets,) = call.convert(type=SPARSE)
    return [cast(cast(buckets, "int64") + arange(buckets.size) * 2 ** int(call["seeds"].shape[1]), "int32")]


def multinomial(call: Call) -> list[Value]:
    """Classes whose logits are not finite are never drawn. Two seeds of 0 ask for new ones in each run."""
    require_shape(call["seeds"], [2], "the seeds")
    require_type(call["logits"], FLOATS)
    given, logits = cast(cast(call["seeds"], "int64"), "uint64"), cast(call["logits"], "float32")
    (seeds,) = branch(reduce("max", given, [0]) > 0, lambda: [given], lambda: [FreshSeeds()()])
    sampler = Multinomial("int32", with_replacement=True, log_probs=True)
    return [sampler.draw(seeds, where(IsFinite()(logits), logits, float("-inf")), call["samples"])]


def batch_norm(call: Call) -> list[Value]:
    x, layout, epsilon = call["x"], call.text("format"), call.options["epsilon"]
    require_rank(x, 4)
    require_type(x, FLOATS)
    if layout not in ("NHWC", "NCHW"):
        raise ModelError(f"the format must be NHWC or NCHW, not {layout!r}")
    axis = layout.index("C")

    def per_channel(name: str) -> Value:
        require(name in call.tensors and dims.equal(call[name].size, x.shape[axis]), f"needs a {name} for each channel")
        return along_axis(call[name], axis, 4)

    if call.options["is_training"]:
        standard = Standardize(tuple(i for i in range(4) if i != axis), epsilon)(x)
    else:
        standard = (x - per_channel("mean")) / Sqrt()(per_channel("variance") + epsilon)
    return [standard * per_channel("scale") + per_channel("offset")]


def matrix_band_part(call: Call) -> list[Value]:
    x = call["x"]
    require(x.rank >= 2, f"the input must have at least 2 axes, but is {x}")
    rows, columns = x.shape[-2:]
    lower, upper = (single_int(call[name], name) for name in ("lower", "upper"))
    offsets = diagonal_numbers(rows, columns)
    inside = (offsets >= -dims.select(lower < 0, rows, lower)) & (offsets <= dims.select(upper < 0, columns, upper))
    return [where(inside, x, 0)]


def einsum(call: Call) -> list[Value]:
    return [Einsum(call.text("equation"))(*(x.value for x in call.listed))]


def stateless_random_uniform(call: Call) -> list[Value]:
    """TensorFlow's numbers: one block of Philox scrambles the key into the seeds of the real stream."""
    require(call["key"].size == 2, f"the key must be two integers, but is {call['key']}")
    first, second = split(cast(cast(reshape(call["key"], [2]), "uint32"), "uint64"), 0, [1, 1])
    block = Philox()(concat([constant([_SCRAMBLING_KEY], "uint64"), second, first]), vector(4))
    low, high = (cast(narrow(block, 0, start, 2, 2), "uint64") for start in (0, 1))
    dtype = call.outputs[0].dtype
    require(dtype in FLOATS, "the output must hold floats")
    bounds = constant(0, dtype), constant(1, dtype)
    return [RandomUniform(dtype).draw(high * 2**32 + low, vector(sizes_in(call["shape"])), *bounds)]
