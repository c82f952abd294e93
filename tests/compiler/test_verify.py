"""`opsetc.verify` finds planted faults, and passes correct models that round, draw or remember."""

import sys

import numpy as np
import onnx
import pytest

import opsetc
from opsetc import cli, passes, verification
from opsetc import opset13 as ops
from opsetc.importers.onnx.elementwise import SAME_IN_OPSET
from opsetc.passes.pipeline import Stage
from opsetc.passes.rewriting import Pass, Skip
from opsetc.relay_ops import Op, op, registry
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.arithmetic import Subtract
from opsetc.relay_ops.kernel import select
from support import SHARED, assert_close, needs_shared, noise
from support.onnx_oracle import parse

CHAIN = """net (float[4, 8] x) => (float[4, 8] y) {
    [bend] a = Tanh(x)
    [mix] b = MatMul(a, w)
    [side] s = Sin(x)
    [gap] c = Sub(b, s)
    [gate] d = Relu(c)
    [again] e = MatMul(d, w)
    [join] y = Add(e, s)
}"""


def chain(text=CHAIN, seed=0):
    return parse(text, w=noise(8, 8, seed=seed))


@pytest.fixture
def miscompiled():
    """An op that should copy a matrix, but whose compiled form adds `error` to the last column."""

    @op()
    class Miscompiled(Op):
        error: float = 0.5

        def infer(self, x):
            return x.type

        def compute(self, index, out, x):
            return select(index[1] == x.shape[1] - 1, x[index] + self.error, x[index])

        def reference(self, x):
            return x

    yield lambda x, error=0.5: opsetc.Node(Miscompiled(error), [x], name="culprit")
    del registry()["Miscompiled", 0]


@pytest.fixture
def broken_pass(monkeypatch):
    """A rule that, like most, fires only on a tensor that nothing else reads."""
    broken = Pass()

    @broken.rule(Relu)
    def distribute(node, context):
        (x,) = node.inputs
        if isinstance(x.op, Subtract) and context.has_one_reader(x):
            return Relu()(x.inputs[0]) - Relu()(x.inputs[1])
        return Skip("its input is no difference of its own")

    monkeypatch.setattr(passes, "PIPELINE", [Stage("distribution", broken), *passes.PIPELINE])


@pytest.mark.parametrize(("reference", "title"), [("auto", "ONNX Runtime"), ("interpreter", "the interpreter")])
def test_a_correct_model_agrees(reference, title):
    result = opsetc.verify(chain(), reference=reference, every_tensor=True)
    assert result
    assert (result.reference, list(result.outputs), result.departure) == (title, ["y"], None)


def test_a_wrong_kernel_is_named_with_where_and_how_much(miscompiled):
    x = ops.parameter(["rows", 8], "f32", name="x")
    y = ops.matmul(ops.tanh(miscompiled(ops.relu(x))), noise(8, 8), False, False)
    result = opsetc.verify(opsetc.Model([y], [x]), [noise(4, 8)])
    assert not result
    found, difference = result.departure, result.departure.verdict.difference
    assert (found.node, found.ops, found.partners) == ("culprit", ("Miscompiled",), ())
    assert (difference.region, difference.count, difference.error) == (((0, 4), (7, 8)), 4, pytest.approx(0.5))
    assert "generated code" in found.cause


@pytest.mark.parametrize("reference", ["interpreter", "onnxruntime"])
def test_a_fault_that_exposure_hides_is_found(broken_pass, reference):
    assert opsetc.verify(chain(), outputs=list("abscdey"), reference=reference)
    found = opsetc.verify(chain(), reference=reference).departure
    assert (found.node, found.verdict.tensor, found.partners) == ("gate", "d", ("gap",))
    assert "'distribution'" in found.cause


def test_the_search_passes_over_tensors_that_onnx_runtime_cannot_give(broken_pass):
    text = CHAIN.replace("[side] s = Sin(x)", "short = Cast <to = 16> (x) s = Cast <to = 1> (short)")
    assert opsetc.verify(chain(text), reference="onnxruntime").departure.node == "gate"


def test_the_earlier_of_two_faults_is_named(broken_pass, miscompiled):
    x = ops.parameter([4, 8], "f32")
    y = miscompiled(ops.sin(ops.relu(x - ops.cos(x), name="gate")))
    assert opsetc.verify(opsetc.Model([y], [x])).departure.node == "gate"


def test_a_fault_that_the_outputs_mask_shows_in_the_inner_tensors(miscompiled):
    x = ops.parameter([4, 8], "f32")
    model = opsetc.Model([ops.minimum(miscompiled(ops.abs(x)), -1)], [x])
    assert opsetc.verify(model)
    assert opsetc.verify(model, every_tensor=True).departure.node == "culprit"


def test_a_misread_node_is_told_from_a_miscompiled_one(monkeypatch):
    monkeypatch.setitem(SAME_IN_OPSET, "Sin", SAME_IN_OPSET["Cos"])
    assert opsetc.verify(chain(), reference="interpreter")
    found = opsetc.verify(chain()).departure
    assert found.node == "side"
    assert "the interpreter departs too" in found.cause


def test_a_fault_that_only_reaches_the_state_is_found(miscompiled):
    def model(error):
        x = ops.parameter([4, 8], "f32")
        total = ops.read_value(np.zeros((4, 8), "float32"), "total") + x
        return opsetc.Model([ops.tanh(total)], [ops.assign(miscompiled(total, error), "total")], [x])

    assert opsetc.verify(model(0))
    result = opsetc.verify(model(0.5))
    assert [verdict.run for verdict in result.outputs.values()] == [1]
    assert (result.departure.node, result.departure.verdict.run) == ("culprit", 0)


def test_a_fault_in_a_subgraph_names_the_node_that_holds_it(broken_pass):
    text = """net (float[8] x) => (float[8] y) <int64 trips = {3}> {
        start = Tanh(x)
        [cycle] end = Loop (trips, , start) <body = step (int64 i, bool go, float[8] a) => (bool on, float[8] b) {
            on = Identity(go)
            gap = Sub(a, x)
            b = Relu(gap)
        }>
        y = Exp(end)
    }"""
    assert opsetc.verify(parse(text)).departure.node == "cycle"


def quantised_layers(x, depth):
    for seed in range(depth):
        x = ops.fake_quantize(ops.matmul(x, noise(64, 64, seed=seed) / 8, False, False), -4, 4, -4, 4, 256)
    return x


def amplifying(x):
    return ops.sin(ops.sin(ops.matmul(x, noise(64, 64), False, False) * 100) * 100)


@pytest.mark.parametrize("tail", [amplifying, lambda x: quantised_layers(x, 6)], ids=["floats", "quantised"])
def test_amplified_rounding_is_told_from_a_fault(miscompiled, tail):
    x = ops.parameter([512, 64], "f32")
    rounded, wrong = (opsetc.verify(opsetc.Model([tail(miscompiled(x, error))], [x])) for error in (2e-6, 0.5))
    assert rounded
    assert "rounding alone" in str(rounded)
    assert wrong.departure.node == "culprit"


@pytest.mark.parametrize(("gain", "status"), [(10, "ok"), (1000, "inconclusive")])
def test_rounding_that_swamps_an_output_is_inconclusive(miscompiled, gain, status):
    x = ops.parameter([64, 64], "f32")
    result = opsetc.verify(opsetc.Model([ops.sin(ops.sin(miscompiled(x, 1e-6) * gain) * gain * 3), ops.relu(x)], [x]))
    assert "rounding alone" in str(result)
    assert (result.status, result.ok, bool(result)) == (status, status == "ok", True)
    assert [verdict.status for verdict in result.outputs.values()] == [status, "ok"]
    assert ("agrees" in str(result), "inconclusive" in str(result)) == (status == "ok", status != "ok")


def test_the_outputs_are_judged_before_the_search(broken_pass, monkeypatch):
    builds, seen = [], []
    monkeypatch.setattr(verification, "compile", lambda *a, **k: builds.append(a) or opsetc.compile(*a, **k))
    result = opsetc.verify(chain(), on_outputs=lambda early: seen.append((len(builds), early.status, early.departure)))
    assert (seen, result.departure.node) == ([(1, "wrong", None)], "gate")


MASKED_AND_KEPT = """net (float[4, 8] x) => (float[4, 8] y) <float zero = {0}> {
    [masked] l = Log(x)
    positive = Greater(x, zero)
    m = Where(positive, l, x)
    [root] r = Sqrt(m)
    y = Tanh(r)
}"""


@pytest.mark.parametrize("reference", ["interpreter", "onnxruntime"])
def test_the_first_nan_that_reaches_an_output_is_named(reference):
    x = np.full((4, 8), 2, "float32")
    assert opsetc.verify(parse(MASKED_AND_KEPT), [x], reference=reference).first_nan is None
    x[1, 2] = x[3, 0] = -1
    result = opsetc.verify(parse(MASKED_AND_KEPT), [x], reference=reference)
    assert (result.ok, result.first_nan.node, result.first_nan.count, result.first_nan.index) == (
        True,
        "root",
        2,
        (1, 2),
    )
    assert "alike" in str(result)
    x[0, 0] = np.nan
    assert "from the input 'x'" in str(opsetc.verify(parse(MASKED_AND_KEPT), [x], reference=reference))


@pytest.mark.parametrize(("error", "seen_in"), [(-100, "the code only"), (100, "the interpreter only")])
def test_a_nan_on_one_side_is_named_beside_the_fault_behind_it(miscompiled, error, seen_in):
    x = ops.parameter([4, 1], "f32")
    model = opsetc.Model([ops.tanh(ops.sqrt(miscompiled(x, error), name="root"))], [x])
    result = opsetc.verify(model, [np.full((4, 1), -error / 2, "float32")])
    assert (result.departure.node, result.first_nan.node, result.first_nan.seen_in) == ("culprit", "root", seen_in)


@pytest.mark.parametrize("reference", ["interpreter", "onnxruntime"])
def test_a_deep_model_in_f16_agrees(reference):
    layers = "".join(f"m{i} = MatMul(x{i}, w) t{i} = Tanh(m{i}) x{i + 1} = Add(t{i}, x{i}) " for i in range(12))
    text = f"net (float16[16, 32] x0) => (float16[16, 32] x12) {{ {layers} }}"
    assert opsetc.verify(parse(text, w=noise(32, 32, dtype="float16") / 4), reference=reference, every_tensor=True)


@pytest.mark.parametrize(
    ("seed", "reference", "is_compared"),
    [("", "interpreter", False), ("<seed = 1.0>", "interpreter", True), ("<seed = 1.0>", "onnxruntime", False)],
)
def test_random_numbers_are_compared_only_where_they_must_agree(seed, reference, is_compared):
    text = (
        f"net (float[9] x) => (float[9] y, float[9] z) {{ r = RandomUniformLike {seed} (x) y = Add(x, r) z = Neg(x) }}"
    )
    result = opsetc.verify(parse(text), reference=reference)
    assert result
    assert [not verdict.excuse for verdict in result.outputs.values()] == [is_compared, True]
    assert result.status == ("ok" if is_compared else "inconclusive")


def test_nans_must_be_where_the_reference_has_them(miscompiled):
    x, image = ops.parameter([1, 32, 24, 24], "f32"), noise(1, 32, 24, 24)
    image[0, 0, 9, 9] = np.nan
    layer = ops.convolution(x, noise(32, 32, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1])
    assert opsetc.verify(opsetc.Model([layer], [x]), [image])
    x = ops.parameter([4, 8], "f32")
    assert not opsetc.verify(opsetc.Model([ops.sqrt(miscompiled(x, -100))], [x]))


def test_made_up_inputs_suit_the_model():
    text = """net (float[1, length] x, int64[5] choice) => (float[2, 24] y, float[5, 8] rows) {
        y = Reshape(x, sizes)
        rows = Gather(table, choice)
    }"""
    assert opsetc.verify(parse(text, sizes=[2, 24], table=noise(2, 8)))
    with pytest.raises(opsetc.InputError, match="made-up inputs"):
        opsetc.verify(parse(text.replace("24", "7"), sizes=[2, 7], table=noise(2, 8)))


def test_the_interpreter_stands_in_for_onnx_runtime(monkeypatch):
    proto = parse("net (double[4] x) => (double[4] y) { y = Neg(x) }")
    proto.ir_version = 9999
    result = opsetc.verify(proto)
    assert (result.ok, result.reference) == (True, "the interpreter")
    assert "ONNX Runtime cannot run" in str(result)
    with pytest.raises(opsetc.Error, match="ONNX Runtime cannot run"):
        opsetc.verify(proto, reference="onnxruntime")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert opsetc.verify(chain()).reference == "the interpreter"
    with pytest.raises(opsetc.Error, match="pip install onnxruntime"):
        opsetc.verify(chain(), reference="onnxruntime")


def test_a_library_is_checked_as_it_was_built(tmp_path):
    opsetc.compile(chain(), "x86-64-v2", outputs=["b", "s"]).save(tmp_path / "net.so")
    result = opsetc.verify(chain(), library=tmp_path / "net.so")
    assert (result.ok, result.target, list(result.outputs)) == (True, "x86-64-v2", ["b", "s"])
    stale = opsetc.verify(chain(seed=1), library=tmp_path / "net.so")
    assert (stale.ok, stale.departure) == (False, None)
    assert "a new build agrees" in str(stale)


@needs_shared
@pytest.mark.parametrize("name", ["kws_ref_model.tflite", "trained_lstm.tflite", "SampLeNet.xml"])
def test_real_models_agree_in_every_tensor(name):
    assert opsetc.verify(SHARED / "models" / name, every_tensor=True)


def test_the_commands(tmp_path, monkeypatch, capsys, request):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["opsetc", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b").mkdir()
    onnx.save(chain(), "a b/net.ONNX", "protobuf", save_as_external_data=True, size_threshold=0)
    np.save("x.npy", x := noise(4, 8))
    status, text = command("verify", "a b/net.ONNX", "x.npy", "--precision", "fast", "--target", "x86-64-v2")
    assert (status, text.splitlines()[0]) == (0, "the code for x86-64-v2 agrees with ONNX Runtime")
    assert command("run", "a b/net.ONNX", "x.npy", "--output-tensor", "a", "-o", "a.npy")[0] == 0
    assert_close(np.load("a.npy"), np.tanh(x))
    assert command("convert", "a b/net.ONNX", "--output-tensor", "s", "--output-tensor", "a")[0] == 0
    assert_close(opsetc.interpret("net.xml", [x]), {"s": np.sin(x), "a": np.tanh(x)})
    request.getfixturevalue("broken_pass")
    assert command("verify", "a b/net.ONNX", "--output-tensor", "c")[0] == 0
    status, text = command("verify", "a b/net.ONNX")
    assert status == 1
    assert "the first node that departs is 'gate' (Relu)" in text
