"""How TFLite and Circle files are read: dynamic shapes, packed constants, and what is refused."""

import platform

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from circle_schema import circle

import opsetc
from opsetc.graph import constant
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.fixed_point import HighMultiply, RoundingShift
from opsetc.relay_ops.core.matmul import BatchMatMul
from support import assert_close, check, noise
from support.litert_oracle import Net, Numbers, Spec


def classifier(batch=1):
    net, numbers = Net(), Numbers("int8")
    x = net.input(numbers.array(batch, 6, 6, 3), (0.02, -3))
    net.graph.tensors[x].shapeSignature = [-1, -1, 6, 3]
    operands = [x, net.constant(noise(16, 3, 3, 3, dtype="int8"), (0.02, 0)), net.constant([0] * 16, (4e-4, 0))]
    x = net.op("CONV_2D", operands, numbers.out(), "Conv2D", stride_w=2, stride_h=2, inner=True)
    x = net.op("MEAN", [x, net.constant([1, 2])], numbers.out(), "Reducer", inner=True)
    net.op("SOFTMAX", [x], Spec("int8", (1 / 256, -128)), "Softmax", beta=1.0)
    return net


def test_dynamic_sizes_stay_dynamic_unless_they_are_set(tmp_path):
    net = classifier(batch=3)
    path = net.save(tmp_path)
    assert opsetc.read(path).inputs[0].shape == (None, None, 6, 3)
    assert opsetc.read(path, {"input_0": (2, 9, 6, 3)}).outputs[0].shape == (2, 16)
    net.check(tmp_path)


def test_sparse_and_4_bit_constants(tmp_path):
    net = Net()
    sparse = net.constant(noise(12))
    tensor = net.graph.tensors[sparse]
    tensor.shape, tensor.sparsity = [4, 6], schema.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    tensor.sparsity.dimMetadata = levels = [schema.DimensionMetadataT() for _ in range(4)]
    levels[0].denseSize = levels[2].denseSize = levels[3].denseSize = 2
    columns = levels[1]
    columns.format, columns.arraySegmentsType, columns.arrayIndicesType = 1, 1, 1
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values, columns.arrayIndices.values = [0, 2, 3], [0, 2, 1]
    net.op("DENSIFY", [sparse], Spec())
    packed = net.constant(Numbers("int8").array(6), (0.1, 0))
    net.graph.tensors[packed].shape, net.graph.tensors[packed].type = [3, 4], schema.TensorType.INT4
    net.op(
        "FULLY_CONNECTED",
        [net.input(noise(2, 4, dtype="int8"), (0.1, 0)), packed, None],
        Spec("int8", (0.02, 0)),
        "FullyConnected",
    )
    net.check(tmp_path)


@pytest.mark.parametrize(("code", "table", "axes"), [(-2, "InstanceNorm", (1, 2)), (-6, "RmsNorm", (3,))])
def test_circles_own_normalisations(code, table, axes, tmp_path):
    net, x, gamma, beta = Net(), noise(2, 3, 4, 5), noise(5), noise(5, seed=1)
    net.op("ADD", [net.input(x), net.constant(gamma), *[net.constant(beta)] * (code == -2)], Spec())
    net.model.operatorCodes[0].builtinCode = code
    operator = net.graph.operators[0]
    operator.builtinOptions = getattr(getattr(circle, f"{table}Options"), f"{table}OptionsT")()
    operator.builtinOptions.epsilon = 0.1
    operator.builtinOptionsType = getattr(circle.BuiltinOptions.BuiltinOptions, f"{table}Options")
    builder = flatbuffers.Builder()
    builder.Finish(net.model.Pack(builder), b"CIR0")
    (tmp_path / "net.circle").write_bytes(builder.Output())
    centred = x - x.mean(axes, keepdims=True) if code == -2 else x
    want = centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 0.1) * gamma + beta * (code == -2)
    assert_close(*opsetc.interpret(tmp_path / "net.circle", [x]).values(), want)


def test_custom_and_unsupported_ops_are_all_named(tmp_path):
    net = Net()
    x = net.input(noise(2))
    net.op("CUSTOM", [x], Spec(), custom="NGramHash")
    net.op("SKIP_GRAM", [x], Spec())
    with pytest.raises(opsetc.ModelError, match=r"CUSTOM NGramHash .*; SKIP_GRAM \(node"):
        opsetc.read(net.save(tmp_path))


def test_a_bad_operator_is_named(tmp_path):
    net = Net()
    net.op("CONV_2D", [net.input(noise(1, 4, 4, 3)), None], Spec())
    with pytest.raises(opsetc.ModelError, match=r"node 'CONV_2D_1' \(CONV_2D\): input 1 \(weights\) is missing"):
        opsetc.read(net.save(tmp_path))


def test_an_index_out_of_range_is_an_error(tmp_path):
    net = Net()
    net.op("GATHER", [net.constant(noise(3, 2)), net.input(np.int32([3]))], Spec())
    with pytest.raises(opsetc.Error, match="out of range"):
        opsetc.compile(net.save(tmp_path)).run(net.feeds)


@pytest.mark.parametrize("empty", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_an_op_s_code(empty, tmp_path):
    net = Net()
    net.op("MUL", [net.input(noise(5)), net.input(noise(5, seed=1))], Spec(), "Mul")
    setattr(net.model.operatorCodes[0], empty, 0)
    net.check(tmp_path)


def test_a_slice_s_lists_may_have_dynamic_lengths(tmp_path):
    net = Net()
    operands = [net.input(noise(4, 5)), net.input(np.int32([1, 2])), net.input(np.int32([2, -1]))]
    for index in operands[1:]:
        net.graph.tensors[index].shapeSignature = [-1]
    net.op("SLICE", operands, Spec())
    net.check(tmp_path)
    with pytest.raises(opsetc.Error, match="SLICE_3"):
        opsetc.compile(net.save(tmp_path)).run([noise(4, 5), np.int32([1]), np.int32([2])])


def test_a_damaged_file_is_a_model_error(tmp_path):
    content, path, rng = classifier().content(), tmp_path / "net.tflite", np.random.default_rng(0)
    for length in range(1, len(content) - 16, 97):
        path.write_bytes(content[:length])
        with pytest.raises(opsetc.ModelError, match=r"damaged|not a TFLite"):
            opsetc.read(path)
    refused = 0
    for _ in range(400):
        changed = np.frombuffer(content, "uint8").copy()
        changed[rng.integers(len(content), size=2)] = rng.choice([0, 1, 2, 127, 255], 2)
        path.write_bytes(changed)
        try:
            opsetc.read(path)
        except opsetc.ModelError:
            refused += 1
    assert refused > 100


def test_fixed_point_steps_round_as_defined():
    x = np.concatenate([Numbers("int32").array(200), np.arange(-8, 8), [2**31 - 1, -(2**31)]]).astype("int32")
    factors, counts = np.abs(Numbers("int32", 1).array(len(x))), np.arange(len(x), dtype="int32") % 32
    high = [(int(a) * int(b) + 2**30) // 2**31 for a, b in zip(x, factors)]
    shifted = [
        np.sign(a) * ((2 * abs(int(a)) + 2 ** int(n)) // 2 ** (int(n) + 1)) for a, n in zip(x.astype("int64"), counts)
    ]
    want = [np.int32(high), np.int32(shifted)]
    check(lambda x, m, n: [HighMultiply()(x, m), RoundingShift()(x, n)], x, factors, counts, want=want)


@pytest.mark.parametrize("target", ["host", "x86-64-v2"][: 1 + (platform.machine() == "x86_64")])
def test_fixed_point_steps_work_on_the_vectors_of_an_epilogue(target):
    def build(x):
        sums = cast(BatchMatMul()(x, constant(np.eye(64, dtype="float32"))), "int32")
        high = HighMultiply()(sums, constant(Numbers("int32", 1).array(64)))
        return RoundingShift()(high, constant(np.arange(64) % 32, "int32"))

    check(build, Numbers("int32").array(24, 64).astype("float32"), target=target)


def test_a_vanishing_output_scale_saturates(tmp_path):
    """LiteRT shifts by more than the width of its integers here, so the expected values are the definition's."""
    net = Net()
    x = net.input(np.int8([-128, 2, 3, 4, 127]), (0.02, 3))
    net.op("MUL", [x, net.constant(np.int8([1]), (0.004, 0))], Spec("int8", (3e-35, 7)), "Mul")
    assert_close(*opsetc.compile(net.save(tmp_path)).run(net.feeds).values(), np.int8([-128, -128, 7, 127, 127]))
