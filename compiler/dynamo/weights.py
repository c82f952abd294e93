"""Noticing that weights have changed since they were compiled in, without reading them on every call.

A tensor's version counter misses writes through `.data`. But a storage that is marked copy-on-write loses the mark as
soon as anything asks for a pointer to write through, and with no other owner that costs no copy.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

_is_marked = torch._C._is_cow_tensor
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class Snapshot:
    """Copies of some tensors, as they were when it was made."""

    # Marking a storage again would hide a write from other snapshots, so each time they all compare in full once.
    _markings = itertools.count(1)
    _last_marking = 0

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        self._owners = list(map(weakref.ref, tensors))
        self._addresses: list[int] = []
        self._checked_at = -1

    @property
    def is_orphaned(self) -> bool:
        return any(owner() is None for owner in self._owners)

    def matches(self, tensors: Sequence[Any]) -> bool:
        addresses = [x.const_data_ptr() for x in tensors]
        is_recent = self._checked_at == Snapshot._last_marking and addresses == self._addresses
        doubtful = [pair for pair in zip(tensors, self.copies) if not (is_recent and _is_marked(pair[0]))]
        if not all(itertools.starmap(are_equal, doubtful)):
            return False
        for tensor, _ in doubtful:
            _mark(tensor)
        self._addresses, self._checked_at = addresses, Snapshot._last_marking
        return True


def are_equal(tensor: Any, copy: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    packed = tensor.contiguous()
    return packed.shape == copy.shape and not _memcmp(packed.const_data_ptr(), copy.const_data_ptr(), copy.nbytes)


def _mark(tensor: Any) -> None:
    """Memory that is shared with NumPy, a file or another process can change unseen, so it stays unmarked."""
    storage = tensor.untyped_storage()
    if not _is_marked(tensor) and storage.resizable() and not storage.is_shared():
        with suppress(RuntimeError):  # an allocator that PyTorch cannot share
            torch._lazy_clone(tensor.detach())
            Snapshot._last_marking = next(Snapshot._markings)
