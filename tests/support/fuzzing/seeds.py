"""The valid models that mutants start from."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx.parser

import opsetc
from support import nnapi_cases, nnapi_detection_cases, nnapi_layer_cases, noise
from support.fuzzing import ir_mutants, nnapi_mutants, onnx_mutants, tflite_mutants, values
from support.litert_oracle import Net, Numbers, Spec

BYTE_LEVEL = 0.2  # the share of mutants whose bytes are changed blindly; most of those are refused at once

ONNX_GRAPHS = {
    "layers": """(float[1,2,6,6] x) => (float[1,2] y)
        <float[2,2,1,2] w = {1,2,3,4,5,6,7,8}, float[2] b = {1,2}, int64[2] s = {1,-1}, float[2,2] m = {1,2,3,4}> {
        c = Conv<pads = [0,1,0,0], strides = [1,1], group = 1>(x, w, b)
        p = MaxPool<kernel_shape = [2,2], strides = [2,2]>(c)
        a = AveragePool<kernel_shape = [3,3], pads = [0,0,0,0]>(p)
        r = Reshape(a, s) g = Gemm<transB = 1>(r, m, b) y = Softmax<axis = -1>(g) }""",
    "movement": """(float[n,4] x) => (float[] y, float[] z)
        <int64[4] p = {0,1,0,1}, int64[2] t = {2,1}, int64[1] a = {1}, int64[1] e = {5}, int64[2] i = {0,-1}> {
        d = Pad<mode = "edge">(x, p) l = Tile(d, t) s = Slice(l, a, e, a) u, v = Split<axis = 1, num_outputs = 2>(s)
        g = Gather<axis = 1>(u, i) c = Concat<axis = 0>(g, v) y = Transpose<perm = [1,0]>(c) z, k = TopK(c, a) }""",
    "images": """(float[1,1,3,3] x) => (float[] y) <float[4] s = {1,1,2,2}, float[1,1,2,2] w = {1,2,3,4}> {
        r = Resize<mode = "linear">(x, , s) y = ConvTranspose<strides = [2,2], dilations = [1,1]>(r, w) }""",
    "constants": """(float[3] x) => (float[] y) <int64[2] s = {2,3}, float a = {0}, float b = {3}, float c = {1}> {
        o = ConstantOfShape<value = float[1] {2}>(s) r = Range(a, b, c) e = Expand(r, s) m = Mul(o, e)
        t = ReduceSum<keepdims = 0>(m) y = local.Scaled<by = 2.0>(x, t) }""",
    "subgraphs": """(float[2] x, bool c) => (float[2] y, float[] all) <int64 n = {3}> {
        z = If(c) <then_branch = t () => (float[2] a) { a = Relu(x) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>
        y, all = Loop(n, , z) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w, float[2] piece) {
            on = Identity(go) w = Add(v, x) piece = Abs(w) }> }""",
}
ONNX_HEADER = '<ir_version: 10, opset_import: ["": 19, "local": 1]> net '
ONNX_FUNCTION = """<domain: "local", opset_import: ["": 19]>
    Scaled<by>(a, b) => (c) { k = Constant<value_float: float = @by>() s = Mul(a, k) c = Add(s, b) }"""


@dataclass
class Seed:
    name: str
    format: str  # a file's suffix, or "nnapi"
    content: object  # the file's bytes, or the calls
    weights: bytes = b""

    @classmethod
    def of_file(cls, path):
        suffix, weights = path.suffix.lower(), path.with_suffix(".bin")
        return cls(path.name, suffix, path.read_bytes(), weights.read_bytes() if weights.exists() else b"")

    def mutated(self, rng):
        content, weights = self.content, self.weights
        if self.format == "nnapi":
            content = nnapi_mutants.mutated(rng, content)
        elif rng.random() < BYTE_LEVEL:
            if weights and rng.random() < 0.4:
                weights = values.damaged(rng, weights)
            else:
                content = values.damaged(rng, content)
        elif self.format == ".xml":
            content, weights = ir_mutants.mutated(rng, content, weights)
        else:
            content = (onnx_mutants if self.format == ".onnx" else tflite_mutants).mutated(rng, content)
        return Seed(self.name, self.format, content, weights)

    def written(self, stem):
        """Write the model's files, and give the function that reads them."""
        if self.format == "nnapi":
            stem.with_suffix(".txt").write_text(repr(self.content))
            return partial(nnapi_mutants.replay, self.content)
        stem.with_suffix(self.format).write_bytes(self.content)
        if self.format == ".xml":
            stem.with_suffix(".bin").write_bytes(self.weights)
        return partial(opsetc.read, stem.with_suffix(self.format))


def built_in_seeds(folder):
    for name, text in ONNX_GRAPHS.items():
        model = onnx.parser.parse_model(ONNX_HEADER + text + ONNX_FUNCTION * ("local." in text))
        yield Seed(f"{name}.onnx", ".onnx", model.SerializeToString())
        opsetc.read(model).save(folder / f"{name}.xml")
        yield Seed.of_file(folder / f"{name}.xml")
    for name, net in (
        ("float", _layers("float32")),
        ("int8", _layers("int8")),
        ("while", _loop()),
        ("custom", _custom()),
    ):
        content = net.content()
        yield Seed(f"{name}.tflite", ".tflite", content)
        yield Seed(f"{name}.circle", ".circle", content[:4] + b"CIR0" + content[8:])  # its schema extends TFLite's
    for cases in nnapi_cases.CASES + nnapi_layer_cases.CASES + nnapi_detection_cases.CASES:
        yield from _nnapi_seeds(cases)


def _layers(dtype):
    net, numbers = Net(), Numbers(dtype)
    scale, bias = (None, np.zeros(4, "float32")) if numbers.is_float else ((0.02, 0), np.zeros(4, "int32"))
    out, steps = Spec(dtype, scale), {"stride_w": 1, "stride_h": 1, "inner": True}
    x = net.input(numbers.array(1, 6, 6, 2), scale)
    x = net.op("PAD", [x, net.constant([[0, 0], [1, 1], [1, 1], [0, 0]])], out, inner=True)
    operands = [x, net.constant(numbers.array(4, 3, 3, 2), scale), net.constant(bias, scale and (4e-4, 0))]
    x = net.op("CONV_2D", operands, out, "Conv2D", **steps)
    x = net.op("AVERAGE_POOL_2D", [x], out, "Pool2D", filter_width=2, filter_height=2, **steps)
    x = net.op("RESIZE_NEAREST_NEIGHBOR", [x, net.constant([2, 2])], out, inner=True)
    x = net.op("RESHAPE", [x, net.constant([1, -1])], out, inner=True)
    net.op("FULLY_CONNECTED", [x, net.constant(numbers.array(3, 16), scale), None], out, "FullyConnected")
    return net


def _loop():
    net = Net()
    condition, body = Net(net), Net(net)
    (count, x), (tested, _), (old, y) = ([g.input(np.int32(0)), g.input(noise(3))] for g in (net, condition, body))
    condition.op("LESS", [tested, condition.constant(4)], Spec("bool"))
    body.op("ADD", [old, body.constant(1)], Spec("int32"), "Add")
    body.op("TANH", [y], Spec())
    net.op("WHILE", [count, x], [Spec("int32"), Spec()], "While", cond_subgraph_index=1, body_subgraph_index=2)
    return net


def _custom():
    net = Net()
    x, pool = net.input(noise(1, 4, 4, 3)), np.int32([1, 2, 2, 2, 2, 0]).tobytes()
    pooled = net.op("CUSTOM", [x], [Spec()] * 2, custom="MaxPoolingWithArgmax2D", raw=pool, inner=True)
    y = net.op("CUSTOM", pooled, Spec(), custom="MaxUnpooling2D", raw=pool, inner=True)
    operands = [y, net.constant(noise(2, 2, 2, 3)), net.constant(noise(2))]
    y = net.op("CUSTOM", operands, Spec(), custom="Convolution2DTransposeBias", raw=pool)
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "nms_score_threshold": 0.1}
    options |= {"nms_iou_threshold": 0.5, **{f"{axis}_scale": 5.0 for axis in "yxhw"}}
    operands = [net.input(noise(1, 5, 4)), net.input(noise(1, 5, 3)), net.constant(noise(5, 4))]
    net.op("CUSTOM", operands, [Spec()] * 4, custom="TFLite_Detection_PostProcess", **options)
    net.sign("serving_default", {"image": x}, {"mask": y})
    return net


def _nnapi_seeds(cases):
    """A model for each operation that the tests of NNAPI use."""
    found = []

    def add(name, *arguments):
        batch = nnapi_cases.Batch()
        batch.builder = nnapi_mutants.Recorder()
        batch.add(name, *arguments)
        batch.builder.identify_inputs_and_outputs(batch.feeds, batch.wanted)
        found.append(Seed(name, "nnapi", batch.builder.calls))

    cases(add)
    return found
