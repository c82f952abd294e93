"""Operands: their type codes, and their constant values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from opsetc.dtypes import Array
from opsetc.errors import ModelError
from opsetc.graph import Value, require
from opsetc.importers.tflite.tensors import Declaration, Quantization


class OperandCode(IntEnum):
    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14
    MODEL = 15

    @property
    def is_tensor(self) -> bool:
        return self.name.startswith("TENSOR_")

    @property
    def dtype(self) -> str:
        kind = self.name.removeprefix("TENSOR_")
        return _STORED_AS.get(kind, kind.lower())


_STORED_AS = {
    "BOOL8": "bool",
    "QUANT8_ASYMM": "uint8",
    "QUANT8_ASYMM_SIGNED": "int8",
    "QUANT8_SYMM": "int8",
    "QUANT8_SYMM_PER_CHANNEL": "int8",
    "QUANT16_ASYMM": "uint16",
    "QUANT16_SYMM": "int16",
}


class FuseCode(IntEnum):
    FUSED_NONE = 0
    FUSED_RELU = 1
    FUSED_RELU1 = 2
    FUSED_RELU6 = 3


class PaddingCode(IntEnum):
    PADDING_SAME = 1
    PADDING_VALID = 2


@dataclass(frozen=True)
class Referenced:
    """The model that a MODEL operand stands for."""

    build: Callable[[Sequence[Value | None]], list[Value]]  # its outputs, for inputs that may be left out
    output_count: int
    size: int  # its operations, with those of the models that it refers to
    depth: int


@dataclass(frozen=True, eq=False)
class Operand:
    name: str
    code: OperandCode
    dimensions: tuple[int, ...]  # 0 for a size that is not given; none for a scalar, or if even the rank is not
    quantization: Quantization | None = None
    value: Array | None = None
    model: Referenced | None = None

    def __post_init__(self) -> None:
        self.declaration()

    def declaration(self) -> Declaration:
        return Declaration(self.name, self.code.dtype, self.dimensions, self.quantization)

    def array(self, value: Any) -> Array:
        """`value` as this operand's constant. It is the raw bytes, or numbers that the type holds."""
        require(self.code != OperandCode.MODEL, "a MODEL takes its value from set_operand_value_from_model")
        dtype = np.dtype(self.code.dtype)
        try:
            if isinstance(value, bytes | bytearray | memoryview):
                given = np.frombuffer(value, "uint8" if dtype.kind == "b" else dtype)
            else:
                given = np.asarray(value)
        except ValueError as error:
            raise ModelError(f"the value does not fit {self.code.name}: {error}") from None
        require(given.dtype.kind in "biuf", f"the value must be numbers or bytes, not {given.dtype}")
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        require(dtype.kind in "bf" or np.array_equal(array, given), f"the value holds numbers that {dtype} cannot")
        if not self.dimensions and (array.size == 1 or not self.code.is_tensor):
            require(array.size == 1, f"a scalar cannot hold {array.size} elements")
            return array.reshape(())
        if self.dimensions and all(self.dimensions):
            count = math.prod(self.dimensions)
            require(array.size == count, f"the dimensions {self.dimensions} need {count} elements, got {array.size}")
            return array.reshape(self.dimensions)
        require(self.fits(array.shape), f"the dimensions {self.dimensions} do not fit a value of shape {array.shape}")
        return array

    def fits(self, shape: tuple[Any, ...]) -> bool:
        """Whether `shape` agrees with the dimensions, as far as both are known. Scalars are often declared as {1}."""
        if not self.dimensions or (not shape and max(self.dimensions) <= 1):
            return True
        pairs = zip(self.dimensions, shape)
        return len(shape) == len(self.dimensions) and all(a in (0, b) or not isinstance(b, int) for a, b in pairs)
