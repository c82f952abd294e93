"""Loop structures that several templates use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opsetc.dtypes import item_size
from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Code, Expr, const, minimum
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.typical_sizes import typical
from opsetc.targets import Cpu

ENOUGH_TASKS = 64  # for the threads to even out, while each task keeps its inner loops
PIECE = 4096  # elements of a long row in one task


def smaller(a: Int, b: Int) -> Int:
    return minimum(a, b) if isinstance(a, Expr) or isinstance(b, Expr) else dims.minimum(a, b)


def piece_length(code: Code, total: Dim, number: Int, size: int) -> Int:
    """How much of `total` falls in that piece, when it is cut into pieces of `size`."""
    return size if total % size == 0 else code.index(smaller(total - number * size, size))


def outer_loops(code: Code, shape: Sequence[Dim]) -> Iterator[tuple[Int, ...]]:
    """Every index of `shape`, with the outer axes shared among the threads."""
    shared = next((n for n in range(len(shape)) if typical(dims.product(shape[:n])) >= ENOUGH_TASKS), len(shape))
    for outer in code.parallel_grid(*shape[:shared]):
        for inner in code.grid(*shape[shared:]):
            yield (*outer, *inner)


def element_loops(code: Code, shape: Sequence[Dim]) -> Iterator[tuple[Int, ...]]:
    """Every index of `shape`. The last axis that is not 1 is a plain inner loop, which LLVM vectorises."""
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
    if last is None:
        yield from code.parallel_grid(*shape)
        return
    for row, first, end in row_pieces(code, shape[:last], shape[last]):
        for i in code.loop(first, end):
            yield (*row, i, *(0,) * (len(shape) - 1 - last))


def row_pieces(code: Code, rows: Sequence[Dim], length: Dim) -> Iterator[tuple[Sequence[Int], Int, Int]]:
    """(row, first, end). Rows are cut up if they are long, and too few for the threads."""
    if dims.certain(length <= PIECE) or typical(dims.product(rows)) >= ENOUGH_TASKS:
        for row in outer_loops(code, rows):
            yield row, 0, length
        return
    for *outer, piece in code.parallel_grid(*rows, dims.ceildiv(length, PIECE)):
        yield outer, piece * PIECE, smaller((piece + 1) * PIECE, length)


def vectors(code: Code, length: Int, lanes: int, unroll: bool = False) -> Iterator[tuple[Int, int]]:
    """(start, lanes) of vectors that cover `length`: whole ones in a loop, then what remains."""
    whole = code.index(length // lanes)
    for i in code.loop(whole, unroll=unroll):
        yield code.index(i * lanes), lanes
    rest = length - whole * lanes
    if isinstance(rest, int):
        if rest:
            yield whole * lanes, rest
        return
    for i in code.loop(whole * lanes, length):
        yield i, 1


def covering_vectors(code: Code, length: Int, *widths: int) -> Iterator[tuple[Int, int]]:
    """Like `vectors`, in the first of `widths` that fits. The last vector moves back, so some elements come twice."""
    if isinstance(length, int):
        width = next((width for width in widths if width <= length), max(length, 1))
        for i in code.loop(-(-length // width)):
            yield code.index(smaller(i * width, length - width) if length % width else i * width), width
        return
    length = code.let(length)
    for wider, width in zip((None, *widths), (*widths, 1)):
        with code.when((length >= width) & (length < wider if wider else True)):
            for i in code.loop((length + (width - 1)) // width):
                yield code.index(smaller(i * width, length - width) if width > 1 else i), width


def lanes_of(cpu: Cpu, dtype: str) -> int:
    """The elements of that type in a vector."""
    return 4 * cpu.lanes // item_size(dtype)


def across_each(code: Code, vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr] = Expr.__add__) -> Expr:
    """Lane i is all lanes of `vectors[i]` combined. Each round joins two vectors, with a blend and a shuffle."""
    count, lanes = len(vectors), vectors[0].lanes
    terms, distance = list(vectors), 1
    while distance < count:
        kept = [lanes + i if i & distance else i for i in range(lanes)]
        swapped = [position ^ distance for position in kept]
        pairs = zip(terms[::2], terms[1::2] + terms[-1:])
        terms = [code.let(combine(a.shuffle(kept, b), a.shuffle(swapped, b))) for a, b in pairs]
        distance *= 2
    (result,) = terms
    while (half := result.lanes // 2) >= distance:
        result = code.let(combine(result.shuffle(range(half)), result.shuffle(range(half, 2 * half))))
    return result.shuffle(range(count))


def widened(x: Expr, lanes: int, fill: Expr | None = None) -> Expr:
    """`x` in the first lanes of a whole vector, whose others hold `fill`, by default 0."""
    if x.lanes == lanes:
        return x
    rest = const(0, x.dtype) if fill is None else fill
    return x.shuffle([min(lane, x.lanes) for lane in range(lanes)], rest.broadcast(lanes))


def tile_rows(code: Code, tile: Int, height: int, first: Int, end: Int, is_tall: bool) -> Callable[[Int], Int]:
    """The rows of a tile in a range that `height` may not divide. The last tile computes some rows a second time.

    If the range is sure to hold a whole tile, the last one moves back, and rows stay a constant distance apart.
    """
    start = first + tile * height
    if isinstance(end - first, int) and (end - first) % height == 0:
        return lambda row: start + row
    if is_tall:
        moved = code.index(smaller(start, end - height))
        return lambda row: moved + row
    return lambda row: smaller(start + row, end - 1)
