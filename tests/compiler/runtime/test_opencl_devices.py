"""OpenCL on devices that have less than PoCL: no f64, small groups, small buffers."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opsetc
from opsetc import opset14 as ops
from opsetc.graph import constant
from opsetc.graph.tracing import keep
from opsetc.lowering.build import RUNTIME
from opsetc.lowering.gpu_kernels import GpuKernels, prelude
from opsetc.relay_ops.core.control_flow import repeat
from opsetc.relay_ops.core.fixed_point import BitLength, RoundedProduct
from opsetc.relay_ops.core.movement import take
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.windows import Window
from opsetc.targets import find_gpu
from support import OPSET_CASES, ROOT, SHARED, assert_close, check, model_of, needs_shared, noise, sample_of
from support.layers import layer

needs_device = pytest.mark.skipif(
    not Path("/etc/OpenCL/vendors/pocl.icd").exists(), reason="needs PoCL, whose limits can be lowered"
)
needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's compiler, ocloc")


@pytest.fixture
def sources(monkeypatch):
    """Of the OpenCL programs that are compiled, without the prelude."""
    found, write = [], GpuKernels.source
    monkeypatch.setattr(GpuKernels, "source", lambda *arguments: found.append(write(*arguments)) or found[-1])
    return found


def build_for_a_laptop(sources, folder):
    """Tiger Lake's GPU has no f64."""
    for source in sources:
        (folder / "kernels.cl").write_text(prelude(find_gpu("opencl")) + source)
        command = ["ocloc", "compile", "-file", "kernels.cl", "-device", "tgllp", "-options", "-w -DOPSETC_HAS_FMA"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr


def on_the_host(module):
    return [x["op"] for x in module.description["kernels"] if x.get("algorithm", "").endswith("on the host")]


@needs_ocloc
@pytest.mark.parametrize("path", sample_of(OPSET_CASES, 8), ids=lambda path: path.stem)
def test_intels_compiler_builds_an_opset_case(path, sources, tmp_path):
    opsetc.compile(path, "opencl")
    build_for_a_laptop(sources, tmp_path)


@needs_ocloc
@needs_shared
def test_intels_compiler_builds_a_quantised_model(sources, tmp_path):
    assert not on_the_host(opsetc.compile(SHARED / "models" / "kws_ref_model.tflite", "opencl"))
    assert sources
    build_for_a_laptop(sources, tmp_path)


@needs_device
def test_ops_that_work_in_f64_do_not_need_it_of_the_device(sources):
    x, values = ops.parameter([3, 4, 4], "f32"), noise(3, 4, 4) * np.float32([1, 1e4, 1e30])[:, None, None]
    outputs = [ops.sin(x), ops.cos(x), ops.tan(x), ops.cumsum(x, ops.constant(1)), ops.inverse(x)]
    module = opsetc.compile(opsetc.Model(outputs, [x]), "opencl")
    wide = values.astype("float64")
    want = [np.sin(wide), np.cos(wide), np.tan(wide), wide.cumsum(1), np.linalg.inv(wide)]
    assert_close(module.run([values]), [y.astype("float32") for y in want])
    assert on_the_host(module) == ["Scan", "Inverse"]
    assert "double" not in "".join(sources)


@needs_device
def test_inputs_in_f64_stay_on_the_device():
    assert not on_the_host(check(lambda x: Softmax(-1)(x * x), noise(5, 9, dtype="float64"), target="opencl"))


@pytest.mark.parametrize("target", ["host", pytest.param("opencl", marks=needs_device)])
def test_integers_round_as_f64_does(target):
    rng = np.random.default_rng(0)
    x = rng.integers(-(2**31), 2**31, 30_000) >> rng.integers(0, 32, 30_000)
    x[:4] = [0, -(2**31), 2**31 - 1, 2**25 - 1]
    # Most products are within an ulp or two of a tie.
    factors = (rng.integers(-300, 300, len(x)) + 0.5) / np.where(x, x, 1) * (1 + rng.integers(-1, 2, len(x)) * 2.0**-52)
    factors[::5] = 10 ** rng.uniform(-30, 12, len(x) // 5)
    factors[4:7] = [0, 5e-324, 1e200]
    products = np.clip(x * factors, -(2**30), 2**30)
    rounded = np.where(np.abs(products) % 1 < 0.5, np.trunc(products), np.trunc(products) + np.sign(products))
    arrays = x.astype("int32"), factors.view("int64")
    model = model_of(lambda x, bits: [RoundedProduct()(x, bits), BitLength()(x)], *arrays)
    module, want = opsetc.compile(model, target), [rounded.tolist(), [n.bit_length() for n in x.tolist()]]
    for outputs in (module.run(arrays), opsetc.interpret(model, arrays)):
        assert [y.tolist() for y in outputs.values()] == want
    assert not on_the_host(module)


def bench_with(model, folder, **limits):
    opsetc.compile(model, "opencl").save(folder / "net.so")
    command = [sys.executable, "-m", "opsetc", "bench", folder / "net.so"]
    return subprocess.run(command, env=os.environ | limits, capture_output=True, text=True)


def run_with(model, arrays, folder, **limits):
    opsetc.compile(model, "opencl").save(folder / "net.so")
    np.savez(folder / "in.npz", *arrays)
    script = "np.savez('out.npz', *opsetc.load('net.so').run([*np.load('in.npz').values()]).values())"
    command = [sys.executable, "-c", f"import numpy as np, opsetc; {script}"]
    subprocess.run(command, cwd=folder, env=os.environ | limits, check=True)
    with np.load(folder / "out.npz") as outputs:
        return list(outputs.values())


@needs_device
def test_groups_of_64_are_enough_and_smaller_ones_are_refused(tmp_path):
    build, arrays, _ = layer([Window(24, 3, before=1, after=1)] * 2, 16, 64)
    model = model_of(lambda *values: Softmax(-1)(build(*values)), *arrays)
    want = list(opsetc.interpret(model, arrays).values())
    for size in ("64", "128"):
        assert_close(run_with(model, arrays, tmp_path, POCL_MAX_WORK_GROUP_SIZE=size), want)
    assert "needs groups of 64 work-items" in bench_with(model, tmp_path, POCL_MAX_WORK_GROUP_SIZE="32").stderr


# With POCL_MEMORY_LIMIT=1, the largest buffer is 256 MiB.


@needs_device
def test_the_weights_may_be_larger_than_the_largest_buffer(tmp_path):
    tables = [np.random.default_rng(seed).random((90 << 8, 1024), "float32") for seed in range(3)]
    x, picks = ops.parameter([3], "i64"), np.array([0, 777, len(tables[0]) - 1])
    model = opsetc.Model([ops.gather(ops.constant(table), x, ops.constant(0)) for table in tables], [x])
    assert_close(run_with(model, [picks], tmp_path, POCL_MEMORY_LIMIT="1"), [table[picks] for table in tables])
    assert (tmp_path / "net.so").stat().st_size > 256 << 20


@needs_device
def test_the_arena_may_be_larger_than_the_largest_buffer(tmp_path):
    """Each tensor takes 136 MiB, so no two fit one buffer, and the last takes the place of the first."""

    def build(a, b, picks):
        x, results = a + b, []
        for _ in range(3):
            keep(x)
            results.append(take(x, picks, 0))
            x = take(x, constant(np.arange(x.shape[0])[::-1].copy()), 0) + b
        return results

    a, b, picks = noise(17 << 8, 1), noise(8192), np.array([0, 99, (17 << 8) - 1])
    model = model_of(build, a, b, picks)
    want = [a[picks] + b, a[::-1][picks] + b + b, a[picks] + b + b + b]
    assert_close(run_with(model, [a, b, picks], tmp_path, POCL_MEMORY_LIMIT="1"), want)
    assert opsetc.load(tmp_path / "net.so").description["arena_bytes"] > 256 << 20


@needs_device
def test_one_tensor_that_is_too_large_is_refused(tmp_path):
    x = ops.parameter([1 << 14, 1], "f32")
    model = opsetc.Model([x * noise(1 << 13)], [x])
    message = "one tensor takes 536870912 bytes, but the device's largest buffer is 268435456 bytes"
    assert message in bench_with(model, tmp_path, POCL_MEMORY_LIMIT="1").stderr


@needs_device
def test_a_growing_buffer_stops_at_the_largest(tmp_path):
    x = ops.parameter([-1, 1], "f32")
    opsetc.compile(opsetc.Model([x + noise(1 << 10)], [x]), "opencl").save(tmp_path / "net.so")
    script = """import numpy as np, opsetc
module = opsetc.load("net.so")
for mebibytes in (150, 220):
    (y,) = module.run([np.ones((mebibytes << 8, 1), "float32")]).values()
    np.save("row.npy", y[-1])"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"POCL_MEMORY_LIMIT": "1"}, check=True
    )
    assert_close(np.load(tmp_path / "row.npy"), 1 + noise(1 << 10))


def write_loader(folder, **first):
    """It hands each call to the real one, with more arguments than any takes, after the C that `first` has for it."""
    ctypes.CDLL("libOpenCL.so.1")
    real = re.search(r"/\S*libOpenCL\.so\S*", Path("/proc/self/maps").read_text())[0]
    listed = ", ".join(f"long {x}" for x in "abcdefghi")
    source = "#include <dlfcn.h>\nstatic int count;\n"
    for name in re.findall(r"F\([^,]+, (cl\w+)", (RUNTIME / "gpu_opencl.h").read_text()):
        function = f'((long (*)({listed}))dlsym(dlopen("{real}", RTLD_NOW), "{name}"))'
        source += f"long {name}({listed}) {{ {first.get(name, '')} return {function}({', '.join('abcdefghi')}); }}\n"
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libOpenCL.so.1", "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@needs_device
def test_a_loop_does_not_run_far_ahead_of_the_device(tmp_path):
    """A queue has no limit of its own. It would fill the host's memory, and Ctrl-C would wait for all of it."""
    write_loader(tmp_path, clEnqueueNDRangeKernel="if (++count > 1024) return -6;", clFinish="count = 0;")
    x, trips = np.arange(4, dtype="float32"), np.array(1500)
    model = model_of(lambda x, trips: repeat(trips, [x], lambda i, y: [True, y + x]), x, trips)
    assert_close(run_with(model, [x, trips], tmp_path, LD_LIBRARY_PATH=str(tmp_path)), [x * 1501])


@needs_device
@pytest.mark.parametrize(
    ("earlier", "code", "message"),
    [
        (0, -6, "out of host memory: clCreateBuffer failed with OpenCL error -6"),
        (1, -4, "out of GPU memory: clCreateBuffer failed with OpenCL error -4"),
        (2, -34, ": clCreateBuffer failed with OpenCL error -34"),
    ],
)
def test_a_failed_allocation_gives_the_drivers_error(tmp_path, earlier, code, message):
    write_loader(tmp_path, clCreateBuffer=f"if (count++ == {earlier}) return *(int *)e = {code}, 0;")
    x = ops.parameter([40], "f32")
    errors = bench_with(opsetc.Model([x * noise(40)], [x]), tmp_path, LD_LIBRARY_PATH=str(tmp_path)).stderr
    assert message in errors
    assert ("out of" in errors) == ("out of" in message)


@needs_device
def test_the_tutorial_ends_quietly_with_a_loader_and_no_device(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # it hides any that this machine has
    hidden = {"OCL_ICD_VENDORS": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, ROOT / "tutorials" / "compile_for_cuda.py"]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "there is no OpenCL device" in done.stdout
