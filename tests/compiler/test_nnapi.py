"""Every form of every NNAPI operation, against NumPy written from the API's definitions."""

import numpy as np
import pytest

import opsetc
from opsetc import nnapi
from opsetc.nnapi.forms import match
from opsetc.nnapi.operations import OPERATIONS
from support import assert_close, nnapi_cases, nnapi_detection_cases, nnapi_layer_cases, noise
from support.litert_oracle import Net, Spec
from support.nnapi_cases import Batch, Quantized

CASES = nnapi_cases.CASES + nnapi_layer_cases.CASES + nnapi_detection_cases.CASES


@pytest.mark.parametrize("cases", CASES, ids=lambda cases: cases.__name__)
def test_operations(cases):
    batch = Batch()
    cases(batch.add)
    batch.check()


def test_the_cases_cover_every_form():
    batch = Batch()
    for cases in CASES:
        cases(batch.add)
    unused = {(operation.name, form) for operation in OPERATIONS.values() for form in operation.forms}
    for step in batch.builder._steps:
        operands = [batch.builder._operands[index] for index in step.inputs]
        unused -= {
            (step.operation.name, form) for form in step.operation.forms if match([form], operands) == step.slots
        }
    with_own_tests = {"IF", "WHILE", "LSH_PROJECTION", "RANDOM_MULTINOMIAL", "STATELESS_RANDOM_UNIFORM_EX"}
    assert {name for name, _ in unused} == with_own_tests


def test_every_operation_of_the_header_has_its_code():
    assert {code for code in OPERATIONS if code < 50000} == set(range(106))


@pytest.mark.parametrize("seed", range(1, 6))
def test_detection_on_other_boxes(seed):
    batch = Batch()
    for cases in nnapi_detection_cases.CASES:
        cases(batch.add, seed)
    batch.check(compiled=False)


def test_no_box_may_be_left():
    batch, scores, boxes = Batch(), np.float32([[0, 0.1], [0, np.nan]]), np.ones((2, 8), "float32")
    wanted = np.zeros(0), np.zeros((0, 4)), np.int32([]), np.int32([])
    batch.add("BOX_WITH_NMS_LIMIT", [scores, boxes, np.int32([0, 0]), 0.5, -1, 0, 0.3, 1.0, 0.1], *wanted)
    batch.check()


@pytest.mark.parametrize(
    ("widths", "compiled"), [([1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 200], False), ([5, 70], True)]
)
def test_lsh_projection_gives_litert_s_bits(widths, compiled):
    batch, net, seeds, weights = Batch(), Net(), noise(3, 8), noise(5)
    inputs = [noise(5, width, dtype="uint8") for width in widths] + [noise(5, 2)]
    for x in inputs:
        operands = [net.constant(seeds), net.input(x), net.constant(weights)]
        net.op("LSH_PROJECTION", operands, Spec("int32"), "LSHProjection", type=2)
    for x, bits in zip(inputs, *net.expected(), strict=True):
        batch.add("LSH_PROJECTION", [seeds, x, weights, 2], bits)
    buckets = np.packbits(bits.reshape(3, 8), 1).ravel().astype("int32")
    batch.add("LSH_PROJECTION", [seeds, x, weights, 1], buckets)
    batch.add("LSH_PROJECTION", [seeds, x, weights, 3], buckets + np.int32([0, 256, 512]))
    batch.check(compiled)


def test_multinomial_follows_the_logits_and_the_seeds():
    batch, logits = Batch(), np.float32([[0, np.log(3), np.nan, np.inf]])
    batch.add("RANDOM_MULTINOMIAL", [logits, 4000, np.int32([1, 2])], np.zeros((1, 4000), "int32"))
    batch.builder.identify_inputs_and_outputs(batch.feeds, batch.wanted)
    module = opsetc.compile(batch.builder.finish())
    seeded, again, fresh, other = (next(iter(module.run([logits, np.int32([0, n])]).values())) for n in (-5, -5, 0, 0))
    assert set(seeded.ravel()) == {0, 1} and abs(seeded.mean() - 0.75) < 0.03
    assert (seeded == again).all() and (fresh != other).any()


def test_stateless_random_numbers_are_uniform_and_fixed_by_the_key():
    batch = Batch()
    batch.add("STATELESS_RANDOM_UNIFORM_EX", [[40, 50], np.int32([1, 2])], np.zeros((40, 50)))
    batch.builder.identify_inputs_and_outputs(batch.feeds, batch.wanted)
    model = batch.builder.finish()
    module = opsetc.compile(model)
    first, again, other = (next(iter(module.run([np.int32(key)]).values())) for key in ([1, 2], [1, 2], [-1, 2]))
    assert_close(again, first)
    assert_close(*opsetc.interpret(model, [np.int32([-1, 2])]).values(), other)
    assert first.min() >= 0 and first.max() < 1 and abs(first.mean() - 0.5) < 0.03 and (first != other).mean() > 0.99
    # TensorFlow makes normal numbers from the same stream, and its stateless_normal starts with these for this key.
    radius, angle = np.sqrt(-2 * np.log(first[0, 0])), 2 * np.pi * first[0, 1]
    assert_close(np.float32([radius * np.sin(angle), radius * np.cos(angle)]), np.float32([0.5441101, 0.20738031]))


def test_a_model_in_the_apis_own_terms():
    """Operations out of order, a dynamic batch, raw bytes, per-channel weights and a retyped output."""
    builder = nnapi.ModelBuilder()
    x, y, less = (builder.add_operand(nnapi.TENSOR_QUANT8_ASYMM, [0, 2], 0.5, 10) for _ in range(3))
    weights = builder.add_operand(nnapi.TENSOR_QUANT8_SYMM_PER_CHANNEL, [2, 2])
    bias, activation = builder.add_operand(nnapi.TENSOR_INT32, [2]), builder.add_operand(nnapi.INT32)
    builder.set_operand_symm_per_channel_quant_params(weights, 0, [1.0, 0.5])
    for index, value in {weights: bytes([1, 0, 0, 255]), bias: [3, 0], activation: nnapi.FUSED_NONE}.items():
        builder.set_operand_value(index, value)
    builder.add_operation(nnapi.LESS_EX, [x, y], [less])
    builder.add_operation(nnapi.FULLY_CONNECTED, [x, weights, bias, activation], [y])
    builder.identify_inputs_and_outputs([x], [y, less])
    got = opsetc.interpret(builder.finish(), [np.uint8([[12, 14]])])
    assert_close(got["operand1"], np.uint8([[15, 8]]))
    assert_close(got["operand2"], np.array([[True, False]]))


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("ADD", [noise(2), noise(2)], r"got 2 inputs .* ADD takes \(a, b, activation:i\)"),
        (
            "SOFTMAX",
            [noise(2), 1],
            r"\(TENSOR_FLOAT32, INT32\), but SOFTMAX takes \(x, beta:f\) or \(x, beta:f, axis:i\)",
        ),
        ("ADD", [noise(2), noise(2, dtype="int32"), 0], r"operation 0.*differ; ADD takes"),
        ("ADD", [noise(2), noise(2), 4], "the activation must be one of"),
        ("ADD", [noise(2), noise(2), np.int32([0])], r"\(activation\) must be a constant"),
        ("ADD", [noise(2), None, 0], r"\(b\) has no value"),
        ("RELU", [noise(3)], r"gives f32\[3\], but operand 0 is TENSOR_FLOAT32 \[2\]"),
        ("MAX_POOL_2D", [noise(1, 2, 2, 1), -1, 0, 0, 0, 1, 1, 1, 1, 0], "the padding is negative"),
        ("SQUEEZE", [noise(2), [0]], "not all of size 1"),
        ("CHANNEL_SHUFFLE", [noise(2), 0, 0], r"\(CHANNEL_SHUFFLE\).* does not make 0 groups"),
    ],
)
def test_wrong_operands_are_explained(name, inputs, message):
    batch = Batch()
    with pytest.raises(opsetc.ModelError, match=message):
        batch.add(name, inputs, noise(2))
        batch.check()


def test_misuse_of_the_builder_is_explained():
    builder = nnapi.ModelBuilder()
    a, b = (builder.add_operand(nnapi.TENSOR_INT32, [2]) for _ in range(2))
    for message, call in {
        "no operand code": lambda: builder.add_operand(99),
        "zero point .* out of range": lambda: builder.add_operand(nnapi.TENSOR_QUANT8_ASYMM, [1], 1.0, 300),
        "need 2 elements": lambda: builder.set_operand_value(a, [1, 2, 3]),
        "numbers that int32 cannot": lambda: builder.set_operand_value(a, [1.5, 2]),
        "106 is no operation code": lambda: builder.add_operation(106, [a], [b]),
        "DENSIFY is not supported": lambda: builder.add_operation(20000, [a], [b]),
        "no operand 7": lambda: builder.add_operation(nnapi.NEG, [7], [b]),
        "no outputs": builder.finish,
    }.items():
        with pytest.raises(opsetc.ModelError, match=message):
            call()
    builder.add_operation(nnapi.NEG, [a], [b])
    builder.add_operation(nnapi.NEG, [b], [a])
    builder.identify_inputs_and_outputs([], [b])
    with pytest.raises(opsetc.ModelError, match=r"cycle through operation . \(NEG\)"):
        builder.finish()


def test_integers_round_down_and_casts_clamp():
    batch, a, b = Batch(), np.int32([-5, 5, -5, 5, -6, 0]), np.int32([2, -2, -2, 2, 3, -7])
    batch.add("DIV", [a, b, 0], np.int32([-3, -3, 2, 2, -2, 0]))
    batch.add("DIV", [np.tile(a, 200), np.tile(b, 200), 0], np.tile(a // b, 200))
    for name in ("CAST", "CAST_EX"):
        for dtype in ("int32", "float32", "float16"):
            batch.add(
                name, [np.array([-1, 256, 7, -300, 1000], dtype)], Quantized(np.uint8([0, 255, 7, 0, 255]), 4.0, 9)
            )
    batch.check()


def test_the_value_of_a_pad_is_clamped():
    batch, pads = Batch(), [[1, 2]]
    for dtype, value, clamped in (("uint8", 256, 255), ("uint8", -1, 0), ("int8", 200, 127), ("int8", -129, -128)):
        x = Quantized(np.array([3, 4], dtype), 0.5, 1)
        batch.add("PAD_V2", [x, pads, value], x._replace(array=np.pad(x.array, pads, constant_values=clamped)))
    batch.check()


def test_finely_quantised_numbers_are_compared_as_reals():
    batch, a, b = Batch(), Quantized(np.uint8([2, 3, 4, 5]), 2**-12, 0), Quantized(np.uint8([3, 3, 3, 3]), 2**-11, 1)
    comparisons = {"EQUAL": np.equal, "NOT_EQUAL": np.not_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal}
    for name, function in (comparisons | {"GREATER": np.greater, "GREATER_EQUAL": np.greater_equal}).items():
        batch.add(name, [a, b], function(a.real, b.real))
    batch.check()


def test_signed_bilinear_resizing_does_not_drift():
    batch, row = Batch(), np.resize(np.int8([-120, 120]), 100)
    want = np.round(np.interp(np.arange(300) / 3, np.arange(100), row)).astype("int8")
    x, y = (Quantized(array.reshape(1, 1, -1, 1), 0.5, 3) for array in (row, want))
    batch.add("RESIZE_BILINEAR", [x, 300, 1], y)
    batch.check()
