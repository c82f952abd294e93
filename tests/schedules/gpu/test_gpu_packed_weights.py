"""Packed weights and matmuls of few rows, on OpenCL and on the stand-in for CUDA."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.compilation import options_for
from opsetc.graph import constant
from opsetc.graph.nodes import quantized_constant
from opsetc.graph.quantized import NF4, QuantizedTensor
from opsetc.lowering.build import Build
from opsetc.lowering.memory import Weights
from opsetc.lowering.program import Program
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.movement import take, transpose
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import assert_close, check, model_of, noise, optimised
from support.cuda_stand_in import standing_in
from support.layers import candidate_modules, windows
from support.packed_weights import FORMATS, check_matmul, check_rounded, compressed
from support.rough_data import assert_local, rough_inputs

formats, seeds = st.sampled_from([*FORMATS, "float32"]), st.integers(0, 999)


@pytest.fixture(params=["cuda-sm_90", "opencl"])
def gpu(request):
    if request.param != "opencl":
        with standing_in():
            yield request.param
        return
    if not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("needs an OpenCL driver, such as PoCL")
    yield request.param


cuda = pytest.mark.parametrize("gpu", ["cuda-sm_90"], indirect=True)


def algorithms(module):
    return [kernel.get("algorithm", kernel["op"]) for kernel in module.description["kernels"]]


def random_codes(seed, shape):
    """A matrix with any mixture of width, levels, block, scales and zero points, and its floats."""
    rng = np.random.default_rng(seed)
    bits, block = int(rng.choice([2, 4, 4, 8])), int(rng.choice([8, 9, 12, 16, 32, 128, shape[0]]))
    codes, grid = rng.integers(0, 2**bits, shape), (-(-shape[0] // block), shape[1])
    levels = NF4[:: 16 // 2**bits] if bits < 8 and rng.random() < 0.3 else None
    scales = rng.uniform(-1, 1, grid) * 10 ** rng.uniform(-4, 1, grid) * (rng.random(grid) > 0.02)
    scales = scales.astype(rng.choice(["float32", "float16", "bfloat16"])).astype("float32")
    kinds = [0, 2 ** (bits - 1), 1.5, 0.3, rng.integers(0, 2**bits, grid), rng.uniform(-3, 9, grid)]
    zero_points = np.broadcast_to(kinds[rng.integers(len(kinds))], grid).astype("float32")
    of_row = np.arange(shape[0]) // block
    floats = ((codes if levels is None else levels[codes]).astype("float32") - zero_points[of_row]) * scales[of_row]
    tensor = QuantizedTensor.of(codes.astype("uint8"), scales, zero_points, (block, 1), levels)
    return quantized_constant(tensor), floats


def any_weights(seed, shape):
    return (
        random_codes(seed, shape)
        if seed % 3
        else compressed(["float16", "bfloat16", "float32"][seed // 3 % 3], shape, 0)
    )


def check_setting(gpu, algorithm, rows, sizes, seed):
    weights, floats = any_weights(seed, sizes)
    model = model_of(lambda x: MatMul()(x, weights), noise(1, rows, sizes[0]))
    (module,) = candidate_modules(model, algorithm, gpu, seed=seed)
    for name, x in rough_inputs((1, rows, sizes[0])):
        assert_local(module.run([x])["out0"], x, floats.T[None, :, :, None], [Window(rows, 1)], label=name)


SIZES = st.sampled_from([(96, 70), (301, 33), (1024, 12), (1730, 5), (16, 264)])


@settings(max_examples=8)
@given(st.integers(1, 4), SIZES, seeds)
def test_any_setting_for_few_rows(gpu, rows, sizes, seed):
    check_setting(gpu, "few_rows", rows, sizes, seed)


@settings(max_examples=5)
@given(st.sampled_from([1, 7, 40]), SIZES, seeds)
def test_any_tiling_unpacks(gpu, rows, sizes, seed):
    check_setting(gpu, "implicit", rows, sizes, seed)


@pytest.mark.parametrize(
    ("gpu", "format"),
    [("cuda-sm_90", "float32"), ("cuda-sm_75", "nf4"), ("opencl", "uint4 with zero points")],
    indirect=["gpu"],
)
def test_matmul_of_any_number_of_rows(gpu, format):
    check_matmul(format, 150, 70, gpu, counts=(0, 1, 4, 5))


@settings(max_examples=3)
@given(formats, windows(ranks=(1, 2), kernels=(1, 3)), st.sampled_from([(1, 70, 67), (2, 48, 64)]), seeds)
def test_convolution(gpu, format, axes, sizes, seed):
    weights, floats = compressed(format, (*sizes, *(axis.kernel for axis in axes)), 2)
    x = noise(1, *(axis.size for axis in axes), sizes[0] * sizes[2])
    (module,) = candidate_modules(model_of(lambda x: convolve(x, weights, axes), x), "implicit", gpu, seed=seed)
    assert_local(module.run([x])["out0"], x, floats, axes)


@cuda
def test_levels_beside_a_tiling_that_fills_shared_memory(gpu):
    (weights, floats), x = compressed("nf4", (256, 64), 0), noise(32, 256)
    tiling = {"rows": 32, "columns": 64, "depth": 32, "splits": 1}
    (module,) = candidate_modules(model_of(lambda x: MatMul()(x, weights), x), "implicit", gpu, where=tiling)
    assert_close(module.run([x])["out0"], x @ floats)


@cuda
def test_few_rows_in_groups_through_a_transpose_with_an_epilogue(gpu):
    weights, _ = compressed("int4", (3, 64, 40), 1)

    def build(x, residual):
        return Relu()(MatMul()(transpose(x, [0, 2, 1]), weights) + noise(40) + residual)

    assert algorithms(check(build, noise(3, 64, 2), noise(3, 2, 40), target=gpu)) == ["few_rows"]


@cuda
@pytest.mark.parametrize("format", ["float32", "int8 by channel"])
def test_long_sums_of_few_rows_do_not_drift(gpu, format):
    x, codes = np.full((1, 200_003), 0.1, "float32"), np.tile(np.arange(60, 124, dtype="int8"), (200_003, 1))
    tensor = QuantizedTensor.of(codes, np.float32(0.0071))
    weights = constant(tensor.floats()) if format == "float32" else quantized_constant(tensor)
    model = model_of(lambda x: MatMul()(x, weights), x)
    (module,) = candidate_modules(model, "few_rows", gpu, where={"columns": 64, "threads": 32})
    np.testing.assert_allclose(module.run([x])["out0"], x.astype("float64") @ tensor.floats(), rtol=4e-6)


@cuda
def test_few_rows_count_exactly_with_weights_that_are_whole_once_scaled(gpu):
    rng = np.random.default_rng(0)
    mask, x = rng.random((256, 64)) < 0.05, rng.integers(0, 2**19, (1, 256))
    weights = quantized_constant(QuantizedTensor.of((127 * mask).astype("int8"), np.float32(1 / 127)))
    module = opsetc.compile(model_of(lambda x: MatMul()(x, weights), x.astype("float32")), gpu)
    np.testing.assert_array_equal(module.run([x.astype("float32")])["out0"], x @ mask)


@cuda
def test_weights_that_overflow_are_infinite(gpu):
    tensor = QuantizedTensor.of(np.tile(np.arange(64, dtype="int8"), (64, 1)), np.float32(1e37))
    x = np.full((1, 64), 1e-9, "float32")
    module = opsetc.compile(model_of(lambda x: MatMul()(x, quantized_constant(tensor)), x), gpu)
    np.testing.assert_allclose(module.run([x])["out0"], x @ tensor.floats(), rtol=1e-5)


@cuda
def test_a_dynamic_batch_keeps_its_workload_and_its_old_records(gpu):
    weights, x = noise(96, 70), noise(9, 96)
    model, options = model_of(lambda x: MatMul()(x, weights), x, shapes={0: ["n", 96]}), options_for(gpu, "f32", 1)
    old = {"algorithm": "implicit", "rows": 16, "columns": 32, "depth": 8, "tall": 4, "wide": 4, "splits": 2}
    for choices, algorithm in (({}, "few_rows"), ({"f32 n1 1 c96>70 open": old}, "implicit")):
        module = opsetc.Module(Build(model, optimised(model, options), replace(options, choices=choices), 1))
        assert algorithms(module) == [algorithm]
        for rows in (1, 4, 9):
            assert_close(module.run([x[:rows]])["out0"], x[:rows] @ weights)


@settings(max_examples=4)
@given(st.sampled_from([(700, 48), (900, 37)]), st.booleans(), seeds)
def test_embedding(gpu, sizes, is_tied, seed):
    count, (weights, floats) = sizes[0], any_weights(seed, sizes[::-1])
    indices = np.array([[0, count - 1, -1, -count, count, -count - 1, 333]])

    def build(indices):
        rows = take(transpose(weights, [1, 0]), indices)
        return [rows, MatMul()(rows, weights)] if is_tied else [rows]

    got = opsetc.compile(model_of(build, indices), gpu).run([indices])
    want = np.where(((indices >= -count) & (indices < count))[..., None], floats.T[indices % count], 0)
    np.testing.assert_array_equal(got["out0"], want)
    if is_tied:
        assert_close(got["out1"], want @ floats)


@pytest.mark.parametrize("gpu", ["opencl"], indirect=True)
@pytest.mark.parametrize(("format", "bits"), [("float32", 32), ("float16", 16), ("uint2", 2.5), ("nf4", 5)])
def test_a_table_and_layers_of_few_and_many_rows_store_their_weights_once(gpu, format, bits):
    weights, _ = compressed(format, (256, 512), 0)

    def build(indices, x):
        return [MatMul()(take(transpose(weights, [1, 0]), indices), weights), MatMul()(x, weights)]

    model = model_of(build, np.arange(9), noise(1, 256), shapes={0: ["rows"]})
    options, stored = options_for(gpu, "f32", 1), Weights(io.BytesIO())
    Program(optimised(model, options), model.input_names, options, stored, Path())
    assert 0 <= stored.size - weights.size * bits / 8 < 1000


@pytest.mark.parametrize(
    ("gpu", "layout"), [("cuda-sm_90", (4, 32, True, 300, 24)), ("opencl", (8, 256, False, 512, 16))], indirect=["gpu"]
)
def test_activations_in_8_bits(gpu, layout):
    assert not any("host" in name for name in algorithms(check_rounded(layout, gpu)))
