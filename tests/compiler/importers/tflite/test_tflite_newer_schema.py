"""The parts of LiteRT's schema that the bindings lack: each is read, or refused by name."""

import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import opsetc
from support import assert_close, noise
from support.litert_oracle import Net, Numbers, Spec


def retyped(net, raw, kind, shape, quantization=None):
    index = net.constant(raw, quantization)
    net.graph.tensors[index].shape, net.graph.tensors[index].type = shape, getattr(schema.TensorType, kind)
    return index


def test_new_element_types(tmp_path):
    net, raw = Net(), Numbers("uint8").array(32)
    net.op("DEQUANTIZE", [retyped(net, raw[:4], "INT2", [3, 5], (0.5, 0))], Spec())
    net.op("DEQUANTIZE", [retyped(net, raw[:8], "UINT4", [3, 5], (0.5, 7))], Spec())
    weights = retyped(net, raw, "INT2", [4, 32], ([0.1, 0.2, 0.3, 0.4], 0))
    net.op("FULLY_CONNECTED", [net.input(noise(2, 32)), weights, None], Spec(), "FullyConnected")
    x = net.input(noise(2, 32, dtype="int8"), (0.1, 3))
    net.op("FULLY_CONNECTED", [x, weights, None], Spec("int8", (0.1, 0)), "FullyConnected")
    net.op("EMBEDDING_LOOKUP", [net.input(np.int32([3, 0])), weights], Spec())
    net.check(tmp_path)


@pytest.mark.parametrize("kind", ["FLOAT8_E4M3FN", "FLOAT8_E5M2"])
def test_8_bit_floats(kind, tmp_path):
    net, numbers = Net(), noise(6).astype(getattr(ml_dtypes, kind.lower()))
    net.op("DEQUANTIZE", [retyped(net, numbers.view("uint8"), kind, [6])], Spec())
    assert_close(*opsetc.interpret(net.save(tmp_path)).values(), numbers.astype("float32"))


def with_details(net, codes, details):
    index = net.constant(codes)
    kind = getattr(schema.QuantizationDetails, type(details).__name__[:-1])
    net.graph.tensors[index].quantization = schema.QuantizationParametersT(detailsType=kind, details=details)
    net.op("DEQUANTIZE", [index], Spec())


def test_blocks_along_several_axes(tmp_path):
    net, codes, scales = Net(), Numbers("int8").array(4, 6), np.float16([[1, 2], [0.5, 3]])
    with_details(net, codes, schema.BlockwiseQuantizationT(net.constant(scales), -1, 0, [2, 3]))
    assert_close(*opsetc.interpret(net.save(tmp_path)).values(), codes * np.kron(scales, np.ones((2, 3), "float32")))


def test_multi_axis_quantisation_is_refused(tmp_path):
    net = Net()
    with_details(net, np.int8([[1]]), schema.MultiAxisQuantizationT(net.constant([1.0]), -1, 0, [0, 1]))
    with pytest.raises(opsetc.ModelError, match="MultiAxisQuantization, is not supported"):
        opsetc.read(net.save(tmp_path))


def test_a_quant_spec_and_a_new_op_are_refused(tmp_path):
    net = Net()
    operands = [net.input(noise(2, 4)), net.constant(noise(3, 4))]
    net.op("FULLY_CONNECTED", operands, Spec(), "FullyConnected", quant_spec=[])
    assert opsetc.read(net.save(tmp_path)).outputs[0].shape == (2, 3)
    net.op("FULLY_CONNECTED", operands, Spec(), "FullyConnected", quant_spec=list(flexbuffers.Dumps({"spec": "a4w2"})))
    net.op("STABLEHLO_CASE", operands, Spec())
    with pytest.raises(opsetc.ModelError, match=r"FULLY_CONNECTED with quant_spec \(node .*; STABLEHLO_CASE"):
        opsetc.read(net.save(tmp_path))


def external_sum(folder, name="my weights.bin", **changes):
    net = Net()
    weights = net.tensor(Spec(shape=(3,)))
    net.op("ADD", [net.input(noise(3)), weights], Spec())
    net.graph.tensors[weights].externalBuffer = 2**31 + 1
    net.model.externalBufferGroups = [schema.ExternalBufferGroupT("unused"), schema.ExternalBufferGroupT(name)]
    fields = {"id": 2**31 + 1, "group": 1, "offset": 5, "length": 12, "packing": "unpacked"} | changes
    net.model.externalBuffers = [schema.ExternalBufferT(**fields)]
    (folder / "my weights.bin").write_bytes(bytes(5) + np.float32([1, 2, 3]).tobytes())
    return net.save(folder)


def test_an_external_buffer_is_read(tmp_path):
    model = opsetc.read(external_sum(tmp_path))
    assert_close(*opsetc.interpret(model, [np.float32([10, 20, 30])]).values(), np.float32([11, 22, 33]))
    assert [path.name for path in model.data_files] == ["my weights.bin"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "../weights.bin"}, "outside the model's folder"),
        ({"name": "absent.bin"}, "no such file"),
        ({"offset": 6}, "past the end of 'my weights.bin'"),
        ({"length": 8}, "2 elements for the shape"),
        ({"packing": "tiled"}, "the packing 'tiled'"),
        ({"id": 3}, "does not list"),
        ({"group": 2}, "does not list"),
    ],
)
def test_a_bad_external_buffer_is_named(changes, message, tmp_path):
    with pytest.raises(opsetc.ModelError, match=f"tensor 't_0'.*{message}"):
        opsetc.read(external_sum(tmp_path, **changes))
