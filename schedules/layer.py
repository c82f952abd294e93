"""A convolution or matrix product, as the cost model sees it and as a template builds it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from opsetc.dtypes import BYTES, TABLE, Array, short_name
from opsetc.graph import Dim, Node, Value, dims
from opsetc.relay_ops.activations import Clamp, Relu
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.half_products import HalfConv, HalfMatMul
from opsetc.relay_ops.core.integer_convolution import IntegerConv
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.shapes import View
from opsetc.relay_ops.core.windows import Window
from opsetc.relay_ops.kernel import Expr, Tensor
from opsetc.relay_ops.kernel.tensor import Int
from opsetc.schedules.site import Site, T
from opsetc.schedules.typical_sizes import typical
from opsetc.schedules.weight_formats import UNPACKED, Codes, Floats, WeightFormat, format_of

SHORT_SUM_BITS = 26  # Winograd on integers needs the other six of an i32


@dataclass(frozen=True)
class Layer:
    """Plain numbers: for a dynamic size, a typical one. A matrix product has one spatial axis and a kernel of 1."""

    batch: int
    axes: tuple[Window, ...]
    groups: int
    channels: tuple[int, ...]  # of one group, in each of the inputs that are joined
    columns: int  # outputs of one group
    dtype: str = "float32"
    weight_type: str | None = "float32"  # None if the weights are known only at run time
    is_dynamic: bool = False  # some size is known only at run time
    is_strided: bool = False  # channels are not adjacent in memory
    is_rectified: bool = False  # many inputs are likely to be 0, and may be skipped
    has_short_sums: bool = False  # integer results fit in SHORT_SUM_BITS
    has_small_pairs: bool = False  # two adjacent integer products fit in 16 bits
    has_whole_weights: bool = False  # some output may be counting, so its sums must be exact
    weight_format: WeightFormat | None = None  # if float weights can stay smaller than f32
    suits_16_bits: bool = False  # `fast` is allowed, and these weights meet its bound as blocks of i16
    suits_pairs: bool = False  # the CPU gains by paired products, and these weights keep their accuracy in them
    shares_weights: bool = False  # with other kernels, so their layout must not depend on this one's tile
    rounds_to: str | None = None  # the type of 16 bits to which both operands may be rounded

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
        if not self.has_float_weights:
            parts.append(f"w-{short_name(self.weight_type) if self.weight_type else 'input'}")
        parts += [f"as-{short_name(self.rounds_to)}"] if self.rounds_to else []
        parts += ["open"] * self.is_dynamic + ["strided"] * self.is_strided
        return " ".join(parts + ["relu"] * (self.is_rectified and self.taps == 1))

    @classmethod
    def from_key(cls, key: str, weight_bits: int = 0) -> Layer:
        """As much of a layer as the cost model needs. A text that is no key raises, or gives one with another key."""
        dtype, batch, sizes, joined, *words = key.split()
        given = {x[1]: x[2] for word in words if (x := re.fullmatch(r"([gksdp]|w-)(-?\w?\d.*|input)", word))}
        types = {short_name(name): name for name in TABLE}
        (channels, columns), (before, after) = joined[1:].split(">"), given.get("p", ",").split(",")

        def numbers(text: str | None, default: int) -> list[int]:
            return list(map(int, text.split("x"))) if text else [default] * len(sizes.split("x"))

        steps = (numbers(given.get(name), 1) for name in "ksd")
        codes = Codes(weight_bits, 32, "float32", 0, "uint8")  # of a format, only the bits are priced
        return cls(
            batch=int(batch[1:]),
            axes=tuple(map(Window, numbers(sizes, 1), *steps, numbers(before, 0), numbers(after, 0))),
            groups=int(given.get("g", 1)),
            channels=tuple(map(int, channels.split("+"))),
            columns=int(columns),
            dtype=types[dtype],
            weight_type=types.get(given.get("w-", dtype)),
            is_dynamic="open" in words,
            is_strided="strided" in words,
            is_rectified="relu" in words,
            rounds_to=next((types[word[3:]] for word in words if word.startswith("as-")), None),
            weight_format=Floats("float16") if weight_bits == 16 else codes if weight_bits else None,
        )

    @property
    def is_integer(self) -> bool:
        return self.dtype in BYTES

    @property
    def has_constant_weights(self) -> bool:
        return self.weight_type is not None

    @property
    def has_float_weights(self) -> bool:
        """Constant ones."""
        return self.has_constant_weights and not self.is_integer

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

    @property
    def is_pointwise(self) -> bool:
        """Each row is one pixel of the input, though a stride may pass over others."""
        return self.taps == 1 and not self.is_padded

    @cached_property
    def input_bytes(self) -> int:
        return 4 * self.batch * math.prod(int(axis.size) for axis in self.axes) * sum(self.channels)

    @property
    def stored_weight_bytes(self) -> float:
        """Of one group of float weights, as a run reads them."""
        return self.depth * self.columns * (self.weight_format.bits / 8 if self.weight_format else 4)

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

    @property
    def channel_axis(self) -> int:
        """Of the weights as the node has them."""
        return channel_axis_of(self.site.anchor)

    def by_taps(self, weights: Array) -> Array:
        """Constant weights as [groups, taps, channels, columns]."""
        assert self.arrange
        arranged = self.arrange(weights)
        return arranged.reshape(*arranged.shape[:3], -1).transpose(0, 3, 2, 1)

    def ask(self, question: Callable[[Array], T]) -> T:
        """`Site.ask`, of the weights by taps."""
        return self.site.ask(lambda value: question(self.by_taps(value.array())), self.site.anchor.inputs[1])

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

        layer = Layer(
            batch=typical(sources[0].shape[0]),
            axes=tuple(map(plain, self.axes)),
            groups=typical(self.groups),
            channels=tuple(typical(source.shape[-1]) for source in sources),
            columns=typical(self.columns),
            dtype=sources[0].dtype,
            weight_type=self.weights.dtype if self.arrange else None,
            is_dynamic=not dims.is_static(*sizes, *pads),
            is_strided=any(source.shape[-1] != 1 and not is_unit(source.strides[-1]) for source in sources),
            rounds_to=self.site.op.rounds_to if isinstance(self.site.op, HalfConv | HalfMatMul) else None,
        )
        return self._with_facts_of_weights(layer) if self.arrange else layer

    def _with_facts_of_weights(self, layer: Layer) -> Layer:
        op, (x, weights, *_) = self.site.op, self.site.anchor.inputs
        is_pointwise = dims.product(weights.shape[3:]) == 1 or not isinstance(op, Conv)
        if isinstance(op, IntegerConv):
            limit = 2 ** (SHORT_SUM_BITS - 1)
            is_short = not is_pointwise and self.site.ask(
                lambda value: op.largest_sum(x, value.array()) < limit, weights
            )
            return replace(layer, has_short_sums=is_short)
        format = self.site.ask(partial(format_of, channel_axis=self.channel_axis), weights)
        # Zeros can be skipped only beside finite weights, since 0 * infinity is not 0. Those with a format are.
        is_rectified = _is_rectified(x) and (bool(format) or self.ask(_is_finite))
        stays_in_codes = isinstance(format, Codes) and not self.site.options.gpu
        may_be_inexact = not is_pointwise or (self.site.options.precision == "fast" and not stays_in_codes)
        is_whole = may_be_inexact and self.ask(has_whole_output)
        format = format or (UNPACKED if isinstance(op, BatchMatMul) and op.shares_weights else None)
        return replace(layer, is_rectified=is_rectified, has_whole_weights=is_whole, weight_format=format)


def channel_axis_of(layer: Node) -> int:
    """The axis of a convolution's or a matmul's weights along which it sums channels."""
    return 2 if isinstance(layer.op, Conv) else -2


def is_unit(stride: Int) -> bool:
    return isinstance(stride, int) and stride == 1


def _is_rectified(x: Value) -> bool:
    op = x.inputs[0].op if isinstance(x.op, View) else x.op
    return isinstance(op, Relu) or (isinstance(op, Clamp) and op.min == 0)


def _is_finite(weights: Array) -> bool:
    return bool(np.isfinite(weights).all())


def has_whole_output(weights: Array) -> bool:
    """Whether the weights of some output are whole numbers, and not all 0."""
    first = weights[:, 0, 0]  # rules out nearly every output of a trained layer
    groups, columns = np.nonzero(first == np.rint(first))
    suspects = weights[groups, :, :, columns]
    return bool(np.any((suspects == np.rint(suspects)).all((1, 2)) & suspects.any((1, 2))))
