"""Small ONNX models, each of which shows a fault that users have met in another tool."""

import pytest

from support import SHARED, check_case, needs_shared

CASES = sorted((SHARED / "cases/onnx").glob("*.onnx"))


@needs_shared
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, opsetc_compile):
    check_case(path, opsetc_compile)
