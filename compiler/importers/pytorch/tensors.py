"""PyTorch's tensors and NumPy's arrays as views of each other."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from opsetc.dtypes import OPAQUE, Array, numpy_type

_BITS = {1: torch.uint8, 2: torch.uint16}  # in which types that NumPy lacks cross over


def as_array(tensor: Any) -> Array:
    """Through DLPack, since `Tensor.numpy` would keep the tensor from ever being resized."""
    tensor = tensor.detach().resolve_neg()  # DLPack drops the sign that a view such as `z.conj().imag` keeps apart
    name = str(tensor.dtype).removeprefix("torch.")
    if name in OPAQUE:
        return np.from_dlpack(tensor.view(_BITS[tensor.itemsize])).view(numpy_type(name))
    return np.from_dlpack(tensor)


def as_tensor(array: Array) -> Any:
    if array.dtype.kind in "biu" or array.dtype.name not in OPAQUE:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))
