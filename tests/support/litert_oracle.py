"""Small TFLite files, and LiteRT's reference kernels to run them on."""

import re
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import opsetc
from support import assert_close


@dataclass
class Spec:
    """An output's type, with (scale, zero point) or (scales, zero points, axis). LiteRT works out the shape."""

    dtype: str = "float32"
    quantization: tuple | None = None
    shape: tuple = ()


class Net:
    """A subgraph under construction. Tensors are indices."""

    def __init__(self, parent=None, kernels=OpResolverType.BUILTIN_REF):
        self.model = parent.model if parent else schema.ModelT()
        if not parent:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes = [], []
        self.graph, self.index, self.feeds = schema.SubGraphT(), len(self.model.subgraphs), []
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)
        self.tolerances, self.kernels = {}, kernels

    def tensor(self, spec, name="t"):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"{name}_{len(self.graph.tensors)}", list(spec.shape)
        tensor.type = getattr(schema.TensorType, spec.dtype.upper())
        if spec.quantization:
            scales, zero_points, axis = (*spec.quantization, 0)[:3]
            tensor.quantization = parameters = schema.QuantizationParametersT()
            parameters.scale, parameters.quantizedDimension = np.array(scales, "float32", ndmin=1), axis
            parameters.zeroPoint = np.full(parameters.scale.shape, zero_points, "int64")
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, array, quantization=None):
        array = np.asarray(array)
        self.graph.inputs.append(self.tensor(Spec(array.dtype.name, quantization, array.shape), "input"))
        self.feeds.append(array)
        return self.graph.inputs[-1]

    def constant(self, array, quantization=None):
        """Python's numbers become 32-bit."""
        if not isinstance(array, np.ndarray | np.generic):
            array = np.asarray(array, "float32" if np.asarray(array).dtype.kind == "f" else "int32")
        index, buffer = self.tensor(Spec(array.dtype.name, quantization, array.shape)), schema.BufferT()
        buffer.data = np.frombuffer(array.tobytes(), "uint8")
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def variable(self, spec):
        index = self.tensor(spec, "state")
        self.graph.tensors[index].isVariable = True
        return index

    def op(self, kind, inputs, out, table=None, *, inner=False, steps=0, intermediates=(), **options):
        """Add an operator. Unless it is `inner`, its outputs are the subgraph's, and may be off by `steps`."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode, code.customCode = min(code.builtinCode, 127), options.pop("custom", None)
        code.version = 2 if kind == "BROADCAST_TO" else 1  # its first version was withdrawn
        if kind == "CUSTOM":
            code.version, raw = options.pop("version", 1), options.pop("raw", None) or flexbuffers.Dumps(options)
            operator.customOptions = np.frombuffer(raw, "uint8")
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), [-1 if x is None else x for x in inputs]
        operator.outputs = [self.tensor(spec, kind) for spec in (out if isinstance(out, list) else [out])]
        operator.intermediates = [self.tensor(spec) for spec in intermediates]
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
            for name, value in options.items():
                field = re.sub(
                    "_(.)", lambda found: found[1].upper(), "fused_activation_function" if name == "act" else name
                )
                assert hasattr(operator.builtinOptions, field), field
                setattr(operator.builtinOptions, field, value)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        if not inner:
            self.graph.outputs += operator.outputs
            self.tolerances.update(dict.fromkeys(operator.outputs, steps))
        return operator.outputs if isinstance(out, list) else operator.outputs[0]

    def sign(self, key, inputs, outputs):
        """Make this subgraph a signature, with tensors by name."""
        signature = schema.SignatureDefT(signatureKey=key, subgraphIndex=self.index)
        signature.inputs, signature.outputs = ([schema.TensorMapT(*x) for x in y.items()] for y in (inputs, outputs))
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), signature]

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        path = folder / "net.tflite"
        path.write_bytes(self.content())
        return path

    def expected(self, runs=1):
        """The outputs of consecutive runs."""
        interpreter = Interpreter(model_content=self.content(), experimental_op_resolver_type=self.kernels)
        interpreter.allocate_tensors()
        for _ in range(runs):
            for index, array in zip(self.graph.inputs, self.feeds):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            yield [interpreter.get_tensor(index) for index in self.graph.outputs]

    def check(self, folder, runs=1):
        """The interpreter and compiled code against LiteRT, over `runs` runs and after a reset."""
        wanted, model = list(self.expected(runs)), opsetc.read(self.save(folder))
        self.compare(opsetc.interpret(model, self.feeds), wanted[0])
        module = opsetc.compile(model)
        for want in wanted:
            self.compare(module.run(self.feeds), want)
        module.reset()
        self.compare(module.run(self.feeds), wanted[0])

    def compare(self, outputs, wanted):
        failures = []
        for index, (name, got), want in zip(self.graph.outputs, outputs.items(), wanted, strict=True):
            try:
                if steps := self.tolerances.get(index):
                    assert (got.shape, got.dtype) == (want.shape, want.dtype)
                    np.testing.assert_allclose(got.astype(int), want.astype(int), rtol=0, atol=steps)
                else:
                    assert_close(got, want)
            except AssertionError as error:
                failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
        assert not failures, "\n".join(failures)


class Numbers:
    """Seeded tensors of one element type. Integers span the whole type, and come with varied scales."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng, self.is_float = dtype, np.random.default_rng(seed), dtype == "float32"

    def array(self, *shape):
        if self.is_float:
            return self.rng.standard_normal(shape).astype("float32")
        limits = np.iinfo(self.dtype)
        return self.rng.integers(max(limits.min, -limits.max), limits.max + 1, shape).astype(self.dtype)

    def quantization(self, reach=3.0):
        """Parameters under which the type spans about -reach to reach."""
        if self.is_float:
            return None
        scale = reach / 2 ** (np.iinfo(self.dtype).bits - 1) * self.rng.uniform(0.8, 1.25)
        return scale, 0 if self.dtype == "int16" else int(self.rng.integers(-20, 20)) + 128 * (self.dtype == "uint8")

    def out(self, reach=3.0):
        return Spec(self.dtype, self.quantization(reach))


def lstm_operands(net, mode, full, cells=6, depth=5, batch=2):
    """All but the input. A `full` cell has coupled gates, peepholes, a projection and layer normalisation."""
    rng, is_integer = np.random.default_rng(len(net.graph.tensors)), mode == "int8"
    width = cells if is_integer or not full else 4  # LiteRT's integer peepholes need as many outputs as cells

    def numbers(dtype, scale, *shape):
        if mode == "float32" or (mode == "hybrid" and dtype != "int8"):
            return net.constant(rng.uniform(-0.6, 0.6, shape).astype("float32"))
        limit = 127 if dtype == "int8" else 9000
        return net.constant(rng.integers(-limit, limit, shape).astype(dtype), (scale * rng.uniform(0.8, 1.2), 0))

    def gates(count, *arguments):
        return [None if full and i == 0 else numbers(*arguments) for i in range(count)]

    weights = [*gates(4, "int8", 0.005, cells, depth), *gates(4, "int8", 0.005, cells, width)]
    peepholes = (
        gates(3, "int16" if is_integer else "int8", 5e-5 if is_integer else 0.005, cells) if full else [None] * 3
    )
    projection = [numbers("int8", 0.005, width, cells), numbers("int32", 1e-5, width)] if full else [None] * 2
    hidden = Spec("int8", (0.008, 3), (batch, width)) if is_integer else Spec(shape=(batch, width))
    memory = Spec("int16", (2**-11, 0), (batch, cells)) if is_integer else Spec(shape=(batch, cells))
    norms = gates(4, "int16", 1e-4, cells) if full else [None] * 4
    biases = gates(4, "int32", 1e-4, cells)
    return [*weights, *peepholes, *biases, *projection, net.variable(hidden), net.variable(memory), *norms]


def gated_block(bias):
    """A convolution, SiLU and squeeze-and-excitation, as in EfficientNet. A dead channel's bias may be huge."""
    net, rng = Net(), np.random.default_rng(0)
    x = net.input(Numbers("int8").array(1, 9, 11, 24), (0.02, -3))
    scales = np.append(rng.uniform(0.001, 0.003, 39), 0.1 / bias).astype("float32")
    weights = net.constant(rng.integers(-127, 128, (40, 1, 1, 24), "int8"), (scales, [0] * 40, 0))
    biases = net.constant([*range(39), bias], (scales * np.float32(0.02), [0] * 40, 0))
    y = net.op("CONV_2D", [x, weights, biases], Spec("int8", (0.03, 5)), "Conv2D", stride_w=1, stride_h=1, inner=True)
    gate = net.op("LOGISTIC", [y], Spec("int8", (1 / 256, -128)), inner=True)
    y = net.op("MUL", [y, gate], Spec("int8", (0.017, -110)), "Mul", inner=True)
    means = net.op("MEAN", [y, net.constant([1, 2])], Spec("int8", (0.004, -128)), "Reducer", keep_dims=True)
    net.op("MUL", [y, means], Spec("int8", (0.008, -110)), "Mul")
    return net
