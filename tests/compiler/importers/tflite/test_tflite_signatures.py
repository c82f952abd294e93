"""Choosing a signature, and the two names that its inputs and outputs have."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from typer.testing import CliRunner

import opsetc
from opsetc.cli import app
from support import assert_close, noise
from support.litert_oracle import Net, Spec

A, B = noise(2, 3), noise(2, 3, seed=1)


def codec(*keys):
    """A subgraph for each key, of which the last subtracts. The signatures list their ports in another order."""
    first = None
    for key in keys:
        net = Net(first)
        first, a, b = first or net, net.input(A), net.input(B)
        for index in (a, b):
            net.graph.tensors[index].shapeSignature = [-1, 3]
        y = net.op("SUB" if key == keys[-1] else "MUL", [a, b], Spec())
        net.sign(key, {"right": b, "left": a}, {"negated": net.op("NEG", [y], Spec()), "result": y})
    return first


@pytest.mark.parametrize(
    ("keys", "asked", "taken"),
    [
        (["encode"], None, "encode"),
        (["encode", "serving_default"], None, "serving_default"),
        (["serving_default", "decode"], "decode", "decode"),
        (["encode", "decode"], "encode", "encode"),
    ],
)
def test_a_signature_gives_what_litert_s_runner_gives(keys, asked, taken, tmp_path):
    path = codec(*keys).save(tmp_path)
    want = Interpreter(str(path)).get_signature_runner(taken)(left=A, right=B)
    got = opsetc.interpret(opsetc.read(path, signature=asked), {"left": A, "right": B})
    assert list(got) == ["result", "negated"]
    for name in got:
        assert_close(got[name], want[name])


def test_a_missing_or_wrong_signature_lists_the_choices(tmp_path):
    path = codec("encode", "decode").save(tmp_path)
    with pytest.raises(opsetc.ModelError, match=r"net.tflite: .*signatures 'encode', 'decode'; choose"):
        opsetc.read(path)
    with pytest.raises(opsetc.ModelError, match="no signature 'train'; its signatures are 'encode', 'decode'"):
        opsetc.compile(path, signature="train")
    with pytest.raises(opsetc.ModelError, match=r"needs the path of a \.tflite"):
        opsetc.read(opsetc.read(path, signature="encode"), signature="decode")


def test_the_ops_of_other_signatures_do_not_matter(tmp_path):
    net = codec("encode")
    other = Net(net)
    x = other.input(A)
    other.sign("train", {"x": x}, {"y": other.op("SKIP_GRAM", [x], Spec())})
    assert opsetc.read(net.save(tmp_path), signature="encode").output_names == ("result", "negated")
    with pytest.raises(opsetc.ModelError, match="SKIP_GRAM"):
        opsetc.read(net.save(tmp_path), signature="train")


def test_the_tensors_own_names_work_too(tmp_path):
    path = codec("serving_default").save(tmp_path)
    assert opsetc.read(path, {"input_0": (5, 3)}).inputs[0].shape == (5, 3)
    assert opsetc.read(opsetc.read(path), {"input_1": (5, 3)}).inputs[1].shape == (5, 3)
    assert opsetc.read(path, {"left": (2, 3), "right": (2, 3)}, state={"input_0": "SUB_2"}).input_names == ("right",)
    assert_close(opsetc.interpret(path, {"input_0": A, "right": B})["SUB_2"], A - B)
    opsetc.compile(path).save(tmp_path / "net.so")
    module, target = opsetc.load(tmp_path / "net.so"), np.empty_like(A)
    got = module.run({"input_1": B, "input_0": A}, out={"NEG_3": target})
    assert list(got) == ["result", "negated"] and "SUB_2" in got and got.get("NEG_3") is target
    assert_close(got["SUB_2"], A - B)
    assert_close(target, B - A)
    with pytest.raises(KeyError):
        got["other"]
    with pytest.raises(opsetc.InputError, match="'left' is given twice"):
        module.run({"left": A, "input_0": A, "right": B})


def test_the_command_line_takes_a_signature(tmp_path):
    path, library, inputs = codec("encode", "decode").save(tmp_path), tmp_path / "net.so", tmp_path / "in.npz"
    np.savez(inputs, left=A, input_1=B)
    for arguments in (["compile", "-o", library], ["verify", inputs, "--library", library], ["inspect"]):
        result = CliRunner().invoke(app, [arguments[0], *map(str, [path, *arguments[1:]]), "--signature", "decode"])
        assert result.exit_code == 0, result.output
    assert_close(opsetc.load(library).run([A, B])["result"], A - B)


def test_an_input_and_an_output_may_share_a_name(tmp_path):
    net = Net()
    total, x = net.input(A), net.input(B)
    y = net.op("ADD", [total, x], Spec())
    net.sign("step", {"total": total, "x": x}, {"total": y, "negated": net.op("NEG", [y], Spec())})
    path = net.save(tmp_path)
    assert opsetc.verify(path, {"total": A, "x": B}, signature="step", every_tensor=True)
    module = opsetc.compile(path, state={"total": "total"})
    assert_close([module.run([B])["negated"] for _ in range(2)][1], -2 * B)


def test_the_tensors_own_names_outlast_a_reshape_and_serve_in_tests(tmp_path):
    model = opsetc.read(path := codec("serving_default").save(tmp_path))
    model.reshape({"input_0": [2, 3], "right": [2, 3]})
    assert model.input("input_1").get_any_name() == "right"
    got = opsetc.interpret(model, {"input_0": A, "input_1": B})
    opsetc.testing.assert_close(got, {"SUB_2": A - B, "negated": B - A})
    with pytest.raises(AssertionError, match="output 'result'"):
        opsetc.testing.assert_close(got, {"SUB_2": B - A, "NEG_3": B - A})
    assert_close(got.pop("SUB_2"), A - B)
    assert list(got) == ["negated"]
    assert list(opsetc.verify(path, signature="serving_default", outputs=iter(["SUB_2"])).outputs) == ["SUB_2"]
