"""Small models, each of which shows a fault that users have met, here or in another tool."""

import pytest

from support import ONNX_CASES, SHARED, check_case

REPORTED = sorted(path for path in SHARED.glob("cases/failing/*") if path.suffix != ".npz")  # of every format


@pytest.mark.parametrize("path", ONNX_CASES + REPORTED, ids=lambda path: path.stem)
def test_case(path, opsetc_compile):
    check_case(path, opsetc_compile)
