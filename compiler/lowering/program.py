"""A graph lowered for one target: the C of its driver, and the object files of its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from opsetc.graph import Graph
from opsetc.lowering.driver import Driver
from opsetc.lowering.gpu_driver import GpuDriver
from opsetc.lowering.gpu_kernels import GpuKernels
from opsetc.lowering.kernel_cache import KernelCache
from opsetc.lowering.llvm import generate_code, kept_objects, name_by_content, write_objects
from opsetc.lowering.memory import Weights
from opsetc.relay_ops.kernel.code import Kernel
from opsetc.schedules import Options, backend_for


class Program:
    def __init__(
        self,
        graph: Graph,
        input_names: Sequence[str],
        options: Options,
        weights: Weights,
        folder: Path,
        label: str = "",
        kept: Path | None = None,
    ) -> None:
        """`label` ends the names of `run` and of the kernels, so that one library can hold several programs.

        Builds for one target that are given the same folder `kept` compile each distinct kernel only once.
        """
        self.options, self._folder, self._kept = options, folder, kept
        self.driver = driver = (GpuDriver if options.gpu else Driver)(KernelCache(backend_for(options)), weights, label)
        driver.write_model(graph, input_names)
        self.gpu_kernels = GpuKernels(driver, options.gpu) if options.gpu and isinstance(driver, GpuDriver) else None
        self.backend = ("&opsetc_gpu_backend", "&gpu_program") if options.gpu else ("0", "0")  # ends an `opsetc_model`
        parts = [self.gpu_kernels.declarations()] if self.gpu_kernels else []
        self._symbols = {x: name_by_content(x.function) if kept else name for x, name in driver.kernels.items()}
        parts += [_entry_point(kernel, name, self._symbols[kernel]) for kernel, name in driver.kernels.items()]
        self.source = "".join([*parts, driver.preparation.source(f"prepare{label}"), driver.c.source(f"run{label}")])

    @cached_property
    def objects(self) -> list[Path]:
        on_gpu = self.gpu_kernels.write_objects(self.options.cpu, self._folder) if self.gpu_kernels else []
        functions = {name: kernel.function for kernel, name in self._symbols.items()}
        if self._kept:
            return on_gpu + kept_objects(functions, self.options.cpu, self._folder, self._kept)
        return on_gpu + write_objects(functions, self.options.cpu, self._folder)

    def tir(self, step: int) -> str:
        """The kernels behind that entry of `driver.launches`, as TVMScript."""
        return "\n\n".join(kernel.function.script() for kernel in self.driver.launched[step])

    def assembly(self, step: int) -> str:
        """Likewise, as the code that the library holds."""
        kernels = self.driver.launched[step]
        if self.gpu_kernels and any(kernel.threads for kernel in kernels):
            return self.gpu_kernels.listing(kernels)
        functions = {self.driver.kernels[kernel]: kernel.function for kernel in kernels}
        return str(generate_code(functions, self.options.cpu).inspect_source("asm")) if functions else ""


def _entry_point(kernel: Kernel, name: str, symbol: str) -> str:
    """The kernel under the one signature that the thread pool calls."""
    arguments = [f"{'scratch + ' if x.kind == 'scratch' else '(void *)'}a[{i}]" for i, x in enumerate(kernel.storages)]
    arguments += [f"a[{i}]" for i, _ in enumerate(kernel.atoms, len(arguments))]
    types = ["void *"] * len(kernel.storages) + ["int64_t"] * len(kernel.atoms)
    return (
        f"int {symbol}({', '.join([*types, 'void *', 'int64_t', 'int64_t'])});\n"
        f"static void {name}_tasks(const int64_t *a, char *scratch, void *status, int64_t first, int64_t end) {{\n"
        f"  {symbol}({', '.join([*arguments, 'status', 'first', 'end'])});\n}}\n"
    )
