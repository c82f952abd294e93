"""The operations of object detectors. They compute in f32, whatever their operands' types."""

from __future__ import annotations

from opsetc.graph import Value, constant, dims, require
from opsetc.importers.tflite.detection import Detector
from opsetc.importers.tflite.quantization import dequantized, round_away, stored
from opsetc.importers.tflite.tensors import Declaration
from opsetc.nnapi.translation import Call
from opsetc.relay_ops.core.arithmetic import Abs, Maximum, Minimum, NotEqual, at_least, equal, where
from opsetc.relay_ops.core.control_flow import repeat
from opsetc.relay_ops.core.conversion import cast, narrowed
from opsetc.relay_ops.core.movement import (
    along_axis,
    arange,
    broadcast_to,
    concat,
    full,
    item,
    move_axis,
    narrow,
    pad,
    split,
    stack,
    take,
    transpose,
)
from opsetc.relay_ops.core.reductions import reduce, require_all
from opsetc.relay_ops.core.scans import scan
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.transcendental import Exp
from opsetc.relay_ops.core.windows import channels_first, channels_last
from opsetc.relay_ops.declaration import require_shape
from opsetc.relay_ops.opset.detection.boxes import Boxes, pair
from opsetc.relay_ops.opset.detection.detections import ABSENT, Detections, list_of_true, run_selection
from opsetc.relay_ops.opset.detection.rois import MaxRoiPool, align_by_axis
from opsetc.relay_ops.opset.detection.suppression import Suppress
from opsetc.relay_ops.opset.sort import arg_extreme, top_k

HARD, LINEAR, GAUSSIAN = range(3)
_FARTHEST_PEAK = 1.5  # from the best cell of a heatmap


def _real(call: Call, name: str, *shape: dims.Dim | None) -> Value:
    require_shape(call[name], shape, f"the {name}")
    return dequantized(call.tensors[name])


def _feature_map(call: Call, name: str) -> Value:
    x = _real(call, name, *[None] * 4)
    return channels_last(x) if call.options["channels_first"] else x


def _outputs(call: Call, *results: Value) -> list[Value]:
    def stored_as(y: Value, output: Declaration) -> Value:
        if y.dtype != "float32":
            return cast(y, "int32")
        return stored(round_away(y / output.scale), output) if output.quantization else narrowed(y, output.dtype)

    return list(map(stored_as, results, call.outputs))


def _regions(call: Call, image_count: dims.Dim) -> tuple[Value, Value]:
    """The regions, and the image of each."""
    regions, images = _real(call, "regions", None, 4), call["batch_indices"]
    require_shape(images, regions.shape[:1], "the batch indices")
    require_all((images >= 0) & (images < image_count), "a batch index is out of range")
    require_all(Boxes.along(regions, 1).size() >= 0, "a region ends before it starts")
    return regions, images


def _moved(boxes: Boxes, deltas: Value, image_sizes: Value) -> Boxes:
    """`deltas` has 4 planes. `image_sizes` has a height and a width for each index of their first axis."""
    limits = unsqueeze(take(move_axis(image_sizes, 1, 0), [1, 0]), 2)
    shift, log_scale = split(deltas, 0, [2, 2])
    return boxes.decoded(shift, log_scale).clipped(limits)


def transform_boxes(call: Call) -> list[Value]:
    sizes = _real(call, "image_sizes", None, 2)
    regions, images = _regions(call, sizes.shape[0])
    deltas = _real(call, "deltas", regions.shape[0], None)
    planes = move_axis(reshape(deltas, [regions.shape[0], deltas.shape[1] // 4, 4]), 2, 0)
    moved = _moved(Boxes.along(unsqueeze(regions, 1), 2), planes, take(sizes, images))
    return _outputs(call, reshape(move_axis(moved.planes, 0, 2), deltas.shape))


def generate_proposals(call: Call) -> list[Value]:
    options, scores, deltas = call.options, _feature_map(call, "scores"), _feature_map(call, "deltas")
    batch, height, width, each = scores.shape
    require_shape(deltas, [batch, height, width, 4 * each], "the deltas")
    anchors, sizes = _real(call, "anchors", each, 4), _real(call, "image_sizes", batch, 2)
    count, cells = height * width * each, arange(height * width)
    x, y = cast(cells % width, "float32") * options["stride_w"], cast(cells // width, "float32") * options["stride_h"]
    placed = reshape(unsqueeze(stack([x, y, x, y], 1), 1) + anchors, [1, count, 4])
    boxes = _moved(Boxes.along(placed, 2), move_axis(reshape(deltas, [batch, count, 4]), 2, 0), sizes)
    is_large = reduce("min", boxes.size(), [0]) > options["min_size"]
    scores, planes = reshape(scores, [batch, count]), boxes.planes
    if options["most_before"] > 0:
        scores, places = top_k(scores, dims.minimum(options["most_before"], count))
        planes, is_large = move_axis(take(move_axis(planes, 0, 2), places, 1, 1), 2, 0), take(is_large, places, 1, 1)
    planes, scores = unsqueeze(planes, 2), unsqueeze(where(is_large, scores, ABSENT), 1)
    most = options["most_after"] if options["most_after"] > 0 else count
    found = Detections.of(*run_selection(Suppress(inclusive=True), planes, scores, most, ABSENT, options["overlap"]))
    return _outputs(call, found.scores, found.coordinates(planes), found.images)


def _overlaps(a: Boxes, b: Boxes) -> Value:
    def area(sides: Value) -> Value:
        return item(sides, 0, 0) * item(sides, 0, 1)

    common = area(at_least(Minimum()(a.high, b.high) - Maximum()(a.low, b.low), 0))
    return common / (area(a.size()) + area(b.size()) - common)


def _soft_suppressed(call: Call, planes: Value, scores: Value) -> Value:
    """The final scores of the boxes that are chosen. Each trip takes the best box of every class of every image."""
    options, positions = call.options, arange(scores.shape[2])
    require(options["kernel"] in (HARD, LINEAR, GAUSSIAN), "the kernel must be 0 (hard), 1 (linear) or 2 (Gaussian)")
    require(options["kernel"] != GAUSSIAN or options["sigma"] > 0, "sigma must be positive")

    def decay(overlaps: Value) -> Value:
        if options["kernel"] == GAUSSIAN:
            return Exp()(-overlaps * overlaps / options["sigma"])
        is_apart = overlaps < options["overlap"]
        return where(is_apart, 1, 1 - overlaps) if options["kernel"] == LINEAR else cast(is_apart, "float32")

    def any_left(waiting: Value) -> Value:
        return reduce("max", waiting, [0, 1, 2]) > ABSENT

    def step(_: Value, waiting: Value, chosen: Value) -> list[Value]:
        is_waiting, best = waiting > ABSENT, reduce("max", waiting, [2], keep_dims=True)
        first = reduce("min", where(is_waiting & equal(waiting, best), positions, positions.size), [2], keep_dims=True)
        is_best = equal(positions, first)
        box = reduce("sum", where(is_best, planes, 0), [3], keep_dims=True)
        lowered = waiting * decay(_overlaps(Boxes.along(planes, 0), Boxes.along(box, 0)))
        left = where(is_waiting & NotEqual()(positions, first) & (lowered >= options["soft_floor"]), lowered, ABSENT)
        return [any_left(left), left, where(is_best, waiting, chosen)]

    return repeat(max(options["most"], -1), [scores, full(scores.shape, ABSENT, "float32")], step, any_left(scores))[1]


def box_with_nms_limit(call: Call) -> list[Value]:
    scores, indices = _real(call, "scores", None, None), call["batch_indices"]
    count, classes = scores.shape
    require(classes > 0, f"the scores {scores} have no class")
    require_shape(indices, [count], "the batch indices")
    boxes = reshape(_real(call, "boxes", count, 4 * classes), [count, classes, 4])
    # An image is a run of equal indices. Class 0 is the background.
    is_first = NotEqual()(indices, pad(indices, [1], [-1])) | equal(arange(count), 0)
    firsts = list_of_true(is_first)
    is_own = equal(scan("sum", cast(is_first, "int64"), 0) - 1, along_axis(arange(firsts.size), 0, 3))
    scores = transpose(narrow(scores, 1, 1, classes - 1), [1, 0])
    planes = unsqueeze(transpose(narrow(boxes, 1, 1, classes - 1), [2, 1, 0]), 1)
    chosen = _soft_suppressed(call, planes, where(is_own & (scores > call.options["floor"]), scores, ABSENT))
    found = Detections.of(broadcast_to(arange(count), chosen.shape), chosen)
    found = found.best_of_each_image(call.options["most"]).by_class().by_image()
    labels = found.classes + 1
    rows = take(reshape(boxes, [count * classes, 4]), found.positions * classes + labels)
    return _outputs(call, found.scores, rows, labels, take(indices, found.positions))


def detection_postprocessing(call: Call) -> list[Value]:
    options, scores = call.options, _real(call, "scores", None, None, None)
    require(scores.shape[2] > 0, f"the scores {scores} have no class")
    names = ("is_regular", "most", "most_of_class", "classes_of_box", "floor", "overlap")
    scales = tuple(options[f"scale_{axis}"] for axis in "yxhw")
    detector = Detector(scales, **{name: options[name] for name in names}, inclusive=True)
    deltas, anchors = _real(call, "deltas", None, None, None), _real(call, "anchors", None, 4)
    found = detector(deltas, narrow(scores, 2, 1, scores.shape[2] - 1), anchors)
    each, rows = found.scores.shape[2], detector.most * (1 if detector.is_regular else detector.classes_of_box)
    boxes, labels, kept = found.listed(rows, each)
    counts = cast(found.counts, "int64") * each
    if options["counts_background"]:
        labels += cast(arange(rows) < unsqueeze(counts, 1), "int64")
    return _outputs(call, kept, boxes, labels, counts)


def _scaled_regions(call: Call) -> tuple[Value, Value, Value]:
    """The feature map with channels first, the regions in its pixels, and the image of each."""
    x, strides = _real(call, "x", *[None] * 4), [call.options[f"stride_{axis}"] for axis in "whwh"]
    require(all(stride > 0 for stride in strides), "the strides must be positive")
    regions, images = _regions(call, x.shape[0])
    return channels_first(x), regions * (1 / constant(strides, "float32")), images


def roi_align(call: Call) -> list[Value]:
    counts = (call.options[name] for name in ("height", "width", "samples_h", "samples_w"))
    return _outputs(call, channels_last(align_by_axis(*_scaled_regions(call), *counts)))


def roi_pooling(call: Call) -> list[Value]:
    x, regions, images = _scaled_regions(call)
    rows = concat([unsqueeze(cast(images, "float32"), 1), regions], 1)
    return _outputs(call, channels_last(MaxRoiPool(call.options["height"], call.options["width"], 1)(x, rows)))


def heatmap_max_keypoint(call: Call) -> list[Value]:
    """The peak of the quadratic through the best cell of each heatmap and its neighbours."""
    heatmaps = _feature_map(call, "heatmaps")
    count, side, width, points = heatmaps.shape
    require(dims.all_of(dims.equal(side, width), side >= 2), f"the heatmaps {heatmaps} must be squares of at least 2")
    boxes = Boxes.along(unsqueeze(_real(call, "boxes", count, 4), 1), 2)
    cells = move_axis(reshape(heatmaps, [count, side * side, points]), 1, 2)
    best = arg_extreme(cells, 2)
    column, row = best % side, best // side

    def near(right: int, down: int) -> Value:
        x, y = (side - 1 - Abs()(side - 1 - Abs()(at)) for at in (column + right, row + down))  # mirrored at the edges
        return take(cells, y * side + x, 2, 2)

    centre, slope = near(0, 0), stack([near(1, 0) - near(-1, 0), near(0, 1) - near(0, -1)]) * 0.5
    xx, yy = near(-1, 0) - centre * 2 + near(1, 0), near(0, -1) - centre * 2 + near(0, 1)
    xy = (near(1, 1) - near(-1, 1) - near(1, -1) + near(-1, -1)) * 0.25
    determinant, (gx, gy) = xx * yy - xy * xy, (item(slope, 0, axis) for axis in (0, 1))
    is_flat = Abs()(determinant) < (xx * yy + 1) * (1e-5 if call["heatmaps"].dtype == "float32" else 1e-3)
    shift = where(is_flat, 0, stack([xy * gy - yy * gx, xy * gx - xx * gy]) / determinant)
    shift *= _FARTHEST_PEAK / at_least(reduce("max", Abs()(shift), [0]), _FARTHEST_PEAK)
    dx, dy = (item(shift, 0, axis) for axis in (0, 1))
    scores = centre + gx * dx + gy * dy + (xx * dx * dx + yy * dy * dy) * 0.5 + xy * dx * dy
    fractions = (cast(stack([column, row]), "float32") + shift + 0.5) / pair(shift, [side, side])
    return _outputs(call, scores, move_axis(fractions * boxes.size() + boxes.low, 0, 2))
