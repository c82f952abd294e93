"""Compile one network for three ARM CPUs on any machine, and check each library against the interpreter.

On x86 the libraries run under qemu-user: `apt-get install qemu-user libc6-arm64-cross`.
"""

import tempfile
from pathlib import Path

import numpy as np

import opsetc
from opsetc import opset12 as ops
from opsetc.testing import assert_close

rng = np.random.default_rng(0)


def weights(*shape):
    return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("float32")


image = ops.parameter([1, 3, 32, 32], "f32", name="image")
x = ops.relu(ops.convolution(image, weights(32, 3, 3, 3), [2, 2], [1, 1], [1, 1], [1, 1]))
x = ops.relu(ops.convolution(x, weights(32, 32, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1]))
scores = ops.matmul(ops.reduce_mean(x, [2, 3]), weights(10, 32), False, True, name="scores")
model = opsetc.Model([scores], [image])

inputs = {"image": rng.standard_normal((1, 3, 32, 32), "float32")}
want = opsetc.interpret(model, inputs)

# Any 64-bit ARM CPU, a Raspberry Pi 5, and a Graviton 4.
for target in ("aarch64", "cortex-a76", "neoverse-v2"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.so")
        opsetc.compile(model, target, threads=4).save(path)  # net.so and net.h are all that the board needs
        module = opsetc.load(path)
        assert_close(module.run(inputs), want)
    print(f"{target}: needs {', '.join(module.description['features'])}, and agrees with the interpreter")
