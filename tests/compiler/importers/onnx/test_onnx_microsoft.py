"""The com.microsoft ops, against ONNX Runtime, which defines them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import opsetc
from support import assert_close, noise
from support.onnx_oracle import check_with_onnxruntime, model_of_nodes, run_onnxruntime


def case(op_type, *inputs, outputs=("y",), domain="com.microsoft", **attributes):
    """The first input is fed at run time, with a dynamic first axis. The others are constants, or None if absent."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    constants = {name: x for name, x in zip(names[1:], inputs[1:]) if name}
    shape = ["n", *inputs[0].shape[1:]] if inputs[0].ndim else []
    return pytest.param(model_of_nodes([node], {"in0": (inputs[0], shape)}, constants), inputs[0], id=op_type)


def levels(*shape, dtype="uint8"):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


X, ROW, OTHER_ROW = noise(2, 3, 8), noise(8), noise(8, seed=1)
KEYS, VALUES = noise(2, 5, 8), noise(2, 5, 8, seed=1)
PROJECTION = noise(8, 24) / 3, noise(24)
IDS = np.int32([[1, 0, 4], [2, 2, 3]])
MASK = np.int32([[1, 1, 0], [1, 0, 0]])
SCALE, ZERO = np.float32(0.037), np.uint8(41)
WITH_SUM = ("y", "", "", "sum")

FLOAT_CASES = [
    case("Gelu", X),
    case("BiasGelu", X, ROW),
    case("FastGelu", X, ROW),
    case("QuickGelu", X, alpha=1.3),
    case("SimplifiedLayerNormalization", X, ROW, domain="", epsilon=0.1),
    case("SkipLayerNormalization", X, noise(3, 8), ROW, OTHER_ROW, ROW, outputs=WITH_SUM),
    case("SkipSimplifiedLayerNormalization", X, X + 1, ROW, OTHER_ROW, outputs=WITH_SUM, epsilon=0.1),
    case(
        "EmbedLayerNormalization",
        *(IDS, IDS % 2, noise(5, 8), noise(4, 8), noise(2, 8), ROW, OTHER_ROW, MASK),
        outputs=("y", "lengths", "sum"),
    ),
    case("RotaryEmbedding", X, np.int64([1]), noise(6, 4), noise(6, 4, seed=1), num_heads=1, rotary_embedding_dim=4),
    case("FusedMatMul", X, KEYS, transB=1, alpha=0.5),
    case("FusedMatMul", noise(4, 2, 3), noise(4, 2, 5), transBatchA=1, transA=1, transBatchB=1),
    case("FusedGemm", X[0], noise(4, 8), noise(4), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", X, noise(3, 3, 3), noise(3), X, pads=[1, 1], activation="Clip", activation_params=[0.0, 2.0]),
    case("FusedConv", X, noise(4, 3, 2), strides=[2], activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case("Attention", X, *PROJECTION, num_heads=2),
    case("Attention", X, *PROJECTION, MASK, None, noise(1, 2, 3, 3), num_heads=2, scale=0.2),
    case("Attention", X, *PROJECTION, np.int32([3, 2]), num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case("Attention", X, *PROJECTION, np.int32([3, 2, 1, 0]), num_heads=2),
    case("Attention", X, *PROJECTION, None, noise(2, 2, 2, 5, 4), outputs=("y", "kv"), num_heads=2, unidirectional=1),
    case("Attention", X, *PROJECTION, num_heads=2, do_rotary=0, rotary_embedding_dim=0),
    case("QAttention", levels(2, 3, 8), levels(8, 24), noise(24), SCALE, SCALE / 9, MASK, ZERO, ZERO, num_heads=2),
    case(
        "QAttention",
        *(levels(2, 3, 8), levels(8, 24, dtype="int8") - 50, noise(24), SCALE, noise(24) / 99, None, ZERO),
        *(np.zeros(24, "int8"), noise(2, 2, 2, 5, 4)),
        outputs=("y", "kv"),
        num_heads=2,
        unidirectional=1,
    ),
    case(
        "QEmbedLayerNormalization",
        *(IDS, IDS % 2, levels(5, 8), levels(4, 8), levels(2, 8), levels(8), levels(8)[::-1], MASK),
        *(SCALE * n for n in range(1, 6)),
        *(ZERO + n for n in range(5)),
        outputs=("y", "lengths"),
    ),
    case(
        "DynamicQuantizeLSTM",
        *(X, levels(2, 8, 16, dtype="int8") - 50, levels(2, 4, 16, dtype="int8") - 50, noise(2, 32), None),
        *(noise(2, 3, 4), noise(2, 3, 4, seed=1), noise(2, 12)),
        *(abs(noise(2, 16)) / 99, np.zeros((2, 16), "int8"), np.float32([0.01, 0.02]), np.int8([3, -2])),
        outputs=("y", "hidden", "memory"),
        hidden_size=4,
        direction="bidirectional",
    ),
    case("MultiHeadAttention", X, KEYS, VALUES, noise(24), np.int32([5, 2]), num_heads=4),
    case("MultiHeadAttention", X, noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1), noise(24), num_heads=2),
    case(
        "MultiHeadAttention",
        *(X, X + 1, -X, None, None, None, noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1)),
        outputs=("y", "keys", "values"),
        num_heads=2,
        unidirectional=1,
    ),
    case("RotaryEmbedding", X, IDS.astype("int64"), noise(6, 2), noise(6, 2, seed=1)),
    case("RotaryEmbedding", noise(2, 2, 3, 4), np.array([2]), noise(6, 2), noise(6, 2, seed=1), interleaved=1),
    case("DequantizeLinear", levels(2, 3), SCALE, ZERO),
    case("QGemm", levels(2, 8), SCALE, ZERO, levels(4, 8), noise(4), levels(4), levels(4, dtype="int32"), transB=1),
    case("MatMulIntegerToFloat", levels(2, 8), levels(8, 4, dtype="int8"), SCALE, noise(4), ZERO, None, noise(4)),
    case("DynamicQuantizeMatMul", X, levels(8, 4), SCALE, ZERO, noise(4)),
    case("MatMulNBits", noise(2, 40), levels(3, 3, 8) * 2, noise(3, 3), K=40, N=3, bits=4, block_size=16),
    case("MatMulNBits", noise(2, 48), levels(3, 3, 8), noise(3, 3), levels(3, 2), K=48, N=3, bits=4, block_size=16),
]

QUANTISED = levels(2, 4, 6, 6), SCALE, ZERO
QUANTISED_CASES = [
    case("QuantizeLinear", X, SCALE, ZERO),
    case("QLinearAdd", *QUANTISED, levels(6), SCALE * 2, ZERO, SCALE * 3, ZERO),
    case("QLinearMul", *QUANTISED, levels(4, 1, 1), SCALE, ZERO, SCALE, ZERO),
    case("QLinearSigmoid", *QUANTISED, SCALE / 9, np.uint8(0)),
    case("QLinearLeakyRelu", *QUANTISED, SCALE, ZERO, alpha=0.3),
    case("QLinearAveragePool", *QUANTISED, SCALE, ZERO, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    case("QLinearGlobalAveragePool", *QUANTISED, SCALE / 5, ZERO, channels_last=1),
    case("QLinearSoftmax", *QUANTISED, np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    case("QLinearWhere", X > 0, levels(3, 8), SCALE, ZERO, levels(8), SCALE * 2, ZERO, SCALE * 3, ZERO + 5),
    case(
        "QLinearConv", *QUANTISED, levels(5, 6, 2, 2), SCALE, ZERO, SCALE * 9, ZERO, channels_last=1, pads=[1, 0, 0, 1]
    ),
    case("NhwcMaxPool", QUANTISED[0], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    case("QLinearConcat", np.asarray(SCALE * 2), ZERO, *QUANTISED, QUANTISED[0], SCALE * 3, ZERO, axis=1),
    case("QGemm", levels(2, 8), SCALE, ZERO, levels(8, 4), SCALE, ZERO, None, SCALE * 2, ZERO, alpha=0.5),
]


@pytest.mark.parametrize(("model", "x"), FLOAT_CASES)
def test_ops_with_float_outputs(model, x):
    check_with_onnxruntime(model, [x])


@pytest.mark.parametrize(("model", "x"), QUANTISED_CASES)
def test_ops_with_quantised_outputs_are_within_one_step(model, x):
    (want,), (got,) = run_onnxruntime(model, [x]), opsetc.compile(model).run([x]).values()
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.abs(got.astype(int) - want).max() <= 1


@pytest.mark.parametrize("penalty", [None, -10000.0, float(np.finfo("float32").min)])
@pytest.mark.parametrize("has_past", [False, True])
def test_causal_attention_with_unequal_lengths(has_past, penalty):
    def feeds(queries, keys, past):
        arrays = {"q": noise(2, queries, 8), "k": noise(2, keys, 8, seed=1), "v": noise(2, keys, 8, seed=2)}
        if penalty:  # the second sample is padded on the left
            arrays["mask"] = np.int32(np.arange(keys + past * has_past) >= [[0], [1]])
        return arrays | ({"pk": noise(2, 2, past, 4), "pv": noise(2, 2, past, 4, seed=1)} if has_past else {})

    shapes = {"q": [2, "q", 8], "k": [2, "k", 8], "v": [2, "k", 8], "mask": [2, "total"]}
    inputs = {name: (x, shapes.get(name, [2, 2, "past", 4])) for name, x in feeds(1, 1, 1).items()}
    names = ["q", "k", "v", "", "mask" if penalty else "", "", *["pk", "pv"] * has_past]
    outputs = ["y", *["keys", "values"] * has_past]
    options = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": penalty}
    node = helper.make_node("MultiHeadAttention", names, outputs, domain="com.microsoft", **options)
    lengths = [(3, 6, 2), (5, 2, 1), (1, 4, 3), (4, 4, 2), (2, 3, 1)]
    check_with_onnxruntime(model_of_nodes([node], inputs), *(feeds(*three).values() for three in lengths))


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "gather_axis", "quantize_axis"),
    [("uint8", 2, 0, 2), ("uint8", 4, 0, -1), ("uint8", 8, 0, 2), ("int4", 4, 1, 0), ("uint4", 4, -1, 2)],
)
def test_gather_block_quantized(dtype, bits, gather_axis, quantize_axis, has_zero_points):
    def codes(shape):
        if dtype == "uint8":
            return rng.integers(0, 256, [*shape[:-1], -(-shape[-1] * bits // 8)], dtype)
        return (rng.integers(0, 16, shape) - 8 * (dtype == "int4")).astype(getattr(ml_dtypes, dtype))

    rng, shape, counts = np.random.default_rng(0), [19, 5, 40], [19, 5, 40]
    counts[quantize_axis] = -(-shape[quantize_axis] // 16)
    constants = {"table": codes(shape), "scales": noise(*counts)} | (
        {"zeros": codes(counts)} if has_zero_points else {}
    )
    attributes = {"bits": bits, "block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    names = ["table", "ids", *list(constants)[1:]]
    node = helper.make_node("GatherBlockQuantized", names, ["y"], domain="com.microsoft", **attributes)
    ids = np.int64([[0, 4, -1], [-5, 99, 2]])
    check_with_onnxruntime(model_of_nodes([node], {"ids": (ids, ["n", 3])}, constants), [ids])


def result_of(param):
    model, x = param.values
    return list(opsetc.interpret(model, [x]).values())


def test_ops_that_onnx_runtime_has_only_for_gpus_match_pytorch():
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    functions, tensor = torch.nn.functional, torch.from_numpy
    image, kernel, skip = noise(2, 5, 4, 8), noise(6, 3, 2, 8), noise(2, 8, seed=3)
    want = functions.conv2d(*(tensor(x).movedim(3, 1) for x in (image, kernel)), stride=(2, 1)).movedim(1, 3)
    assert_close(result_of(case("NhwcConv", image, kernel, strides=[2, 1])), [want.numpy()])

    total = image + skip[:, None, None] + ROW
    want = functions.group_norm(tensor(total).movedim(3, 1), 2, tensor(ROW), tensor(OTHER_ROW))
    got = result_of(case("SkipGroupNorm", image, ROW, OTHER_ROW, skip, ROW, outputs="ys", groups=2, activation=1))
    assert_close(got, [functions.silu(want).movedim(1, 3).numpy(), total])
    planar = case("GroupNorm", np.moveaxis(total, 3, 1), ROW, OTHER_ROW, groups=2, activation=0, channels_last=0)
    assert_close(result_of(planar), [want.numpy()])

    want = functions.gelu(tensor(X @ PROJECTION[0] + PROJECTION[1]), approximate="tanh")
    assert_close(result_of(case("GemmFastGelu", X, *PROJECTION)), [want.numpy()])

    packed = noise(2, 3, 2, 3, 4)
    want = functions.scaled_dot_product_attention(*tensor(packed).permute(3, 0, 2, 1, 4)).transpose(1, 2).flatten(2)
    for inputs in ([packed], [packed[:, :, :, 0].reshape(2, 3, 8), packed[:, :, :, 1:]]):
        assert_close(result_of(case("MultiHeadAttention", *inputs, num_heads=2)), [want.numpy()])

    table, lengths = noise(3, 32), [np.array(200)] * 2
    for is_two_sided in (0, 1):
        buckets = T5Attention._relative_position_bucket(torch.arange(200) - torch.arange(200)[:, None], is_two_sided)
        bias = case(
            "RelativePositionBias", table.reshape(32, 3), *lengths, max_distance=128, is_bidirectional=is_two_sided
        )
        bias.values[0].graph.input[0].type.tensor_type.shape.dim[0].dim_value = 32
        assert_close(result_of(bias), [table[None, :, buckets.numpy()]])
