"""GroupQueryAttention, against ONNX Runtime."""

import itertools
import math

import numpy as np
import pytest
from onnx import helper

import opsetc
from support import assert_close, needs_opencl, noise
from support.onnx_oracle import check_with_onnxruntime, model_of_nodes, run_onnxruntime, runners

INPUTS = [
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total", "cos", "sin", "position_ids", "bias",
    "head_sink", "k_scale", "v_scale", "q_norm", "k_norm", "query_seqlens",
]  # fmt: skip
DYNAMIC = {
    "past_key": {0: "batch", 2: "past", 3: "size"},
    "past_value": {0: "batch", 2: "past", 3: "size"},
    "seqlens_k": {0: "batch"},
    "query_seqlens": {0: "batch"},
    "bias": {2: "tokens", 3: "total"},
} | {name: {0: "batch", 1: "tokens"} for name in ("query", "key", "value", "position_ids")}
HEADS, GROUPS, SIZE = 6, 2, 32
# (tokens of each sample after the step, new tokens, length of the cache before it)
STEPS = [([70, 41], 70, 0), ([71, 42], 1, 70), ([300], 1, 299), ([133], 3, 130), ([150], 60, 90), ([1], 1, 0)]


def step(counts, tokens, past, uses=(), dtype="float32", pairs=SIZE // 2):
    batch, total = len(counts), max(counts)
    angles = noise(320, pairs) * 3
    optional = {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "position_ids": np.arange(batch * tokens).reshape(batch, tokens) * 2 + 3,
        "bias": noise(1, HEADS, tokens, total),
        "head_sink": noise(HEADS) * 3,
    }
    arrays = {
        "query": noise(batch, tokens, HEADS * SIZE),
        "key": noise(batch, tokens, GROUPS * SIZE, seed=1),
        "value": noise(batch, tokens, GROUPS * SIZE, seed=2),
        "past_key": noise(batch, GROUPS, past, SIZE, seed=3),
        "past_value": noise(batch, GROUPS, past, SIZE, seed=4),
        "seqlens_k": np.int32(counts) - 1,
        "total": np.array(total, "int32"),
    } | {name: x for name, x in optional.items() if name in uses}
    if "packed" in uses:
        arrays["query"] = np.concatenate([arrays["query"], arrays.pop("key"), arrays.pop("value")], -1)
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def model_for(arrays, **attributes):
    names = [name if name in arrays else "" for name in INPUTS]
    while not names[-1]:
        names.pop()
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "domain": "com.microsoft"}
    node = helper.make_node("GroupQueryAttention", names, ["y", "keys", "values"], **attributes)
    shapes = {
        name: [DYNAMIC.get(name, {}).get(axis, n) for axis, n in enumerate(x.shape)] for name, x in arrays.items()
    }
    return model_of_nodes([node], {name: (x, shapes[name]) for name, x in arrays.items()})


def check(steps, **attributes):
    return check_with_onnxruntime(model_for(steps[0], **attributes), *(x.values() for x in steps))


@pytest.mark.parametrize(
    ("uses", "attributes"),
    [
        ((), {}),
        (("packed", "cos", "sin"), {"do_rotary": 1, "scale": 0.3}),
        (("cos", "sin", "position_ids"), {"do_rotary": 1, "rotary_interleaved": 1}),
        ((), {"local_window_size": 37, "softcap": 1.5}),
        (("bias", "head_sink"), {}),
        ((), {"smooth_softmax": 1, "causal": 0}),
    ],
    ids=["plain", "packed", "interleaved", "window", "sinks", "bidirectional"],
)
def test_prompts_and_further_tokens(uses, attributes):
    check([step(*sizes, uses) for sizes in STEPS], **attributes)


def test_only_a_part_of_each_head_turns():
    check([step(*sizes, ("cos", "sin"), pairs=8) for sizes in STEPS[:2]], do_rotary=1)


def test_f16():
    steps = [step(*sizes, ("packed", "cos", "sin"), "float16") for sizes in STEPS]
    proto = model_for(steps[0], do_rotary=1)
    for run in runners(proto):
        for arrays in (list(x.values()) for x in steps):
            for got, want in zip(run(arrays).values(), run_onnxruntime(proto, arrays), strict=True):
                assert_close(got, want)


def test_an_f16_cache_is_copied_once_and_never_widened_in_memory():
    module = opsetc.compile(model_for(step([6], 1, 5, dtype="float16")))
    assert [x["op"] for x in module.description["kernels"] if "[batch,2," in x["output"]] == ["WriteCache"] * 2


def test_the_spare_room_of_a_cache_may_hold_anything():
    steps = [step([20, 9], 1, 64), step([50], 30, 64)]
    for arrays in steps:
        for sample, count in enumerate(arrays["seqlens_k"] + 1 - arrays["query"].shape[1]):
            arrays["past_key"][sample, :, count:] = arrays["past_value"][sample, :, count:] = np.nan
    check(steps)


def test_chunks_that_are_padded_on_the_right():
    valid = np.int32([20, 7, 0])
    arrays = step([50, 17, 12], 20, 30, ("cos", "sin")) | {"query_seqlens": valid}
    proto = model_for(arrays, do_rotary=1)
    want = run_onnxruntime(proto, arrays.values())
    for run in runners(proto):
        y, *caches = run(list(arrays.values())).values()
        for sample, (rows, last) in enumerate(zip(valid, arrays["seqlens_k"])):  # the rest is unspecified
            assert_close(y[sample, :rows], want[0][sample, :rows])
            for got, cache in zip(caches, want[1:]):
                assert_close(got[sample, :, : last + 1], cache[sample, :, : last + 1])


@pytest.mark.parametrize("capacity", [10, 14])
def test_a_sliding_cache(capacity):
    sizes = [([7, 7], 7), ([40], 40), ([14, 15, 31], 1), ([37], 25)]
    steps = [step(*x, capacity, ("cos", "sin", "bias")) for x in sizes]
    proto = model_for(steps[0], do_rotary=1, local_window_size=10, sliding_window_cache=1)
    for run, arrays in itertools.product(runners(proto), steps):
        (y, *caches), want = run(list(arrays.values())).values(), run_onnxruntime(proto, arrays.values())
        for sample, count in enumerate(arrays["seqlens_k"] + 1):
            assert_close(y[sample, :count], want[0][sample, :count])
            resident = count - math.ceil(max(count - capacity, 0) / (capacity - 9)) * (capacity - 9)
            for got, cache in zip(caches, want[1:]):
                assert got.shape == cache.shape
                assert_close(got[sample, :, :resident], cache[sample, :, :resident])


def test_a_sliding_cache_as_state_starts_empty():
    whole = step([30], 30, 0, ("cos", "sin"))
    want = run_onnxruntime(model_for(whole, do_rotary=1, local_window_size=10), whole.values())[0]
    proto = model_for(whole, do_rotary=1, local_window_size=10, sliding_window_cache=1)
    module = opsetc.compile(opsetc.read(proto, state={"past_key": "keys", "past_value": "values"}))
    for start, end in itertools.pairwise([0, 4, 5, 12, 13, 30]):
        arrays = {name: whole[name][:, start:end] for name in ("query", "key", "value")}
        arrays |= {"seqlens_k": np.int32([end - 1]), "total": np.array(end, "int32")}
        assert_close(module.run(arrays | {name: whole[name] for name in ("cos", "sin")})["y"], want[:, start:end])


def test_queries_and_keys_are_normalised_before_they_turn():
    arrays, weights = step([9], 4, 5, ("cos", "sin")), {"q_norm": noise(SIZE), "k_norm": noise(SIZE, seed=1)}
    normalised = dict(arrays)
    for name, weight, epsilon in zip(("query", "key"), weights.values(), (0.5, 0.25)):
        x = arrays[name].reshape(1, 4, -1, SIZE)
        normalised[name] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight).reshape(1, 4, -1)
    want = run_onnxruntime(model_for(normalised, do_rotary=1), normalised.values())  # its CPU kernel has no norms
    proto = model_for(arrays | weights, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    for got, expected in zip(opsetc.interpret(proto, arrays | weights).values(), want, strict=True):
        assert_close(got, expected)


def test_lengths_that_pass_the_cache_are_an_error():
    arrays = step([6], 1, 5)
    for run in runners(model_for(arrays)):
        for last in (-1, 6, 2**31 - 1):
            with pytest.raises(opsetc.Error, match="seqlens_k does not agree"):
                run(list((arrays | {"seqlens_k": np.int32([last])}).values()))


@pytest.mark.parametrize(("name", "value"), [("k_quant_type", "PER_TENSOR"), ("qk_output", 1)])
def test_what_is_left_out_is_refused_by_name(name, value):
    with pytest.raises(opsetc.ModelError, match=name):
        opsetc.read(model_for(step([6], 1, 5), **{name: value}))


@pytest.mark.parametrize("window", [-1, 20])
def test_nan_in_a_prompt_spreads_as_in_onnxruntime(window):
    """A key reaches the queries that see it, and a value reaches all."""
    steps = [step([200], 200, 0), step([200], 200, 0)]
    steps[0]["key"][0, 120, 0] = steps[1]["value"][0, 120, 0] = np.nan
    check(steps, local_window_size=window)


@needs_opencl
@pytest.mark.sample
def test_on_a_gpu():
    steps = [step(*sizes, ("packed", "cos", "sin")) for sizes in STEPS[:2]]
    check_with_onnxruntime(model_for(steps[0], do_rotary=1), *(x.values() for x in steps), target="opencl")
