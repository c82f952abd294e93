"""Random layers, and the check of a template's settings on them."""

import random
from dataclasses import replace

from hypothesis import strategies as st

import opsetc
from opsetc.compilation import options_for
from opsetc.graph import constant
from opsetc.lowering.build import Build
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.windows import Window
from opsetc.tuning.workloads import find_workloads
from support import assert_close, model_of, noise, optimised


def candidate_modules(model, algorithm, target="host", precision="f32", count=1, seed=0, where=None):
    """A model of one layer, compiled with settings of that algorithm which are drawn from its whole search space."""
    options = options_for(target, precision, 2)
    graph = optimised(model, options)
    (workload,), _ = find_workloads(graph, options)
    wanted = {"algorithm": algorithm, **(where or {})}
    space = [setting for setting in workload.candidates if all(setting.get(name, 0) == x for name, x in wanted.items())]
    assert space, f"{workload.key} has no setting with {wanted}"
    for setting in random.Random(seed).sample(space, min(count, len(space))):
        module = opsetc.Module(Build(model, graph, replace(options, choices={workload.key: setting}), 2))
        assert [x["parameters"] for x in module.description["kernels"] if "parameters" in x] == [setting]
        yield module


def check_candidates(build, *arrays, algorithm, shapes=None, precision="f32", **options):
    """Such settings must match the interpreter."""
    model = model_of(build, *arrays, shapes=shapes)
    want = opsetc.interpret(model, arrays)["out0"]
    for module in candidate_modules(model, algorithm, precision=precision, **options):
        assert_close(module.run(arrays)["out0"], want, precision)


@st.composite
def windows(draw, ranks=(1, 2, 3), kernels=(1, 2, 3, 5, 7), plain=False):
    axes = []
    rank = draw(st.sampled_from(ranks))
    for _ in range(rank):
        kernel = draw(st.sampled_from(kernels[:3] if rank == 3 else kernels))
        stride, dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2), (3, 1)] + [(2, 2)] * (not plain)))
        before, after = draw(st.tuples(st.integers(0, kernel), st.integers(0, kernel)))
        size = (kernel - 1) * dilation + draw(st.integers(1, [70, 19, 6][rank - 1]))
        axes.append(Window(size, kernel, stride, dilation, before, after))
    return axes


def layer(axes, channels, columns, groups=1, batch=1, is_dynamic=False):
    """A convolution with a bias, a residual and a ReLU: (build, arrays, shapes)."""
    x = noise(batch, *(axis.size for axis in axes), groups * channels)
    weights = noise(groups, columns, channels, *(axis.kernel for axis in axes))
    residual = noise(batch, *(axis.count for axis in axes), groups * columns, seed=1)
    shapes = {0: ["n", *(f"s{i}" for i in range(len(axes))), groups * channels]} if is_dynamic else None

    def build(x, residual):
        fitted = [Window(size, w.kernel, w.stride, w.dilation, w.before, w.after) for size, w in zip(x.shape[1:], axes)]
        return Relu()(convolve(x, constant(weights), fitted) + noise(groups * columns) + residual)

    return build, (x, residual), shapes
