"""The windows of depthwise convolutions, small groups and pooling."""

from __future__ import annotations

import math

from opsetc.dtypes import Array
from opsetc.graph import Node
from opsetc.relay_ops.core.pooling import Pool
from opsetc.relay_ops.core.windows import windows_of
from opsetc.relay_ops.kernel import Tensor
from opsetc.schedules.site import Site

MOST_PLAIN_TAPS = 1024  # their rounding errors come to at most 6e-5 of the sum of absolute products


def blocked_taps(node: Node) -> int:
    """The terms of a window, or 0 for a convolution whose plain sum is sure to be within its bound."""
    taps = math.prod(window.kernel for window in windows_of(node))
    if isinstance(node.op, Pool):
        return taps
    terms = taps * int(node.inputs[1].shape[2])
    return terms if terms > MOST_PLAIN_TAPS else 0


def group_shape(node: Node) -> tuple[int, int]:
    """(outputs, inputs) of one group."""
    return (1, 1) if isinstance(node.op, Pool) else (int(node.inputs[1].shape[1]), int(node.inputs[1].shape[2]))


def taps_by_outputs(weights: Array) -> Array:
    """A convolution's weights as [taps, inputs of a group, all outputs]."""
    groups, outputs, inputs, *kernel = weights.shape
    return weights.reshape(groups * outputs, inputs, math.prod(kernel)).T


def packed_taps(site: Site, dtype: str) -> Tensor:
    """A convolution's weights as [*kernel, inputs of a group, all outputs]."""
    source = site.tensor(site.anchor.inputs[1])
    groups, outputs, inputs, *kernel = map(int, source.shape)
    shape = [*kernel, inputs, groups * outputs]
    return site.code.packed(shape, dtype, lambda weights: taps_by_outputs(weights).astype(dtype), source)
