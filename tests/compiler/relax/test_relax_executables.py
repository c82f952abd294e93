"""What `tvm.compile` gives is an ordinary executable: for other processes, threads, machines and devices."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm.rpc

import opsetc
from opsetc.relay_ops.core.arithmetic import Divide, Power
from opsetc.relay_ops.opset.convolution.dense import Convolution
from opsetc.relay_ops.opset.movement.slicing import Gather
from opsetc.targets.gpus import GPUS
from opsetc.targets.nvrtc import compile_cuda
from support import ROOT, assert_close, model_of, noise
from support.relax_vm import TVM_HOST, modules_in, runner

X, DIVISORS = noise(1, 32, 24, 24), np.full(32, 2)


@pytest.fixture(scope="module")
def model():
    """It has weights to prepare, scratch memory, a dynamic size and a check."""

    def build(x, divisors):
        convolution = Convolution(strides=(1, 1), pads_begin=(1, 1), pads_end=(1, 1), dilations=(1, 1))
        return convolution(Gather()(x, Divide()(np.arange(62, -1, -2), divisors), 1), noise(32, 32, 3, 3) / 17)

    return model_of(build, X, DIVISORS, shapes={0: ("batch", 32, 24, 24)})


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "net.so"
    tvm.compile(opsetc.to_relax(model), TVM_HOST, relax_pipeline=opsetc.relax.pipeline(TVM_HOST)).export_library(path)
    return path


@pytest.fixture(scope="module")
def want(model):
    return opsetc.interpret(model, [X, DIVISORS])["out0"]


def test_a_process_without_opsetc_runs_the_library_on_tvms_threads(library, want, tmp_path):
    script = """
import os, sys
sys.modules["opsetc"] = sys.modules["torch"] = None
import numpy, tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())["main"]
inputs, before = [tvm.runtime.tensor(x) for x in numpy.load("inputs.npz").values()], len(os.listdir("/proc/self/task"))
numpy.save("output.npy", main(*inputs).numpy())
assert len(os.listdir("/proc/self/task")) == before + 2
"""
    np.savez(tmp_path / "inputs.npz", X, DIVISORS)
    environment = os.environ | {"TVM_NUM_THREADS": "3", "TVM_BIND_THREADS": "0"}
    subprocess.run([sys.executable, "-c", script, library], cwd=tmp_path, env=environment, check=True)
    assert_close(np.load(tmp_path / "output.npy"), want)


def test_several_machines_run_one_library_at_once(library, want, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")  # each of the threads below starts a pool of its own
    monkeypatch.setenv("TVM_BIND_THREADS", "0")
    loaded = tvm.runtime.load_module(library)

    def work(batch):
        run, x = runner(loaded), np.repeat(X, batch, 0) * batch
        for _ in range(5):
            assert_close(run(x, DIVISORS)[0], np.repeat(want, batch, 0) * batch)
            with pytest.raises(ValueError, match="division by zero"):
                run(x, DIVISORS - 2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [1, 2, 3]))


def test_rpc(library, want):
    server = tvm.rpc.Server(host="127.0.0.1")
    try:
        session = tvm.rpc.connect("127.0.0.1", server.port, session_timeout=120)
        session.upload(str(library))
        machine = tvm.relax.VirtualMachine(session.load_module(library.name), session.cpu())
        machine.set_input("main", *(tvm.runtime.tensor(x, session.cpu()) for x in (X, DIVISORS)))
        machine.invoke_stateful("main")
        assert_close(machine.get_outputs("main").numpy(), want)
    finally:
        server.terminate()


def test_another_architecture(model):
    target = tvm.target.Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"})
    executable = tvm.compile(opsetc.to_relax(model), target)
    assert "fmla" in "".join(x.inspect_source("asm") for x in modules_in(executable.mod) if x.kind == "llvm")


def gpu_source(target):
    module = opsetc.to_relax(model_of(lambda x, y: Power()(x - y, y), X, X))
    (found,) = (x for x in modules_in(tvm.compile(module, target).mod) if x.kind == target.kind.name)
    return found.inspect_source()


def test_opencl_builds():
    source = gpu_source(tvm.target.Target("opencl"))
    assert source.count("// Function: opsetc_kernel") == source.count("__kernel void opsetc_kernel") == 1
    assert tvm.get_global_func("tvm_callback_opencl_postproc", allow_missing=True) is None


def test_cuda_source_holds_the_kernels_as_ptx():
    """So the options that TVM compiles it with, on loading, change nothing."""
    compiled = compile_cuda(gpu_source(tvm.target.Target({"kind": "cuda", "arch": "sm_80"})), GPUS["cuda-sm_90"])
    assert "entry function 'opsetc_kernel" in compiled.log


def test_cuda_runs_on_the_stand_in():
    """With a check in a kernel, a loop, a size that depends on data, and an op that runs on the host."""
    script = """
import sys
sys.modules["torch"] = None
import numpy, pytest, tvm, opsetc
from opsetc.relay_ops.core.arithmetic import Divide
from support import OPSET_CASES, arrays_of, assert_close, model_of
from support.relax_vm import runner
from support.tvm_on_stand_in import tvm_standing_in

target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
with tvm_standing_in() as stand_in:
    for path in (x for x in OPSET_CASES if x.stem in sys.argv):
        run = runner(opsetc.to_relax(path), target, opsetc.relax.pipeline(target), tvm.cuda())
        assert_close(run(*arrays_of(path, "in")), arrays_of(path, "out"))
        print(path.stem)
    x = numpy.arange(1, 100, dtype="int32")
    run = runner(opsetc.to_relax(model_of(Divide(), x, x)), target, device=tvm.cuda())
    with pytest.raises(ValueError, match="division by zero"):
        run(x, x - 1)
    assert_close(run(x * 3, x)[0], x * 0 + 3)
    assert stand_in.calls()["cuLaunchKernel"]
"""
    cases = ["NonMaxSuppression-v9__center_sorted_i32", "RNNSequence-v5__forward"]
    done = subprocess.run(
        [sys.executable, "-c", script, *cases], cwd=ROOT / "tests", stdout=subprocess.PIPE, check=True
    )
    assert done.stdout.decode().split() == cases
