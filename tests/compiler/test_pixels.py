"""`with_pixels`, against ONNX Runtime on images that NumPy has normalised."""

import sys

import numpy as np
import onnx
import pytest

import opsetc
from opsetc import cli
from support import assert_close, noise
from support.onnx_oracle import parse, run_onnxruntime

MEAN, STD = (0.485, 0.456, 0.906), (0.229, 0.524, 0.125)


def network(shape, layout="nchw", channels=3, dtype="float", pads=1):
    first = "Identity" if layout == "nchw" else "Transpose <perm = [0, 3, 1, 2]>"
    text = f"""net ({dtype}[n] gain, {dtype}[{shape}] image) => ({dtype}[?, ?, ?, ?] y, {dtype}[n] z) {{
        planes = {first} (image)
        y = Conv <pads = [{pads}, {pads}, {2 * pads}, 0], strides = [2, 1]> (planes, w)
        z = Neg(gain)
    }}"""
    return parse(text, w=noise(5, channels, 3, 3, dtype={"float": "float32"}.get(dtype, dtype)))


def frame_and_rgb(colours, batch, height, width):
    rng = np.random.default_rng(height)
    if colours != "nv12":
        frame = rng.integers(0, 256, (batch, height, width, 1 if colours == "grey" else 3), "uint8")
        return frame, frame[..., ::-1] if colours == "bgr" else frame
    frame = rng.integers(0, 256, (batch, height * 3 // 2, width, 1), "uint8")
    chroma = frame[:, height:].reshape(batch, height // 2, width // 2, 2).repeat(2, 1).repeat(2, 2)
    yuv = np.concatenate([frame[:, :height], chroma], -1).astype("int64") - [16, 128, 128]
    thousandths = yuv @ np.array([[1164, 1164, 1164], [0, -391, 2018], [1596, -813, 0]])
    is_tie = (thousandths % 1000 == 500).any(-1)  # f32 may round these either way, so make them white
    frame[:, :height][is_tie], thousandths[is_tie] = 255, (thousandths + 1164 * (239 - yuv[..., :1]))[is_tie]
    return frame, np.clip((thousandths + 500) // 1000, 0, 255)


def expected(proto, rgb, layout="nchw", mean=MEAN, std=STD, dtype="float32"):
    image = ((rgb / 255 - mean) / std).astype(dtype)
    return run_onnxruntime(proto, [np.ones(len(rgb), dtype), np.moveaxis(image, 3, 1) if layout == "nchw" else image])


@pytest.mark.parametrize("colours", ["rgb", "bgr", "grey", "nv12"])
@pytest.mark.parametrize(("shape", "layout"), [("2, 3, 6, 38", "nchw"), ("n, h, w, c", "nhwc")])
def test_the_model_gets_normalised_rgb_and_zero_padding(shape, layout, colours):
    proto = network(shape, layout)
    model = opsetc.with_pixels(proto, "image", mean=MEAN, std=STD, colours=colours)
    module = opsetc.compile(model)
    for sizes in [(2, 6, 38), (1, 4, 2)][: 1 + (layout == "nhwc")]:
        frame, rgb = frame_and_rgb(colours, *sizes)
        feeds, want = {"image": frame, "gain": np.ones(len(frame), "float32")}, expected(proto, rgb, layout)
        assert_close(list(module.run(feeds).values()), want)
        assert_close(list(opsetc.interpret(model, feeds).values()), want)


@pytest.mark.parametrize("colours", ["rgb", "bgr", "grey"])
def test_the_conversion_adds_no_kernel(colours):
    proto = network("1, 3, 32, 32")
    models = proto, opsetc.with_pixels(proto, "image", MEAN, STD, colours)
    floats, pixels = (len(opsetc.compile(x).description["kernels"]) for x in models)
    assert pixels <= floats


@pytest.mark.parametrize(
    ("shape", "layout", "channels", "dtype", "frame"),
    [
        ("1, 3, 3, 3", "nchw", 3, "float", (1, 3, 3, 1)),
        ("1, 3, 3, 3", "nhwc", 3, "float", (1, 3, 3, 1)),
        ("n, c, h, w", "nchw", 1, "float", ("n", "h", "w", 1)),
        ("n, 3, 8, 1", "nhwc", 1, "float", ("n", 3, 8, 1)),
        ("n, 3, 4, 8", "nchw", 3, "float16", ("n", 4, 8, 1)),
    ],
)
def test_the_layout_and_the_channels_are_found(shape, layout, channels, dtype, frame):
    proto, dtype = network(shape, layout, channels, dtype), {"float": "float32"}.get(dtype, dtype)
    model = opsetc.with_pixels(proto, "image", 0.5, 0.25, "grey")
    assert (model.inputs[1].shape, model.inputs[1].dtype) == (frame, "uint8")
    pixels, grey = frame_and_rgb("grey", *(n if isinstance(n, int) else 4 for n in frame[:3]))
    want = expected(proto, grey.repeat(channels, 3), layout, 0.5, 0.25, dtype)
    assert_close(list(opsetc.interpret(model, [np.ones(len(grey), dtype), pixels]).values()), want)


def test_a_layout_that_nothing_shows_must_be_given():
    proto = parse("net (float[1, 3, 2, 3] x) => (float[1, 3, 2, 3] y) { y = Neg(x) }")
    with pytest.raises(opsetc.ModelError, match="give `layout`"):
        opsetc.with_pixels(proto, "x")
    frame, _ = frame_and_rgb("rgb", 1, 2, 3)
    got = opsetc.interpret(opsetc.with_pixels(proto, "x", layout="nchw"), [frame])["y"]
    assert_close(got, np.float32(np.moveaxis(frame, 3, 1) / -255))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("1, 3, 8, 8", {"name": "picture"}, "no input 'picture'"),
        ("1, 3, 8, 8", {"name": "gain"}, "4 axes of floats"),
        ("1, 3, 8, 8", {"colours": "rgba"}, "'rgb' or 'bgr'"),
        ("1, 3, 8, 8", {"mean": (1, 2)}, "one number or three"),
        ("1, 3, 8, 8", {"mean": np.nan}, "finite"),
        ("1, 3, 8, 8", {"std": (1, 0, 1)}, "must not be 0"),
        ("1, 3, 8, 8", {"layout": "nhwc"}, "channels on axis 3"),
        ("1, 3, 7, 8", {"colours": "nv12"}, "even height"),
        ("1, 1, 8, 8", {}, "must be 'grey'"),
        ("1, 4, 8, 8", {}, "1 or 3 channels"),
    ],
)
def test_what_does_not_fit_is_refused(shape, options, message):
    with pytest.raises(opsetc.ModelError, match=message):
        opsetc.with_pixels(network(shape, channels=int(shape[3])), **{"name": "image", **options})


def test_a_frame_of_the_wrong_height_for_nv12_is_refused():
    module = opsetc.compile(opsetc.with_pixels(network("n, 3, h, w"), "image", colours="nv12"))
    with pytest.raises(opsetc.InputError):
        module.run([np.ones(1, "float32"), np.zeros((1, 7, 4, 1), "uint8")])


def test_the_commands(tmp_path, monkeypatch):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["opsetc", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    monkeypatch.chdir(tmp_path)
    onnx.save(proto := network("n, 3, 6, 8", pads=0), "net.onnx")
    flags = ["--pixels", "image", "--mean", ",".join(map(str, MEAN)), "--std", "0.5", "--colours", "bgr"]
    assert command("compile", "net.onnx", *flags) == command("convert", "net.onnx", *flags) == 0
    frame, rgb = frame_and_rgb("bgr", 2, 6, 8)
    feeds, want = [np.ones(2, "float32"), frame], expected(proto, rgb, std=0.5)
    assert_close(list(opsetc.load("net.so").run(feeds).values()), want)
    assert_close(list(opsetc.interpret("net.xml", feeds).values()), want)
    assert command("verify", "net.onnx", "--library", "net.so", *flags) == 0
    assert command("compile", "net.onnx", *flags[2:]) == command("compile", "net.onnx", *flags[:3], "half") == 2


@pytest.mark.parametrize("colours", ["bgr", "nv12"])
def test_a_model_for_one_frame_takes_a_batch(colours):
    model = opsetc.with_pixels(network("1, 3, 6, 8"), "image", MEAN, STD, colours)
    frame, rgb = frame_and_rgb(colours, 3, 6, 8)
    got = opsetc.interpret(opsetc.read(model, {"image": frame.shape}), [np.ones(3, "float32"), frame])
    assert_close(list(got.values()), expected(network("n, 3, 6, 8"), rgb))
