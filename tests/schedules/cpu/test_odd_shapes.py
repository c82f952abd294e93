"""The templates for few channels, few rows and large windows, against NumPy, on every instruction set."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.graph import constant
from opsetc.relay_ops.activations import Relu, Sigmoid
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.integer_convolution import centred, multiply_bytes
from opsetc.relay_ops.core.movement import transpose
from opsetc.relay_ops.core.pooling import pool
from opsetc.relay_ops.core.reductions import Extremes, reduce
from opsetc.relay_ops.core.softmax import LogSoftmax, Softmax
from opsetc.relay_ops.core.transcendental import Exp, Expm1, Tanh
from opsetc.relay_ops.core.windows import Window, channels_first, channels_last
from opsetc.relay_ops.opset.detection.rois import ROIAlign
from opsetc.relay_ops.opset.image.warping import GridSample
from opsetc.relay_ops.opset.matrix.grouped_matmul import GroupedMatMul
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.padding import Pad
from opsetc.relay_ops.opset.movement.scattering import ScatterNDUpdate
from opsetc.relay_ops.opset.sort import TopK, arg_extreme, top_k
from support import CPU_TARGETS, assert_close, check, model_of, noise
from support.layers import layer, windows

ARM = ["aarch64", "cortex-a76", "neoverse-v2"] if shutil.which("qemu-aarch64") else []
targets = st.sampled_from([*CPU_TARGETS, *ARM[:1]])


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


@settings(max_examples=20)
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


def rough(*shape, dtype, spread):
    """With a small `spread`, most elements tie. Floats also hold zeros of both signs, infinities and NaN."""
    rng = np.random.default_rng([spread, *shape])
    x = rng.integers(-spread, spread + 1, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[rng.integers(0, x.size, 12)] = [np.nan, -0.0, np.inf, -np.inf] * 3
    return x


keys = st.sampled_from(["float32", "float32", "float64", "int64", "uint8"])
spreads = st.sampled_from([2, 10**6])


@settings(max_examples=15)
@given(st.sampled_from([(37, 21, 1), (9, 128, 1), (2, 5, 83), (1, 300, 3)]), keys, spreads, st.booleans(), targets)
def test_the_best_of_each_list(shape, dtype, spread, is_dynamic, target):
    x, length = rough(*shape, dtype=dtype, spread=spread), shape[1]

    def build(x):
        turned = transpose(transpose(x, [0, 2, 1]) + 0, [0, 2, 1])
        return [
            arg_extreme(x, 1),
            arg_extreme(x, 1, largest=False, last=True),
            top_k(x, 1, 1)[1],
            arg_extreme(turned, 1),
        ]

    want = [x.argmax(1), length - 1 - x[:, ::-1].argmin(1), x.argmax(1)[:, None], x.argmax(1)]
    shapes = {0: ["n", length, "m" if shape[2] > 1 else 1]} if is_dynamic else None
    check(build, x, want=want, shapes=shapes, target=target)


@given(
    st.sampled_from([(2, 17), (5, 1003), (20, 20), (60, 2000), (300, 9000)]),
    st.sampled_from([1, 1, 3]),
    keys,
    spreads,
    st.booleans(),
    st.booleans(),
    targets,
)
def test_top_k_by_ranking(sizes, columns, dtype, spread, largest, is_dynamic, target):
    k, length = sizes
    x = rough(4, length, columns, dtype=dtype, spread=spread)
    x[0] = np.sort(x[0], 0)
    op = TopK(1, "max" if largest else "min", index_element_type="int64")
    check(lambda x: op.apply(x, constant(k)), x, shapes={0: ["n", "m", columns]} if is_dynamic else None, target=target)


@given(
    st.sampled_from([(1, 9, 14), (3, 1, 2), (19, 7, 5), (2, 30), (2, 3, 4, 5)]),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.booleans(),
    st.booleans(),
    targets,
)
def test_grid_samples(shape, mode, padding, align_corners, is_dynamic, target):
    rank = len(shape) - 1
    x, grid = noise(2, *shape), noise(2, 141, *[1] * (rank - 1), rank)
    x.flat[0], grid.flat[:4] = np.inf, (np.nan, 3e9, -np.inf, -1e30)
    shapes = {0: ["n", shape[0], *"abc"[:rank]], 1: ["n", "m", *grid.shape[2:]]} if is_dynamic else None
    check(GridSample(align_corners, mode, padding).sample, x, grid, shapes=shapes, target=target)


@settings(max_examples=15)
@given(
    st.sampled_from([((300, 77), 1), ((3, 21), 1), ((7, 3), 1), ((2, 70_001), 1), ((50_003, 3), 0), ((3, 5, 70), 2)]),
    st.sampled_from(["float32", "int32", "bool"]),
    st.booleans(),
    targets,
)
def test_reductions_with_ragged_ends(case, dtype, is_dynamic, target):
    (shape, axis), kinds = case, ["max", "min"] + ["sum"] * (dtype != "bool")
    x = noise(*shape, dtype=dtype)
    x.flat[-1] = np.nan if dtype == "float32" else 1
    want = [getattr(x, kind)(axis).astype(dtype) for kind in kinds]
    shapes = {0: list("abc"[: x.ndim])} if is_dynamic else None
    check(lambda x: [reduce(kind, x, [axis]) for kind in kinds], x, want=want, shapes=shapes, target=target)


def test_rows_and_extremes_of_every_dynamic_length():
    def build(x):
        return [LogSoftmax(1)(x), Softmax(1)(x), reduce("sum", x, [1]), *Extremes().apply(x)]

    model = model_of(build, noise(3, 9), shapes={0: ["n", "m"]})
    module = opsetc.compile(model)
    for length in [0, 1, 7, 16, 21, 63, 64, 65, 300, 6001]:
        x = noise(3, length) * 9
        x[0, length // 2 :], x[1, -1:] = 40, np.nan if length % 2 else -np.inf
        assert_close(module.run([x]), opsetc.interpret(model, [x]))


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("pads", [(0, 0), (2, 1), (-1, 3)])
def test_a_convolution_with_few_outputs_is_pointwise(pads, is_dynamic):
    axes = [Window(9, 3, 1, 2, *pads), Window(11, 2, 1, 1, *pads)]
    build, arrays, shapes = layer(axes, 70, 1, batch=2, is_dynamic=is_dynamic)
    arrays[0][0, 4, 4, 0] = np.nan
    kernels = check(build, *arrays, shapes=shapes).description["kernels"]
    assert any("c70>6" in kernel.get("workload", "") for kernel in kernels)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(90, 70, 1), (90, 70, 5), (9, 3, 200), (1103, 11, 277)])
def test_transposed_and_shallow_left_operands(rows, depth, columns):
    a, b = noise(2, depth, rows), noise(depth, columns)
    check(MatMul(transpose_a=True), a, b, want=a.swapaxes(1, 2) @ b)


def test_exponentials_in_f64():
    ends = [0, 1e-300, 19, 21, 709.7, 709.9, 745.1, 746, 1e300, np.inf, np.nan]
    x = np.concatenate([noise(3000, dtype="float64") * scale for scale in (1e-8, 1, 200)] + [ends, np.negative(ends)])
    got = opsetc.compile(model_of(lambda x: [Exp()(x), Tanh()(x), Expm1()(x), Sigmoid()(x)], x)).run([x])
    with np.errstate(over="ignore"):
        for ours, want in zip(got.values(), [np.exp(x), np.tanh(x), np.expm1(x), 1 / (1 + np.exp(-x))]):
            np.testing.assert_allclose(ours, want, rtol=1e-15, atol=1e-323)


@pytest.mark.parametrize("columns", [1, 40, 150])
def test_dense_scatters_add_in_f64(columns):
    x, rows, updates = noise(7, columns), noise(300, 1, dtype="int32") % 7 - 3, noise(300, columns)
    np.add.at(want := x.astype("float64"), rows[:, 0], updates)
    check(ScatterNDUpdate("sum"), x, rows, updates, want=want.astype("float32"))


@pytest.mark.parametrize(("number", "target"), list(enumerate([*CPU_TARGETS, *ARM])))
def test_matmuls_of_integer_inputs_are_exact(number, target):
    rng, (left, right) = np.random.default_rng(number), [("uint8", "int8"), ("int8", "uint8")][number % 2]
    depth = 64 + number % 3
    a, b, a_zero, b_zero = (
        rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], shape).astype(dtype)
        for dtype, shape in ((left, (2, 1, 23, depth)), (right, (3, depth, 85)), (left, (23, 1)), (right, (85,)))
    )
    want = (a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero)

    def build(a, b, a_zero, b_zero):
        wide = MatMul()(centred(a, a_zero, "int64"), centred(b, b_zero, "int64"))
        return [multiply_bytes(a, b, a_zero, b_zero), wide]

    shapes = {0: ["n", 1, 23, "k"], 1: [3, "k", "m"], 3: ["m"]} if number % 4 > 1 else None
    check(build, a, b, a_zero, b_zero, want=[want, want.astype("int64")], shapes=shapes, target=target)


@pytest.mark.parametrize("channels", [1, 19])
def test_regions_that_are_sampled_densely(channels):
    regions = np.float32([[1, 2, 28, 17], [-9, -4, 45, 33], [5, 5, 5.5, 6], [40, 1, 50, 9], [np.nan, 1, 9, 9]])
    x = noise(2, channels, 20, 30)
    x[0, 0, 19, 29] = np.nan
    check(ROIAlign(3, 2, 0, 1.0, "avg", "half_pixel"), x, regions, np.int32([0, 1, 1, 0, 0]))


def test_each_constant_matrix_takes_its_own_rows():
    x, weights, ends = noise(20, 24), noise(4, 33, 24), np.int32([3, 3, 16, 18])
    want = np.concatenate([run @ matrix.T for run, matrix in zip(np.split(x, ends), [*weights, 0 * weights[0]])])
    module = check(lambda x, ends: GroupedMatMul()(x, constant(weights), ends), x, ends, want=want)
    with pytest.raises(opsetc.Error, match="must not decrease"):
        module.run([x, np.int32([9, 3, 16, 99])])
