"""NNAPI's grouped, transposed, sequence and integer layers, with NumPy written from the API's definitions."""

import numpy as np

from support import noise
from support.nnapi_cases import Quantized, sigmoid


def tensor_cases(add):
    x, integers = noise(2, 3, 6) * 3, noise(2, 3, 3, dtype="int32") % 100
    add("ELU", [x, 0.3], np.where(x > 0, x, 0.3 * np.expm1(x)))
    add("HARD_SWISH", [x], x * (x + 3).clip(0, 6) / 6)
    add("FILL", [np.int32([2, 3]), 1.5], np.full((2, 3), 1.5))
    add("RANK", [x], np.int32([3]))
    add("PACK", [1, x, -x], np.stack([x, -x], 1))
    add("REVERSE", [x, [1]], x[:, ::-1])
    add("CHANNEL_SHUFFLE", [x, 2, -1], x[..., [0, 3, 1, 4, 2, 5]])
    add("BATCH_MATMUL", [integers, integers], integers @ integers)
    add("BATCH_MATMUL", [x, x, True, False], x.swapaxes(1, 2) @ x)
    add("MEAN", [x, np.int32([1, -2, 1, 0]), 0], x.mean((0, 1)))
    add("SQUEEZE", [x[:1, :1], np.int32([1])], x[:1, 0])
    for mode, name in enumerate(("reflect", "symmetric")):
        add("MIRROR_PAD", [x, [[0, 1], [2, 0], [1, 3]], mode], np.pad(x, [[0, 1], [2, 0], [1, 3]], name))


def convolution_cases(add):
    x, weights, bias = noise(2, 4, 5, 4), noise(6, 3, 2, 4), noise(6)

    def first(image):
        return image.transpose(0, 3, 1, 2).copy()

    standard = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1)
    add("INSTANCE_NORMALIZATION", [first(x), 2.0, 0.5, 0.1, True], first(standard * 2 + 0.5))

    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 1), (0, 0)]), (3, 2), (1, 2))
    halves = weights[..., :2].copy()
    y = np.einsum("nhwgcij,goijc->nhwgo", windows.reshape(2, 4, 5, 2, 2, 3, 2), halves.reshape(2, 3, 3, 2, 2))
    y = y.reshape(2, 4, 5, 6) + bias
    add("GROUPED_CONV_2D", [x, halves, bias, 1, 1, 1, 2, 1, False], y.clip(0))
    add("GROUPED_CONV_2D", [first(x), halves, bias, 0, 1, 1, 1, 2, 1, 2, 0, True], first(y[:, :, ::2]))

    whole = np.zeros((2, 9, 14, 6)) + bias
    for i, j in np.ndindex(4, 5):
        whole[:, 2 * i : 2 * i + 3, 3 * j : 3 * j + 2] += np.einsum("nc,oijc->nijo", x[:, i, j], weights)
    add("TRANSPOSE_CONV_2D", [x, weights, bias, 2, 0, 1, 3, 3, 2, 1, False], whole[:, 1:-3, 2:].clip(0))
    add("TRANSPOSE_CONV_2D", [first(x), weights, bias, [2, 6, 8, 14], 1, 3, 2, 0, True], first(whole[:, :8]))


def sequence_cases(add):
    x, aux, h, c = noise(3, 2, 5), noise(3, 2, 5, seed=1), noise(2, 2, 4), noise(2, 2, 4, seed=1)
    (weights, extra), recurrent, (bias, norms) = noise(2, 2, 4, 4, 5) / 2, noise(2, 4, 4, 4) / 2, noise(2, 2, 4, 4)

    def run(way, inputs, linked, is_lstm):
        hidden, memory, outputs = h[way], c[way], np.zeros((3, 2, 4))
        for t in (2, 1, 0) if way else (0, 1, 2):
            sums = inputs[t] @ weights[way].swapaxes(1, 2) + hidden @ recurrent[way].swapaxes(1, 2)
            sums = sums + aux[t] @ extra[way].swapaxes(1, 2) * linked
            if is_lstm:
                sums = (sums - sums.mean(2, keepdims=True)) / sums.std(2, keepdims=True) * norms[way][:, None]
            i, f, g, o = sums + bias[way][:, None]
            memory = sigmoid(f) * memory + sigmoid(i) * np.tanh(g)
            outputs[t] = hidden = sigmoid(o) * np.tanh(memory) if is_lstm else np.tanh(i)
        return outputs, hidden, memory

    cells = [[weights[way, 0], recurrent[way, 0], bias[way, 0], h[way]] for way in (0, 1)]
    y, last, _ = run(0, x, False, False)
    add("UNIDIRECTIONAL_SEQUENCE_RNN", [x.swapaxes(0, 1), *cells[0], 4, 0], y.swapaxes(0, 1), last)
    for linked in (False, True):
        forward, backward = (run(way, aux if way and not linked else x, linked, False) for way in (0, 1))
        operands = [x, *cells[0], *cells[1], aux, *(extra[:, 0] if linked else [None] * 2), 4, True, False]
        add("BIDIRECTIONAL_SEQUENCE_RNN", operands, forward[0], backward[0], forward[1], backward[1])
    gates = [part for way in (0, 1) for part in (*weights[way], *recurrent[way], *[None] * 3, *bias[way], None, None)]
    operands = [x, *gates, h[0], c[0], h[1], c[1], aux, *extra.reshape(8, 4, 5), 4, 0.0, 0.0, True, True]
    forward, backward = (run(way, x, True, True) for way in (0, 1))
    merged = np.concatenate([forward[0], backward[0]], 2)
    add("BIDIRECTIONAL_SEQUENCE_LSTM", [*operands, *norms.reshape(8, 4)], merged, *forward[1:], *backward[1:])

    memory, ages = noise(2, 4, 3), noise(4, 3, seed=1)
    history = np.concatenate([memory[..., :2], (x[0] @ weights[0, 0].T)[..., None]], 2)
    y = ((history * ages).reshape(2, 2, 6).sum(2) + bias[0, 0, :2]).clip(0)
    state = np.pad(history[..., 1:], [(0, 0), (0, 0), (0, 1)]).reshape(2, 12)
    add("SVDF", [x[0], weights[0, 0], ages, bias[0, 0, :2], memory.reshape(2, 12), 2, 1], state, y)


def integer_lstm_cases(add):
    """Against the real numbers that they stand for. The 16-bit cell is good to a few steps."""
    rng = np.random.default_rng(0)

    def codes(dtype, scale, zero_point, reach, *shape):
        return Quantized((rng.integers(-reach, reach, shape) + zero_point).astype(dtype), scale, zero_point)

    def outputs(sums, c):
        i, f, g, o = sums
        memory = sigmoid(f) * c.real + sigmoid(i) * np.tanh(g)
        return Quantized.of(memory, 2**-11, 0, steps=4, dtype="int16"), sigmoid(o) * np.tanh(memory)

    c, biases = codes("int16", 2**-11, 0, 3000, 2, 4), [codes("int32", 2**-15, 0, 9000, 4) for _ in range(4)]
    x, h = (codes("uint8", 2**-7, 128, 127, 2, size) for size in (3, 4))
    weights = [codes("uint8", 2**-8, 110, 100, 4, size) for size in (3, 4) for _ in range(4)]
    both = np.concatenate([x.real, h.real], 1)
    sums = [both @ np.concatenate([b.real, a.real], 1).T + d.real for a, b, d in zip(weights, weights[4:], biases)]
    memory, y = outputs(sums, c)
    add("QUANTIZED_16BIT_LSTM", [x, *weights, *biases, c, h], memory, Quantized.of(y, 2**-7, 128))

    x, h = codes("int8", 2**-7, 5, 100, 2, 3), codes("int8", 2**-7, -3, 100, 2, 4)
    weights = [codes("int8", 2**-8, 0, 100, 4, size) for size in (3, 4) for _ in range(4)]
    memory, y = outputs(
        [x.real @ a.real.T + h.real @ b.real.T + d.real for a, b, d in zip(weights, weights[4:], biases)], c
    )
    operands = [
        x,
        *weights,
        *[None] * 3,
        *biases,
        None,
        None,
        h,
        c,
        *[None] * 4,
        0.0,
        0.0,
        *[2.0**-12] * 4,
        -3,
        2.0**-7,
    ]
    y = Quantized.of(y, 2**-7, -3, dtype="int8")
    add("QUANTIZED_LSTM", operands, y, memory, y)


CASES = [tensor_cases, convolution_cases, sequence_cases, integer_lstm_cases]
