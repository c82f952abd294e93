"""Tune one convolution for a few seconds, and compile it with the records that come of it."""

import tempfile
from pathlib import Path

import numpy as np

import opsetc
from opsetc import opset12 as ops

rng = np.random.default_rng(0)
image = ops.parameter([1, 64, 28, 28], "f32", name="image")
weights = rng.standard_normal((64, 64, 3, 3), "float32") / 24
features = ops.relu(ops.convolution(image, weights, [1, 1], [1, 1], [1, 1], [1, 1]), name="features")
model = opsetc.Model([features], [image])

with tempfile.TemporaryDirectory() as folder:
    records = Path(folder, "convolution.jsonl")
    # A real model deserves minutes. A run that is too short to choose leaves its trials for the next to carry on from.
    for minutes in (0.15, 1):
        report = opsetc.tune(model, minutes=minutes, records=records, threads=1)
        print(report.summary)
        if report.layers:
            break
    (layer,) = report.layers
    print(f"for {layer.workload}, it chose {layer.parameters}")

    # Records name shapes, so they serve any model that has such a layer. Commit the file beside your models.
    module = opsetc.compile(model, records=records, threads=1)
    assert module.tuned_workloads == (1, 1)

inputs = {"image": rng.standard_normal((1, 64, 28, 28), "float32")}
got, want = module.run(inputs)["features"], opsetc.interpret(model, inputs)["features"]
error = np.abs(got - want).max()
assert error <= 1e-4 * want.max() + 1e-5, f"the tuned library is off by {error}"
print(f"the tuned library agrees with the NumPy interpreter to {error:.0e}")
