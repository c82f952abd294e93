"""Each builtin op against LiteRT's reference kernels. Quantised results are exact unless `steps` says otherwise."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

import opsetc
from support import noise
from support.litert_oracle import Net, Numbers, Spec, lstm_operands

TYPES = ["float32", "int8", "uint8"]
FLOAT, INT, BOOL = Spec(), Spec("int32"), Spec("bool")


@pytest.mark.parametrize("mode", [*TYPES, "int16", "hybrid", "hybrid per channel"])
def test_convolutions_and_products(mode, tmp_path):
    net, is_hybrid = Net(), mode.startswith("hybrid")
    numbers = Numbers("float32" if is_hybrid else mode)
    kernels, given = Numbers("int8" if is_hybrid or mode == "int16" else mode, 1), numbers.quantization()
    x = net.input(numbers.array(2, 7, 6, 4), given)

    def weights(*shape, axis=0, per_channel=mode in ("int8", "int16", "hybrid per channel")):
        scales = kernels.rng.uniform(0.002, 0.004, shape[axis] if per_channel else 1)
        kernel = net.constant(
            kernels.array(*shape), None if mode == "float32" else (scales, 119 * (mode == "uint8"), axis)
        )
        if numbers.is_float:
            return kernel, net.constant(noise(shape[axis]))
        bias = noise(shape[axis], dtype="int64" if mode == "int16" else "int32") * 300
        return kernel, net.constant(bias, (scales * given[0], 0))

    strides, out = {"stride_w": 1, "stride_h": 2}, numbers.out(6)
    net.op("CONV_2D", [x, *weights(5, 3, 2, 4)], out, "Conv2D", **strides)
    net.op("CONV_2D", [x, *weights(19, 2, 3, 4)], out, "Conv2D", **strides, padding=1, dilation_w_factor=2, act=3)
    net.op("FULLY_CONNECTED", [x, *weights(9, 24)], out, "FullyConnected", act=1)
    last = [x, weights(3, 4)[0], None]
    net.op("FULLY_CONNECTED", last, out, "FullyConnected", keep_num_dims=True, asymmetric_quantize_inputs=True)
    if mode != "hybrid":
        net.op("CONV_2D", [x, *weights(6, 3, 3, 2)], out, "Conv2D", **strides, act=2)
        depthwise = [x, *weights(1, 3, 3, 8, axis=3)]
        net.op("DEPTHWISE_CONV_2D", depthwise, out, "DepthwiseConv2D", **strides, depth_multiplier=2)
        for size, padding, shape in ((3, 0, [2, 14, 12, 5]), (2, 1, [2, 14, 12, 5]), (1, 1, [2, 13, 11, 5])):
            kernel, bias = weights(5, size, size, 4)
            inputs = [net.constant(shape), kernel, x, bias]
            net.op("TRANSPOSE_CONV", inputs, out, "TransposeConv", stride_w=2, stride_h=2, padding=padding)
    if mode in ("float32", "int8", "hybrid"):
        if is_hybrid:  # with two batch axes, the reference kernel reads the wrong rows' scales
            x = net.input(noise(7, 6, 4))
        net.op("BATCH_MATMUL", [x, weights(5, 4, per_channel=False)[0]], out, "BatchMatMul", adj_y=True)
        other = net.input(kernels.array(7, 6, 3), kernels.quantization(0.4) and (0.003, 0 if is_hybrid else 5))
        net.op("BATCH_MATMUL", [x, other], out, "BatchMatMul", adj_x=True, asymmetric_quantize_inputs=True)
    if mode == "float32":
        volume, kernel = net.input(noise(1, 4, 5, 3, 2)), net.constant(noise(2, 3, 2, 2, 2))
        net.op("CONV_3D", [volume, kernel, None], out, "Conv3D", **strides, stride_d=2)
        inputs = [net.constant([1, 8, 10, 3, 2]), kernel, volume]
        net.op("CONV_3D_TRANSPOSE", inputs, out, "Conv3D", **strides, stride_d=2)
    net.check(tmp_path)


@pytest.mark.parametrize("dtype", [*TYPES, "int16"])
def test_arithmetic(dtype, tmp_path):
    net, numbers = Net(), Numbers(dtype)
    shared = numbers.quantization()
    a, b = net.input(numbers.array(9, 67), shared), net.input(numbers.array(67), numbers.quantization(1))
    net.op("ADD", [a, b], numbers.out(), "Add", act=1, pot_scale_int16=False)
    net.op("SUB", [b, a], numbers.out(), "Sub", pot_scale_int16=False)
    net.op("MUL", [a, b], numbers.out(), "Mul", act=2)
    net.op("LEAKY_RELU", [a], numbers.out(), "LeakyRelu", alpha=0.3)
    net.op("RELU", [a], numbers.out(2))
    for kind in ("MAXIMUM", "MINIMUM"):
        net.op(kind, [a, net.input(numbers.array(9, 1), shared)], Spec(dtype, shared))
    net.op(
        "SELECT_V2", [net.input(noise(67, dtype="bool")), a, net.input(numbers.array(1), shared)], Spec(dtype, shared)
    )
    if dtype != "int16":
        net.op("PRELU", [a, b], numbers.out())
        # On a quotient below one step, the reference kernel shifts by more than 31 bits. Odd codes are not 0.
        dividend = net.input(
            numbers.array(9, 67) if numbers.is_float else numbers.array(9, 67) | 1, shared and (0.02, 8)
        )
        divisor = net.input(noise(67, dtype=dtype) + 19, shared and (0.02, 8))
        net.op("DIV", [dividend, divisor], numbers.out(4), "Div", steps=not numbers.is_float)
        for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            net.op(kind, [a, b], BOOL)
    if dtype in ("float32", "int8"):
        net.op("SQUARED_DIFFERENCE", [a, b], numbers.out(9))
    if not numbers.is_float:
        net.op("DEQUANTIZE", [a], FLOAT)
        net.op("QUANTIZE", [net.input(noise(50))], numbers.out(2))
        net.op("QUANTIZE", [a], Numbers("int8").out(2))
    net.check(tmp_path)


@pytest.mark.parametrize("dtype", TYPES)
def test_functions_and_reductions(dtype, tmp_path):
    net, numbers = Net(), Numbers(dtype)
    given, middle = numbers.quantization(6), 128 * (dtype == "uint8")
    x = net.input(noise(4, 8, 8) * 3 if numbers.is_float else np.arange(256).astype(dtype).reshape(4, 8, 8), given)
    rows = net.input(numbers.array(5, 3, 40), given)

    def fixed(scale, zero_point):
        return Spec(dtype, given and (scale, zero_point + middle))

    for kind in ("RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"):
        net.op(kind, [x], numbers.out(5))
    net.op("LOGISTIC", [x], fixed(1 / 256, -128))
    net.op("TANH", [x], fixed(1 / 128, 0))
    net.op("GELU", [x], numbers.out(), "Gelu", approximate=dtype != "int8")
    net.op("SOFTMAX", [rows], fixed(1 / 256, -128), "Softmax", beta=0.7)
    net.op("LOG_SOFTMAX", [rows], fixed(1 / 16, 127), steps=not numbers.is_float)
    net.op("L2_NORMALIZATION", [rows], fixed(1 / 128, 0), "L2Norm")
    net.op("MEAN", [rows, net.constant([0, -1])], numbers.out(1), "Reducer")
    net.op("SUM", [rows, net.constant([1])], numbers.out(12), "Reducer", keep_dims=True)
    for kind in ("REDUCE_MAX", "REDUCE_MIN"):
        net.op(kind, [rows, net.constant([1, 1])], Spec(dtype, given), "Reducer")
    net.op("ARG_MAX", [rows, net.constant(-1)], INT, "ArgMax", output_type=2)
    net.op("ARG_MIN", [rows, net.constant([0])], Spec("int64"), "ArgMin", output_type=4)
    if dtype != "uint8":
        for kind in ("ABS", "ELU", "EXP"):
            net.op(kind, [x], numbers.out(4))
        array = np.abs(noise(256)) if numbers.is_float else np.arange(-128, 128).astype(dtype)
        positive = net.input(array, given and (0.03, -128))
        for kind in ("LOG", "RSQRT", "SQRT"):
            net.op(kind, [positive], numbers.out(4), steps=kind == "SQRT" and not numbers.is_float)
    if dtype == "int8":
        net.op("SOFTMAX", [rows], Spec("int16", (1 / 65536, -32768)), "Softmax", beta=1.0)
    net.check(tmp_path)


def test_functions_of_16_bit_tensors(tmp_path):
    net, numbers, unit = Net(), Numbers("int16"), Spec("int16", (2**-15, 0))
    for quantization in ((2**-12, 0), numbers.quantization(12)):
        x = net.input(numbers.array(30, 40), quantization)
        for kind in ("LOGISTIC", "TANH"):
            net.op(kind, [x], unit)
        net.op("SOFTMAX", [x], unit, "Softmax", beta=0.9)
    net.op("EXP", [net.input(numbers.array(500), numbers.quantization(2))], numbers.out(9), steps=1)
    net.op("GELU", [x], numbers.out(12), "Gelu", steps=1)
    positive = net.input(np.abs(numbers.array(500)) | 1, numbers.quantization())
    for kind in ("LOG", "RSQRT"):
        net.op(kind, [positive], numbers.out(9), steps=1)
    net.op("MEAN", [x, net.constant([1])], numbers.out(), "Reducer")
    for scale in (2e-6, 3e-3):
        net.op("QUANTIZE", [x], Spec("int32", (scale, 0)))
    net.op("BATCH_MATMUL", [x, x], numbers.out(900), "BatchMatMul", adj_y=True)
    net.check(tmp_path)


@pytest.mark.parametrize("dtype", TYPES)
def test_images_and_movement(dtype, tmp_path):
    net, numbers = Net(), Numbers(dtype)
    given = numbers.quantization()
    x, out, c = net.input(numbers.array(2, 6, 4, 8), given), Spec(dtype, given), net.constant
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")[: 2 + numbers.is_float]:
        net.op(kind, [x], out, "Pool2D", stride_w=1, stride_h=2, filter_width=3, filter_height=3, act=2)
    for corners, centres in ((0, 0), (1, 0), (0, 1)):
        options = {"align_corners": corners, "half_pixel_centers": centres}
        net.op("RESIZE_BILINEAR", [x, c([11, 3])], out, "ResizeBilinear", **options, steps=dtype == "uint8")
        net.op("RESIZE_NEAREST_NEIGHBOR", [x, c([11, 3])], out, "ResizeNearestNeighbor", **options)
    other = net.input(numbers.array(2, 6, 1, 8), numbers.quantization(2) if dtype == "uint8" else given)
    net.op("CONCATENATION", [x, other], out, "Concatenation", axis=-2)
    pads = c([[0, 1], [2, 1], [0, 3], [1, 0]])
    net.op("PAD", [x, pads], out)
    net.op("PADV2", [x, pads, c(numbers.array(1), given)], out)
    net.op("MIRROR_PAD", [x, pads], out, "MirrorPad", mode=dtype == "int8")
    net.op("SPACE_TO_DEPTH", [x], out, "SpaceToDepth", block_size=2)
    net.op("DEPTH_TO_SPACE", [x], out, "DepthToSpace", block_size=2)
    net.op("SPACE_TO_BATCH_ND", [x, c([3, 2]), c([[1, 2], [0, 2]])], out)
    net.op("BATCH_TO_SPACE_ND", [x, c([1, 2]), c([[1, 0], [2, 1]])], out)
    net.op("RESHAPE", [x, c([3, -1])], out)
    net.op("RESHAPE", [x], out, "Reshape", new_shape=[-1, 2])
    net.op("SQUEEZE", [net.op("EXPAND_DIMS", [x, c(-2)], out)], out, "Squeeze")
    net.op("TRANSPOSE", [x, c([3, 0, 2, 1])], out)
    net.op("SLICE", [x, c([1, 2, 0, 3]), c([1, -1, 2, 4])], out)
    masks = {"begin_mask": 2, "end_mask": 8, "shrink_axis_mask": 1}
    net.op("STRIDED_SLICE", [x, c([-1, 0, 3, 1]), c([0, 5, -9, 0]), c([1, 2, -1, 3])], out, "StridedSlice", **masks)
    net.op(
        "STRIDED_SLICE",
        [x, c([0, 0, 1]), c([0, 0, 5]), c([1, 1, 2])],
        out,
        "StridedSlice",
        ellipsis_mask=1,
        new_axis_mask=2,
    )
    net.op("PACK", net.op("UNPACK", [x], [out] * 2, "Unpack", num=2, axis=0), out, "Pack", values_count=2, axis=-2)
    net.op("SPLIT", [c(1), x], [out] * 2, "Split", num_splits=2)
    net.op("SPLIT_V", [x, c([3, -1]), c(-1)], [out] * 2, "SplitV", num_splits=2)
    net.op("TILE", [x, c([1, 2, 1, 2])], out)
    net.op("REVERSE_V2", [x, c([1])], out)
    net.op("BROADCAST_TO", [x, c([2, 2, 6, 4, 8])], out)
    net.op("GATHER", [x, net.input(np.int32([[3, 0], [1, 1]]))], out, "Gather", axis=2, batch_dims=1)
    net.op("GATHER_ND", [x, net.input(np.int32([[1, 5], [0, 2]]))], out)
    net.op("TOPK_V2", [x, c(3)], [out, INT])
    net.check(tmp_path)


def test_ops_on_floats_and_plain_integers(tmp_path):
    net = Net()
    c, x, y, flags = (
        net.constant,
        net.input(noise(4, 5) * 3),
        net.input(noise(4, 5, seed=1)),
        net.input(noise(4, 5, dtype="bool")),
    )
    i, j = net.input(noise(4, 5, dtype="int32")), net.input(noise(4, 5, dtype="int32", seed=1) | 1)
    for kind in ("CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE", "MATRIX_DIAG"):
        net.op(kind, [x], FLOAT)
    for kind in ("ATAN2", "FLOOR_DIV", "FLOOR_MOD", "ADD_N"):
        net.op(kind, [x, y], FLOAT)
    for kind in ("FLOOR_DIV", "FLOOR_MOD", "DIV", "MUL", "BITWISE_XOR"):
        net.op(kind, [i, j], INT)
    net.op("RIGHT_SHIFT", [i, c(2)], INT)
    net.op("POW", [x, c(3.0)], FLOAT)
    for kind in ("LOGICAL_AND", "LOGICAL_OR"):
        net.op(kind, [net.op("LOGICAL_NOT", [flags], BOOL), net.input(noise(5, dtype="bool"))], BOOL)
    for kind in ("REDUCE_ALL", "REDUCE_ANY"):
        net.op(kind, [flags, c([0])], BOOL, "Reducer")
    net.op("REDUCE_PROD", [y, c([1])], FLOAT, "Reducer")
    net.op("SELECT", [net.input(noise(4, dtype="bool")), x, y], FLOAT)
    net.op("CAST", [x], INT)
    net.op("BITCAST", [x], INT)
    net.op("DEQUANTIZE", [c(noise(3, dtype="float16"))], FLOAT)
    net.op("FAKE_QUANT", [x], FLOAT, "FakeQuant", min=-2.1, max=3.3, num_bits=5)
    shape = net.op("SHAPE", [x], INT, "Shape", out_type=2)
    net.op("RANK", [x], INT)
    net.op("BROADCAST_ARGS", [shape, c([3, 1, 1])], INT)
    net.op("FILL", [shape, net.input(np.float32(2))], FLOAT)
    net.op("RANGE", [c(9), net.input(np.int32(-2)), c(-3)], INT)
    net.op("ONE_HOT", [i, c(4), c(2.0), c(-1.0)], FLOAT, "OneHot", axis=1)
    net.op("MATRIX_SET_DIAG", [x, net.input(noise(4))], FLOAT)
    net.op("CUMSUM", [x, c(1)], FLOAT, "Cumsum", exclusive=True, reverse=True)
    net.op("WHERE", [flags], Spec("int64"))
    net.op("BUCKETIZE", [i], INT, "Bucketize", boundaries=[-3.0, 0.0, 2.5])
    net.op("DYNAMIC_UPDATE_SLICE", [x, net.input(noise(2, 2)), net.input(np.int32([1, 7]))], FLOAT)
    rows = net.input(np.int32([0, 1, 2, 2]))
    net.op("UNIQUE", [net.input(noise(20, dtype="int32"))], [INT, INT], "Unique", idx_out_type=2)
    net.op("REVERSE_SEQUENCE", [x, rows], FLOAT, "ReverseSequence", seq_dim=1)
    net.op("SEGMENT_SUM", [x, rows], FLOAT)
    for kind in ("MAX", "MIN", "PROD", "SUM"):
        net.op(f"UNSORTED_SEGMENT_{kind}", [x, net.input(np.int32([2, -1, 0, 2])), c(3)], FLOAT)
    net.op("SCATTER_ND", [c([[1], [3], [1], [0]]), x, c([6, 5])], FLOAT)
    net.op("SPARSE_TO_DENSE", [c([[0, 1], [2, 2]]), c([3, 4]), net.input(noise(2)), c(7.0)], FLOAT, "SparseToDense")
    net.op("EMBEDDING_LOOKUP", [rows, x], FLOAT)
    net.op("EMBEDDING_LOOKUP", [rows, c(noise(4, 3, dtype="int8"), ([0.1, 0.2, 0.3, 0.4], 0))], FLOAT)
    net.op("HASHTABLE_LOOKUP", [rows, c([-4, 0, 2, 7]), x], [FLOAT, Spec("uint8")])
    spectrum = net.op("RFFT2D", [x, c([4, 8])], Spec("complex64"), inner=True)
    spectrum = net.op("RESHAPE", [spectrum, c([2, -1])], Spec("complex64"), inner=True)
    for kind in ("CAST", "COMPLEX_ABS", "IMAG", "REAL"):
        net.op(kind, [spectrum], FLOAT)
    corners = np.abs(noise(12, 4)) + np.float32([0, 0, 3, 3])
    boxes = [net.input(corners), net.input(np.abs(noise(12))), c(8), c(0.5), c(0.1)]
    net.op("NON_MAX_SUPPRESSION_V4", boxes, [INT, INT])
    net.op("NON_MAX_SUPPRESSION_V5", [*boxes, c(0.5)], [INT, FLOAT, INT])
    net.check(tmp_path)


def test_local_response_normalization(tmp_path):
    """The reference kernel leaves out the last channel of each window, so this uses LiteRT's default kernel."""
    net = Net(kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    options = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.6}
    net.op(
        "LOCAL_RESPONSE_NORMALIZATION", [net.input(noise(1, 2, 3, 9))], FLOAT, "LocalResponseNormalization", **options
    )
    net.check(tmp_path)


@pytest.mark.parametrize("mode", ["float32", "hybrid", "int8"])
def test_recurrent_layers_keep_their_state(mode, tmp_path):
    net, numbers = Net(), Numbers("int8" if mode == "int8" else "float32")
    x, row = (net.input(numbers.array(*shape), numbers.quantization()) for shape in ((2, 2, 5), (2, 5)))
    out, inner = FLOAT, [FLOAT] * 5
    if mode == "int8":
        out, inner = Spec("int8", (0.008, 3)), [*[Spec("int16", (3e-4, 0))] * 4, Spec("int8", (0.002, -90))]
    for full in (False, True):
        options = {"act": 4, "cell_clip": 0.9 * full, "proj_clip": 0.7 * full, "time_major": full}
        operands = [x, *lstm_operands(net, mode, full)]
        kind, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
        net.op(kind, operands, out, table, intermediates=inner, asymmetric_quantize_inputs=full, **options)
    net.op("LSTM", [row, *lstm_operands(net, mode, False)], out, "LSTM", intermediates=inner, act=4)

    def matrix(*shape):
        return (
            net.constant(noise(*shape) / 2)
            if mode == "float32"
            else net.constant(Numbers("int8").array(*shape), (0.004, 0))
        )

    if mode == "int8":
        ages, bias = (
            net.constant(Numbers("int16").array(6, 3), (2e-5, 0)),
            net.constant(noise(3, dtype="int32"), (2e-8, 0)),
        )
        state = net.variable(Spec("int16", (1e-3, 0), (2, 18)))
        net.op("SVDF", [row, matrix(6, 5), ages, bias, state], numbers.out(), "SVDF", rank=2, act=1)
    else:
        operands = [row, matrix(6, 5), matrix(6, 3), net.constant(noise(3)), net.variable(Spec(shape=(2, 18)))]
        net.op("SVDF", operands, out, "SVDF", rank=2, act=1)
        plain = [
            [matrix(3, 5), matrix(3, 3), net.constant(noise(3)), net.variable(Spec(shape=(2, 3)))] for _ in range(4)
        ]
        net.op("RNN", [row, *plain[0]], out, "RNN", act=1)
        net.op("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *plain[1]], out, "SequenceRNN", act=4, time_major=True)
        operands = [x, *plain[2], *plain[3], None, None, None]
        net.op("BIDIRECTIONAL_SEQUENCE_RNN", operands, [out, out], "BidirectionalSequenceRNN", act=4)
        forward, backward = (lstm_operands(net, mode, False) for _ in range(2))
        operands = [x, *forward[:17], *backward[:17], *forward[17:19], *backward[17:19], *[None] * 9]
        net.op(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            operands,
            out,
            "BidirectionalSequenceLSTM",
            act=4,
            merge_outputs=True,
            time_major=True,
        )
    net.check(tmp_path, runs=3)


def test_auxiliary_weights_of_bidirectional_layers(tmp_path):
    net = Net()
    x, aux = net.input(noise(3, 2, 5)), net.input(noise(3, 2, 5, seed=1))
    extra = [net.constant(noise(6, 5, seed=seed)) for seed in range(8)]
    forward, backward = (lstm_operands(net, "float32", False) for _ in range(2))
    operands = [x, *forward[:17], *backward[:17], *forward[17:19], *backward[17:19], aux, *extra]
    net.op("BIDIRECTIONAL_SEQUENCE_LSTM", operands, [Spec()] * 2, "BidirectionalSequenceLSTM", act=4, time_major=True)
    cells = [[way[0], way[4], way[11], net.variable(Spec(shape=(2, 6)))] for way in (forward, backward)]
    operands = [x, *cells[0], *cells[1], aux, *extra[:2]]
    net.op("BIDIRECTIONAL_SEQUENCE_RNN", operands, [Spec()] * 2, "BidirectionalSequenceRNN", act=4, time_major=True)
    net.compare(opsetc.interpret(net.save(tmp_path), net.feeds), *net.expected())


def test_variables_branches_and_loops(tmp_path):
    net = Net()
    start, condition, body, then, otherwise = (Net(net) for _ in range(5))
    row = Spec(shape=(3,))

    def handle(graph):
        return graph.op("VAR_HANDLE", [], Spec("resource"), "VarHandle", shared_name="total", container="", inner=True)

    def accumulate(graph, x):
        total = graph.op("ADD", [graph.op("READ_VARIABLE", [handle(graph)], row, inner=True), x], row)
        graph.op("ASSIGN_VARIABLE", [handle(graph), total], [])

    start.op("ASSIGN_VARIABLE", [handle(start), start.constant([1.0, 2.0, 3.0])], [])
    count, _ = condition.input(np.int32(0)), condition.input(noise(3))
    condition.op("LESS", [count, condition.constant(3)], BOOL)
    body.op("ADD", [body.input(np.int32(0)), body.constant(1)], INT)
    accumulate(body, body.input(noise(3)))
    accumulate(then, then.input(noise(3)))
    otherwise.op("NEG", [otherwise.input(noise(3))], row)

    net.op("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=start.index)
    x = net.input(noise(3))
    for first, flag in ((0, False), (5, True)):
        loop = {"cond_subgraph_index": condition.index, "body_subgraph_index": body.index}
        net.op("WHILE", [net.input(np.int32(first)), x], [INT, row], "While", **loop)
        branches = {"then_subgraph_index": then.index, "else_subgraph_index": otherwise.index}
        net.op("IF", [net.input(np.array([flag])), x], row, "If", **branches)
    net.op("READ_VARIABLE", [handle(net)], row)
    negation = Net(net)
    negation.op("NEG", [negation.input(noise(3))], row)
    net.op("STABLEHLO_COMPOSITE", [x], row)
    composite = net.graph.operators[-1]
    composite.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    composite.builtinOptions2 = options = schema.StableHLOCompositeOptionsT()
    options.name, options.decompositionSubgraphIndex, options.compositeAttributes = "negate", negation.index, [0]
    net.check(tmp_path, runs=2)
