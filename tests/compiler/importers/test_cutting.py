"""`inputs=` and `outputs=` leave out a head or a tail, whose ops need not be supported."""

import numpy as np
import pytest
from typer.testing import CliRunner

import opsetc
from opsetc import opset13 as ops
from support import assert_close, noise
from support.litert_oracle import Net, Spec
from support.onnx_oracle import parse

W, X = noise(4, 3), noise(5, 4)


def between_unknown_ops(declared=""):
    return parse(
        f"""g (string[n] text, float[n, 3] bias) => (string[n] label) {declared} {{
            features = local.Decode(text)
            product = MatMul(features, w)
            scores = Add(product, bias)
            label = local.Label(scores)
        }}""",
        w=W,
    )


@pytest.mark.parametrize(("declared", "shapes"), [("<float[n, 4] features>", None), ("", {"features": (None, 4)})])
def test_onnx_between_unsupported_ops(declared, shapes):
    proto = between_unknown_ops(declared)
    before = proto.SerializeToString()
    module = opsetc.compile(proto, shapes=shapes, inputs=["features"], outputs=["scores"])
    assert [info.name for info in module.inputs] == ["features", "bias"]
    assert_close(module.run([X, noise(5, 3)])["scores"], X @ W + noise(5, 3))
    assert opsetc.read(proto, shapes, ["product"], inputs=["features"]).input_names == ("features",)
    assert proto.SerializeToString() == before


def test_errors_name_what_is_left_or_missing():
    with pytest.raises(opsetc.ModelError, match=r"unsupported ops: local.Decode \(node 'features'\)$"):
        opsetc.read(between_unknown_ops(), outputs=["scores"])
    with pytest.raises(opsetc.ModelError, match="'features': its rank is unknown"):
        opsetc.read(between_unknown_ops(), outputs=["scores"], inputs=["features"])
    with pytest.raises(opsetc.ModelError, match="no tensor named 'feature'; did you mean 'features'"):
        opsetc.read(between_unknown_ops(), inputs=["feature"])
    with pytest.raises(opsetc.ModelError, match="list of inputs is empty"):
        opsetc.read(between_unknown_ops(), inputs=[])


@pytest.mark.parametrize("source", [lambda proto: proto, opsetc.read], ids=["file", "model"])
def test_sizes_come_from_the_new_input(source):
    proto = parse(
        """g (float[n, 2, h] x) => (y) {
            pooled = MaxPool<kernel_shape = [3], strides = [2]>(x)
            active = Relu(pooled)
            y = Flatten<axis = 2>(active)
        }"""
    )
    module = opsetc.compile(source(proto), inputs=["pooled"])
    assert [(info.name, info.shape) for info in module.inputs] == [("pooled", ("n", 2, None))]
    assert_close(module.run([noise(3, 2, 5)])["y"], np.maximum(noise(3, 2, 5), 0).reshape(6, 5))


@pytest.mark.parametrize("second", ["Exp", "local.Odd"])
def test_several_new_inputs_keep_their_order_and_types(second):
    proto = parse(
        f"""g (float[n, 4] x) => (y) <float[n, 4] b> {{
            a = ArgMax<axis = 1>(x)  b = {second}(x)  c = Cast<to = 1>(a)  y = Add(b, c)
        }}"""
    )
    got = [(info.name, info.shape, info.dtype.name) for info in opsetc.read(proto, inputs=["b", "a"]).inputs]
    assert got == [("b", ("n", 4), "float32"), ("a", ("n", 1), "int64")]


def halves_in_onnx(folder):
    return parse("g (float[4, 4] x) => (y) { top, bottom = Split<num_outputs = 2>(x)  y = Sub(top, bottom) }"), "top"


def halves_from_factories(folder):
    x = ops.parameter([4, 4], "f32", name="x")
    halves = ops.split(x, 0, 2, name="halves")
    halves.output(0).set_names({"top"})
    return opsetc.Model([halves.output(0) - halves.output(1)], [x]), "top"


def halves_in_ir(folder):
    halves_from_factories(folder)[0].save(folder / "net.xml")
    return folder / "net.xml", "halves.0"


def halves_in_tflite(folder):
    net, out = Net(), Spec("float32")
    x = net.input(X[:4])
    top, bottom = net.op("SPLIT", [net.constant(np.int32(0)), x], [out, out], "Split", inner=True, num_splits=2)
    net.op("SUB", [top, bottom], out, "Sub")
    return net.save(folder), net.graph.tensors[top].name


@pytest.mark.parametrize("make", [halves_in_onnx, halves_from_factories, halves_in_ir, halves_in_tflite])
def test_an_input_replaces_one_output_of_a_node_that_is_still_needed(make, tmp_path):
    source, name = make(tmp_path)
    model = opsetc.read(source, {name: (2, 4)}, inputs=[name])
    assert_close(list(opsetc.interpret(model, [noise(2, 4), X[:4]]).values()), [noise(2, 4) - X[2:4]])


def test_ir_between_unsupported_layers(tmp_path):
    x = ops.parameter([-1, 4], "f32", name="x")
    path = tmp_path / "net.xml"
    opsetc.Model([ops.exp(ops.negative(ops.sin(x, name="head"), name="middle"))], [x]).save(path)
    path.write_text(path.read_text().replace('type="Sin"', 'type="Odd"').replace('type="Exp"', 'type="Odder"'))
    assert_close(opsetc.compile(path, inputs=["head"], outputs=["middle"]).run({"head": X})["middle"], -X)


def test_tflite_between_unsupported_ops(tmp_path):
    net, out = Net(), Spec("float32")
    head = net.op("DELEGATE", [net.input(X)], out, inner=True)
    middle = net.op("NEG", [head], out, inner=True)
    net.op("DELEGATE", [middle], out)
    net.graph.tensors[head].shape = X.shape
    first, last = (net.graph.tensors[i].name for i in (head, middle))
    assert_close(opsetc.interpret(opsetc.read(net.save(tmp_path), inputs=[first], outputs=[last]), [X])[last], -X)


def test_the_outputs_that_feed_state_stay():
    proto = parse(
        """g (float[2] x, float[2] total) => (label, float[2] next) {
            next = Add(total, x)  y = Neg(total)  label = local.Label(y)
        }"""
    )
    module = opsetc.compile(proto, outputs=["y"], state={"total": "next"})
    assert_close([module.run([noise(2)])["y"] for _ in range(3)], [-i * noise(2) for i in range(3)])


def test_the_variables_of_an_ir_model_stay(tmp_path):
    proto = parse("g (float[2] x, float[2] total) => (z, next) { next = Add(total, x)  y = Neg(total)  z = Exp(y) }")
    opsetc.read(proto, state={"total": "next"}).save(tmp_path / "net.xml")
    module = opsetc.compile(tmp_path / "net.xml", outputs=["y"])
    assert_close([module.run([noise(2)])["y"] for _ in range(3)], [-i * noise(2) for i in range(3)])


@pytest.mark.parametrize("command", ["run", "verify"])
def test_the_flags(command, tmp_path):
    from opsetc.cli import app

    (tmp_path / "net.onnx").write_bytes(between_unknown_ops("<float[n, 4] features>").SerializeToString())
    np.savez(tmp_path / "in.npz", features=X)
    files = [str(tmp_path / name) for name in ("net.onnx", "in.npz")]
    result = CliRunner().invoke(app, [command, *files, "--inputs", "features", "--outputs", "product"])
    assert result.exit_code == 0 and "product" in result.output and "[5,3]" in result.output
