"""Attention on a GPU, without a matrix of scores, on keys and values that are read where they lie."""

from __future__ import annotations

from opsetc.schedules.gpu.attention.few_queries import attend_few, is_for_few
from opsetc.schedules.gpu.attention.many_queries import attend_many
from opsetc.schedules.gpu.attention.operands import Operands
from opsetc.schedules.gpu.site import GpuSite


def attention(site: GpuSite) -> None:
    """Where the number of queries is dynamic, there are kernels for both cases, and one has no tasks."""
    x = Operands(site)
    site.summary = x.summary
    is_few = is_for_few(x)
    if is_few != 0:
        attend_few(x, is_few)
    if is_few != 1:
        attend_many(x, 1 - is_few)
