"""The backend for GPUs."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from opsetc.graph import Value
from opsetc.graph.nodes import ancestors
from opsetc.schedules import patterns
from opsetc.schedules.backend import Backend
from opsetc.schedules.gpu import attention, embedding, injective, products, reduction, round_blocks, sliding
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.dialect import HostOnly
from opsetc.schedules.gpu.site import GpuSite, gpu_of
from opsetc.schedules.options import Options
from opsetc.schedules.site import Site, Summary
from opsetc.schedules.template import Group, Template

MOST_ARGUMENTS = 128  # every OpenCL device takes 1024 bytes of them


class GpuBackend(Backend):
    """A group whose template raises `HostOnly`, or is a user's own, runs on the `host`."""

    templates = (
        Template(patterns.SMALL_GROUPS, sliding.sliding),
        Template(patterns.POOL, sliding.sliding),
        Template(patterns.CONVOLUTION, products.convolution),
        Template(patterns.MATMUL, products.matmul),
        Template(patterns.HALF_CONVOLUTION, products.convolution),
        Template(patterns.HALF_MATMUL, products.matmul),
        Template(patterns.ATTENTION, attention.attention),
        Template(patterns.EMBEDDING, embedding.embedding),
        Template(patterns.SOFTMAX, reduction.softmax),
        Template(patterns.STANDARDIZE, reduction.standardize),
        Template(patterns.REDUCTION, reduction.reduction),
        Template(patterns.OTHER_FOLD, reduction.reduction),
        Template(patterns.TRANSPOSE, injective.transposition),
        Template(patterns.LOOKUP, injective.injective),
        Template(patterns.CONCAT, injective.concat),
        Template(patterns.APPEND, injective.append),
        Template(patterns.PAD, injective.injective),
        Template(patterns.INJECTIVE, injective.injective),
        Template(patterns.ROUND_BLOCKS, round_blocks.round_blocks),
        Template(patterns.PROGRAM, injective.program),
    )
    algorithms = (*products.ALGORITHMS, sliding.Sliding)
    packs_weights = True
    inner_width = 16  # the narrowest tile of a GEMM

    def __init__(self, options: Options, host: Backend) -> None:
        super().__init__(options)
        self._host = host
        self.store_width = max(QUAD, host.store_width)  # any group may turn out to run there

    @property
    def multiplies_halves(self) -> bool:
        return gpu_of(self.options).has_tensor_cores

    def write(self, group: Group) -> Site:
        if group.template in self.templates and not group.is_empty:
            with contextlib.suppress(HostOnly):
                with contextlib.suppress(OverflowError):
                    return self._write(group, is_narrow=True)
                return self._write(group, is_narrow=False)
        # What was fused for one pattern need not suit the template that the host would prefer.
        alike = (x for x in self._host.templates if x.pattern is group.template.pattern and len(group.nodes) > 1)
        template = next(alike, None) or self._host.template_for(group.anchor)
        assert template, f"the host cannot stand in for {group.anchor}"
        site = self._host.write(replace(group, template=template))
        # The GPU's tuner and cost model have nothing to say about this kernel.
        site.summary = Summary(f"{group.anchor.op.name} on the host" if site.code.kernels else None)
        return site

    def _write(self, group: Group, is_narrow: bool) -> GpuSite:
        gpu = gpu_of(self.options)
        with GpuCode.writing(gpu, is_narrow, gpu.has_float64 or _reads_float64_inputs(group)) as code:
            site = GpuSite(group, code, self.options)
            group.template.write(site)
        if any(len(kernel.function.params) > MOST_ARGUMENTS for kernel in code.kernels):
            raise HostOnly
        return site


def _reads_float64_inputs(group: Group) -> bool:
    """Whether the model's own inputs bring f64 here. An op that only works in f64 must not make the device need it."""

    def is_other(value: Value) -> bool:
        return value.dtype != "float64"

    nodes = [*group.nodes, *ancestors([x for node in group.nodes for x in node.inputs], stop=is_other)]
    return any(not (is_other(x) or x.node or x.foldable) for node in nodes for x in node.inputs)
