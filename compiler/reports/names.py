"""Showing what a model calls things."""

from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """`text` with newlines, terminal escapes and other control characters spelled out as Python does."""
    return text if text.isprintable() else "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def kernel_kind(kernel: Mapping[str, Any]) -> str:
    """The algorithm of an entry of a description's kernels, or else its main op."""
    return str(kernel.get("algorithm", kernel["op"]))


def is_on_gpu(description: Mapping[str, Any]) -> bool:
    return bool(description["target"].startswith(("cuda", "opencl")))
