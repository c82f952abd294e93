"""Ops that read or change a shape and leave the elements where they are."""

from __future__ import annotations

from opsetc.dtypes import ElementType
from opsetc.graph import Dim, Value, dims, require, vector
from opsetc.limits import check_rank
from opsetc.relay_ops.core.shapes import (
    Movement,
    reshape,
    squeeze,
    unsqueeze,
)
from opsetc.relay_ops.declaration import Op, op, positive_axis


@op(since=1)
class Reshape(Movement):
    special_zero: bool = False  # a 0 copies the input's size

    def expand(self, x: Value, shape: Value) -> Value:
        return self.reshaped(x, shape, keeps_formulas=True)

    def reshaped(self, x: Value, shape: Value, keeps_formulas: bool) -> Value:
        """A dynamic size may turn out 0, and then stands for another. Saying so would hide its formula from later ops.

        With `keeps_formulas`, a size that is worked out from those of `x` is taken as it is, behind a run-time check.
        """
        require(shape.rank <= 1, f"the shape must be a list, but is {shape}")
        given = shape.ints()
        check_rank(len(given))
        sizes, inferred, copied = [], [], []
        for axis, size in enumerate(given):
            # Should such a size turn out -1, the element count disagrees.
            is_size = not dims.is_static(size) and (dims.is_size(size) or size in x.shape)
            inferred.append(0 if is_size else dims.equal(size, -1))
            copies = dims.equal(size, 0) if self.special_zero else 0
            if axis >= x.rank:
                require(1 - copies, f"{x} has no axis {axis} whose size a 0 could copy")
                copies = 0
            elif is_size and _vanishes_with(x.shape[axis], size):
                copies = 0
            elif is_size and keeps_formulas and dims.symbols(size) <= dims.symbols(*x.shape):
                message = f"the size {size} is 0 and so copies axis {axis} of {x}; fix the input shapes to compile that"
                require(dims.any_of(1 - copies, dims.equal(x.shape[axis], 0)), message)
                copies = 0
            else:
                size = dims.select(copies, x.shape[axis], size)
            copied.append(copies)
            sizes.append(dims.select(inferred[-1], 1, size))
        require(sum(inferred) <= 1, f"the shape {given} has more than one -1")
        require(dims.all_of(*(size >= 0 for size in sizes)), f"the shape {given} has a size below -1")
        # Axes that are copied may be empty, and then say nothing about the size to infer.
        total, known = (
            dims.product(dims.select(flag, 1, n) for flag, n in zip(copied + [0] * x.rank, ns))
            for ns in (x.shape, sizes)
        )
        return reshape(x, [dims.select(flag, dims.floordiv(total, known), n) for flag, n in zip(inferred, sizes)])


def _vanishes_with(a: Dim, b: Dim) -> bool:
    """Whether `a` is sure to be 0 when `b` is."""
    factor = dims.floordiv(b, a)
    return dims.floordiv(a, b) * b == a or (dims.is_static(factor) and factor * a == b)


@op(since=1, name="Squeeze")
class SqueezeV0(Movement):
    """Named axes whose size is not 1 stay."""

    def expand(self, x: Value, axes: Value | None = None) -> Value:
        if axes is None or axes.size == 0:
            return squeeze(x, *(axis for axis, size in enumerate(x.shape) if dims.equal(size, 1)))
        named = axes.ints()
        if dims.is_static(*named):
            named = [axis for axis in named if dims.equal(x.shape[positive_axis(axis, x.rank)], 1) != 0]
        return squeeze(x, *named)


@op(since=15)
class Squeeze(SqueezeV0):
    allow_axis_skip: bool = False  # a named axis of dynamic size may stay; the IR importer deals with that


@op(since=1)
class Unsqueeze(Movement):
    def expand(self, x: Value, axes: Value) -> Value:
        return unsqueeze(x, *dict.fromkeys(axes.ints()))


@op(since=16)
class Identity(Movement):
    def expand(self, x: Value) -> Value:
        return x


@op(since=1, name="ShapeOf")
class ShapeOfV0(Op):
    widens_halves = False

    def expand(self, x: Value) -> Value:
        return vector(list(x.shape))


@op(since=3)
class ShapeOf(Op):
    output_type: ElementType = "int64"
    widens_halves = False

    def expand(self, x: Value) -> Value:
        require(self.output_type in ("int32", "int64"), f"the output type must be i32 or i64, not {self.output_type}")
        return vector(list(x.shape), self.output_type)
