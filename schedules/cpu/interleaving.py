"""Stacking a few tensors along a new last axis, as a shuffle of channels does, by zipping their vectors."""

from __future__ import annotations

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.schedules.cpu.injective import concat
from opsetc.schedules.cpu.loops import row_pieces, smaller, vectors
from opsetc.schedules.site import Site
from opsetc.schedules.strided_views import strided_view


def interleave(site: Site) -> None:
    code, (out,) = site.code, site.outputs
    views = [strided_view(x, lambda node: site.is_fused(node.outputs[0])) for x in site.anchor.inputs]
    if any(site.is_fused(x.source) or x.source.dtype != out.dtype or x.strides[-2] != 1 for x in views):
        concat(site)
        return
    *rows, length, count = out.shape
    parts = [site.memory(x.source).view([*rows, length], x.strides[:-1], x.offset) for x in views]
    lanes = 4 * site.cpu.lanes // item_size(out.dtype)
    while lanes > 1 and dims.certain(length < lanes):
        lanes //= 2
    for row, first, end in row_pieces(code, rows, length):
        if dims.certain(length >= lanes):  # the last vector moves back
            steps = code.loop((end - first + (lanes - 1)) // lanes)
            spans = ((code.index(smaller(first + step * lanes, length - lanes)), lanes) for step in steps)
        else:
            spans = ((first + start, n) for start, n in vectors(code, code.index(end - first), lanes))
        for start, n in spans:
            loaded = [code.let(part.vector([*row, start], n)) for part in parts]
            zipped = [part * n + lane for lane in range(n) for part in range(int(count))]
            out[[*row, start, 0]] = loaded[0].shuffle(zipped, *loaded[1:])
