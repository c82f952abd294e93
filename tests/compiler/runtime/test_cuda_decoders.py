"""A decoder's steps on the stand-in driver: their results against ONNX Runtime's, and what they ask of the driver."""

import numpy as np
import pytest

import opsetc
from support import assert_close, needs_opencl
from support.cuda_stand_in import standing_in
from support.decoders import HEADS, SIZE, WIDTH, WORDS, Stepper, grouped_decoder, merged_decoder, standard_decoder
from support.onnx_oracle import parse

TARGET = "cuda-sm_90"
UPDATES = {f"cuGraphExec{kind}NodeSetParams" for kind in ("Kernel", "Memcpy", "Memset")}
AROUND_A_GRAPH = {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "(pageable)"}


@pytest.fixture(autouse=True)
def driver():
    with standing_in() as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def grouped():
    with standing_in():
        return opsetc.compile(grouped_decoder(), TARGET, state="cache")


def feeds(module, tokens, counts, seed=0, check=0):
    """For a step after which the samples have so many tokens."""
    rng, counts = np.random.default_rng(seed), np.array(counts)
    inputs = {
        "ids": rng.integers(0, WORDS, (len(counts), tokens)),
        "check": np.full((len(counts), 1), check),
        "mask": (np.arange(counts.max()) < counts[:, None]).astype("int64"),
        "sound": np.random.default_rng(0).standard_normal((len(counts), 5, WIDTH), "float32"),
        "use_cache_branch": np.array([counts.max() > tokens]),
    }
    return {info.name: inputs[info.name] for info in module.inputs}


@pytest.mark.parametrize("decoder", [standard_decoder, grouped_decoder, merged_decoder])
def test_a_step_is_one_graph_and_one_wait(driver, grouped, decoder):
    proto, steps = decoder(), []
    module = grouped if decoder is grouped_decoder else opsetc.compile(proto, TARGET, state="cache")
    module.reset()
    reference, length = Stepper(proto), 0
    for tokens in [56] + [1] * 15:  # the cache moves at 65
        inputs = feeds(module, tokens, [length := length + tokens] * 2, seed=length)
        driver.calls()
        y, want = module.run(inputs)["y"], reference.run(inputs)
        steps.append(driver.calls())
        assert_close(y, want)
        assert y.argmax(-1).tolist() == want.argmax(-1).tolist()
    assert {calls["cuStreamSynchronize"] for calls in steps[1:]} == {1}
    replayed = [calls for calls in steps[1:] if calls["cuGraphLaunch"] == 1 and not calls["cuLaunchKernel"]]
    assert len(replayed) >= 13  # all but the first with one token, and the one in which the cache moves
    plain = AROUND_A_GRAPH | UPDATES | {"cuGraphLaunch", "cuStreamSynchronize"}
    assert sum(calls.keys() <= plain for calls in steps) >= 10  # the others build a graph or grow a buffer


def test_a_failed_step_leaves_a_cache_of_unequal_samples_as_it_was(grouped):
    grouped.reset()
    reference, counts = Stepper(grouped_decoder()), np.array([62, 9, 30])
    grouped.run(inputs := feeds(grouped, 62, counts))
    reference.run(inputs)
    for seed in range(1, 5):
        for _ in range(2):
            with pytest.raises(opsetc.InputError, match="last"):  # after it has written over entries that are in use
                grouped.run(feeds(grouped, 1, counts - [0, 3, 0], seed=9, check=WORDS))
        counts += 1
        inputs = feeds(grouped, 1, counts, seed)
        assert_close(grouped.run(inputs)["y"], reference.run(inputs))


def test_a_fault_in_a_step_costs_the_cache(driver, grouped):
    """Its backup may not have been made, and an older one would bring stale entries back."""
    grouped.reset()
    for length in range(1, 5):
        grouped.run(feeds(grouped, 1, [length]))
    driver.fail("cuGraphLaunch", code=1)
    with pytest.raises(opsetc.LibraryError, match="cuGraphLaunch failed"):
        grouped.run(feeds(grouped, 1, [5]))
    with pytest.raises(opsetc.InputError, match="the state was lost"):
        grouped.run(feeds(grouped, 1, [5]))
    grouped.reset()
    assert_close(grouped.run(inputs := feeds(grouped, 3, [3]))["y"], Stepper(grouped_decoder()).run(inputs))


@pytest.mark.parametrize("target", [TARGET, pytest.param("opencl", marks=needs_opencl)])
@pytest.mark.parametrize(("type", "dtype", "size"), [("float", "float32", SIZE), ("uint8", "uint8", 3)])
def test_a_cache_moves_in_a_few_launches_however_many_rows_it_has(driver, target, type, dtype, size):
    """After a reset it spreads out within its own memory. It is also an output, for which each run packs it."""
    shape = f"{type}[batch, {HEADS}, {{}}, {size}]"
    proto = parse(f"""g ({shape.format("tokens")} new, {shape.format("length")} past) => (present, earlier) {{
        present = Concat<axis = 2>(past, new)  earlier = Identity(past) }}""")
    module = opsetc.compile(proto, target, state={"past": "present"})
    rng = np.random.default_rng(0)
    for batch in (21, 21, 1, 3):
        module.reset()
        want = np.zeros((batch, HEADS, 0, size), dtype)
        for tokens in (rng.integers(1, 64), 64, 0, rng.integers(130, 300), 1):
            new = rng.integers(0, 255, (batch, HEADS, tokens, size)).astype(dtype)
            driver.calls()
            np.testing.assert_array_equal(module.run([new])["earlier"], want, strict=True)
            calls, want = driver.calls(), np.concatenate([want, new], 2)
            assert sum(calls[x] for x in ("cuLaunchKernel", "cuMemcpyDtoDAsync", "cuGraphAddKernelNode")) <= 10
