"""Gathering rows of a table that stays packed."""

from __future__ import annotations

from functools import partial

from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.kernel import select
from opsetc.schedules.gpu.packed_weights import PackedWeights, lanes_for
from opsetc.schedules.gpu.site import GpuSite, run_length
from opsetc.schedules.weight_formats import UNPACKED, format_of


def embedding(site: GpuSite) -> None:
    """A tied table is read where its matmul has it. Any other lies row by row, which is in strips of one."""
    code, (table, indices) = site.code, site.anchor.inputs
    (count, width), format = table.shape, site.ask(partial(format_of, channel_axis=1), table) or UNPACKED
    lanes, length = lanes_for(format) if site.op.is_tied else 1, run_length(width)
    weights = PackedWeights(code, table, format, 1, lambda x: x.T[None, None], lanes, width=1)
    together = min(weights.run, length)
    for row, run in code.each(indices.size, width // length):
        given = code.let(site.tensor(indices).flat[row].astype("int64"))
        position = code.let(select(given < 0, given + count, given))
        results = code.holding([0] * length, "float32")
        with code.when(is_inside([position], [count])):
            for first in range(0, length, together):
                raw, k = weights.registers(), code.index(run * length + first)
                weights.load(raw, 0, code.narrow(position), k)
                for i, (weight,) in enumerate(weights.weights(raw, k, together)):
                    results[first + i] = weight
        site.store_run(row, run * length, [results[i] for i in range(length)])
