"""Shapes and axes that arrive at run time, data-dependent shapes, subgraphs and state, through every stage."""

import numpy as np
import pytest

import opsetc
from opsetc.graph import constant
from opsetc.graph.tracing import keep
from opsetc.relay_ops.core.control_flow import branch
from opsetc.relay_ops.core.movement import Transpose, concat
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.state import Assign, ReadValue
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.nonzero import NonZero
from opsetc.relay_ops.opset.movement.padding import Pad
from opsetc.relay_ops.opset.movement.slicing import Gather, Slice, Split, VariadicSplit
from opsetc.relay_ops.opset.reductions import ReduceSum
from opsetc.relay_ops.opset.shapes import Reshape, ShapeOf
from support import assert_close, check, model_of, noise
from support.loops import growing_loop

X = noise(2, 3, 4)


def ints(*numbers):
    return np.array(numbers, "int64")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_pads_at_run_time(mode):
    want = np.pad(X, [(0, 1), (2, 0), (1, 3)], mode)
    module = check(Pad(mode), X, ints(0, 2, 1), ints(1, 0, 3), want=want)
    assert_close(module.run([X, ints(0, -1, 0), ints(0, 0, -2)])["out0"], X[:, 1:, :2])
    with pytest.raises(opsetc.InputError, match="negative"):
        module.run([X, ints(0, -9, 0), ints(0, 0, 0)])


def test_shape_at_run_time():
    module = check(Reshape(special_zero=True), X, ints(0, -1), want=X.reshape(2, 12))
    assert_close(module.run([X, ints(-1, 8)])["out0"], X.reshape(3, 8))
    for wrong in (ints(5, 5), ints(-1, -1), ints(2**62, 2**62), ints(-4, -6)):
        with pytest.raises(opsetc.InputError):
            module.run([X, wrong])


@pytest.mark.parametrize("keep_dims", [False, True])
def test_axes_at_run_time(keep_dims):
    module = check(ReduceSum(keep_dims), X, ints(0, -1), want=X.sum((0, 2), keepdims=keep_dims))
    assert_close(module.run([X, ints(1, 0)])["out0"], X.sum((0, 1), keepdims=keep_dims))
    with pytest.raises(opsetc.InputError, match="out of range"):
        module.run([X, ints(0, 3)])


def test_slice_transpose_and_gather_at_run_time():
    check(Slice(), X, ints(-1, 1), ints(-99, 2**63 - 1), ints(-2, 1), ints(2, 1), want=X[:, 1:, ::-2])
    check(Transpose(), X, ints(2, 0, 1), want=X.transpose(2, 0, 1))
    check(Gather(), X, ints(-1, 0), np.int64(1), want=X[:, [-1, 0]])


def test_nonzero_feeds_later_ops():
    mask = X > 0
    module = check(lambda x: NonZero()(x) * 2, mask, want=np.array(np.nonzero(mask)) * 2)
    assert module.run([np.zeros_like(mask)])["out0"].shape == (3, 0)


def test_split_gives_several_outputs():
    check(lambda x: Split(2).apply(x, -1), X, want=np.split(X, 2, -1))
    check(VariadicSplit().apply, X, np.int64(2), ints(1, -1), want=[X[..., :1], X[..., 1:]])


def test_branches_may_differ_in_shape():
    module = check(lambda c, x: branch(c, lambda: [x * 2], lambda: [concat([x, x])]), True, X, want=X * 2)
    assert_close(module.run([False, X])["out0"], np.concatenate([X, X]))


def test_loop_carries_grows_and_collects():
    totals = [X[1], X[1], X[1] + X[0], X[1] + 3 * X[0]]
    sums = np.stack([np.concatenate(totals[:n]).sum(0) for n in (1, 2, 3)])
    module = check(growing_loop, np.int64(9), X, want=[totals[-1], np.concatenate(totals), sums])
    assert [x.shape for x in module.run([np.int64(0), X]).values()] == [(3, 4), (3, 4), (0, 4)]


def test_symbolic_batch_and_sequence():
    weights = noise(4, 6)

    def build(x, mask):
        hidden = Softmax(-1)(MatMul()(x, weights)) * Reshape(True)(mask, [0, 0, 1])
        return Reshape()(hidden, concat([Gather()(ShapeOf()(x), [0, 1], 0), [2, -1]]))

    module = check(build, X, noise(2, 3), shapes={0: ("batch", "sequence", 4), 1: ("batch", "sequence")})
    assert module.outputs[0].shape == ("batch", "sequence", 2, 3)
    x, mask = noise(5, 70, 4), noise(5, 70)
    powers = np.exp(x @ weights)
    assert_close(
        module.run([x, mask])["out0"], (powers / powers.sum(-1, keepdims=True) * mask[..., None]).reshape(5, 70, 2, 3)
    )
    assert module.run([x[:0], mask[:0]])["out0"].shape == (0, 70, 2, 3)
    with pytest.raises(opsetc.InputError, match=r"axis 1 of input 'in1' \(sequence\) must be 70, but is 3"):
        module.run([x, mask[:, :3]])


@pytest.mark.parametrize("shape", [(2,), (-1,)], ids=["static", "dynamic"])
def test_state_lasts_until_reset(shape):
    def build(x):
        total = ReadValue("total", "f32", shape)(constant([10.0, 20.0])) + x
        keep(Assign("total")(total))
        return total

    step = np.array([1, 2], "float32")
    module = opsetc.compile(model_of(build, step))
    assert [module.run([step])["out0"].tolist() for _ in range(2)] == [[11, 22], [12, 24]]
    module.reset()
    assert module.run([step])["out0"].tolist() == [11, 22]
