"""`opsetc.with_pixels`: a model that takes a camera's bytes in place of a normalised image.

The conversion is a few element-wise ops, which fuse into the kernel that pads the first layer's input. Folding the mean
into that layer's bias would save nothing more, and would make its padding wrong.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from opsetc.dtypes import FLOATS, Array
from opsetc.errors import ModelError, located
from opsetc.graph import Dim, Node, Value, dims, parameter, require
from opsetc.graph.model import Model
from opsetc.graph.nodes import ancestors
from opsetc.graph.tracing import named
from opsetc.importers import ModelSource, read
from opsetc.relay_ops.core.conversion import cast, narrowed
from opsetc.relay_ops.core.convolution import Conv
from opsetc.relay_ops.core.elementwise import Elementwise
from opsetc.relay_ops.core.movement import ConstantPad, Crop, flip, order_of, transpose
from opsetc.relay_ops.opset.image.colour import NV12toRGB
from opsetc.runtime.signature import by_name

Colours: TypeAlias = Literal["rgb", "bgr", "grey", "nv12"]
Layout: TypeAlias = Literal["nchw", "nhwc"]

CHANNEL_AXES = {"nchw": 1, "nhwc": 3}


def with_pixels(
    model: ModelSource,
    name: str,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    colours: Colours = "rgb",
    layout: Layout | None = None,
    example: Any = None,
) -> Model:
    """The model with `uint8[N, H, W, C]` as its input `name`. It gets `(pixel / 255 - mean) / std` in RGB.

    `mean` and `std` are one number, or one for each of red, green and blue. `colours` is the order of the bytes: "grey"
    has one channel, and "nv12" is `uint8[N, H * 3 / 2, W, 1]`. `layout` is the model's own, and is needed only where
    neither the input's shape nor a convolution shows it.
    """
    model = read(model, example=example)
    with located(model.path):
        require(colours in get_args(Colours), f"the colours must be {_either(get_args(Colours))}, not {colours!r}")
        require(layout in (None, *CHANNEL_AXES), f"the layout must be {_either(CHANNEL_AXES)}, not {layout!r}")
        (name,) = by_name(model.inputs, {name: None})
        require(name in model.input_names, f"there is no input {name!r}, only {_either(model.input_names)}")
        position = model.input_names.index(name)
        image = model.graph.parameters[position]
        with located(f"input {name!r}"):
            require(image.rank == 4 and image.dtype in FLOATS, f"an image has 4 axes of floats, but this is {image}")
            axis, channels = _channels(model, image, layout)
            require(
                channels == 3 or colours == "grey",
                f"it has one channel, so its colours must be 'grey', not {colours!r}",
            )
            means, deviations = _per_channel(mean, "mean", channels), _per_channel(std, "std", channels)
            require(bool(deviations.all()), "std must not be 0")
            parameters = _parameters(model.graph.parameters, image, axis, colours)

        def normalised(*given: Value) -> list[Value]:
            with named(name, "with_pixels"):
                x = NV12toRGB()(given[position]) if colours == "nv12" else given[position]
                x = cast(flip(x, 3) if colours == "bgr" else x, "float64" if image.dtype == "float64" else "float32")
                x = x * (1 / (255 * deviations)) - means / deviations
                x = x if x.dtype == image.dtype else narrowed(x, image.dtype)
                return [*given[:position], transpose(x, [0, 3, 1, 2]) if axis == 1 else x, *given[position + 1 :]]

        return model.with_parameters(parameters, normalised)


def _either(choices: Iterable[str]) -> str:
    return " or ".join(map(repr, choices))


def _per_channel(numbers: float | Sequence[float], what: str, channels: int) -> Array:
    try:
        array = np.broadcast_to(np.ravel(np.asarray(numbers, "float64")), channels)
    except (TypeError, ValueError):
        raise ModelError(f"{what} must be one number{' or three' * (channels == 3)}, not {numbers!r}") from None
    require(bool(np.isfinite(array).all()), f"{what} must be finite, not {numbers!r}")
    return array


def _channels(model: Model, image: Value, layout: Layout | None) -> tuple[int, int]:
    """Their axis and their number."""
    convolved: dict[int, Dim] = {}
    _follow(model.graph.nodes, {image: (0, 1, 2, 3)}, convolved)
    axes = [CHANNEL_AXES[layout]] if layout else list(CHANNEL_AXES.values())
    fitting = [axis for axis in axes if image.shape[axis] in (1, 3) or not dims.is_static(image.shape[axis])]
    require(
        len(fitting) > 0, f"an image has 1 or 3 channels on axis {' or '.join(map(str, axes))}, but this is {image}"
    )
    likely = [x for x in fitting if x in convolved] or [x for x in fitting if dims.is_static(image.shape[x])] or fitting
    require(
        len(likely) == 1, f"{image} could have its channels first or last; give `layout` as {_either(CHANNEL_AXES)}"
    )
    channels = image.shape[likely[0]] if dims.is_static(image.shape[likely[0]]) else convolved.get(likely[0], 3)
    require(channels in (1, 3), f"an image has 1 or 3 channels, but its convolution takes {channels}")
    return likely[0], int(channels)


def _follow(nodes: Iterable[Node], orders: dict[Value, tuple[int, ...]], convolved: dict[int, Dim]) -> None:
    """Note the image's axes that convolutions sum, with their sizes. `orders` has the image's axes in each value."""
    for node in nodes:
        reached = [x for x in node.inputs if x in orders]
        if not reached:
            continue
        if node.expansion is not None:
            _follow(ancestors(node.expansion, stop=node.inputs.__contains__), orders, convolved)
            orders.update((outer, orders[x]) for outer, x in zip(node.outputs, node.expansion) if x in orders)
        elif isinstance(node.op, Conv) and node.inputs[0] in orders:
            convolved.setdefault(orders[node.inputs[0]][-1], node.inputs[1].shape[0] * node.inputs[1].shape[2])
        elif order := order_of(node.outputs[0]):
            orders[node.outputs[0]] = tuple(orders[reached[0]][axis] for axis in order)
        elif isinstance(node.op, Elementwise | ConstantPad | Crop) and node.outputs[0].rank == 4:
            orders[node.outputs[0]] = orders[reached[0]]


def _parameters(old: Sequence[Value], image: Value, axis: int, colours: Colours) -> list[Value]:
    """A symbol belongs to the first value that has it, so every input gets new ones."""
    sizes = {size: size for x in old for size in x.shape}
    sizes |= {size: dims.copy_of(atom) for size in sizes if (atom := dims.as_atom(size))}
    batch, height, width = (sizes[size] for i, size in enumerate(image.shape) if i != axis)
    if colours == "nv12":
        is_odd = any(isinstance(size, int) and size % 2 for size in (height, width))
        require(not is_odd, f"NV12 needs an even height and width, but the image is {image}")
        height = height // 2 * 3 if isinstance(height, int) else dims.symbol()
    frame = [batch, height, width, 3 if colours in ("rgb", "bgr") else 1]
    return [
        parameter(frame, "uint8", x.name) if x is image else parameter([sizes[n] for n in x.shape], x.dtype, x.name)
        for x in old
    ]
