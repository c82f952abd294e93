"""Arrays in and out of .npy and .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opsetc.dtypes import OPAQUE, Array
from opsetc.errors import Error, InputError, file_errors, printable
from opsetc.files import replacing
from opsetc.runtime.signature import TensorInfo, by_name


def read_inputs(arguments: Sequence[str], infos: Sequence[TensorInfo]) -> dict[str, Array]:
    """From `name=file.npy`, from .npy files in the inputs' order, and from .npz files.

    An .npz holds arrays by name, or in order as `in0`, `in1` or as `arr_0`, `arr_1`.
    """
    names = [info.name for info in infos]
    feeds: dict[str, Array] = {}
    for position, argument in enumerate(arguments):
        name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
        if name is None and "=" in argument and not Path(argument).exists():
            name = argument.partition("=")[0]
        loaded = _load(Path(argument if name is None else argument[len(name) + 1 :]))
        loaded = by_name(infos, loaded) if isinstance(loaded, dict) else loaded
        if isinstance(loaded, np.ndarray):
            if name is None and position >= len(names):
                raise InputError(f"{argument}: there are only {len(names)} inputs")
            feeds[names[position] if name is None else name] = loaded
        elif loaded.keys().isdisjoint(names) and (prefix := next((x for x in ("in", "arr_") if f"{x}0" in loaded), "")):
            feeds |= {name: loaded[f"{prefix}{i}"] for i, name in enumerate(names) if f"{prefix}{i}" in loaded}
        else:  # a file with all the inputs may hold more, such as the expected outputs
            feeds |= {name: loaded[name] for name in names} if loaded.keys() >= set(names) else loaded
    feeds = by_name(infos, feeds)
    for info in infos:  # NumPy's files hold the types of ml_dtypes as plain bytes
        array = feeds.get(info.name)
        if array is not None and info.dtype.name in OPAQUE and array.dtype == f"V{info.dtype.itemsize}":
            feeds[info.name] = array.view(info.dtype)
    return feeds


def read_arguments(arguments: Sequence[str]) -> list[Array] | dict[str, Array]:
    """As `read_inputs`, for a model whose inputs are not yet known. They are all in order, or all by name."""
    ordered: list[Array] = []
    named: dict[str, Array] = {}
    for argument in arguments:
        name, _, path = argument.partition("=") if not Path(argument).exists() else ("", "", argument)
        loaded = _load(Path(path or argument))
        if isinstance(loaded, np.ndarray) and name and path:
            named[name] = loaded
        elif isinstance(loaded, np.ndarray):
            ordered.append(loaded)
        elif prefix := next((x for x in ("in", "arr_") if f"{x}0" in loaded), ""):
            ordered += [loaded[f"{prefix}{i}"] for i in range(len(loaded)) if f"{prefix}{i}" in loaded]
        else:
            named |= loaded
    if ordered and named:
        raise InputError("the arrays of --example must be all in order, or all by name")
    return ordered or named


def _load(path: Path) -> Array | dict[str, Array]:
    with file_errors(path, "read"), path.open("rb") as file:
        try:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path}: not an .npy or .npz file of numbers, or a truncated one") from None


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    suffix = path.suffix.lower()
    if suffix != ".npz" and (suffix != ".npy" or len(outputs) != 1):
        raise Error(f"{path}: {len(outputs)} output(s) need an .npz file" + (" or an .npy file" * (len(outputs) == 1)))
    with replacing(path) as draft, draft.open("wb") as file:
        if suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take an output named "file" for its own argument
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def summary(name: str, array: Array) -> str:
    values = np.array2string(array.ravel(), precision=5, threshold=8, edgeitems=3, max_line_width=200)
    return f"{TensorInfo(printable(name), array.shape, array.dtype)} {values}"
