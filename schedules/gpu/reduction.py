"""Reductions, in which a team of threads shares each result: any `Fold`, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from opsetc.graph import Dim, dims
from opsetc.relay_ops.kernel import Expr, Fold, Tensor, lift, maths, minimum
from opsetc.relay_ops.kernel.fold import FoldKind, combine, identity
from opsetc.relay_ops.kernel.summation import BlockedSum, pivot_of
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.gpu.code import WARP, GpuCode, widened
from opsetc.schedules.gpu.site import GpuSite
from opsetc.schedules.typical_sizes import typical

THREADS_A_CORE = 1024  # with this many, a core hides the latency of memory
LONGEST_SHARE = 32  # terms of one thread; beyond it, an idle GPU is worth a second kernel


class Team:
    """The threads of one result. They are adjacent if its terms are, and otherwise those of adjacent results are."""

    def __init__(self, code: GpuCode, results: Dim, length: Dim, along_rows: bool) -> None:
        self.code, self.results, self.length, threads = code, results, length, code.gpu.most_threads
        wanted = max(code.gpu.cores * THREADS_A_CORE // typical(results), WARP if along_rows else 1)
        most = threads if along_rows else threads // min(WARP, _power_of_two_below(typical(results)))
        self.size = _power_of_two_below(min(wanted, max(typical(length) // 2, 1), most))
        self._spacing = 1 if along_rows else threads // self.size

    def each_result(self) -> Iterator[tuple[Expr, Expr]]:
        """A kernel. It gives the number of a result, and whether this team is to store it or only pads the block."""
        code, threads = self.code, self.code.gpu.most_threads
        for (block,) in code.blocks(dims.ceildiv(self.results, threads // self.size), threads=threads):
            self.member = code.let(code.thread // self._spacing % self.size)
            within = code.thread // self.size if self._spacing == 1 else code.thread % self._spacing
            number = code.let(block * (threads // self.size) + within)
            yield code.let(minimum(number, self.results - 1)), number < self.results

    def positions(self) -> Iterator[Expr]:
        """This thread's share of the terms."""
        steps = dims.ceildiv(self.length, self.size)
        for step in self.code.counting(steps, unroll=dims.certain(steps <= 4)):
            position = self.code.let(step * self.size + self.member)
            with self.code.when(position < self.length):
                yield position

    def fold(self, kind: FoldKind, dtype: str, term: Callable[[Expr], Expr]) -> Expr:
        total = self.code.variable(identity(kind, dtype))
        # Memory sets the pace, so compensating every term costs less than a branch among the loads.
        blocks = BlockedSum(self.code, kind, [total.cell], dims.ceildiv(self.length, self.size), block=1)
        for position in self.positions():
            total.set(combine(kind, total, term(position)))
            blocks.step()
        blocks.finish()
        return self.code.across(total, partial(combine, kind), self.size, self._spacing)


def _power_of_two_below(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def reduction(site: GpuSite) -> None:
    code, (out,) = site.code, site.outputs
    fold: Fold = site.compute(site.anchor, [0] * out.rank)
    length, along_rows = dims.product(fold.extents), fold.along_rows or out.size == 1
    neutral = identity(fold.kind, out.dtype)

    def term(result: Int, position: Int) -> Expr:
        index, place = widened(code.indices(result, out.shape)), widened(code.indices(position, fold.extents))
        return site.compute(site.anchor, index).term(place)  # type: ignore[no-any-return]

    def write(target: Tensor, length: Dim, along_rows: bool, term: Callable[[Int, Int], Expr]) -> None:
        team = Team(code, target.size, length, along_rows)
        for result, is_real in team.each_result():
            total = team.fold(fold.kind, out.dtype, partial(term, result))
            with code.when(is_real & (team.member == 0)):
                target.flat[result] = total

    threads = Team(code, out.size, length, along_rows).size
    most = code.gpu.cores * THREADS_A_CORE // (threads * typical(out.size))
    splits = min(typical(length) // (threads * LONGEST_SHARE), most)
    if splits < 2:
        write(out, length, along_rows, term)
        return
    splits = splits if dims.is_static(length) else most  # it may turn out far longer
    parts, share = code.temporary([splits, out.size], out.dtype), dims.ceildiv(length, splits)

    def part_term(number: Int, position: Int) -> Expr:
        split, result = code.indices(number, parts.shape)
        value, position = code.variable(neutral), code.let(split * share + position)
        with code.when(position < length):
            value.set(term(result, position))
        return value

    write(parts, share, along_rows, part_term)
    write(out, splits, out.size == 1, lambda result, split: parts[split, result])


def softmax(site: GpuSite) -> None:
    """It reads each row three times, of which the later two come from the cache."""
    code, x = site.code, site.tensor(site.anchor.inputs[0])
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    team = Team(code, rows, length, along_rows=True)
    for number, is_real in team.each_result():
        row = x.view([rows, length]).at(number)
        largest = team.fold("max", "float32", row.__getitem__)

        def power(column: Expr) -> Expr:
            return maths.exp_of_negative(row[column] - largest)

        scale = code.let(1.0 / team.fold("sum", "float32", power))
        with code.when(is_real):
            for column in team.positions():
                site.store(number, column, code.let(power(column) * scale))


def standardize(site: GpuSite) -> None:
    code, x = site.code, site.tensor(site.anchor.inputs[0])
    cut = x.rank - len(site.op.axes)
    count, lines, columns = dims.product(x.shape[:cut]), dims.product(x.shape[cut:-1]), x.shape[-1]
    team, length = Team(code, count, lines * columns, along_rows=True), lift(lines * columns, "float32")
    for number, is_real in team.each_result():
        row = x.view([count, lines * columns]).at(number)
        pivot = pivot_of(code, row, lines * columns)

        def shifted(position: Expr) -> Expr:
            return row[position] - pivot

        mean = code.let(team.fold("sum", "float32", shifted) / length)

        def square(position: Expr) -> Expr:
            centred = code.let(shifted(position) - mean)
            return centred * centred

        scale = code.let(1.0 / maths.sqrt(team.fold("sum", "float32", square) / length + site.op.epsilon))
        with code.when(is_real):
            for position in team.positions():
                line, column = code.indices(position, [lines, columns])
                site.store(number * lines + line, column, (shifted(position) - mean) * scale)
