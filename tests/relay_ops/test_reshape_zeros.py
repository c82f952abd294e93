"""Dynamic sizes that turn out to be 0 in a Reshape, where 0 copies the size of the input's axis."""

import numpy as np
import pytest

import opsetc
from opsetc.graph import dims, parameter, vector
from opsetc.relay_ops.opset.reductions import ReduceSum
from opsetc.relay_ops.opset.shapes import Reshape
from support import assert_close, check, model_of, noise
from support.onnx_oracle import check_with_onnxruntime, parse, runners

BY_ANOTHER = """g (float[a, 6] x, float[n] other) => (y) {{
    count = Shape(other)
    shape = Concat<axis = 0>(count, rest)
    rows = Reshape<allowzero = {allowzero}>(x, shape)
    y = Softmax(rows)
}}"""


def test_the_size_of_another_tensor():
    proto = parse(BY_ANOTHER.format(allowzero=0), rest=np.array([-1]))
    check_with_onnxruntime(proto, *([noise(4, 6), noise(n)] for n in (0, 3, 4)))


def test_allowzero_keeps_the_zero():
    proto = parse(BY_ANOTHER.format(allowzero=1), rest=np.array([6]))
    module = check_with_onnxruntime(proto, [noise(0, 6), noise(0)], [noise(4, 6), noise(4)])
    with pytest.raises(opsetc.InputError):
        module.run([noise(4, 6), noise(0)])


@pytest.mark.parametrize(
    ("shape", "want"), [((2, 0, 4), (2, 0)), ((0, 3, 4), (0, 12)), ((2, 3, 4), (6, 4))], ids=["copies", "same", "plain"]
)
def test_a_size_of_the_input_itself(shape, want):
    def build(x):
        return -Reshape(True)(x, vector([x.shape[0] * x.shape[1], -1]))

    x = noise(*shape)
    check(build, x, want=-x.reshape(want), shapes={0: ("a", "b", 4)})


def test_a_shape_that_arrives_at_run_time():
    check(Reshape(True), noise(0, 3, 4), np.array([0, -1]), want=noise(0, 12), shapes={0: ("a", 3, 4)})


def test_layers_keep_their_formulas_behind_a_check():
    a, b = dims.symbol("a"), dims.symbol("b")
    assert Reshape(True)(parameter([a, b, 4], "f32"), vector([a * b, -1])).shape == (a * b, 4)

    def build(x):
        return Reshape(True)(x, vector([x.shape[0] * x.shape[1], 4])) + noise(4)

    module = opsetc.compile(model_of(build, noise(2, 3, 4), shapes={0: ("a", "b", 4)}))
    assert module.run([noise(0, 3, 4)])["out0"].shape == (0, 4)
    with pytest.raises(opsetc.InputError, match="copies axis 0"):  # [2, 4] cannot hold no elements
        module.run([noise(2, 0, 4)])


def flattened(end, **constants):
    text = f"""g (float[a, b, 4] x) => (y) {{
        a = Shape<end = 1>(x)  b = Shape<start = 1, end = 2>(x)  count = Mul(a, b)
        shape = Concat<axis = 0>(count, rest)  rows = Reshape(x, shape)  {end}
    }}"""
    return parse(text, rest=np.array([-1]), **constants)


@pytest.mark.parametrize(
    "end",
    [
        "y = Shape(rows)",
        "negated = Neg(rows) sizes = Shape(negated) y = ConstantOfShape(sizes)",
        "y = ReduceSum<keepdims = 0>(rows, rest)",
        "twice = Concat<axis = 0>(rows, rows) y = Flatten(twice)",
        "y = Gemm<transB = 1>(rows, rows)",
    ],
    ids=["shape", "later shape", "sum", "concat", "gemm"],
)
def test_later_ops_see_the_copied_size(end):
    proto, runs = flattened(end), [[noise(2, 3, 4)], [noise(2, 0, 4)]]  # [2, 0], where the formulas give [0, 4]
    if "Gemm" in end:  # ONNX Runtime leaves a sum of no terms unset
        assert_close(opsetc.compile(proto).run(runs.pop())["y"], np.zeros((2, 2), "float32"))
    check_with_onnxruntime(proto, *runs)


def test_later_ops_see_it_in_the_opset():
    def build(x):
        return ReduceSum()(Reshape(True)(x, vector([x.shape[0] * x.shape[1], -1])), [1])

    check(build, noise(2, 0, 4), want=np.zeros(2, "float32"), shapes={0: ("a", "b", 4)})


def test_formulas_stay_where_a_later_node_would_refuse_the_copied_size():
    proto = flattened("y = MatMul(rows, w)", w=noise(4, 3))
    assert opsetc.read(proto).tensors["rows"].shape[1] == 4
    for run in runners(proto):
        with pytest.raises(opsetc.Error):
            run([noise(2, 0, 4)])
