"""TVM's own CUDA runtime on the stand-in driver. It cannot be unloaded, so this is for a process of its own."""

import ctypes
import subprocess
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tvm

from opsetc.relax import gpu_modules
from support.cuda_stand_in import COMPILER, SOURCES, standing_in


@contextmanager
def tvm_standing_in():
    """In this block, `tvm.cuda()` is the stand-in."""
    with standing_in() as stand_in, pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_modules, "compile_cuda", stand_in.compile)
        path = stand_in.folder / "libcudart.so.13"
        headers = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
        options = ["-I", headers, f"-Wl,-soname,{path.name},--default-symver", "-o", path]
        subprocess.run([*COMPILER, *options, SOURCES / "runtime.cpp", stand_in.path], check=True)
        ctypes.CDLL(path)
        ctypes.CDLL(Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so")
        yield stand_in
