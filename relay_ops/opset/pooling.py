"""The opset's pooling ops, which keep channels first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opsetc.dtypes import FLOATS, ElementType, value_range
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.relay_ops.core.arithmetic import at_most, equal, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.indices import as_index_type
from opsetc.relay_ops.core.movement import along_axis, arange, take
from opsetc.relay_ops.core.pooling import average_pool, pool, round_windows, window_counts
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.resampling import sum_of_taps
from opsetc.relay_ops.core.shapes import reshape, squeeze, unsqueeze
from opsetc.relay_ops.core.windows import AutoPad, Window, channels_first, channels_last, padded_windows, tap_table
from opsetc.relay_ops.declaration import Op, op, positive_axis, require_type


@dataclass(frozen=True)
class Pooling(Op):
    """The attributes that all versions of MaxPool and AvgPool have."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    pads_begin: tuple[int, ...] = ()
    pads_end: tuple[int, ...] = ()
    rounding_type: Literal["floor", "ceil", "ceil_torch"] = "floor"
    auto_pad: AutoPad = "explicit"

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self, "dilations", None) == ():  # OpenVINO misreads an empty list in a file
            object.__setattr__(self, "dilations", (1,) * len(self.kernel))

    @property
    def rounding(self) -> str:
        require(self.rounding_type != "ceil_torch" or self.since >= 14, "ceil_torch needs opset14 or later")
        return self.rounding_type

    def windows(self, x: Value) -> list[Window]:
        dilations = getattr(self, "dilations", ()) or [1] * len(self.kernel)
        pads = (self.pads_begin, self.pads_end, self.auto_pad)
        return padded_windows(x.shape[2:], self.kernel, self.strides, dilations, *pads)

    def maxima(self, x: Value) -> Value:
        axes = self.windows(x)
        y = pool("max", channels_last(x), round_windows(axes, self.rounding))
        reach_input = (
            axis.dilation == 1 and dims.certain(dims.maximum(axis.before, axis.after) < axis.span) for axis in axes
        )
        if x.dtype in FLOATS and (self.rounding == "ceil" or not all(reach_input)):
            # For a window that holds only padding, the runtimes give the lowest finite number.
            is_empty = equal(window_counts(axes, self.rounding, count_pads=False), 0)
            if not is_empty.foldable or is_empty.array().any():
                y = where(is_empty, np.finfo(x.dtype).min, y)
        return channels_first(y)


@op(since=1, name="MaxPool")
class MaxPoolV1(Pooling):
    def expand(self, x: Value) -> Value:
        return self.maxima(x)


@op(since=8, name="MaxPool")
class MaxPoolV8(Pooling):
    dilations: tuple[int, ...] = ()
    index_element_type: ElementType = "int64"
    axis: int = 0  # the indices count the elements of the axes from this one on

    def expand(self, x: Value) -> tuple[Value, Value]:
        axes = round_windows(self.windows(x), self.rounding)
        maxima = self.maxima(x)
        planes = reshape(arange(x.shape[0] * x.shape[1]), [*x.shape[:2], *[1] * len(axes)])
        indices = planes * dims.product(x.shape[2:]) + _first_positions(x, maxima, list(map(tap_table, axes)))
        if axis := positive_axis(self.axis, x.rank):
            indices %= dims.maximum(dims.product(x.shape[axis:]), 1)
        return maxima, as_index_type(indices, self.index_element_type)


@op(since=14)
class MaxPool(MaxPoolV8):
    pass


@op(since=1, name="AvgPool")
class AvgPoolV1(Pooling):
    exclude_pad: bool = True

    def expand(self, x: Value) -> Value:
        require_type(x, FLOATS)
        axes = self.windows(x)
        if self.exclude_pad or all(axis.before == axis.after == 0 for axis in axes):
            return channels_first(average_pool(channels_last(x), axes, self.rounding))
        # Once there are pads that count, so does what rounding up adds beyond them.
        return channels_first(average_pool(channels_last(x), round_windows(axes, self.rounding), count_pads=True))


@op(since=14, name="AvgPool")
class AvgPoolV14(AvgPoolV1):
    pass


@op(since=16)
class AvgPool(AvgPoolV1):
    dilations: tuple[int, ...] = ()


@dataclass(frozen=True)
class Bins:
    """`count` windows that together cover an axis of `size`, and overlap where it does not divide."""

    size: Dim
    count: Dim

    @classmethod
    def of(cls, x: Value, output_shape: Value) -> list[Bins]:
        counts = output_shape.ints()
        require(x.rank >= 3 and len(counts) == x.rank - 2, f"{output_shape} is not one size a spatial axis of {x}")
        require(dims.all_of(*(n > 0 for n in (*counts, *x.shape[2:]))), "the spatial sizes must be positive")
        return list(map(cls, x.shape[2:], counts))

    @property
    def window(self) -> Window | None:
        """The same as a sliding window, if it is known to be one."""
        if isinstance(self.size, int) and isinstance(self.count, int) and self.size % self.count == 0:
            return Window(self.size, self.size // self.count, self.size // self.count)
        return None

    @property
    def ends(self) -> Value:
        return ((arange(self.count) + 1) * self.size + (self.count - 1)) // dims.maximum(self.count, 1)

    @property
    def starts(self) -> Value:
        return arange(self.count) * self.size // dims.maximum(self.count, 1)

    @property
    def taps(self) -> Value:
        """[taps, count]: positions from the start of each window on, enough for the longest."""
        longest = dims.minimum(dims.ceildiv(self.size - 1, self.count) + 1, self.size)
        if (lengths := (self.ends - self.starts).constant) is not None:
            longest = int(lengths.max())
        return unsqueeze(arange(longest), 1) + self.starts


def _sliding(axes: Sequence[Bins]) -> list[Window] | None:
    windows = [bins.window for bins in axes if bins.window]
    return windows if len(windows) == len(axes) else None


@op(since=8)
class AdaptiveAvgPool(Op):
    def expand(self, x: Value, output_shape: Value) -> Value:
        require_type(x, FLOATS)
        axes = Bins.of(x, output_shape)
        if windows := _sliding(axes):
            return channels_first(average_pool(channels_last(x), windows))
        for axis, bins in enumerate(axes, 2):
            total = sum_of_taps(x, axis, where(bins.taps < bins.ends, bins.taps, bins.size))
            x = total / along_axis(cast(bins.ends - bins.starts, x.dtype), axis, x.rank)
        return x


@op(since=8)
class AdaptiveMaxPool(Op):
    index_element_type: ElementType = "int64"

    def expand(self, x: Value, output_shape: Value) -> tuple[Value, Value]:
        axes = Bins.of(x, output_shape)
        tables = [at_most(bins.taps, bins.ends - 1) for bins in axes]
        if windows := _sliding(axes):
            maxima = channels_first(pool("max", channels_last(x), windows))
        else:
            maxima = x
            for axis, table in enumerate(tables, 2):
                maxima = reduce("max", take(maxima, table, axis), [axis])
        # Bins hardly overlap, so searching by axes would save nothing. The plane is taken as one axis.
        rank, flat = len(tables), constant(0)
        for axis, (table, size) in enumerate(zip(tables, x.shape[2:])):
            spread = [table.shape[i // rank] if i % rank == axis else 1 for i in range(2 * rank)]
            flat = flat * size + reshape(table, spread)
        flat = reshape(flat, [dims.product(flat.shape[:rank]), dims.product(flat.shape[rank:])])
        planes, largest = (reshape(y, [*y.shape[:2], dims.product(y.shape[2:])]) for y in (x, maxima))
        first = reshape(_first_positions(planes, largest, [flat]), maxima.shape)
        return maxima, as_index_type(first, self.index_element_type)


def _first_positions(x: Value, maxima: Value, tables: Sequence[Value]) -> Value:
    """Where in its channel each of `maxima` first occurs, or 0 for a window that holds only padding.

    Each table is [taps, outputs] for one spatial axis, and the axes are searched in turn, from the last. Nothing here
    runs unless the model uses the indices.
    """
    plane = dims.product(x.shape[2:])
    dtype = "int32" if dims.certain(plane < 2**30) else "int64"
    best, first = x, None
    for axis, table in reversed(list(enumerate(tables, 2))):
        size, spread = x.shape[axis], [*table.shape, *[1] * (x.rank - 1 - axis)]
        inside = (table >= 0) & (table < size)
        rows, inside = where(inside, table, size), reshape(inside, spread)
        elements = take(best, rows, axis)
        if axis == 2:
            largest = unsqueeze(maxima, axis)
        else:
            largest = reduce("max", where(inside, elements, value_range(x.dtype)[0]), [axis], keep_dims=True)
        places = reshape(cast(rows * dims.product(x.shape[axis + 1 :]), dtype), spread)
        places = places if first is None else places + take(first, rows, axis)
        # A window with a NaN has that as its maximum.
        is_other = ~inside | (elements < largest) | (equal(elements, elements) & ~equal(largest, largest))
        first = reduce("min", where(is_other, plane, places), [axis])
        best = squeeze(largest, axis)
    assert first
    return cast(where(first < plane, first, 0), "int64")
