"""Sizes that share a name are one size only where the ops make them so."""

import numpy as np
import pytest

import opsetc
from opsetc.relay_ops.core.attention import Attention
from support import noise, optimised
from support.onnx_oracle import check_with_onnxruntime, parse

ATTENTION = """g (float[b, 2, n, 16] q, float[b, 2, n, 16] k, float[b, 2, n, 16] v, float[b, 1, 1, n] mask) => (y) {
    keys = Transpose<perm = [0, 1, 3, 2]>(k)  dots = MatMul(q, keys)  scores = Add(dots, mask)
    p = Softmax(scores)  y = MatMul(p, v)
}"""


def is_fused(proto):
    return any(isinstance(node.op, Attention) for node in optimised(opsetc.read(proto)).nodes)


def test_queries_and_keys_may_differ_and_attention_is_still_fused():
    proto = parse(ATTENTION)
    runs = (
        [noise(2, 2, m, 16), noise(2, 2, n, 16), noise(2, 2, n, 16, seed=1), noise(2, 1, 1, n)]
        for m, n in ((3, 7), (5, 5), (4, 1))
    )
    module = check_with_onnxruntime(proto, *runs)
    assert is_fused(proto) and module.inputs[1].shape == ("b", 2, "n", 16)
    with pytest.raises(opsetc.InputError, match=r"axis 2 of input 'v' \(n\) must be 7, but is 3"):
        module.run([noise(1, 2, 3, 16), noise(1, 2, 7, 16), noise(1, 2, 3, 16), noise(1, 1, 1, 7)])


@pytest.mark.parametrize("source", [lambda proto: proto, opsetc.read], ids=["file", "model"])
def test_a_fixed_size_reaches_only_those_that_are_tied_to_it(source):
    model = opsetc.read(source(parse(ATTENTION)), {"k": (4, 2, 7, 16)})
    assert [info.shape for info in model.inputs] == [(4, 2, "n", 16), (4, 2, 7, 16), (4, 2, 7, 16), (4, 1, 1, 7)]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis = 0>(a, b)",
        "n = Shape<end = 1>(a)  part = Slice(b, zero, n)  y = Add(a, part)",
        "n = Shape<end = 1>(b)  shape = Concat<axis = 0>(n, rest)  c = Reshape(b, shape)  y = Gemm<transB = 1>(a, c)",
        "y = If(flag) <then_branch = t () => (u) { u = Neg(a) }, else_branch = e () => (v) { v = Neg(b) }>",
    ],
    ids=["concat", "slice", "shape", "if"],
)
def test_sizes_that_no_op_makes_equal(nodes):
    proto = parse(f"g (float[n, 3] a, float[n, 3] b, bool flag) => (y) {{ {nodes} }}", zero=[0], rest=[-1])
    check_with_onnxruntime(proto, *([noise(2, 3), noise(n, 3), np.bool_(n > 2)] for n in (2, 5)))


def test_names_in_shapes_untie_sizes():
    proto = parse("g (float[n, 3] a, float[n, 3] b) => (y) { y = Add(a, b) }")
    module = opsetc.compile(proto, shapes={"a": ("n", 3), "b": ("m", 3)})
    assert module.run([noise(1, 3), noise(4, 3)])["y"].shape == (4, 3)


@pytest.mark.parametrize("part", ["Identity(mask)", "Slice(cropped, zero, n{0}, last)"], ids=["whole", "cropped"])
def test_the_caches_of_layers_share_their_length_through_the_mask(part):
    layer = f"""keys{{0}} = Concat<axis = 3>(past{{0}}, new)  n{{0}} = Shape<start = 3>(keys{{0}})
        dots{{0}} = MatMul(q, keys{{0}})  part{{0}} = {part}  y{{0}} = Add(dots{{0}}, part{{0}})"""
    proto = parse(
        f"""g (float[1, 2, n, 4] q, float[1, 2, 4, p] past0, float[1, 2, 4, p] past1, float[all] mask) => (y0, y1) {{
            new = Transpose<perm = [0, 1, 3, 2]>(q)  cropped = ConstantOfShape(n0)  {layer.format(0)}  {layer.format(1)}
        }}""",
        zero=[0],
        last=[-1],
    )
    _, first, second, _ = opsetc.read(proto).graph.parameters
    assert first.shape == second.shape
