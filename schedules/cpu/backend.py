"""The backend for CPUs."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.graph import Node
from opsetc.relay_ops.kernel import Code
from opsetc.schedules import patterns
from opsetc.schedules.backend import Backend
from opsetc.schedules.cpu import (
    attention,
    byte_matmul,
    embedding,
    grid_sample,
    injective,
    interleaving,
    kv_cache,
    lookup,
    products,
    reduction,
    rounded_matmul,
    rows,
    selection,
    separable_pooling,
    sliding,
    transposition,
    trees,
    wide_matmul,
)
from opsetc.schedules.cpu.instructions import CpuDialect
from opsetc.schedules.cpu.line_buffering import chain_of
from opsetc.schedules.options import Options
from opsetc.schedules.site import Site
from opsetc.schedules.template import Group, Template


class CpuBackend(Backend):
    templates = (
        Template(patterns.ANY_SMALL_GROUPS, sliding.sliding),
        Template(patterns.SEPARABLE_POOL, separable_pooling.separable_pooling),
        Template(patterns.FILTER, sliding.sliding),
        Template(patterns.POOL, sliding.sliding),
        Template(patterns.CONVOLUTION, products.convolution),
        Template(patterns.MATMUL, products.matmul),
        Template(patterns.WIDE_MATMUL, wide_matmul.wide_matmul),
        Template(patterns.BYTE_MATMUL, byte_matmul.byte_matmul),
        Template(patterns.ROUNDED_MATMUL, rounded_matmul.rounded_matmul),
        Template(patterns.ATTENTION, attention.attention),
        Template(patterns.EMBEDDING, embedding.embedding),
        Template(patterns.SOFTMAX, rows.softmax),
        Template(patterns.LOG_SOFTMAX, rows.log_softmax),
        Template(patterns.STANDARDIZE, rows.standardize),
        Template(patterns.REDUCTION, reduction.reduction),
        Template(patterns.EXTREMES, reduction.extremes),
        Template(patterns.OTHER_FOLD, reduction.reduction),
        Template(patterns.ANY_TRANSPOSE, transposition.transposition),
        Template(patterns.LOOKUP, lookup.lookup),
        Template(patterns.WRITE_CACHE, kv_cache.write_cache),
        Template(patterns.INTERLEAVE, interleaving.interleave),
        Template(patterns.CONCAT, injective.concat),
        Template(patterns.APPEND, injective.append),
        Template(patterns.PAD, injective.pad),
        Template(patterns.INJECTIVE, injective.injective),
        Template(patterns.TREES, trees.trees),
        Template(patterns.BEST_ACROSS_LANES, selection.best_across_lanes),
        Template(patterns.TOP_K_OF_ROWS, selection.top_k_of_rows),
        Template(patterns.GRID_SAMPLE, grid_sample.grid_sample),
        Template(patterns.PROGRAM, Site.write_program),
    )
    algorithms = (*products.ALGORITHMS, sliding.Sliding, rounded_matmul.ByteBlocks)
    packs_weights = True
    pools_planes = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inner_width = self.store_width = options.cpu.lanes

    @property
    def converts_float16(self) -> bool:
        return self.options.cpu.intrinsics.converts_float16

    def template_for(self, node: Node) -> Template | None:
        template = super().template_for(node)
        is_rounded = template and template.pattern is patterns.ROUNDED_MATMUL
        return None if is_rounded and not rounded_matmul.has_kernel(self.options.cpu, node) else template

    def chain(self, stages: Sequence[Group], is_chosen: bool) -> Group | str | None:
        return chain_of(stages, self.options.cpu, is_chosen)

    def write(self, group: Group) -> Site:
        with Code.writing(CpuDialect(self.options.cpu)) as code:
            site = Site(group, code, self.options)
            if not group.is_empty:
                group.template.write(site)
        return site
