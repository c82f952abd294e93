"""Stacks along the last axis, and the shuffles of channels that become them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsetc.graph import constant
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.movement import concat, narrow, stack, transpose
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.windows import Window, channels_first, channels_last
from support import CPU_TARGETS, check, noise


@settings(max_examples=10)
@given(
    st.integers(2, 4),
    st.sampled_from([(3, 29), (2, 5, 1), (4100,), (2, 7), (3, 0), (70, 64)]),
    st.sampled_from(["float32", "uint8", "int64"]),
    st.booleans(),
    st.sampled_from(CPU_TARGETS),
)
def test_stacks(count, shape, dtype, is_dynamic, target):
    arrays = [noise(*shape, dtype=dtype, seed=i) for i in range(count)]
    shapes = dict.fromkeys(range(count), (*shape[:-1], "length")) if is_dynamic else None
    check(lambda *parts: stack(parts, -1), *arrays, want=np.stack(arrays, -1), shapes=shapes, target=target)


def pointwise(x, weights):
    axes = [Window(size, 1) for size in x.shape[2:]]
    return channels_first(convolve(channels_last(x), constant(weights[None, ..., None, None]), axes))


@pytest.mark.parametrize(("groups", "size", "cut"), [(2, 29, 30), (2, 29, 29), (3, 20, 12), (5, 9, 15)])
@pytest.mark.parametrize("is_joined", [True, False])
def test_shuffled_channels_stay_last(groups, size, cut, is_joined):
    x, weights, channels = noise(2, 6, 5, 7), noise(groups, size, 6), groups * size
    readers = noise(9, cut), noise(9, channels - cut)

    def build(x):
        x = transpose(x, [0, 3, 1, 2])
        y = concat([pointwise(x, w) for w in weights], 1) if is_joined else pointwise(x, weights.reshape(-1, 6))
        y = reshape(transpose(reshape(y, [2, groups, size, 5, 7]), [0, 2, 1, 3, 4]), [2, channels, 5, 7])
        halves = narrow(y, 1, 0, cut), narrow(y, 1, cut, channels - cut)
        return transpose(pointwise(halves[0], readers[0]) * pointwise(halves[1], readers[1]), [0, 2, 3, 1])

    x = x.transpose(0, 2, 3, 1).copy()
    shuffled = x @ weights.swapaxes(0, 1).reshape(-1, 6).T
    module = check(build, x, want=(shuffled[..., :cut] @ readers[0].T) * (shuffled[..., cut:] @ readers[1].T))
    kernels = module.description["kernels"]
    assert all("[2,5,7," in kernel["output"] for kernel in kernels)
    if is_joined and groups < 5 and cut % groups == 0:
        assert [kernel["op"] for kernel in kernels if kernel["op"] != "Conv"] == ["Concat"] * 2
