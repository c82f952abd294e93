"""`to_relax`, and the registered Relax ops, through stock `tvm.compile` and the Relax VM."""

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax

import opsetc
from opsetc.graph import constant, dims, require
from opsetc.relax import relax_call, relax_name
from opsetc.relay_ops import Op, op, registry
from opsetc.relay_ops.core.arithmetic import Divide, Maximum, NotEqual
from opsetc.relay_ops.core.control_flow import branch, repeat
from opsetc.relay_ops.core.movement import Concat, Transpose, concat
from opsetc.relay_ops.core.random_bits import FreshSeeds
from opsetc.relay_ops.core.softmax import Softmax
from opsetc.relay_ops.core.state import ReadValue
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from opsetc.relay_ops.opset.movement.nonzero import NonZero
from opsetc.relay_ops.opset.movement.padding import Pad, PadV1
from opsetc.relay_ops.opset.movement.slicing import Gather, Slice, Split
from opsetc.relay_ops.opset.reductions import ReduceMax, ReduceSum
from opsetc.relay_ops.opset.shapes import Reshape, ShapeOf
from support import OPSET_CASES, arrays_of, assert_close, model_of, noise
from support.loops import growing_loop
from support.relax_vm import TVM_HOST, called_functions, called_ops, runner

X = noise(2, 3, 4)
EVERY = int(os.environ.get("OPSETC_RELAX_EVERY", "19"))  # how many of the opset cases there are for each that runs


def ints(*numbers):
    return np.array(numbers, "int64")


def check(model, *runs):
    """The VM must agree with the interpreter on each list of inputs."""
    module = opsetc.to_relax(model)
    relax.analysis.well_formed(module)
    assert all(name.startswith("opsetc.") for name in called_ops(module["main"]))
    run = runner(module)
    for arrays in runs:
        for got, want in zip(run(*arrays), opsetc.interpret(model, arrays).values(), strict=True):
            assert_close(got, want)
    return run


def check_function(build, *runs, shapes=None):
    runs = [[np.asarray(array) for array in arrays] for arrays in runs]
    return check(model_of(build, *runs[0], shapes=shapes), *runs)


def test_importing_registers_every_op():
    """In a new process, and without `relax_name`, which would register an op that it is asked about."""
    script = """
import tvm, opsetc.relax
for name in tvm.ir.Op.list_op_names():
    if all(tvm.ir.Op.get(name).get_attr(key) is not None for key in ("FInferType", "FLegalize", "FPurity")):
        print(name)
"""
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    own = [key for key, cls in registry().items() if cls.__module__.startswith("opsetc.relay_ops.")]
    newest = dict(sorted(own))
    names = {f"opsetc.{name}" + f"_opset{since}" * (since != newest[name]) for name, since in own}
    assert len(names) == len(own) > 250
    assert names - set(listed) == set()
    assert (relax_name(Pad), relax_name(PadV1)) == ("opsetc.Pad", "opsetc.Pad_opset1")


def test_ops_infer_types_and_keep_typed_attributes():
    n = tvm.tirx.Var("n", "int64")
    x = relax.Var("x", relax.TensorType([n, 3], "float32"))
    call = relax.BlockBuilder().normalize(relax_call(Concat(axis=1), [x, x]))
    assert call.attrs.axis == 1
    tvm.ir.assert_structural_equal(call.ty, relax.TensorType([n, 6], "float32"))
    with pytest.raises(TypeError):
        type(call.attrs)(axis="last")
    with pytest.raises(opsetc.ModelError, match="out of range"):
        relax.BlockBuilder().normalize(relax_call(Concat(axis=2), [x, x]))


def test_a_module_survives_saving():
    model = model_of(lambda x: Softmax(-1)(Pad("edge")(x, [0, 1, 0], [0, 0, 2])), X)
    module = tvm.ir.load_json(tvm.ir.save_json(opsetc.to_relax(model)))
    assert sorted(called_ops(module["main"])) == ["opsetc.Pad", "opsetc.Softmax"]
    assert_close(runner(module)(X)[0], opsetc.interpret(model, [X])["out0"])


def legalized(module, target=TVM_HOST):
    with target:
        return relax.transform.LegalizeOps()(module)


def layer(x):
    return Maximum()(MatMul()(x, noise(256, 256) / 16) + noise(256), 0.0)


def test_an_op_becomes_a_scheduled_kernel_for_the_current_target():
    module = opsetc.to_relax(model_of(MatMul(), noise(256, 256), noise(256, 256)))
    for cpu, lanes in (("x86-64-v3", 8), ("skylake-avx512", 16)):
        legal = legalized(module, tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu}))
        (launcher,) = (legal[name] for name in called_functions(legal))
        kernels = "".join(x.script() for x in launcher.attrs["opsetc.kernels"].on_host.values())
        assert "T.parallel" in launcher.script()
        assert max(map(int, re.findall(r"T\.Broadcast\(.*?, (\d+)\)", kernels))) == lanes


def test_neighbours_are_legalized_together_unless_the_function_says_otherwise():
    model = model_of(layer, x := noise(64, 256))
    fused = opsetc.to_relax(model)
    apart = tvm.IRModule({"main": fused["main"].without_attr("opsetc.fuse")})
    for module, count in ((fused, 1), (apart, 3)):
        legal = legalized(module)
        assert relax.analysis.check_well_formed(legal)
        assert len(called_functions(legal)) == count
        assert_close(runner(legal)(x), [*opsetc.interpret(model, [x]).values()])


def test_a_tensor_that_two_outputs_need_is_computed_once():
    def build(x):
        hidden = layer(x)
        return [hidden * 2, *Split(2).apply(Softmax(-1)(hidden), 0)[:1]]

    model = model_of(build, x := noise(64, 256))
    legal = legalized(opsetc.to_relax(model))
    assert sum("MatMul" in name for name in called_functions(legal)) == 1
    assert_close(runner(legal)(x), [*opsetc.interpret(model, [x]).values()])


def test_quantised_weights_reach_integer_kernels():
    rng = np.random.default_rng(0)
    model = opsetc.quantize(model_of(layer, x := noise(64, 256)), [{"in0": rng.standard_normal(x.shape, "float32")}])
    legal = legalized(opsetc.to_relax(model))
    assert any("IntegerConv" in name for name in called_functions(legal))
    assert_close(runner(legal)(x)[0], opsetc.compile(model).run([x])["out0"])


def test_stock_passes_go_round_the_kernels(caplog):
    """With no current target, ops are legalised one by one for TVM's default."""

    def build(x, pads):
        return Softmax(-1)(Pad()(MatMul()(x, noise(4, 6)) * 2 + 1, pads, pads))

    model = model_of(build, X, ints(0, 1, 2))
    module = relax.get_pipeline("zero")(opsetc.to_relax(model))
    run = runner(tvm.ir.load_json(tvm.ir.save_json(module)), None)
    assert "generic CPU" in caplog.text
    assert_close(run(X, ints(0, 1, 2))[0], opsetc.interpret(model, [X, ints(0, 1, 2)])["out0"])
    with pytest.raises(ValueError, match="negative"):
        run(X, ints(0, -9, 0))


@pytest.mark.parametrize("target", ["metal", {"kind": "llvm", "mtriple": "riscv64-linux-gnu"}], ids=["metal", "riscv"])
def test_a_target_without_kernels_is_refused(target):
    with pytest.raises(opsetc.Error, match=r"metal|riscv64"):
        tvm.compile(opsetc.to_relax(model_of(lambda x: -x, X)), tvm.target.Target(target))


def test_sizes_that_would_overflow_are_refused():
    model = model_of(lambda a, b: MatMul()(a, b), noise(2, 3), noise(3, 2), shapes={0: ("m", "k"), 1: ("k", "n")})
    with pytest.raises(ValueError, match="too large"):
        runner(opsetc.to_relax(model))(np.zeros((2**32, 0), "float32"), np.zeros((0, 2**32), "float32"))


def test_an_op_declared_later_is_registered():
    @op()
    class Stretch(Op):
        factors: tuple[float, ...]

        def expand(self, x):
            return x * list(self.factors)

    try:
        assert tvm.ir.Op.get("opsetc.Stretch").get_attr("FPurity")
        check_function(Stretch((1.0, 2.0, 3.0, 4.0)), [X])
    finally:
        del registry()["Stretch", 0]


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int8", "uint64"])
def test_element_types(dtype):
    x = noise(2, 3, 4, dtype=np.dtype(dtype))
    check_function(lambda x: [ReduceSum()(x * x + 1, [1]), Transpose()(x, [2, 0, 1]), x > 0], [x])


def test_nans_survive():
    x = np.array([[1, np.nan, 3], [np.inf, 0, -1]], "float32")
    check_function(lambda x: [ReduceMax()(x, [1]), Maximum()(x, -x), NotEqual()(x, x), x * 0, x - x], [x])


def test_symbolic_sizes_keep_their_names():
    def build(x):
        hidden = Softmax(-1)(MatMul()(x, noise(4, 6)))
        shape = concat([Gather()(ShapeOf()(x), [0, 1], 0), [2, -1]])
        return [Reshape()(hidden, shape), ReduceSum()(x, [1]), shape]

    model = model_of(build, X, shapes={0: ("batch", "sequence", 4)})
    check(model, [X], [noise(5, 1, 4)])
    check_function(lambda x: ReduceSum()(x, [1]), [X], [noise(2, 0, 4)], shapes={0: (2, "sequence", 4)})
    assert opsetc.to_relax(model)["main"].ret_ty.fields[1].shape.values[0].name == "batch"
    fixed = opsetc.to_relax(model, shapes={"in0": (7, 5, 4)})["main"]
    assert list(fixed.ret_ty.fields[0].shape.values) == [7, 5, 2, 3]


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pads_at_run_time(mode):
    run = check_function(Pad(mode), [X, ints(0, 2, 1), ints(1, 0, 3)], [X, ints(0, -1, 0), ints(0, 0, -2)])
    with pytest.raises(ValueError, match="negative"):
        run(X, ints(0, -9, 0), ints(0, 0, 0))


def test_shape_at_run_time():
    run = check_function(lambda x, shape: Reshape(True)(x, shape) + 1, [X, ints(0, -1)], [X, ints(-1, 8)])
    for wrong in (ints(5, 5), ints(-1, -1), ints(2**62 + 6, 4)):
        with pytest.raises(ValueError):
            run(X, wrong)


def test_axes_and_slices_at_run_time():
    check_function(ReduceSum(), [X, ints(0, -1)], [X, ints(1, 0)])
    check_function(Slice(), [X, ints(-1, 1), ints(-99, 2**63 - 1), ints(-2, 1), ints(2, 1)])


def test_nonzero_and_split():
    check_function(lambda x: [NonZero()(x > 0) * 2, *Split(2).apply(x, -1)], [X], [X * 0])


def test_checks_stop_the_run():
    def build(a, b):
        require(dims.equal(b.ints()[0] % 2, 0), "the first divisor is odd")
        return Divide()(a, b)

    run = check_function(build, [ints(7, -7), ints(2, 2)])
    with pytest.raises(ValueError, match="division by zero"):
        run(ints(7, 7), ints(2, 0))
    with pytest.raises(ValueError, match="is odd"):
        run(ints(7, 7), ints(3, 1))


def test_branches():
    check_function(lambda c, x: branch(c, lambda: [x * 2], lambda: [concat([x, x])]), [True, X], [False, X])


def test_loops():
    check_function(growing_loop, *([np.int64(trips), X] for trips in (9, 0, 1)))


def test_a_long_loop_does_not_exhaust_the_stack():
    model = model_of(lambda n: repeat(n, [constant(0)], lambda i, total: [True, total + i]), np.array(0))
    assert runner(opsetc.to_relax(model))(np.int64(50_000)) == [50_000 * 49_999 // 2]


def test_an_impure_op_runs_in_every_iteration():
    module = opsetc.to_relax(model_of(lambda n: repeat(n, [], lambda i: [True, FreshSeeds()()]), np.array(0)))
    relax.analysis.well_formed(module)
    assert len(set(runner(module)(np.int64(5))[0][:, 0])) == 5


def test_state_is_refused():
    with pytest.raises(opsetc.ModelError, match=r"ReadValue.*keeps no state"):
        opsetc.to_relax(model_of(ReadValue("total"), X))


@pytest.mark.parametrize("pipeline", ["default", opsetc.relax.pipeline(TVM_HOST)], ids=["default", "ours"])
@pytest.mark.parametrize("path", OPSET_CASES[::EVERY], ids=lambda path: path.stem)
def test_opset_case(path, pipeline):
    assert_close(runner(opsetc.to_relax(path), pipeline=pipeline)(*arrays_of(path, "in")), arrays_of(path, "out"))
