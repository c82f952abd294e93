"""Reading and writing OpenVINO IR: its spellings, its packed constants, and broken files."""

import re
import subprocess
import sys

import numpy as np
import openvino
import pytest
from openvino import opset13

import opsetc
from opsetc.graph import Graph, Value, constant, dims, parameter, vector
from opsetc.relay_ops import Op, op
from opsetc.relay_ops.activations import Silu
from opsetc.relay_ops.core.arithmetic import equal
from opsetc.relay_ops.core.control_flow import branch, repeat
from opsetc.relay_ops.core.conversion import Convert, cast
from opsetc.relay_ops.core.convolution import convolve
from opsetc.relay_ops.core.movement import arange, broadcast_to, flip, item, narrow, pad, take
from opsetc.relay_ops.core.normalization import Standardize
from opsetc.relay_ops.core.pooling import average_pool, pool
from opsetc.relay_ops.core.quantization import Dequantize, Quantize
from opsetc.relay_ops.core.reductions import reduce
from opsetc.relay_ops.core.scans import scan
from opsetc.relay_ops.core.shapes import reshape
from opsetc.relay_ops.core.windows import padded_windows
from opsetc.relay_ops.declaration import INTERNAL
from opsetc.relay_ops.opset.infrastructure import If
from opsetc.relay_ops.opset.matrix.linear_algebra import Determinant
from opsetc.relay_ops.opset.movement.scattering import scatter
from opsetc.relay_ops.opset.shapes import ShapeOf
from opsetc.relay_ops.opset.sort import top_k
from support import SHARED, assert_close, model_of, needs_shared, noise
from support.onnx_oracle import parse
from support.openvino_oracle import check_with_openvino, core, run_openvino

NET = """<?xml version="1.0"?>
<net name="small" version="10">
<layers>
<layer id="0" name="x" type="Parameter" version="opset1">
    <data shape="2,3" element_type="f32"/><output><port id="0"/></output>
</layer>
<layer id="1" name="bias" type="Const" version="opset1">
    <data element_type="f32" shape="3" offset="1" size="12"/><output><port id="1"/></output>
</layer>
<layer id="2" name="sum" type="Add" version="opset1">
    <data auto_broadcast="numpy"/><input><port id="0"/><port id="1"/></input><output><port id="2"/></output>
</layer>
<layer id="3" name="act" type="ReLU" version="opset1">
    <input><port id="0"/></input><output><port id="1"/></output>
</layer>
<layer id="4" name="end" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers>
<edges>
<edge from-layer="0" from-port="0" to-layer="2" to-port="0"/>
<edge from-layer="1" from-port="1" to-layer="2" to-port="1"/>
<edge from-layer="2" from-port="2" to-layer="3" to-port="0"/>
<edge from-layer="3" from-port="1" to-layer="4" to-port="0"/>
</edges>
</net>
"""
X, BIAS = noise(2, 3), noise(3)
WEIGHTS = b"?" + BIAS.tobytes()


def small_net(folder, *changes, weights=WEIGHTS):
    text = NET
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "net.xml").write_text(text)
    if weights is not None:
        (folder / "net.bin").write_bytes(weights)
    return folder / "net.xml"


def test_a_file_from_windows(tmp_path):
    (tmp_path / "MY NET.XML").write_text(NET, "utf-8-sig", newline="\r\n")
    (tmp_path / "MY NET.BIN").write_bytes(WEIGHTS)
    assert_close(opsetc.compile(tmp_path / "MY NET.XML").run({"x": X})["act"], np.maximum(X + BIAS, 0))


def test_reading_and_interpreting_do_not_import_tvm(tmp_path):
    script = "import sys, numpy, opsetc; opsetc.interpret(sys.argv[1], [numpy.ones((2, 3), 'f')]); print(*sys.modules)"
    assert "tvm" not in subprocess.check_output([sys.executable, "-c", script, small_net(tmp_path)], text=True).split()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</net>", "", "the XML is malformed"),
        ('version="1.0"', 'version="1.0" encoding="nonsense"', "the XML is malformed"),
        ("<net ", '<!DOCTYPE net [<!ENTITY a "b">]><net ', "entities are not allowed"),
        ("<edges>", '<pre-process><channel id="0"/></pre-process><edges>', "pre-process"),
        ('version="10"', 'version="7"', "IR version 7"),
        ('<layer id="3"', '<layer id="2"', "the same id"),
        ('<layer id="3"', '<layer id="three"', "must be an integer"),
        ('from-layer="0"', 'from-layer="9"', "layer 9, which does not exist"),
        ('from-port="2"', 'from-port="5"', "port 5 of layer 'sum'"),
        ('to-port="1"', 'to-port="7"', "port 7 of layer 'sum'"),
        ('to-port="1"', 'to-port="0"', "two edges"),
        ('<edge from-layer="1" from-port="1" to-layer="2" to-port="1"/>', "", "no edge leads to port 1"),
        ('from-layer="1" from-port="1"', 'from-layer="3" from-port="1"', "cycle"),
        ('type="Result"', 'type="ReLU"', "no Result"),
        ('auto_broadcast="numpy"', 'colour="red"', r"node 'sum' \(Add\): unknown attribute 'colour'"),
        ('auto_broadcast="numpy"', 'auto_broadcast="magic"', "expected one of"),
        ('type="ReLU"', 'type="Clamp"', "'min' is missing"),
        ('type="ReLU"', 'type="Add"', "takes 2 inputs, got 1"),
        ('type="ReLU"', 'type="TensorIterator"', "lacks <body>"),
        ('type="ReLU"', 'type="Mish"', r"Mish of opset1 \(node 'act'\)"),
        ('type="ReLU" version="opset1"', 'type="Cast" version="extension"', "Cast of extension"),
        ('shape="2,3"', 'shape="2,x"', "is not a shape"),
        ('shape="2,3"', 'shape="2,4"', "do not broadcast"),
        ('shape="2,3"', 'shape="..."', "give 'x' a shape"),
        ('shape="3"', 'shape="?"', "dynamic shape"),
        ('shape="3"', 'shape="-3"', "negative size"),
        ('shape="3"', 'shape="99999999,99999999"', "larger than the limit"),
        ('size="12"', 'size="8"', "need 12 bytes"),
        ('offset="1"', 'offset="-1"', "at offset -1"),
        ('element_type="f32"', 'element_type="string"', "'string' is not supported"),
    ],
)
def test_a_broken_file_is_a_model_error(tmp_path, old, new, message):
    with pytest.raises(opsetc.ModelError, match=f"net.xml: .*{message}"):
        opsetc.read(small_net(tmp_path, (old, new)))


@pytest.mark.parametrize(
    ("weights", "message"), [(None, "cannot read"), (b"", "too short"), (WEIGHTS[:-1], "too short")]
)
def test_missing_or_short_weights(tmp_path, weights, message):
    with pytest.raises(opsetc.ModelError, match=message) as caught:
        opsetc.read(small_net(tmp_path, weights=weights))
    assert "net.bin" in str(caught.value)


def test_no_attribute_of_a_file_with_bodies_can_cause_a_traceback(tmp_path):
    def build(x, flag):
        return repeat(2, [x], lambda _, x: [True, *branch(flag, lambda: [-x], lambda: [x + 1]), x])

    model_of(build, X, np.array(True)).save(path := tmp_path / "net.xml")
    text, refusals = path.read_text(), 0
    for found in re.finditer(r'="([^"]*)"', text):
        for wrong in ("", "-1", "1", "Result"):
            path.write_text(text[: found.start(1)] + wrong + text[found.end(1) :])
            try:
                opsetc.read(path)
            except opsetc.ModelError:
                refusals += 1
    assert refusals


def test_a_branch_that_fixed_shapes_rule_out_need_not_fit_them(tmp_path):
    def build(x):
        is_pair = equal(item(ShapeOf()(x), 0, 0), 2)
        bodies = [Graph.trace([parameter([dims.symbol()], "f32")], f) for f in (lambda x: [x * [1, 2]], lambda x: [-x])]
        return If(*bodies, (1,), (1,))(is_pair, x)

    model_of(build, BIAS, shapes={0: ["n"]}).save(path := tmp_path / "net.xml")
    assert_close(opsetc.compile(path, shapes={"in0": (3,)}).run([BIAS])["out0"], -BIAS)


@pytest.mark.parametrize(
    "node",
    [
        "Squeeze(x)",
        """If(is_long) <then_branch = a () => (t) { t = Neg(x) },
            else_branch = b () => (e) { e = ReduceSum<keepdims = 0>(x) }>""",
    ],
)
def test_a_model_of_which_one_case_was_not_converted_is_not_written(tmp_path, node):
    text = f"g (float[n] x) => (y) {{ n = Size(x) is_long = Greater(n, one) z = {node} y = Concat<axis = 0>(z, z) }}"
    proto = parse(text, one=np.int64(1))
    with pytest.raises(opsetc.ModelError, match="node 'z' needs a run-time check"):
        opsetc.read(proto).save(tmp_path / "net.xml")
    assert not list(tmp_path.iterdir())
    assert_close(run_openvino(opsetc.read(proto, {"x": (3,)}), [noise(3)]), [opsetc.interpret(proto, [noise(3)])["y"]])


def test_unsupported_ops_are_listed_together(tmp_path):
    with pytest.raises(opsetc.ModelError, match=r"Bar of opset1 \(node 'act'\); Foo of opset1 \(node 'sum'\)"):
        opsetc.read(small_net(tmp_path, ('"Add"', '"Foo"'), ('"ReLU"', '"Bar"')))


def test_a_layer_outside_the_opsets_finds_the_users_op(tmp_path):
    @op(INTERNAL)
    class ScaledBy(Op):
        factor: float

        def expand(self, x: Value) -> Value:
            return x * self.factor

    path = small_net(tmp_path, ('"ReLU" version="opset1">', '"ScaledBy" version="extension"><data factor="2.5"/>'))
    assert_close(opsetc.interpret(path, [X])["act"], (X + BIAS) * np.float32(2.5))


def test_ranges_are_checked_and_written_back(tmp_path):
    opsetc.read(small_net(tmp_path, ('shape="2,3"', 'shape="1..4,3"'))).save(path := tmp_path / "copy.xml")
    assert core().read_model(path).input().partial_shape == openvino.PartialShape("[1..4,3]")
    with pytest.raises(opsetc.InputError, match="from 1 to 4"):
        opsetc.interpret(path, [noise(5, 3)])
    with pytest.raises(opsetc.ModelError, match="does not fit"):
        opsetc.read(path, {"x": (5, 3)})


@pytest.mark.parametrize("declared", ["?,3", "-1,-1", "2..,3", "..9,3", "..."])
def test_shapes_fix_what_is_dynamic(tmp_path, declared):
    model = opsetc.read(small_net(tmp_path, ('shape="2,3"', f'shape="{declared}"')), {"x": (7, 3)})
    assert model.outputs[0].shape == (7, 3)


@pytest.mark.parametrize("kind", ["u1", "u2", "u4", "i4", "nf4", "f4e2m1", "f8e4m3", "f8e5m2", "f8e8m0", "f16", "bf16"])
def test_narrow_constants_agree_with_openvino_both_ways(tmp_path, kind):
    tensor = openvino.Tensor(getattr(openvino.Type, kind), [3, 11])
    raw = tensor.data.view("uint8")
    raw[...] = np.random.default_rng(0).integers(0, 256, raw.shape) & (
        0xFF if tensor.element_type.bitwidth < 8 else 0xBB
    )
    x = opset13.parameter([3, 11], np.float32, name="x")
    decoded = opset13.convert(opset13.constant(tensor), np.float32)
    openvino.save_model(openvino.Model([x * decoded], [x]), path := tmp_path / "net.xml", compress_to_fp16=False)
    ones, model = [np.ones((3, 11), "float32")], opsetc.read(path)
    (want,) = run_openvino(path, ones)
    for (got,) in (opsetc.interpret(model, ones).values(), run_openvino(model, ones)):
        np.testing.assert_allclose(got, want, rtol=0, atol=np.finfo("float32").tiny)  # it flushes subnormals


def test_f16_weights_stay_compressed(tmp_path):
    weights = noise(100, dtype="float16")
    model = model_of(lambda x: x + Convert("f32")(weights) + Convert("f32")(weights.copy()), noise(100))
    model.save(tmp_path / "net.xml")
    assert (tmp_path / "net.bin").read_bytes() == weights.tobytes()


def test_awkward_names_survive(tmp_path):
    inputs, outputs = ["a,b", '<é & "q">'], ["y:0", "the same", "a/sink_port_0", "passed on"]
    graph = Graph.trace([parameter([2], "f32", name) for name in inputs], lambda a, b: [*[a + b] * 2, -b, a])
    opsetc.Model.of(graph, outputs).save(path := tmp_path / "net.xml")
    model, theirs = opsetc.read(path), core().read_model(path)
    assert (model.input_names, model.output_names) == (tuple(inputs), tuple(outputs))
    assert all(name in port.names for name, port in zip(inputs + outputs, theirs.inputs + theirs.outputs, strict=True))


def movements(x):
    rows = x.shape[0]
    return [
        reshape(x, [-1, 2]),
        flip(x, 0),
        narrow(x, 0, rows // 2, (rows - 1) // 3, -1),
        pad(x, [rows % 3, -1], [1, 2], 0.5),
        take(x, arange(rows + 1) - 1),
        broadcast_to(x, [rows, *x.shape]),
        vector([(3 - rows) // 2, 12 // (rows - 4), rows > 4], "int32"),
    ]


def arithmetic(x):
    quantized = Quantize()(x, constant(0.02), constant(3, "int8"))
    return [
        Silu()(x),
        Standardize((1,), 1e-3)(x),
        reduce("prod", x, [0]),
        reduce("max", x > 1, [1]),
        cast(x * 9, "int32"),
        scan("sum", x, 0, reverse=True),
        *top_k(x, 2),
        scatter(reshape(x, [1, *x.shape]), constant([2, 0, 2]), constant(1.5), "sum"),
        Dequantize()(quantized, constant(0.5), constant(3, "int8")),
    ]


def sliding(x):
    x = reshape(x, [1, x.shape[0], 2, 2])
    same = padded_windows(x.shape[1:3], [3, 1], [2, 1], [1, 1], (), (), "same_lower")
    dilated = padded_windows(x.shape[1:3], [2, 2], [1, 1], [2, 1], (1, 0), (0, 1))
    weights = [constant(noise(*shape)) for shape in [(1, 3, 2, 3, 1), (2, 2, 1, 2, 2)]]
    return [
        result
        for axes, kernel in zip([same, dilated], weights)
        for result in (convolve(x, kernel, axes), pool("max", x, axes), average_pool(x, axes))
    ]


@pytest.mark.parametrize("shapes", [None, {0: ["n", 4]}], ids=["static", "dynamic"])
@pytest.mark.parametrize("build", [movements, arithmetic, sliding])
def test_internal_ops_are_written_in_the_opset(build, shapes):
    check_with_openvino(build, noise(7, 4), shapes=shapes)


def test_what_has_no_form_is_refused_and_nothing_is_overwritten(tmp_path):
    path = small_net(tmp_path)
    model = model_of(lambda x: [Determinant()(x), cast(x, "float8_e5m2fnuz")], noise(1, 2, 2))
    with pytest.raises(opsetc.ModelError, match=r"no exact form.*Determinant.*f8e5m2fnuz"):
        model.save(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "net.xml": NET.encode(),
        "net.bin": WEIGHTS,
    }


@pytest.mark.parametrize(("name", "message"), [("net.bin", "must end in .xml"), ("absent/net.xml", "cannot write")])
def test_a_bad_destination_is_an_error(tmp_path, name, message):
    with pytest.raises(opsetc.Error, match=message):
        model_of(lambda x: -x, X).save(tmp_path / name)


def test_a_long_chain_needs_no_recursion(tmp_path):
    def build(x):
        for _ in range(1500):
            x = -x
        return x

    model_of(build, X).save(path := tmp_path / "net.xml")
    assert_close(opsetc.interpret(path, [X])["out0"], X)


@needs_shared
@pytest.mark.parametrize("name", ["face_detection_short_range.tflite", "trained_lstm.tflite", "test_onnx.circle"])
def test_float_models_of_other_formats_convert(name):
    model = opsetc.read(path := SHARED / "models" / name)
    with np.load(path.with_suffix(".npz")) as arrays:
        for i, got in enumerate(run_openvino(model, [arrays["in0"]])):
            assert_close(got, arrays[f"out{i}"])


@pytest.mark.parametrize("version", [10, 11])
@pytest.mark.parametrize("dtype", ["f16", "f64", "i64", "u32", "u8", "boolean"])
def test_ports_have_the_types_that_openvino_gives_them(version, dtype, tmp_path):
    x = opset13.parameter([2, 3], np.float16, name="x")
    y = opset13.convert(opset13.abs(opset13.multiply(x, np.float16(4))), dtype, name="y")
    path = tmp_path / "net.xml"
    openvino.save_model(openvino.Model([y], [x]), path, compress_to_fp16=False)
    path.write_text(path.read_text().replace('version="11"', f'version="{version}"'))
    own, model = core().read_model(path), opsetc.read(path)
    assert [x.dtype for x in model.inputs + model.outputs] == [
        x.element_type.to_dtype() for x in own.inputs + own.outputs
    ]
    array = (np.round(X * 4) / 4).astype(model.inputs[0].dtype)
    assert_close(opsetc.interpret(model, {"x": array})["y"], *run_openvino(path, [array]))


def test_an_f16_model_of_version_10_takes_f32_without_rounding_it(tmp_path):
    x, path = opset13.parameter([2, 3], np.float16, name="x"), tmp_path / "net.xml"
    openvino.save_model(openvino.Model([opset13.add(x, BIAS.astype("float16"), name="y")], [x]), path)
    path.write_text(path.read_text().replace('version="11"', 'version="10"'))
    (want,) = run_openvino(path, [X * 1e5])
    assert_close(opsetc.compile(path).run({"x": X * 1e5})["y"], want)
    assert_close(*run_openvino(opsetc.read(path), [X * 1e5]), want)


def test_the_value_that_old_converters_repeat_on_a_pad_is_passed_over(tmp_path):
    x, path = opset13.parameter([2, 3], np.float32, name="x"), tmp_path / "net.xml"
    openvino.save_model(openvino.Model([opset13.pad(x, [0, 1], [1, 0], "constant")], [x]), path)
    path.write_text(path.read_text().replace('pad_mode="constant"', 'pad_mode="constant" pad_value="5.0"'))
    assert_close(*opsetc.interpret(path, [X]).values(), *run_openvino(path, [X]))
