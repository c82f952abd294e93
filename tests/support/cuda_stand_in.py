"""Running CUDA libraries with no GPU, on a libcuda.so.1 that checks each call and runs the kernels on the CPU.

g++ compiles the very source that NVRTC is given. As a plugin, this serves any file of tests:

    pytest -p support.cuda_stand_in tests/relay_ops/test_opset_cases.py --opsetc-target=cuda-sm_90
"""

import ctypes
import gc
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

from opsetc.lowering import gpu_kernels
from opsetc.pytest_plugin import cache as library_cache
from opsetc.targets.nvrtc import compile_cuda

SOURCES = Path(__file__).with_name("c") / "cuda"
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-O1", "-w", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
KERNEL_OPTIONS = ["-ffp-contract=off", "-fno-strict-aliasing", "-include", SOURCES / "language.h", "-Wl,-z,defs"]
KERNEL_OPTIONS += ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
KERNEL_OPTIONS += ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs"]  # see language.h
KERNEL_OPTIONS += ["-march=native"] * (platform.machine() == "x86_64")  # for an `fma` that is not a call


class StandIn:
    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="cuda-stand-in-")
        self.folder = Path(self._temporary.name)
        self.path = self.folder / "libcuda.so.1"
        headers = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
        options = ["-I", headers, f"-Wl,-soname,{self.path.name}", "-o", self.path]
        subprocess.run([*COMPILER, *options, SOURCES / "driver.cpp"], check=True)
        self.cuda = ctypes.CDLL(self.path)  # from now on, it is what `dlopen` finds by that name
        self.cuda.stand_in_take_calls.restype = self.cuda.stand_in_take_violations.restype = ctypes.c_char_p
        self.compiled = []  # (source, what NVRTC made of it)

    def calls(self):
        """How often each function was called since this was last asked."""
        return Counter(name.removesuffix("_v2") for name in self.cuda.stand_in_take_calls().decode().split())

    def violations(self):
        return self.cuda.stand_in_take_violations().decode().splitlines()

    def resources(self):
        """How many handles, allocations and holds on the context there are."""
        gc.collect()
        return self.cuda.stand_in_resources()

    def fail(self, symbol="", after=0, code=0):
        """Make one call of that function give `code`, after so many that succeed."""
        self.cuda.stand_in_fail(symbol.encode(), after, code)

    def become(self, capability=90, driver_version=13000):
        self.cuda.stand_in_become(capability, driver_version)

    def bank_conflicts(self, run):
        """How many accesses of quads in shared memory `run()` makes, by eight threads each, and how many conflict."""
        counts = [ctypes.c_long.in_dll(self.cuda, f"stand_in_{x}") for x in ("shared_accesses", "bank_conflicts")]
        switch, before = ctypes.c_bool.in_dll(self.cuda, "stand_in_counts_conflicts"), [x.value for x in counts]
        switch.value = True
        try:
            run()
        finally:
            switch.value = False
        return [x.value - earlier for x, earlier in zip(counts, before)]

    @contextmanager
    def context(self):
        """For a test's own calls of the driver."""
        handle = ctypes.c_void_p()
        self.cuda.cuInit(0)
        self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
        self.cuda.cuCtxPushCurrent_v2(handle)
        try:
            yield
        finally:
            self.cuda.cuCtxPopCurrent_v2(ctypes.byref(handle))
            self.cuda.cuDevicePrimaryCtxRelease_v2(0)

    def compile(self, source, gpu):
        compiled = compile_cuda(source, gpu)
        self.compiled.append((source, compiled))
        path = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            command = [*COMPILER, *KERNEL_OPTIONS, "-o", path, self.path, "-x", "c++", "-", "-lm", "-lgcc", "-lc"]
            subprocess.run(command, input=_for_the_host(source), text=True, check=True)
        ptx = compiled.ptx + b"\n// on the host: " + bytes(path)
        return replace(compiled, ptx=ptx, cubin=compiled.cubin + ptx)


def _for_the_host(source):
    lines = [source.replace('extern "C" __global__', "__global__")]
    for name, listed in re.findall(r"__global__ .*?(\w+)\(([^()]*)\) \{", source):
        types = [parameter.rpartition(" ")[0] for parameter in listed.split(", ") if parameter]
        arguments = ", ".join(f"({x})words[{i}]" for i, x in enumerate(types))
        call, kinds = f"[](const uint64_t *words) {{ {name}({arguments}); }}", "".join("np"["*" in x] for x in types)
        lines.append(f'extern "C" const HostKernel host_{name} = {{{call}, "{kinds}", __start_shared, __stop_shared}};')
    return "\n".join(lines)


@cache
def _the_stand_in():
    return StandIn()


@contextmanager
def standing_in():
    """Libraries that are compiled in this block run on the stand-in, here and in child processes."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    stand_in = _the_stand_in()
    stand_in.fail()
    stand_in.become()
    stand_in.calls()
    stand_in.compiled.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_kernels, "compile_cuda", stand_in.compile)
        patch.setattr(library_cache, "key_of", lambda *arguments: None)  # they would not run on a later stand-in
        patch.setenv("LD_LIBRARY_PATH", str(stand_in.folder), prepend=os.pathsep)
        try:
            yield stand_in
        finally:
            assert not (found := stand_in.violations()), "\n".join(found)


@pytest.fixture(autouse=True)
def _stand_in_for_every_test():
    with standing_in():
        yield
