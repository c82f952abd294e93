"""The lists of operands that an operation takes, written as text such as "x, axes[]?, keep_dims:b".

x         a tensor                         n:i, n:f, n:b   a constant integer, float or boolean
x...      one or more tensors              n[]             int32 numbers, which may arrive at run time
x?        it may be left without a value   n:any           a scalar or a tensor
                                           m:model         another model
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from opsetc.nnapi.operands import Operand

_SLOT = re.compile(r"(\w+)(\.\.\.|\[\]|:\w+|)(\??)")
_CONSTANT_TYPES = {":i": ("int32", "uint32"), ":f": ("float32", "float16"), ":b": ("bool",)}


class Slot(NamedTuple):
    name: str
    kind: str
    optional: bool

    @property
    def is_constant(self) -> bool:
        return self.kind in _CONSTANT_TYPES

    def takes(self, operand: Operand, strict: bool) -> bool:
        """Unless `strict`, any integer will do for a boolean, since ONE reads only its first byte."""
        dtype = operand.code.dtype
        if "model" in (dtype, self.kind[1:]):
            return dtype == self.kind[1:]
        if self.is_constant:
            is_flag = self.kind == ":b" and not strict and "int" in dtype
            return (dtype in _CONSTANT_TYPES[self.kind] or is_flag) and max(operand.dimensions, default=1) <= 1
        if self.kind == "[]":
            return dtype == "int32"
        return self.kind == ":any" or self.optional or operand.code.is_tensor


def _slots(form: str, count: int) -> list[Slot]:
    """A slot for each of `count` operands, if the form can take that many."""
    slots = [Slot(name, kind, bool(mark)) for name, kind, mark in _SLOT.findall(form)]
    repeats = max(count - len(slots), 0) + 1
    return [slot for slot in slots for _ in range(repeats if slot.kind == "..." else 1)]


def match(forms: Sequence[str], operands: Sequence[Operand]) -> list[Slot] | None:
    """The slots of the form that takes `operands`."""
    for strict in (True, False):
        for slots in (_slots(form, len(operands)) for form in forms):
            if len(slots) == len(operands) and all(slot.takes(x, strict) for slot, x in zip(slots, operands)):
                return slots
    return None
