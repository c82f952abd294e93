"""A convolution or matrix product, as the cost model sees it and as a template builds it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opsetc.dtypes import Array, short_name
from opsetc.graph import Dim, Node, dims
from opsetc.relay_ops.activations import Clamp, Relu
from opsetc.relay_ops.convolution import Conv
from opsetc.relay_ops.integer_convolution import IntegerConv
from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.relay_ops.shapes import View
from opsetc.relay_ops.windows import Window
from opsetc.schedules.costs import typical
from opsetc.schedules.site import Site

SHORT_SUM_BITS = 26  # Winograd on integers needs the other six of an i32


@dataclass(frozen=True)
class Layer:
    """Plain numbers: where a size is open, a typical one. A matrix product has one spatial axis and a kernel of 1."""

    batch: int
    axes: tuple[Window, ...]
    groups: int
    channels: tuple[int, ...]  # of one group, in each of the inputs that are joined
    columns: int  # outputs of one group
    dtype: str = "float32"
    weight_type: str | None = "float32"  # None if the weights are known only at run time
    is_open: bool = False  # some size is known only at run time
    is_strided: bool = False  # channels are not adjacent in memory
    is_rectified: bool = False  # many inputs are likely to be 0, and may be skipped
    has_short_sums: bool = False  # integer results fit in SHORT_SUM_BITS

    @cached_property
    def key(self) -> str:
        def joined(name: str) -> str:
            return "x".join(str(getattr(axis, name)) for axis in self.axes)

        parts = [
            short_name(self.dtype),
            f"n{self.batch}",
            joined("size"),
            f"c{'+'.join(map(str, self.channels))}>{self.columns}",
        ]
        parts += [f"g{self.groups}"] * (self.groups != 1)
        parts += [
            f"{name[0]}{joined(name)}"
            for name in ("kernel", "stride", "dilation")
            if any(getattr(x, name) != 1 for x in self.axes)
        ]
        parts += [f"p{joined('before')},{joined('after')}"] * self.is_padded
        parts += (
            []
            if self.weight_type == "float32"
            else [f"w-{short_name(self.weight_type) if self.weight_type else 'input'}"]
        )
        return " ".join(parts + ["open"] * self.is_open + ["strided"] * self.is_strided + ["relu"] * self.is_rectified)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(max(int(axis.count), 1) for axis in self.axes)

    @cached_property
    def rows(self) -> int:
        return self.batch * math.prod(self.sizes)

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @cached_property
    def depth(self) -> int:
        return self.taps * sum(self.channels)

    @cached_property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    @cached_property
    def input_bytes(self) -> int:
        return 4 * self.batch * math.prod(int(axis.size) for axis in self.axes) * sum(self.channels)

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.rows * self.depth * self.columns


@dataclass(frozen=True)
class Product:
    """For each group, rows of windows over the sources, times that group's weights."""

    site: Site
    groups: Dim
    axes: list[Window]
    columns: Dim
    sources: Callable[[Int], list[Tensor]]  # of a group: [batch, *spatial, channels], joined along the channels
    position: Callable[[Int, Int, Int], tuple[Int, Int]]  # (group, row, column) as the anchor's row and column
    weights: Tensor
    arrange: Callable[[Array], Array] | None = None  # constant weights as [groups, columns, channels, *kernel]
    matrices: Callable[[Int], Tensor] | None = None  # other weights, of a group, as [taps, channels, columns]
    zero_point: int = 0

    @property
    def rows(self) -> Dim:
        return dims.product([self.sources(0)[0].shape[0], *(axis.count for axis in self.axes)])

    def store(self, group: Int, row: Int, column: Int, result: Expr) -> None:
        self.site.store(*self.position(group, row, column), result)

    @cached_property
    def layer(self) -> Layer:
        sources = self.sources(0)
        sizes = [self.groups, self.columns, *(size for source in sources for size in source.shape)]
        pads = [amount for axis in self.axes for amount in (axis.before, axis.after)]

        def plain(axis: Window) -> Window:
            before, after = (n if isinstance(n, int) else axis.span // 2 for n in (axis.before, axis.after))
            return replace(axis, size=typical(axis.size), before=before, after=after)

        return Layer(
            batch=typical(sources[0].shape[0]),
            axes=tuple(map(plain, self.axes)),
            groups=typical(self.groups),
            channels=tuple(typical(source.shape[-1]) for source in sources),
            columns=typical(self.columns),
            dtype=sources[0].dtype,
            weight_type=self.weights.dtype if self.arrange else None,
            is_rectified=may_skip_zeros(self.site.anchor),
            has_short_sums=has_short_sums(self.site.anchor),
            is_open=not dims.is_static(*sizes, *pads),
            is_strided=any(source.shape[-1] != 1 and not is_unit(source.strides[-1]) for source in sources),
        )


def is_unit(stride: Int) -> bool:
    return isinstance(stride, int) and stride == 1


def has_short_sums(node: Node) -> bool:
    """Whether a layer is an integer one with several taps, whose sums fit in SHORT_SUM_BITS on any input."""
    if not isinstance(node.op, IntegerConv):
        return False
    x, weights, _ = node.inputs
    has_taps = weights.foldable and dims.product(weights.shape[3:]) != 1
    return has_taps and node.op.largest_sum(x, weights.array()) < 2 ** (SHORT_SUM_BITS - 1)


def may_skip_zeros(node: Node) -> bool:
    """Whether a layer is pointwise and follows a ReLU. Its weights must be finite, since 0 * infinity is not 0."""
    if getattr(node.op, "schedule", "") not in ("convolution", "matmul"):
        return False
    x, weights = node.inputs[:2]
    op = x.inputs[0].op if isinstance(x.op, View) else x.op
    is_rectified = isinstance(op, Relu) or (isinstance(op, Clamp) and op.min == 0)
    is_pointwise = not isinstance(node.op, Conv) or all(size == 1 for size in weights.shape[3:])
    return is_pointwise and is_rectified and weights.foldable and bool(np.isfinite(weights.array()).all())
