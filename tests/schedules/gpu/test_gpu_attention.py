"""Attention on OpenCL and on the stand-in for CUDA."""

import random
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import opsetc
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import widened
from opsetc.relay_ops.core.movement import move_axis, narrow
from opsetc.schedules.gpu.attention import many_queries, tiling
from support import assert_close, check, model_of, noise
from support.attention import (
    LOWEST,
    ZEROING,
    causal,
    check_windows,
    compiled,
    exported,
    operands,
    softmax_attention,
    step,
)
from support.cuda_stand_in import standing_in
from support.decoders import WORDS, grouped_decoder, standard_decoder
from support.onnx_oracle import parse, run_onnxruntime

CUDA, OLD_CUDA, OPENCL = "cuda-sm_90", "cuda-sm_75", "opencl"


def device(target):
    if target == OPENCL and not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("needs an OpenCL driver, such as PoCL")
    return nullcontext() if target == OPENCL else standing_in()


@pytest.fixture(params=[CUDA, OPENCL])
def gpu(request):
    with device(request.param):
        yield request.param


@pytest.fixture
def stand_in():
    with standing_in() as stand_in:
        yield stand_in


def with_rows_of_keys(op):
    return lambda queries, keys, values, *extras: op(queries, move_axis(widened(keys), 2, 3), widened(values), *extras)


@pytest.mark.parametrize(
    ("depth", "columns", "sharers", "window", "dtype", "target"),
    [(40, 24, 3, 70, "float16", CUDA), (3, 1, 11, 1, "float32", OLD_CUDA), (16, 80, 1, 1000, "bfloat16", OPENCL)],
)
def test_windows_over_shared_keys(depth, columns, sharers, window, dtype, target):
    with device(target):
        check_windows(depth, columns, sharers, window, dtype, target)


def test_a_bias_with_rough_data(gpu):
    run = compiled(Attention(0.25), *operands(2, 2), causal(2, 2), target=gpu)
    for rows, length in [(0, 5), (1, 0), (20, 0)]:
        got = run(*operands(rows, length), np.zeros((rows, length), "float32"))
        assert_close(got, np.zeros((2, 3, rows, 16), "float32"))
    for rows, length in [(1, 300), (40, 300), (7, 700)]:
        queries, keys, values = operands(rows, length)
        keys[:, :, 290] *= 3000
        want = softmax_attention(queries, keys[:, :, 200:], values[:, :, 200:], 0.25, 0)
        bias = np.zeros((rows, length), "float32")
        bias[:, :200], values[:, :, :200] = LOWEST, 3e38  # huge padding on the left
        queries[1, 2, 0], want[1, 2, 0] = np.nan, np.nan
        assert_close(run(queries, keys, values, bias), want)
        assert np.isnan(run(queries, keys, values, bias - np.inf)).all()
    for rows in (1, 5):
        queries, keys, values = operands(rows, 40_000)
        got = run(queries, keys * 0, values * 0 + 0.1, np.zeros((rows, 40_000), "float32"))
        np.testing.assert_allclose(got, 0.1, rtol=4e-6)
        rising = np.tile(np.arange(40_000, dtype="float32") / 200, (rows, 1))  # earlier sums must keep shrinking
        assert_close(run(queries, keys, values, rising), softmax_attention(queries, keys, values, 0.25, rising))


def test_every_extra_at_once_and_garbage_in_unseen_keys(gpu):
    op = Attention(0.3, ("bias", "starts", "ends", "sinks"), softcap=2.0, zeroes_nan=True, bias_replaces=True)
    run = None
    for rows, length in [(2, 150), (70, 150), (6, 600)]:
        queries, keys, values = operands(rows, length, 8, 12)
        ends = np.arange(rows)[:, None] + length - rows - 9
        bias = np.where(noise(rows, length) > 1, np.float32(-1.5), np.float32(0))
        bias[-1], queries[0, 1, 0], values[1, 0, -20, 3] = -np.inf, np.nan, np.inf
        keys[:, :, :15], values[:, :, :15], keys[:, :, -10:], values[:, :, -10:] = np.nan, np.inf, np.inf, np.nan
        arrays = queries, keys, values, bias, ends - 50, ends, noise(rows, 1)
        run = run or compiled(op, *arrays, target=gpu)
        assert_close(run(*arrays), opsetc.interpret(model_of(with_rows_of_keys(op), *arrays), arrays)["out0"])


CAUSAL = """g (float[b, 6, s, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v, float[b, 2, p, 16] past_k,
    float[b, 2, p, 16] past_v, float[b, 1, s, total] mask) => (y, ks, vs) {
    y, ks, vs = Attention<is_causal = 1>(q, k, v, "", past_k, past_v) }"""


@pytest.mark.parametrize(
    ("proto", "target"),
    [(parse(CAUSAL, opset=23), CUDA), (exported("float32", ZEROING), OPENCL)],
    ids=["causal", "zeroing"],
)
def test_nan_spreads_as_in_onnxruntime(proto, target):
    with device(target):
        module = opsetc.compile(proto, target)
        for operand, number in [(1, 0), (1, np.nan), (2, np.nan), (2, np.inf), (0, np.nan)]:
            arrays = step(100, 0)
            arrays[operand][0, 1, 95, 3] = number
            assert_close(module.run(arrays)["y"], run_onnxruntime(proto, arrays)[0])


@pytest.mark.parametrize(
    ("depth", "columns", "is_dynamic", "target"), [(512, 512, False, CUDA), (37, 301, True, OPENCL)]
)
def test_any_size_of_head_with_keys_as_columns(depth, columns, is_dynamic, target):
    def build(queries, keys, values):
        return [Attention(depth**-0.5)(narrow(queries, 1, 0, rows), keys, values) for rows in (2, 19)]

    arrays = noise(2, 19, depth), noise(2, depth, 70), noise(2, 70, columns)
    shapes = {0: [2, 19, "depth"], 1: [2, "depth", 70], 2: [2, 70, "columns"]} if is_dynamic else None
    with device(target):
        module = check(build, *arrays, shapes=shapes, target=target)
    assert {x["op"] for x in module.description["kernels"]} == {"Attention"}


def test_the_copies_past_a_single_key_stay_aligned(stand_in):
    queries, keys, values = operands(20, 1, 8, 4)
    want = softmax_attention(queries, keys, values, 0.2, 0)
    check(with_rows_of_keys(Attention(0.2)), queries, keys, values, want=want, target=CUDA)


@pytest.mark.parametrize("seed", range(3))
def test_other_tilings(stand_in, monkeypatch, seed):
    monkeypatch.setattr(many_queries, "best_tiling", lambda x: random.Random(seed).choice(list(tiling.tilings(x))))
    queries, keys, values = operands(45, 150, 40, 72, sharers=2)
    want = softmax_attention(queries, keys, values, 0.2, 0)
    check(with_rows_of_keys(Attention(0.2)), queries, keys, values, want=want, target=[CUDA, OLD_CUDA][seed % 2])


@pytest.mark.parametrize(
    ("rows", "dtype", "rounds_to"),
    [(70, "float32", None), (70, "float16", None), (1, "float16", None), (70, "float16", "float16")],
)
def test_no_bank_conflicts_and_no_spills(stand_in, rows, dtype, rounds_to):
    queries, *cache = operands(rows, 100, 64, 64, sharers=2)
    arrays = queries, *(x.astype(dtype) for x in cache)
    module = opsetc.compile(model_of(with_rows_of_keys(Attention(0.125, rounds_to=rounds_to)), *arrays), CUDA)
    accesses, conflicts = stand_in.bank_conflicts(lambda: module.run(arrays))
    assert accesses and not conflicts
    assert set(re.findall(r"(\d+) bytes stack frame", stand_in.compiled[-1][1].log)) == {"0"}


@pytest.mark.parametrize(("rounds_to", "held"), [("float16", "float16"), ("bfloat16", "float32")])
def test_tensor_cores_round_only_the_operands_of_the_products(stand_in, rounds_to, held):
    queries, keys, values = (x.astype(rounds_to).astype("float32") for x in operands(75, 300, 40, 24))
    ends = np.arange(75)[:, None] + 200
    arrays = queries, keys.astype(held), values.astype(held), ends
    module = opsetc.compile(model_of(with_rows_of_keys(Attention(0.2, ("ends",), rounds_to=rounds_to)), *arrays), CUDA)
    assert f"opsetc_mma_{rounds_to}(" in stand_in.compiled[-1][0].partition("__global__")[2]
    mask = np.where(np.arange(300) < ends, 0, -np.inf)
    want, size = (softmax_attention(queries, keys, x, 0.2, mask) for x in (values, np.abs(values)))
    rounding = 2.0**-11 if rounds_to == "float16" else 2.0**-8  # of each weight
    assert (np.abs(module.run(arrays)["out0"] - want) <= rounding * size).all()


@pytest.mark.parametrize(("decoder", "target"), [(grouped_decoder, CUDA), (standard_decoder, OPENCL)])
def test_a_decoder_steps_as_on_the_cpu_and_never_copies_its_cache(decoder, target):
    with device(target):
        on_cpu, on_gpu = (opsetc.compile(decoder(), x, state="cache") for x in ("x86-64-v2", target))
        total = 0
        for tokens in (70, 1, 1, 3, 66, 1):
            total += tokens
            inputs = {
                "ids": np.random.default_rng(total).integers(0, WORDS, (1, tokens)),
                "check": np.zeros((1, 1), int),
            }
            inputs |= {"mask": np.ones((1, total), int)} if decoder is grouped_decoder else {}
            assert_close(on_gpu.run(inputs), on_cpu.run(inputs))
    on_heads = {x["op"] for x in on_gpu.description["kernels"] if re.match(r"f32\[batch,2,(?!tokens,)", x["output"])}
    assert on_heads == {"AppendState"}
