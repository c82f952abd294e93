"""GPU kernels as one of TVM's own CUDA or OpenCL modules, which its runtime loads and launches."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opsetc.lowering import gpu_kernels
from opsetc.targets import Gpu
from opsetc.targets.nvrtc import compile_cuda

THREADS = "opsetc.threads"  # the attribute of a kernel that gives the size of its blocks

_lock = threading.Lock()


def gpu_module(kernels: Mapping[str, Any], gpu: Gpu) -> Any:
    """TVM makes a module only from TIR, so it is given empty kernels, and its callbacks put ours in their place."""
    with _lock:  # printing would meet another thread's callbacks
        texts = {name: gpu_kernels.printed(name, x, int(x.attrs[THREADS]), gpu) for name, x in kernels.items()}
    callbacks = _for_cuda(texts, gpu) if gpu.api == "cuda" else _for_opencl(texts, gpu)
    empty = {name: x.with_body(tirx.Evaluate(0)) for name, x in kernels.items()}
    with _lock, _registered(callbacks):
        return gpu_kernels.generate(empty, gpu)


def _for_opencl(texts: Mapping[str, str], gpu: Gpu) -> dict[str, Callable[..., Any]]:
    def source(empty: str, target: Any) -> str:  # of one kernel, which is how TVM's runtime builds them
        name = re.findall(r"__kernel void (\w+)", empty)[-1]
        return f"#ifdef FP_FAST_FMAF\n#define OPSETC_HAS_FMA\n#endif\n{gpu_kernels.prelude(gpu)}{texts[name]}"

    return {"tvm_callback_opencl_postproc": source}


def _for_cuda(texts: Mapping[str, str], gpu: Gpu) -> dict[str, Callable[..., Any]]:
    source = gpu_kernels.prelude(gpu) + "\n".join(texts.values())
    cuda = compile_cuda(source, gpu)
    return {
        "tvm_callback_cuda_postproc": lambda empty, target: f"#if 0\n{source}\n#endif\n{_carrier(cuda.ptx.decode())}",
        "tvm_callback_cuda_compile": lambda text: bytearray(cuda.cubin if gpu.has_binary else cuda.ptx + b"\0"),
    }


def _carrier(ptx: str) -> str:
    """CUDA C that compiles to the kernels of `ptx`, whatever the options.

    Where there is no driver, TVM stores source, and compiles it on loading with `--use_fast_math`. That would give
    NaN for a power of a negative number. NVRTC takes PTX only inside a function, so the text closes one first.
    """
    entries = ptx.partition(".address_size 64")[2]
    text = f"ret;\n}}\n{entries}\n.entry opsetc_after()\n{{\n"
    lines = "\n".join(json.dumps(line) for line in text.splitlines(keepends=True))
    return f'extern "C" __global__ void opsetc_before() {{\nasm volatile(\n{lines});\n}}\n'


@contextmanager
def _registered(callbacks: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """They are the whole process's, so the user's own are put back."""
    before = {name: tvm.get_global_func(name, allow_missing=True) for name in callbacks}
    for name, callback in callbacks.items():
        tvm.register_global_func(name, callback, override=True)
    try:
        yield
    finally:
        for name, callback in before.items():
            if callback is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm.register_global_func(name, callback, override=True)
