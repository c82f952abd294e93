"""Operands of attention, its results in f64, and the forms of it that exporters write."""

import numpy as np

import opsetc
from opsetc.relay_ops.core.attention import Attention
from opsetc.relay_ops.core.conversion import widened
from opsetc.relay_ops.core.movement import move_axis
from support import assert_close, model_of, noise
from support.onnx_oracle import parse

LOWEST = np.finfo("float32").min
ROWS = [1, 3, 9, 50, 131]


def softmax_attention(queries, keys, values, scale, bias):
    scores = queries.astype("float64") @ keys.astype("float64").swapaxes(-1, -2) * scale + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values.astype("float64")).astype("float32")


def causal(rows, length, hidden=-np.inf):
    return np.triu(np.full((rows, length), hidden, "float32"), length - rows + 1)


def operands(rows, length, depth=16, columns=16, sharers=3):
    return [noise(2, sharers, rows, depth), noise(2, 1, length, depth, seed=1), noise(2, 1, length, columns, seed=2)]


def compiled(op, *arrays, target="host"):
    """For any numbers of queries and keys. The keys are not transposed."""
    names = [{2: "rows"}, {2: "length"}, {2: "length"}]
    names += [{0: "rows", 1: "length"} if name == "bias" else {0: "rows"} for name in op.extras]
    shapes = {i: [own.get(axis, n) for axis, n in enumerate(x.shape)] for i, (x, own) in enumerate(zip(arrays, names))}

    def build(queries, keys, values, *extras):
        return op(queries, move_axis(widened(keys), 2, 3), widened(values), *extras)

    module = opsetc.compile(model_of(build, *arrays, shapes=shapes), target)
    return lambda *arrays: module.run(arrays)["out0"]


def check_windows(depth, columns, sharers, window, dtype, target):
    run = None
    for rows, past in zip(ROWS, [300, 0, 70, 17, 0]):
        queries, *cache = operands(rows, rows + past, depth, columns, sharers)
        keys, values = (x.astype(dtype) for x in cache)
        ends = np.arange(rows)[:, None] + past + 1
        arrays = queries, keys, values, ends - window, ends
        run = run or compiled(Attention(0.2, ("starts", "ends")), *arrays, target=target)
        is_visible = (np.arange(rows + past) >= ends - window) & (np.arange(rows + past) < ends)
        assert_close(run(*arrays), softmax_attention(queries, keys, values, 0.2, np.where(is_visible, 0, -np.inf)))


def exported(dtype, softmax):
    """A layer of a Llama as PyTorch writes it: repeated heads, a scale on each side, and an added mask."""
    kind = {"float32": "float", "float16": "float16"}[dtype]
    repeats = (
        f"""{x}s = Concat<axis = 2>(past_{x}, {x})  {x}1 = Unsqueeze({x}s, two)  {x}2 = Expand({x}1, copies)
        {x}3 = Reshape({x}2, merged)"""
        for x in "kv"
    )
    return parse(
        f"""g ({kind}[b, 6, s, 16] q, {kind}[b, 2, s, 16] k, {kind}[b, 2, s, 16] v, {kind}[b, 2, p, 16] past_k,
            {kind}[b, 2, p, 16] past_v, {kind}[b, 1, s, total] mask) => (y, ks, vs) {{
        {" ".join(repeats)}  kt = Transpose<perm = [0, 1, 3, 2]>(k3)  a = Mul(q, root)  b = Mul(kt, root)
        product = MatMul(a, b)  {softmax}  y = MatMul(weights, v3) }}""",
        two=[2],
        copies=[1, 1, 3, 1, 1],
        merged=[0, 6, -1, 16],
        **{name: np.array(x, dtype) for name, x in {"root": 0.5, "zero": 0, "cap": 2, "fill": -6e4}.items()},
    )


def step(rows, past, dtype="float32", hidden=-np.inf):
    mask = np.stack([causal(rows, past + rows, hidden)] * 2)[:, None]
    mask[1, ..., : (past + rows) // 3] = hidden  # padding on the left, so some queries see nothing
    sizes = [(6, rows), (2, rows), (2, rows), (2, past), (2, past)]
    return [x.astype(dtype) for x in (*(noise(2, *size, 16, seed=i) for i, size in enumerate(sizes)), mask)]


PLAIN = "scores = Add(product, mask)  weights = Softmax(scores)"
ZEROING = "scores = Add(product, mask)  p = Softmax(scores)  bad = IsNaN(p)  weights = Where(bad, zero, p)"
FILLED = "hides = Less(mask, zero)  scores = Where(hides, fill, product)  weights = Softmax(scores)"
CAPPED = "x = Div(product, cap)  t = Tanh(x)  c = Mul(t, cap)  scores = Add(c, mask)  weights = Softmax(scores)"
