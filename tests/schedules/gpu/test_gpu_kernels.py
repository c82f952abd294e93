"""The GPU templates, on whatever OpenCL device there is. With --opsetc-target, on that target."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc import opset13 as ops
from opsetc.compilation import options_for
from opsetc.graph import constant
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import concat, transpose
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.windows import Window
from support import assert_close, check, noise, optimised
from support.layers import check_candidates, layer, windows

few = settings(max_examples=5)


@pytest.fixture(scope="module")
def gpu(pytestconfig):
    (target,) = pytestconfig.getoption("opsetc_target") or ["opencl"]
    if target == "opencl" and not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("needs an OpenCL driver, such as PoCL")
    return target


def algorithms(module):
    return [kernel.get("algorithm", kernel["op"]) for kernel in module.description["kernels"]]


@few
@given(
    windows(),
    st.sampled_from([3, 8, 20]),
    st.sampled_from([5, 36, 70]),
    st.sampled_from([1, 1, 2]),
    st.booleans(),
    st.integers(0, 99),
)
def test_implicit_products(gpu, axes, channels, columns, groups, is_dynamic, seed):
    build, arrays, shapes = layer(axes, channels, columns, groups, batch=2, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="implicit", target=gpu, shapes=shapes, seed=seed)


@pytest.mark.parametrize(
    ("kernel", "channels", "is_dynamic"), [(3, 16, False), (3, 13, True), (5, 12, False), (2, 12, False)]
)
def test_winograd(gpu, kernel, channels, is_dynamic):
    axes = [Window(11, kernel, before=1, after=2), Window(9, kernel, before=1)]
    build, arrays, shapes = layer(axes, channels, channels + 4, batch=2, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="winograd", target=gpu, shapes=shapes, seed=kernel + channels)


@few
@given(windows(kernels=(1, 3, 5, 9)), st.sampled_from([6, 24]), st.booleans(), st.integers(0, 99))
def test_depthwise(gpu, axes, groups, is_dynamic, seed):
    build, arrays, shapes = layer(axes, 1, 1, groups, batch=2, is_dynamic=is_dynamic)
    check_candidates(build, *arrays, algorithm="depthwise", target=gpu, shapes=shapes, seed=seed)


@pytest.mark.parametrize(
    ("dtype", "weight_type", "channels", "groups"),
    [("uint8", "int8", 48, 1), ("int8", "int8", 12, 2), ("uint8", "int16", 35, 1)],
)
def test_integer_products_are_exact(gpu, dtype, weight_type, channels, groups):
    rng, axes = np.random.default_rng(0), [Window(7, 3, before=1, after=1), Window(6, 3, 2, before=2)]
    x = rng.integers(0, 256, (1, 7, 6, groups * channels)).astype(dtype)
    weights = rng.integers(-128, 128, (groups, 18, channels, 3, 3)).astype(weight_type)
    check_candidates(lambda x: convolve_integers(x, constant(weights), axes, 101), x, algorithm="implicit", target=gpu)


def test_a_convolution_reads_the_parts_of_a_concatenation(gpu):
    convolve, (x, residual), _ = layer([Window(9, 3, before=1, after=1)] * 2, 28, 16)
    for algorithm in ("implicit", "winograd"):
        arrays = x[..., :8], x[..., 8:], residual
        check_candidates(lambda a, b, r: convolve(concat([a, b], -1), r), *arrays, algorithm=algorithm, target=gpu)


@pytest.mark.parametrize("sizes", [(20, 24, 36), (17, 9, 33)], ids=["quads", "ragged"])
def test_matrices_known_only_at_run_time_are_read_either_way_round(gpu, sizes):
    rows, depth, columns = sizes

    def build(a, a_flipped, b, b_flipped):
        lefts, rights = (a, transpose(a_flipped, [0, 2, 1])), (b, transpose(b_flipped, [1, 0]))
        return [BatchMatMul()(left, right) for left, right in zip(lefts, rights)]

    arrays = noise(3, rows, depth), noise(3, depth, rows), noise(depth, columns), noise(columns, depth)
    assert algorithms(check(build, *arrays, target=gpu)) == ["implicit"] * 2


def test_reductions_with_few_and_many_results(gpu):
    arrays = noise(3, 50_000), noise(700, 37), noise(5, 300, dtype="int8"), noise(1 << 18), noise(40, 70, dtype="bool")

    def build(*values):
        pairs = itertools.product(values[:2], (0, 1))
        others = [reduce("max", values[2], [1]), reduce("min", values[3], [0]), reduce("min", values[4], [0])]
        return [*(reduce("sum", x, [axis]) for x, axis in pairs), *others, Softmax(-1)(values[0])]

    check(build, *arrays, target=gpu)


def test_arithmetic_keeps_its_meaning_in_c(gpu):
    """C promotes narrow integers, its `max` drops NaNs, and TVM would print constants with seven digits."""
    small, real = np.array([0, 100, 200, 255], "uint8"), np.array([np.nan, -np.inf, 1 / 3, 65520], "float32")
    a, x = ops.parameter([4], "u8"), ops.parameter([4], "f32")
    outputs = [ops.divide(a * a, ops.constant(np.uint8(3))), ops.maximum(x, ops.negative(x)), ops.convert(x, "f16")]
    outputs += [ops.equal(x, ops.constant(real)), ops.convert(ops.convert(x, "f64"), "f16")]
    with np.errstate(over="ignore"):
        want = [small * small // 3, np.abs(real), real.astype("float16"), real == real, real.astype("float16")]
    for got, expected in zip(opsetc.compile(opsetc.Model(outputs, [a, x]), gpu).run([small, real]).values(), want):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_sequential_ops_visit_the_host(gpu):
    x = ops.parameter([5000], "f32")
    module, values = opsetc.compile(opsetc.Model([ops.non_zero(ops.relu(x))], [x]), gpu), noise(5000)
    assert any(name.endswith("on the host") for name in algorithms(module))
    for array in (values, -values):
        assert_close(*module.run([array]).values(), np.array(np.nonzero(array > 0)))


@pytest.mark.parametrize("kind", ["pool", "filter"])
def test_the_host_takes_all_that_was_fused_for_the_gpu(gpu, kind):
    """For these few channels the CPU has templates of its own, which fuse less. OpenCL leaves f64 to the host."""
    x = ops.parameter([1, 2, 20, 20], "f32")
    if kind == "pool":
        y = ops.avg_pool(x, [1, 1], [0, 0], [0, 0], [3, 3], True)
    else:
        y = ops.convolution(ops.concat([x, ops.relu(x)], 1), noise(2, 4, 3, 3), [1, 1], [0, 0], [0, 0], [1, 1])
    model = opsetc.Model([ops.convert(ops.convert(y, "f64") * ops.constant(np.float64(1 / 3)), "f32")], [x])
    arrays = [noise(1, 2, 20, 20)]
    assert_close(opsetc.compile(model, gpu).run(arrays), opsetc.interpret(model, arrays))


def test_a_check_that_fails_on_the_gpu_names_its_node_and_spares_the_next_run(gpu):
    x, indices = ops.parameter([4], "f32"), ops.parameter([2], "i64")
    module = opsetc.compile(opsetc.Model([ops.gather_elements(x, indices, 0, name="pick")], [x, indices]), gpu)
    with pytest.raises(opsetc.InputError, match=r"pick.*range"):
        module.run([noise(4), np.array([0, 4])])
    assert_close(*module.run([noise(4), np.array([3, 0])]).values(), noise(4)[[3, 0]])


def test_an_embeddings_indices_are_checked_without_waiting_for_the_gpu(gpu):
    text = """<ir_version: 8, opset_import: ["": 17]>
    net (float[4, 2] table, int64[300] ids) => (float[300, 2] y) { y = Gather(table, ids) }"""
    model, table, ids = opsetc.read(onnx.parser.parse_model(text)), noise(4, 2), np.arange(300) % 4
    options = options_for(gpu, "f32", 1)
    program = Program(optimised(model, options), model.input_names, options, Weights(io.BytesIO()), Path())
    assert "opsetc_gpu_read" not in program.source
    module = opsetc.compile(model, gpu)
    for _ in range(3):
        assert_close(module.run([table, ids])["y"], table[ids])
        with pytest.raises(opsetc.InputError, match="out of range"):
            module.run([table, ids + (np.arange(300) == 299)])


def test_compiling_leaves_tvms_switches_as_they_were(gpu, monkeypatch):
    monkeypatch.delenv("TVM_COMPILE_FORCE_FALLBACK", raising=False)
    x = ops.parameter([4], "f32")
    opsetc.compile(opsetc.Model([ops.relu(x)], [x]), gpu)
    assert "TVM_COMPILE_FORCE_FALLBACK" not in os.environ
