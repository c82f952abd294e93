"""ArgMax and TopK with whole vectors, on the integer keys that `core/sorting.py` orders elements by."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opsetc.dtypes import item_size, value_range
from opsetc.graph import Dim, dims
from opsetc.relay_ops.core.indices import parallel_spans
from opsetc.relay_ops.core.sorting import Best, key_type, sort_key
from opsetc.relay_ops.kernel import Code, Expr, Tensor, const, lift, maths, maximum, minimum, select
from opsetc.relay_ops.kernel.expr import intrinsic
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.cpu.loops import covering_vectors, lanes_of
from opsetc.schedules.cpu.transposition import copy_matrix
from opsetc.schedules.site import Site
from opsetc.schedules.typical_sizes import typical

LISTS_A_TASK = 1024
MOST_COUNTED = 96  # groups that are compared with each other; bisection takes longer for fewer
SPARSE = 16  # vectors for each candidate, from which a branch past the others is seldom mispredicted


def best_across_lanes(site: Site) -> None:
    """The best element of each list, with a list in each lane. Short rows are transposed for that, a few at a time."""
    code, lanes, x = site.code, site.cpu.lanes, site.tensor(site.anchor.inputs[0])
    rows, length, columns = x.shape
    if columns != 1:
        for row, first, count in parallel_spans(code, rows, columns, LISTS_A_TASK):
            for start, width in covering_vectors(code, count, 4 * lanes, lanes):
                lists = x.view([length, width], x.strides[1:], x.offset([row, 0, first + start]))
                _search(site, lists, row * columns + first + start)
        return
    for _, first, count in parallel_spans(code, 1, rows, LISTS_A_TASK):
        for start, width in covering_vectors(code, count, lanes):
            lists = code.local([int(length), width], x.dtype)
            copy_matrix(code, x.view(lists.shape, [1, length], (first + start) * length), lists, length, width, lanes)
            _search(site, lists, first + start)


def _search(site: Site, lists: Tensor, place: Int) -> None:
    """Each column of `lists` is one. `place` is where the results start in the outputs."""
    code, op, width, dtype = site.code, site.op, int(lists.shape[1]), key_type(lists.dtype)
    is_top_k, (lowest, highest) = isinstance(op, Best), value_range(dtype)
    best, found = code.variable(const(highest, dtype, width)), code.variable(const(0, "int32", width))
    for step in code.loop(lists.shape[0]):
        elements = code.let(lists.vector([step, 0], width))
        key = sort_key(elements, op.largest)
        is_nan_least = elements.is_float and not is_top_k and not op.largest
        key = code.let(select(elements != elements, lowest, key) if is_nan_least else key)
        found.set(select(key <= best if not is_top_k and op.last else key < best, lift(step).astype("int32"), found))
        best.set(minimum(key, best))
    site.outputs[-1].store(place, found.astype("int64"))
    if is_top_k:
        for lane in code.loop(width):
            site.outputs[0].store(place + lane, lists[found.cell[lane].astype("int64"), lane])


def top_k_of_rows(site: Site) -> None:
    """The k-th best of 2k groups' best elements is a bar, which about 1.4k elements of the row pass. Those are ranked.

    If far more pass, as with many ties, the op's own loops take the row.
    """
    code, x, (values, indices) = site.code, site.tensor(site.anchor.inputs[0]), site.outputs
    length, k, dtype = x.shape[1], values.shape[1], key_type(x.dtype)
    lanes = lanes_of(site.cpu, dtype)
    groups = int(dims.round_up(2 * dims.bounds(k)[1], lanes))
    keys, chosen = (code.scratch([length + groups], dtype) for _ in range(2))
    positions = code.scratch([length + groups], "int32")
    for number in code.parallel(dims.select(k > 0, x.shape[0], 0)):
        row, best, places = (
            tensor.view(tensor.shape[1:2], None, tensor.offset([number])) for tensor in (x, values, indices)
        )
        for start, width in covering_vectors(code, length, lanes):
            keys[start] = sort_key(code.let(row.vector(start, width)), site.op.largest)
        for i in code.loop(groups // lanes):  # these come last in any tie
            keys[length + i * lanes] = const(value_range(dtype)[1], dtype, lanes)
        if dims.certain(length <= 2 * groups):
            for rank, position in _first_in_order(code, keys, length, k, lanes):
                best[rank], places[rank] = row[position], position
            continue
        count = _passing(site, keys, length, _bar(code, keys, length, groups, k, lanes), positions, k)
        with code.when(count <= 2 * groups):
            for i in code.loop(count):
                chosen[i] = keys[positions[i].astype("int64")]
            for rank, candidate in _first_in_order(code, chosen, count, k, lanes):
                position = code.let(positions[candidate].astype("int64"))
                best[rank], places[rank] = row[position], position
        with code.otherwise():
            site.op.search_row(code, row, best, places)


def _lane_numbers(code: Code, lanes: int, first: Int) -> Expr:
    return code.let(code.table(np.arange(lanes, dtype="int32")).vector(0, lanes) + lift(first).astype("int32"))


def _bar(code: Code, keys: Tensor, length: Int, groups: int, k: Dim, lanes: int) -> Expr:
    """A key that at least `k` do not exceed."""
    (lowest, highest), least = value_range(keys.dtype), code.local([groups], keys.dtype)
    for i in code.loop(groups // lanes):
        least[i * lanes] = const(highest, keys.dtype, lanes)
    for step, i in code.grid((length + (groups - 1)) // groups, groups // lanes):
        least[i * lanes] = minimum(least.vector(i * lanes, lanes), keys.vector(step * groups + i * lanes, lanes))
    if groups > MOST_COUNTED:
        return _by_bisection(code, least, k, lanes)
    bar = code.variable(const(lowest, keys.dtype, lanes))
    for i in code.loop(groups // lanes):
        own, ranks = code.let(least.vector(i * lanes, lanes)), code.variable(const(0, "int32", lanes))
        for other in code.loop(groups):
            ranks.set(ranks + (least[other] < own).astype("int32"))
        bar.set(select(ranks < lift(k, "int32"), maximum(bar, own), bar))
    return code.let(maths.across_lanes(bar, maximum))


def _by_bisection(code: Code, keys: Tensor, k: Dim, lanes: int) -> Expr:
    """The k-th least key, a bit at a time: it is the largest number that fewer than `k` are below."""
    bits, unsigned = 8 * item_size(keys.dtype), f"u{keys.dtype}"
    found = code.variable(value_range(keys.dtype)[0], keys.dtype)
    for i in code.loop(bits):
        bit = const(1, unsigned) << lift(bits - 1 - i).astype(unsigned)
        trial, below = code.let(found ^ bit.bitcast(keys.dtype)), code.variable(const(0, "int32", lanes))
        for j in code.loop(keys.size // lanes):
            below.set(below + (keys.vector(j * lanes, lanes) < trial).astype("int32"))
        found.set(select(maths.across_lanes(below, Expr.__add__) < lift(k, "int32"), trial, found))
    return code.let(found)


def _passing(site: Site, keys: Tensor, length: Int, bar: Expr, positions: Tensor, k: Dim) -> Expr:
    """List the positions of the keys up to `bar`, and count them."""
    code, lanes, count = site.code, lanes_of(site.cpu, keys.dtype), site.code.variable(0)
    compress = site.cpu.intrinsics.compress if lanes == site.cpu.lanes else None
    is_dense = bool(compress) and typical(keys.size) < SPARSE * lanes * typical(k)
    for i in code.loop((length + (lanes - 1)) // lanes):
        passes = code.let(keys.vector(i * lanes, lanes)) <= bar
        more = code.let(maths.count_true(passes))
        with code.when(is_dense or more > 0):
            if compress:
                positions[count] = intrinsic(
                    compress, _lane_numbers(code, lanes, i * lanes), passes, const(0, "int32", lanes)
                )
                count.set(count + more)
            else:
                for lane in code.loop(lanes, unroll=True):
                    positions[count] = lift(i * lanes + lane).astype("int32")
                    count.set(count + (keys[i * lanes + lane] <= bar).astype("int64"))
    return count


def _first_in_order(code: Code, keys: Tensor, count: Int, k: Dim, lanes: int) -> Iterator[tuple[Int, Expr]]:
    """(rank, position) of the `k` least of `count` keys. A key's rank is how many come before it."""
    order, ranks = code.local([dims.bounds(k)[1] + 1], "int32"), code.variable(const(0, "int32", lanes))
    rest = lift(k, "int32")  # where all the others go
    for i in code.loop((count + (lanes - 1)) // lanes):
        own, numbers = code.let(keys.vector(i * lanes, lanes)), _lane_numbers(code, lanes, i * lanes)
        ranks.set(0)
        end = code.let(minimum(lift(i * lanes + lanes), count))
        for other in code.loop(i * lanes):
            ranks.set(ranks + (keys[other] <= own).astype("int32"))
        for other in code.loop(i * lanes, end):
            is_earlier = lift(other).astype("int32") < numbers
            ranks.set(ranks + ((keys[other] < own) | ((keys[other] == own) & is_earlier)).astype("int32"))
        for other in code.loop(end, count):
            ranks.set(ranks + (keys[other] < own).astype("int32"))
        ranks.set(select(numbers < lift(count).astype("int32"), minimum(ranks, rest), rest))
        for lane in code.loop(lanes):
            order[ranks.cell[lane].astype("int64")] = lift(i * lanes + lane).astype("int32")
    for rank in code.loop(k):
        yield rank, code.let(order[rank].astype("int64"))
