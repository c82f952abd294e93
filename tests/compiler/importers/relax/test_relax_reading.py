"""Whole Relax modules: sizes, functions, refusals, round trips, and runs of bindings."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax import op as R
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program

import opsetc
from opsetc.importers.relax import can_convert, convert_bindings
from support import OPSET_CASES, arrays_of, assert_close, noise, sample_of
from support.onnx_oracle import parse, run_onnxruntime
from support.tvm_oracle import check_with_tvm, module_of

X = noise(2, 6)
NETWORK = """net (float[batch, 3, height, width] image) => (float[batch, 5] scores) {
    padded = Pad <mode = "reflect"> (image, pads)
    features = Conv <strides = [2, 2]> (padded, filters)
    clipped = Clip(features, low, high)
    pooled = GlobalAveragePool(clipped)
    flat = Flatten(pooled)
    scores = Gemm(flat, weights)
}"""


def network():
    bounds = {"low": np.float32(0), "high": np.float32(6), "pads": np.array([0, 0, 1, 1] * 2)}
    return parse(NETWORK, filters=noise(4, 3, 3, 3), weights=noise(4, 5), **bounds)


def emit_te(*arguments, **options):
    return relax.BlockBuilder.current().emit_te(*arguments, **options)


def doubled(x):
    return te.compute(x.shape, lambda *i: x(*i) * 2)


@pytest.mark.parametrize("keeps_weights", [False, True])
def test_a_module_from_the_onnx_front_end_becomes_a_library(keeps_weights):
    library = opsetc.compile(from_onnx(network(), keep_params_in_input=keeps_weights))
    assert [(x.name, x.shape) for x in library.inputs] == [("image", ("batch", 3, "height", "width"))]
    for image in noise(1, 3, 5, 8), noise(3, 3, 12, 7) * 9:
        assert_close(library.run([image]), run_onnxruntime(network(), [image]))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Hardswish(), torch.nn.PixelShuffle(2)
        self.stem, self.norm = torch.nn.Sequential(*layers), torch.nn.LayerNorm(4)

    def forward(self, image):
        x = self.norm(self.stem(image))
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x[:, :, 1::2].flatten(1), (x > 0).any(3)


@torch.no_grad()
def test_a_module_from_the_pytorch_front_end_matches_pytorch():
    torch.manual_seed(0)
    net, dynamic = Block().eval(), ({0: torch.export.Dim("batch")},)
    model = opsetc.read(
        from_exported_program(torch.export.export(net, (torch.ones(2, 3, 5, 4),), dynamic_shapes=dynamic))
    )
    image = noise(3, 3, 5, 4)
    assert_close(opsetc.interpret(model, {"image": image}), [x.numpy() for x in net(torch.from_numpy(image))])


def test_shapes_fix_symbolic_sizes():
    model = opsetc.read(from_onnx(network()), shapes={"image": (4, 3, 6, 8)})
    assert model.outputs[0].shape == (4, 5)


def test_sizes_are_formulas_and_match_cast_defines_new_ones():
    def build(x, y):
        n, count = x.ty.shape[0], tirx.Var("count", "int64")
        found = relax.BlockBuilder.current().match_cast(R.nonzero(y), relax.TensorType([1, count], "int64"))
        return [
            R.reshape(x, [n * 2, 3]),
            R.strided_slice(x, [0], [0], [(n + 1) // 2]),
            R.arange(0, n % 3 + 1),
            R.shape_to_tensor(R.shape_of(x)),
            R.broadcast_to(found, [n, count]),
            R.zeros([(n.astype("float32") * 1.5).astype("int64"), (n.astype("float32") * 0.7).astype("int64")], "int8"),
        ]

    runs = [[noise(n, 6), noise(9, dtype="int32", seed=n) // 5] for n in (2, 5)]
    check_with_tvm(module_of(build, *runs[0], shapes={0: ("n", 6)}), *runs, compiles=True)


def test_a_match_cast_is_checked_when_the_model_runs():
    def build(x):
        return relax.BlockBuilder.current().match_cast(x, relax.TensorType([2, 6], "float32"))

    model = opsetc.read(module_of(build, X, shapes={0: ("n", 6)}))
    assert_close(opsetc.interpret(model, [X]), [X])
    with pytest.raises(opsetc.Error, match="its type declares"):
        opsetc.interpret(model, [noise(3, 6)])


def test_branches_and_calls_of_other_functions():
    def build(x, flag):
        builder, (argument,) = relax.BlockBuilder.current(), (inner := module_of(R.exp, X)["main"]).params
        private = relax.Function([argument], inner.body, inner.ret_ty)
        return relax.If(flag, relax.Call(builder.add_func(private, "grow"), [x]), R.negative(x))

    runs = [[X, np.array(flag)] for flag in (False, True)]
    check_with_tvm(module_of(build, *runs[0]), *runs)


def test_all_that_is_unsupported_is_refused_by_name():
    def build(x):
        return [R.collapse_sum_to(x, (6,)), emit_te(doubled, x), R.call_dps_packed("mine", [x], x.ty)]

    with pytest.raises(opsetc.ModelError) as caught:
        opsetc.read(module_of(build, X))
    for name in "relax.collapse_sum_to", "relax.call_tir of 'doubled' (node 'gv')", "relax.call_dps_packed of 'mine'":
        assert name in str(caught.value)


@pytest.mark.parametrize("name", ["maximum", "pad", "flip", "tile", "einsum", "resize1d", "circular_pad"])
def test_a_kernel_is_not_taken_for_topis_by_its_name(name):
    with pytest.raises(opsetc.ModelError, match=f"call_tir of '{name}'"):
        opsetc.read(module_of(lambda x: emit_te(doubled, x, primfunc_name_hint=name), X))


def test_a_cut_leaves_out_what_is_unsupported():
    module = module_of(lambda x: [R.exp(emit_te(doubled, x)), R.abs(x)], X, shapes={0: ("n", 6)})
    assert_close(opsetc.interpret(module, [X], outputs=["output_1"]), [np.abs(X)])
    tail = opsetc.read(module, inputs=["gv"], outputs=["output_0"])
    assert tail.input_names == ("gv",)
    assert_close(opsetc.interpret(tail, [X]), [np.exp(X)])


def test_a_module_needs_a_main_function():
    with pytest.raises(opsetc.ModelError, match="named 'main'"):
        opsetc.read(tvm.IRModule())


CONTROL_FLOW = [x for x in OPSET_CASES if x.name.startswith(("If-", "Loop-", "TensorIterator-"))]


@pytest.mark.parametrize("path", [*sample_of(OPSET_CASES, 60), *CONTROL_FLOW], ids=lambda path: path.stem)
def test_our_own_ops_come_back(path):
    assert_close(opsetc.interpret(opsetc.to_relax(path), arrays_of(path, "in")), arrays_of(path, "out"))


def test_a_function_is_converted_in_runs_round_a_kernel_of_the_users():
    def build(x):
        n = x.ty.shape[0]
        mine = emit_te(doubled, emit_te(topi.maximum, relax.BlockBuilder.current().emit(R.reshape(x, [n * 2, 3])), 0.0))
        return R.sum(R.reshape(mine, [n, 6]), 1)

    module = module_of(build, X, shapes={0: ("n", 6)})
    bindings = [binding for block in module["main"].body.blocks for binding in block.bindings]
    assert [can_convert(binding, module) for binding in bindings] == [True, True, False, True, True]
    head = convert_bindings(bindings[:2], module["main"].params, [bindings[1].var], module)
    assert_close(head.graph.evaluate([X]), [np.maximum(X, 0).reshape(4, 3)])
    tail = convert_bindings(bindings[3:], [bindings[2].var], [bindings[4].var], module)
    assert [x.name for x in tail.arguments] == [bindings[2].var.name, "n"]  # no input has n as a size
    assert_close(tail.graph.evaluate([X.reshape(4, 3), np.array(2)]), [X.sum(1)])
