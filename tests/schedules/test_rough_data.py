"""Every template for convolutions and products, on data that normal noise is no stand-in for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.graph import constant
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.movement import concat
from opsetc.relay_ops.core.transcendental import Tanh
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import CPU_TARGETS, HOST, assert_close, check, model_of, noise
from support.layers import candidate_modules, windows
from support.rough_data import (
    BOUNDS,
    assert_local,
    check_algorithm,
    check_all_data,
    convolution,
    convolved,
    input_shape,
    rough_inputs,
    weights_for,
)

targets = st.sampled_from(CPU_TARGETS)
precisions = pytest.mark.parametrize("precision", ["f32", "fast"])
SAME = [Window(24, 3, before=1, after=1)] * 2


def default_module(axes, weights, precision="f32"):
    example = np.zeros(input_shape(axes, weights), "float32")
    return opsetc.compile(model_of(convolution(axes, weights), example), precision=precision)


@settings(max_examples=16)
@given(
    windows(kernels=(3, 4, 5, 7), plain=True),
    st.sampled_from([(9, 21, 1), (17, 16, 2), (40, 1, 1), (64, 48, 1)]),
    st.booleans(),
    targets,
)
def test_winograd(axes, sizes, is_dynamic, target):
    axes[-1] = Window(axes[-1].size + 14, axes[-1].kernel, min(axes[-1].stride, 2), axes[-1].dilation, axes[-1].before)
    check_algorithm("winograd", axes, weights_for(axes, *sizes), is_dynamic, target=target)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("tile", [2, 4, 6])
def test_winograd_tiles_with_masked_taps(tile, stages):
    weights = weights_for(SAME, 32, 32)
    weights[..., 2, :] = weights[:, :, 16:, 1, 1:] = 0
    check_algorithm("winograd", SAME, weights, where={"height": tile, "width": tile, "stages": stages})


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_winograd_with_weights_transformed_in_cache(target):
    axes = [Window(7, 3, before=1, after=1)] * 2
    check_algorithm("winograd_in_cache", axes, weights_for(axes, 192, 168), target=target)


def test_winograd_on_joined_inputs():
    weights, halves = weights_for(SAME, 39, 24), (noise(2, 24, 24, 32), noise(2, 24, 24, 7))
    model = model_of(lambda *parts: convolution(SAME, weights)(concat(parts, -1)), *halves)
    (module,) = candidate_modules(model, "winograd")
    for name, x in rough_inputs(input_shape(SAME, weights)):
        assert_local(module.run(np.split(x, [32], -1))["out0"], x, weights, SAME, label=name)


@settings(max_examples=8)
@given(windows(ranks=(1, 2), kernels=(1, 3)), st.sampled_from([16, 33, 130, 300]), st.booleans(), targets)
def test_int16_blocks(axes, channels, is_dynamic, target):
    check_algorithm("int16", axes, weights_for(axes, channels, 70), is_dynamic, "fast", target=target)


@settings(max_examples=6)
@given(windows(), st.sampled_from([(1, 5, 1), (3, 32, 1), (37, 21, 2)]), st.booleans(), targets)
def test_direct(axes, sizes, is_dynamic, target):
    check_algorithm("direct", axes, weights_for(axes, *sizes), is_dynamic, target=target)


@pytest.mark.skipif(HOST.lanes < 8, reason="skipping zeros needs AVX2")
@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
@pytest.mark.parametrize("axes", [[Window(9, 1), Window(15, 1)], [Window(9, 3, 2, 1, 1, 1), Window(15, 2, 1, 3, 2)]])
def test_zero_skipping(axes, target):
    weights = weights_for(axes, 96, 384).astype("float16" if target == "host" else "float32").astype("float32")
    model = model_of(lambda x: convolution(axes, weights)(Relu()(x)), noise(*input_shape(axes, weights)))
    (module,) = candidate_modules(model, "sparse", target)
    check_all_data(module, axes, weights, change=lambda x: np.maximum(x, 0))


@pytest.mark.parametrize("target", [name for name in CPU_TARGETS if name.startswith("x86")])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_narrow_sums_never_saturate(dtype, target):
    axes, rng = [Window(11, 3, before=1, after=1)] * 2, np.random.default_rng(0)
    x, weights = rng.choice([np.iinfo(dtype).max] * 9 + [3], (1, 11, 11, 22)), rng.integers(-64, 65, (1, 35, 22, 3, 3))
    weights[:, 0], weights[:, 1], weights[:, 2, ::2], weights[:, 2, 1::2] = 64, -64, -128, 0

    def model():
        return model_of(lambda x: convolve_integers(x, constant(weights.astype("int8")), axes, 5), x.astype(dtype))

    (module,) = candidate_modules(model(), "narrow_sums", target)
    np.testing.assert_array_equal(module.run([x.astype(dtype)])["out0"], convolved(x - 5, weights, axes))
    weights[0, 0, 7, 1, 1] = 65
    with pytest.raises(AssertionError, match="has no setting"):
        next(candidate_modules(model(), "narrow_sums", target))


# These take what the cost model chooses, so `--opsetc-target` brings them to every target.
LAYERS = {
    "3x3": (SAME, 64, 64, 1),
    "strided": ([Window(41, 3, 2, 1, 1, 1)] * 2, 32, 48, 1),
    "causal": ([Window(200, 5, 1, 2, 8, 0)], 48, 48, 1),
    "3-D": ([Window(4, 3, before=1, after=1), *[Window(12, 3, before=1, after=1)] * 2], 16, 32, 1),
    "grouped": (SAME, 16, 16, 3),
    "small groups": (SAME, 4, 4, 8),
    "uneven groups": (SAME, 3, 2, 7),
    "depthwise": (SAME, 1, 1, 24),
    "pointwise": ([Window(96, 1)], 256, 256, 1),
}


@precisions
@pytest.mark.parametrize("kind", LAYERS)
def test_default_choices(kind, precision):
    axes, *sizes = LAYERS[kind]
    weights = weights_for(axes, *sizes)
    check_all_data(default_module(axes, weights, precision), axes, weights, precision)


@precisions
@pytest.mark.parametrize("kind", ["3x3", "pointwise"])
@pytest.mark.parametrize("scaled", ["one input", "all inputs", "one output up", "one output down", "all outputs"])
def test_units_cost_no_result_its_accuracy(kind, scaled, precision):
    axes, channels, columns, _ = LAYERS[kind]
    rng, inputs, outputs = np.random.default_rng(0), np.ones(channels, "float32"), np.ones(columns, "float32")
    factors = inputs if "input" in scaled else outputs
    factors[:] = 10 ** rng.uniform(-6, 6, len(factors)) if "all" in scaled else 1
    factors[5] = 1e-4 if "down" in scaled else 1e4
    weights = weights_for(axes, channels, columns) * np.outer(outputs, 1 / inputs).reshape(
        columns, -1, *[1] * len(axes)
    )
    module, x = default_module(axes, weights, precision), noise(*input_shape(axes, weights)) * inputs
    want = convolved(x, weights, axes).reshape(-1, columns)
    errors = np.abs(module.run([x])["out0"].reshape(want.shape) - want).max(0) / np.abs(want).max(0)
    assert errors.max() <= BOUNDS[precision]
    for name, rough in rough_inputs(x.shape):
        if name not in ("no data", "tiny", "huge"):  # in these units they would leave the range of f32
            assert_local(module.run([rough * inputs])["out0"], rough * inputs, weights, axes, precision, name)


@precisions
def test_a_loud_pixel_before_a_saturating_function(precision):
    weights, x = weights_for(SAME, 32, 32), noise(2, 24, 24, 32)
    x[0, 7, 7, 3] = x[1, 12, 13, 9] = 65535
    module = opsetc.compile(model_of(lambda x: Tanh()(convolution(SAME, weights)(x)), x), precision=precision)
    assert_close(module.run([x])["out0"], np.tanh(convolved(x, weights, SAME)).astype("float32"), precision)


@precisions
@pytest.mark.parametrize("whole_outputs", [1, 32])
def test_whole_numbers_count_exactly(whole_outputs, precision):
    weights, x = weights_for(SAME, 32, 32), np.random.default_rng(0).integers(0, 5000, (2, 24, 24, 32))
    weights[:, -whole_outputs:] = noise(whole_outputs, 32, 3, 3, dtype="int32")
    got = default_module(SAME, weights, precision).run([x.astype("float32")])["out0"]
    np.testing.assert_array_equal(got[..., -whole_outputs:], convolved(x, weights, SAME)[..., -whole_outputs:])


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(("rows", "depth"), [(1, 200_003), (7, 65_536)])
def test_long_products_do_not_drift(rows, depth, is_constant):
    x, weights = np.full((rows, depth), 0.1, "float32"), np.tile(np.linspace(0.3, 1, 18, dtype="float32"), (depth, 1))
    x[-1, 77] = np.inf if rows > 1 else 0.1
    arrays, shapes = ([x], None) if is_constant else ([x, weights], {0: [rows, "k"], 1: ["k", 18]})
    module = opsetc.compile(model_of(lambda x, w=weights: MatMul()(x, w), *arrays, shapes=shapes))
    np.testing.assert_allclose(module.run(arrays)["out0"], x.astype("float64") @ weights, rtol=4e-6)


@pytest.mark.parametrize("is_rectified", [False, True])
@pytest.mark.parametrize("depth", [1600, 2304, 4608])
def test_one_loud_term_does_not_swallow_the_others(depth, is_rectified):
    axes, weights, x = [Window(40, 1)], np.full((1, 256, depth, 1), 0.5, "float32"), np.full((1, 40, depth), 0.99, "f")
    x[..., 0] = 2**24
    model = model_of(lambda x: convolution(axes, weights)(Relu()(x) if is_rectified else x), x)
    assert_local(opsetc.compile(model).run([x])["out0"], x, weights, axes)


@pytest.mark.parametrize("precision", ["f32", "fast"])
@pytest.mark.parametrize("depth", [40, 1700])
def test_a_dynamic_batch_of_few_rows_or_many(depth, precision):
    weights = weights_for([Window(1, 1)], depth, 100)
    model = model_of(lambda x: MatMul()(x, weights[0, :, :, 0].T.copy()), noise(1, depth), shapes={0: ["n", depth]})
    module = opsetc.compile(model, precision=precision)
    for rows in (1, 3, 4, 70):
        for name, x in rough_inputs((1, rows, depth)):
            assert_local(module.run([x[0]])["out0"][None], x, weights, [Window(rows, 1)], precision, name)


def test_a_long_filter_does_not_drift():
    axes, weights = [Window(30_020, 30_000)], np.full((1, 2, 1, 30_000), 0.3, "float32")
    got = default_module(axes, weights).run([np.full((2, 30_020, 1), 0.1, "float32")])["out0"]
    np.testing.assert_allclose(got, 900, rtol=4e-6)


@pytest.mark.parametrize("shapes", [None, {1: [1, 8, "n"], 2: [1, "n", 8]}])
def test_attention_over_many_keys_does_not_drift(shapes):
    arrays = noise(1, 3, 8), np.zeros((1, 8, 100_000), "float32"), np.full((1, 100_000, 8), 0.1, "float32")
    got = opsetc.compile(model_of(Attention(1.0), *arrays, shapes=shapes)).run(arrays)["out0"]
    np.testing.assert_allclose(got, 0.1, rtol=4e-6)


@pytest.mark.parametrize("mask", [-np.inf, -3.4e38])
def test_masked_tokens_and_other_samples_do_not_reach_attention(mask):
    queries, keys, values, bias = (
        noise(2, 30, 16),
        noise(2, 16, 40),
        noise(2, 40, 16, seed=1),
        np.zeros((1, 1, 40), "f"),
    )
    want = opsetc.interpret(model_of(Attention(0.25), queries, keys[..., :33], values[:, :33]), [
        queries, keys[..., :33], values[:, :33]
    ])["out0"]  # fmt: skip
    bias[..., 33:], keys[..., 33:], values[:, 33:], queries[1], queries[0, 29] = mask, 1e20, 1e30, np.nan, np.inf
    arrays = queries, keys, values, bias
    got = opsetc.compile(model_of(Attention(0.25), *arrays)).run(arrays)["out0"]
    assert_close(got[0, :29], want[0, :29])


def test_layers_of_one_shape_share_kernels_only_if_their_weights_allow():
    x, axes = np.full((1, 40, 40, 8), 255, "uint8"), [Window(40, 25)] * 2
    small, large = (np.full((8, 1, 1, 25, 25), n, "int8") for n in (1, 127))
    for order in ((small, large), (large, small)):
        want = [np.full((1, 16, 16, 8), 255 * 625 * int(w.flat[0]), "int32") for w in order]
        check(lambda x: [convolve_integers(x, constant(w), axes, 0) for w in order], x, want=want)  # noqa: B023

    x, trained, whole = (
        noise(1, 24, 24, 32, dtype="int32") * 999,
        weights_for(SAME, 32, 32),
        np.ones((1, 32, 32, 3, 3), "f"),
    )
    for order in ([trained, whole, trained * 2], [whole, trained]):
        model = model_of(lambda x: [convolution(SAME, w)(x) for w in order], x.astype("float32"))  # noqa: B023
        results = opsetc.compile(model).run([x.astype("float32")]).values()
        np.testing.assert_array_equal(next(y for y, w in zip(results, order) if w is whole), convolved(x, whole, SAME))
