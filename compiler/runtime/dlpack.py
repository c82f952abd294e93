"""Borrowing tensors that are in CUDA's memory, from any library that speaks DLPack."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsetc.dtypes import TABLE, numpy_type
from opsetc.errors import InputError

CPU, CUDA = 1, 2
_CUDA_MANAGED = 13
_HOST_MEMORY = (CPU, 3, 11)  # plain, and pinned by CUDA or ROCm
LEGACY_STREAM = 1  # which a run waits for, unless it is given another
_READ_ONLY, _COPIED = 1, 2

# DLPack packs the smaller types, where opsetc gives each element a byte.
_TYPES = {(code, bits, 1): name for name, (_, code, bits) in TABLE.items() if bits >= 8}


class Tensor(ctypes.Structure):
    """DLTensor, and so `opsetc_tensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own, since every library in the process shares those of `pythonapi`.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True, eq=False)
class CudaArray:
    """The capsule is never marked as used, so it keeps the memory alive, and calls the deleter itself when it goes."""

    owner: Any
    capsule: object
    address: int
    device_id: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_writable: bool


def device_of(given: Any) -> int:
    """DLPack's type of device, with all the memory that NumPy can read as `CPU`."""
    if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack_device__"):
        return CPU
    kind = int(given.__dlpack_device__()[0])
    return CPU if kind in _HOST_MEMORY else CUDA if kind == _CUDA_MANAGED else kind


def borrow_all(feeds: Any, names: list[str], role: str, stream: int = LEGACY_STREAM) -> Any:
    """A dict or list with a `CudaArray` for each tensor on the GPU, whose producer makes `stream` wait for it.

    What is wrong otherwise is left for the caller.
    """
    if isinstance(feeds, (dict, Mapping)):
        return {name: _borrow(given, role, name, stream) for name, given in feeds.items()}
    if isinstance(feeds, list | tuple) and len(feeds) == len(names):
        return [_borrow(given, role, name, stream) for name, given in zip(names, feeds)]
    return feeds


def _borrow(given: Any, role: str, name: str, stream: int) -> Any:
    if device_of(given) != CUDA:
        return given
    try:
        capsule = _export(given, stream)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InputError(f"{role} {name!r} cannot be shared through DLPack: {error}") from None
    if _name_of(capsule) == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise InputError(f"{role} {name!r} comes in version {managed.major} of DLPack, not in version 1")
        tensor, is_writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    else:
        tensor, is_writable = Tensor.from_address(_pointer_of(capsule, b"dltensor")), True
    if (kind := (tensor.code, tensor.bits, tensor.lanes)) not in _TYPES:
        raise InputError(f"{role} {name!r} has the DLPack type {kind}, which cannot be passed in GPU memory")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and not _is_packed(shape, strides := tuple(tensor.strides[: tensor.ndim])):
        raise InputError(
            f"{role} {name!r} is on the GPU, so it must be contiguous, but has the shape {shape} and strides {strides}"
        )
    address = (tensor.data or 0) + tensor.byte_offset
    return CudaArray(given, capsule, address, tensor.device_id, shape, numpy_type(_TYPES[kind]), is_writable)


def _export(given: Any, stream: int) -> object:
    try:
        return given.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return given.__dlpack__(stream=stream)
    except RuntimeError:  # TensorFlow refuses any stream, and itself waits until the tensor is complete
        return given.__dlpack__(max_version=(1, 0))


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 in shape or all(size == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, size in enumerate(shape))
