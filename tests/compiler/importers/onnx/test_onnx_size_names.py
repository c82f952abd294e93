"""Sizes that share a name are one size only where the ops make them so."""

import numpy as np
import pytest

import opsetc
from opsetc.relay_ops import declaration
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.declaration import INTERNAL, Op, op
from support import assert_close, noise, optimised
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


def test_counts_that_come_from_like_nodes_tie_nothing():
    layer = "at{0} = NonZero(keep{0})  count{0} = Cast<to = 1>(at{0})  y{0} = Concat<axis = 0>(count{0}, x{0})"
    proto = parse(
        f"""g (bool[4] keep0, bool[4] keep1, float[1, n] x0, float[1, n] x1) => (y0, y1) {{
            {layer.format(0)}  {layer.format(1)}
        }}"""
    )
    arrays = [np.arange(4) < 2, np.arange(4) < 3, noise(1, 2), noise(1, 3)]
    assert_close(opsetc.interpret(proto, arrays)["y1"], np.vstack([np.arange(3, dtype="float32"), noise(1, 3)]))


def test_a_custom_op_can_count_on_the_names(monkeypatch):
    monkeypatch.setattr(declaration, "_registry", dict(declaration.registry()))

    @op(INTERNAL)
    class UncheckedDifference(Op):
        def infer(self, a, b):
            return a.type

        def compute(self, index, out, a, b):
            return a[index] - b[index]

        def reference(self, a, b):
            return a - b

    proto = parse("g (float[n] a, float[n] b) => (y) { y = local.UncheckedDifference(a, b) }")
    with pytest.raises(opsetc.InputError, match="must be 4, but is 2"):
        opsetc.compile(proto).run([noise(4), noise(2)])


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


def test_the_caches_of_attention_ops_share_their_length():
    inputs = ", ".join(f"float[1, 2, p, 4] {kind}{i}" for i in range(2) for kind in "kv")
    layers = "  ".join(
        f"x{i + 1}, keys{i}, values{i} = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>"
        f"(x{i}, x{i}, x{i}, k{i}, v{i}, last, total)"
        for i in range(2)
    )
    model = opsetc.read(parse(f"g (float[1, n, 8] x0, int32[1] last, int32 total, {inputs}) => (x2) {{ {layers} }}"))
    assert len({x.shape for x in model.graph.parameters[3:]}) == 1


def test_one_time_step_serves_a_batch():
    proto = parse(
        """g (int64[n] step, float[n, 3] x, float[n, 3] skip) => (y) {
            time = Cast<to = 1>(step)  column = Unsqueeze(time, last)  waves = Sin(column)
            shifted = Add(x, waves)  y = Mul(shifted, skip)
        }""",
        last=[-1],
    )
    module, x = opsetc.compile(proto), noise(4, 3)
    for step, skip in ((np.arange(a) + 1, noise(b, 3, seed=1)) for a in (1, 4) for b in (1, 4)):
        assert_close(module.run([step, x, skip])["y"], (x + np.sin(step.astype("float32"))[:, None]) * skip)
    assert module.outputs[0].shape == ("n", 3)
    assert opsetc.read(opsetc.read(proto), {"x": (4, 3)}).inputs[0].shape == (4,)
    with pytest.raises(opsetc.InputError, match="axis 0 of input 'step' must be 1, or as large as that of input 'x'"):
        module.run([np.arange(2), noise(4, 3), noise(4, 3)])


@pytest.mark.parametrize("other", ["z = ReduceSum(b)", "z = Shape(b)", "z = Neg(b)"])
def test_an_input_that_a_broadcast_would_change_keeps_the_full_size(other):
    proto = parse(f"g (float[n, 3] a, float[n, 3] b) => (y, z) {{ y = Add(a, b)  {other} }}")
    with pytest.raises(opsetc.InputError, match="must be 4"):
        opsetc.interpret(proto, [noise(4, 3), noise(1, 3)])


def test_a_variable_follows_the_input_that_it_broadcasts_with():
    proto = parse("g (float[n] x, float[n] total) => (y, next) { next = Add(x, total)  y = Neg(next) }")
    module = opsetc.compile(proto, state={"total": "next"})
    assert [module.run([np.ones(3, "float32")])["y"].tolist() for _ in range(2)] == [[-1] * 3, [-2] * 3]
