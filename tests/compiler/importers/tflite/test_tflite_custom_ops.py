"""Custom ops: against LiteRT where it has them, and otherwise against NumPy written from MediaPipe's kernels."""

import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

import opsetc
from support import SHARED, assert_close, check_case, needs_shared, noise
from support.litert_oracle import Net, Spec

SAME, VALID = 1, 2


def packed(*fields):
    return struct.pack(f"<{len(fields)}i", *fields)


def detector(net, seed=0, quantized=False, anchors=40, **options):
    rng = np.random.default_rng(seed)
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3} | options
    options = {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3, "detections_per_class": 3} | options
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    # Few levels make ties, and scores that equal the threshold.
    levels = {(1, anchors, 6): (0.125, 16), (1, anchors, 4): (1 / 32, 0), (anchors, 4): (1 / 64, 0)}
    inputs = []
    for shape, (scale, zero_point) in levels.items():
        codes = rng.integers(1, 32, shape, "uint8")
        if shape[-1] == 4 and options["max_classes_per_detection"] > 1:  # LiteRT's order of tied classes is arbitrary
            codes = codes // 4 * 4 + np.uint8([0, 1, 2, 3])
        real = (codes.astype("float32") - zero_point) * np.float32(scale)
        inputs.append(net.input(codes, (scale, zero_point)) if quantized else net.input(real))
    return net.op("CUSTOM", inputs, [Spec()] * 4, custom="TFLite_Detection_PostProcess", **options)


def test_detection_postprocess(tmp_path):
    net = Net()
    detector(net)
    detector(net, 1, quantized=True, max_classes_per_detection=2, num_classes=4)
    detector(net, 2, use_regular_nms=True, max_detections=12)
    net.check(tmp_path)


@pytest.mark.parametrize("seed", range(12))
def test_detection_postprocess_with_any_settings(seed, tmp_path):
    net, rng = Net(), np.random.default_rng(seed)
    is_regular, each = bool(seed % 2), 1 + seed % 4 // 2
    options = {"use_regular_nms": is_regular, "max_classes_per_detection": 1 if is_regular else each}
    options |= {"nms_score_threshold": float(rng.choice([0, 0.75, 0.9375, 2])), "num_classes": int(rng.integers(3, 5))}
    detector(net, seed, seed % 3 == 0, int(rng.choice([1, 3, 90])), max_detections=int(rng.integers(1, 20)), **options)
    (want,), got = net.expected(), list(opsetc.interpret(net.save(tmp_path), net.feeds).values())
    rows = int(want[3][0]) * options["max_classes_per_detection"]
    for expected in want[:3]:
        expected[:, rows:] = 0  # in its fast mode, LiteRT leaves these as they were
    for array, expected in zip(got, want, strict=True):
        assert_close(array, expected)


@needs_shared
@pytest.mark.parametrize("name", ["detection_postprocess_fast", "transpose_bias_2x2"])
def test_reported_cases(name, opsetc_compile):
    check_case(SHARED / f"cases/failing/{name}.tflite", opsetc_compile)


def test_transposed_convolution_with_a_bias(tmp_path):
    net = Net(kernels=OpResolverType.AUTO)  # only XNNPACK has it
    x = net.input(noise(1, 4, 5, 3))
    for padding, kernel, strides, size in [
        (SAME, (2, 2), (2, 2), (8, 10)),
        (SAME, (4, 3), (2, 1), (8, 5)),
        (SAME, (3, 3), (2, 2), (8, 10)),
        (VALID, (3, 4), (2, 3), (9, 16)),
    ]:
        operands = [x, net.constant(noise(2, *kernel, 3)), net.constant(noise(2))]
        raw = packed(padding, *strides[::-1])
        net.op("CUSTOM", operands, Spec(shape=(1, *size, 2)), custom="Convolution2DTransposeBias", raw=raw)
    net.check(tmp_path)


def check(net, folder, *wanted):
    path, wanted = net.save(folder), [np.float32(x) for x in wanted]
    net.compare(opsetc.interpret(path, net.feeds), wanted)
    net.compare(opsetc.compile(path).run(net.feeds), wanted)


def test_pooling_with_positions_and_its_inverse(tmp_path):
    net, x = Net(), np.round(noise(2, 5, 6, 3))
    raw = packed(SAME, 3, 2, 3, 2, 0)
    pooled = net.op("CUSTOM", [net.input(x)], [Spec()] * 2, custom="MaxPoolingWithArgmax2D", raw=raw)
    net.op("CUSTOM", pooled, Spec(), custom="MaxUnpooling2D", raw=raw)
    padded = np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)], constant_values=-np.inf)
    windows = padded.reshape(2, 3, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 3, 2, 3, 6)
    spread = np.zeros_like(padded)
    for (n, i, j, c), tap in np.ndenumerate(windows.argmax(-1)):
        spread[n, 2 * i + tap // 3, 3 * j + tap % 3, c] = windows[n, i, j, c, tap]
    check(net, tmp_path, windows.max(-1), windows.argmax(-1) + 0.1, spread)


def sample(image, x, y):
    """A bilinear sample, with zeros round the image."""
    rows, columns = (np.maximum(1 - np.abs(np.arange(size) - at), 0) for size, at in zip(image.shape, (y, x)))
    return np.einsum("h,w,hwc->c", rows, columns, image)


def test_resampler_and_batch_norm(tmp_path):
    net, image, points = Net(), noise(2, 4, 5, 3), noise(2, 4, 5, 2, seed=1) * 3 + 1
    points[0, 0, :3, 0] = np.nan, np.inf, 1e30
    x, (scale, offset, mean, variance) = net.input(image), noise(4, 3, seed=2)
    net.op("CUSTOM", [x, net.input(points)], Spec(), custom="Resampler")
    net.op("CUSTOM", [x, *map(net.constant, (scale, offset, mean, variance))], [Spec()] * 6, custom="FusedBatchNormV3")
    far = np.nan_to_num(points, nan=99, posinf=99)
    samples = np.reshape([sample(image[n], *far[n, i, j]) for n, i, j in np.ndindex(2, 4, 5)], image.shape)
    rows = image.reshape(-1, 3)
    y = (image - rows.mean(0)) / np.sqrt(rows.var(0) + 0.001) * scale + offset
    running = 0.999 * mean + 0.001 * rows.mean(0), 0.999 * variance + 0.001 * rows.var(0, ddof=1)
    check(net, tmp_path, samples, y, *running, rows.mean(0), rows.var(0), [0])


def test_a_crop_round_landmarks(tmp_path):
    net, image, landmarks = Net(), noise(1, 9, 8, 2), noise(1, 7, 3, seed=1) * 2 + 4
    size, points = {"output_height": 4, "output_width": 5, "version": 2}, net.input(landmarks)
    options = {"left_rotation_idx": 1, "right_rotation_idx": 4, "subset_idxs": [0, 2, 6], "scale_x": 1.5} | size
    options |= {"scale_y": 2.0, "target_rotation_radians": 0.25}
    matrix = net.op("CUSTOM", [points], Spec(), custom="Landmarks2TransformMatrix", **options)
    net.op("CUSTOM", [net.input(image), matrix], Spec(), custom="TransformTensorBilinear", **size)
    net.op("CUSTOM", [points, matrix], Spec(), custom="TransformLandmarks", version=2)

    plane = landmarks[0, :, 0] + 1j * landmarks[0, :, 1].astype("float64")
    turn = np.exp(1j * (0.25 - np.angle(plane[4] - plane[1])))
    xs, ys = (plane[[0, 2, 6]] * turn).real, (plane[[0, 2, 6]] * turn).imag

    def place(x, y):
        across = (x / 5 - 0.5) * 1.5 * np.ptp(xs) + (xs.min() + xs.max()) / 2
        z = (across + 1j * ((y / 4 - 0.5) * 2 * np.ptp(ys) + (ys.min() + ys.max()) / 2)) / turn
        return np.array([z.real, z.imag])

    want = np.eye(4)
    want[:2, [0, 1, 3]] = np.transpose([place(1, 0) - place(0, 0), place(0, 1) - place(0, 0), place(0, 0)])
    centres = [place(j + 0.5, i + 0.5) - 0.5 for i, j in np.ndindex(4, 5)]
    crop = [sample(image[0], x, y) * (0 <= x <= 7 and 0 <= y <= 8) for x, y in centres]
    assert 0 < np.count_nonzero(crop) < 40
    moved = [[*place(x, y), z] for x, y, z in landmarks[0]]
    check(net, tmp_path, want[None], np.reshape(crop, (1, 4, 5, 2)), [moved])


@pytest.mark.parametrize(
    ("custom", "options", "message"),
    [
        ("TransformTensorBilinear", {"version": 1}, "version 1 of this op is not supported"),
        ("TransformTensorBilinear", {"version": 2}, "the option 'output_height' is missing"),
        ("TransformTensorBilinear", {"version": 2, "raw": b"\xff" * 9}, "the option 'output_height' is damaged"),
        ("MaxUnpooling2D", {"raw": packed(1, 2)}, "its options have 8 bytes"),
        ("MaxUnpooling2D", {"raw": packed(1, 1, 1, 2, 2, 0)}, "strides other than"),
    ],
)
def test_bad_options_are_named(custom, options, message, tmp_path):
    net = Net()
    net.op("CUSTOM", [net.input(noise(1, 1, 4, 4))] * 2, Spec(), custom=custom, **options)
    with pytest.raises(opsetc.ModelError, match=f"{custom}.*{message}"):
        opsetc.read(net.save(tmp_path))
