"""The CPU's fused attention, and the forms of it that exporters write."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import widened
from opsetc.relay_ops.core.movement import move_axis, narrow, transpose
from support import CPU_TARGETS, assert_close, check, needs_qemu, noise, optimised
from support.attention import (
    CAPPED,
    FILLED,
    LOWEST,
    PLAIN,
    ZEROING,
    causal,
    check_windows,
    compiled,
    exported,
    operands,
    softmax_attention,
    step,
)
from support.onnx_oracle import check_with_onnxruntime, parse, run_onnxruntime


@settings(max_examples=6)
@given(
    st.sampled_from([3, 16, 40, 128]),
    st.sampled_from([1, 24, 80]),
    st.sampled_from([1, 2, 5, 6]),
    st.sampled_from([1, 70, 1000]),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    st.sampled_from(CPU_TARGETS),
)
def test_windows_over_shared_keys(depth, columns, sharers, window, dtype, target):
    check_windows(depth, columns, sharers, window, dtype, target)


@needs_qemu
@pytest.mark.sample
def test_neon():
    check_windows(22, 32, 3, 70, "float16", "neoverse-n1")


@pytest.fixture(scope="module")
def masked():
    return compiled(Attention(0.25), *operands(2, 2), causal(2, 2))


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4, -30.0])
@pytest.mark.parametrize("loudness", [1, 3000], ids=["quiet", "loud"])
def test_a_block_is_skipped_only_if_the_mask_outweighs_its_scores(masked, hidden, loudness):
    queries, keys, values = operands(150, 200)
    keys[:, :, 190] *= loudness
    bias = causal(150, 200, hidden)
    assert_close(masked(queries, keys, values, bias), softmax_attention(queries, keys, values, 0.25, bias))


@pytest.mark.parametrize("rows", [1, 40])
def test_huge_padding_on_the_left_does_not_overflow(masked, rows):
    queries, keys, values = operands(rows, 300)
    want = softmax_attention(queries, keys[:, :, 200:], values[:, :, 200:], 0.25, 0)
    bias = np.zeros((rows, 300), "float32")
    bias[:, :200], values[:, :, :200] = LOWEST, 3e38
    assert_close(masked(queries, keys, values, bias), want)


@pytest.mark.parametrize("rows", [1, 20])
def test_many_keys_do_not_drift(masked, rows):
    queries, keys, values = operands(rows, 100_000)
    got = masked(queries, keys * 0, values * 0 + 0.1, np.zeros((rows, 100_000), "float32"))
    np.testing.assert_allclose(got, 0.1, rtol=4e-6)


@pytest.mark.parametrize(("rows", "length"), [(0, 5), (1, 0), (20, 0), (0, 0)])
def test_no_queries_or_no_keys(masked, rows, length):
    got = masked(*operands(rows, length), np.zeros((rows, length), "float32"))
    assert_close(got, np.zeros((2, 3, rows, 16), "float32"))


def test_a_cache_is_read_where_it_lies():
    """Through a crop that has another reader, a transpose and a widening."""

    def build(queries, buffer):
        live = narrow(buffer, 2, 0, queries.shape[2] + 30)
        return [Attention(scale)(queries, move_axis(widened(live), 2, 3), widened(live)) for scale in (0.3, 0.1)]

    arrays = noise(1, 2, 5, 16), noise(1, 2, 64, 16, dtype="float16")
    module = check(build, *arrays, shapes={0: [1, 2, "rows", 16], 1: [1, 2, "room", 16]})
    assert {x["op"] for x in module.description["kernels"]} == {"Attention"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_tensor_as_every_operand_and_as_the_residual(dtype):
    def build(x):
        heads = widened(transpose(x, [0, 2, 1, 3]))
        attended = Attention(0.3)(heads, move_axis(heads, 2, 3), heads)
        return attended + heads, Attention(0.1)(heads, move_axis(heads, 2, 3), heads)

    check(build, noise(2, 20, 3, 16, dtype=dtype))


@pytest.mark.parametrize(
    ("softmax", "dtype", "hidden"),
    [
        (PLAIN, "float32", LOWEST),
        (ZEROING, "float32", -np.inf),
        (CAPPED, "float32", LOWEST),
        (FILLED, "float32", LOWEST),
        (ZEROING, "float16", -np.inf),
    ],
    ids=["plain", "zeroing", "capped", "filled", "f16"],
)
def test_exported_decoders_fuse(softmax, dtype, hidden):
    proto = exported(dtype, softmax)
    check_with_onnxruntime(proto, *(step(*sizes, dtype, hidden) for sizes in [(140, 0), (1, 140), (3, 20)]))
    names = [node.op.name for node in optimised(opsetc.read(proto)).nodes]
    assert "Attention" in names and not {"Softmax", "Multiply"} & set(names)
    expanded = [node.outputs[0] for node in optimised(opsetc.read(proto)).nodes if node.op.name == "Expand"]
    assert {x.shape[1] for x in expanded} == {1}  # only the mask, whose sizes may be 1, and no repeated heads


@pytest.mark.parametrize(
    "proto",
    [
        exported("float32", PLAIN),
        exported("float32", ZEROING),
        exported("float32", FILLED),
        parse(
            """g (float[b, 6, s, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v, float[b, 2, p, 16] past_k,
            float[b, 2, p, 16] past_v, float[b, 1, s, total] mask) => (y, ks, vs) {
            y, ks, vs = Attention<is_causal = 1>(q, k, v, "", past_k, past_v) }""",
            opset=23,
        ),
    ],
    ids=["plain", "zeroing", "filled", "causal"],
)
def test_nan_in_skipped_blocks_spreads_as_in_onnxruntime(proto):
    module = opsetc.compile(proto)
    for operand, number in [(1, np.nan), (2, np.nan), (2, np.inf), (0, np.nan)]:
        arrays = step(200, 0)
        arrays[operand][0, 1, 195, 3] = number
        assert_close(module.run(arrays)["y"], run_onnxruntime(proto, arrays)[0])
