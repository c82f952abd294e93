"""The CPU's fused attention, and the forms of it that exporters write."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import widened
from opsetc.relay_ops.core.movement import move_axis, narrow, transpose
from support import CPU_TARGETS, assert_close, check, model_of, needs_opencl, needs_qemu, noise, optimised
from support.onnx_oracle import check_with_onnxruntime, parse, run_onnxruntime

LOWEST = np.finfo("float32").min
ROWS = [1, 3, 9, 50, 131]


def softmax_attention(queries, keys, values, scale, bias):
    scores = queries.astype("float64") @ keys.astype("float64").swapaxes(-1, -2) * scale + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values.astype("float64")).astype("float32")


def causal(rows, length, hidden=-np.inf):
    return np.triu(np.full((rows, length), hidden, "float32"), length - rows + 1)


def operands(rows, length, depth=16, columns=16, sharers=3):
    return [noise(2, sharers, rows, depth), noise(2, 1, length, depth, seed=1), noise(2, 1, length, columns, seed=2)]


def compiled(op, *arrays, target="host"):
    """For any numbers of queries and keys. The keys are not transposed."""
    names = [{2: "rows"}, {2: "length"}, {2: "length"}]
    names += [{0: "rows", 1: "length"} if name == "bias" else {0: "rows"} for name in op.extras]
    shapes = {i: [own.get(axis, n) for axis, n in enumerate(x.shape)] for i, (x, own) in enumerate(zip(arrays, names))}

    def build(queries, keys, values, *extras):
        return op(queries, move_axis(widened(keys), 2, 3), widened(values), *extras)

    module = opsetc.compile(model_of(build, *arrays, shapes=shapes), target)
    return lambda *arrays: module.run(arrays)["out0"]


def check_windows(depth, columns, sharers, window, dtype, target):
    run = None
    for rows, past in zip(ROWS, [300, 0, 70, 17, 0]):
        queries, *cache = operands(rows, rows + past, depth, columns, sharers)
        keys, values = (x.astype(dtype) for x in cache)
        ends = np.arange(rows)[:, None] + past + 1
        arrays = queries, keys, values, ends - window, ends
        run = run or compiled(Attention(0.2, ("starts", "ends")), *arrays, target=target)
        is_visible = (np.arange(rows + past) >= ends - window) & (np.arange(rows + past) < ends)
        assert_close(run(*arrays), softmax_attention(queries, keys, values, 0.2, np.where(is_visible, 0, -np.inf)))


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


def exported(dtype, softmax):
    """A layer of a Llama as PyTorch writes it: repeated heads, a scale on each side, and an added mask."""
    kind = {"float32": "float", "float16": "float16"}[dtype]
    repeats = (
        f"""{x}s = Concat<axis = 2>(past_{x}, {x})  {x}1 = Unsqueeze({x}s, two)  {x}2 = Expand({x}1, copies)
        {x}3 = Reshape({x}2, merged)"""
        for x in "kv"
    )
    return parse(
        f"""g ({kind}[b, 6, s, 16] q, {kind}[b, 2, s, 16] k, {kind}[b, 2, s, 16] v, {kind}[b, 2, p, 16] past_k,
            {kind}[b, 2, p, 16] past_v, {kind}[b, 1, s, total] mask) => (y, ks, vs) {{
        {" ".join(repeats)}  kt = Transpose<perm = [0, 1, 3, 2]>(k3)  a = Mul(q, root)  b = Mul(kt, root)
        product = MatMul(a, b)  {softmax}  y = MatMul(weights, v3) }}""",
        two=[2],
        copies=[1, 1, 3, 1, 1],
        merged=[0, 6, -1, 16],
        **{name: np.array(x, dtype) for name, x in {"root": 0.5, "zero": 0, "cap": 2, "fill": -6e4}.items()},
    )


def step(rows, past, dtype="float32", hidden=-np.inf):
    mask = np.stack([causal(rows, past + rows, hidden)] * 2)[:, None]
    mask[1, ..., : (past + rows) // 3] = hidden  # padding on the left, so some queries see nothing
    sizes = [(6, rows), (2, rows), (2, rows), (2, past), (2, past)]
    return [x.astype(dtype) for x in (*(noise(2, *size, 16, seed=i) for i, size in enumerate(sizes)), mask)]


PLAIN = "scores = Add(product, mask)  weights = Softmax(scores)"
ZEROING = "scores = Add(product, mask)  p = Softmax(scores)  bad = IsNaN(p)  weights = Where(bad, zero, p)"
FILLED = "hides = Less(mask, zero)  scores = Where(hides, fill, product)  weights = Softmax(scores)"
CAPPED = "x = Div(product, cap)  t = Tanh(x)  c = Mul(t, cap)  scores = Add(c, mask)  weights = Softmax(scores)"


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


@needs_opencl
@pytest.mark.sample
@pytest.mark.parametrize("softmax", [PLAIN, ZEROING], ids=["plain", "zeroing"])
def test_a_gpu_takes_or_expands_each_form(softmax):
    check_with_onnxruntime(exported("float32", softmax), step(9, 4, hidden=LOWEST), target="opencl")


@needs_opencl
@pytest.mark.sample
def test_a_gpu_takes_causal_attention_as_a_bias():
    text = "g (float[1, 2, s, 8] q, float[1, 2, s, 8] k) => (y) { y = Attention<is_causal = 1>(q, k, k) }"
    arrays = [noise(1, 2, 9, 8), noise(1, 2, 9, 8, seed=1)]
    module = check_with_onnxruntime(parse(text, opset=23), arrays, target="opencl")
    assert "Attention" in {x["op"] for x in module.description["kernels"]}
