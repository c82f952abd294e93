"""The schedule for any compute that is a `Fold`. Heavy ops fall back on it for the element types that they leave."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.indices import parallel_spans
from opsetc.relay_ops.kernel import Code, Expr, Fold, Index, Tensor, lift, maths, select
from opsetc.relay_ops.kernel.fold import FoldKind, combine, identity
from opsetc.relay_ops.kernel.summation import BlockedSum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import across_each, covering_vectors, outer_loops, piece_length, widened
from opsetc.schedules.site import Site
from opsetc.schedules.typical_sizes import typical

PIECES = 8  # of a large reduction whose results are too few for the threads
FEWEST_SHARED_TERMS = 1 << 17
WIDEST_RUN = 16  # vectors of adjacent results in one task
LONGEST_SHORT_ROW = 16  # vectors
EXTREMES_A_TASK = 1 << 14

Folds: TypeAlias = Callable[[Index], Fold]  # by the index of their result


def reduction(site: Site) -> None:
    (out,), folds = site.outputs, partial(site.compute, site.anchor)
    fold = folds([0] * out.rank)
    axis = next((axis for axis, extent in enumerate(fold.extents) if extent != 1), 0)
    has_few_tasks = dims.certain(out.size < (PIECES // 2 if fold.along_rows else 2 * WIDEST_RUN * site.cpu.lanes))
    is_large = dims.certain(out.size * dims.product(fold.extents) >= FEWEST_SHARED_TERMS)
    if not (has_few_tasks and is_large and dims.certain(fold.extents[axis] >= PIECES**2)):
        _write(site, out, folds)
        return
    size = fold.extents[axis] // PIECES
    rest = fold.extents[axis] - size * PIECES
    partials = site.code.temporary([PIECES + (rest != 0), *out.shape], out.dtype)

    def part(first: Int, length: Dim, index: Index) -> Fold:
        whole: Fold = folds(index)
        extents = [length if i == axis else extent for i, extent in enumerate(whole.extents)]
        return replace(
            whole, extents=extents, term=lambda at: whole.term([*at[:axis], at[axis] + first, *at[axis + 1 :]])
        )

    pieces = partials.view([PIECES, *out.shape])
    _write(site, pieces, lambda index: part(index[0] * size, size, index[1:]), is_along_rows=out.size == 1)
    if rest != 0:
        _write(site, partials.at(PIECES), partial(part, size * PIECES, rest))
    _write(site, out, lambda index: Fold(fold.kind, partials.shape[:1], lambda at: partials[[*at, *index]]))


def _write(site: Site, out: Tensor, folds: Folds, is_along_rows: bool = False) -> None:
    fold = folds([0] * out.rank)
    (_along_rows if is_along_rows or fold.along_rows or out.size == 1 else _across_rows)(site, out, folds)


def _along_rows(site: Site, out: Tensor, folds: Folds) -> None:
    """Each result is the combination of several vectors of partial results, which hides the latency of an addition."""
    code, lanes, fold = site.code, site.cpu.lanes, folds([0] * out.rank)
    inner = max((axis for axis, extent in enumerate(fold.extents) if extent != 1), default=len(fold.extents) - 1)
    length, merge = fold.extents[inner], partial(combine, fold.kind)
    width = min(4 * lanes, 1 << (max(typical(length) // 2, 1).bit_length() - 1))
    last = max((axis for axis, size in enumerate(out.shape) if size != 1), default=None)
    is_short = (
        isinstance(length, int) and width >= lanes and dims.product(fold.extents) in range(LONGEST_SHORT_ROW * lanes)
    )
    if is_short and last is not None and out.dtype != "bool" and typical(out.size) >= lanes**2:
        # Combining the lanes would cost as much as the rest, unless several rows share the shuffles.
        for *outer, block in outer_loops(code, [*out.shape[:last], dims.ceildiv(out.shape[last], lanes)]):
            count, zeros = piece_length(code, out.shape[last], block, lanes), [0] * (out.rank - 1 - last)
            rows, results = code.local([lanes, lanes], out.dtype), code.local([lanes], out.dtype)
            for i in code.loop(count):
                wide = code.let(
                    _partial_results(code, folds([*outer, block * lanes + i, *zeros]), inner, width, out.dtype)
                )
                rows[i, 0] = reduce(merge, (wide.shuffle(range(j, j + lanes)) for j in range(0, width, lanes)))
            results[0] = across_each(code, [code.let(rows.vector([i, 0], lanes)) for i in range(lanes)], merge)
            for i in code.loop(count):
                out[[*outer, block * lanes + i, *zeros]] = results[i]
        return
    # A dynamic row may turn out shorter than the vectors. The last width then takes one element at a time.
    widths = [width] if dims.certain(length >= width) else sorted({width, min(width, lanes), 1}, reverse=True)
    for index in outer_loops(code, out.shape):
        for wider, own in zip((None, *widths), widths):
            with code.when(dims.all_of(length >= own * (own > 1), length < wider if wider else 1)):
                wide = _partial_results(code, folds(index), inner, own, out.dtype, wider)
                out[index] = maths.across_lanes(wide, merge).astype(out.dtype)


def _partial_results(code: Code, fold: Fold, inner: int, width: int, dtype: str, below: int | None = None) -> Expr:
    """A vector whose lanes combine to the result. Axis `inner` must hold a whole one, and may be `below` a bound."""
    length, ones, start = fold.extents[inner], (0,) * (len(fold.extents) - 1 - inner), identity(fold.kind, dtype)
    partials = code.local([width], dtype)
    for lane in code.loop(width):
        partials[lane] = start
    terms = dims.product(fold.extents[:inner]) * dims.ceildiv(below or length, width)
    blocks = BlockedSum(code, fold.kind, [partials], terms, lanes=width)
    for outer in code.grid(*fold.extents[:inner]):
        for step in code.loop(length // width):
            for lane in code.loop(width):
                partials[lane] = combine(fold.kind, partials[lane], fold.term([*outer, step * width + lane, *ones]))
            blocks.step()
        if (rest := length % width) != 0:
            with code.when(rest > 0):  # the last vector moves back, and its first lanes do not count
                for lane in code.loop(width):
                    term = code.let(fold.term([*outer, lane + (length - width), *ones]))
                    is_new = lift(lane).astype("int32") >= lift(width - rest, "int32")
                    partials[lane] = combine(fold.kind, partials[lane], select(is_new, term, start))
                if inner:
                    blocks.step()
    blocks.finish()
    if dtype != "bool":
        return partials.load(0, width)
    flags = code.local([width], "uint8")  # a vector of booleans is not laid out as an array of them
    for lane in code.loop(width):
        flags[lane] = partials[lane].astype("uint8")
    return flags.load(0, width)


def _across_rows(site: Site, out: Tensor, folds: Folds) -> None:
    """A run of adjacent results is accumulated together, in a loop that LLVM vectorises."""
    code, fold = site.code, folds([0] * out.rank)
    last = max(axis for axis, size in enumerate(out.shape) if size != 1)
    length, ones = out.shape[last], (0,) * (out.rank - 1 - last)
    most = WIDEST_RUN * site.cpu.lanes
    width = 2 * most if not isinstance(length, int) else int(dims.ceildiv(length, dims.ceildiv(length, most)))
    for *outer, piece in outer_loops(code, [*out.shape[:last], dims.ceildiv(length, width)]):
        count = piece_length(code, length, piece, width)
        totals = code.local([width], out.dtype)
        for i in code.loop(width):
            totals[i] = identity(fold.kind, out.dtype)
        blocks = BlockedSum(code, fold.kind, [totals], dims.product(fold.extents))
        for position in code.grid(*fold.extents):
            for i in code.loop(count):
                term = folds([*outer, piece * width + i, *ones]).term
                totals[i] = combine(fold.kind, totals[i], term(position))
            blocks.step()
        blocks.finish()
        for i in code.loop(count):
            out[[*outer, piece * width + i, *ones]] = totals[i]


def extremes(site: Site) -> None:
    code, lanes, x = site.code, site.cpu.lanes, site.tensor(site.anchor.inputs[0]).flat
    kinds: tuple[FoldKind, ...] = ("min", "max")
    partials = code.temporary([len(kinds), dims.ceildiv(x.size, EXTREMES_A_TASK)], x.dtype)
    for _, first, count in parallel_spans(code, 1, x.size, EXTREMES_A_TASK):
        totals = [code.variable(identity(kind, x.dtype).broadcast(4 * lanes)) for kind in kinds]
        for start, width in covering_vectors(code, count, 4 * lanes):
            elements = code.let(widened(x.vector(first + start, width), 4 * lanes, x[first]))
            for kind, total in zip(kinds, totals):
                total.set(combine(kind, elements, total))
        for i, (kind, total) in enumerate(zip(kinds, totals)):
            partials[i, first // EXTREMES_A_TASK] = maths.across_lanes(total, partial(combine, kind))
    for i, (kind, out) in enumerate(zip(kinds, site.outputs)):
        out[()] = identity(kind, x.dtype)
        for piece in code.loop(partials.shape[1]):
            out[()] = combine(kind, out[()], partials[i, piece])
