"""Each rewrite must happen where it is valid, and leave the results as the interpreter has them."""

from collections import Counter

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import opsetc
from opsetc import opset12 as ops
from support import assert_close, noise, optimised
from support.small_networks import IMAGE, conv, f32, transformer_layer


def compiled(build, *arrays):
    """The ops that are left after the passes, and the kernels, for a model that agrees with the interpreter."""
    parameters = [ops.parameter(x.shape, x.dtype) for x in arrays]
    results = build(*parameters)
    model = opsetc.Model(results if isinstance(results, list) else [results], parameters)
    module = opsetc.compile(model, threads=2)
    for got, want in zip(
        module.run(list(arrays)).values(), opsetc.interpret(model, list(arrays)).values(), strict=True
    ):
        assert_close(got, want)
    return Counter(node.op.name for node in optimised(model).nodes), module.description["kernels"]


def depthwise(x, kernel, stride=1):
    pads = [kernel // 2] * 2
    return ops.group_convolution(
        x, noise(x.get_output_shape(0)[1], 1, 1, kernel, kernel), [stride] * 2, pads, pads, [1, 1]
    )


def test_one_layout_holds_across_the_graph():
    def build(x):
        a = ops.relu(conv(x, 16, 3))
        gate = ops.sigmoid(conv(ops.reduce_mean(a, [2, 3], True), 16))
        joined = ops.concat([a * gate, ops.pad(conv(a, 8, 3, pad=0), [0, 0, 1, 1], [0, 0, 1, 1], "reflect")], 1)
        return conv(ops.softmax(ops.slice(joined, [1], [9], [2], [2]), 1), 9)

    assert compiled(build, IMAGE)[0]["Transpose"] == 2


def test_batch_norm_bias_activation_and_residual_share_the_kernel():
    def build(x):
        first = conv(x, 16)
        statistics = [noise(16, seed=i) for i in range(3)]
        return ops.relu(
            ops.batch_norm_inference(conv(first, 16, 3), *statistics, abs(noise(16)), 1e-3) * f32(2) + first
        )

    counts, kernels = compiled(build, IMAGE)
    assert (counts["Multiply"], counts["Add"], [x["op"] for x in kernels].count("Conv"), len(kernels)) == (0, 2, 2, 4)


def test_scales_that_must_not_fold():
    compiled(lambda x: conv(x, 1) * noise(1, 5, 1, 1), IMAGE)
    compiled(lambda x: conv(x, 10) * noise(10), IMAGE)
    compiled(lambda x: conv(x, 4) * np.array([np.inf, 0, np.nan, 1], "float32").reshape(4, 1, 1), IMAGE)
    assert compiled(lambda x: [shared := conv(x, 4), shared * f32(3)], IMAGE)[0]["Conv"] == 1


@pytest.mark.parametrize(("fill", "before", "is_left"), [(0, 1, 0), (2, 1, 1), (0, -1, 1)])
def test_only_zero_pads_fold(fill, before, is_left):
    counts, _ = compiled(
        lambda x: conv(ops.pad(x, [0, 0, before, 0], [0, 0, 0, 2], "constant", f32(fill)), 8, 3), IMAGE
    )
    assert counts["ConstantPad"] == is_left


def test_adjacent_linear_layers_merge_when_that_is_cheaper():
    assert compiled(lambda x: conv(conv(x, 40, 3) + noise(40, 1, 1), 8), IMAGE)[0]["Conv"] == 1
    assert compiled(lambda x: conv(conv(x, 2), 40), IMAGE)[0]["Conv"] == 2


@pytest.mark.parametrize("signs", ["mixed", "positive", "partly positive"])
def test_merged_layers_treat_an_infinity_as_the_two_did(signs):
    x, first, second = noise(5, 12), noise(12, 40), noise(40, 3)  # a shallower product may be written out
    x[1, 0], x[2, 3] = np.inf, -np.inf
    if signs != "mixed":
        first, second = (
            np.abs(first),
            np.where(np.arange(3) < (3 if signs == "positive" else 1), np.abs(second), second),
        )
    counts, _ = compiled(lambda x: ops.tanh(ops.matmul(ops.matmul(x, first, False, False), second, False, False)), x)
    assert counts["BatchMatMul"] == 1 + (signs == "partly positive")


@pytest.mark.parametrize(("weight", "loudness"), [(1e-24, 1e36), (1e24, 1e-36)])
def test_weights_are_not_folded_out_of_the_range_of_f32(weight, loudness):
    def build(x):
        wide, same = (ops.matmul(x, noise(4, n) * f32(weight), False, False) for n in (40, 4))
        merged = ops.matmul(wide, noise(40, 3) * f32(weight), False, False)
        return [ops.relu(y) * f32(1e12 if weight < 1 else 1) for y in (merged, same * f32(weight))]

    compiled(build, noise(5, 4) * f32(loudness))


@pytest.mark.parametrize("side", [3, 5, 7])
def test_a_box_filter_counts_before_it_divides(side):
    def build(x):
        total = ops.convolution(x, np.ones((2, 3, side, side), "float32"), [1, 1], [0, 0], [0, 0], [1, 1])
        return ops.equal(total / f32(3 * side**2), f32(1))

    compiled(build, np.ones((1, 3, 9, 9), "float32"))


def test_a_bias_that_rounds_is_not_cancelled():
    compiled(lambda x: (conv(x, 8) + f32(12582912)) - f32(12582912), IMAGE)


def test_a_sum_moved_ahead_of_a_layer_does_not_overflow():
    x = IMAGE.copy()
    x[0, 3, 2, :5] = -3.4e38
    weights = noise(16, 12, 1, 1) / 100
    compiled(lambda x: ops.reduce_sum(ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1]), [2, 3]), x)


def test_a_pointwise_layer_moves_ahead_of_upsampling():
    def build(x):
        return conv(
            ops.interpolate(ops.relu(conv(x, 8)), np.array([2, 3], "float32"), "nearest", "scales", axes=[2, 3]), 20
        )

    assert [x["output"] for x in compiled(build, IMAGE)[1] if x["op"] == "Conv"][-1] == "f32[2,10,10,20]"


def test_a_pyramid_level_with_excitation_is_written_once():
    def build(x, coarse):
        wide = conv(ops.relu(conv(x, 6)), 24) + noise(24, 1, 1)
        gate = ops.sigmoid(conv(ops.reduce_mean(wide, [2, 3], True), 24))
        upsampled = ops.interpolate(conv(coarse, 24), np.array([2, 2], "float32"), "nearest", "scales", axes=[2, 3])
        return conv(ops.relu(wide * gate + upsampled), 8)

    _, kernels = compiled(build, IMAGE, noise(2, 12, 5, 5))
    assert [x["output"] for x in kernels].count("f32[2,10,10,24]") == 1


def test_positions_that_a_stride_skips_are_not_computed():
    _, kernels = compiled(lambda x: conv(ops.relu(conv(x, 24)), 16, stride=2), IMAGE)
    assert [x["output"] for x in kernels if x["op"] == "Conv"] == ["f32[2,5,5,24]", "f32[2,5,5,16]"]


def test_attention_layer_norm_and_gelu_are_recognised():
    counts, kernels = compiled(transformer_layer, noise(2, 9, 32), noise(2, 1, 1, 9))
    assert (counts["Attention"], counts["Standardize"], counts["Gelu"], counts["Softmax"]) == (1, 1, 1, 0)
    assert "Transpose" not in [x["op"] for x in kernels]


def test_a_classifier_computes_only_its_token():
    _, kernels = compiled(
        lambda x, mask: ops.gather(transformer_layer(x, mask), 3, 1), noise(2, 9, 32), noise(2, 1, 9, 9)
    )
    assert sum(x["op"] == "BatchMatMul" and "9" in x["output"] for x in kernels) == 2  # the keys and the values


@pytest.mark.parametrize(
    ("kernel", "stride", "height", "width", "is_chained"),
    [(3, 1, 61, 49, True), (5, 2, 70, 42, True), (3, 2, 2, 100, False), (3, 2, 2, 12000, False)],
    ids=["large", "strided", "fits the cache whole", "one band would not fit"],
)
def test_inverted_residuals_run_by_bands(kernel, stride, height, width, is_chained):
    def build(x):
        wide = ops.clamp(conv(ops.relu(conv(x, 10, 3)), 72), 0, 6)
        return conv(ops.hswish(depthwise(wide, kernel, stride)), 20)

    _, kernels = compiled(build, noise(2, 3, height, width))
    assert ("bands" in [x.get("algorithm") for x in kernels]) == is_chained


def test_bands_may_have_weights_that_are_widened_when_the_library_loads():
    def build(x):
        weights = ops.convert(ops.constant(noise(64, 128, 1, 1).astype("float16")), "f32")
        return depthwise(ops.relu(ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1])), 3, 2)

    _, kernels = compiled(build, noise(1, 128, 60, 68))
    assert "bands" in [x.get("algorithm") for x in kernels]


def test_quantised_layers_stay_in_eight_bits():
    text = """
    <ir_version: 8, opset_import: ["": 17]>
    net (uint8[1, 16, 9, 9] q) => (uint8[1, 16, 4, 4] y) <float s = {0.05}, float t = {0.4}, uint8 z = {120}> {
        x = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis = 0>(integers, scales)
        c = Conv<pads = [1, 1, 1, 1]>(x, w)
        sum = Add(c, x)
        r = QuantizeLinear(sum, t, z)
        f = DequantizeLinear(r, t, z)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
        y = QuantizeLinear(p, t, z)
    }"""
    proto, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    constants = {"integers": rng.integers(-127, 128, (16, 16, 3, 3), "int8"), "scales": abs(noise(16)) / 500}
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    q = rng.integers(0, 256, (1, 16, 9, 9), "uint8")
    module = opsetc.compile(proto)
    assert np.abs(module.run([q])["y"].astype(int) - opsetc.interpret(proto, [q])["y"]).max() <= 1
    assert [x["op"] for x in module.description["kernels"]] == [
        "Transpose",
        "ConstantPad",
        "IntegerConv",
        "Pool",
        "Transpose",
    ]
    assert all(x["output"].startswith("u8") for x in module.description["kernels"])


@pytest.mark.parametrize(
    ("levels", "low", "high", "is_integer"), [(256, -2.56, 2.54, True), (255, -2, 2, True), (256, -1, 2.3, False)]
)
def test_fake_quantised_layers_run_on_integers(levels, low, high, is_integer):
    def build(x):
        limits = abs(noise(20, 1, 1, 1)) + 1
        weights = ops.fake_quantize(noise(20, 12, 3, 3), -limits, limits, -limits, limits, 255)
        pooled = ops.max_pool(
            ops.fake_quantize(x, *map(f32, (low, high, low, high)), levels), [1, 1], [1, 1], [0, 0], [0, 0], [2, 2]
        )
        return ops.convolution(pooled.output(0), weights, [1, 1], [1, 1], [1, 1], [1, 1])

    assert compiled(build, IMAGE)[0]["IntegerConv"] == is_integer


@pytest.mark.parametrize(("low", "is_integer"), [(0, True), (-128 / 127, True), (-np.arange(12) / 255, False)])
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_layers_take_a_scale_for_each_channel(low, is_integer, multiplier):
    def build(x):
        high = (abs(noise(12)) + 1).reshape(1, 12, 1, 1)
        lows, limits = np.float32(np.reshape(low, (1, -1, 1, 1)) * high), abs(noise(12, multiplier, 1, 1, 1)) + 1
        weights = ops.fake_quantize(noise(12, multiplier, 1, 3, 3), -limits, limits, -limits, limits, 255)
        x = ops.fake_quantize(depthwise(x, 1), lows, high, lows, high, 256)
        return ops.group_convolution(x, weights, [1, 1], [1, 1], [1, 1], [1, 1])

    assert compiled(build, IMAGE)[0]["IntegerConv"] == is_integer


@pytest.mark.parametrize(("other", "is_integer"), [(2.55, True), (2.0, False)])
def test_joined_inputs_with_one_scale_run_on_integers(other, is_integer):
    def build(x):
        parts = [ops.fake_quantize(y, *map(f32, (0, high, 0, high)), 256) for y, high in ((x, 2.55), (-x, other))]
        weights = ops.fake_quantize(noise(20, 24, 1, 1), *map(f32, (-2, 2, -2, 2)), 255)
        return ops.convolution(ops.concat(parts, 1), weights, [1, 1], [0, 0], [0, 0], [1, 1])

    assert compiled(build, IMAGE)[0]["IntegerConv"] == is_integer


def test_normalising_no_rows():
    def normalised(x):
        centred = x - ops.reduce_mean(x, [1], True)
        return centred / ops.sqrt(ops.reduce_mean(centred * centred, [1], True) + 1e-5)

    compiled(normalised, noise(0, 3))
