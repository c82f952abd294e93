"""Time models that take pixels against the same models on floats that are ready.

    python benchmarks/pixels.py make FOLDER [MODEL.onnx ...]
    python benchmarks/pixels.py time FOLDER --threads 1

Beside the given models, whose first input must be an image of a fixed size, there are some usual first layers alone.
"""

import argparse
from pathlib import Path

import numpy as np
import runners
import tables

import opsetc
from opsetc import opset13 as ops
from opsetc.runtime.signature import sample_inputs

COLOURS = ("rgb", "bgr", "grey", "nv12")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# (size, outputs, kernel, stride, padding, whether the model's input has its channels last)
LAYERS = [(224, 64, 7, 2, 3, False), (640, 16, 3, 2, 1, False), (224, 32, 3, 2, 1, True), (224, 192, 16, 16, 0, False)]


def first_layer(size, outputs, kernel, stride, padding, is_last):
    x = ops.parameter([1, size, size, 3] if is_last else [1, 3, size, size], "f32", name="image")
    weights = np.random.default_rng(0).standard_normal([outputs, 3, kernel, kernel], "float32")
    planes = ops.transpose(x, [0, 3, 1, 2]) if is_last else x
    y = ops.convolution(planes, weights, [stride] * 2, [padding] * 2, [padding] * 2, [1, 1])
    title = f"{kernel}x{kernel} by {stride} to {outputs}, {size} pixels, {'NHWC' if is_last else 'NCHW'}"
    return title, opsetc.Model([ops.transpose(ops.relu(y), [0, 2, 3, 1])], [x])


def make(folder, paths):
    for title, model in [*(first_layer(*x) for x in LAYERS), *((path.stem, opsetc.read(path)) for path in paths)]:
        (folder / title).mkdir(parents=True, exist_ok=True)
        opsetc.compile(model).save(folder / title / "floats.so")
        for colours in COLOURS:
            changed = opsetc.with_pixels(model, model.input_names[0], MEAN, STD, colours)
            opsetc.compile(changed).save(folder / title / f"{colours}.so")


def measure(folder, threads):
    def call(kind):
        module = opsetc.load(folder / f"{kind}.so", threads)
        inputs = sample_inputs(module.inputs)
        out = module.run(inputs)
        return lambda: module.run(inputs, out)

    seconds = runners.take_turns({kind: call(kind) for kind in ("floats", *COLOURS)}, 5, 0.02)
    shares = {colours: f"{seconds[colours] / seconds['floats']:.2f}" for colours in COLOURS}
    return {"Model": folder.name, "Floats ms": f"{1e3 * seconds['floats']:.3g}", **shares}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["make", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.action == "make":
        return make(arguments.folder, arguments.models)
    rows = [measure(folder, arguments.threads) for folder in sorted(arguments.folder.iterdir())]
    tables.print_table("The time on pixels over that on floats", rows)


if __name__ == "__main__":
    main()
