"""A convolutional network from ONNX, as the PyTorch calls that its author would have written."""

import math
from functools import partial

import torch
import torch.nn.functional as F


def padding(pads):
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    assert before == after, f"PyTorch pads both sides alike, not by {pads}"
    return before


def convolution(function, kernel_shape=None, pads=(0,) * 4, strides=1, dilations=1, group=1):
    return partial(function, stride=strides, padding=padding(pads), dilation=dilations, groups=group)


def pool(function, kernel_shape, pads=(0,) * 4, strides=1, ceil_mode=0, **options):
    return partial(
        function, kernel_size=kernel_shape, stride=strides, padding=padding(pads), ceil_mode=bool(ceil_mode), **options
    )


def hard_sigmoid(alpha=0.2, beta=0.5):
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid
    return lambda x: F.hardsigmoid(x * (6 * alpha)) if beta == 0.5 else (x * alpha + beta).clamp(0, 1)


def gemm(**attributes):
    assert attributes == {"alpha": 1, "beta": 1, "transB": 1}
    return F.linear


def resize(**attributes):
    assert attributes == {"mode": b"nearest", "coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}
    return lambda x, region, scales: F.interpolate(x, scale_factor=scales.tolist()[2:])


def slice_of(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes.tolist()):
        index[axis] = slice(int(starts[i]), int(ends[i]), None if steps is None else int(steps[i]))
    return x[tuple(index)]


def softmax(axis):
    def run(x):
        assert axis in (-1, x.ndim - 1), "ONNX's opsets agree only on the last axis"
        return x.softmax(-1)

    return run


# Each takes a node's attributes, and gives the function of its inputs.
OPS = {
    "Add": lambda: torch.add,
    "AveragePool": lambda count_include_pad=0, **x: pool(F.avg_pool2d, count_include_pad=bool(count_include_pad), **x),
    "BatchNormalization": lambda epsilon=1e-5, momentum=0: (
        lambda x, scale, bias, mean, variance: F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": lambda to: lambda x: x.to({1: torch.float32, 6: torch.int32, 7: torch.int64}[to]),
    "Clip": lambda: lambda x, low, high: F.hardtanh(x, low.item(), high.item()),
    "Concat": lambda axis: lambda *parts: torch.cat(parts, axis),
    "Conv": partial(convolution, F.conv2d),
    "ConvTranspose": partial(convolution, F.conv_transpose2d),
    "Div": lambda: torch.div,
    "Flatten": lambda axis=1: lambda x: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gemm": gemm,
    "GlobalAveragePool": lambda: partial(F.adaptive_avg_pool2d, output_size=1),
    "HardSigmoid": hard_sigmoid,
    "MatMul": lambda: torch.matmul,
    "MaxPool": lambda dilations=1, **x: pool(F.max_pool2d, dilation=dilations, **x),
    "Mul": lambda: torch.mul,
    "Pow": lambda: lambda x, power: x.pow(power.item()),
    "ReduceMean": lambda axes, keepdims=1: partial(torch.mean, dim=axes, keepdim=bool(keepdims)),
    "Relu": lambda: torch.relu,
    "Reshape": lambda: lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape.tolist())]),
    "Resize": resize,
    "Shape": lambda: lambda x: torch.tensor(x.shape),
    "Sigmoid": lambda: torch.sigmoid,
    "Slice": lambda: slice_of,
    "Softmax": softmax,
    "Sqrt": lambda: torch.sqrt,
    "Squeeze": lambda axes: partial(torch.squeeze, dim=axes),
    "Sub": lambda: torch.sub,
    "Transpose": lambda perm: partial(torch.permute, dims=perm),
}


def torch_network(network, sample, layout, dtype):
    """The function of inputs like `sample`, in `dtype` within. What depends only on shapes is computed here, once.

    `network` comes from gpu.py.
    """
    known, steps = {}, []
    read_on_host = {name for op, inputs, _, _ in network["nodes"] if op == "Resize" for name in inputs[1:]}
    for name, array in network["constants"].items():
        tensor = torch.tensor(array)
        if not tensor.is_floating_point() or not tensor.ndim or name in read_on_host:
            known[name] = tensor
        else:
            known[name] = tensor.to(
                sample.device, dtype, memory_format=layout if tensor.ndim == 4 else torch.preserve_format
            )
    values = {**known, "": None, network["input"]: sample.to(dtype)}
    for op, inputs, output, attributes in network["nodes"]:
        function = OPS[op](**attributes)
        values[output] = function(*(values[name] for name in inputs))
        if op == "Shape" or all(name in known for name in inputs):
            known[output] = values[output]
        else:
            steps.append((function, inputs, output, []))
    # Memory goes back after its last use, as it would in a `forward`.
    for name, spent in {name: spent for _, inputs, _, spent in steps for name in inputs}.items():
        if name and name not in known and name not in network["outputs"]:
            spent.append(name)

    def run(x):
        values = {**known, "": None, network["input"]: x.to(dtype)}
        for function, inputs, output, spent in steps:
            values[output] = function(*[values[name] for name in inputs])
            for name in spent:
                del values[name]
        return [values[name].float() for name in network["outputs"]]

    return run
