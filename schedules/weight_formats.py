"""The forms in which a library keeps weights that are smaller than f32."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from opsetc.dtypes import Array, item_size
from opsetc.graph import Value
from opsetc.graph.quantized import QuantizedTensor

FEWEST_WEIGHTS = 4096  # for fewer, the code that unpacks them takes more room than it saves
SMALLEST_BLOCK = 8  # with a scale for fewer codes, little is saved
LARGEST_FLOAT = float(np.finfo("float32").max)

_float_types: WeakKeyDictionary[Value, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class Floats:
    dtype: str

    @property
    def bits(self) -> int:
        return 8 * item_size(self.dtype)


@dataclass(frozen=True)
class Codes:
    """Each weight is `(code - zero point) * scale`, or with `levels`, `(levels[code] - zero point) * scale`.

    Codes have no sign. Each output has a scale and a zero point for every `block` channels.
    """

    bits: int
    block: int
    scale_type: str
    zero_point: float | None  # None if they differ
    zero_point_type: str
    levels: tuple[float, ...] | None = None

    @property
    def largest_step(self) -> float | None:
        """The most that a scale is multiplied by, in magnitude, if the format bounds it."""
        if self.zero_point is None and self.zero_point_type != "uint8":
            return None
        zero_points = (0, 255) if self.zero_point is None else (self.zero_point,)
        return max(abs(x - zero) for x in self.levels or (0, 2**self.bits - 1) for zero in zero_points)


WeightFormat = Floats | Codes
UNPACKED = Floats("float32")  # for weights that several kernels share


def format_of(weights: Value, channel_axis: int) -> WeightFormat | None:
    """The smallest form that holds a constant exactly, or None if that is f32."""
    if not (weights.foldable and weights.dtype == "float32" and weights.is_static and weights.size >= FEWEST_WEIGHTS):
        return None
    if (tensor := weights.quantized) and (codes := _codes_format(tensor, channel_axis)):
        return codes
    if weights not in _float_types:
        _float_types[weights] = narrowest_float_type(weights.array())
    return None if _float_types[weights] == "float32" else Floats(_float_types[weights])


def _codes_format(tensor: QuantizedTensor, channel_axis: int) -> Codes | None:
    block, channels = tensor.block[channel_axis], tensor.shape[channel_axis]
    if tensor.bits > 8 or block < min(SMALLEST_BLOCK, channels) or not np.isfinite(tensor.scales).all():
        return None
    if tensor.levels is not None and (tensor.bits > 4 or tensor.code_type.startswith("int")):
        return None
    zero_points = unsigned_zero_points(tensor)
    lowest, highest = float(zero_points.min()), float(zero_points.max())
    levels = None if tensor.levels is None else tuple(tensor.levels.tolist())
    farthest = float(np.abs([lowest, highest]).max() + np.abs(levels or 2**tensor.bits).max())
    if not farthest * float(np.abs(tensor.scales).max()) < LARGEST_FLOAT:  # kernels count on finite weights
        return None
    are_bytes = lowest >= 0 and highest < 256 and bool(np.all(zero_points == np.rint(zero_points)))
    scale_type, zero_point = narrowest_float_type(tensor.scales), lowest if lowest == highest else None
    return Codes(tensor.bits, block, scale_type, zero_point, "uint8" if are_bytes else "float32", levels)


def _bias(tensor: QuantizedTensor) -> int:
    return 2 ** (tensor.bits - 1) if tensor.code_type.startswith("int") else 0


def unsigned_codes(tensor: QuantizedTensor) -> Array:
    codes: Array = tensor.codes().view("uint8")
    return np.asarray(codes + np.uint8(_bias(tensor))) if _bias(tensor) else codes


def unsigned_zero_points(tensor: QuantizedTensor) -> Array:
    return np.asarray(tensor.zero_points.astype("float32") + np.float32(_bias(tensor)))


def narrowest_float_type(array: Array) -> str:
    """That holds every element of an f32 array. Kernels do not widen infinities or NaNs."""
    for part in (array.flat[:64], array):  # a few elements rule out nearly all that is really f32
        low_bits = int(np.bitwise_or.reduce(part.view("uint32"), None)) & 0xFFFF
        if low_bits & 0x1FFF:
            return "float32"
    if not np.isfinite(array).all():
        return "float32"
    if not low_bits:
        return "bfloat16"
    with np.errstate(all="ignore"):
        return "float16" if np.array_equal(array.astype("float16"), array) else "float32"
