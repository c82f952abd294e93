"""NNAPI operations with their operands, and a model that holds several."""

from typing import NamedTuple

import numpy as np

import opsetc
from opsetc import nnapi
from support import assert_close, noise

TENSORS = {"float32": 3, "int32": 4, "uint8": 5, "int16": 7, "float16": 8, "bool": 9, "uint16": 12, "int8": 14}


SCALARS = {bool: nnapi.BOOL, int: nnapi.INT32, float: nnapi.FLOAT32}


class Quantized(NamedTuple):
    array: np.ndarray
    scale: float
    zero_point: int
    steps: int = 1  # by which a result may differ

    @classmethod
    def of(cls, real, scale, zero_point, steps=1, dtype="uint8"):
        codes = np.clip(np.round(real / scale) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return cls(codes.astype(dtype), scale, zero_point, steps)

    @property
    def real(self):
        return (self.array.astype("float32") - self.zero_point) * np.float32(self.scale)


class Batch:
    """Many operations in one model. Arrays are its inputs; numbers, lists and text are constants; None is left out."""

    def __init__(self):
        self.builder, self.feeds, self.wanted = nnapi.ModelBuilder(), {}, {}

    def declare(self, tensor, name=""):
        array, *quantization = tensor[:3] if isinstance(tensor, Quantized) else [tensor]
        return self.builder.add_operand(TENSORS[array.dtype.name], array.shape, *quantization, name=name), array

    def operand(self, given):
        if isinstance(given, np.ndarray | Quantized):
            index, self.feeds[index] = self.declare(given)
        elif given is None:
            index = self.builder.add_operand(nnapi.TENSOR_FLOAT32)
        else:
            array = np.frombuffer(given.encode(), "uint8") if isinstance(given, str) else np.int32(given)
            index = self.builder.add_operand(SCALARS[type(given)]) if type(given) in SCALARS else self.declare(array)[0]
            self.builder.set_operand_value(index, given.encode() if isinstance(given, str) else given)
        return index

    def add(self, name, inputs, *wanted):
        wanted = [x.astype("float32") if getattr(x, "dtype", "") == "float64" else x for x in wanted]
        outputs = [self.declare(x, f"{name} {len(self.wanted)}.{i}")[0] for i, x in enumerate(wanted)]
        self.wanted.update(zip(outputs, wanted))
        self.builder.add_operation(nnapi.OperationCode[name], map(self.operand, inputs), outputs)

    def check(self, compiled=True):
        self.builder.identify_inputs_and_outputs(self.feeds, self.wanted)
        model, feeds, failures = self.builder.finish(), list(self.feeds.values()), []
        for outputs in (opsetc.interpret(model, feeds), *([opsetc.compile(model).run(feeds)] if compiled else [])):
            for (name, got), want in zip(outputs.items(), self.wanted.values(), strict=True):
                try:
                    if isinstance(want, Quantized):
                        assert (got.dtype, got.shape) == (want.array.dtype, want.array.shape)
                        np.testing.assert_allclose(got.astype(int), want.array, rtol=0, atol=want.steps)
                    else:
                        assert_close(got, want)
                except AssertionError as error:
                    failures.append(f"{name}: {' '.join(str(error).split())[:200]}")
        assert not failures, "\n".join(failures)


def codes_of(name):
    """The operation, and its deprecated twin if it has one."""
    return [twin for twin in (name, f"{name}_EX") if twin in nnapi.OperationCode.__members__]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def elementwise_cases(add):
    a, b, p, q = noise(3, 4) * 3, noise(4), noise(3, 4, dtype="bool"), noise(4, dtype="bool")
    positive = np.abs(a)
    unary = {"FLOOR": np.floor, "LOGISTIC": sigmoid, "TANH": np.tanh, "ABS": np.abs, "EXP": np.exp, "NEG": np.negative}
    unary |= {"SIN": np.sin, "COS": np.cos, "ROUND": np.round, "ZEROS_LIKE": np.zeros_like}
    cases = {name: ([a], function(a)) for name, function in unary.items()}
    cases |= {"RELU": ([a], a.clip(0)), "RELU1": ([a], a.clip(-1, 1)), "RELU6": ([a * 3], (a * 3).clip(0, 6))}
    cases |= {
        "LOG": ([positive], np.log(positive)),
        "SQRT": ([positive], positive**0.5),
        "RSQRT": ([positive], positive**-0.5),
    }
    cases |= {"ADD": ([a, b, 1], (a + b).clip(0)), "ADDV2": ([a, b, 0], a + b), "SUB": ([a, b, 2], (a - b).clip(-1, 1))}
    cases |= {"MUL": ([a, b, 3], (a * b).clip(0, 6)), "DIV": ([a, b, 0], a / b), "POW": ([positive, b], positive**b)}
    binary = {"EQUAL": np.equal, "NOT_EQUAL": np.not_equal, "LESS": np.less, "LESS_EQUAL": np.less_equal}
    binary |= {"GREATER": np.greater, "GREATER_EQUAL": np.greater_equal, "MAXIMUM": np.maximum, "MINIMUM": np.minimum}
    cases |= {name: ([a.round(), b.round()], function(a.round(), b.round())) for name, function in binary.items()}
    cases |= {"LOGICAL_AND": ([p, q], p & q), "LOGICAL_OR": ([p, q], p | q), "LOGICAL_NOT": ([p], ~p)}
    cases |= {"PRELU": ([a, b], np.where(a < 0, a * b, a)), "SQUARED_DIFFERENCE": ([a, b], (a - b) ** 2)}
    cases |= {"SELECT": ([p, a, -a], np.where(p, a, -a)), "SELECT_V2": ([q, a, b], np.where(q, a, b))}
    cases |= {"CAST": ([a], a.astype("int32")), "MEAN": ([a, [0], 1], a.mean(0, keepdims=True))}
    for name, x in {"SUM": a, "PROD": a, "MAX": a, "MIN": a, "ALL": p, "ANY": p}.items():
        cases[f"REDUCE_{name}"] = [x, np.int32([-1]), False], getattr(x, name.lower())(-1)
    cases |= {"ARGMAX": ([a, 1], np.int32(a.argmax(1))), "ARGMIN": ([a, 0], np.int32(a.argmin(0)))}
    for name, (inputs, want) in cases.items():
        for twin in codes_of(name):
            add(twin, inputs, want)
    add("REDUCE_SUM", [a, [0], 1], a.sum(0, keepdims=True))
    add("MEAN", [a, [], 0], a)
    add("LOG_SOFTMAX", [a, 0.5, 0], np.log(softmax(a / 2, 0)))
    for tail, axis in (([], 1), ([0], 0)):
        add("SOFTMAX", [a, 0.5, *tail], softmax(a / 2, axis))
        add("L2_NORMALIZATION", [a, *tail], a / np.linalg.norm(a, axis=axis, keepdims=True))
        sums = np.apply_along_axis(np.convolve, axis, a * a, np.ones(3), "same")
        add("LOCAL_RESPONSE_NORMALIZATION", [a, 1, 2.0, 0.25, 0.6, *tail], a / (2 + sums / 4) ** 0.6)


def movement_cases(add):
    x, row, ties = noise(2, 3, 4), noise(1, 3, 1), np.float32([[1, 3, 3, 2]])
    pads, indices = [[0, 1], [2, 0], [1, 1]], np.int32([2, 0])
    add("CONCATENATION", [x, x[:, :1], x, -2], np.concatenate([x, x[:, :1], x], 1))
    add("EMBEDDING_LOOKUP", [indices, x[0]], x[0][indices])
    add("HASHTABLE_LOOKUP", [np.int32([7, 3, 9]), [1, 7], x], np.stack([x[1], x[0] * 0, x[0] * 0]), np.uint8([1, 0, 0]))
    add("RESHAPE", [x, np.int32([-1, 8])], x.reshape(3, 8))
    for name in ("PAD", "PAD_V2"):
        add(name, [x, pads], np.pad(x, pads))
        add(name, [x, pads, 1.5], np.pad(x, pads, constant_values=1.5))
    add("SQUEEZE", [row], row.ravel())
    add("SQUEEZE", [row, [-1]], row[..., 0])
    add("STRIDED_SLICE", [x, [1, 0, 3], [0, 2, 0], [1, 1, -2], 2, 4, 1], x[1, :2, 3::-2])
    add("TRANSPOSE", [x], x.T)
    add("TRANSPOSE", [x, np.int32([1, 2, 0])], x.transpose(1, 2, 0))
    add("EXPAND_DIMS", [x, np.int32([-2])], x[:, :, None])
    add("SLICE", [x, [1, 1, 0], [1, -1, 2]], x[1:, 1:, :2])
    add("TILE", [x, [2, 1, 2]], np.tile(x, [2, 1, 2]))
    for suffix in ("", "_EX"):
        add(f"GATHER{suffix}", [x, 1, indices], x[:, indices])
        add(f"SPLIT{suffix}", [x, 2, 2], *np.split(x, 2, 2))
        add(f"TOPK_V2{suffix}", [ties, 3], np.float32([[3, 3, 2]]), np.int32([[2, 1, 3]]))
    add("PACK_EX", [x, -x, 2, 1], np.stack([x, -x], 1))
    add("UNPACK_EX", [x, 3, 1], *x.swapaxes(0, 1))
    hot = np.float32([[-1, -1, 5], [5, -1, -1]])
    add("ONE_HOT_EX", [indices, np.int32([3]), np.float32([5]), -1.0], hot)
    add("ONE_HOT_EX", [indices, 3, 5.0, -1.0, 0], hot.T)
    add("SHAPE_EX", [x], np.int32(x.shape))
    add("REVERSE_EX", [x, [0, 2]], x[::-1, :, ::-1])
    add("FILL_EX", [[2, 3], np.float32([4])], np.full((2, 3), 4.0))
    add("RANGE_EX", [1.0, np.float32([3]), 0.5], np.arange(1, 3, 0.5))
    add("BROADCAST_TO_EX", [row, np.int32([2, 3, 4])], np.broadcast_to(row, x.shape))
    add("MATRIX_BAND_PART_EX", [x, np.int32([-1]), 1], np.tril(x, 1))
    for tail in ([], [2]):
        add("SPLIT_V_EX", [x, [1, -1], 2, *tail], *np.split(x, [1], 2))


def under_windows(x, pads, dilation=(1, 1), fill=0):
    """[batch, height, width, channels, 3, 2] for a window 3 high and 2 wide that moves 2 down and 1 across."""
    padded = np.pad(x, [(0, 0), pads[2:], pads[:2], (0, 0)], constant_values=fill)
    spans = (2 * dilation[1] + 1, dilation[0] + 1)
    return np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))[:, ::2, ..., :: dilation[1], :: dilation[0]]


def image_cases(add):
    x, weights, depthwise, bias = noise(1, 6, 4, 4), noise(8, 3, 2, 4), noise(1, 3, 2, 8), noise(8)

    def in_both_layouts(name, x, operands, want):
        add(name, [x, *operands], want)
        add(name, [np.moveaxis(x, 3, 1), *operands, True], np.moveaxis(want, 3, 1))

    def convolved(*geometry):
        dense = np.einsum("nhwcyx,oyxc->nhwo", under_windows(x, *geometry), weights)
        separate = np.einsum("nhwoyx,yxo->nhwo", under_windows(x.repeat(2, 3), *geometry), depthwise[0])
        yield "CONV_2D", [weights, bias], [1], (dense + bias).clip(0)
        yield "DEPTHWISE_CONV_2D", [depthwise, bias], [2, 1], (separate + bias).clip(0)

    for padding, pads, dilated_pads in (([1], (0, 1, 0, 1), (1, 1, 0, 1)), ([1, 0, 2, 1], *[(1, 0, 2, 1)] * 2)):
        under = under_windows(x, pads, fill=np.nan)
        pooled = {
            "MAX": np.nanmax(under, (4, 5)),
            "AVERAGE": np.nanmean(under, (4, 5)),
            "L2": np.nanmean(under**2, (4, 5)) ** 0.5,
        }
        for kind, want in pooled.items():
            in_both_layouts(f"{kind}_POOL_2D", x, [*padding, 1, 2, 2, 3, 0], want)
        for name, tensors, settings, want in convolved(pads):
            in_both_layouts(name, x, [*tensors, *padding, 1, 2, *settings], want)
        for name, tensors, settings, want in convolved(dilated_pads, (2, 1)):
            add(name, [x, *tensors, *padding, 1, 2, *settings, False, 2, 1], want)
    blocks = x.reshape(1, 3, 2, 2, 2, 4)
    deep, batched = blocks.swapaxes(2, 3).reshape(1, 3, 2, 16), blocks.transpose(2, 4, 0, 1, 3, 5).reshape(4, 3, 2, 4)
    in_both_layouts("SPACE_TO_DEPTH", x, [2], deep)
    in_both_layouts("DEPTH_TO_SPACE", deep, [2], x)
    in_both_layouts("SPACE_TO_BATCH_ND", x, [[2, 2], [[0, 0], [0, 0]]], batched)
    in_both_layouts("BATCH_TO_SPACE_ND", batched, [[2, 2]], x)
    line = np.float32([0, 4]).reshape(1, 1, 2, 1)
    resized = {"BILINEAR": ([0, 2, 4, 4], [0, 4 / 3, 8 / 3, 4], [0, 1, 3, 4]), "NEAREST_NEIGHBOR": ([0, 0, 4, 4],) * 3}
    for kind, rows in resized.items():
        plain, aligned, centred = (np.tile(np.float32(row)[:, None], (1, 3, 1, 1)) for row in rows)
        for size in ([4, 3], [2.2, 3.0]):
            in_both_layouts(f"RESIZE_{kind}", line, size, plain)
            add(f"RESIZE_{kind}", [line, *size, False, True], aligned)
            add(f"RESIZE_{kind}", [line, *size, False, False, True], centred)
    spread = np.einsum("nhwc,oyxc->nhywxo", x, weights).reshape(1, 18, 8, 8)
    add("TRANSPOSE_CONV_EX", [list(spread.shape), weights, x, 2, 2, 3], spread)
    scale, offset, mean, variance = np.abs(noise(4, 4))
    for is_training, centre, square in ((False, mean, variance), (True, x.mean((0, 1, 2)), x.var((0, 1, 2)))):
        want = (x - centre) / np.sqrt(square + 0.1) * scale + offset
        add("FUSED_BATCH_NORM_V3_EX", [x, scale, offset, mean, variance, is_training, "NHWC", 0.1], want)


def layer_cases(add):
    x, weights, recurrent, bias = noise(3, 2, 5), noise(4, 4, 5) / 2, noise(4, 4, 4) / 2, noise(4, 4)
    h, c, peepholes, projection, norms = (
        noise(2, 4),
        noise(2, 4, seed=1),
        noise(3, 4),
        noise(4, 4, seed=1),
        noise(4, 4, seed=2),
    )
    add("FULLY_CONNECTED", [x, weights[0], bias[0], 1], (x.reshape(6, 5) @ weights[0].T + bias[0]).clip(0))
    add("BATCH_MATMUL_EX", [x, weights[:3], False, True], x @ weights[:3].swapaxes(1, 2))
    add("EINSUM_EX", [x, weights[0], "abc,dc->da"], np.einsum("abc,dc->da", x, weights[0]))
    state = (x[0] @ weights[0].T + h @ recurrent[0].T + bias[0]).clip(0)
    add("RNN", [x[0], weights[0], recurrent[0], bias[0], h, 1], state, state)

    def step(x, h, c, full, normalised):
        def gate(i, peephole):
            total = x @ weights[i].T + h @ recurrent[i].T + peephole * full
            if normalised:
                total = (total - total.mean(1, keepdims=True)) / total.std(1, keepdims=True) * norms[i]
            return total + bias[i]

        forget = sigmoid(gate(1, c * peepholes[1]))
        c = (forget * c + (sigmoid(gate(0, c * peepholes[0])) if full else 1 - forget) * np.tanh(gate(2, 0))).clip(
            -1, 1
        )
        h = sigmoid(gate(3, c * peepholes[2])) * np.tanh(c)
        return (h @ projection.T + bias[0]).clip(-2, 2) if full else h, c

    def operands(full):
        def gates(arrays):
            return list(arrays) if full else [None, *arrays[1:]]

        extras = [*peepholes, projection, bias[0]] if full else [None] * 5
        return [*gates(weights), *gates(recurrent), *extras[:3], *gates(bias), *extras[3:], h, c, 4, 1.0, 2.0]

    for full in (False, True):
        new_h, new_c = step(x[0], h, c, full, normalised=full)
        add("LSTM", [x[0], *operands(full), *list(norms) * full], np.zeros((2, 12 + 4 * full)), new_h, new_c, new_h)
    for count in range(5):
        states = [(h, c)]
        for row in x:
            states.append(step(row, *states[-1], True, normalised=count == 4))
        y, tail = np.stack([state[0] for state in states[1:]]), list(norms) if count == 4 else [None] * count
        if count % 2:
            add("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *operands(True), True, *tail], y, *states[-1])
        else:
            add("UNIDIRECTIONAL_SEQUENCE_LSTM", [x.swapaxes(0, 1), *operands(True), False, *tail], y.swapaxes(0, 1))


def quantized_cases(add):
    x, y = Quantized.of(noise(1, 6, 4, 4), 0.03, 120), Quantized.of(noise(1, 6, 4, 4, seed=1), 0.02, 135)
    weights, bias = Quantized.of(noise(8, 3, 2, 4), 0.025, 131), noise(8, dtype="int32") * 100

    def out(real):
        return Quantized.of(real, 0.06, 110)

    add("QUANTIZE", [x.real], out(x.real))
    add("DEQUANTIZE", [x], x.real)
    add("CAST", [x], x.array.astype("float32"))
    add("ADD", [x, y, 1], out((x.real + y.real).clip(0)))
    add("MUL", [x, y, 0], out(x.real * y.real))
    add("MAXIMUM", [x, y], out(np.maximum(x.real, y.real)))
    add("CONCATENATION", [x, y, 3], out(np.concatenate([x.real, y.real], 3)))
    sums = np.einsum("nhwcyx,oyxc->nhwo", under_windows(x.real, (0, 1, 0, 1)), weights.real)
    add("CONV_2D", [x, weights, bias, 1, 1, 2, 0], out(sums + bias * 0.03 * 0.025))
    matrix = weights._replace(array=weights.array.reshape(8, 24))
    add("FULLY_CONNECTED", [x, matrix, bias, 0], out(x.real.reshape(4, 24) @ matrix.real.T + bias * 0.03 * 0.025))
    add("AVERAGE_POOL_2D", [x, 2, 1, 2, 2, 3, 0], Quantized.of(under_windows(x.real, (0,) * 4).mean((4, 5)), *x[1:]))
    add("SOFTMAX", [x, 1.0], Quantized.of(softmax(x.real, 3), 1 / 256, 0))
    add("TANH", [x], Quantized.of(np.tanh(x.real), 1 / 128, 128))
    add("L2_NORMALIZATION", [x], Quantized.of(x.real / np.linalg.norm(x.real, axis=3, keepdims=True), 1 / 128, 128))
    pads = [[0, 0], [1, 0], [0, 1], [0, 0]]
    add("PAD", [x, pads], x._replace(array=np.pad(x.array, pads, constant_values=120)))
    add("PAD_V2", [x, pads, 7], x._replace(array=np.pad(x.array, pads, constant_values=7)))


CASES = [elementwise_cases, movement_cases, image_cases, layer_cases, quantized_cases]
