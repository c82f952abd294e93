"""TVM's own Relax ops, against what stock TVM computes for them."""

import re
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax, topi
from tvm.relax import op as R
from tvm.relax.op import image, nn, vision

import opsetc
from opsetc.importers.relax.scope import converters
from support import assert_close, noise
from support.onnx_oracle import parse, run_onnxruntime
from support.tvm_oracle import check_with_tvm, module_of

X, Y, IMAGE, VOLUME = noise(3, 4, 5), noise(3, 4, 5, seed=1), noise(2, 4, 7, 6), noise(1, 2, 4, 5, 3)
WHOLE, DIVISORS = noise(3, 4, dtype="int32"), np.array([-3, 2, 5, -1], "int32")
FLAGS = noise(3, 4, dtype="bool")
ROIS = np.array([[0, 0.5, 1, 4, 5.5], [1, 2, 2, 2.3, 2.4], [1, -1, 0, 9, 3]], "float32")


def const(*shape, dtype="float32"):
    return relax.const(noise(*shape, dtype=dtype, seed=7))


def ints(*numbers):
    return relax.const(list(numbers), "int64")


def te(function, *arguments):
    return relax.BlockBuilder.current().emit_te(function, *arguments)


def each(names, *operands):
    return [getattr(R, name)(*operands) for name in names.split()]


def positive(x):
    return R.abs(x) + relax.const(0.5)


CASES = {
    "unary": (
        lambda x: [
            *each("abs negative sign floor ceil round trunc square exp erf sin cos tan atan sinh cosh tanh", x),
            *each("asinh sigmoid isnan isinf isfinite", x),
            *each("sqrt rsqrt log", positive(x)),
            *each("asin acos atanh", R.tanh(x) * relax.const(0.9)),
            R.acosh(positive(x) + relax.const(1.0)),
        ],
        X * 2,
    ),
    "binary": (
        lambda x, y: [
            *each("add subtract multiply divide floor_divide mod floor_mod maximum minimum atan2 log_add_exp", x, y),
            *each("equal not_equal less less_equal greater greater_equal", x, y),
            R.power(positive(x), y),
            R.where(R.less(x, y), x, y),
        ],
        X,
        Y[0],
    ),
    "atan2 on the axes": (
        R.atan2,
        *np.array(np.meshgrid(*[[-np.inf, -1, -0.0, 0, 2, np.inf, np.nan]] * 2), "float32"),
    ),
    "integers": (
        lambda a, b: [
            *each("divide floor_divide mod floor_mod bitwise_and bitwise_or bitwise_xor", a, b),
            *each("left_shift right_shift", a, R.abs(b)),
            R.bitwise_not(a),
            R.clip(a, -2, 3),
            R.astype(a, "bool"),
        ],
        WHOLE,
        DIVISORS,
    ),
    "booleans": (
        lambda a, b: [*each("logical_and logical_or logical_xor bitwise_and", a, b), R.logical_not(a)],
        FLAGS,
        FLAGS[0],
    ),
    "activations": (
        lambda x: [
            *(f(x) for f in (nn.relu, nn.relu6, nn.gelu, nn.gelu_tanh, nn.silu, nn.selu)),
            nn.leakyrelu(x, 0.2),
            nn.softplus(x, 2.0, 1.5),
            nn.prelu(x, const(4), 1),
            nn.dropout(x),
            R.clip(x, 1.0, -1.0),
            nn.softmax(x, 1),
            nn.log_softmax(x),
        ],
        X * 3,
    ),
    "quantisation": (
        lambda x: [
            q := R.quantize(x, relax.const([0.01, 0.1, 0.2], "float32"), relax.const([3, 0, -9], "int8"), 0, "int8"),
            R.dequantize(q, relax.const(0.5), relax.const(2, "int8")),
            R.dequantize(q, relax.const(1024.0), relax.const(0, "int8"), out_dtype="float16"),
        ],
        X,
    ),
    "creation": (
        lambda x: [
            *each("zeros_like ones_like", x),
            R.full_like(x, relax.const(2.5)),
            R.full((2, 3), relax.const(7, "int32")),
            R.zeros((2,), "int64"),
            R.ones((), "float32"),
            R.arange(1, 9, 3),
            R.arange(0.5, 3.0, 0.75),
            R.eye(3, 4, 1),
            R.eye_like(x, -1),
            R.tril(x, 1),
            R.triu(x, -1),
            R.hamming_window(6, True, 0.54, 0.46, "float32"),
            R.meshgrid([const(2), const(3)]),
            R.meshgrid([const(2), R.negative(const(2)), const(4)], "xy"),
        ],
        X[0],
    ),
    "movement": (
        lambda x: [
            R.reshape(x, (2, -1)),
            R.flatten(x),
            nn.batch_flatten(x),
            R.squeeze(R.expand_dims(x, [0, -1])),
            R.squeeze(R.expand_dims(x, 1), [1, 2]),
            R.broadcast_to(x, (2, 3, 4, 5)),
            R.permute_dims(x),
            R.permute_dims(x, [-1, 0, 1]),
            R.concat([x, x], -1),
            R.stack([x, x], -2),
            R.split(x, 2, 2),
            R.split(x, [1, 3], 1),
            R.flip(x, -1),
            R.tile(x, [2, 1, 1, 2]),
            R.repeat(x, 2, 1),
            R.repeat(x, 3),
            R.strided_slice(x, [2, 0], [-1, 1], [-99, 99], [-2, 1]),
            R.dynamic_strided_slice(x, ints(0, 1, 4), ints(9, -1, 0), ints(2, 1, -1)),
            *(nn.pad(x, [0, 0, 1, 2, 3, 0], mode, 1.5) for mode in ("constant", "reflect", "replicate", "circular")),
        ],
        X,
    ),
    "indexing": (
        lambda x, i: [
            R.take(x, R.abs(i), 2, "clip"),
            R.take(x, i, 1, "wrap"),
            R.take(x, ints(2, 0), 0),
            R.take(x, relax.prim_value(1), 1),
            R.gather_elements(x, relax.const(np.ones((2, 4, 5)), "int64"), 0),
            R.gather_nd(x, relax.const([[1, 2], [0, 3]], "int64")),
            R.index_tensor(x, [relax.const([[0], [2]], "int64"), ints(1, 3, 0)]),
            R.index_put(x, (ints(0, 2), ints(1, 1), ints(4, 0)), const(2), True),
            R.scatter_elements(x, relax.const(np.ones((1, 4, 5), "int64")), const(1, 4, 5), 0, "mul"),
            R.scatter_nd(x, relax.const([[1, 2], [0, 3]], "int64"), const(2, 5), "add"),
            R.slice_scatter(x, const(3, 4, 2), 1, 5, 2, 2),
            R.reverse_sequence(x, ints(4, 1, 2), 1, 0),
            R.one_hot(i, relax.prim_value(2.0), relax.prim_value(-1.0), 5, 1),
            *(R.bucketize(R.round(x), relax.const([-1, 0, 1], "float32"), right=side) for side in (False, True)),
        ],
        X,
        WHOLE,
    ),
    "sizes from data": (lambda x: [R.nonzero(x), R.unique(x), R.unique(x, False, True)], WHOLE),
    "reductions": (
        lambda x: [
            *each("sum prod max min mean variance std argmax argmin median", x),
            *each("sum mean variance", x, [0, -1], True),
            *each("argmax median", x, 1),
            R.argmin(x, None, True),
            R.cumsum(x, 1, exclusive=True),
            R.cumsum(x, dtype="float64"),
            R.cumprod(x, -1),
            R.sort(x, 1, True),
            R.argsort(x, 0),
            R.topk(x, 2, 1),
            R.topk(x, 3, -1, "indices", False, "int64"),
        ],
        X,
    ),
    "products": (
        lambda x, a: [
            R.matmul(x, const(5, 2)),
            R.matmul(const(4), x),
            R.linear(x, const(3, 5), const(3)),
            R.matmul(R.astype(a, "int8"), const(4, 2, dtype="int8"), "int32"),
            R.outer(const(3), const(2)),
            R.einsum([x, x], "abc,adc->bd"),
        ],
        X,
        WHOLE,
    ),
    "convolutions": (
        lambda x, v: [
            nn.conv1d(const(2, 4, 9), const(6, 2, 3), 2, (2, 0), 2, 2),
            nn.conv2d(x, const(3, 4, 3, 2), (2, 1), (1, 0, 2, 1)),
            nn.conv2d(x, const(3, 2, 3, 4), padding=1, groups=2, data_layout="NHWC", kernel_layout="HWIO"),
            nn.conv3d(v, const(3, 2, 2, 3, 2), padding=(1, 0, 1)),
            nn.conv1d_transpose(const(2, 4, 5), const(4, 3, 3), 2, 1, 1),
            nn.conv2d_transpose(x, const(4, 3, 3, 2), (2, 3), (1, 0, 0, 1), (1, 2), (2, 1), 2),
            nn.conv3d_transpose(v, const(2, 1, 2, 2, 2), 2),
        ],
        IMAGE,
        VOLUME,
    ),
    "pooling": (
        lambda x, v: [
            nn.max_pool1d(const(2, 3, 9), 3, 2, 1),
            nn.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            nn.max_pool2d(x, 2, 1, dilation=2, layout="NHWC"),
            nn.max_pool3d(v, 2),
            nn.avg_pool1d(const(2, 3, 9), 3, 2, 1),
            *(nn.avg_pool2d(x, 3, 2, 1, 1, up, counts) for up in (False, True) for counts in (False, True)),
            nn.avg_pool2d(x, 2, 3, 0, 2, True, True),
            nn.avg_pool3d(v, 2, 2),
            nn.adaptive_avg_pool1d(const(2, 3, 9), 4),
            nn.adaptive_avg_pool2d(x, (3, 4)),
            nn.adaptive_avg_pool2d(x, 1, "NHWC"),
            nn.adaptive_avg_pool3d(v, (2, 2, 2)),
        ],
        IMAGE,
        VOLUME,
    ),
    "normalisation": (
        lambda x: [
            nn.batch_norm(x, const(4), const(4), const(4), positive(const(4)), 1, training=False),
            nn.batch_norm(x, const(6), const(6), const(6), const(6), 3, center=False, training=True),
            nn.layer_norm(x, const(7, 6), const(7, 6), [-2, -1]),
            nn.layer_norm(x, const(4), const(4), 1),
            nn.group_norm(x, const(4), const(4), 2, 1, [2, 3]),
            nn.group_norm(x, const(6), const(6), 3, 3, [1, 2]),
            nn.instance_norm(x, const(4), const(4), 1, [2, 3]),
            nn.rms_norm(x, const(6)),
            nn.nll_loss(x, relax.const(noise(2, 7, 6, dtype="uint8") % 4, "int64"), positive(const(4)), "mean", 2),
        ],
        IMAGE,
    ),
    "attention": (
        lambda q, k: [
            nn.attention(q, k, k),
            nn.attention(q, k, k, const(2, 7, 4, 5), tvm.tirx.FloatImm("float32", 0.3)),
            *(nn.attention(q, k, k, causal_mask=side) for side in ("TopLeft", "BottomRight")),
        ],
        IMAGE,
        noise(2, 5, 7, 6),
    ),
    "resizing": (
        lambda x, v: [
            image.resize2d(x, (9, 4)),
            image.resize2d(x, (5, 9), layout="NHWC", coordinate_transformation_mode="align_corners"),
            image.resize2d(x, (9, 8), method="cubic", cubic_exclude=1),
            image.resize2d(x, (4, 5), (0.1, -0.2, 0.8, 0.9), "NCHW", "linear", "tf_crop_and_resize"),
            *(
                image.resize2d(x, (14, 4), None, "NCHW", "nearest_neighbor", coordinates, rounding)
                for coordinates in ("asymmetric", "half_pixel")
                for rounding in ("round", "floor", "round_prefer_ceil")
            ),
            image.resize3d(v, (5, 3, 6)),
        ],
        IMAGE,
        VOLUME,
    ),
    "sampling": (
        lambda x, rois: [
            grid := image.affine_grid(const(2, 2, 3), (3, 4)),
            image.grid_sample(x, grid),
            image.grid_sample(x, grid, "bicubic", padding_mode="border", align_corners=True),
            image.grid_sample(x, grid, "nearest", padding_mode="reflection"),
            vision.roi_align(x, rois, (2, 3), 0.8, 2),
            vision.roi_align(x, rois, (2, 2), 0.8, -1, aligned=True),
            vision.roi_align(R.abs(x), rois, (2, 2), 1.0, 2, mode="max"),
            vision.roi_pool(x, rois, (2, 2), 1.0),
        ],
        IMAGE,
        ROIS,
    ),
    "TOPI kernels": (
        lambda x, y: [
            te(topi.minimum, te(topi.maximum, x, 0.0), 0.5),
            te(topi.maximum, x, y),
            te(topi.minimum, x, float("inf")),
            te(topi.nn.pad, x, [0, -1, 2], [1, 2, 0], 0.1),
            te(topi.nn.mirror_pad, x, [0, 3, 2], [1, 2, 0], "REFLECT"),
            te(topi.nn.replicate_pad, x, [4, 0, 2], [1, 2, 0]),
            te(topi.nn.circular_pad, x, [2, 0, 2], [1, 2, 0]),
            te(topi.flip, x, 1),
            te(topi.tile, x, [2, 1, 1, 3]),
            te(topi.einsum, "zyx,zwx->wy", x, y),
            te(topi.image.resize1d, x, [0.0, 0.0], [8], "NCW", "linear", "align_corners"),
            te(topi.image.resize1d, x, [0.0, 0.0], [10], "NCW", "nearest_neighbor", "asymmetric", "floor"),
        ],
        X,
        Y,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_ops_match_tvm(name):
    build, *arrays = CASES[name]
    check_with_tvm(module_of(build, *arrays), arrays)


def test_pixel_shuffle_matches_onnx_runtime():
    """Stock TVM cannot build it."""
    x, text = noise(2, 8, 3, 2), 'g (float[2,8,3,2] x) => (y) { y = DepthToSpace <blocksize = 2, mode = "CRD"> (x) }'
    assert_close(
        opsetc.interpret(module_of(lambda x: nn.pixel_shuffle(x, 2), x), [x]), run_onnxruntime(parse(text), [x])
    )


def test_every_op_that_the_front_ends_emit_has_a_converter():
    folder = Path(relax.__file__).with_name("frontend")
    text = "".join(path.read_text() for name in ("onnx", "torch") for path in (folder / name).glob("*.py"))
    named = {f"relax.{name}" for name in re.findall(r"relax\.op\.([\w.]*\w)", text)}
    emitted = named & set(tvm.ir.Op.list_op_names())
    assert len(emitted) > 130
    assert emitted - converters().keys() == set()


@pytest.mark.parametrize("seed", range(3))
def test_random_pads_are_recognised_with_dynamic_sizes(seed):
    rng = np.random.default_rng(seed)
    functions = [topi.nn.pad, topi.nn.replicate_pad, topi.nn.circular_pad]
    pads = [rng.integers(0, 3, (2, 3)).tolist() for _ in functions]
    x = noise(3, rng.integers(2, 4), 4)
    build = lambda x: [te(function, x, *amounts) for function, amounts in zip(functions, pads)]  # noqa: E731
    model = opsetc.read(module_of(build, x, shapes={0: ("n", x.shape[1], "m")}))
    want = [np.pad(x, np.transpose(amounts), mode) for mode, amounts in zip(["constant", "edge", "wrap"], pads)]
    assert_close(opsetc.interpret(model, [x]), want)
