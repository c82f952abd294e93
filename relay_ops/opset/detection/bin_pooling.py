"""The core ops that pool feature maps over the bins of regions.

They take the number of the image that each bin reads, [regions, bins]; its geometry, [numbers, regions, bins]; and
feature maps of [images, height, width, channels], whose images are numbered through. They give
[regions, bins, channels]. With the channels last, the work of placing a sample is shared by a whole vector of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opsetc.dtypes import Array
from opsetc.graph import Dim, Node, TensorType, Value, dims, require
from opsetc.relay_ops.declaration import INTERNAL, Op, op, same_type
from opsetc.relay_ops.kernel import Code, Expr, Tensor, lift, maths, maximum, select

NO_IMAGE = -1  # its bins are 0
MOST_SAMPLES = 1 << 22  # in a bin, beyond one for each pixel; a wild coordinate must not stall the run
_BAD_IMAGE = "a region's batch index is out of range"
_TOO_LARGE = "a region is too large to sample"


class BinPooling(Op):
    """Defines `pool` and `pool_reference` for one bin."""

    def infer(self, images: Value, geometry: Value, *maps: Value) -> TensorType:
        return TensorType([*images.shape, maps[0].shape[3]], same_type(geometry, *maps))

    def program(self, code: Code, outputs: list[Tensor], images: Tensor, geometry: Tensor, *maps: Tensor) -> None:
        (out,) = outputs
        for region, place in code.parallel_grid(*images.shape):
            image, pooled = code.let(images[region, place]), out.at(region, place)
            code.check((image >= NO_IMAGE) & (image < sum(x.shape[0] for x in maps)), _BAD_IMAGE)
            numbers = [code.let(geometry[i, region, place]) for i in range(geometry.shape[0])]
            for channel in code.loop(pooled.size):
                pooled[channel] = 0
            first: Dim = 0
            for x in maps:
                with code.when((image >= first) & (image < first + x.shape[0]) & lift(x.size > 0, "bool")):
                    self.pool(code, pooled, x.at(image - first), numbers)
                first += x.shape[0]

    def pool(self, code: Code, result: Tensor, image: Tensor, numbers: Sequence[Expr]) -> None:
        """`result` holds zeros at first, and `image` is not empty."""
        raise NotImplementedError

    def effort(self, node: Node) -> float:
        return math.inf  # the number of samples lies in the data

    def reference(self, images: Array, geometry: Array, *maps: Array) -> Array:
        pictures = [picture for x in maps for picture in x]
        out = np.zeros((*images.shape, maps[0].shape[3]), geometry.dtype)
        require(out.size == 0 or ((images >= NO_IMAGE) & (images < len(pictures))).all(), _BAD_IMAGE)
        for (region, place), image in np.ndenumerate(images):
            if out.size and image != NO_IMAGE and pictures[image].size:
                out[region, place] = self.pool_reference(pictures[image], geometry[:, region, place])
        return out

    def pool_reference(self, image: Array, numbers: Array) -> Any:
        raise NotImplementedError


def _within(code: Code, x: Expr, high: Dim) -> Expr:
    """A float cut down to an integer from 0 to `high`. NaN gives 0."""
    whole = select(x > 0.0, select(x < float(dims.MAX_SIZE), x, float(dims.MAX_SIZE)), 0.0).astype("int64")
    return code.let(maths.clamp(whole, 0, high))


@op(INTERNAL)
class PoolWindows(BinPooling):
    """Over the pixels from (left, top) up to (right, bottom) that lie in the image. Without any, it gives 0."""

    kind: Literal["mean", "max"]

    def pool(self, code: Code, result: Tensor, image: Tensor, numbers: Sequence[Expr]) -> None:
        left, top, right, bottom = (_within(code, x, image.shape[1 - i % 2]) for i, x in enumerate(numbers))
        with code.when((left < right) & (top < bottom)):
            if self.kind == "max":
                for channel in code.loop(result.size):
                    result[channel] = -np.inf
            for y in code.loop(top, bottom):
                for x in code.loop(left, right):
                    for channel in code.loop(result.size):
                        a, b = result[channel], image[y, x, channel]
                        result[channel] = maximum(a, b) if self.kind == "max" else a + b
            if self.kind == "mean":
                _divide(code, result, (right - left) * (bottom - top))

    def pool_reference(self, image: Array, numbers: Array) -> Any:
        left, top, right, bottom = np.nan_to_num(numbers).clip(0, dims.MAX_SIZE).astype("int64")
        window = image[top:bottom, left:right]
        return getattr(window, self.kind)((0, 1)) if window.size else 0


@op(INTERNAL)
class SampleBilinear(BinPooling):
    """Over a lattice of points: the (x, y) of the first, of a step across and of a step down, then columns and rows.

    A point up to `margin` beyond the outermost pixels is moved onto them, and one further out has the value 0.
    `mean_inside` leaves those out. `max` is never below 0. `max_of_corners` is ONNX's: it takes the largest of the
    four weighted pixels around a point in place of their sum.
    """

    kind: Literal["mean", "mean_inside", "max", "max_of_corners"]
    margin: float
    is_dense: bool = False  # the lattice is upright, and its points are at most a pixel apart

    def pool(self, code: Code, result: Tensor, image: Tensor, numbers: Sequence[Expr]) -> None:
        height, width, channels = image.shape
        # A count that is not a number comes from such a coordinate, which one sample passes on to the result.
        columns, rows = (code.let(select(n != n, 1.0, maximum(n, 0.0))) for n in numbers[6:])
        code.check(~(columns * rows > lift(height * width + MOST_SAMPLES, result.dtype)), _TOO_LARGE)
        if self.is_dense and self.kind == "mean" and code.task_length(2) > 1:  # a GPU's thread has no room for lists
            with code.when(columns * rows > 0.0):
                self._mean_by_axes(code, result, image, numbers, [n.astype("int64") for n in (columns, rows)])
            return
        with code.when(columns * rows > 0.0):
            if self.kind == "max_of_corners":
                for channel in code.loop(channels):
                    result[channel] = -np.inf
            inside = code.variable(0)
            for row, column in code.grid(rows.astype("int64"), columns.astype("int64")):
                across, down = (lift(i).astype(result.dtype) for i in (column, row))
                x, y = (
                    code.let(numbers[i] + maths.rounded(across * numbers[2 + i]) + maths.rounded(down * numbers[4 + i]))
                    for i in range(2)
                )
                with code.when(~(self._is_outside(x, width) | self._is_outside(y, height))):
                    self._add_sample(code, result, image, x, y)
                    inside.set(inside + 1)
            total = code.let((columns * rows).astype("int64"))
            if self.kind == "max_of_corners":
                with code.when(inside < total):
                    for channel in code.loop(channels):
                        result[channel] = maximum(result[channel], 0.0)
            elif self.kind != "max":
                _divide(code, result, total if self.kind == "mean" else maximum(inside, 1))

    def _is_outside(self, x: Expr, size: Dim) -> Expr:
        return (x < -self.margin) | (x > lift(size - 1, x.dtype) + self.margin)

    def _mean_by_axes(
        self, code: Code, result: Tensor, image: Tensor, numbers: Sequence[Expr], counts: Sequence[Expr]
    ) -> None:
        """Each pixel is read once. Its weight is the product of what the samples give its column and its row."""
        axes = []
        for first, step, count, size in zip(numbers[:2], numbers[2:6:3], counts, image.shape[1::-1]):
            weights, low, high = code.scratch([size + 1], result.dtype), code.variable(0), code.variable(0)
            for i in code.loop(count):
                x = code.let(first + maths.rounded(lift(i).astype(result.dtype) * step))
                with code.when(~self._is_outside(x, size)):
                    (before, share), (after, rest) = _neighbours(code, x, size)
                    with code.when((high == 0) | (before < low)):  # the second only if a position is not a number
                        low.set(before)
                        high.set(before)
                    with code.repeat_while(high <= after):
                        weights[high] = 0
                        high.set(high + 1)
                    weights[before] = weights[before] + share
                    weights[after] = weights[after] + rest
            axes.append((weights, low, high))
        (across, left, right), (down, top, bottom) = axes
        for row in code.loop(top, bottom):
            for column in code.loop(left, right):
                weight = code.let(down[row] * across[column])
                for channel in code.loop(result.size):
                    result[channel] = image[row, column, channel] * weight + result[channel]
        _divide(code, result, counts[0] * counts[1])

    def _add_sample(self, code: Code, result: Tensor, image: Tensor, x: Expr, y: Expr) -> None:
        rows, columns = _neighbours(code, y, image.shape[0]), _neighbours(code, x, image.shape[1])
        corners = [(image.at(row, column), code.let(a * b)) for row, a in rows for column, b in columns]
        for channel in code.loop(result.size):
            a, b, c, d = (pixel[channel] * weight for pixel, weight in corners)
            value = maximum(maximum(a, b), maximum(c, d)) if self.kind == "max_of_corners" else a + b + c + d
            result[channel] = maximum(result[channel], value) if "max" in self.kind else result[channel] + value

    def pool_reference(self, image: Array, numbers: Array) -> Any:
        (height, width, _), (first, across, down, counts) = image.shape, numbers.reshape(4, 2)
        columns, rows = np.where(np.isnan(counts), 1, counts).clip(0)
        require(not columns * rows > height * width + MOST_SAMPLES, _TOO_LARGE)
        if not columns * rows > 0:
            return 0
        j, i = np.indices((int(rows), int(columns)), numbers.dtype).reshape(2, -1, 1)
        points, last = first + i * across + j * down, np.array([width - 1, height - 1])
        inside = points[~((points < -self.margin) | (points > last + self.margin)).any(1)].clip(0, last)
        before = np.nan_to_num(inside).astype("int64")
        corners = np.array([
            image[tuple(np.minimum(before + step, last).T[::-1])]
            * np.where(step, inside - before, 1 - (inside - before)).prod(1, keepdims=True)
            for step in np.ndindex(2, 2)
        ])  # fmt: skip
        if self.kind == "max_of_corners":
            return corners.max((0, 1), initial=-np.inf if len(inside) == len(points) else 0)
        if self.kind == "max":
            return corners.sum(0).max(0, initial=0)
        return corners.sum((0, 1)) / (len(points) if self.kind == "mean" else max(len(inside), 1))


def _neighbours(code: Code, position: Expr, size: Dim) -> list[tuple[Expr, Expr]]:
    """The two pixels around a position on one axis, with their weights."""
    position = code.let(maths.clamp(position, 0.0, size - 1))
    before = _within(code, position, size - 1)
    weight = code.let(position - before.astype(position.dtype))
    return [(before, 1.0 - weight), (code.let(maths.clamp(before + 1, 0, size - 1)), weight)]


def _divide(code: Code, result: Tensor, count: Expr) -> None:
    share = code.let(1.0 / count.astype(result.dtype))
    for channel in code.loop(result.size):
        result[channel] = result[channel] * share
