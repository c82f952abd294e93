"""ONNX's shape and movement ops, where its node tests stop: older opsets, dynamic sizes and bad operands."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opsetc
from opsetc.relay_ops.core.reductions import Reduce
from support import assert_close, noise
from support.onnx_oracle import check_with_onnxruntime, parse, runners

I64_MAX = 2**63 - 1


def test_opset_9_takes_attributes_where_later_ones_take_inputs():
    model = parse(
        """g (float[n, 1, 4] x) => (a, b, c, d, e, f, h) {
            a = Slice<starts = [1, -3], ends = [99, -1], axes = [0, 2]>(x)
            b = Pad<pads = [1, 0, -1, 0, 2, 0], value = 1.5>(x)
            c = Squeeze<axes = [1]>(x)
            d = Unsqueeze<axes = [4, 0]>(x)
            e, f = Split<axis = 2, split = [1, 3]>(x)
            h = Dropout<ratio = 0.5>(x)
        }""",
        opset=9,
    )
    check_with_onnxruntime(model, [noise(1, 1, 4)], [noise(3, 1, 4)])


def test_dynamic_sizes():
    model = parse(
        """g (float[n, m] x) => (a, b, c, d, e, f, h, k) {
            a = CenterCropPad(x, window)
            b = Tile(x, window)
            c, d = Split<axis = 1, num_outputs = 2>(x)
            shape = Shape(x)
            e = Expand(one, shape)
            f = Flatten<axis = 2>(x)
            size = Size(x)
            limit = Cast<to = 1>(size)
            h = Range(one, limit, one)
            k = Concat<axis = 0>(nothing, x)
        }""",
        window=[3, 4],
        one=np.float32(1),
        nothing=noise(0, 0),
    )
    check_with_onnxruntime(model, *([noise(n, m)] for n, m in [(1, 2), (2, 7), (6, 5)]))


ENDS = st.integers(-7, 7) | st.sampled_from([I64_MAX, -I64_MAX - 1])


@pytest.fixture(scope="module")
def slicers():
    text = "g (float[n] x, int64[1] a, int64[1] b, int64[1] step) => (float[?] y) { y = Slice(x, a, b, axes, step) }"
    return runners(parse(text, axes=[0]))


@settings(max_examples=200)
@given(st.integers(0, 5), ENDS, ENDS, ENDS.filter(bool))
def test_slice_clamps_as_the_specification_says(slicers, size, start, stop, step):
    first, last = (end + size if end < 0 else end for end in (start, stop))
    highest = size if step > 0 else size - 1
    positions = range(min(max(first, 0), highest), min(max(last, 0 if step > 0 else -1), highest), step)
    x = noise(size)
    for run in slicers:
        assert_close(run([x, *np.array([[start], [stop], [step]])])["y"], x[list(positions)])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_crops_before_it_pads(mode):
    text = f"""g (float[n, 5] x, int64[2] pads, int64[1] axes) => (float[?, ?] y) {{
        y = Pad<mode = "{mode}">(x, pads, "", axes)
    }}"""
    runs = [([2, 1], [0]), ([-2, 2], [-1]), ([1, -1], [-2]), ([0, 0], [1])]
    check_with_onnxruntime(parse(text), *([noise(4, 5), pads, axes] for pads, axes in runs))


def test_a_declared_rank_gives_the_length_of_a_shape():
    text = """g (float[6] x, int64[n] shape) => ({} y, float[?, ?] z, float[?, ?] w) {{
        y = Reshape(x, shape)
        z = ConstantOfShape(shape)
        w = Expand(one, shape)
    }}"""
    module = check_with_onnxruntime(parse(text.format("float[?, ?]"), one=np.float32(1)), [noise(6), [3, 2]])
    with pytest.raises(opsetc.Error, match="node 'y'"):
        module.run([noise(6), np.array([3, 2, 1])])
    with pytest.raises(opsetc.ModelError, match="leaves the output's rank unknown"):
        opsetc.read(parse(text.format("float[]"), one=np.float32(1)))


def test_gather_refuses_an_index_out_of_range():
    for run in runners(parse("g (float[4, 2] x, int32[n] i) => (float[n, 2] y) { y = Gather(x, i) }")):
        assert_close(run([noise(4, 2), np.int32([-4, 3])])["y"], noise(4, 2)[[0, 3]])
        assert run([noise(4, 2), np.int32([])])["y"].shape == (0, 2)
        for index in (4, -5):
            with pytest.raises(opsetc.Error, match=r"node 'y'.*an index is out of range for axis 0"):
                run([noise(4, 2), np.int32([0, index])])
    with pytest.raises(opsetc.ModelError, match="out of range"):
        opsetc.read(parse("g (float[4] x) => (float[2] y) { y = Gather(x, i) }", i=[0, 4]))


def test_indices_from_range_are_checked_without_a_kernel():
    model = parse(
        """g (float[n] x) => (float[1, n] y) {
            count = Size(x)
            positions = Range(zero, count, one)
            shifted = Add(positions, one)
            row = Unsqueeze(shifted, first)
            y = Gather(table, row)
        }""",
        zero=0,
        one=1,
        first=[0],
        table=noise(4),
    )
    assert not any(isinstance(node.op, Reduce) for node in opsetc.read(model).graph.nodes)
    module = check_with_onnxruntime(model, [noise(0)], [noise(3)])
    with pytest.raises(opsetc.Error, match="out of range"):
        module.run([noise(4)])


def test_dropout_in_training_mode_drops_its_ratio_and_scales_the_rest():
    text = "g (float[9999] x, float r, bool t) => (float[9999] y, bool[9999] m) { y, m = Dropout(x, r, t) }"
    x = noise(9999)
    for run in runners(parse(text)):
        y, mask = run([x, np.float32(0.75), np.True_]).values()
        assert 0.23 < mask.mean() < 0.27
        assert_close(y, 4 * x * mask)
        assert_close(run([x, np.float32(0.75), np.False_])["y"], x)


def test_a_size_that_does_not_fit_in_i32_is_an_error():
    text = "g (float[n] x) => (y) { n = Shape(x) m = Mul(n, n) short = Cast<to = 6>(m) y = Cast<to = 7>(short) }"
    module = check_with_onnxruntime(parse(text), [noise(46340)], [noise(0)])
    with pytest.raises(opsetc.InputError, match=r"node 'short'.*does not fit in i32"):
        module.run([noise(46341)])
