"""The accuracy contract as an assertion, which says which output differs, where and by how much."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsetc.dtypes import FLOATS, HALF_FLOATS, Array, float_info
from opsetc.errors import Error
from opsetc.runtime.signature import Outputs, TensorInfo, by_name

__all__ = ["Difference", "assert_close", "compare", "contract_bound"]

RELATIVE_BOUNDS = {"f32": 1e-4, "fast": 1e-3}  # of an output's largest magnitude
ABSOLUTE_BOUND = 1e-5


@dataclass(frozen=True)
class Difference:
    """How one array differs from the one that it should equal."""

    got: TensorInfo
    want: TensorInfo
    bound: float = 0
    error: float = np.inf  # the largest; infinite if the types differ, or a NaN or an infinity does
    count: int = 0  # of the elements beyond the bound
    index: tuple[int, ...] = ()  # of the largest error
    values: tuple[Any, Any] = (None, None)  # there: got, and wanted
    region: tuple[tuple[int, int], ...] = ()  # the smallest box round the elements beyond the bound, as (start, stop)

    @property
    def size(self) -> int:
        return math.prod(n for n in self.got.shape if isinstance(n, int))

    @property
    def is_close(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        if self.got.type != self.want.type:
            return f"is {self.got.type}, but should be {self.want.type}"
        if self.is_close:
            return f"{self.got.type}: the largest error is {self.error:.3g}, within the bound of {self.bound:.3g}"
        box = ", ".join(f"{start}" if stop == start + 1 else f"{start}:{stop}" for start, stop in self.region)
        return (
            f"{self.got.type}: {self.count} of {self.size} elements differ"
            + (f" by more than {self.bound:.3g}" if self.bound else "")
            + (f", all within [{box}]" if self.count > 1 else "")
            + f"; the worst is at {list(self.index)}: got {self.values[0]!s}, want {self.values[1]!s}"
            + (f", off by {self.error:.3g}" if np.isfinite(self.error) else "")
        )


def contract_bound(want: Array, precision: str | float = "f32") -> float:
    """How far an element may be from `want`. `precision` may also be a fraction of the largest magnitude."""
    if isinstance(precision, str) and precision not in RELATIVE_BOUNDS:
        raise Error(f"the precision must be 'f32', 'fast' or a number, not {precision!r}")
    if want.dtype.name not in FLOATS:
        return 0
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    if want.dtype.name in HALF_FLOATS:
        return float(2 * float(float_info(want.dtype.name).eps) * 2.0 ** np.floor(np.log2(max(largest, 1e-4))))
    return (RELATIVE_BOUNDS[precision] if isinstance(precision, str) else precision) * largest + ABSOLUTE_BOUND


def compare(got: Array, want: Array, bound: float) -> Difference:
    """NaNs and infinities must be the same in both."""
    got_info, want_info = TensorInfo("got", got.shape, got.dtype), TensorInfo("want", want.shape, want.dtype)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return Difference(got_info, want_info)
    if not got.size:
        return Difference(got_info, want_info, bound, 0)
    errors = element_errors(got, want)
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    beyond = errors > bound
    count = np.count_nonzero(beyond)
    spans = [np.flatnonzero(np.moveaxis(beyond, axis, 0).reshape(n, -1).any(1)) for axis, n in enumerate(got.shape)]
    region = tuple((int(span[0]), int(span[-1]) + 1) for span in spans if count)
    values = got[index], want[index]
    return Difference(got_info, want_info, bound, float(errors[index]), int(count), index, values, region)


def element_errors(got: Array, want: Array) -> Array:
    """The distances in f64: zero between two NaNs, and infinite between a NaN and anything else."""
    with np.errstate(all="ignore"):
        if got.dtype.kind in "iu":  # f64 would lose the low bits of i64, while the unsigned difference is exact
            gap = np.maximum(got, want).astype("uint64") - np.minimum(got, want).astype("uint64")
            return np.asarray(gap, "float64")
        a, b = got.astype("float64"), want.astype("float64")
        errors = np.abs(a - b)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(errors), np.inf, errors))


def assert_close(got: Any, want: Any, precision: str | float = "f32", *, steps: int = 0) -> None:
    """Raise `AssertionError` unless `got` has the shapes and types of `want`, and its values within the contract.

    `got` is an array, a list of arrays, or the dict that `run` gives; for a dict, `want` is a dict or a list.
    `precision` is what the model was compiled with, or a fraction of each output's largest magnitude.
    `steps` is how far integers may be off, for quantised outputs.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    faults = []
    for label, (ours, theirs) in _pairs(got, want).items():
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        bound = max(contract_bound(theirs, precision), steps if "int" in theirs.dtype.name else 0)
        if not (difference := compare(ours, theirs, bound)).is_close:
            faults.append(f"{label} {difference}")
    if faults:
        raise AssertionError("\n".join(faults))


def _pairs(got: Any, want: Any) -> dict[str, tuple[Any, Any]]:
    __tracebackhide__ = True
    if not isinstance(got, Mapping | list | tuple):
        return {"the array": (got, want)}
    outputs = dict(got if isinstance(got, Mapping) else enumerate(got))
    if isinstance(want, Mapping):
        want = by_name(got.infos, want) if isinstance(got, Outputs) else want
        if outputs.keys() != set(want):
            raise AssertionError(f"got the outputs {list(outputs)}, but want {list(want)}")
        want = [want[name] for name in outputs]
    want = [want] if isinstance(want, np.ndarray | np.generic) else list(want)
    if len(want) != len(outputs):
        raise AssertionError(f"got {len(outputs)} outputs, but want {len(want)}")
    return {f"output {name!r}": (array, other) for (name, array), other in zip(outputs.items(), want)}
