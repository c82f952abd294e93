"""`opsetc.relax.pipeline`, on modules in TVM's ops and with kernels of the user's own. NumPy gives what is expected."""

import logging

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend.onnx import from_onnx
from tvm.script import tirx as T

import opsetc
from opsetc.records import Record, append_records
from opsetc.relax import relax_call
from opsetc.relay_ops.opset.matrix.matmul import MatMul
from support import HOST, assert_close, model_of, noise
from support.relax_vm import TVM_HOST, modules_in, runner

R = relax.op
WEIGHTS = noise(32, 48) / 6


def module_of(build, *types, dataflow=True, pure=True):
    """The module whose `main` returns `build(builder, *parameters)`."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var(f"x{i}", type) for i, type in enumerate(types)]
    with builder.function("main", parameters, pure=pure):
        if dataflow and pure:
            with builder.dataflow():
                result = builder.emit_output(build(builder, *parameters))
        else:
            result = builder.emit(build(builder, *parameters))
        builder.emit_func_output(result)
    return builder.get()


def floats(*shape):
    return relax.TensorType(shape, "float32")


def built(module, **options):
    """Its runner, and the names of the functions that are ours, and of those that TVM made."""
    lowered = opsetc.relax.pipeline(TVM_HOST, **options)(module)
    functions = {name.name_hint: x for name, x in lowered.functions_items() if isinstance(x, tirx.PrimFunc)}
    ours = [name for name, x in functions.items() if "opsetc.kernels" in x.attrs]
    theirs = [name for name in functions if name not in ours and not name.startswith(("shape_func", "compute_"))]
    return runner(lowered, pipeline=None), ours, theirs


def cubed(builder, x):
    return builder.emit_te(lambda x: te.compute(x.shape, lambda *i: x[i] * x[i] * x[i]), x, primfunc_name_hint="cubed")


def test_tvms_ops_and_ours_are_fused_on_symbolic_shapes():
    def build(builder, x):
        return R.nn.relu(builder.emit(relax_call(MatMul(), [x, relax.const(WEIGHTS)])) + relax.const(noise(48)))

    run, ours, theirs = built(module_of(build, floats(tirx.Var("n", "int64"), 32)))
    assert (len(ours), theirs) == (1, [])
    for rows in (0, 1, 7, 700):
        assert_close(run(noise(rows, 32))[0], np.maximum(noise(rows, 32) @ WEIGHTS + noise(48), 0))


def test_a_users_kernel_stays_between_ours():
    def build(builder, x):
        weights = builder.emit(R.permute_dims(relax.const(WEIGHTS.T.copy())))  # read on both sides of the kernel
        first = builder.emit(R.matmul(x, weights))
        return relax.Tuple([R.matmul(cubed(builder, first), R.permute_dims(weights)), first])

    run, ours, theirs = built(module_of(build, floats(tirx.Var("n", "int64"), 32)))
    first = noise(5, 32) @ WEIGHTS
    assert (len(ours), theirs) == (2, ["cubed"])
    assert_close(run(noise(5, 32)), [first**3 @ WEIGHTS.T, first])


def test_sizes_and_shapes_pass_to_what_comes_after_a_run():
    def build(builder, x, shape):
        count = tirx.Var("count", "int64")
        found = builder.match_cast(R.nonzero(x), relax.TensorType([1, count], "int64"))
        sizes = builder.emit(R.shape_of(found))
        later = cubed(builder, builder.emit(R.astype(found, "float32")))
        return relax.Tuple([later + R.ones(sizes, "float32"), R.reshape(R.exp(x), shape)])

    rows, columns = tirx.Var("rows", "int64"), tirx.Var("columns", "int64")
    module = module_of(build, floats(rows * columns), relax.ShapeType([rows, columns]))
    machine = relax.VirtualMachine(
        tvm.compile(module, TVM_HOST, relax_pipeline=opsetc.relax.pipeline(TVM_HOST)), tvm.cpu()
    )
    for x in (np.array([0, 2, 0, 1, 1, 0], "float32"), np.zeros(6, "float32")):
        got = machine["main"](tvm.runtime.tensor(x), tvm.runtime.ShapeTuple([2, 3]))
        assert_close([y.numpy() for y in got], [np.float32(np.nonzero(x)) ** 3 + 1, np.exp(x).reshape(2, 3)])


def test_the_sides_of_a_branch_that_stays_with_tvm_get_our_kernels():
    def build(builder, condition, x):
        def side(write):
            builder._begin_binding_block()
            result = builder.emit(write())
            return relax.SeqExpr([builder._end_block()], result)

        return relax.If(condition, side(lambda: cubed(builder, builder.emit(R.tanh(x)))), side(lambda: x - x))

    run, ours, theirs = built(module_of(build, relax.TensorType([], "bool"), floats(3), dataflow=False))
    x = np.array([1, np.inf, np.nan], "float32")
    assert (len(ours), theirs) == (2, ["cubed"])
    assert_close(run(True, x)[0], np.tanh(x) ** 3)
    np.testing.assert_array_equal(run(False, x)[0], [0, np.nan, np.nan])


@T.prim_func(private=True, s_tir=True)
def increment(a: T.Buffer((4,), "float32")):
    for i in range(4):
        with T.sblock("increment"):
            j = T.axis.spatial(4, i)
            a[j] = a[j] + T.float32(1)


def test_a_kernel_that_writes_in_place_changes_no_constant_and_no_input():
    def build(builder, x):
        name = builder.add_func(increment, "increment")
        fresh = [builder.emit(R.zeros([4], "float32")), builder.emit(R.astype(x, "float32") * relax.const(1.0))]
        return relax.Tuple([*(R.call_tir_inplace(name, [y], [0], [floats(4)]) for y in fresh), R.negative(x)])

    run, *_ = built(module_of(build, floats(4)))
    for _ in range(2):
        assert_close(run(noise(4)), [np.ones(4, "float32"), noise(4) + 1, -noise(4)])


def test_a_write_in_place_reaches_the_callers_tensor_through_its_other_names():
    def build(builder, x):
        same = builder.emit(builder.emit(relax.Tuple([builder.match_cast(x, floats(4))]))[0])
        return R.negative(R.call_tir_inplace(builder.add_func(increment, "increment"), [same], [0], [floats(4)]))

    module, cache = module_of(build, floats(tirx.Var("n", "int64"))), tvm.runtime.tensor(noise(4))
    executable = tvm.compile(module, TVM_HOST, relax_pipeline=opsetc.relax.pipeline(TVM_HOST))
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](cache)
    assert_close([cache.numpy(), result.numpy()], [noise(4) + 1, -noise(4) - 1])


def test_a_kernel_that_is_called_directly_leaves_nothing_for_the_next_run():
    def build(builder, x):
        builder.emit(relax.Call(builder.add_func(increment, "increment"), [y := builder.emit(R.zeros([4], "float32"))]))
        return x + y

    run, *_ = built(module_of(build, floats(4), pure=False))
    for _ in range(2):
        assert_close(run(noise(4))[0], noise(4) + 1)


def test_an_assertion_before_a_users_kernel_holds():
    def build(builder, x):
        builder.emit(R.assert_op(R.min(x) > relax.const(0.0), format="not positive"))
        return cubed(builder, x)

    run, *_ = built(module_of(build, floats(2), pure=False))
    assert_close(run(np.float32([1, 2]))[0], np.float32([1, 8]))
    with pytest.raises(AssertionError, match="not positive"):
        run(np.float32([1, -2]))


def test_a_result_that_waits_for_a_check_keeps_its_memory():
    def build(builder, x):
        later = first = builder.emit(x + x)
        builder.match_cast(R.nonzero(first), relax.TensorType([1, 3], "int64"))
        for _ in range(3):
            later = cubed(builder, later)
        return later - first

    run, *_ = built(module_of(build, floats(4)))
    x = np.float32([0, 0.25, 0.5, -0.375])
    assert_close(run(x)[0], (2 * x) ** 27 - 2 * x)
    with pytest.raises(ValueError, match="its type declares"):
        run(x + 1)


def test_an_op_that_the_importer_refuses_stays_with_tvm():
    """Only a closer look shows it: the op is known, but not with this layout."""

    def build(builder, x):
        return R.nn.relu(R.nn.max_pool2d(R.negative(x), (2, 2), (2, 2), layout="NCHW4c"))

    run, ours, theirs = built(module_of(build, floats(1, 1, 4, 4, 4)))
    x = noise(1, 1, 4, 4, 4)
    assert (len(ours), theirs) == (2, ["max_pool2d"])
    assert_close(run(x)[0], np.maximum((-x).reshape(1, 1, 2, 2, 2, 2, 4).max((3, 5)), 0))


def test_integer_layers_from_tvms_onnx_front_end_run_on_bytes():
    text = """<ir_version: 8, opset_import: ["": 17]>
        net (uint8[3, 5, 32] x, uint8 zero) => (int32[3, 5, 48] y) { y = MatMulInteger(x, weights, zero) }"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.integers(-64, 64, (32, 48), "int8"), "weights"))
    feeds = {"x": rng.integers(0, 256, (3, 5, 32), "uint8"), "zero": np.array(131, "uint8")}
    run, ours, theirs = built(from_onnx(model))
    assert "IntegerConv" in "".join(ours) and not theirs
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_array_equal(run(*feeds.values()), want)


def test_records_and_precision_choose_the_kernels(tmp_path, caplog):
    model, records = model_of(lambda x: MatMul()(x, WEIGHTS), x := noise(64, 32)), tmp_path / "records.jsonl"
    (kernel,) = opsetc.compile(model, threads=1).description["kernels"]
    setting = kernel["parameters"] | {"rows": 1}
    assert setting.keys() == kernel["parameters"].keys() and setting != kernel["parameters"]
    append_records(records, [Record("choice", kernel["workload"], HOST.name, 1, "f32", setting, 1e-6)])

    def code(**options):
        pipeline = opsetc.relax.pipeline(TVM_HOST, **options)
        executable = tvm.compile(opsetc.to_relax(model), TVM_HOST, relax_pipeline=pipeline)
        assert_close(runner(executable)(x)[0], x @ WEIGHTS)
        return modules_in(executable.mod)[-1].inspect_source("asm").count("vfmadd")

    with caplog.at_level(logging.INFO, "opsetc"):
        assert code(records=records) != code()
        code(records=records, precision="fast")
    assert [x.getMessage().partition(" covers ")[2] for x in caplog.records] == ["1 of 1 workloads", "0 of 1 workloads"]
    with pytest.raises(opsetc.Error, match="precision"):
        opsetc.relax.pipeline(TVM_HOST, precision="f16")
    with pytest.raises(opsetc.Error, match=r"missing\.jsonl"):
        opsetc.relax.pipeline(TVM_HOST, tmp_path / "missing.jsonl")
