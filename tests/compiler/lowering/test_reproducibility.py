"""The same input gives the same bytes, wherever and however it is compiled."""

import os
import shutil
import subprocess
import sys

import opsetc
from opsetc import opset12 as ops
from support import ROOT, noise

OUTPUTS = ["net.so", "net.a", "net.h"]
SCRIPT = """
import os, sys, numpy  # BLAS counts the cores as it loads
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import opsetc
assert opsetc.__file__.startswith(os.getcwd())
module = opsetc.compile(sys.argv[1], "x86-64-v3,x86-64-v4")
module.save("net.a")
module.save("net.so")
"""


def save_model(path):
    """A dynamic size, a data-dependent one, Winograd's transformed weights, and kernels for several object files."""
    x = y = ops.parameter([-1, 100, 20, 20], "f32", name="x")
    for seed in range(3):
        y = ops.convolution(y, noise(100, 100, 3, 3, seed=seed), [1, 1], [0, 0], [0, 0], [1, 1])
        y = ops.softmax(ops.relu(y), seed + 1)
    opsetc.Model([y, ops.non_zero(y), ops.reduce_max(y, [0])], [x]).save(path)


def test_another_process_elsewhere_writes_the_same_files(tmp_path):
    """It has its own hash seed, installation, working and temporary folders, only one core, and more BLAS threads."""
    here, elsewhere = tmp_path / "here", tmp_path / "else where"
    shutil.copytree(ROOT / "compiler", elsewhere / "opsetc")
    for part in ("relay_ops", "schedules", "targets"):
        shutil.copytree(ROOT / part, elsewhere / "opsetc" / part)
    here.mkdir()
    save_model(here / "model.xml")
    module = opsetc.compile(here / "model.xml", "x86-64-v4,x86-64-v3")
    module.save(here / "net.so")
    module.save(here / "net.a")
    environment = os.environ | {"PYTHONHASHSEED": "7", "TMPDIR": str(elsewhere), "PYTHONPATH": str(elsewhere)}
    environment["OPENBLAS_NUM_THREADS"] = "2"
    subprocess.run([sys.executable, "-c", SCRIPT, "../here/model.xml"], cwd=elsewhere, env=environment, check=True)
    assert [name for name in OUTPUTS if (here / name).read_bytes() != (elsewhere / name).read_bytes()] == []
