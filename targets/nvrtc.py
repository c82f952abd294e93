"""Compiling CUDA with NVIDIA's NVRTC wheel, which needs neither a toolkit nor a GPU."""

import ctypes
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from opsetc.errors import Error, LibraryError
from opsetc.targets.gpus import Gpu


@dataclass(frozen=True)
class CompiledCuda:
    cubin: bytes  # machine code for that one architecture
    ptx: bytes  # which a driver compiles for that one or any later
    log: str  # each kernel's registers, shared memory and spills


@cache
def load_nvrtc() -> ctypes.CDLL:
    """The wheel's own, and not a toolkit's that the system may have: its version decides which drivers will do."""
    try:
        folder = distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13/lib")
        for path in Path(str(folder)).glob("libnvrtc-builtins.so.*"):  # NVRTC opens it by its bare name
            ctypes.CDLL(str(path))
        return ctypes.CDLL(f"{folder}/libnvrtc.so.13")
    except (PackageNotFoundError, OSError):
        raise Error(
            "compiling for CUDA needs NVRTC 13, which comes with opsetc's extra: pip install '.[cuda]'"
        ) from None


def compile_cuda(source: str, gpu: Gpu) -> CompiledCuda:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()
    options = [
        b"--gpu-architecture=sm_%d" % gpu.capability,
        b"--fmad=false",  # kernels say `fma` where they want one
        b"--no-cache",  # which is the driver's: NVRTC would start it, and no forked child could use the GPU
        b"--device-int128",
        b"--ptxas-options=-v",
        b"-w",
    ]

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, content)
        return content.raw

    failure = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    try:
        failure = failure or nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        )
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failure:
            raise LibraryError(f"NVRTC failed with error {failure}: {log[:2000]}")
        return CompiledCuda(fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
