"""Link two models into one C program with CMake, run it, and check what it prints. It needs cmake and a C compiler."""

import platform
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import opsetc

rng = np.random.default_rng(0)


def save_model(path, graph, *weight_shape):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(weight_shape, "float32") / 4, "w"))
    onnx.save(model, path)


ENCODER = """encoder (float[1, 3, 32, 32] image) => (float[1, 16] embedding) {
    maps = Conv(image, w)
    active = Relu(maps)
    embedding = ReduceMean <axes = [2, 3], keepdims = 0> (active)
}"""
CLASSIFIER = """classifier (float[1, 16] embedding) => (float[1, 10] scores) {
    logits = MatMul(embedding, w)
    scores = Softmax(logits)
}"""

# On x86, each library holds code for three instruction sets, and picks one when the program runs.
target = "x86-64-v2,x86-64-v3,x86-64-v4" if platform.machine() == "x86_64" else "host"
images = rng.standard_normal((3, 1, 3, 32, 32), "float32")

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    save_model(folder / "encoder.onnx", ENCODER, 16, 3, 3, 3)
    save_model(folder / "classifier.onnx", CLASSIFIER, 16, 10)

    project, command = Path(__file__).with_suffix(""), Path(sysconfig.get_path("scripts"), "opsetc")
    settings = [f"-DMODELS={folder}", f"-DOPSETC={command}", f"-DOPSETC_TARGET={target}"]
    subprocess.run(["cmake", "-S", project, "-B", folder / "build", *settings], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    printed = subprocess.run([folder / "build/classify"], input=images.tobytes(), stdout=subprocess.PIPE, check=True)

    for image, line in zip(images, printed.stdout.splitlines(), strict=True):
        embedding = opsetc.interpret(folder / "encoder.onnx", [image])
        want = opsetc.interpret(folder / "classifier.onnx", embedding)["scores"][0]
        got = np.array(line.split(), "float32")
        assert np.abs(got - want).max() <= 1e-4 * want.max() + 1e-5, f"the program printed {got}, not {want}"
        print(f"class {got.argmax()}, with a score of {got.max():.4f}, as the interpreter has it")
