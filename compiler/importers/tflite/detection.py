"""The last step of an SSD detector: decoding boxes against their anchors, and choosing among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from opsetc.graph import Dim, Value, constant, dims, require
from opsetc.importers.tflite.custom_options import Flexbuffer
from opsetc.importers.tflite.operator import Operator, converts
from opsetc.importers.tflite.quantization import dequantized
from opsetc.importers.tflite.tensors import Tensor
from opsetc.relay_ops.core.arithmetic import where
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.movement import broadcast_to, move_axis, narrow, split, take
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.shapes import reshape, unsqueeze
from opsetc.relay_ops.core.transcendental import Exp
from opsetc.relay_ops.declaration import require_rank, require_shape
from opsetc.relay_ops.opset.detection.boxes import Boxes
from opsetc.relay_ops.opset.detection.detections import ABSENT, fit_rows, just_below, run_selection
from opsetc.relay_ops.opset.detection.suppression import Suppress
from opsetc.relay_ops.opset.sort import top_k


class Found(NamedTuple):
    """For each image, its best boxes, each with its best classes. Zeros follow them."""

    boxes: Value  # [images, boxes, classes, 4]
    classes: Value
    scores: Value
    counts: Value  # of boxes

    def listed(self, rows: Dim, stride: Dim) -> list[Value]:
        """The boxes, classes and scores as `rows` entries for each image, of which each box takes `stride`."""
        padded = (fit_rows(x, stride, axis=2) for x in self[:3])
        return [fit_rows(reshape(x, [x.shape[0], x.shape[1] * stride, *x.shape[3:]]), rows, axis=1) for x in padded]


@dataclass(frozen=True)
class Detector:
    scales: tuple[float, ...]  # of y, x, height and width
    is_regular: bool  # each class is suppressed by itself; otherwise a box competes once, with its best score
    most: int
    most_of_class: int
    classes_of_box: int
    floor: float  # only higher scores take part
    overlap: float
    inclusive: bool  # an overlap that equals the threshold suppresses too

    def __call__(self, deltas: Value, scores: Value, anchors: Value) -> Found:
        """`scores` are [images, anchors, classes], without the background."""
        require_shape(anchors, [scores.shape[1], 4], "the anchors")
        require_shape(deltas, [*scores.shape[:2], None], "the box encodings")
        require(deltas.shape[2] >= 4, f"the box encodings {deltas} have fewer than 4 numbers each")
        require(scores.shape[2] > 0, "there is no class beside the background")
        require(all(scale > 0 for scale in self.scales), f"the scales {self.scales} must be positive")
        each = self.most_of_class if self.is_regular else self.classes_of_box
        require(min(self.most, each) > 0, "the limits on the numbers of detections must be positive")
        planes = self._decoded(reshape(deltas, [*scores.shape[:2], deltas.shape[2]]), anchors)
        choose = self._by_class if self.is_regular else self._by_box
        positions, classes, kept, is_found = choose(unsqueeze(planes, 2), scores)
        boxes = broadcast_to(unsqueeze(take(move_axis(planes, 0, 2), positions, 1, 1), 2), [*kept.shape, 4])
        return Found(
            where(unsqueeze(is_found, 2, 3), boxes, 0),
            where(unsqueeze(is_found, 2), classes, 0),
            where(unsqueeze(is_found, 2), kept, 0),
            reduce("sum", cast(is_found, "int32"), [1]),
        )

    def _decoded(self, deltas: Value, anchors: Value) -> Value:
        """[4, images, anchors]"""
        steps = narrow(deltas, 2, 0, 4) / constant(self.scales, "float32")
        shift, log_scale = split(move_axis(steps, 2, 0), 0, [2, 2])
        centre, size = split(unsqueeze(move_axis(anchors, 1, 0), 1), 0, [2, 2])
        return Boxes.around(shift * size + centre, Exp()(log_scale) * size).planes

    def _suppressed(self, boxes: Value, scores: Value, limit: int) -> list[Value]:
        selection = Suppress(inclusive=self.inclusive)
        results = run_selection(selection, boxes, move_axis(scores, 2, 1), limit, self.floor, self.overlap)
        return [reshape(x, [x.shape[0], x.shape[1] * x.shape[2]]) for x in results]

    def _by_class(self, boxes: Value, scores: Value) -> list[Value]:
        limit = min(self.most_of_class, self.most)
        positions, kept = self._suppressed(boxes, scores, limit)
        best, places = top_k(kept, dims.minimum(self.most, kept.shape[1]))
        classes = places // dims.clamp(scores.shape[1], 1, limit)
        return [take(positions, places, 1, 1), unsqueeze(classes, 2), unsqueeze(best, 2), best > ABSENT]

    def _by_box(self, boxes: Value, scores: Value) -> list[Value]:
        positions, kept = self._suppressed(boxes, reduce("max", scores, [2], keep_dims=True), self.most)
        best, classes = top_k(take(scores, positions, 1, 1), dims.minimum(self.classes_of_box, scores.shape[2]))
        return [positions, classes, best, kept > ABSENT]


@converts("CUSTOM TFLite_Detection_PostProcess")
def detection_postprocess(op: Operator, deltas: Tensor, scores: Tensor, anchors: Tensor) -> list[Value]:
    options = Flexbuffer(op)
    detector = Detector(
        scales=tuple(options.real(f"{axis}_scale") for axis in "yxhw"),
        is_regular=bool(options.integer("use_regular_nms", 0)),
        most=options.integer("max_detections"),
        most_of_class=options.integer("detections_per_class", 100),
        classes_of_box=options.integer("max_classes_per_detection"),
        floor=just_below(options.real("nms_score_threshold"), "float32"),
        overlap=options.real("nms_iou_threshold"),
        inclusive=False,
    )
    require(0 < detector.overlap <= 1, f"the IoU threshold {detector.overlap} must be above 0 and at most 1")
    require(detector.classes_of_box > 0, "max_classes_per_detection must be positive")
    require_rank(scores, 3, "the scores")
    count = options.integer("num_classes")
    background = scores.shape[2] - count
    require(dims.all_of(background >= 0, background <= 1), f"the scores {scores} do not fit {count} classes")
    found = detector(dequantized(deltas), narrow(dequantized(scores), 2, background, count), dequantized(anchors))
    lists = found.listed(detector.most * detector.classes_of_box, 1 if detector.is_regular else detector.classes_of_box)
    return [cast(x, "float32") for x in (*lists, found.counts)]
