"""Pooling over regions of interest. Each op only places its bins, and `bin_pooling` reads the features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opsetc.dtypes import INTEGERS, Array
from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.relay_ops.core.arithmetic import Ceiling, Floor, Round, at_least, clip, equal, like, where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.elementwise import Unary
from opsetc.relay_ops.core.movement import (
    along_axis,
    arange,
    broadcast_to,
    concat,
    item,
    narrow,
    split,
    stack,
    take,
    transpose,
)
from opsetc.relay_ops.core.reductions import mean, reduce
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.transcendental import Cos, Sin, Sqrt
from opsetc.relay_ops.declaration import INTERNAL, Op, op, require_shape, require_type
from opsetc.relay_ops.kernel import Expr, maths
from opsetc.relay_ops.opset.detection.bin_pooling import NO_IMAGE, BinPooling, PoolWindows, SampleBilinear
from opsetc.relay_ops.opset.detection.boxes import Boxes, before_end_marker, pair, require_floats

# Throughout, coordinates are tensors of [2, regions, groups, rows, columns], with x first.
RANK = 5
_BAD_IMAGE = NO_IMAGE - 1
_THINNEST = 0.1  # of a position-sensitive region
_CANONICAL_SIZE, _CANONICAL_LEVEL = 224, 2  # from the paper on feature pyramid networks


@op(INTERNAL)
class Unfused(Unary):
    """Its input, rounded before anything is added to it. For products whose rounding decides which pixels are read."""

    def scalar(self, x: Expr) -> Expr:
        return maths.rounded(x)

    def reference(self, x: Array) -> Any:
        return x


def _columns(rois: Value) -> Value:
    return unsqueeze(transpose(rois, [1, 0]), 2, 3, 4)


def _each_region(x: Value) -> Value:
    return along_axis(x, 0, RANK - 1)


def _bin_numbers(rows: int, columns: int, dtype: str) -> Value:
    """The column and the row of each bin."""
    require(min(rows, columns) > 0, f"cannot pool into {rows} by {columns} bins")
    numbers = [broadcast_to(x, [1, 1, rows, columns]) for x in (arange(columns), along_axis(arange(rows), 0, 2))]
    return cast(stack(numbers), dtype)


def _pooled(pooling: BinPooling, maps: Sequence[Value], images: Value, *geometry: Value) -> Value:
    """[regions, channels, groups, rows, columns]. The first part of the geometry has the rows and the columns."""
    regions, groups, rows, columns = shape = (*images.shape[:2], *geometry[0].shape[3:])
    bins = groups * rows * columns
    numbers = concat([broadcast_to(part, [2, *shape]) for part in geometry])
    images = reshape(broadcast_to(images, shape), [regions, bins])
    result = pooling(images, reshape(numbers, [2 * len(geometry), regions, bins]), *maps)
    return reshape(transpose(result, [0, 2, 1]), [regions, result.shape[2], groups, rows, columns])


def _channels_last(x: Value) -> Value:
    return transpose(x, [0, 2, 3, 1])


def _upright_lattice(first: Value, step: Value, counts: Value) -> list[Value]:
    is_x = equal(along_axis(arange(2), 0, RANK), 0)
    return [first, where(is_x, step, 0), where(is_x, 0, step), counts]


def _single_points(points: Value) -> list[Value]:
    return [points, *(constant(number, points.dtype) for number in (0, 0, 1))]


def _aligned_lattice(start: Value, size: Value, rows: int, columns: int, sampling_ratio: int) -> list[Value]:
    """The first sample of each bin, the step to the next and their number, on each axis."""
    require(sampling_ratio >= 0, f"the sampling ratio {sampling_ratio} is negative")
    numbers, bin_size = _bin_numbers(rows, columns, size.dtype), size / pair(size, [columns, rows])
    counts = like(size, sampling_ratio) if sampling_ratio else Ceiling()(bin_size)
    step = bin_size / at_least(counts, 1)
    return [start + Unfused()(numbers * bin_size) + step * 0.5, step, counts]


def _indexed_regions(x: Value, rois: Value, batch_indices: Value, length: int) -> tuple[Value, Value]:
    require_floats(x, rois)
    require_shape(x, [None] * 4, "the feature map")
    require_shape(rois, [None, length], "the regions")
    require_shape(batch_indices, [rois.shape[0]], "the batch indices")
    require_type(batch_indices, INTEGERS, "the batch indices")
    images = _each_region(cast(batch_indices, "int64"))
    return where(images < 0, _BAD_IMAGE, images), _columns(rois)


def _listed_regions(x: Value, rois: Value, groups: Value | None = None) -> tuple[Value, Value]:
    """From rows of (image, x0, y0, x1, y1). With `groups`, each image counts as that many."""
    require_floats(x, rois)
    require_shape(x, [None] * 4, "the feature map")
    require_shape(rois, [None, 5], "the regions")
    given = clip(cast(item(rois, 1, 0), "int64"), _BAD_IMAGE, x.shape[0])
    images = _each_region(given) * groups.size + groups if groups else _each_region(given)
    return where(_each_region(before_end_marker(given)), images, NO_IMAGE), _columns(narrow(rois, 1, 1, 4))


@dataclass(frozen=True)
class Alignment(Op):
    pooled_h: int
    pooled_w: int
    sampling_ratio: int
    spatial_scale: float


@op(since=3, name="ROIAlign")
class ROIAlignV3(Alignment):
    mode: Literal["avg", "max"]

    @property
    def sampling(self) -> SampleBilinear:
        return SampleBilinear("mean" if self.mode == "avg" else "max", margin=1, is_dense=self.sampling_ratio == 0)

    def expand(self, x: Value, rois: Value, batch_indices: Value) -> Value:
        images, corners = _indexed_regions(x, rois, batch_indices, 4)
        aligned_mode = getattr(self, "aligned_mode", "asymmetric")
        corners = Unfused()((corners + 0.5 if aligned_mode == "half_pixel" else corners) * self.spatial_scale)
        regions = Boxes.along(corners if aligned_mode == "asymmetric" else corners - 0.5, 0)
        size = at_least(regions.size(), 1) if aligned_mode == "asymmetric" else regions.size()
        lattice = _aligned_lattice(regions.low, size, self.pooled_h, self.pooled_w, self.sampling_ratio)
        return item(_pooled(self.sampling, [_channels_last(x)], images, *_upright_lattice(*lattice)), 2, 0)


@op(since=9)
class ROIAlign(ROIAlignV3):
    aligned_mode: Literal["asymmetric", "half_pixel_for_nn", "half_pixel"] = "asymmetric"


@op(INTERNAL)
class ROIAlignCornerMax(ROIAlign):
    """ONNX's RoiAlign in its max mode."""

    @property
    def sampling(self) -> SampleBilinear:
        return SampleBilinear("max_of_corners", margin=1)


def align_by_axis(x: Value, rois: Value, batch_indices: Value, rows: int, columns: int, *ratios: int) -> Value:
    """ROIAlign on regions in pixels, with one sampling ratio for the height and another for the width."""
    images, corners = _indexed_regions(x, rois, batch_indices, 4)
    regions, is_x = Boxes.along(Unfused()(corners), 0), equal(along_axis(arange(2), 0, RANK), 0)
    down, across = (_aligned_lattice(regions.low, at_least(regions.size(), 1), rows, columns, n) for n in ratios)
    lattice = _upright_lattice(*(where(is_x, *parts) for parts in zip(across, down)))
    return item(_pooled(SampleBilinear("mean", margin=1), [_channels_last(x)], images, *lattice), 2, 0)


@op(since=15)
class ROIAlignRotated(Alignment):
    clockwise_mode: bool

    def expand(self, x: Value, rois: Value, batch_indices: Value) -> Value:
        images, numbers = _indexed_regions(x, rois, batch_indices, 5)
        centre, size, angle = split(numbers, 0, [2, 2, 1])
        centre, size = centre * self.spatial_scale - 0.5, size * self.spatial_scale
        cosine, sine = Cos()(angle), Sin()(-angle if self.clockwise_mode else angle)
        x_axis, y_axis = concat([cosine, -sine]), concat([sine, cosine])
        first, step, counts = _aligned_lattice(size * -0.5, size, self.pooled_h, self.pooled_w, self.sampling_ratio)
        first = item(first, 0, 0) * x_axis + item(first, 0, 1) * y_axis + centre
        lattice = first, item(step, 0, 0) * x_axis, item(step, 0, 1) * y_axis, counts
        return item(_pooled(SampleBilinear("mean", margin=1), [_channels_last(x)], images, *lattice), 2, 0)


@op(since=6)
class ExperimentalDetectronROIFeatureExtractor(Op):
    """ROIAlign, on the level of a pyramid that suits the area of each region."""

    output_size: int
    sampling_ratio: int
    pyramid_scales: tuple[int, ...]
    aligned: bool = False

    def expand(self, rois: Value, finest: Value, *coarser: Value) -> list[Value]:
        levels = (finest, *coarser)
        require_floats(rois, *levels)
        require_shape(rois, [None, 4], "the regions")
        for level in levels:
            require_shape(level, [1, finest.shape[1] if finest.rank > 1 else None, None, None], "each level")
        scales = self.pyramid_scales
        require(len(scales) >= len(levels) and min(scales) > 0, f"needs a positive scale for each level, not {scales}")

        corners = _columns(rois)
        area = reduce("prod", Boxes.along(corners, 0).size(), [0])
        # The least relative size of each level. OpenVINO adds a little before it takes the logarithm.
        bars = along_axis(like(rois, [2.0 ** (i - _CANONICAL_LEVEL) for i in range(1, len(levels))]), 0, RANK)
        chosen = reduce("sum", cast(Sqrt()(area) / _CANONICAL_SIZE + 1e-6 >= bars, "int64"), [0])
        corners = Unfused()(corners * take(like(rois, [1 / scale for scale in scales]), chosen))
        regions = Boxes.along(corners - 0.5 if self.aligned else corners, 0)
        side = self.output_size
        lattice = _aligned_lattice(regions.low, at_least(regions.size(), 1), side, side, max(self.sampling_ratio, 0))
        maps, images = list(map(_channels_last, levels)), where(area > 0, chosen, NO_IMAGE)
        return [item(_pooled(SampleBilinear("mean", margin=1), maps, images, *_upright_lattice(*lattice)), 2, 0), rois]


def _rounded(x: Value) -> Value:
    return Round("half_away_from_zero")(x)


def _spread_points(x: Value, regions: Boxes, rows: int, columns: int) -> Value:
    """Points from edge to edge of regions given in fractions of `x`, or the middle if there is only one."""
    numbers = _bin_numbers(rows, columns, x.dtype)
    last_pixel, gaps = pair(numbers, [x.shape[3] - 1, x.shape[2] - 1]), pair(numbers, [columns - 1, rows - 1])
    spread = numbers * (regions.size() * last_pixel / at_least(gaps, 1)) + regions.low * last_pixel
    # The last point is placed on its own, so that rounding cannot push it over the edge.
    return where(
        equal(gaps, 0),
        (regions.low + regions.high) * 0.5 * last_pixel,
        where(equal(numbers, gaps), regions.high * last_pixel, spread),
    )


@op(since=2)
class ROIPooling(Op):
    pooled_h: int
    pooled_w: int
    spatial_scale: float
    method: Literal["max", "bilinear"] = "max"

    def expand(self, x: Value, rois: Value) -> Value:
        require(self.spatial_scale > 0, f"the spatial scale {self.spatial_scale} is not positive")
        images, corners = _listed_regions(x, rois)
        pooling: BinPooling
        if self.method == "bilinear":
            pooling = SampleBilinear("mean", margin=0)
            geometry = _single_points(_spread_points(x, Boxes.along(corners, 0), self.pooled_h, self.pooled_w))
        else:
            regions = Boxes.along(_rounded(corners * self.spatial_scale), 0)
            size, numbers = at_least(regions.size(pixel=1), 1), _bin_numbers(self.pooled_h, self.pooled_w, x.dtype)
            low, high = (self.edge(i, size, pair(size, [self.pooled_w, self.pooled_h])) for i in (numbers, numbers + 1))
            pooling, geometry = PoolWindows("max"), [regions.low + Floor()(low), regions.low + Ceiling()(high)]
        return item(_pooled(pooling, [_channels_last(x)], images, *geometry), 2, 0)

    def edge(self, number: Value, size: Value, bins: Value) -> Value:
        return number * size / bins


@op(INTERNAL)
class MaxRoiPool(ROIPooling):
    """ONNX's. As in Caffe, the size of a bin is rounded first, so that 7 bins over 57 pixels reach into a 58th."""

    def edge(self, number: Value, size: Value, bins: Value) -> Value:
        return number * (size / bins)


def _split_by_bin(x: Value, output_dim: int, side: int, groups: Dim) -> tuple[Value, Value]:
    """A position-sensitive map as one image for each group of channels and each bin, and the numbers of those."""
    require(min(output_dim, side) > 0, "output_dim and group_size must be positive")
    require_shape(x, [None, output_dim * side**2, None, None], "the feature map")
    images, _, height, width = x.shape
    parts = transpose(reshape(x, [images, groups, output_dim // groups, side**2, height * width]), [0, 1, 3, 4, 2])
    maps = reshape(parts, [images * groups * side**2, height, width, output_dim // groups])
    return maps, reshape(arange(groups * side**2), [groups, side, side])


def _whole_pixels(corners: Value, scale: float, shift: float = 0) -> tuple[Value, Value]:
    """The start and the size of regions whose corners name their first and last pixels."""
    low, high = Boxes.along(_rounded(corners), 0)
    regions = Boxes(Unfused()(low * scale) + shift, Unfused()((high + 1) * scale) + shift)
    return regions.low, at_least(regions.size(), _THINNEST)


@op(since=1)
class PSROIPooling(Op):
    output_dim: int
    spatial_scale: float
    group_size: int = 1
    mode: Literal["average", "bilinear"] = "average"
    spatial_bins_x: int = 1
    spatial_bins_y: int = 1

    def expand(self, x: Value, rois: Value) -> Value:
        return self._averaged(x, rois) if self.mode == "average" else self._interpolated(x, rois)

    def _averaged(self, x: Value, rois: Value) -> Value:
        side = self.group_size
        maps, parts = _split_by_bin(x, self.output_dim, side, 1)
        images, corners = _listed_regions(x, rois, parts)
        (start, size), numbers = _whole_pixels(corners, self.spatial_scale), _bin_numbers(side, side, x.dtype)
        low, high = (Unfused()(edge * (size / side)) + start for edge in (numbers, numbers + 1))
        return item(_pooled(PoolWindows("mean"), [maps], images, Floor()(low), Ceiling()(high)), 2, 0)

    def _interpolated(self, x: Value, rois: Value) -> Value:
        """Each spatial bin is resized from its own channels, and the results are averaged."""
        rows, columns = self.spatial_bins_y, self.spatial_bins_x
        numbers = reshape(_bin_numbers(rows, columns, x.dtype), [2, 1, rows * columns, 1, 1])
        require_shape(x, [None, self.output_dim * rows * columns, None, None], "the feature map")
        images, corners = _listed_regions(x, rois, along_axis(arange(rows * columns), 0, 3))
        regions = Boxes.along(Unfused()(corners * self.spatial_scale), 0)
        size = regions.size() / pair(numbers, [columns, rows])
        bins = Boxes(*(regions.low + Unfused()(edge * size) for edge in (numbers, numbers + 1)))
        points = _spread_points(x, bins, self.group_size, self.group_size)
        maps = _channels_last(reshape(x, [x.shape[0] * rows * columns, self.output_dim, *x.shape[2:]]))
        return mean(_pooled(SampleBilinear("mean", margin=0), [maps], images, *_single_points(points)), [2])


@op(since=1)
class DeformablePSROIPooling(Op):
    output_dim: int
    spatial_scale: float
    group_size: int = 1
    mode: Literal["bilinear_deformable"] = "bilinear_deformable"
    spatial_bins_x: int = 1
    spatial_bins_y: int = 1
    trans_std: float = 1
    part_size: int = 1

    def expand(self, x: Value, rois: Value, offsets: Value | None = None) -> Value:
        side, classes = self.group_size, self._classes(rois, offsets) if offsets else 1
        require(min(self.spatial_bins_x, self.spatial_bins_y) > 0, "the numbers of spatial bins must be positive")
        maps, parts = _split_by_bin(x, self.output_dim, side, classes)
        images, corners = _listed_regions(x, rois, parts)
        start, size = _whole_pixels(corners, self.spatial_scale, shift=-0.5)
        first = Unfused()(_bin_numbers(side, side, x.dtype) * (size / side)) + start
        if offsets:
            shifts = reshape(offsets, [rois.shape[0], classes, 2, self.part_size, self.part_size])
            part = arange(side) * self.part_size // side
            first += transpose(take(take(shifts, part, 3), part, 4), [2, 0, 1, 3, 4]) * self.trans_std * size
        counts = pair(size, [self.spatial_bins_x, self.spatial_bins_y])
        lattice = _upright_lattice(first, size / side / counts, counts)
        pooled = _pooled(SampleBilinear("mean_inside", margin=0.5), [maps], images, *lattice)
        return reshape(transpose(pooled, [0, 2, 1, 3, 4]), [rois.shape[0], self.output_dim, side, side])

    def _classes(self, rois: Value, offsets: Value) -> Dim:
        """The number of groups of channels that have their own offsets."""
        require_floats(rois, offsets)
        require(self.part_size > 0, "part_size must be positive")
        require_shape(rois, [None, 5], "the regions")
        require_shape(offsets, [rois.shape[0], None, self.part_size, self.part_size], "the offsets")
        classes = offsets.shape[1] // 2
        fits = dims.all_of(
            dims.equal(offsets.shape[1], 2 * classes),
            dims.equal(self.output_dim // dims.maximum(classes, 1) * classes, self.output_dim),
        )
        require(fits, f"{offsets} must hold x and y for a number of classes that divides {self.output_dim}")
        return classes
