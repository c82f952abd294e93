"""Static libraries in C and C++ programs."""

import ctypes
import json
import shutil
import sys

import numpy as np
import pytest

import opsetc
from opsetc import opset4
from opsetc import opset12 as ops
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.control_flow import branch, repeat
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.opset.movement.nonzero import NonZero
from opsetc.relay_ops.opset.reductions import ReduceSum
from opsetc.runtime.emulators import emulator
from opsetc.runtime.header import FUNCTIONS
from opsetc.runtime.library_file import read_description
from opsetc.targets import resolve_target
from opsetc.targets.linker import run_compiler
from support import C_SOURCES, ROOT, model_of, noise
from support.two_models import ARCHIVES, IMAGES, PROGRAM, STRICT, check_two_models, output_of, save_two_models

SOURCES = C_SOURCES
WHOLE_ARCHIVES = ["-Wl,--whole-archive", *ARCHIVES, "-Wl,--no-whole-archive"]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_two_models(tmp_path_factory.mktemp("a folder"), "x86-64-v2")


@needs("gcc", "g++", "readelf")
@pytest.mark.parametrize(
    "command",
    [
        ["gcc", "-std=c99", "-fPIE", "-pie", "two_models.c", *ARCHIVES],
        ["gcc", "-fno-PIE", "-no-pie", "-Wl,--gc-sections", "two_models.c", *WHOLE_ARCHIVES],
        ["gcc", "-static", "two_models.c", *ARCHIVES],
        ["g++", "-std=c++98", "-xc++", "two_models.c", "-xnone", *WHOLE_ARCHIVES],
        ["g++", "-std=c++20", "-xc++", "two_models.c", "-xnone", *ARCHIVES],
    ],
    ids=["c99-pie", "no-pie", "static", "c++98", "c++20"],
)
def test_gcc_links_two_models(folder, command):
    output_of(*command, *STRICT, "-Wl,--fatal-warnings", "-lm", "-lpthread", "-o", "main", cwd=folder)
    check_two_models(folder / "main")
    (stack,) = (x for x in output_of("readelf", "-lW", folder / "main").splitlines() if b"GNU_STACK" in x)
    assert b" RW " in stack


@pytest.mark.parametrize("target", ["x86-64-v2", pytest.param("aarch64", marks=needs("qemu-aarch64"))])
def test_zig_links_two_models(folder, tmp_path, target):
    folder, launcher = (save_two_models(tmp_path, target), emulator(target)) if target == "aarch64" else (folder, [])
    for options in (["-pie", *ARCHIVES], ["-no-pie", *WHOLE_ARCHIVES]):
        arguments = [*PROGRAM, *options, "-lm", "-lpthread", "-o", "main"]
        run_compiler(resolve_target(target), arguments, folder)
        check_two_models(*launcher, folder / "main")


@needs("nm")
def test_only_the_interface_is_global_and_only_glibc_is_needed(folder):
    rows = [line.split() for line in output_of("nm", "-gP", folder / "halves.a", text=True).splitlines()[1:]]
    assert {name for name, kind, *_ in rows if kind != "U"} == {f"halves_{name}" for name in FUNCTIONS}
    from_glibc = {"__isoc99_fscanf", "__sched_cpucount", "__tls_get_addr"}
    assert {name for name, *_ in rows if name.startswith("__")} <= from_glibc


def test_two_models_link_into_a_shared_library(folder):
    run_compiler(resolve_target("x86-64-v2"), ["-shared", *WHOLE_ARCHIVES, "-lm", "-o", "both.so"], folder)
    describe = ctypes.CDLL(folder / "both.so").halves_describe
    describe.restype = ctypes.c_char_p
    assert json.loads(describe())["name"] == "halves"
    with pytest.raises(opsetc.LibraryError, match=r"both.so: several models are linked"):
        opsetc.load(folder / "both.so")


def test_f64_rounds_to_f16_once():
    """The runtime has its own helper for this. Next to a tie, going by way of f32 gives the other neighbour."""
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float64")
    ties = (halves + np.append(halves[1:], 65536)) / 2
    x = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, 5e-324, np.inf, np.nan]]
    )
    x = np.concatenate([x, -x])
    got = opsetc.compile(model_of(lambda x: cast(x, "float16"), x), "x86-64-v2").run([x])["out0"]
    with np.errstate(over="ignore"):
        assert got.tobytes() == x.astype("float16").tobytes()


def test_an_archive_describes_itself_but_does_not_load(folder, tmp_path):
    assert read_description(folder / "layer.a")["name"] == "layer"
    assert b"in0: f32[40,96]" in output_of(sys.executable, "-m", "opsetc", "inspect", folder / "layer.a")
    with pytest.raises(opsetc.LibraryError, match=r"layer.a: a static library is only for linking"):
        opsetc.load(folder / "layer.a")
    for length in (8, 70, 3000):
        (tmp_path / "cut.a").write_bytes((folder / "layer.a").read_bytes()[:length])
        with pytest.raises(opsetc.LibraryError, match=r"cut.a: the library is truncated"):
            read_description(tmp_path / "cut.a")


def test_both_kinds_share_a_header_and_a_loaded_library_stays_shared(tmp_path):
    module, headers = opsetc.compile(model_of(Relu(), IMAGES)), set()
    for name in ("net.so", "net.A"):
        module.save(tmp_path / name)
        headers.add((tmp_path / "net.h").read_text())
    assert len(headers) == 1 and (tmp_path / "net.A").read_bytes().startswith(b"!<arch>\n")
    with pytest.raises(opsetc.Error, match="cannot become a static one"):
        opsetc.load(tmp_path / "net.so").save(tmp_path / "other.a")


def convolutions():
    x = ops.parameter([1, 32, 96, 96], "f32")
    y = ops.relu(ops.convolution(x, noise(32, 32, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1]))
    return opsetc.Model([y, ops.softmax(ops.reduce_mean(y, [2, 3]), 1)], [x])


def with_state():
    x = ops.parameter([300], "f32")
    total = ops.read_value(ops.constant(noise(300)), "total") + x
    return opsetc.Model([total], [ops.assign(total, "total")], [x])


def loops_and_branches():
    def build(x):
        _, rows = repeat(7, [x], lambda i, row: [True, row + 1, row * 2])
        total, cubes = repeat(3, [rows], lambda i, total: [True, total + rows, total * total])
        return [total, cubes, *branch(ReduceSum()(x, [0]) > 0, lambda: [total * 2], lambda: [rows])]

    return model_of(build, noise(50))


def detector():
    """Its shapes are fixed, but the number of boxes inside it depends on the data."""
    scores = ops.parameter([1, 2, 300], "f32")
    boxes = ops.constant(noise(1, 300, 4))
    kept = opset4.non_max_suppression(boxes, scores + np.float32(1), np.int64(100), np.float32(0.5), np.float32(0))
    return opsetc.Model([kept], [scores])


def count_allocations(model, folder):
    """Allocations and new threads in `net_create`, then in the runs."""
    opsetc.compile(model).save(folder / "net.a")
    output_of("gcc", "-I.", SOURCES / "count_allocations.c", "net.a", "-lm", "-lpthread", "-ldl", cwd=folder)
    return list(map(int, output_of(folder / "a.out", *map(str, model.inputs[0].shape)).split()))


@needs("gcc")
@pytest.mark.parametrize("make", [convolutions, with_state, loops_and_branches, detector])
def test_a_static_model_allocates_nothing_once_it_is_made(make, tmp_path):
    at_first, _, *later = count_allocations(make(), tmp_path)
    assert at_first > 0 and later == [0, 0]


@needs("gcc")
def test_the_count_sees_an_output_whose_size_depends_on_the_data(tmp_path):
    assert count_allocations(model_of(lambda x: NonZero()(x + 1), noise(5000)), tmp_path)[2] > 0


@needs("cmake", "cc", "make")
def test_the_cmake_example(tmp_path):
    printed = output_of(sys.executable, ROOT / "tutorials" / "call_from_c.py", cwd=tmp_path)
    assert printed.count(b"as the interpreter has it") == 3
