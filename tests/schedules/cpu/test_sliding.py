"""Sliding windows and their chains, between guard pages, with settings drawn from their whole search spaces."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.compilation import options_for
from opsetc.graph import constant
from opsetc.lowering.build import Build
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.movement import transpose
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.windows import Window
from opsetc.tuning.workloads import find_workloads
from support import CPU_TARGETS, assert_close, check, model_of, noise, optimised
from support.guard_pages import guarded_builds
from support.layers import candidate_modules, check_candidates, layer, windows

targets = st.sampled_from(CPU_TARGETS)
# (inputs of a group, outputs of a group, groups)
FEW_CHANNELS = [(1, 1, 1), (1, 1, 3), (1, 1, 2), (1, 1, 8), (1, 1, 7), (1, 2, 1), (3, 3, 1), (4, 1, 1), (2, 3, 2)]


@pytest.fixture(scope="module", autouse=True)
def _guards(tmp_path_factory):
    with guarded_builds(tmp_path_factory.mktemp("guards")):
        yield


def lengthened(axes, more):
    return [*axes[:-1], replace(axes[-1], size=axes[-1].size + more)]


@settings(max_examples=16)
@given(windows(kernels=(3, 1, 5, 11)), st.sampled_from(FEW_CHANNELS), st.integers(48, 140), st.booleans(), targets)
def test_vectors_of_several_pixels(axes, sizes, more, is_dynamic, target):
    assume(sizes[0] * axes[-1].stride <= 4 * sizes[1] and any(axis.kernel > 1 for axis in axes))
    build, arrays, shapes = layer(lengthened(axes, more), *sizes, batch=2, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="depthwise", target=target, shapes=shapes, seed=more)


@pytest.mark.parametrize("channels", [1, 3, 40])
def test_code_for_long_lines_takes_any_length(channels):
    def build(x):
        return convolve(x, constant(noise(channels, 1, 1, 3, 5)), [Window(x.shape[1], 3, 1, 1, 1, 1), wide(x)])

    def wide(x):
        return Window(x.shape[2], 5, 1, 1, 2, 2)

    model = model_of(build, noise(1, 1, 1, channels), shapes={0: [1, "height", "width", channels]})
    module = opsetc.compile(model, threads=2)
    for size in [(1, 1), (2, 3), (5, 20), (3, 133), (1, 4700)]:
        x = noise(1, *size, channels)
        assert_close(module.run([x]), opsetc.interpret(model, [x]))


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_epilogues_of_several_pixels(target):
    def build(x, of_pixels, of_lines):
        y = convolve(x, constant(noise(3, 1, 1, 3, 3)), [Window(n, 3, before=1, after=1) for n in (5, 47)])
        return transpose(Relu()(y * of_pixels + noise(3)) + of_lines + x, [0, 2, 1, 3])

    module = check(build, noise(2, 5, 47, 3), noise(2, 5, 47, 1), noise(5, 1, 3), target=target)
    assert len(module.description["kernels"]) == 1


@settings(max_examples=12)
@given(windows(ranks=(2,), kernels=(3, 2)), st.sampled_from([3, 19, 150]), st.booleans(), st.integers(0, 99), targets)
def test_tiles_of_several_lines(axes, channels, is_integer, seed, target):
    axes = [replace(axes[0], size=axes[0].size + 4), *lengthened(axes[1:], 20)]
    build, arrays, _ = layer(axes, 1, 1, channels)
    if is_integer:
        weights = constant(noise(channels, 1, 1, *(axis.kernel for axis in axes), dtype="int8") * 14)
        build, arrays = (
            lambda x: convolve_integers(x, weights, axes, 7),
            [(arrays[0] * 99).astype("int64").astype("u1")],
        )
    check_candidates(build, *arrays, algorithm="depthwise", where={"lines": 2}, target=target, seed=seed)


@pytest.mark.parametrize("channels", [1, 3, 20])
def test_what_is_not_finite_stays_in_its_windows_and_channel(channels):
    axes, x = [Window(n, 3, before=1, after=1) for n in (9, 70)], noise(1, 9, 70, channels)
    x[0, 0, 0, 0], x[0, 4, 35, -1], x[0, 8, 68, 0], x[0, 2, 15, 0] = np.nan, np.inf, -np.inf, 1e30
    model = model_of(lambda x: convolve(x, constant(noise(channels, 1, 1, 3, 3)), axes), x)
    want = opsetc.interpret(model, [x])["out0"]
    for module in candidate_modules(model, "depthwise", count=2):
        np.testing.assert_allclose(module.run([x])["out0"], want, rtol=1e-5, atol=1e-5)


# (kind, kernel, stride, dilation, before, after)
stages = st.sampled_from(
    [
        ("pointwise", 1, 1, 1, 0, 0),
        ("depthwise", 3, 1, 1, 1, 1),
        ("depthwise", 3, 2, 1, 0, 1),
        ("depthwise", 5, 1, 1, 4, 0),
        ("depthwise", 3, 1, 2, 2, 2),
        ("depthwise", 2, 3, 1, 0, 0),
        ("max", 3, 2, 1, 1, 1),
    ]
)


@settings(max_examples=12)
@given(st.lists(stages, min_size=2, max_size=4), st.integers(37, 60), st.data(), targets)
def test_chains(stages, height, data, target):
    def build(x):
        for kind, *window in stages:
            axes = [Window(x.shape[1], *window), Window(x.shape[2], window[0], 1, 1, window[0] - 1)]
            shape = (1, 20, 20, 1, 1) if kind == "pointwise" else (20, 1, 1, window[0], window[0])
            x = pool("max", x, axes) if kind == "max" else Relu()(convolve(x, constant(noise(*shape)), axes) + 0.5)
        return x

    x, options = noise(2, height, 19, 20), options_for(target, "f32", 2)
    costs = replace(options.cpu.costs, l2_share_without_spills=0)  # so that even small layers are chained
    model, options = model_of(build, x), replace(options, cpu=replace(options.cpu, costs=costs))
    assume(model.graph.results[0].size != 0)
    graph = optimised(model, options)
    (workload,), _ = find_workloads(graph, options)
    setting = data.draw(st.sampled_from(workload.candidates))
    assert setting["algorithm"] == "bands"
    module = opsetc.Module(Build(model, graph, replace(options, choices={workload.key: setting}), 2))
    assert_close(module.run([x]), opsetc.interpret(model, [x]))
