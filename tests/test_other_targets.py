"""A seeded sample of the cases in ../shared on the other targets. --opsetc-target runs them all."""

import shutil
from pathlib import Path

import pytest

from support import SHARED, check_case, needs_shared, sample_of

SAMPLE = [
    *sample_of(SHARED.glob("cases/opset/*.xml"), 12),
    *sample_of(SHARED.glob("cases/onnx/*.onnx"), 2),
    SHARED / "models/kws_ref_model.tflite",
]


@needs_shared
@pytest.mark.sample
@pytest.mark.opsetc_target("aarch64", "opencl")
@pytest.mark.parametrize("path", SAMPLE, ids=lambda path: path.stem)
def test_case(path, opsetc_target, opsetc_compile):
    if opsetc_target == "aarch64" and not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-user")
    if opsetc_target == "opencl" and not any(Path("/etc/OpenCL/vendors").glob("*.icd")):
        pytest.skip("needs an OpenCL driver, such as PoCL")
    check_case(path, opsetc_compile)
