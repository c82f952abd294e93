"""Scaling weights for paired products, which add a weight to an input and so need the two to be of one size.

Each channel gives its largest weight to the inputs: an input is then loud only if some product of it is large. Each
column is brought to a mean square of 1. Channels also get signs at random, so that the products of two inputs or of two
weights, which pass through the sums, cancel rather than pile up.
"""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Value
from opsetc.schedules.layer import Product

SMALLEST, LARGEST = 2.0**-126, 2.0**100  # of a scale, so that it has a reciprocal
# A result's error follows the whole row of inputs, also those that its own weights pass over. Trained weights pass
# over none, but filter banks and masks do, and must keep their quiet outputs.
MOST_ZEROS = 0.4
PEAKED = 3  # a column's root mean square over its mean size; 1.25 for normal noise
MOST_PEAKED = 0.25  # of the columns. Training leaves some so, with hardly any weight.
MOST_ERROR_GROWTH = 4  # in the typical output, when a few large ones settle the channels' scales

_known: WeakKeyDictionary[Value, dict[int, Scales | None]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Scales:
    """A weight is its scaled form times both. A channel or a column with no weights has 0."""

    channels: Array  # [groups, taps, channels, 1]
    columns: Array  # [groups, 1, 1, columns]

    def apply(self, weights: Array) -> Array:
        """To [groups, taps, channels, columns], as all weights here are."""
        scaled = weights * inverse(self.channels)
        scaled *= inverse(self.columns)
        return np.asarray(scaled)


def scales_of(weights: Value, product: Product) -> Scales | None:
    """For weights like the product's own. None if paired products would cost them their accuracy."""
    known = _known.setdefault(weights, {})
    if product.channel_axis not in known:
        with np.errstate(all="ignore"):
            known[product.channel_axis] = _find_scales(product.by_taps(weights.array()))
    return known[product.channel_axis]


def inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _at_least_smallest(scales: Array) -> Array:
    return np.where(scales > 0, np.maximum(scales, SMALLEST), 0).astype("float32")


def _find_scales(weights: Array) -> Scales | None:
    sizes = np.abs(weights)
    if not np.all((largest := sizes.max(3, keepdims=True)) < LARGEST):
        return None
    channels = _at_least_smallest(largest)
    sizes *= inverse(channels)
    means = _at_least_smallest(sizes.mean((1, 2), keepdims=True))
    in_use = np.count_nonzero(channels, (1, 2, 3)) @ np.count_nonzero(means, (1, 2, 3))
    if np.count_nonzero(sizes) <= (1 - MOST_ZEROS) * in_use:
        return None
    sizes *= inverse(means)
    squares = np.square(sizes, out=sizes)
    peakedness = np.maximum(np.sqrt(squares.mean((1, 2), keepdims=True)), 1)
    if np.count_nonzero(peakedness > PEAKED) > MOST_PEAKED * np.count_nonzero(means):
        return None
    # Each channel is taken to be as loud as its typical weight is small.
    typical = np.einsum("gtcn,gn->gtc", squares, peakedness[:, 0, 0] ** -2)[..., None]
    if np.median(typical[channels > 0]) * MOST_ERROR_GROWTH**2 < typical.mean():
        return None
    signs = np.where(np.random.PCG64(0).random_raw(channels.shape[1:]) & 1, np.float32(1), np.float32(-1))
    return Scales(channels * signs, _at_least_smallest(means * peakedness))
