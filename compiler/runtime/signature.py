"""The inputs and outputs of a model or a library, and the calling convention that both share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opsetc.dtypes import FLOATS, Array, numpy_type, short_name
from opsetc.errors import InputError
from opsetc.runtime.dlpack import CPU, CUDA, CudaArray, device_of

Feeds: TypeAlias = Mapping[str, Any] | Sequence[Any]
T = TypeVar("T")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int | str | None, ...]  # a dynamic size is its name, or None if it has none
    dtype: np.dtype[Any]
    aliases: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the tensor's other names in its model
    # What integers are indices of; for floats, those of the last axis.
    labels: tuple[str | int, ...] | None = field(default=None, compare=False, repr=False)
    _last_fit: list[Any] = field(default_factory=lambda: [None], init=False, compare=False, repr=False)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def type(self) -> str:
        return f"{short_name(self.dtype.name)}[{','.join('?' if size is None else str(size) for size in self.shape)}]"

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"

    def to_json(self) -> dict[str, Any]:
        entry = {"name": self.name, "shape": self.shape, "dtype": self.dtype.name}
        return entry | {key: list(x) for key, x in (("aliases", self.aliases), ("labels", self.labels)) if x}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> TensorInfo:
        aliases, labels = (tuple(entry.get(key, ())) for key in ("aliases", "labels"))
        return cls(entry["name"], tuple(entry["shape"]), numpy_type(entry["dtype"]), aliases, labels or None)

    def accept(self, given: Any, role: str = "input") -> Array:
        """`given` as an array, if it has this type and shape."""
        if type(given) is np.ndarray and given.dtype is self.dtype and self._fits(given.shape):
            return given  # the usual case, which matters on models that run in microseconds
        if (device := device_of(given)) != CPU:
            place = (
                "in CUDA's memory, which only a CUDA library can use"
                if device == CUDA
                else f"on DLPack device {device}"
            )
            raise InputError(f"{role} {self.name!r} is {place}; copy it to the host")
        try:
            array: Any = given if type(given) is CudaArray else np.asarray(given)
        except ValueError as error:
            raise InputError(f"{role} {self.name!r} is not an array: {error}") from None
        if array.dtype != self.dtype:
            raise InputError(f"{role} {self.name!r} must be {self.dtype}, but is {array.dtype}")
        if not self._fits(array.shape):
            raise InputError(f"{role} {self.name!r} must have the shape {self.shape}, but has {array.shape}")
        return array  # type: ignore[no-any-return]  # a CudaArray goes only to a context that takes one

    def _fits(self, shape: tuple[int, ...]) -> bool:
        if shape == self._last_fit[0]:
            return True
        for own, size in zip(self.shape, shape):
            if own != size and isinstance(own, int):
                return False
        if len(shape) != len(self.shape):
            return False
        self._last_fit[0] = shape
        return True


def by_name(infos: Sequence[TensorInfo], given: Mapping[str, T]) -> dict[str, T]:
    """`given`, with the names of `infos` in place of their aliases."""
    names = {alias: info.name for info in infos for alias in info.aliases}
    renamed = {names.get(name, name): value for name, value in given.items()}
    if len(renamed) < len(given):
        twice = Counter(names.get(name, name) for name in given).most_common(1)[0][0]
        raise InputError(f"{twice!r} is given twice, under two of its names")
    return renamed


class Outputs(dict[str, Array]):
    """Arrays by name, which their aliases look up too."""

    infos: Sequence[TensorInfo] = ()

    def _name(self, key: Any) -> Any:
        return next((info.name for info in self.infos if key in info.aliases), key)

    def __missing__(self, key: str) -> Array:
        if key not in self:
            raise KeyError(key)
        return self[self._name(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._name(key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._name(key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._name(key), *default)


def with_aliases(infos: Sequence[TensorInfo], arrays: dict[str, Array]) -> dict[str, Array]:
    outputs = Outputs(arrays)
    outputs.infos = infos
    return outputs


def in_order(infos: Sequence[TensorInfo], feeds: Feeds) -> list[Array]:
    """The checked input arrays, from a mapping by name or a list."""
    if isinstance(feeds, (dict, Mapping)):
        try:
            if len(feeds) == len(infos):
                return [info.accept(feeds[info.name]) for info in infos]
        except KeyError:
            pass
        names, feeds = [info.name for info in infos], by_name(infos, feeds)
        if feeds.keys() == set(names):
            return in_order(infos, feeds)
        faults = [f"there is no input {name!r}" for name in feeds if name not in names]
        faults += [f"input {name!r} is missing" for name in names if name not in feeds]
        raise InputError(f"{'; '.join(faults)} (the inputs are {', '.join(map(repr, names)) or 'none'})")
    if not isinstance(feeds, list | tuple):
        raise InputError(f"the inputs must be a dict by name or a list, not {type(feeds).__name__}")
    if len(feeds) != len(infos):
        raise InputError(f"got {len(feeds)} inputs, but there are {len(infos)}: {', '.join(map(str, infos))}")
    return [info.accept(given) for info, given in zip(infos, feeds)]


def usual_size(axis: int, rank: int) -> int:
    """A guess at a dynamic size: one for a batch, and the usual for an image or a sequence."""
    return 1 if axis == 0 and rank > 1 else 128 if rank != 4 else 3 if axis == 1 else 512


def sample_inputs(infos: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]] | None = None) -> list[Array]:
    """Made-up inputs to time a model with: normal floats, and ones elsewhere. `shapes` settles the dynamic sizes.

    A dynamic size that `shapes` leaves is that of its namesake in another input, or else a guess.
    """
    shapes, rng = by_name(infos, shapes or {}), np.random.default_rng(0)
    if unknown := shapes.keys() - {info.name for info in infos}:
        raise InputError(f"a shape was given for {min(unknown)!r}, but the inputs are {', '.join(map(str, infos))}")
    named = {size: given for info in infos for size, given in zip(info.shape, shapes.get(info.name, ())) if size}
    arrays = []
    for info in infos:
        guesses = [
            named.setdefault(n, usual_size(i, len(info.shape))) if isinstance(n, str) else n
            for i, n in enumerate(info.shape)
        ]
        sizes = shapes.get(info.name, [usual_size(i, len(guesses)) if n is None else n for i, n in enumerate(guesses)])
        is_float = info.dtype.name in FLOATS
        arrays.append((rng.standard_normal(sizes, "float32") if is_float else np.ones(sizes)).astype(info.dtype))
    return arrays
