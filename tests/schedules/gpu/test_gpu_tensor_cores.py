"""Products of f16 and bf16 models on tensor cores, and each form that an operand can reach those in."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc import opset13 as ops
from opsetc.compilation import options_for
from opsetc.dtypes import numpy_type
from opsetc.graph import constant
from opsetc.passes.pipeline import PIPELINE
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.half_products import HalfConv, HalfMatMul
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import concat, transpose
from opsetc.relay_ops.core.quantization import Dequantize
from opsetc.relay_ops.core.windows import Window, pads_of
from opsetc.schedules import backend_for
from opsetc.schedules.layer import Layer
from support import assert_close, model_of, noise, optimised
from support.cuda_stand_in import standing_in
from support.layers import candidate_modules, windows
from support.rough_data import assert_local, check_algorithm, input_shape, rough_inputs, weights_for

TARGET = "cuda-sm_90"
HALVES = ["float16", "bfloat16"]
SMALL = [Window(9, 3, before=1, after=1), Window(10, 3, before=1)]


@pytest.fixture(autouse=True, scope="module")
def driver():
    with standing_in() as driver:
        yield driver


def rounded(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(numpy_type(dtype)).astype("float32")


def half_convolution(axes, weights, dtype):
    op = HalfConv(tuple(x.stride for x in axes), tuple(x.dilation for x in axes), dtype)
    return lambda x: op(x, constant(weights), pads_of(axes))


def assert_product(got, a, b, dtype):
    """Products of halves are exact in f32, so only the sums round."""
    a, b = (rounded(x, dtype).astype("float64") for x in (a, b))
    assert (np.abs(got - a @ b) <= 1e-5 * (np.abs(a) @ np.abs(b))).all()


@settings(max_examples=6)
@given(windows(), st.sampled_from([3, 8, 20, 48]), st.sampled_from([5, 72]), st.integers(1, 2), st.integers(0, 999))
def test_a_convolution_rounds_its_operands_and_sums_in_f32(axes, channels, columns, groups, seed):
    dtype, weights = HALVES[seed % 2], weights_for(axes, channels, columns, groups)
    x = noise(*input_shape(axes, weights))
    model = model_of(half_convolution(axes, weights, dtype), x)
    for module in candidate_modules(model, "tensor", TARGET, seed=seed):
        assert_local(module.run([x])["out0"], rounded(x, dtype), rounded(weights, dtype), axes)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("form", ["stored", "converted first", "converted in the loop"])
def test_rough_data(dtype, form):
    weights, stored = weights_for(SMALL, 24, 37, 2), numpy_type(dtype if form == "stored" else "float32")
    model = model_of(half_convolution(SMALL, weights, dtype), np.zeros(input_shape(SMALL, weights), stored))
    where = {"converts_first": int(form == "converted first")}
    (module,) = candidate_modules(model, "tensor", TARGET, where=where)
    for name, x in rough_inputs(input_shape(SMALL, weights)):
        with np.errstate(over="ignore"):
            got = module.run([x.astype(stored)])["out0"]
        assert_local(got, rounded(x, dtype), rounded(weights, dtype), SMALL, label=name)


@pytest.mark.parametrize(("channels", "is_dynamic"), [(32, False), (21, True)])
def test_fast_may_split_its_input_once(driver, channels, is_dynamic):
    weights, where = weights_for(SMALL, channels, 40), {"converts_first": 1}
    check_algorithm("tensor", SMALL, weights, is_dynamic, "fast", target=TARGET, where=where)
    assert b"ldmatrix" in driver.compiled[-1][1].ptx


def test_joined_inputs_are_converted_together():
    weights, parts = weights_for(SMALL, 15, 24), (noise(2, 9, 10, 8), noise(2, 9, 10, 7))
    model = model_of(lambda *x: half_convolution(SMALL, weights, "float16")(concat(x, -1)), *parts)
    (module,) = candidate_modules(model, "tensor", TARGET, where={"converts_first": 1})
    x = rounded(np.concatenate(parts, -1), "float16")
    assert_local(module.run(parts)["out0"], x, rounded(weights, "float16"), SMALL)


def operands(kind, depth, columns, dtype):
    """The right operand's values, the arrays that it adds to the inputs, and how to make it of them."""
    b = noise(depth, columns)
    if kind == "codes":
        codes = np.random.default_rng(0).integers(-8, 8, b.shape, "int8")
        return codes * np.float32(0.37), [], lambda: Dequantize()(codes, np.float32(0.37), np.int8(0))
    if kind == "transposed input":
        return b, [b.T.copy()], lambda x: transpose(x, [1, 0])
    return (b, [b], lambda x: x) if kind == "input" else (b, [], lambda: constant(rounded(b, dtype)))


@pytest.mark.parametrize(("depth", "columns", "dtype"), [(160, 128, "float16"), (75, 67, "bfloat16")])
@pytest.mark.parametrize(
    ("kind", "converts_first"),
    [("weights", 0), ("weights", 1), ("strips", 0), ("strips", 1), ("codes", 0), ("input", 0), ("transposed input", 0)],
)
def test_each_form_of_a_right_operand_is_read_without_bank_conflicts(
    driver, kind, converts_first, depth, columns, dtype
):
    depth += -depth % 8 * converts_first
    a, (b, arrays, make) = noise(70, depth), operands(kind, depth, columns, dtype)
    model = model_of(lambda a, *x: HalfMatMul(kind == "strips", dtype)(a, make(*x)), a, *arrays)
    (module,) = candidate_modules(model, "tensor", TARGET, seed=depth, where={"converts_first": converts_first})
    accesses, conflicts = driver.bank_conflicts(lambda: assert_product(module.run([a, *arrays])["out0"], a, b, dtype))
    assert (accesses > 0, conflicts) == (True, 0)


def test_the_copies_past_a_single_column_stay_aligned():
    a, b, x = noise(3, 24, 4).astype("float16"), noise(24, 1).astype("float16"), ops.parameter([3, 24, 4], "f16")
    model = opsetc.Model([ops.matmul(ops.transpose(x, [0, 2, 1]), ops.constant(b), False, False)], [x])
    want = a.swapaxes(1, 2).astype("float64") @ b
    assert_close(opsetc.compile(model, TARGET).run([a]), [want.astype("float16")])


def test_fast_leaves_codes_packed():
    a, (b, _, make) = noise(70, 96), operands("codes", 96, 64, "float32")
    (module,) = candidate_modules(model_of(lambda a: BatchMatMul()(a, make()), a), "tensor", TARGET, "fast")
    assert (np.abs(module.run([a])["out0"] - a.astype("float64") @ b) <= 1e-4 * (np.abs(a) @ np.abs(b))).all()


def test_long_products_do_not_drift():
    a, b = np.full((16, 40_000), 0.1, "float32"), np.tile(np.linspace(0.3, 1, 32, dtype="float32"), (40_000, 1))
    model = model_of(lambda a: HalfMatMul()(a, constant(b)), a)
    (module,) = candidate_modules(model, "tensor", TARGET, where={"splits": 1})
    assert_product(module.run([a])["out0"], a, b, "float16")


# Which products may round


def products_of(model, target=TARGET):
    """For each: the type that it may round to, and that of its input."""
    options = options_for(target, "f32", 1)
    graph = optimised(model, options)
    assert all(x.holds(graph, backend_for(options)) for x in PIPELINE[-1].leaves)
    nodes = [x for x in graph.nodes if isinstance(x.op, BatchMatMul)]
    return [(getattr(x.op, "rounds_to", None), x.inputs[0].dtype) for x in nodes]


def dense(x, dtype, seed=0):
    weights = ops.convert(ops.constant(noise(64, 64, seed=seed) / 8), dtype)
    return ops.relu(ops.matmul(x, weights, False, False))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_layer_stores_halves_only_for_layers(dtype):
    x = ops.parameter([128, 64], dtype)
    residual = dense(dense(x, dtype), dtype, 1)
    model = opsetc.Model([dense(residual, dtype, 2) + residual], [x])
    assert products_of(model) == [(dtype, dtype), (dtype, dtype), (dtype, "float32")]
    assert {x for target in ("cuda-sm_75", "opencl", "host") for x in products_of(model, target)} == {(None, "float32")}
    module, array = opsetc.compile(model, TARGET), noise(128, 64).astype(numpy_type(dtype))
    assert [x["algorithm"] for x in module.description["kernels"]] == ["tensor"] * 3
    assert all(Layer.from_key(x["workload"]).key == x["workload"] for x in module.description["kernels"])
    assert_close(module.run([array]), opsetc.interpret(model, [array]))


def test_products_in_f32_never_round():
    x = ops.parameter([128, 64], "f32")
    compressed = ops.convert(ops.constant(noise(64, 64).astype("float16")), "f32")
    y = ops.convert(ops.matmul(x, compressed, False, False), "f16")
    y = dense(ops.convert(dense(y, "f16"), "f32"), "f32")
    assert [dtype for dtype, _ in products_of(opsetc.Model([y], [x]))] == [None, "float16", None]


def test_an_unnamed_product_between_casts_stays_in_f32():
    a, b = noise(128, 64).astype("float16"), noise(64, 64)
    model = model_of(lambda a: cast(BatchMatMul()(cast(a, "float32"), constant(b)), "float16"), a)
    assert products_of(model) == [(None, "float32")]


def test_factors_that_are_folded_into_weights_may_leave_the_range_of_f16():
    x, factors = ops.parameter([128, 64], "f16"), np.tile(np.array([6e4, 1, 1e-4, 0], "float16"), 16)
    weights = (noise(64, 64) * np.tile([50, 1, 1e-4, 1], 16)).astype("float16")
    y = ops.matmul(x, ops.constant(weights), False, False) * ops.constant(factors)
    module = opsetc.compile(opsetc.Model([ops.convert(y, "f32")], [x]), TARGET)
    assert [x["algorithm"] for x in module.description["kernels"]] == ["tensor"]
    a, b = noise(128, 64).astype("float16"), weights.astype("float64") * factors
    (got,) = module.run([a]).values()
    assert (np.abs(got - a @ b) <= 2**-11 * (np.abs(a) @ np.abs(b))).all()
