"""Small ONNX models, each of which shows a fault that users have met in another tool."""

import pytest

from support import ONNX_CASES, SHARED, check_case, needs_shared

MENDED = [
    pytest.param(SHARED / f"cases/failing/{name}.onnx", marks=needs_shared)
    for name in (
        "tree_classifier",
        "angle_of_zero",
        "conv_hot_pixel",
        "conv_mask_holes",
        "group_query_prompt",
        "half_layernorm_outlier",
        "matmul_loud_neighbour",
        "mean_of_long_audio",
        "resize_nearest_ties",
        "twin_integer_layers",
    )
]


@pytest.mark.parametrize("path", ONNX_CASES + MENDED, ids=lambda path: path.stem)
def test_case(path, opsetc_compile):
    check_case(path, opsetc_compile)
