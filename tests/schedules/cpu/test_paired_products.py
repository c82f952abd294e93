"""Paired products, whose sums pass through terms far larger than the result."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.movement import concat
from opsetc.relay_ops.core.windows import Window
from opsetc.schedules.cpu.paired import FEWEST_ROWS
from opsetc.targets import cpus, resolve_target
from support import HOST, assert_close, model_of, noise
from support.layers import candidate_modules, windows
from support.rough_data import assert_local, check_algorithm, convolution, input_shape, rough_inputs, weights_for

# Their code runs on any CPU with the same instructions.
TARGETS = [name for name in ("znver3", "znver5") if set(resolve_target(name).features) <= set(HOST.features)]
pytestmark = pytest.mark.skipif(not TARGETS, reason="paired products need AVX2")
targets = st.sampled_from(TARGETS)
ROWS = [Window(60, 1)]


@pytest.fixture(autouse=True)
def pairs_with_avx2(monkeypatch):
    """Pairing does not pay on Zen 3, but this lets a machine with only AVX2 run its kernels."""
    monkeypatch.setitem(cpus.LEVELS, "znver3", replace(resolve_target("znver3"), spare_adders=True))
    resolve_target.cache_clear()
    yield
    resolve_target.cache_clear()


def algorithms_of(module):
    return [kernel.get("algorithm") for kernel in module.description["kernels"] if "parameters" in kernel]


def default_module(weights, target="znver5"):
    return opsetc.compile(model_of(convolution(ROWS, weights), noise(*input_shape(ROWS, weights))), target)


@settings(max_examples=10)
@given(windows(kernels=(1, 2, 3)), st.sampled_from([(16, 5, 1), (17, 70, 2), (26, 48, 1)]), st.booleans(), targets)
def test_any_window(axes, sizes, is_dynamic, target):
    weights = weights_for(axes, *sizes)
    assume(is_dynamic or input_shape(axes, weights)[0] * math.prod(axis.count for axis in axes) >= FEWEST_ROWS)
    check_algorithm("paired", axes, weights, is_dynamic, target=target)


def test_layers_of_few_rows_stay_plain():
    few, enough, weights = [Window(3, 1)], [Window(4, 1)], weights_for(ROWS, 16, 5)  # of two images each
    check_algorithm("paired", enough, weights, target=TARGETS[0])
    check_algorithm("direct", few, weights, target=TARGETS[0])
    with pytest.raises(AssertionError, match="has no setting"):
        check_algorithm("paired", few, weights, target=TARGETS[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("axes", "sizes", "dtype"),
    [
        ([Window(21, 7, 2)] * 2, (3, 40), "float32"),
        (ROWS, (1000, 50), "float32"),
        (ROWS, (1024, 200), "float16"),
        ([Window(9, 3, before=1, after=1)] * 2, (32, 50), "float16"),
    ],
    ids=["thin", "chunks", "unpacked by each task", "unpacked once"],
)
def test_each_form_of_the_operands(axes, sizes, dtype, target):
    check_algorithm("paired", axes, weights_for(axes, *sizes).astype(dtype).astype("float32"), target=target)


def test_joined_inputs():
    axes = [Window(9, 3, before=1)] * 2
    weights, halves = weights_for(axes, 39, 24), (noise(2, 9, 9, 32), noise(2, 9, 9, 7))
    model = model_of(lambda *parts: convolution(axes, weights)(concat(parts, -1)), *halves)
    (module,) = candidate_modules(model, "paired", TARGETS[-1])
    for name, x in rough_inputs(input_shape(axes, weights)):
        assert_local(module.run(np.split(x, [32], -1))["out0"], x, weights, axes, label=name)


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("depth", [761, 8192])
def test_the_worst_rows(depth, is_positive):
    """A row has one or two inputs, and the rows between them try every distance at which two could be paired."""
    axes, weights = [Window(300, 1)], weights_for(ROWS, depth, 48)
    weights = np.float32(0.3) + 0 * weights if is_positive else weights
    x = np.zeros((1, 300, depth), "float32")
    x[0, :, 0], x[0, range(300), range(300)] = 0.7, 0.7
    for module in candidate_modules(model_of(convolution(axes, weights), x), "paired", TARGETS[-1], count=2):
        assert_local(module.run([x])["out0"], x, weights, axes)


def test_dead_channels_and_outputs():
    weights = weights_for(ROWS, 256, 256)
    weights[:, 3], weights[:, :, 7] = 0, 0
    weights[:, 40:44] *= 1e-38
    weights[:, :, 50:54] *= 1e-30
    assert algorithms_of(default_module(weights)) == ["paired"]
    model = model_of(convolution(ROWS, weights), noise(*input_shape(ROWS, weights)))
    (module,) = candidate_modules(model, "paired", TARGETS[-1])
    for name, x in rough_inputs(input_shape(ROWS, weights)):
        got = module.run([x])["out0"]
        assert_local(got, x, weights, ROWS, label=name)
        assert not got[np.isfinite(x).all(-1), 3].any()


@pytest.mark.parametrize("kind", ["filter bank", "tails", "blocks", "whole numbers", "infinite"])
def test_weights_that_must_stay_plain(kind):
    distance, dense = np.subtract.outer(np.arange(256), np.arange(256)), noise(256, 256)
    matrix = {
        "filter bank": np.maximum(1 - abs(distance) / 3.3, 0),
        "tails": 0.7 * np.exp(-abs(distance) / 3),
        "blocks": dense * np.kron(np.eye(2), np.ones((128, 128))),
        "whole numbers": np.rint(9 * dense),
        "infinite": np.where(distance == 255, np.inf, dense),
    }[kind]
    assert algorithms_of(default_module(matrix.astype("float32")[None, :, :, None])) == ["direct"]


@pytest.mark.parametrize(
    ("target", "algorithm"), [("icelake-server", "direct"), ("znver2", "direct"), ("znver5", "paired")]
)
def test_only_zens_with_32_registers_pair(target, algorithm):
    assert algorithms_of(default_module(weights_for(ROWS, 256, 256), target)) == [algorithm]


@pytest.mark.skipif("znver5" not in TARGETS, reason="needs VNNI")
@settings(max_examples=5)
@given(st.sampled_from([16, 33, 130, 300]), st.integers(1, 2), st.booleans())
def test_blocks_of_i16(channels, stride, is_dynamic):
    axes = [Window(9, 1, stride)] * 2
    check_algorithm("paired_int16", axes, weights_for(axes, channels, 70), is_dynamic, "fast", target="znver5")


@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_in_a_chain_of_layers(precision):
    pointwise, same = [Window(40, 1)] * 2, [Window(40, 3, before=1, after=1)] * 2
    first, middle = weights_for(pointwise, 96, 288), weights_for(same, 1, 1, 288)
    last, x = weights_for(pointwise, 288, 192), noise(1, 40, 40, 96)

    def build(x):
        return convolution(pointwise, last)(convolution(same, middle)(Relu()(convolution(pointwise, first)(x))))

    module = opsetc.compile(model := model_of(build, x), TARGETS[-1], precision=precision)
    left_out = [] if TARGETS[-1] == "znver5" else ["paired" if precision == "f32" else "int16"]  # Zen 3 joins only two
    assert algorithms_of(module) == ["bands", *left_out]
    assert_close(module.run([x])["out0"], opsetc.interpret(model, [x])["out0"], precision)
