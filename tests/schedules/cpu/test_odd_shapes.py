"""The templates for few channels, few rows and large windows, against NumPy, on every instruction set."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsetc.graph import constant
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.windows import Window, channels_first, channels_last
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.padding import Pad
from support import CPU_TARGETS, check, noise
from support.layers import windows

targets = st.sampled_from([*CPU_TARGETS, *["aarch64"] * bool(shutil.which("qemu-aarch64"))])


def pools(x, axes):
    fitted = [Window(n, w.kernel, w.stride, w.dilation, w.before, w.after) for n, w in zip(x.shape[1:], axes)]
    return [pool("max", x, fitted), pool("sum", x, fitted)]


@given(windows(kernels=(1, 2, 5, 9, 38)), st.sampled_from([1, 1, 3, 7, 20]), st.booleans(), targets)
def test_pooling_by_axes(axes, channels, is_dynamic, target):
    x = noise(2, *(axis.size for axis in axes), channels)
    x.flat[[0, x.size // 2, -1]] = np.nan, -np.inf, np.inf
    shapes = {0: ["n", *(f"s{i}" for i in range(len(axes))), channels]} if is_dynamic else None
    check(lambda x: pools(x, axes), x, shapes=shapes, target=target)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(401, 1, 200), (400, 160, 0), (37, 2, -3), (3, 1, 5000)])
def test_pooling_long_signals_in_pieces(kernel, stride, pad):
    x, axes = noise(1, 2, 21_001), [Window(0, kernel, stride, 1, pad, pad)]
    x[0, 0, 9000] = 1e30
    module = check(lambda x: list(map(channels_first, pools(channels_last(x), axes))), x, shapes={0: [1, 2, "n"]})
    assert len(module.description["kernels"]) == 2  # and no transposes
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad)]) if pad >= 0 else x[..., -pad:pad]
    under = np.lib.stride_tricks.sliding_window_view(padded, kernel, -1)[:, :, ::stride]
    errors = np.abs(module.run([x])["out1"] - under.sum(-1, "float64"))
    assert np.all(errors <= 1e-6 * np.abs(under).sum(-1))


@settings(max_examples=30)
@given(
    st.sampled_from([(1, 300, 70), (3, 33, 1100), (7, 257, 129), (13, 131, 45), (70, 1777, 1), (301, 67, 3)]),
    st.sampled_from(["input", "transposed", "weights", "batched"]),
    st.sampled_from(["float32", "float32", "float64"]),
    st.sampled_from(["", "rows", "all"]),
    targets,
)
def test_thin_and_f64_matmuls(sizes, kind, dtype, dynamic, target):
    rows, depth, columns = sizes
    a, b = (noise(*[2] * (kind == "batched"), *shape, dtype=dtype) for shape in ((rows, depth), (depth, columns)))
    a[..., 0, 0], b[..., -1, -1], bias = 1e3, np.nan if columns > 1 else 0, noise(columns, dtype=dtype)
    want = np.maximum(a.astype("float64") @ b + bias, 0).astype(dtype)
    given = [a] if kind == "weights" else [a, b.T.copy() if kind == "transposed" else b]
    shapes = {0: [*a.shape[:-2], "m", depth]} if dynamic else {}
    if dynamic == "all" and kind != "weights":
        shapes = {0: [*a.shape[:-2], "m", "k"], 1: [*b.shape[:-2], *["k", "n"][:: -1 if kind == "transposed" else 1]]}

    def build(a, other=None):
        return Relu()(MatMul(transpose_b=kind == "transposed")(a, other or constant(b)) + bias)

    module = check(build, *given, want=want, shapes=shapes, target=target)
    if dtype == "float64":
        np.testing.assert_allclose(module.run(given)["out0"], want, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize(("rows", "columns", "is_transposed"), [(2, 40, False), (2, 40, True), (9, 2, False)])
def test_thin_matmuls_do_not_drift(rows, columns, is_transposed):
    a, b = np.full((rows, 100_003), 0.1, "float32"), np.ones((100_003, columns), "float32")
    b = b.T.copy() if is_transposed else b
    got = check(MatMul(transpose_b=is_transposed), a, b).run([a, b])["out0"]
    np.testing.assert_allclose(got, a[0].sum(dtype="float64"), rtol=3e-6)


def test_an_outer_product():
    a, b = noise(2, 9, 1), noise(1, 70)
    check(MatMul(), a, b, want=a @ b)


@settings(max_examples=8)
@given(st.integers(1, 4), st.sampled_from([3, 21, 300]), st.sampled_from([1, 2]), st.booleans(), targets)
def test_few_queries_on_keys_that_are_columns(rows, length, key_heads, is_dynamic, target):
    arrays = noise(2, rows, 24), noise(key_heads, 24, length), noise(key_heads, length, 40)
    shapes = {1: [key_heads, 24, "n"], 2: [key_heads, "n", 40]} if is_dynamic else None
    check(Attention(0.3), *arrays, shapes=shapes, target=target)


@pytest.mark.parametrize("mode", ["reflect", "edge", "symmetric"])
@pytest.mark.parametrize("pads", [[(0, 0), (2, 1), (3, 7)], [(1, 1), (0, 4), (0, 0)]], ids=str)
def test_padding_from_inside_is_one_kernel(mode, pads):
    x = noise(2, 9, 5)
    module = check(lambda x: Pad(mode)(x, *map(list, zip(*pads))), x, want=np.pad(x, pads, mode))
    assert len(module.description["kernels"]) == 1
