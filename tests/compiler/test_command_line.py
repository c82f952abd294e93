import json
import platform
import re
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnx.parser
import pytest

from opsetc import cli
from support import assert_close, noise

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
net (float[batch, 3] x, float[3] shift) => (float[batch, 2] file) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
    [shifted] moved = Add(x, shift)
    [head] file = MatMul(moved, w)
}
"""
X, SHIFT = noise(4, 3), noise(3)
WANT = (X + SHIFT) @ np.arange(1, 7, dtype="float32").reshape(3, 2)


@pytest.fixture
def opsetc_command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process; gives its output, or its message if it fails with `status`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "my net.ONNX", "protobuf")

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["opsetc", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert (1 if isinstance(stop.value.code, str) else stop.value.code) == status, stop.value.code
        return stop.value.code if status == 1 else printed.out + printed.err

    return run


@pytest.mark.parametrize("command", [["convert"], ["quantize", "--weights", "int8"]])
def test_writing_ir_replaces_no_file_of_the_model(opsetc_command, tmp_path, command):
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(noise(3, 2), "w"))
    onnx.save(proto, "net.onnx", save_as_external_data=True, location="net.bin", size_threshold=0)
    opsetc_command("convert", "net.onnx", "-o", "ir.xml")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for model, output in (("net.onnx", "net.xml"), ("ir.xml", "ir.xml")):
        assert "would replace an input" in opsetc_command(*command, model, "-o", output, status=1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_compile_run_bench_and_inspect(opsetc_command):
    assert "net.h" in opsetc_command("compile", "my net.ONNX", "-o", "net.so")
    np.savez("in.npz", x=X, shift=SHIFT)
    np.save("x.npy", X)
    np.save("shift.npy", SHIFT)
    assert "file: f32[4,2]" in opsetc_command("run", "net.so", "in.npz", "-o", "out.npz")
    assert_close(np.load("out.npz")["file"], WANT)
    for inputs in (["x.npy", "shift.npy"], ["-i", "shift=shift.npy", "-i", "x=x.npy"]):
        opsetc_command("run", "net.so", *inputs, "-o", "out.npy")
        assert_close(np.load("out.npy"), WANT)
    profile = opsetc_command("bench", "net.so", "--shape", "x=64,3", "--seconds", "0", "--profile")
    assert all(word in profile for word in ("ms a run", "head", "shifted", "GFLOPS"))
    assert "input   x: f32[batch,3]" in opsetc_command("inspect", "net.so", "--graph")
    assert "after layout: 2 (1 Add, 1 BatchMatMul)" in opsetc_command(
        "inspect", "my net.ONNX", "--passes", "--shape", "x=5,3"
    )
    np.save("x.npy", X.astype("float64"))
    assert opsetc_command("run", "net.so", "x.npy", "shift.npy", status=1).endswith("must be float32, but is float64")
    assert "not an .npy" in opsetc_command("run", "net.so", "net.h", status=1)


def test_convert(opsetc_command):
    opsetc_command("convert", "my net.ONNX", "-o", "net.xml")
    np.savez("in.npz", X, SHIFT)
    opsetc_command("run", "net.xml", "in.npz", "-o", "out.npy")
    assert_close(np.load("out.npy"), WANT)


@pytest.mark.parametrize("content", [None, b"", b"<html>", slice(60)], ids=["missing", "empty", "foreign", "truncated"])
@pytest.mark.parametrize("suffix", ["onnx", "xml", "tflite", "txt"])
def test_a_bad_model_leaves_the_output_alone(opsetc_command, tmp_path, content, suffix):
    if content is not None:
        whole = (tmp_path / "my net.ONNX").read_bytes()
        (tmp_path / f"bad.{suffix}").write_bytes(whole[content] if isinstance(content, slice) else content)
    (tmp_path / "net.so").write_text("old")
    assert opsetc_command("compile", f"bad.{suffix}", "-o", "net.so", status=1).startswith(f"error: bad.{suffix}: ")
    assert (tmp_path / "net.so").read_text() == "old"


def test_wrong_usage(opsetc_command):
    assert "not a shape" in opsetc_command("compile", "my net.ONNX", "--shape", "x=1.5", status=2)
    opsetc_command("compile", status=2)
    assert "does not fit" in opsetc_command("compile", "my net.ONNX", "--shape", "x=1,4", status=1)
    assert "would replace an input" in opsetc_command("compile", "my net.ONNX", "-o", "my net.ONNX", status=1)


def test_errors_have_no_traceback():
    result = subprocess.run([sys.executable, "-m", "opsetc", "bench", "absent.so"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: absent.so: cannot read: No such file or directory\n")


def test_inspect_shows_one_pass(opsetc_command):
    printed = opsetc_command("inspect", "my net.ONNX", "--pass", "kernel-forms")
    assert printed.startswith("after kernel forms: ") and printed.count("after ") == 1
    assert "'layout'" in opsetc_command("inspect", "my net.ONNX", "--pass", "polish", status=1)


def test_inspect_says_why(opsetc_command):
    printed = opsetc_command("inspect", "my net.ONNX", "--why", "head", "--target", "x86-64-v3").splitlines()
    assert printed[0] == "node 'head' for x86-64-v3:" and all(line.startswith("  ") for line in printed[1:])
    assert (
        "  attention: fuse_attention declined the BatchMatMul: its left operand is not a softmax over the last axis"
        in printed
    )
    stored = (
        "  fusion: its input from node 'shifted' (Add) is stored: its reader's kernel takes its operands from memory"
    )
    assert stored in printed
    assert opsetc_command("inspect", "my net.ONNX", "--why", "all").count("\nnode ") == 1
    assert "did you mean 'head'?" in opsetc_command("inspect", "my net.ONNX", "--why", "heat", status=1)


def test_inspect_lists_the_kernels_that_the_library_gets(opsetc_command):
    options = ("--target", "x86-64-v3,x86-64-v4", "--threads", "3", "--precision", "fast", "--shape", "x=40,3")
    opsetc_command("compile", "my net.ONNX", "-o", "net.so", *options)
    planned, built = (
        re.findall(r"^ +\d+  .*", opsetc_command("inspect", *arguments), re.MULTILINE)
        for arguments in (("my net.ONNX", *options), ("net.so", "--kernels"))
    )
    assert planned == built and sum("'head'" in line for line in built) == 2
    assert "give the model" in opsetc_command("inspect", "net.so", "--asm", "0", status=2)


@pytest.mark.parametrize(("target", "instruction"), [("x86-64-v3", "vfmadd.*ymm"), ("cortex-a76", r"fmla\s+v")])
def test_inspect_shows_code_by_number_or_node(opsetc_command, target, instruction):
    inspect = partial(opsetc_command, "inspect", "my net.ONNX", "--target", target, "--shape", "x=40,3")
    number = re.search(r"(\d+)  .*'head'", inspect())[1]
    assembly = inspect("--asm", "head")
    assert re.search(instruction, assembly) and ".debug_" not in assembly
    assert inspect("--asm", number) == assembly
    assert "prim_func" in inspect("--tir", "head")
    assert "the number or the node '7'" in inspect("--tir", "7", status=1)


def test_names_stay_text_on_a_terminal(opsetc_command):
    model = onnx.parser.parse_model(MODEL)
    name = model.graph.node[1].name = "two\nlines \x1b[2J[bold]"
    model.graph.node[1].output[0] = model.graph.output[0].name = f"{name} out"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"{name} size"
    onnx.save(model, "odd.onnx")
    for arguments in (
        ("inspect", "odd.onnx", "--passes", "--kernels", "--tir", name, "--asm", "all", "--why", name),
        ("bench", "odd.onnx", "--profile", "--seconds", "0"),
    ):
        printed = opsetc_command(*arguments)
        assert r"two\nlines \x1b[2J[bold]" in printed and "\x1b" not in printed and "two\n" not in printed


def test_bench_writes_a_page_and_a_trace(opsetc_command, tmp_path):
    bench = partial(opsetc_command, "bench", "my net.ONNX", "--seconds", "0", "--threads", "1", "--shape", "x=64,3")
    bench("--html", "a page.HTML", "--trace", "trace.json")
    page = (tmp_path / "a page.HTML").read_text()
    assert "<circle" in page and re.search(r"memory, [\d.]+ GB/s", page) and re.search(r"f32 peak, [\d.]+ GFLOPS", page)
    assert "head" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert "would replace an input" in bench("--html", "my net.ONNX", status=1)
    assert "cannot write" in bench("--trace", "absent/trace.json", status=1)


def test_bench_refuses_what_it_cannot_time(opsetc_command):
    foreign = "aarch64" if platform.machine() == "x86_64" else "x86-64-v2"
    assert "under qemu" in opsetc_command("bench", "my net.ONNX", "--target", foreign, status=1)
    assert "are for a model" in opsetc_command("bench", "net.so", "--precision", "fast", status=2)


@pytest.mark.parametrize("name", ["net.pyd", "NET.EXE", "net.framework", "net.o"])
def test_a_name_of_another_format_is_refused_before_the_model_is_read(opsetc_command, name):
    assert "this is a library for Linux" in opsetc_command("compile", "absent.onnx", "-o", name, status=1)
