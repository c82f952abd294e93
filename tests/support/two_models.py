"""Two models, and the check of the C program that links them both."""

import shutil
import subprocess

import numpy as np

import opsetc
from opsetc.relay_ops.activations import Relu
from opsetc.relay_ops.core.arithmetic import Power
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import C_SOURCES, assert_close, model_of, noise

WEIGHTS, IMAGES = noise(96, 80), noise(4, 40, 96)
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
# Optimised and stripped as libraries are, or zig would build the system's C runtime again: over a minute for Windows.
PROGRAM = ["-std=c99", *STRICT, "-O2", "-s", "two_models.c"]
ARCHIVES = ["layer.a", "halves.a"]


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout


def save_two_models(folder, target, names=ARCHIVES, system=None):
    """The second needs the C library's maths, and on x86-64-v2 the helpers for f16."""
    layer = model_of(lambda x: Relu()(MatMul()(x, WEIGHTS)), IMAGES[0])
    halves = model_of(lambda x: cast(Power()(cast(x, "float64"), np.float64(0.75)), "float16") + 1, IMAGES[0] @ WEIGHTS)
    for name, model in zip(names, (layer, halves)):
        opsetc.compile(model, target, system=system).save(folder / name)
    shutil.copy(C_SOURCES / "two_models.c", folder)
    return folder


def check_two_models(*command):
    got = np.frombuffer(output_of(*command, input=IMAGES.tobytes()), "float16").reshape(4, 40, 80)
    assert_close(got, (np.maximum(IMAGES @ WEIGHTS, 0) ** 0.75 + 1).astype("float16"))
