"""GridSample: the taps of a few samples are worked out in vectors, and then serve every plane and channel."""

from __future__ import annotations

import itertools
import operator
from functools import reduce
from typing import NamedTuple

from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.indices import parallel_spans
from opsetc.relay_ops.core.sampling import CUBIC_COEFFICIENT, SampleGrid
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, maths, select
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import covering_vectors
from opsetc.schedules.site import Site

SAMPLES = 128  # of a task


class Tap(NamedTuple):
    position: Expr
    is_inside: Expr
    weight: Expr


def grid_sample(site: Site) -> None:
    code, lanes, (out,) = site.code, site.cpu.lanes, site.outputs
    image, points = map(site.tensor, site.anchor.inputs)
    batch, planes, *sizes, channels = image.shape
    rank, area = len(sizes), dims.product(sizes)
    taps, index_type = (2 * site.op.filter.radius) ** rank, "int32" if dims.certain(area < 2**30) else "int64"
    for item, first, count in parallel_spans(code, batch, points.shape[1], SAMPLES):
        # The lowest bit of an index tells whether its tap is inside the image. If not, the rest is 0.
        indices, weights = (code.local([taps, SAMPLES], dtype) for dtype in (index_type, "float32"))
        for start, width in covering_vectors(code, count, lanes):
            point = code.let(points.vector([item, first + start, 0], rank * width))
            coordinates = (point.shuffle(range(axis, rank * width, rank)) for axis in reversed(range(rank)))
            axes = [_axis_taps(code, site.op, x, size, index_type) for x, size in zip(coordinates, sizes)]
            for tap, parts in enumerate(itertools.product(*axes)):
                index = const(0, index_type)
                for part, size in zip(parts, sizes):
                    index = index * size + select(part.is_inside, part.position, 0)
                indices[tap, start] = select(
                    reduce(operator.and_, (part.is_inside for part in parts)), index * 2 + 1, 0
                )
                weights[tap, start] = reduce(operator.mul, (part.weight for part in parts))
        for plane in code.loop(planes):
            pixels, results = image.at(item, plane).view([area, channels]), out.at(item, plane, first)
            (_weigh_elements if channels == 1 else _weigh_pixels)(site, pixels, indices, weights, count, results)


def _axis_taps(code: Code, op: SampleGrid, coordinate: Expr, size: Dim, dtype: str) -> list[Tap]:
    """As `SampleGrid.expand` has them."""
    scaled = maths.rounded((coordinate + 1.0) * (size - 1 if op.align_corners else size))
    position = code.let((scaled if op.align_corners else scaled - 1.0) * 0.5)
    below, radius = code.let(maths.floor(position)), op.filter.radius
    fraction, repeats_end = code.let(position - below), not op.align_corners
    period = lift(dims.maximum(2 * (size - 1 + repeats_end), 1), dtype)
    if op.padding_mode == "reflection":
        base = code.let((maths.saturating_cast(below, "int64") % period).astype(dtype))
    else:
        base = code.let(maths.clamp(maths.saturating_cast(below, dtype), -2 * radius, lift(size + radius, dtype)))
    taps = []
    for offset in range(1 - radius, radius + 1):
        index = code.let(base + offset)
        if op.padding_mode == "border":
            index = maths.clamp(index, 0, lift(size - 1, dtype))
        elif op.padding_mode == "reflection":
            for _ in range(abs(offset)):
                index = code.let(select(index < 0, index + period, select(index < period, index, index - period)))
            index = select(index < size, index, period - int(repeats_end) - index)
        index, d = code.let(index), code.let(maths.absolute(offset - fraction))
        if radius == 1:
            weight = 1.0 - d
        elif offset in (0, 1):
            weight = (d * (CUBIC_COEFFICIENT + 2) - (CUBIC_COEFFICIENT + 3)) * d * d + 1.0
        else:
            weight = (((d - 5.0) * d + 8.0) * d - 4.0) * CUBIC_COEFFICIENT
        taps.append(Tap(index, (index >= 0) & (index < size), code.let(weight)))
    return taps


def _weigh_elements(site: Site, pixels: Tensor, indices: Tensor, weights: Tensor, count: Int, out: Tensor) -> None:
    """Scalar loads fill the vectors. They are faster than the gather instructions that a loop would get (Zen 5)."""
    code = site.code
    for start, width in covering_vectors(code, count, min(site.cpu.lanes, 8)):
        total = code.variable(const(0, "float32", width))
        for tap in code.loop(indices.shape[0]):
            own = code.let(indices.vector([tap, start], width))
            first, *others = (pixels.load(indices[tap, start + i].astype("int64") >> 1) for i in range(width))
            elements = code.let(select(pixels.size > 0, first.shuffle(range(width), *others), 0.0))
            total.set(select((own & 1) != 0, elements, 0.0) * weights.vector([tap, start], width) + total)
        out.store(start, total)


def _weigh_pixels(site: Site, pixels: Tensor, indices: Tensor, weights: Tensor, count: Int, out: Tensor) -> None:
    code, lanes, channels = site.code, site.cpu.lanes, pixels.shape[1]
    for i in code.loop(count):
        own = [
            (code.let(indices[tap, i].astype("int64")), code.let(weights[tap, i])) for tap in range(indices.shape[0])
        ]
        for start, width in covering_vectors(code, channels, lanes, lanes // 2):
            terms = (
                select(index != 0, pixels.vector([index >> 1, start], width), 0.0) * weight for index, weight in own
            )
            out.store(i * channels + start, reduce(operator.add, terms))
