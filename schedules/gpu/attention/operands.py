"""How a GPU's threads read the operands of attention, and turn products into scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opsetc.dtypes import item_size
from opsetc.graph import dims
from opsetc.relay_ops.kernel import Expr, Scalar, Tensor, lift, maths, minimum, select
from opsetc.relay_ops.kernel.tensor import Int, dot
from opsetc.schedules.attention_operands import AttentionOperands, Head, as_f32
from opsetc.schedules.gpu.code import QUAD, GpuCode
from opsetc.schedules.gpu.site import GpuSite
from opsetc.schedules.gpu.staging import quad_strides
from opsetc.schedules.layer import is_unit
from opsetc.schedules.strided_views import StridedView

SMALLEST_LATE_SCALE = 1e-30  # a difference that overflows before it is scaled must still give a weight of 0


class Source:
    """Queries, keys or values as [*batch, rows, width], read a quad of words at a time where they lie so."""

    def __init__(self, code: GpuCode, tensor: Tensor, view: StridedView) -> None:
        self.code, self.width, run = code, tensor.shape[-1], 4 * QUAD // item_size(tensor.dtype)
        steps = quad_strides(tensor)[:-1]
        self.has_quads = is_unit(tensor.strides[-1]) and all(
            _is_multiple(n, run) for n in (self.width, view.offset, *steps)
        )
        self.is_transposed = is_unit(tensor.strides[-2]) and not is_unit(tensor.strides[-1])
        self.chunk = run if self.has_quads else QUAD  # elements in the quad that `load` gives
        self.dtype = tensor.dtype if self.has_quads else "float32"  # and their type
        self.packing, memory = self.chunk // QUAD, code.operand(view.source).flat
        self.memory = code.words(memory, "float32") if self.packing > 1 else memory
        self._origin, self._step = view.offset // self.packing, tensor.strides[-1]
        self._strides = [stride // self.packing for stride in steps]

    def start(self, index: Sequence[Int], row: Expr) -> Int:
        """Of a row in `memory`."""
        return dot([*index, self.code.narrow(row)], self._strides) + self._origin

    def offset(self, start: Int, column: Expr) -> Int:
        return start + self.code.narrow(column // self.packing) * self._step

    def holds(self, column: Expr, stride: int) -> Expr | bool:
        """Whether that column exists, for a reader that stops at the width rounded up to `stride`."""
        return (self.width % stride == 0 and dims.certain(self.width > 0)) or column < self.width

    def load(self, cells: Tensor, start: Int, column: Expr, exists: Scalar, stride: int) -> None:
        """A chunk of a row into four `cells`, or zeros. It need not have arrived until they are used."""
        code, count = self.code, QUAD if self.has_quads else 1
        quad = code.holding([0.0] * QUAD, "float32")  # NVRTC leaves a longer array that takes whole quads on the stack
        for i in range(0, QUAD, count):
            with code.when(lift(exists, "bool") & self.holds(column + i, stride)):
                if self.has_quads:
                    code.move(quad, 0, self.memory, self.offset(start, column), QUAD)
                else:
                    quad[i] = as_f32(self.memory, [self.offset(start, column + i)])
        for i in range(QUAD):
            cells[i] = quad[i]

    def floats(self, quads: Tensor) -> Tensor:
        """The elements of the chunks that `load` has put there."""
        words = quads.flat
        if self.packing == 1:
            return words
        floats = self.code.local([int(words.size) * 2], "float32")
        for i in self.code.loop(words.size, unroll=True):
            bits = words[i].bitcast("uint32")
            if self.dtype == "bfloat16":
                halves = [x.bitcast("float32") for x in (bits << 16, bits & 0xFFFF0000)]
            else:
                halves = [x.astype("uint16").bitcast("float16").astype("float32") for x in (bits, bits >> 16)]
            floats[2 * i], floats[2 * i + 1] = halves
        return floats


def _is_multiple(dim: Int, factor: int) -> bool:
    assert not isinstance(dim, Expr)
    if (atom := dims.as_atom(dim)) and atom.kind == "select":  # the stride of an axis that may be broadcast
        return all(_is_multiple(side, factor) for side in atom.arguments[1:])
    return dim % factor == 0


def larger(a: Scalar, b: Scalar) -> Expr:
    """Or the other, if one is NaN: one instruction."""
    return maths.libm("fmax", a, b)


class Query(NamedTuple):
    batch_index: list[Int]
    row: Expr


class Operands(AttentionOperands):
    """The heads that share keys and values form a group. Its lines are their queries, by row and then by head."""

    site: GpuSite
    code: GpuCode

    def __init__(self, site: GpuSite) -> None:
        super().__init__(site)
        self.queries, self.keys, self.values = (
            Source(self.code, tensor, self.view_of(i)) for i, tensor in enumerate(self.whole[:3]) if tensor
        )
        self.groups = self.batch[:-1] if self.sharers > 1 else self.batch
        self.lines = self.rows * self.sharers
        # If nothing comes between the scale and the exponential, the scores stay unscaled and one product does both.
        is_plain = not (self.whole.bias or self.whole.sinks or self.op.softcap > 0)
        self._scales_late = is_plain and SMALLEST_LATE_SCALE <= self.op.scale <= 1

    @property
    def thread(self) -> Expr:
        """Places in a tile and numbers of keys always fit 32 bits, even where offsets need more."""
        return self.code.thread.astype("int32")

    def number(self, value: Int) -> Expr:
        return self.code.let(lift(value, "int32").astype("int32"))

    def shared_index(self, group: Sequence[Int]) -> list[Int]:
        return [*group, 0] if self.sharers > 1 else [*group]

    def query(self, group: Sequence[Int], line: Expr) -> Query:
        """Beyond the last line, it is the last."""
        line = minimum(line, lift(self.lines - 1, "int32"))
        row, member = (self.code.let(self.code.narrow(i)) for i in self.code.indices(line, [self.rows, self.sharers]))
        return Query([*group, member] if self.sharers > 1 else [*group], row)

    def score(self, head: Head, row: Expr, key: Expr, product: Expr) -> Expr:
        """Before the limits. Beyond the last key, it is anything."""
        score = product if self._scales_late else self.capped(product * self.op.scale)
        if not head.bias:
            return score
        last = lift(self.length - 1, "int32")
        return self.biased(score, head.bias[row, self.code.narrow(minimum(key, last))])

    def limited(self, score: Expr, key: Expr, limits: Sequence[Expr], end: Expr) -> Expr:
        """With the query's `limits`, and the `end` of the keys that were read."""
        if self.has_limits:
            score = select((key >= limits[0]) & (key < limits[1]), score, self.hidden(score))
        return select(key < end, score, -math.inf)

    def power(self, score: Expr, largest: Expr) -> Expr:
        """e^(score - largest). GPUs have an instruction for powers of 2."""
        rate = math.log2(math.e) * (self.op.scale if self._scales_late else 1)
        return self.code.let(maths.libm("opsetc_quick_exp2", (score - largest) * rate))

    def factor(self, weight: Expr) -> Expr:
        """What values are multiplied by. If NaN counts as 0, only the total of the weights keeps it."""
        return larger(weight, 0.0) if self.op.zeroes_nan else weight
