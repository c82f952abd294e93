"""ONNX's If, Loop and Scan, its sequences and optionals, and functions."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import opsetc
from opsetc.importers.onnx.dispatch import converters
from opsetc.relay_ops.core.control_flow import Repeat
from support import assert_close, noise
from support.onnx_oracle import check_with_onnxruntime, parse, runners

INTEGERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1]}


def test_branches_read_outer_values_and_may_differ_in_size():
    model = parse(
        """g (float[n, 3] x, bool outer, bool inner) => (float[?, 3] y) {
            negated = Neg(x)
            y = If(outer) <
                then_branch = a () => (float[?, 3] t) { t = Concat<axis = 0>(x, negated) },
                else_branch = b () => (float[?, 3] e) {
                    e = If(inner) <
                        then_branch = c () => (float[?, 3] u) { u = Identity(negated) },
                        else_branch = d () => (float[?, 3] v) <float[1, 3] own = {1, 2, 3}> { v = Identity(own) }>
                }>
        }"""
    )
    check_with_onnxruntime(model, *([noise(n, 3), a, b] for n in (0, 2) for a in (True, False) for b in (True, False)))


def squeeze_if_possible(rest, output="float[?, ?] y"):
    """What PyTorch exports for `x.squeeze(1)`."""
    return parse(
        f"""g (float[2, n, 3] x) => ({output}) {{
            size = Shape<start = 1, end = 2>(x)
            is_one = Equal(size, one)
            squeezed = If(is_one) <
                then_branch = a () => (float[2, 3] t) {{ t = Squeeze(x, second) }},
                else_branch = b () => (float[2, n, 3] e) {{ e = Identity(x) }}>
            {rest}
        }}""",
        **INTEGERS,
    )


@pytest.mark.parametrize(("order", "served", "refused"), [([1, 0], 1, 4), ([2, 1, 0], 4, 1)])
def test_of_branches_that_differ_in_rank_the_one_that_suits_later_nodes_is_compiled(order, served, refused):
    x = noise(2, served, 3)
    for run in runners(squeeze_if_possible(f"y = Transpose<perm = {order}>(squeezed)")):
        assert_close(run([x])["y"], x.squeeze().T)
        with pytest.raises(opsetc.Error, match=r"'squeezed'.*a later node does not take"):
            run([noise(2, refused, 3)])


def test_a_declared_rank_does_not_hide_that_branches_differ():
    with pytest.raises(opsetc.ModelError, match="depends on whether n == 1"):
        opsetc.read(squeeze_if_possible("", "float[2, n, 3] squeezed"))


def test_fixed_shapes_settle_a_branch_before_it_is_converted():
    model = squeeze_if_possible("y = Identity(squeezed)")
    assert [opsetc.read(model, {"x": (2, n, 3)}).outputs[0].shape for n in (1, 4)] == [(2, 3), (2, 4, 3)]


def test_an_invalid_branch_is_an_error_only_when_it_is_chosen():
    model = parse(
        """g (float[2, 3] x, bool c) => (float[?, ?] y) {
            y = If(c) <
                then_branch = a () => (float[?, ?] t) { t = MatMul(x, x) },
                else_branch = b () => (float[?, ?] e) { e = Neg(x) }>
        }"""
    )
    for run in runners(model):
        assert_close(run([noise(2, 3), np.False_])["y"], -noise(2, 3))
        with pytest.raises(opsetc.Error, match=r"then_branch, which could not be compiled: node 't' \(MatMul\)"):
            run([noise(2, 3), np.True_])


def test_loop_stops_at_its_count_or_its_condition_and_may_grow_what_it_carries():
    model = parse(
        """g (int64 trips, bool start, float[n] x, int64 most) => (float[?] grown, int64[?] counts) {
            grown, counts = Loop(trips, start, x) <body = b (int64 i, bool c, v) => (bool on, w, int64 k) {
                w = Concat<axis = 0>(v, x)
                size = Size(w)
                on = Less(size, most)
                k = Add(size, i)
            }>
        }"""
    )
    runs = [(5, True, 100), (9, True, 7), (0, True, 9), (-3, True, 9), (4, False, 9), (2**63 - 1, True, 20)]
    check_with_onnxruntime(model, *([trips, start, noise(3), most] for trips, start, most in runs))


def test_loops_without_a_count_or_without_a_condition():
    model = parse(
        """g (float x, int64 trips, bool start) => (float doubled, float[?] sums) {
            doubled = Loop("", start, x) <body = a (int64 i, bool c, float v) => (bool on, float w) {
                w = Add(v, v)
                on = Less(w, limit)
            }>
            last, sums = Loop(trips, "", x) <body = b (int64 j, bool d, float s) => (bool same, float t, float u) {
                same = Identity(d)
                t = Add(s, doubled)
                u = Identity(t)
            }>
        }""",
        limit=np.float32(100),
    )
    check_with_onnxruntime(model, [np.float32(3), 4, True], [np.float32(3), 1, False])


def test_scan_with_axes_and_directions():
    model = parse(
        """g (float[2] state, float[2, n] a, float[n, 2] b) => (float[2] final, float[2, n] y, float[n, 2] z) {
            final, y, z = Scan(state, a, b) <
                num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = body (float[2] s, float[2] p, float[2] q) => (float[2] t, float[2] u, float[2] v) {
                    product = Mul(s, p)
                    t = Add(product, q)
                    u = Identity(product)
                    v = Neg(t)
                }>
        }"""
    )
    check_with_onnxruntime(model, *([noise(2), noise(2, n), noise(n, 2)] for n in (1, 5)))


def test_scan_of_opset_8_has_a_batch_and_lengths():
    model = parse(
        """g (int64[3] lengths, float[3, 2] state, float[3, 4, 2] x) => (float[3, 2] final, float[3, 4, 2] y) {
            final, y = Scan(lengths, state, x) <num_scan_inputs = 1, directions = [1],
                body = body (float[2] s, float[2] p) => (float[2] t, float[2] u) { t = Add(s, p) u = Identity(t) }>
        }""",
        opset=8,
    )
    check_with_onnxruntime(model, [[4, 2, 1], noise(3, 2), noise(3, 4, 2)])


def test_sequences_with_positions_known_at_compile_time_and_at_run_time():
    model = parse(
        """g (float[2, 3] a, float[n, 3] b, int64 at) => (float[?, 3] p, float[?, 3] q, float[?, 3] r, int64 count) {
            pair = SequenceConstruct(a, b)
            negated = Neg(a)
            three = SequenceInsert(pair, negated, one)
            p = SequenceAt(three, at)
            four = SequenceInsert(three, p, at)
            q = ConcatFromSequence<axis = 0>(four)
            fewer = SequenceErase(four, at)
            fewest = SequenceErase(fewer)
            r = ConcatFromSequence<axis = -2>(fewest)
            count = SequenceLength(fewest)
        }""",
        **INTEGERS,
    )
    module = check_with_onnxruntime(model, *([noise(2, 3), noise(n, 3), at] for n in (1, 4) for at in (0, 2, -2)))
    with pytest.raises(opsetc.Error, match="out of range for a sequence of 3"):
        module.run([noise(2, 3), noise(1, 3), np.array(3)])


@pytest.mark.parametrize("size", ["n", 5])
def test_split_to_sequence_and_map(size):
    model = parse(
        f"""g (float[2, {size}] x) => (float[?, 2] stacked, float[2, ?] joined, float[2, ?] tail) {{
            columns = SplitToSequence<axis = 1, keepdims = 0>(x)
            stacked = ConcatFromSequence<axis = 0, new_axis = 1>(columns)
            pairs = SplitToSequence<axis = -1>(x, two)
            mapped = SequenceMap(pairs) <body = b (float[2, ?] v) => (float[2, ?] w) {{ w = Softmax(v) }}>
            joined = ConcatFromSequence<axis = 1>(mapped)
            back = Neg(one)
            tail = SequenceAt(mapped, back)
        }}""",
        **INTEGERS,
    )
    check_with_onnxruntime(model, *([noise(2, n)] for n in ([1, 4, 5] if size == "n" else [5])))


def appending_loop(piece, concatenation):
    return parse(
        f"""g (float[4, 3] x, int64 trips, bool start) => (float[?, ?] y) {{
            empty = SequenceEmpty()
            pieces = Loop(trips, start, empty) <body = b (int64 i, bool c, seq(float) s) => (bool on, seq(float) t) {{
                on = Identity(c)
                {piece}
                t = SequenceInsert(s, piece)
            }}>
            y = ConcatFromSequence<{concatenation}>(pieces)
        }}""",
        **INTEGERS,
    )


def test_a_loop_that_only_appends_does_not_carry_its_sequence():
    model = appending_loop("piece = Gather(x, i)", "axis = 1, new_axis = 1")
    assert [node.op.carried for node in opsetc.read(model).graph.nodes if isinstance(node.op, Repeat)] == [0]
    module = check_with_onnxruntime(model, [noise(4, 3), 1, True], [noise(4, 3), 4, True])
    with pytest.raises(opsetc.Error, match="the sequence is empty"):
        module.run([noise(4, 3), np.array(0), np.True_])


def test_a_loop_may_append_tensors_of_different_sizes():
    piece = "end = Add(i, second) piece = Slice(x, first, end)"
    check_with_onnxruntime(appending_loop(piece, "axis = 0"), [noise(4, 3), 1, True], [noise(4, 3), 4, True])
    for run in runners(appending_loop(piece, "axis = 1")):
        with pytest.raises(opsetc.Error, match="differ in shape"):
            run([noise(4, 3), np.array(2), np.True_])


def test_a_loop_may_read_its_sequence_and_append_under_a_condition():
    model = parse(
        """g (float[3] x, int64 trips, bool start) => (float[?] y) {
            one_item = SequenceConstruct(x)
            items = Loop(trips, start, one_item) <body = b (int64 i, bool c, seq(float) s) => (bool on, seq(float) t) {
                on = Identity(c)
                remainder = Mod(i, two)
                is_even = Equal(remainder, zero)
                t = If(is_even) <
                    then_branch = more () => (seq(float) u) {
                        back = Neg(one)
                        last = SequenceAt(s, back)
                        next = Add(last, x)
                        u = SequenceInsert(s, next)
                    },
                    else_branch = same () => (seq(float) v) { v = Identity(s) }>
            }>
            y = ConcatFromSequence<axis = 0>(items)
        }""",
        **INTEGERS,
    )
    check_with_onnxruntime(model, *([noise(3), trips, True] for trips in (0, 1, 5)))


def test_optionals():
    model = parse(
        """g (float[3] x) => (float[3] y, bool has, bool lacks) {
            some = Optional(x)
            none = Optional<type = float[3]>()
            y = OptionalGetElement(some)
            has = OptionalHasElement(some)
            lacks = OptionalHasElement(none)
        }"""
    )
    check_with_onnxruntime(model, [noise(3)])


def test_a_sequence_cannot_be_an_output_or_stand_for_a_tensor():
    with pytest.raises(opsetc.ModelError, match="only tensors can be outputs, but 's' is a sequence"):
        opsetc.read(parse("g (float[3] x) => (seq(float[3]) s) { s = SplitToSequence(x) }"))
    with pytest.raises(opsetc.ModelError, match=r"node 'y' \(Relu\): its input 'X' must be a tensor"):
        opsetc.read(parse("g (float[3] x) => (float[3] y) { s = SequenceConstruct(x) y = Relu(s) }"))


@pytest.mark.parametrize(
    "case", [case for case in load_model_tests(kind="simple") if "sequence" in case.name], ids=lambda case: case.name
)
def test_the_sequence_models_that_come_with_onnx(case):
    model = onnx.load(f"{case.model_dir}/model.onnx")
    paths = sorted(Path(case.model_dir).glob("test_data_set_0/input_*.pb"))
    check_with_onnxruntime(model, [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths])


def test_local_functions_take_attributes_defaults_and_optional_inputs():
    model = parse(
        """g (float[n, 3] x, float top) => (float[n, 3] y, float[n, 3] z) {
            y = local.Outer<slope = 0.5>(x, top)
            z = local.Outer(x)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer <slope: float = 0.25> (x, top) => (y) {
            z = local.Inner<leak: float = @slope>(x)
            y = Clip(z, "", top)
        }
        <domain: "local", opset_import: ["": 21]>
        Inner <leak> (x) => (y) { y = LeakyRelu<alpha: float = @leak>(x) }"""
    )
    check_with_onnxruntime(model, [noise(4, 3), np.float32(0.1)])


def test_a_recursive_function_is_refused():
    model = parse(
        """g (float[3] x) => (float[3] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Again (a) => (b) { b = local.Again(a) }"""
    )
    with pytest.raises(opsetc.ModelError, match=r"node 'y' \(Again\): the function Again calls itself"):
        opsetc.read(model)


@pytest.mark.parametrize("call", ["HardSwish(x)", "Elu(x)", 'Gelu<approximate = "tanh">(x)'])
def test_an_op_without_a_converter_falls_back_on_its_function_body(call, monkeypatch):
    monkeypatch.delitem(converters(), ("", re.match(r"\w+", call)[0]))
    check_with_onnxruntime(parse(f"g (float[n, 3] x) => (float[n, 3] y) {{ y = {call} }}"), [noise(4, 3)])
