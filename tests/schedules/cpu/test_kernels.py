"""The tuned templates against the NumPy references, on sizes chosen to break them and on every instruction set."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.graph import constant
from opsetc.relay_ops.activations import Gelu, Relu
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.convolution import convolve, convolve_transposed
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.movement import concat, transpose
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.windows import Window, channels_last
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.schedules.toom_cook import MOST_POINTS, ToomCook
from support import CPU_TARGETS, HOST, check, model_of, noise
from support.layers import check_candidates, layer, windows

targets = st.sampled_from(CPU_TARGETS)


channel_counts = st.sampled_from([9, 16, 17, 40, 64])
column_counts = st.sampled_from([16, 21, 48, 70])


@settings(max_examples=30)
@given(
    windows(),
    st.sampled_from([1, 3, 9, 16, 37]),
    st.sampled_from([1, 5, 32, 70]),
    st.integers(1, 2),
    st.booleans(),
    targets,
)
def test_direct_convolution(axes, channels, columns, batch, is_dynamic, target):
    assume(max(channels, columns) > 4 or (axes[-1].count < 16 and not is_dynamic))  # filters slide instead
    build, arrays, shapes = layer(axes, channels, columns, batch=batch, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="direct", target=target, shapes=shapes, seed=channels + columns)


@settings(max_examples=30)
@given(
    windows(kernels=(3, 4, 5, 7), plain=True), channel_counts, column_counts, st.integers(1, 2), st.booleans(), targets
)
def test_winograd(axes, channels, columns, groups, is_dynamic, target):
    axes[-1] = Window(axes[-1].size + 4, axes[-1].kernel, min(axes[-1].stride, 2), axes[-1].dilation, axes[-1].before)
    build, arrays, shapes = layer(axes, channels, columns, groups, 3 - groups, is_dynamic)
    check_candidates(build, *arrays, algorithm="winograd", target=target, shapes=shapes, seed=channels + columns)


@pytest.mark.parametrize("taps", range(1, 8))
def test_toom_cook_matrices_correlate(taps):
    for outputs in range(1, MOST_POINTS - taps + 2):
        f = ToomCook(outputs, taps)
        kernel, signal = noise(taps, dtype="float64"), noise(f.size, dtype="float64", seed=1)
        got = f.output_matrix @ (f.kernel_matrix @ kernel * (f.input_matrix @ signal))
        np.testing.assert_allclose(got, np.correlate(signal, kernel), atol=1e-10)


@given(windows(kernels=(1, 3, 5, 11)), st.sampled_from([2, 16, 35]), st.booleans(), targets)
def test_depthwise(axes, channels, is_dynamic, target):
    build, arrays, shapes = layer(axes, 1, 1, groups=channels, batch=2, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="depthwise", target=target, shapes=shapes, seed=channels)


@given(
    windows(ranks=(1, 2)),
    st.sampled_from([(1, 3, 5), (4, 4, 9), (3, 2, 6), (5, 1, 7), (8, 12, 3), (20, 2, 4), (8, 24, 2)]),
    targets,
)
def test_grouped_convolution(axes, sizes, target):
    build, arrays, _ = layer(axes, *sizes)
    check(build, *arrays, target=target)


@settings(max_examples=10)
@given(windows(ranks=(1, 2)), st.sampled_from([3, 16, 20]), targets)
def test_weights_known_only_at_run_time(axes, columns, target):
    x, weights = noise(1, *(axis.size for axis in axes), 22), noise(2, columns, 11, *(axis.kernel for axis in axes))
    check(lambda x, weights: convolve(x, weights, axes), x, weights, target=target)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_joined_inputs_are_read_in_place(algorithm):
    axes = [Window(13, 3, before=1, after=1)] * 2

    def build(a, b):
        return convolve(concat([a, b], -1), constant(noise(1, 24, 39, 3, 3)), axes)

    arrays = noise(1, 13, 13, 32), noise(1, 13, 13, 7)
    check_candidates(build, *arrays, algorithm=algorithm, count=2)
    assert len(check(build, *arrays).description["kernels"]) == 1


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (7, 2), (4, 4)])
def test_images_with_channels_first(kernel, stride):
    axes = [Window(size, kernel, stride, 1, kernel // 2, kernel // 2) for size in (37, 45)]
    check(lambda x: convolve(channels_last(x), constant(noise(1, 24, 3, kernel, kernel)), axes), noise(2, 3, 37, 45))


@pytest.mark.parametrize("outputs", [8, 5])
def test_transposed_convolution_scatters_as_it_stores(outputs):
    def build(x):
        return Relu()(
            convolve_transposed(x, constant(noise(1, 20, outputs, 2, 2)), [Window(9, 2, 2)] * 2, [18, 18])
            + noise(outputs)
        )

    module = check(build, noise(2, 9, 9, 20))
    assert len(module.description["kernels"]) == (1 if 2 * outputs % HOST.lanes == 0 else 2)


@given(st.integers(1, 50), st.integers(1, 70), st.integers(1, 90), st.booleans(), st.booleans(), st.booleans(), targets)
def test_matmul_of_inputs(rows, depth, columns, transpose_a, transpose_b, is_dynamic, target):
    a = noise(2, 1, *((depth, rows) if transpose_a else (rows, depth)))
    b = noise(3, *((columns, depth) if transpose_b else (depth, columns)))
    shapes = {0: ["n", 1, "i", "j"], 1: [3, "k", "l"]} if is_dynamic else None
    check(lambda a, b: Gelu()(MatMul(transpose_a, transpose_b)(a, b)), a, b, shapes=shapes, target=target)


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(31, 2304, 100), (101, 264, 384), (9, 9000, 40)])
def test_large_matmul(target, rows, depth, columns):
    def build(x):
        return Gelu()(MatMul()(x, noise(depth, columns) / 20) + noise(columns))

    for shapes in (None, {0: [1, "rows", depth]}):
        check_candidates(build, noise(1, rows, depth), algorithm="direct", target=target, shapes=shapes, count=2)


@settings(max_examples=12)
@given(
    windows(ranks=(1, 2), kernels=(1, 3)), st.sampled_from([16, 33, 130, 300]), column_counts, st.booleans(), targets
)
def test_int16_blocks(axes, channels, columns, is_dynamic, target):
    build, arrays, shapes = layer(axes, channels, columns, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="int16", target=target, shapes=shapes, precision="fast")


@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_channels_that_equal_blocks_do_not_fit(precision):
    check(lambda x: MatMul()(x, noise(1027, 32)), noise(9, 1027), precision=precision)


def test_int16_blocks_keep_the_range_of_f32():
    weights = np.ones((256, 32), "float32")  # equal elements make the largest sums that the scaling allows
    x = np.ones((7, 256), "float32") * np.array([1, 0, 1e-30, 1e30, -1e-20, np.inf, np.nan], "float32")[:, None]
    module = opsetc.compile(model_of(lambda x: MatMul()(x, weights), np.zeros((70, 256), "float32")), precision="fast")
    got = module.run([np.tile(x, (10, 1))])["out0"][:7]
    np.testing.assert_allclose(got[:5], x[:5] @ weights, rtol=1e-3)
    assert not np.isfinite(got[5:]).any()


@given(
    windows(ranks=(1, 2)),
    st.sampled_from([(3, 20, 1), (16, 33, 1), (22, 16, 2), (1, 1, 19)]),
    st.sampled_from(["int8", "uint8"]),
    st.sampled_from(["int8", "int16"]),
    targets,
)
def test_integer_convolution_is_exact(axes, sizes, dtype, weight_type, target):
    (channels, columns, groups), rng = sizes, np.random.default_rng(0)
    x = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], (2, *(axis.size for axis in axes), groups * channels))
    extremes = [-128, 127, 1] if weight_type == "int8" else [-255, 255, 1]
    weights = rng.choice(extremes, (groups, columns, channels, *(axis.kernel for axis in axes))).astype(weight_type)
    check(lambda x: convolve_integers(x, constant(weights), axes, 7), x.astype(dtype), target=target)


@pytest.mark.skipif(HOST.registers < 32, reason="needs AVX-512")
@settings(max_examples=12)
@given(
    windows(ranks=(2,), kernels=(1, 3)),
    st.sampled_from([(40, 70, 1), (64, 16, 2)]),
    st.sampled_from([0, 9]),
    st.integers(0, 99),
)
def test_integer_tiles_that_skip_padding_or_overlap_their_epilogues(axes, sizes, zero_point, seed):
    (channels, columns, groups), rng = sizes, np.random.default_rng(seed)
    x = rng.integers(0, 256, (30, *(axis.size for axis in axes), groups * channels), "uint8")
    weights = rng.integers(-128, 128, (groups, columns, channels, *(axis.kernel for axis in axes)), "int8")
    residual = noise(30, *(axis.count for axis in axes), groups * columns, dtype="int32")

    def build(x, residual):
        return convolve_integers(x, constant(weights), axes, zero_point) + residual

    for algorithm in ("direct", "overlapped"):
        check_candidates(build, x, residual, algorithm=algorithm, seed=seed)


@given(
    windows(kernels=(1, 2, 3, 13)),
    st.sampled_from([1, 19, 64]),
    st.sampled_from(["float32", "uint8", "float64"]),
    targets,
)
def test_pooling(axes, channels, dtype, target):
    x = noise(2, *(axis.size for axis in axes), channels, dtype=dtype)
    check(lambda x: [pool("max", x, axes), pool("sum", x, axes)], x, target=target)


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_rows_of_any_length(target):
    arrays = [noise(3, 2, n) * 30 + 1000 for n in (8, 17, 64, 1001, 77)]
    ops = Softmax(-1), Standardize((2,), 1e-5), Standardize((1, 2), 1e-5)
    check(
        lambda *xs: [op(x) for x, op in itertools.product(xs, ops)], *arrays, shapes={4: ["a", "b", "c"]}, target=target
    )


def test_nan_and_infinity_survive():
    x = noise(4, 40)
    x[0, 3], x[1, 39], x[2] = np.nan, np.inf, -np.inf
    check(lambda x: [Softmax(-1)(x), Standardize((1,), 1e-5)(x), Relu()(x)], x)
    check(lambda x: pool("max", x, [Window(4, 2)]), x[None])


@settings(max_examples=12)
@given(
    st.integers(1, 60),
    st.integers(1, 100),
    st.sampled_from([5, 32, 70]),
    st.sampled_from([None, (1, 1), (1, 0), (0, 0)]),
    st.booleans(),
    targets,
)
def test_attention(rows, length, depth, bias_axes, is_dynamic, target):
    arrays = [noise(2, n, 3, depth, seed=i) for i, n in enumerate((rows, length, length))]
    shapes = {i: ["batch", name, 3, depth] for i, name in enumerate(["rows", "length", "length"])}
    if bias_axes:
        arrays.append(noise(2, 1, *(1 if is_one else n for is_one, n in zip(bias_axes, (rows, length)))))
        shapes[3] = ["batch", 1, *(1 if is_one else n for is_one, n in zip(bias_axes, ("rows", "length")))]

    def build(queries, keys, values, *bias):
        heads = transpose(queries, [0, 2, 1, 3]), transpose(keys, [0, 2, 3, 1]), transpose(values, [0, 2, 1, 3])
        return transpose(Attention(0.3)(*heads, *bias), [0, 2, 1, 3])

    check(build, *arrays, shapes=shapes if is_dynamic else None, target=target)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float16", "float64", "int64"])
def test_transposes_by_blocks(dtype):
    x = noise(2, 70, 9, 131, dtype=dtype)
    orders = [(0, 3, 2, 1), (3, 0, 1, 2), (1, 3, 0, 2)]
    for shapes in (None, {0: ["a", "b", "c", "d"]}):
        check(
            lambda x: [transpose(x, order) for order in orders],
            x,
            want=[x.transpose(order) for order in orders],
            shapes=shapes,
        )


@pytest.mark.skipif(HOST.lanes < 8, reason="skipping zeros needs AVX2")
@pytest.mark.parametrize(("stride", "is_dynamic"), [(1, False), (2, False), (1, True)])
def test_zero_skipping(stride, is_dynamic):
    x = noise(2, 9, 15, 96)
    x[0, 0], x[0, 1], x[1, 2, 4, 5] = -1, 1, np.nan

    def build(x):
        return convolve(Relu()(x), constant(noise(1, 384, 96, 1, 1)), [Window(n, 1, stride) for n in x.shape[1:3]]) + 1

    check_candidates(build, x, algorithm="sparse", shapes={0: ["n", "h", "w", 96]} if is_dynamic else None, count=3)


def test_zeros_still_meet_infinite_weights():
    weights = noise(256, 256)
    weights[3, 7] = np.inf
    check(lambda x: MatMul()(Relu()(x), weights), noise(40, 256))


@pytest.mark.parametrize(("groups", "channels"), [(1, 3), (1, 20), (6, 1)])
def test_a_dynamic_number_of_channels(groups, channels):
    def build(x):
        axes = [Window(size, 3, before=1, after=1) for size in x.shape[2:]]
        return convolve(channels_last(x), constant(noise(groups, 16 // groups, channels, 3, 3)), axes)

    module = check(build, noise(2, groups * channels, 9, 11), shapes={0: ["n", "c", "h", "w"]})
    with pytest.raises(opsetc.InputError, match="channels"):
        module.run([noise(2, 5, 9, 11)])


def test_attention_over_no_keys():
    arrays = noise(2, 5, 8), noise(2, 8, 0), noise(2, 0, 8)
    check(Attention(1.0), *arrays, want=np.zeros((2, 5, 8), "float32"), shapes={1: [2, 8, "n"], 2: [2, "n", 8]})


@given(st.lists(st.sampled_from([1, 3, 7, 9, 20]), min_size=2, max_size=5), st.data(), st.booleans())
def test_transposes_whose_axes_move_together(shape, data, is_dynamic):
    x, order = noise(*shape), data.draw(st.permutations(range(len(shape))))
    shapes = {0: ["n", *shape[1:]]} if is_dynamic else None
    check(lambda x: transpose(x, order), x, want=x.transpose(order), shapes=shapes)


@pytest.mark.parametrize("shape", [(21, 1, 1, 3, 3), (3, 1, 1, 5, 2), (6, 3, 2, 3, 3)])
def test_small_groups_whose_weights_are_an_input(shape):
    axes = [Window(19, size, before=1, after=1) for size in shape[3:]]
    module = check(lambda x, weights: convolve(x, weights, axes), noise(2, 19, 19, shape[0] * shape[2]), noise(*shape))
    assert "depthwise" in [kernel.get("algorithm") for kernel in module.description["kernels"]]
