"""A GPU's kernels as CUDA or OpenCL C, and as the object files that carry them in a library."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from opsetc.lowering.c_text import string_literal
from opsetc.lowering.gpu_driver import GpuDriver
from opsetc.progress import tracked
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.targets import Cpu, Gpu, usable_cores
from opsetc.targets.linker import compiled, run_compiler
from opsetc.targets.nvrtc import compile_cuda, load_nvrtc

KERNELS_A_MODULE = {"cuda": 8, "opencl": 256}  # the cores share NVRTC's modules, but OpenCL builds its own in turn

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_switch_lock = threading.Lock()


class GpuKernels:
    def __init__(self, driver: GpuDriver, gpu: Gpu) -> None:
        self._driver, self._gpu = driver, gpu
        kernels, size = list(driver.gpu_kernels), KERNELS_A_MODULE[gpu.api]
        self.modules = [kernels[first : first + size] for first in range(0, len(kernels), size)]

    def name(self, kernel: Kernel) -> str:
        return f"opsetc_gpu_kernel_{self._driver.gpu_kernels[kernel]}"

    def source(self, kernels: Sequence[Kernel]) -> str:
        """Without the prelude."""
        return "\n".join(printed(self.name(x), x.function, x.threads, self._gpu) for x in kernels)

    def listing(self, kernels: Sequence[Kernel]) -> str:
        """Their source, and for CUDA also their PTX and what ptxas says of their registers."""
        source = self.source(kernels)
        if self._gpu.api != "cuda":
            return source
        cuda = compile_cuda(prelude(self._gpu) + source, self._gpu)
        return "\n".join([source, cuda.ptx.decode(), re.sub(r"(?m)^", "// ", cuda.log.strip())])

    def declarations(self) -> str:
        """C that defines `gpu_program`."""
        count, driver = len(self.modules), self._driver
        images = "".join(f"extern const char opsetc_binary_{i}[], opsetc_text_{i}[];\n" for i in range(count))
        binary = "opsetc_binary_{0}" if self._gpu.has_binary else "0"
        modules = "".join(f"{{{binary.format(i)}, opsetc_text_{i}}}, " for i in range(count))
        kernels = "".join(
            f'  {{"{self.name(x)}", {i}, {x.threads}, {len(x.storages)}, {len(x.atoms)}}},\n'
            for i, module in enumerate(self.modules)
            for x in module
        )
        checks = "".join(f"{string_literal(message)}, " for message in driver.checks)
        counts = (count, len(driver.gpu_kernels), len(driver.checks), driver.staging_count, self._gpu.capability)
        layouts = ", ".join(map(_layout, (driver.weight_layout, driver.arena_layout)))
        return (
            f'#include "gpu.h"\n#pragma GCC visibility push(hidden)\n{images}#pragma GCC visibility pop\n'
            f"static const opsetc_gpu_module gpu_modules[] = {{{modules}{{0}}}};\n"
            f"static const opsetc_gpu_kernel gpu_kernels[] = {{\n{kernels}  {{0}}}};\n"
            f"static const char *const gpu_checks[] = {{{checks}0}};\n"
            "static const opsetc_gpu_program gpu_program = {gpu_modules, gpu_kernels, gpu_checks, "
            f"{', '.join(map(str, counts))}, {driver.first_state_kernel}, &addresses.weights, {layouts}}};\n"
        )

    def write_objects(self, host: Cpu, folder: Path) -> list[Path]:
        def images_of(source: str) -> dict[str, bytes]:
            if self._gpu.api != "cuda":
                return {"text": source.encode()}
            cuda = compile_cuda(source, self._gpu)
            return {"text": cuda.ptx} | ({"binary": cuda.cubin} if self._gpu.has_binary else {})

        if self._gpu.api == "cuda":
            load_nvrtc()
        sources = [prelude(self._gpu) + self.source(kernels) for kernels in self.modules]
        lines = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
        with ThreadPoolExecutor(usable_cores()) as pool:
            for i, images in enumerate(tracked(pool.map(images_of, sources), "generating code", len(sources))):
                for form, content in images.items():
                    symbol = f"opsetc_{form}_{i}"
                    (folder / symbol).write_bytes(content + b"\0")
                    lines += [
                        f".globl {symbol}",
                        f".hidden {symbol}",
                        ".balign 64",
                        f"{symbol}:",
                        f'.incbin "{symbol}"',
                    ]
        (folder / "gpu_kernels.s").write_text("\n".join(lines) + "\n")
        run_compiler(host, ["-c", "gpu_kernels.s", "-o", "gpu_kernels.o"], folder)
        (folder / "gpu.o").write_bytes(_runtime_object(host, self._gpu.api))
        return [folder / "gpu_kernels.o", folder / "gpu.o"]


def _layout(sizes: Mapping[int, int]) -> str:
    """An `opsetc_gpu_layout`."""
    blocks = "".join(f"{{{offset}, {size}}}, " for offset, size in sorted(sizes.items()))
    return f"{{(const opsetc_gpu_block[]){{{blocks}{{0}}}}, {len(sizes)}}}"


def prelude(gpu: Gpu) -> str:
    return "".join(files("opsetc.targets").joinpath(f"{x}_prelude.h").read_text() for x in (gpu.api, "gpu"))


@contextmanager
def _printing_only() -> Iterator[None]:
    """Where it finds an NVIDIA driver, TVM would go on to compile the source itself, with a toolkit.

    The switch is the whole process's, so it is put back for the user's own builds with TVM.
    """
    with _switch_lock:
        before, os.environ[_SOURCE_ONLY] = os.environ.get(_SOURCE_ONLY), "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = before


def generate(functions: Mapping[str, Any], gpu: Gpu) -> Any:
    """TVM's module of those kernels."""
    target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{gpu.capability}"} if gpu.api == "cuda" else "opencl")
    attributes = {"calling_conv": 2, "tirx.noalias": True, "target": target}
    attributes["tirx.kernel_launch_params"] = ["blockIdx.x", "threadIdx.x"]
    module = tvm.IRModule({name: x.with_attr({"global_symbol": name, **attributes}) for name, x in functions.items()})
    if gpu.api == "opencl":  # which has no pragma for it
        module = tirx.transform.UnrollLoop()(module)
    return tvm.get_global_func(f"target.build.{gpu.api}")(module, target)


def printed(name: str, function: Any, threads: int, gpu: Gpu) -> str:
    """One kernel's source, without the prelude."""
    with _printing_only():
        text: str = generate({name: function}, gpu).inspect_source()
    # TVM's own headers and the prototype come first.
    if gpu.api == "cuda":
        return text[text.rindex('extern "C" __global__') :]
    # A compiler that knows the size of a group leaves enough registers for it.
    return f"__attribute__((reqd_work_group_size({threads}, 1, 1))) {text[text.rindex('__kernel') :]}"


@cache
def _runtime_object(host: Cpu, api: str) -> bytes:
    return compiled(host, [f"-DOPSETC_FOR_{api.upper()}", "-c", str(files("opsetc.runtime") / "gpu.c")], cached=True)
