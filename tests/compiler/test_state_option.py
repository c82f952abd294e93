"""`state=`, against ONNX Runtime with the outputs fed back by hand."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.graph.subgraph import bodies
from support import assert_close, needs_qemu, noise, optimised
from support.decoders import HEADS, SIZE, WIDTH, WORDS, Stepper, grouped_decoder, merged_decoder, standard_decoder
from support.guard_pages import guarded_builds, survive
from support.onnx_oracle import check_with_onnxruntime, onnxruntime_runner, parse


def words(batch, tokens, seed=0, check=0):
    ids = np.random.default_rng(seed).integers(0, WORDS, (batch, tokens))
    return {"ids": ids, "check": np.full((batch, 1), check)}


def op_names(graph):
    return [name for x in graph.nodes for name in (x.op.name, *(y for z in bodies(x.op) for y in op_names(z)))]


@pytest.fixture(scope="module")
def standard():
    return opsetc.compile(standard_decoder(), state="cache")


def test_the_pairs_leave_the_signature(standard):
    assert [str(x) for x in standard.inputs] == ["ids: i64[batch,tokens]", "check: i64[batch,1]"]
    assert [x.name for x in standard.outputs] == ["y"]


@pytest.mark.parametrize("decoder", [standard_decoder, grouped_decoder])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_neither_reads_out_nor_stores_the_cache(decoder, dtype):
    names = op_names(optimised(opsetc.read(decoder(dtype), state="cache")))
    assert names.count("AppendState") == 4
    assert not {"ReadState", "StoreState", "Concat", "WriteCache"} & set(names)


@pytest.mark.parametrize(
    "node",
    [
        "Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(x, x, x, , keys, values)",
        "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, , , , keys, values)",
    ],
    ids=["standard", "contrib"],
)
def test_attention_ops_grow_their_caches_in_place(node):
    text = (
        f"g (float[b, t, 32] x, float[b, 2, n, 16] keys, float[b, 2, n, 16] values) => (y, k, v) {{ y, k, v = {node} }}"
    )
    proto = parse(text, opset=23)
    model, run = opsetc.read(proto, state={"keys": "k", "values": "v"}), onnxruntime_runner(proto)
    assert op_names(optimised(model)).count("AppendState") == 2
    module, caches = opsetc.compile(model), [noise(2, 2, 0, 16)] * 2
    for seed, tokens in enumerate([64, 1, 1]):
        y, *caches = run([x := noise(2, tokens, 32, seed=seed), *caches])
        assert_close(module.run([x]), [y])


STEPS = st.one_of(st.integers(1, 3), st.integers(30, 140), st.sampled_from(["reset", "fail", "fail and grow"]))


@settings(max_examples=12)
@given(st.lists(STEPS, min_size=3, max_size=8), st.integers(1, 3))
def test_any_run_of_steps_resets_and_failures(standard, steps, batch):
    reference = Stepper(standard_decoder())
    standard.reset()
    for seed, step in enumerate([*steps, 1]):
        if step == "reset":
            standard.reset(), reference.reset()
            batch = batch % 3 + 1
        elif isinstance(step, str):
            with pytest.raises(opsetc.InputError, match="last"):
                standard.run(words(batch, 1 if step == "fail" else 300, seed, check=WORDS))
        else:
            assert_close(standard.run(words(batch, step, seed))["y"], reference.run(words(batch, step, seed)))


def test_the_first_run_sets_the_batch_size(standard):
    reference = Stepper(standard_decoder())
    standard.reset()
    standard.run(words(2, 3)), reference.run(words(2, 3))
    with pytest.raises(opsetc.InputError, match=r"axis 0 of variable 'past_key_values.0.*must be 3.*made it 2; reset"):
        standard.run(words(3, 1))
    assert_close(standard.run(words(2, 1))["y"], reference.run(words(2, 1)))


def test_a_profile_leaves_the_cache_alone(standard):
    reference = Stepper(standard_decoder())
    standard.reset()
    standard.run(words(2, 3)), reference.run(words(2, 3))
    assert len(standard.profile(words(1, 70), runs=2)) == len(standard.description["kernels"])
    assert_close(standard.run(words(2, 1))["y"], reference.run(words(2, 1)))


def test_the_interpreter_starts_with_an_empty_cache():
    proto = standard_decoder()
    assert_close(opsetc.interpret(proto, words(2, 5), state="cache")["y"], Stepper(proto).run(words(2, 5)))


def test_an_f16_cache_holds_what_the_outputs_would():
    """ONNX Runtime attends to the new entries before it rounds them, so the two differ by that rounding."""
    proto = standard_decoder("float16")
    module = opsetc.compile(proto, state="cache", outputs=["present.0.key", "present.0.value"])
    reference = Stepper(proto, "float16")
    for seed, tokens in enumerate([63, 1, 1, 70]):
        reference.run(words(2, tokens, seed))
        want = [reference.caches[f"past_key_values.0.{kind}"] for kind in ("key", "value")]
        assert_close(module.run(words(2, tokens, seed)), want)


needs_opencl = pytest.mark.skipif(not any(Path("/etc/OpenCL/vendors").glob("*.icd")), reason="needs an OpenCL driver")
TARGETS = [
    pytest.param({}, id="default"),
    pytest.param({"target": "opencl"}, id="opencl", marks=[pytest.mark.sample, needs_opencl]),
    pytest.param({"target": "aarch64"}, id="aarch64", marks=[pytest.mark.sample, needs_qemu]),
]


@pytest.mark.parametrize("options", TARGETS)
def test_samples_of_unequal_lengths_survive_a_failed_run(options):
    proto = grouped_decoder()
    module, reference = opsetc.compile(proto, state="cache", **options), Stepper(proto)
    counts = np.array([62, 9, 30])

    def step(tokens, counts, **options):
        return words(3, tokens, **options) | {"mask": (np.arange(counts.max()) < counts[:, None]).astype("int64")}

    is_real = step(62, counts)["mask"].astype(bool)
    assert_close(module.run(step(62, counts))["y"][is_real], reference.run(step(62, counts))[is_real])
    for seed in range(1, 5):
        with pytest.raises(opsetc.InputError, match="last"):  # after it has written over entries that are in use
            module.run(step(1, counts - [0, 3, 0], seed=9, check=WORDS))
        counts += 1
        assert_close(module.run(step(1, counts, seed=seed))["y"], reference.run(step(1, counts, seed=seed)))


@pytest.mark.opsetc_target("host")  # the guard pages are in the host's memory
@pytest.mark.parametrize("decoder", [standard_decoder, grouped_decoder])
def test_a_growing_cache_stays_inside_its_buffers(decoder, tmp_path):
    """Each run follows the last. The masks of some disagree with the cache, and one fails after the cache has grown."""
    proto = decoder()

    def step(tokens, total, shorter=0, check=0):
        mask = np.arange(total) < np.array([[total], [total - shorter]])
        inputs = words(2, tokens, check=check) | {"mask": mask.astype("int64")}
        return [inputs[x.name] for x in proto.graph.input if x.name in inputs]

    steps = [(1, 65, 9), (200, 265, 0, WORDS), (1, 66, 66), (1, 900), (3, 2), (0, 65), (63, 128), (1, 129, 100)]
    with guarded_builds(tmp_path):
        module = opsetc.compile(proto, state="cache")
        got = survive(module, step(64, 64), [(str(x), step(*x)) for x in steps])
    assert_close(got["y"], Stepper(proto).run(dict(zip((x.name for x in module.inputs), step(64, 64)))))


def heard(tokens, is_first, seed=0, batch=2):
    sound = noise(batch, 20 if is_first else 0, WIDTH, seed=seed)
    return {"ids": words(batch, tokens, seed)["ids"], "sound": sound, "use_cache_branch": np.array([not is_first])}


def test_a_merged_decoder_keeps_its_encoders_cache():
    model = opsetc.read(merged_decoder(), state="cache")
    module, reference = opsetc.compile(model), Stepper(merged_decoder())
    for batch in (2, 1):
        module.reset(), reference.reset()
        for seed, tokens in enumerate([62, 1, 1, 1, 70, 1]):
            inputs = heard(tokens, seed == 0, seed + batch, batch)
            assert_close(module.run(inputs)["y"], reference.run(inputs))
    names = op_names(optimised(model))
    assert (names.count("AppendState"), names.count("ReadState"), names.count("Concat")) == (2, 2, 0)


def unnamed(proto):
    for dim in (x for info in proto.graph.input for x in info.type.tensor_type.shape.dim if x.dim_param):
        dim.dim_param = "?"
    return proto


@pytest.mark.parametrize(
    "read",
    [
        lambda proto: opsetc.read(unnamed(proto), state="cache"),
        lambda proto: opsetc.read(opsetc.read(proto), {"ids": (2, 1)}, state="cache"),
        lambda proto: opsetc.read(opsetc.read(proto, state="cache"), {"ids": (2, 1)}),
    ],
    ids=["unnamed sizes", "shapes first", "state first"],
)
def test_a_merged_decoder_with_other_shapes(read):
    module, reference = opsetc.compile(read(merged_decoder())), Stepper(merged_decoder())
    for seed in range(3):
        assert_close(module.run(heard(1, seed == 0, seed))["y"], reference.run(heard(1, seed == 0, seed)))


def test_a_merged_decoder_from_ir(tmp_path):
    opsetc.read(merged_decoder()).save(path := tmp_path / "decoder.xml")
    module, reference = opsetc.compile(path, state="cache"), Stepper(merged_decoder())
    for seed, tokens in enumerate([63, 1, 1]):
        assert_close(module.run(heard(tokens, seed == 0, seed))["y"], reference.run(heard(tokens, seed == 0, seed)))


def test_a_placeholder_may_pass_through_casts():
    proto = merged_decoder()
    outputs = proto.graph.node[0].output
    for index, name in list(enumerate(outputs))[1:]:
        outputs[index] = f"{name}.given"
        proto.graph.node.append(onnx.helper.make_node("Cast", [f"{name}.given"], [f"{name}.wide"], to=11))
        proto.graph.node.append(onnx.helper.make_node("Cast", [f"{name}.wide"], [name], to=1))
    module, reference = opsetc.compile(proto, state="cache"), Stepper(proto)
    for seed, tokens in enumerate([3, 1, 1]):
        assert_close(module.run(heard(tokens, seed == 0, seed))["y"], reference.run(heard(tokens, seed == 0, seed)))


def test_a_branch_that_is_not_taken_imposes_no_sizes():
    proto, reference = merged_decoder(), Stepper(merged_decoder())
    first = reference.feeds(heard(3, True))
    odd = {name: noise(i, HEADS, 9 - i, SIZE) for i, name in enumerate(first) if name.startswith("past")}
    reference.run(heard(3, True))
    later = reference.feeds(heard(1, False) | {"sound": noise(5, 7, WIDTH)})
    module = check_with_onnxruntime(proto, first.values(), (first | odd).values(), later.values())
    with pytest.raises(opsetc.InputError, match=r"axis 0 of input 'past_key_values.0.decoder.key' \(batch\)"):
        module.run(later | {"ids": words(1, 1)["ids"]})


@pytest.mark.parametrize("is_ir", [False, True])
def test_shapes_that_fit_only_one_branch(is_ir, tmp_path):
    text = """g (float[a] x, float[b] y, bool c) => (z) {
        z = If(c) <then_branch = t () => (sum) { sum = Add(x, y) }, else_branch = e () => (minus) { minus = Neg(x) }>
    }"""
    (source := opsetc.read(parse(text))).save(path := tmp_path / "if.xml")
    model, x = opsetc.read(path if is_ir else source, shapes={"x": [2], "y": [3]}), noise(2)
    for run in (opsetc.compile(model).run, lambda inputs: opsetc.interpret(model, inputs)):
        assert_close(run([x, noise(3), np.False_]), [-x])
        with pytest.raises(opsetc.Error, match="do not broadcast"):
            run([x, noise(3), np.True_])


@pytest.mark.parametrize(
    ("declared", "nodes"),
    [
        ("[2, 3]", "next = Add(s, x)  y = Mul(next, s)"),
        ("[n, 3]", "next = Add(s, x)  y = Mul(next, s)"),
        ("[m, 3]", "next = Concat<axis = 0>(s, x)  y = Neg(s)"),  # it grows, and is read as it was
        ("[n, m]", "next = Concat<axis = 1>(s, x)  y = Concat<axis = 1>(next, s)"),
        ("[m, 3]", "next = Concat<axis = 0>(x, s)  y = Neg(next)"),
        ("[m, 3]", "all = Concat<axis = 0>(s, x)  next = Slice(all, start, end)  y = Neg(all)"),  # a sliding window
        ("[m, 3]", "next = Neg(x)  y = Concat<axis = 0>(s, x)"),
    ],
)
def test_other_pairs_are_plain_variables(declared, nodes):
    text = f"g (float[n, 3] x, float{declared} s) => (y, next) {{ {nodes} }}"
    proto = parse(text, start=np.array([-5]), end=np.array([99]))
    module, run = opsetc.compile(proto, state={"s": "next"}), onnxruntime_runner(proto)
    first = np.zeros([{"m": 0, "3": 3}.get(x, 2) for x in declared.strip("[]").split(", ")], "float32")
    for _ in range(2):
        module.reset()
        state = first
        for seed in range(36):
            y, state = run([noise(2, 3, seed=seed), state])
            assert_close(module.run([noise(2, 3, seed=seed)]), [y])


def test_a_branch_reads_a_variable_that_grew_before_it():
    text = """g (float[2, n] x, bool c, float[2, i] a, float[2, j] b) => (y, next_a, next_b) {
        next_a = Concat<axis = 1>(a, x)
        y, next_b = If(c) <
            then_branch = t () => (z, longer) { longer = Concat<axis = 1>(b, x)  z = Concat<axis = 1>(a, next_a, b) },
            else_branch = e () => (minus, same) { minus = Neg(a)  same = Neg(x) }>
    }"""
    proto = parse(text)
    module, run = opsetc.compile(proto, state={"a": "next_a", "b": "next_b"}), onnxruntime_runner(proto)
    for conditions in ([True, True, False, True], [False, True, True]):
        module.reset()
        state = [noise(2, 0)] * 2
        for seed, condition in enumerate(conditions):
            y, *state = run([*(inputs := [noise(2, 30, seed=seed), np.array(condition)]), *state])
            assert_close(module.run(inputs), [y])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("cache", r"no input past_key_values\.\*"),
        ("all", "must be 'cache' or a dict"),
        ({"z": "y"}, "names the input 'z', but the inputs are 'x', 's'"),
        ({"x": "z"}, "names the output 'z'"),
        ({"x": "twice"}, r"'x'.*f32\[2\], so it cannot take the output f32\[4\]"),
        ({"s": "y"}, "no other input settles axis 1"),
        ({"x": "twice", "s": "y"}, "no output"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    proto = parse("g (float[2] x, float[1, n] s) => (y, twice) { y = Neg(s)  twice = Concat<axis = 0>(x, x) }")
    with pytest.raises(opsetc.ModelError, match=message):
        opsetc.read(proto, state=state)


def test_an_output_that_does_not_fit_at_run_time_names_its_variable():
    proto = parse("g (float[n] x, float[m] z, float[n] s) => (y, next) { y = Add(s, x)  next = Neg(z) }")
    with pytest.raises(opsetc.InputError, match=r"'s'.*cannot take the output"):
        opsetc.compile(proto, state={"s": "next"}).run([noise(2), noise(3)])


def test_a_plain_variable_is_saved_as_ir(tmp_path):
    proto = parse("g (float[n, 3] x, float[n, 3] s) => (y, next) { next = Add(s, x)  y = Neg(next) }")
    opsetc.read(proto, state={"s": "next"}).save(tmp_path / "total.xml")
    module, x = opsetc.compile(tmp_path / "total.xml"), noise(2, 3)
    assert_close([module.run([x])["y"] for _ in range(2)], [-x, -2 * x])
    assert opsetc.verify(proto, [x], state={"s": "next"})


def test_the_command_line(tmp_path):
    onnx.save(grouped_decoder(), model := tmp_path / "decoder.onnx")
    np.savez(inputs := tmp_path / "in.npz", **words(1, 4), mask=np.ones((1, 4), "int64"))
    for arguments in (
        ["compile", model, "--state", "cache", "-o", tmp_path / "decoder.so"],
        ["verify", model, inputs, "--state", "cache", "--library", tmp_path / "decoder.so"],
        ["bench", tmp_path / "decoder.so", "-i", inputs, "--seconds", "0", "--profile"],
    ):
        subprocess.run([sys.executable, "-m", "opsetc", *arguments], check=True)
    assert [x.name for x in opsetc.load(tmp_path / "decoder.so").inputs] == ["ids", "mask", "check"]
