"""NNAPI's operations for object detectors, with plain loops written from the API's definitions."""

import numpy as np

from support import noise
from support.nnapi_cases import Quantized

IMAGE_SIZES = np.float32([[20, 30], [24, 16]])


def boxes_of(rng, *shape):
    """In eighths of a pixel, so that they can be quantised."""
    low = rng.integers(0, 64, (*shape, 2))
    return (np.concatenate([low, low + rng.integers(16, 64, low.shape)], -1) / 8).astype("float32")


def moved(box, delta, image_size):
    size = box[2:] - box[:2]
    centre, half = box[:2] + size * (0.5 + delta[:2]), size * np.exp(delta[2:]) / 2
    return np.clip([centre - half, centre + half], 0, image_size[::-1]).ravel()


def overlap(a, b):
    common = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return common / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - common)


def suppressed(boxes, scores, floor, most, decay=lambda iou: iou < 0.3, soft_floor=1e-9):
    """(score, position) of the chosen boxes."""
    waiting, chosen = {i: score for i, score in enumerate(scores) if score > floor}, []
    while waiting and len(chosen) != most:
        best = max(waiting, key=waiting.get)
        chosen.append((waiting.pop(best), best))
        lowered = {i: score * decay(overlap(boxes[i], boxes[best])) for i, score in waiting.items()}
        waiting = {i: score for i, score in lowered.items() if score >= soft_floor}
    return chosen


def columns(rows, *dtypes):
    return [np.array(column, dtype) for column, dtype in zip(zip(*rows), dtypes, strict=True)]


def box_cases(add, seed=0):
    rng = np.random.default_rng(seed)
    regions, deltas, images = boxes_of(rng, 3), noise(3, 2, 4, seed=seed), np.int32([0, 1, 1])
    want = [[moved(box, delta, IMAGE_SIZES[n]) for delta in row] for box, row, n in zip(regions, deltas, images)]
    add("AXIS_ALIGNED_BBOX_TRANSFORM", [regions, deltas.reshape(3, 8), images, IMAGE_SIZES], np.reshape(want, (3, 8)))

    scores, boxes, images = rng.random((14, 3), "float32"), boxes_of(rng, 14, 3), np.repeat(np.int32([1, 4]), [8, 6])
    decays = [lambda iou: iou < 0.3, lambda iou: 1 if iou < 0.3 else 1 - iou, lambda iou: np.exp(-(iou**2) / 0.5)]
    for kernel, most in enumerate([-1, 4, 9]):
        rows = []
        for image in (1, 4):
            own, found = images == image, []
            for label in (1, 2):
                chosen = suppressed(boxes[own, label], scores[own, label], 0.2, most, decays[kernel], 0.15)
                found += [(score, boxes[own, label][i], label, image) for score, i in chosen]
            rows += sorted(sorted(found, key=lambda x: -x[0])[: most if most > 0 else None], key=lambda x: x[2])
        operands = [scores, boxes.reshape(14, 12), images, 0.2, most, kernel, 0.3, 0.5, 0.15]
        add("BOX_WITH_NMS_LIMIT", operands, *columns(rows, "float32", "float32", "int32", "int32"))

    scores, deltas, anchors, rows = rng.random((2, 2, 3, 2), "float32"), noise(2, 2, 3, 8) / 3, boxes_of(rng, 2), []
    for image, size in enumerate(IMAGE_SIZES):
        placed = [anchors[a] + np.tile([3 * j, 2 * i], 2) for i, j, a in np.ndindex(2, 3, 2)]
        boxes = np.array([moved(*pair, size) for pair in zip(placed, deltas[image].reshape(-1, 4))])
        own = scores[image].ravel()
        own = own * (own >= np.sort(own)[-9]) * (boxes[:, 2:] - boxes[:, :2] > 2).all(1)
        rows += [(score, boxes[i], image) for score, i in suppressed(boxes, own, 0, 4)]
    maps = [x.transpose(0, 3, 1, 2).copy() for x in (scores, deltas)]
    operands = [*maps, anchors, IMAGE_SIZES, 2.0, 3.0, 9, 4, 0.3, 2.0, True]
    add("GENERATE_PROPOSALS", operands, *columns(rows, "float32", "float32", "int32"))

    scores, deltas, anchors = rng.random((2, 9, 3), "float32"), noise(2, 9, 5), boxes_of(rng, 9) + 1
    centres = anchors[:, :2] + deltas[..., :2] / [10, 8] * anchors[:, 2:]
    halves = anchors[:, 2:] * np.exp(deltas[..., 2:4] / [5, 4]) / 2
    for is_regular in (False, True):
        rows, counts, length = [], [], 5 if is_regular else 10
        for own, boxes in zip(scores, np.concatenate([centres - halves, centres + halves], -1)):
            if is_regular:
                found = [(x, boxes[i], c) for c in (1, 2) for x, i in suppressed(boxes, own[:, c], 0.6, 3)]
                found = sorted(found, key=lambda x: -x[0])[:5]
            else:
                chosen = suppressed(boxes, own[:, 1:].max(1), 0.6, 5)
                found = [(own[i, c + 1], boxes[i], c) for _, i in chosen for c in np.argsort(-own[i, 1:])]
            rows += found + [(0, np.zeros(4), 0)] * (length - len(found))
            counts.append(len(found))
        wanted = [x.reshape(2, length, *x.shape[1:]) for x in columns(rows, "float32", "float32", "int32")]
        operands = [scores, deltas, anchors, 10.0, 8.0, 5.0, 4.0, is_regular, 5, 2, 3, 0.6, 0.3, is_regular]
        add("DETECTION_POSTPROCESSING", operands, *wanted, np.int32(counts))


def region_cases(add, seed=0):
    rng = np.random.default_rng(seed)
    x, regions = Quantized.of(noise(2, 8, 4, 3, seed=seed), 0.03, 120), boxes_of(rng, 3)
    images, aligned, pooled = np.int32([0, 1, 1]), np.zeros((3, 2, 3, 3)), np.zeros((3, 2, 3, 3))
    for (n, box), (i, j) in ((a, b) for a in enumerate(regions / [4, 2, 4, 2]) for b in np.ndindex(2, 3)):
        step = np.maximum(box[2:] - box[:2], 1) / [3, 2]
        weights = []
        for axis, (place, count, size) in enumerate([(j, int(np.ceil(step[0])), 4), (i, 3, 8)]):
            at = np.minimum(box[axis] + step[axis] * (place + (np.arange(count) + 0.5) / count), size - 1)
            weights.append((1 - np.abs(np.arange(size) - at[:, None])).clip(0).mean(0))
        aligned[n, i, j] = np.einsum("w,h,hwc->c", *weights, x.real[images[n]])
        low, high = np.floor(box.reshape(2, 2) + 0.5).astype(int)
        first, end = low + (high - low + 1) * [j, i] // [3, 2], low - (high - low + 1) * [-j - 1, -i - 1] // [3, 2]
        window = x.real[images[n], first[1] : end[1], first[0] : end[0]]
        pooled[n, i, j] = window.max((0, 1)) if window.size else 0
    eighths = Quantized((regions * 8).astype("uint16"), 0.125, 0)
    add("ROI_ALIGN", [x.real, regions, images, 2, 3, 2.0, 4.0, 3, 0, False], aligned)
    add("ROI_ALIGN", [x, eighths, images, 2, 3, 2.0, 4.0, 3, 0, False], Quantized.of(aligned, 0.02, 100))
    planes = x.real.transpose(0, 3, 1, 2).copy()
    add("ROI_POOLING", [planes, regions, images, 2, 3, 2.0, 4.0, True], pooled.transpose(0, 3, 1, 2))

    # The peak of a quadratic is found exactly, and that of a flat map is its first cell.
    peaks, (rows, cells) = rng.uniform(1, 3, (3, 2, 2)), np.mgrid[:5, :5]
    dx, dy = cells[..., None] - peaks[:, None, None, :, 0], rows[..., None] - peaks[:, None, None, :, 1]
    heatmaps = (2 - dx**2 - 0.5 * dy**2 - 0.2 * dx * dy).astype("float32")
    heatmaps[2], peaks[2] = 2, 0
    points = regions[:, None, :2] + (peaks + 0.5) / 5 * (regions[:, 2:] - regions[:, :2])[:, None]
    add("HEATMAP_MAX_KEYPOINT", [heatmaps, regions, False], np.full((3, 2), 2.0), points)


CASES = [box_cases, region_cases]
