"""The compiled library: its C interface, loading, threads, and the calling convention from Python."""

import gc
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opsetc
from opsetc import opset12 as ops
from opsetc.graph import Graph, constant, parameter
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.integer_convolution import convolve_integers
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.nonzero import NonZero
from opsetc.runtime.library import Library
from opsetc.targets import cpus, resolve_target
from opsetc.targets.linker import run_compiler
from support import CPU_TARGETS, assert_close, model_of, noise
from support.onnx_oracle import parse

WEIGHTS, X = noise(96, 80), noise(200, 96)
WANT = np.maximum(X @ WEIGHTS, 0)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "net.so"
    opsetc.compile(model_of(lambda x: Relu()(MatMul()(x, WEIGHTS)), X), threads=2).save(path)
    return path


C_PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
#include "finder.h"

static float x[200 * 96], y[200 * 80];

int main(void) {
  if (fread(x, sizeof x, 1, stdin) != 1) return 1;
  net_context *net = net_create(2);
  finder_context *finder = finder_create(1);
  if (!net || !finder || !strstr(net_describe(), "\"format_version\": 1")) return 2;

  opsetc_tensor in = {x, {OPSETC_CPU, 0}, 2, {OPSETC_FLOAT, 32, 1}, (int64_t[]){200, 95}};
  opsetc_tensor out = {y, {OPSETC_CPU, 0}, 2, {OPSETC_FLOAT, 32, 1}, (int64_t[]){200, 80}}, found = {0};
  if (net_run(net, &in, &out) != OPSETC_BAD_ARGUMENT) return 3;
  fprintf(stderr, "%s\n", net_error(net));
  in.shape[1] = 96;
  in.dtype.code = OPSETC_INT;
  if (net_run(net, &in, &out) != OPSETC_BAD_ARGUMENT) return 4;
  in.dtype.code = OPSETC_FLOAT;
  for (int run = 0; run < 2; run++)
    if (net_run(net, &in, &out) || finder_run(finder, &out, &found)) return 5;
  fwrite(y, sizeof y, 1, stdout);
  fwrite(found.data, 8, found.shape[0] * found.shape[1], stdout);
  net_destroy(net);
  finder_destroy(finder);
  return 0;
}
"""


def test_a_c_program_links_two_models_without_python(library):
    folder = library.parent
    opsetc.compile(model_of(NonZero(), WANT)).save(folder / "other.so", name="finder")
    (folder / "other.h").rename(folder / "finder.h")
    (folder / "main.c").write_text(C_PROGRAM)
    run_compiler(
        resolve_target("host"),
        ["-Wall", "-Werror", "main.c", "net.so", "other.so", "-Wl,-rpath,$ORIGIN", "-o", "main"],
        folder,
    )
    result = subprocess.run([folder / "main"], input=X.tobytes(), capture_output=True, env={}, check=True)
    got = np.frombuffer(result.stdout, "float32", WANT.size).reshape(WANT.shape)
    assert_close(got, WANT)
    np.testing.assert_array_equal(got, opsetc.load(library).run([X])["out0"])
    np.testing.assert_array_equal(np.frombuffer(result.stdout, "int64", offset=WANT.nbytes), np.ravel(np.nonzero(got)))
    assert result.stderr == b"axis 1 of input 'in0' must be 96, but is 95\n"


def test_loading_and_running_need_neither_tvm_nor_onnx(library):
    script = (
        "import sys, numpy, opsetc; opsetc.load(sys.argv[1]).run([numpy.ones((200, 96), 'f')]); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True, check=True).stdout
    assert {"tvm", "onnx", "ziglang", "opsetc.relay_ops"}.isdisjoint(modules.split())


def test_load_gives_what_the_file_holds_now(tmp_path):
    path, x = tmp_path / "net.so", noise(3)
    modules = []
    for factor in (2, 3, 4):
        opsetc.compile(model_of(lambda x: x * factor, x)).save(path)  # noqa: B023
        modules.append(opsetc.load(path))
        if factor == 3:
            del modules[0]
            gc.collect()
    path.write_bytes(b"overwritten in place")
    assert [module.run([x])["out0"].tolist() for module in modules] == [(x * 3).tolist(), (x * 4).tolist()]


def test_a_loaded_module_describes_and_saves_itself(library, tmp_path):
    module = opsetc.load(str(library))
    assert [(x.name, x.shape, x.dtype) for x in (*module.inputs, *module.outputs)] == [
        ("in0", (200, 96), np.float32),
        ("out0", (200, 80), np.float32),
    ]
    module.save(tmp_path / "copy.so")
    assert (tmp_path / "copy.so").read_bytes() == library.read_bytes()
    assert (tmp_path / "copy.h").read_text() == library.with_suffix(".h").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "not a compiled"),
        (b"hello" * 20, "not a compiled"),
        (slice(3000), "truncated"),
        (slice(-9), "truncated"),
        ("python", "not one that opsetc"),
    ],
)
def test_bad_library_files(library, tmp_path, content, message):
    path = tmp_path / "bad.so"
    if isinstance(content, slice):
        content = library.read_bytes()[content]
    if content == "python":
        path.symlink_to(sys.executable)
    elif content is not None:
        path.write_bytes(content)
    with pytest.raises(opsetc.Error, match=f"bad.so: .*{message}"):
        opsetc.load(path)


def test_a_newer_format_is_refused(library, tmp_path):
    (tmp_path / "new.so").write_bytes(library.read_bytes().replace(b'"format_version": 1', b'"format_version": 9'))
    with pytest.raises(opsetc.LibraryError, match="format version 9 needs a newer opsetc"):
        opsetc.load(tmp_path / "new.so")


def test_a_missing_instruction_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(cpus.X86_FEATURES, "sse4.2", ("", 1, 0, 2, 16))  # a reserved bit, which no CPU sets
    opsetc.compile(model_of(Relu(), X)).save(tmp_path / "net.so")
    with pytest.raises(opsetc.LibraryError, match=r"net.so: the library needs sse4.2, which this CPU lacks"):
        opsetc.load(tmp_path / "net.so")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "no input 'x'; input 'in0' is missing"),
        ([X, X], "got 2 inputs"),
        (X, "dict by name or a list"),
        ([X.astype("float64")], "must be float32, but is float64"),
        ([X.astype(">f4")], "must be float32, but is >f4"),
        ([X[1:]], r"must have the shape \(200, 96\), but has \(199, 96\)"),
    ],
)
def test_wrong_inputs(library, inputs, message):
    with pytest.raises(opsetc.InputError, match=message):
        opsetc.load(library).run(inputs)


def test_strides_ownership_and_out(library):
    module = opsetc.load(library)
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    first = module.run({"in0": frozen})["out0"]
    module.run([-X])
    assert_close(first, WANT)
    for target in (np.empty_like(WANT), np.empty((80, 200), "float32").T):
        assert module.run([X], out={"out0": target})["out0"] is target
        assert_close(target, WANT)
    shared = X.copy()
    assert_close(module.run([shared], out=[shared.ravel()[: WANT.size].reshape(WANT.shape)])["out0"], WANT)
    with pytest.raises(opsetc.InputError, match="output 'out0' must be float32"):
        module.run([X], out=[WANT.astype("float64")])


def test_python_threads_share_a_module(library):
    module = opsetc.load(library, threads=2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda factor: module.run([X * factor])["out0"], range(200)))
    for factor, got in enumerate(results):
        assert_close(got, WANT * factor)


def test_workers_sleep_when_idle_and_end_with_the_module(library):
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    module = opsetc.load(library, threads=3)
    module.run([X])
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 2

    def states():
        return {open(f"/proc/self/task/{worker}/stat").read().rpartition(")")[2].split()[0] for worker in workers}

    deadline = time.monotonic() + 30
    while states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states() == {"S"}
    del module
    while workers & set(os.listdir("/proc/self/task")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert workers.isdisjoint(os.listdir("/proc/self/task"))


def test_a_forked_child_can_run(library):
    module = opsetc.load(library, threads=2)
    want = module.run([X])["out0"]
    if (child := os.fork()) == 0:
        threading.Timer(60, os._exit, [2]).start()
        is_right = np.array_equal(module.run([X])["out0"], want)
        del module
        os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_names_stay_text(tmp_path):
    name = 'a"b\\\n*/ #error /* %s ??/ é'
    graph = Graph.trace([parameter([2], "f32", name)], lambda x: [x + 1])
    opsetc.compile(opsetc.Model.of(graph, [name * 2])).save(tmp_path / "3 my-net.v2.so")
    module = opsetc.load(tmp_path / "3 my-net.v2.so")
    assert module.run({name: np.zeros(2, "float32")})[name * 2].tolist() == [1, 1]
    (tmp_path / "use.cpp").write_text('#include "3 my-net.v2.h"\nvoid *use() { return model_3_my_net_v2_create(0); }')
    run_compiler(resolve_target("host"), ["-Wall", "-Werror", "-c", "use.cpp"], tmp_path)
    assert json.dumps(name) in json.dumps(module.description)


def test_inner_tensors_as_outputs():
    x = ops.parameter([3], "f32")
    model = opsetc.Model([ops.relu(ops.negative(x, name="inner"))], [x])
    assert_close(opsetc.compile(model, outputs=["inner"]).run([noise(3)])["inner"], -noise(3))


@pytest.mark.parametrize(
    "options", [{"target": "z80"}, {"target": "pentium4"}, {"precision": "f8"}, {"threads": 0}, {"shapes": {"y": (1,)}}]
)
def test_bad_options(options):
    with pytest.raises(opsetc.Error):
        opsetc.compile(model_of(Relu(), X), **options)


def test_save_refuses_names_of_other_formats(library, tmp_path):
    for module in (opsetc.load(library), opsetc.compile(model_of(Relu(), X))):
        for name in ("net.dll", "net.Dylib", "net.wasm", "net.LIB"):
            with pytest.raises(opsetc.Error, match="this is a library for Linux"):
                module.save(tmp_path / name)
        assert not list(tmp_path.glob("net.*"))
        module.save(tmp_path / "libnet.so.1")


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_library_holds_only_the_layers_own_weights(tmp_path, target, dtype):
    """What Winograd and 16-bit instructions need is made once, by whichever thread creates the first context."""
    axes, is_float = [Window(14, 3, before=1, after=1)] * 2, dtype == "float32"
    x, weights = noise(1, 14, 14, 256, dtype="float32" if is_float else "uint8"), noise(1, 256, 256, 3, 3, dtype=dtype)
    layer = convolve if is_float else lambda *operands: convolve_integers(*operands, 3)
    model = model_of(lambda x: layer(x, constant(weights), axes), x)
    opsetc.compile(model, target, threads=2).save(path := tmp_path / "net.so")
    assert path.stat().st_size < 1.15 * weights.nbytes + 200_000
    library, want = Library(path), opsetc.interpret(model, [x])
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: opsetc.Module(library).run([x]), range(8)):
            assert_close(got, want)


def test_a_context_follows_shapes_and_targets_that_change_from_run_to_run():
    text = "g (float[n, 2] x) => (float[n, 2] y, int64[2, m] places) { y = Neg(x) places = NonZero(x) }"
    module, rng = opsetc.compile(parse(text)), np.random.default_rng(0)
    for _ in range(200):
        x = rng.integers(2, size=(rng.integers(3), 2)).astype("float32")
        want = {"y": -x, "places": np.array(np.nonzero(x))}
        assert_close(module.run([x], {name: np.empty_like(y) for name, y in want.items() if rng.random() < 0.5}), want)
        for wrong in (x[:, :1], x[..., None]):
            with pytest.raises(opsetc.InputError, match="must have the shape"):
                module.run([wrong])
