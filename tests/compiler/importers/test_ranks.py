"""Squeeze without axes and Ifs whose branches differ in rank serve every size if the ranks meet again."""

import itertools
import random

import numpy as np
import openvino
import pytest
from openvino import opset15 as ov

import opsetc
from opsetc.graph.subgraph import bodies
from support import assert_close, noise
from support.litert_oracle import Net, Spec
from support.onnx_oracle import check_with_onnxruntime, onnxruntime_runner, parse, runners

CONSTANTS = {"one": [1], "first": [0], "last": [-1], "rows": [-1, 3], "w": noise(6, 6), "scalar": 1, "two": 2}
SQUEEZES = {
    "all": "{1} = Squeeze({0})",
    "if": """{1}_shape = Shape<end = 1>({0})  {1}_is_one = Equal({1}_shape, one)
        {1} = If({1}_is_one) <then_branch = a () => (t) {{ t = Squeeze({0}, first) }},
                              else_branch = b () => (e) {{ e = Identity({0}) }}>""",
}


def squeezing(kind, rest, shape="n, 6"):
    return parse(f"g (float[{shape}] x) => (y) {{ {SQUEEZES[kind].format('x', 'bare')} {rest} }}", **CONSTANTS)


def has_branch(proto):
    return any(bodies(node.op) for node in opsetc.read(proto).graph.nodes)


@pytest.mark.parametrize("kind", SQUEEZES)
def test_a_reshape_needs_no_branch(kind):
    proto = squeezing(kind, "y = Reshape(bare, rows)")
    assert not has_branch(proto)
    check_with_onnxruntime(proto, *([noise(n, 6)] for n in (0, 1, 4)))


@pytest.mark.parametrize(
    "rest",
    [
        "a = MatMul(bare, w)  b = Softmax<axis = 0>(a)  c = Reshape(b, rows)  y = Relu(c)",
        "shape = Shape(bare)  y = Size(shape)",
        "y = Shape(bare)",
        """shape = Shape(bare)  rank = Size(shape)  flat = Equal(rank, scalar)
        y = If(flat) <then_branch = c () => (u) { u = Unsqueeze(bare, first) },
                      else_branch = d () => (v) { v = Neg(bare) }>""",
        """y = Loop(two, "", x) <body = c (int64 i, bool c, v) => (bool on, u) {
            on = Identity(c)  u = Add(v, bare) }>""",
    ],
    ids=["layers", "rank", "shape", "second if", "loop"],
)
def test_the_ranks_meet_later(rest):
    check_with_onnxruntime(squeezing("all", rest), *([noise(n, 6)] for n in (1, 4)))


def test_a_branch_may_end_with_the_squeeze():
    proto = parse(
        """g (float[n, m] x, bool c) => (y) {
            bare = If(c) <then_branch = a () => (t) { t = Squeeze(x) }, else_branch = b () => (e) { e = Neg(x) }>
            y = Reshape(bare, last)
        }""",
        **CONSTANTS,
    )
    check_with_onnxruntime(proto, *([noise(n, m), c] for n in (1, 2) for m in (1, 3) for c in (True, False)))


@pytest.mark.parametrize("kind", SQUEEZES)
def test_ranks_that_never_meet_are_refused_until_the_size_is_fixed(kind):
    proto = squeezing(kind, "y = Relu(bare)")
    with pytest.raises(
        opsetc.ModelError, match=r"'bare'.*whether n == 1.*'y' is then f32\[6\] or f32\[n,6\].*`shapes`"
    ):
        opsetc.read(proto)
    assert [opsetc.read(proto, {"x": (n, 6)}).outputs[0].shape for n in (1, 4)] == [(6,), (4, 6)]


def test_a_size_that_the_model_itself_refuses_is_an_error_in_the_run():
    proto = squeezing("all", "y = Gemm(bare, w)")
    assert not has_branch(proto)
    for run in runners(proto):
        assert_close(run([noise(2, 6)])["y"], noise(2, 6) @ CONSTANTS["w"])
        with pytest.raises(opsetc.Error, match=r"'bare'.*a later node does not take: node 'y'"):
            run([noise(1, 6)])


def test_a_size_that_depends_on_the_data_is_checked_in_the_run():
    module = check_with_onnxruntime(parse("g (bool[4] x) => (y) { at = NonZero(x)  y = Squeeze(at) }"), [[True] * 4])
    with pytest.raises(opsetc.Error, match=r"'y'.*another rank"):
        module.run([np.arange(4) == 0])


@pytest.mark.parametrize("seed", range(25))
def test_random_chains(seed):
    """Each size gives ONNX Runtime's result, or an error where it gives one."""
    steps = [*SQUEEZES.values()] * 2 + [
        "{1} = Unsqueeze({0}, first)",
        "{1} = Transpose({0})",
        "{1} = Add({0}, x)",
        "{1} = Concat<axis = 0>({0}, {0})",
        "{1} = ReduceMax<keepdims = 0>({0}, first)",
        "{1} = Flatten({0})",
    ]
    chosen = [SQUEEZES["all"], *random.Random(seed).choices(steps, k=4), "{1} = Reshape({0}, last)"]
    names = ["x", *"pqrsz", "y"]
    text = " ".join(step.format(*pair) for step, pair in zip(chosen, itertools.pairwise(names)))
    proto = parse(f"g (float[n, m, 2] x) => (y) {{ {text} }}", **CONSTANTS)
    theirs, model = onnxruntime_runner(proto), opsetc.read(proto)
    for x in (noise(n, m, 2) for n in (1, 2) for m in (1, 2, 3)):
        try:
            want = theirs([x])
        except Exception:  # its exceptions share no other base
            with pytest.raises(opsetc.Error):
                opsetc.interpret(model, [x])
        else:
            assert_close(opsetc.interpret(model, [x]), want)


def ir_if(x):
    a, b = (ov.parameter([-1, 6], np.float32) for _ in range(2))
    then, otherwise = ov.result(ov.squeeze(a, np.int64([0]))), ov.result(b)
    node = ov.if_op(ov.equal(ov.gather(ov.shape_of(x), 0, 0), np.int64(1)).output(0))
    node.set_then_body(openvino.Model([then], [a]))
    node.set_else_body(openvino.Model([otherwise], [b]))
    node.set_input(x.output(0), a, b)
    return node.set_output(then, otherwise)


@pytest.mark.parametrize(
    "squeeze",
    [ov.squeeze, lambda x: ov.squeeze(x, np.int64([0]), allow_axis_skip=True), ir_if],
    ids=["all", "skip", "if"],
)
def test_ir(squeeze, tmp_path):
    x = ov.parameter([-1, 6], np.float32)
    y = ov.reshape(ov.reduce_max(squeeze(x), np.int64([0])), np.int64([-1]), False)
    openvino.save_model(openvino.Model([y], [x]), tmp_path / "net.xml")
    module = opsetc.compile(tmp_path / "net.xml")
    for array in (noise(1, 6), noise(3, 6)):
        assert_close(module.run([array]), [array.squeeze().max(0).reshape(-1)])


@pytest.mark.parametrize("kind", SQUEEZES)
def test_tflite(kind, tmp_path):
    net, out = Net(), Spec("float32")
    x = net.input(noise(1, 6))
    net.graph.tensors[x].shapeSignature = [-1, 6]
    if kind == "all":
        bare = net.op("SQUEEZE", [x], out, "Squeeze", inner=True)
    else:
        then, otherwise = Net(net), Net(net)
        then.op("SQUEEZE", [then.input(noise(1, 6))], out, "Squeeze", squeeze_dims=[0])
        otherwise.graph.outputs = [otherwise.input(noise(1, 6))]
        count = net.op(
            "GATHER", [net.op("SHAPE", [x], Spec("int32"), inner=True), net.constant(0)], Spec("int32"), inner=True
        )
        is_one = net.op("EQUAL", [count, net.constant(1)], Spec("bool"), inner=True)
        bare = net.op("IF", [is_one, x], out, "If", inner=True, then_subgraph_index=1, else_subgraph_index=2)
    largest = net.op("REDUCE_MAX", [bare, net.constant([0])], out, "Reducer", inner=True)
    net.op("RESHAPE", [largest, net.constant([-1])], out)
    module = opsetc.compile(net.save(tmp_path))
    for array in (noise(1, 6), noise(3, 6)):
        assert_close(module.run([array]), [array.squeeze().max(0).reshape(-1)])
    with pytest.raises(opsetc.ModelError, match="the rank of its result depends on"):
        opsetc.read(net.save(tmp_path), outputs=[net.graph.tensors[largest].name])
