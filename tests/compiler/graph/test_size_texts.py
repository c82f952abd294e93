"""Sizes in errors read as a person would write them."""

import pytest

import opsetc
from opsetc.graph import dims, parameter
from support import noise
from support.onnx_oracle import parse

N, H = dims.symbol("n"), dims.symbol("h")
UNNAMED = parameter([3, dims.symbol()], "f32", "x").shape[1]


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        (5 - N, "5-n"),
        (2 * N * H - 1, "2*n*h-1"),
        ((H + 1) // 2, "(h+1)//2"),
        (3 * (H // 2), "3*(h//2)"),
        (dims.equal(N, 1), "n == 1"),
        (N >= H, "h <= n"),
        (dims.select(dims.equal(N, 1), H, N), "max(h, n)"),
        (dims.select(dims.equal(N, 1), 3, dims.select(1 - dims.equal(H, 1), N, 1)), "?"),
        (2 * UNNAMED, "2*x.shape[1]"),
        (2 * dims.symbol(), "?"),
    ],
    ids=range(10),
)
def test_formulas(dim, text):
    assert str(dim) == text


def test_a_check_that_fails_gives_the_sizes_whatever_their_names():
    proto = parse("g (float[n, 4] x) => (y) { y = Reshape(x, shape) }", shape=[2, 4])
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = '%s%n"'
    with pytest.raises(opsetc.InputError, match=r"node 'y'.*cannot take the shape \[2, 4\], where %s%n\" is 3$"):
        opsetc.compile(proto).run([noise(3, 4)])
