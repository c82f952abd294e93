"""The operands of a GPU's matrix product: packed weights, strided matrices, and the windows of a convolution."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.movement import is_inside
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Expr, Tensor, const, lift, minimum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.gemm import Tiling
from opsetc.schedules.gpu.staging import Piece, Reader, Side, quad_strides
from opsetc.schedules.gpu.tensor_tile import MMA_WORDS, Arithmetic
from opsetc.schedules.layer import is_unit


def packed_side(
    code: GpuCode,
    tiling: Tiling,
    shape: Sequence[Dim],
    arithmetic: Arithmetic,
    matrix: Callable[[Array], Array],
    weights: Tensor,
) -> Side:
    """Constants that `matrix` makes [groups, depth, columns]. They are padded to whole tiles, so no load is guarded.

    `shape` counts the depth in words of the left side. Where each of those holds two halves, `matrix` is twice as deep.
    """
    (groups, depth, columns), dtype = map(int, shape), arithmetic.sum_type
    words, width = int(tiling.padded_depth(depth)), int(dims.round_up(columns, tiling.columns))

    def pack(array: Array) -> Array:
        given = matrix(array).astype(dtype)
        padded = np.pad(given, [(0, 0), (0, (words - depth) * (given.shape[1] // depth)), (0, width - columns)])
        return arithmetic.fragments(np.ascontiguousarray(padded)) if tiling.on_tensor_cores else padded

    packed = code.packed([groups, words // arithmetic.right_density, width], dtype, pack, weights)
    return Side(False, lambda group, column: lambda k: [Piece(0, QUAD, packed, packed.offset([group, k, column]))])


def matrix_side(code: GpuCode, matrix_of: Callable[[Int], Tensor]) -> Side:
    """`matrix_of(group)` is [rows or columns, *axes of the depth]."""
    sample = matrix_of(0)
    extent, *depths = sample.shape
    along_depth = not is_unit(sample.strides[0]) or extent == 1
    axis = -1 if along_depth else 0
    count = QUAD if is_unit(sample.strides[axis]) and sample.shape[axis] % QUAD == 0 else 1

    def reader(group: Int, position: Expr) -> Reader:
        matrix = matrix_of(group)
        matrix = matrix.view(matrix.shape, quad_strides(matrix))

        def read(k: Expr) -> Iterator[Piece]:
            for i in range(0, QUAD, count):
                at, depth = (position, k + i) if along_depth else (position + i, k)
                inside = (at < extent) & (depth < dims.product(depths))
                yield Piece(i, count, matrix, matrix.offset([at, *code.indices(depth, depths)]), inside)

        return read

    return Side(along_depth, reader)


def window_side(
    code: GpuCode,
    sources_of: Callable[[Int], list[Tensor]],
    axes: Sequence[Window],
    fill: int = 0,
    convert: Callable[[Expr], Expr] | None = None,
    tiling: Tiling | None = None,
) -> Side:
    """A row is a window over [batch, *spatial, channels], by taps and then by the channels of all the sources.

    Outside the input and beyond the depth, `convert` is given `fill`. A `tiling` may show that nothing lies beyond.
    """
    samples, padded = sources_of(0), [i for i, axis in enumerate(axes) if axis.is_padded]
    extents = [samples[0].shape[0], *(axis.count for axis in axes)]
    depths = [*(axis.kernel for axis in axes), sum(x.shape[-1] for x in samples)]
    count = QUAD if all(is_unit(x.strides[-1]) and x.shape[-1] % QUAD == 0 for x in samples) else 1
    depth = dims.product(depths)
    is_whole = bool(tiling and tiling.padded_depth(depth) == depth)

    def reader(group: Int, row: Expr) -> Reader:
        sources = sources_of(group)
        image, *pixel = code.indices(code.let(minimum(row, dims.product(extents) - 1)), extents)
        corner = [code.index(axis.source(i, 0)) for axis, i in zip(axes, pixel)]
        starts = [code.index(source.offset([image, *corner])) for source in sources]
        exists = _tap_test(code, [axes[i] for i in padded], [corner[i] for i in padded])

        def read(k: Expr) -> Iterator[Piece]:
            for i in range(0, QUAD, count):
                *taps, channel = code.indices(k + i, depths)
                reach = [tap * axis.dilation for tap, axis in zip(taps, axes)]
                inside = exists([taps[n] for n in padded])
                inside = inside if is_whole else (k + i < depth) & inside
                first: Dim = 0
                for source, start in zip(sources, starts):
                    own = channel - first
                    is_own = is_inside([own], source.shape[-1:], [0] * (len(sources) > 1))
                    offset = start + source.offset([0, *reach, own])
                    yield Piece(i, count, source, offset, inside, is_own)
                    first += source.shape[-1]

        return read

    return Side(True, reader, fill, convert)


def _tap_test(code: GpuCode, axes: Sequence[Window], corner: Sequence[Int]) -> Callable[[Sequence[Int]], Expr]:
    """Whether a tap of the window at `corner` is in the input. With a bit for each tap of each axis, it is one test."""

    def is_within(axis: Window, first: Int, tap: Int) -> Expr:
        return lift(is_inside([first + tap * axis.dilation], [axis.size]), "bool")

    *shifts, count = itertools.accumulate((axis.kernel for axis in axes), initial=0)
    if not 0 < count <= 32:
        return lambda taps: functools.reduce(operator.and_, map(is_within, axes, corner, taps), lift(True))
    bits = (
        (~is_within(axis, first, tap)).astype("uint32") << (shift + tap)
        for axis, first, shift in zip(axes, corner, shifts)
        for tap in range(axis.kernel)
    )
    outside = code.let(functools.reduce(operator.or_, bits))

    def test(taps: Sequence[Int]) -> Expr:
        # Beyond the depth, where the answer does not matter, the first tap could pass the width of the word.
        wanted = (const(1 << shift, "uint32") << (lift(tap).astype("uint32") & 31) for tap, shift in zip(taps, shifts))
        return (outside & functools.reduce(operator.or_, wanted)) == 0

    return test


def converted_sources(
    code: GpuCode, sources_of: Callable[[Int], list[Tensor]], groups: Dim, arithmetic: Arithmetic
) -> Callable[[Int], list[Tensor]]:
    """A kernel that rounds or splits each f32 once, for tensor cores. It joins the sources, and pads their channels."""
    samples = sources_of(0)
    pixels, channels = samples[0].shape[:-1], padded_channels(sum(int(x.shape[-1]) for x in samples), arithmetic)
    words = code.temporary([groups, *pixels, channels if arithmetic.is_split else channels // 2], "float32")
    side, rows = window_side(code, sources_of, [Window(n, 1) for n in pixels[1:]]), dims.product(pixels)
    lines = words.view([groups, rows, words.shape[-1]])
    for group, row, number in code.each(groups, rows, channels // (2 * QUAD)):
        read = side.reader(group, code.let(row))
        floats = [x for i in (0, QUAD) for x in side.gathered(code, list(read(code.let(2 * QUAD * number + i))))]
        start = QUAD * number + (number // 2 * MMA_WORDS if arithmetic.is_split else 0)
        for i, part in enumerate(arithmetic.parts(code, floats)):
            code.write(lines, lines.offset([group, row, start + i * MMA_WORDS]), part)
    return lambda group: [words.at(group)]


def padded_channels(channels: int, arithmetic: Arithmetic) -> int:
    """To whole quads of words, or to a fragment of high parts and one of low parts."""
    return int(dims.round_up(channels, 2 * (MMA_WORDS if arithmetic.is_split else QUAD)))
