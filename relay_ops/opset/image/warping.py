"""Reading an image at positions that are data: GridSample and DeformableConvolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from opsetc.dtypes import FLOATS, NUMBERS
from opsetc.graph import Dim, Value, dims, require
from opsetc.relay_ops.core.arithmetic import at_most, where
from opsetc.relay_ops.core.conversion import cast, narrowed
from opsetc.relay_ops.core.matmul import BatchMatMul
from opsetc.relay_ops.core.movement import item, move_axis, take, transpose
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.resampling import LINEAR, from_floats, table_type, to_floats
from opsetc.relay_ops.core.sampling import SampleGrid, Taps, flattened
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.windows import output_sizes, tap_table
from opsetc.relay_ops.declaration import Op, op, require_rank, require_shape, require_type, same_type
from opsetc.relay_ops.opset.convolution.dense import Sliding

FEWEST_CHANNELS_LAST = 8  # from here on, a vector of channels for each tap pays for the transposes


@op(since=9)
class GridSample(Op):
    align_corners: bool = False
    mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    widens_halves = False

    def expand(self, x: Value, grid: Value) -> Value:
        require_rank(x, 4)
        require_type(x, NUMBERS)
        return self.sample(x, grid)

    def sample(self, x: Value, grid: Value) -> Value:
        """The same for any number of spatial axes. The grid lists the innermost coordinate first."""
        require_type(grid, FLOATS, "the grid")
        require(grid.rank == x.rank >= 3, f"the input {x} and the grid {grid} need the same rank, at least 3")
        rank, samples = x.rank - 2, grid.shape[1:-1]
        require_shape(grid, [x.shape[0], *samples, rank], "the grid")
        points = reshape(cast(grid, table_type(grid)), [x.shape[0], dims.product(samples), rank])
        sample = SampleGrid(self.align_corners, self.mode, self.padding_mode)
        if self.mode == "nearest":
            taps = sample.taps(points, x.shape[2:])
            return reshape(take(reshape(x, [*x.shape[:2], taps.size]), taps.indices, 2, 1), [*x.shape[:2], *samples])
        if dims.certain(x.shape[1] < FEWEST_CHANNELS_LAST):
            total = reshape(sample(unsqueeze(to_floats(x), x.rank), points), [*x.shape[:2], *samples])
        else:
            pixels = sample(unsqueeze(move_axis(to_floats(x), 1, -1), 1), points)
            total = move_axis(reshape(pixels, [x.shape[0], *samples, x.shape[1]]), -1, 1)
        return from_floats(total, x.dtype)


@op(since=8)
class DeformableConvolution(Sliding):
    group: int = 1
    deformable_group: int = 1
    bilinear_interpolation_pad: bool = False  # zeros surround the image, and a sample near its edge blends with them

    def expand(self, x: Value, offsets: Value, weights: Value, mask: Value | None = None) -> Value:
        require_rank(x, 4)
        return self.convolve(x, offsets, weights, mask)

    def convolve(self, x: Value, offsets: Value, weights: Value, mask: Value | None) -> Value:
        """The same for any number of spatial axes: the samples under all windows, times the weights."""
        require_type(x, NUMBERS)
        require_rank(weights, x.rank, "the weights")
        dtype = same_type(x, offsets, weights, *filter(None, [mask]))
        (batch, channels), (outputs, inputs), groups = x.shape[:2], weights.shape[:2], self.group
        for count, size in ((groups, outputs), (groups, channels), (self.deformable_group, channels)):
            require(count > 0 and dims.equal(size % count, 0), f"{size} channels do not make {count} groups")
        require(dims.equal(channels, groups * inputs), f"{x} has other channels than {groups} groups of {weights}")
        sizes = output_sizes(self.windows(x, weights.shape[2:]))
        area, taps = dims.product(sizes), dims.product(weights.shape[2:])
        samples = self._samples(to_floats(x), to_floats(offsets), mask and to_floats(mask), weights.shape[2:])
        samples = reshape(samples, [batch, self.deformable_group, area, taps, channels // self.deformable_group])
        samples = reshape(move_axis(samples, 1, 3), [batch, area, taps, groups, inputs])
        rows = reshape(move_axis(samples, 3, 1), [batch, groups, area, taps * inputs])
        kernel = transpose(reshape(to_floats(weights), [groups, outputs // groups, inputs, taps]), [0, 3, 2, 1])
        product = BatchMatMul()(rows, reshape(kernel, [groups, taps * inputs, outputs // groups]))
        return narrowed(reshape(move_axis(product, 2, 3), [batch, outputs, *sizes]), dtype)

    def _samples(self, x: Value, offsets: Value, mask: Value | None, kernel: Sequence[Dim]) -> Value:
        """[batch * deformable groups, windows * taps, channels a group], so that each sample is a contiguous run."""
        axes = self.windows(x, kernel)
        rank, sizes, taps = len(axes), output_sizes(axes), math.prod(axis.kernel for axis in axes)
        images, count = x.shape[0] * self.deformable_group, dims.product(sizes) * taps

        def by_sample(table: Value) -> Value:
            return reshape(move_axis(reshape(table, [images, taps, dims.product(sizes)]), 1, 2), [images, count])

        require_shape(offsets, [x.shape[0], self.deformable_group * taps * rank, *sizes], "the offsets")
        offsets = reshape(offsets, [images, *kernel, rank, *sizes])
        per_axis = []
        for i, axis in enumerate(axes):
            shape = [(axis.kernel, axis.count)[j // rank] if j % rank == i else 1 for j in range(2 * rank)]
            positions = by_sample(item(offsets, 1 + rank, i) + cast(reshape(tap_table(axis), shape), x.dtype))
            around = Taps.around(positions, axis.size, LINEAR)
            positions = unsqueeze(positions, 1)
            # A sample outside the image, or at no position at all, is zero.
            counts = (positions > -1 if self.bilinear_interpolation_pad else positions >= 0) & (positions < axis.size)
            indices = around.indices if self.bilinear_interpolation_pad else at_most(around.indices, axis.size - 1)
            per_axis.append(Taps(axis.size, where(counts, indices, -1), where(counts, around.weights, 0)))
        corners = flattened(per_axis)
        weights = corners.weights
        if mask:
            require_shape(mask, [x.shape[0], self.deformable_group * taps, *sizes], "the mask")
            weights *= unsqueeze(by_sample(mask), 1)
        image = move_axis(reshape(x, [images, x.shape[1] // self.deformable_group, corners.size]), 1, 2)
        return reduce("sum", take(image, corners.indices, 1, 1) * unsqueeze(weights, 3), [1])


@op(since=1, name="DeformableConvolution")
class DeformableConvolutionV1(Sliding):
    group: int = 1
    deformable_group: int = 1

    def expand(self, x: Value, offsets: Value, weights: Value) -> Value:
        return DeformableConvolution(**vars(self))(x, offsets, weights)
