"""PyTorch's modules, exported programs and files, against what PyTorch itself computes."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import opsetc
from opsetc.cli import main
from support import assert_close, noise


def tensor(*shape, **options):
    return torch.from_numpy(noise(*shape, **options))


class Found(NamedTuple):
    total: torch.Tensor
    parts: list


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())

    def forward(self, pixelValues, extras, scale=1.0, **more):
        features = self.layers(pixelValues).mean((2, 3)) * scale + extras["shift"] + more["conv2d"]
        return {"add": features, "found": Found(features.sum(), [None, 3, features]), "extras_shift": extras["shift"]}

    def wanted(self, image, shift, other):
        features = self.eval()(image, {"shift": shift}, 2.0, conv2d=other)["add"].detach()
        return [x.numpy() for x in (features, features.sum(), features, shift)]


class Picky(nn.Module):
    def forward(self, input, other):
        is_usual = input.shape[0] % 2 == 0 and torch.sym_int(input.shape[1] * 1.5) > 4
        return input + other.sum() if is_usual else -input


def test_a_module_keeps_its_names_and_is_read_as_in_eval_mode():
    net, shift = Network(), tensor(4)
    net.layers[3].eval()
    example = {"pixelValues": tensor(1, 3, 6, 6), "extras": {"shift": shift}, "scale": 2.0, "conv2d": shift}
    library = opsetc.compile(net, example=example, shapes={"pixelValues": ("batch", 3, None, 6)})
    assert [part.training for part in (net, *net.layers)] == [True, True, True, True, False]
    assert [x.name for x in library.inputs] == ["pixelValues", "extras_shift", "conv2d"]
    assert [x.name for x in library.outputs] == ["add", "found_total", "found_parts_2", "extras_shift_1"]
    assert library.outputs[0].shape == ("batch", 4)
    for image in tensor(1, 3, 5, 6), tensor(3, 3, 9, 6) * 100:
        inputs = [image, tensor(4, seed=1), tensor(4, seed=2)]
        assert_close(library.run(inputs), net.wanted(*inputs))


@pytest.fixture(scope="module")
def program():
    dynamic = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: 2 * Dim("half", max=8) + 1})
    return torch.export.export(Picky(), (tensor(4, 6), tensor(5)), dynamic_shapes=dynamic)


@pytest.mark.parametrize("source", ["module", "program", "file"])
def test_sizes_that_the_trace_does_not_hold_for_are_refused(source, program, tmp_path):
    torch.export.save(program, tmp_path / "a net.pt2")
    if source == "module":
        shapes = {"input": ("rows", "columns"), "other": ("count",)}
        model = opsetc.read(Picky(), shapes, example=(noise(4, 6), noise(5)))
    else:
        model = opsetc.read(program if source == "program" else tmp_path / "a net.pt2")
    assert (model.input_names, model.output_names) == (("input", "other"), ("output",))
    run = opsetc.compile(model).run
    x, other = tensor(6, 4), tensor(7)
    assert_close(run([x, other]), [Picky()(x, other).numpy()])
    for rows, columns, count in [(3, 6, 5), (4, 3, 5), *([(4, 6, 4), (4, 6, 19)] if source != "module" else [])]:
        with pytest.raises(opsetc.Error, match=r"PyTorch traced the model only for .*shape\["):
            run([noise(rows, columns), noise(count)])


class Mixer(nn.Conv2d):
    """Its convolution sees a channels-last tensor, as in ConvNeXt."""

    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


class Centring(Mixer):
    def forward(self, x):
        y = super().forward(x)
        return y if y.shape[0] == 1 else y - y.mean(0)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_batch_of_one_is_like_others_unless_the_module_says_otherwise(batch):
    options = {"example": noise(batch, 2, 2, 4), "shapes": {"x": ("batch", 2, 2, 4)}}
    model = opsetc.read(net := Mixer(4, 4, 2), **options)
    for x in tensor(1, 2, 2, 4), tensor(3, 2, 2, 4):
        assert_close(opsetc.interpret(model, [x]), [net(x).detach().numpy()])
    with pytest.raises(opsetc.Error, match="PyTorch"):
        opsetc.interpret(opsetc.read(Centring(4, 4, 2), **options), [noise(3 - batch, 2, 2, 4)])


def opsetc_command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["opsetc", *map(str, words)])
    with pytest.raises(SystemExit) as caught:
        main()
    return caught.value.code


def test_the_command_line_takes_programs_and_whole_modules(tmp_path, monkeypatch):
    net, x = nn.Linear(3, 2), tensor(4, 3)
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "net.pt2")
    torch.save(net, tmp_path / "net.pt")
    np.save(tmp_path / "x.npy", x)
    for words in ["net.pt2"], ["net.pt", "--example", "x.npy"]:
        monkeypatch.chdir(tmp_path)
        assert not opsetc_command(monkeypatch, "compile", *words, "-o", f"{words[0]}.so")
        assert_close(opsetc.load(f"{words[0]}.so").run({"input": x}), [net(x).detach().numpy()])


def test_calls_that_are_given_inputs_need_no_example():
    net, x = nn.Linear(3, 2).bfloat16(), tensor(4, 3).bfloat16()
    array = x.float().numpy().astype("bfloat16")
    assert_close(opsetc.interpret(net, [array]), [net(x).detach().float().numpy().astype("bfloat16")])
    assert opsetc.verify(nn.Tanh(), {"input": noise(5)})


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (nn.ReLU(), {}, "needs an example"),
        (nn.ReLU(), {"example": {"x": noise(2)}}, "does not fit ReLU.forward"),
        (nn.ReLU(), {"example": noise(2), "shapes": {"input": (1, 2)}}, "wrong rank"),
        (nn.Linear(2, 2), {"example": noise(2), "shapes": {"input": ("n",)}}, "PyTorch cannot export"),
        (Counter(), {"example": noise(2)}, "changes the model's own 'calls'"),
        (Branching(), {"example": noise(2)}, "PyTorch cannot export the model: GuardOnDataDependent"),
        ("net.onnx", {"example": noise(2)}, "only for PyTorch"),
    ],
)
def test_what_cannot_be_read_is_refused(net, options, message):
    with pytest.raises(opsetc.ModelError, match=message):
        opsetc.read(net, **options)


def test_files_of_other_kinds_are_refused_by_name(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    (tmp_path / "weights.pt2").write_bytes((tmp_path / "weights.pt").read_bytes())
    (tmp_path / "text.pt2").write_text("text")
    for name, message in {"weights.pt": "holds a OrderedDict", "weights.pt2": "load", "text.pt2": "truncated"}.items():
        with pytest.raises(opsetc.ModelError, match=f"{name}: .*{message}"):
            opsetc.read(tmp_path / name, example=noise(2))


def test_nothing_else_imports_torch(tmp_path):
    (path := tmp_path / "net.pt2").write_text("text")
    script = """
import sys, onnx.parser, opsetc, opsetc.cli
opsetc.read(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (y) { y = Abs(x) }'))
assert "torch" not in sys.modules
sys.modules["torch"] = None
try:
    opsetc.read(sys.argv[1])
except opsetc.Error as error:
    print(error)
"""
    assert "opsetc[torch]" in subprocess.check_output([sys.executable, "-c", script, path], text=True)
