"""Compiling CUDA with NVIDIA's NVRTC wheel, which needs neither a toolkit nor a GPU."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from opsetc.errors import Error, LibraryError
from opsetc.targets.gpus import Gpu


@dataclass(frozen=True)
class CompiledCuda:
    cubin: bytes  # machine code for that one architecture
    ptx: bytes  # which a driver compiles for that one or any later
    log: str  # each kernel's registers, shared memory and spills


def load_nvrtc() -> Any:
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Error(
            'compiling for CUDA needs NVRTC: install opsetc with its extra, as in pip install ".[cuda]"'
        ) from None
    return nvrtc


def compile_cuda(source: str, gpu: Gpu) -> CompiledCuda:
    nvrtc = load_nvrtc()
    # Kernels say `fma` where they want one.
    options = [f"--gpu-architecture=sm_{gpu.capability}".encode(), b"--fmad=false", b"--ptxas-options=-v", b"-w"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        content = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return bytes(content)

    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise LibraryError(f"NVRTC failed with {result.name}: {log[:2000]}")
        return CompiledCuda(fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
