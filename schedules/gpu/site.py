"""What a GPU's template is given, and which template takes a group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import cache

from opsetc.graph import Dim, Value
from opsetc.relay_ops.kernel import Expr
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.dialect import HostOnly
from opsetc.schedules.options import Options
from opsetc.schedules.site import Group, Schedule, Site
from opsetc.targets import Gpu

MOST_ARGUMENTS = 128  # every OpenCL device takes 1024 bytes of them


class GpuSite(Site):
    code: GpuCode

    def store_run(self, row: Int, column: Int, results: Sequence[Expr]) -> None:
        """`store` for one result, or for a quad in a row of whole quads."""

        @cache
        def run_of(x: Value) -> list[Expr]:
            if self.is_fused(x) or x.size == 1 or x.shape[-1] == 1:
                return [self._beside(x, row, column + i, 1) for i in range(len(results))]
            return self.code.read(self.memory(x), self._row_offset(x, row) + column, len(results))

        finished = [self._finish(result, lambda x: run_of(x)[i]) for i, result in enumerate(results)]
        self.code.write(self.outputs[0], self._output_offset(row, column), finished)


def gpu_of(options: Options) -> Gpu:
    assert options.gpu
    return options.gpu


def run_length(row: Dim) -> int:
    """How many elements of a row of that length one access can take."""
    return QUAD if row % QUAD == 0 else 1


GpuTemplate = Callable[[GpuSite], None]
_templates: dict[Callable[[Site], None], GpuTemplate] = {}


def instead_of(cpu_template: Callable[[Site], None]) -> Callable[[GpuTemplate], GpuTemplate]:
    """Register a template for all the groups that `cpu_template` takes."""

    def register(template: GpuTemplate) -> GpuTemplate:
        _templates[cpu_template] = template
        return template

    return register


def write_for_gpu(group: Group, schedule: Schedule, options: Options) -> GpuSite | None:
    """The site with its kernels written, or None if the group is to run on the host."""

    def write(is_narrow: bool) -> GpuSite:
        with GpuCode.writing(gpu_of(options), is_narrow) as code:
            site = GpuSite(group, code, options)
            _templates[schedule.write](site)
        if any(len(kernel.function.params) > MOST_ARGUMENTS for kernel in code.kernels):
            raise HostOnly
        return site

    with contextlib.suppress(HostOnly):
        if schedule.write in _templates:
            with contextlib.suppress(OverflowError):
                return write(is_narrow=True)
            return write(is_narrow=False)
    return None
