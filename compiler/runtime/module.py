"""A compiled model, ready to run or to save."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from opsetc.dtypes import Array
from opsetc.errors import Error, InputError, file_errors, located
from opsetc.files import StrPath
from opsetc.runtime.context import Context
from opsetc.runtime.dlpack import LEGACY_STREAM, CudaArray, borrow_all
from opsetc.runtime.header import c_prefix
from opsetc.runtime.library import Library, is_foreign, is_on_gpu, takes_cuda_memory
from opsetc.runtime.library_file import architecture_of, install, system_of
from opsetc.runtime.signature import Feeds, TensorInfo, by_name, in_order, with_aliases
from opsetc.runtime.streams import check_takes_streams, stream_handle
from opsetc.targets.systems import WASM, check_library_name

if TYPE_CHECKING:
    from opsetc.runtime.emulation import EmulatedContext


class Unlinked(Protocol):
    """A compiled model that is yet to be linked, since its symbols' prefix comes from the name of its file."""

    description: dict[str, Any]
    name: str | None

    def link(self, file_name: str, prefix: str) -> contextlib.AbstractContextManager[Path]: ...


class Module:
    """Get one from `opsetc.compile` or `opsetc.load`."""

    def __init__(self, source: Library | Unlinked, threads: int | None = None) -> None:
        self.description = source.description
        self.inputs = tuple(map(TensorInfo.from_json, self.description["inputs"]))
        self.outputs = tuple(map(TensorInfo.from_json, self.description["outputs"]))
        self._source, self._threads = source, check_threads(threads) or 0
        self._library = source if isinstance(source, Library) else None
        self._idle: list[Context | EmulatedContext] = []  # concurrent calls each take their own context
        self._queuing: Context | None = None  # takes all runs on streams, so that they keep their order
        self._lock = threading.Lock()
        self._has_state = bool(self.description["variables"])
        self._takes_cuda_memory = takes_cuda_memory(self.description)
        self._no_outputs = (None,) * len(self.outputs)
        self._has_aliases = any(info.aliases for info in self.outputs)
        _modules.add(self)

    def __repr__(self) -> str:
        ports = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"Module({' -> '.join(ports)}, target={self.description['target']!r})"

    @property
    def is_emulated(self) -> bool:
        """Whether the library is for another architecture or system, so that `run` goes through qemu or the like."""
        return is_foreign(self.description)

    @property
    def tuned_workloads(self) -> tuple[int, int]:
        """How many distinct workloads took their settings from tuning records, and how many there are."""
        return tuned_workloads(self.description)

    def run(self, inputs: Feeds = (), out: Feeds | None = None, stream: Any = None) -> dict[str, Array]:
        """The outputs by name, for inputs by name or in order. `out` gives arrays to fill, for some or all outputs.

        For a CUDA library, any of them may be a tensor on the GPU that speaks DLPack, and the run may be queued on a
        `stream`. If all of them are on the GPU, it then returns at once, and `wait` or a later run raises its error.
        """
        if stream is not None:
            check_takes_streams(self.description)
            stream = stream_handle(stream)
        elif self._queuing:
            self.wait()
        arrays = in_order(self.inputs, self._borrowed(inputs, stream) if self._takes_cuda_memory else inputs)
        if out is None:
            results = self._run(arrays, self._no_outputs, stream)
        else:
            results = self._run_into(arrays, self._targets(out, stream), stream)
        return with_aliases(self.outputs, results) if self._has_aliases else results

    def wait(self) -> None:
        """Wait for the runs on streams, let go of their tensors, and raise the error of one that failed."""
        with self._lock:
            if self._queuing and self._queuing.queued:
                self._queuing.queued.wait()

    def _run_into(self, arrays: list[Array], targets: list[Any], stream: int | None) -> dict[str, Array]:
        others = [x for x in (*arrays, *targets) if isinstance(x, np.ndarray)]
        direct = [
            x
            if not isinstance(x, np.ndarray)  # the GPU has its own copy of the inputs before it writes any output
            or (x.flags.c_contiguous and sum(np.may_share_memory(x, y) for y in others) <= 1)
            else None
            for x in targets
        ]
        results = self._run(arrays, direct, stream)
        for info, target in zip(self.outputs, targets):
            if type(target) is CudaArray:
                results[info.name] = target.owner
            elif target is not None and results[info.name] is not target:
                TensorInfo(info.name, results[info.name].shape, info.dtype).accept(target, "output")[...] = results[
                    info.name
                ]
                results[info.name] = target
        return results

    def reset(self) -> None:
        """Put the model's variables back to their initial values, which empties a cache."""
        with self._lock:
            for context in self._idle if self._has_state else ():
                context.reset()

    def check_timeable(self) -> None:
        if system_of(self.description) is WASM:
            raise Error("a library for WebAssembly is not timed from Python: time `run` of its .mjs, in the engine")
        if self.is_emulated:
            own = f"an {architecture_of(self.description)} machine with {system_of(self.description).title}"
            raise Error(f"times under qemu or in another process mean nothing: time this library on {own}")

    def profile(self, inputs: Feeds, runs: int = 10) -> list[float]:
        """The median seconds that each entry of `description["kernels"]` takes. It leaves the state alone."""
        self.check_timeable()
        arrays = in_order(self.inputs, self._borrowed(inputs) if self._takes_cuda_memory else inputs)
        context = self._new_context()
        assert isinstance(context, Context)
        context.run(arrays, self._no_outputs)
        seconds = np.zeros((runs, len(self.description["kernels"])))
        for row in seconds:
            if self.description.get("state_grows"):  # the same inputs would not fit a longer cache
                context.reset()
            context.functions["profile"](context.handle, row.ctypes.data)
            context.run(arrays, self._no_outputs)
        return list(map(float, np.median(seconds, axis=0)))

    def save(self, path: StrPath, name: str | None = None) -> None:
        """Write the library, and its header beside it. `name` prefixes its symbols, by default the file's stem.

        A path that ends in .a, or for Windows in .lib, gives a static library. A DLL also gets its import library.
        """
        path = Path(path)
        check_library_name(path, system_of(self.description))
        linked: contextlib.AbstractContextManager[Path]
        if not isinstance(self._source, Library):
            linked = self._source.link(path.name, c_prefix(path, name or self._source.name))
        elif name in (None, self.description["name"]):
            linked = self._source.as_file()
        else:
            raise Error(f"a loaded library keeps its name, {self.description['name']!r}; compile the model again")
        with file_errors(path, "write"), linked as built:
            install(built, path)

    def _run(self, arrays: list[Array], given: Any, stream: int | None) -> dict[str, Array]:
        if stream is not None:
            with self._lock:
                return self._queuing_context().run(arrays, given, stream)
        if self._has_state:
            with self._lock:
                if not self._idle:
                    self._idle.append(self._new_context())
                return self._idle[0].run(arrays, given)
        try:
            context = self._idle.pop()
        except IndexError:
            with self._lock:
                context = self._new_context()
        try:
            return context.run(arrays, given)
        finally:
            self._idle.append(context)

    def _queuing_context(self) -> Context:
        if not self._queuing:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self._new_context()
            if self._has_state:  # which all runs share
                self._idle.append(context)
            assert isinstance(context, Context)
            self._queuing = context
        return self._queuing

    def _new_context(self) -> Context | EmulatedContext:
        if self._library is None:
            assert not isinstance(self._source, Library)
            with self._source.link(f"model{system_of(self.description).shared_suffix}", "model") as built:
                self._library = Library(built)
        if self.is_emulated:
            from opsetc.runtime.emulation import EmulatedContext  # it would slow every start

            return EmulatedContext(self._library, self._threads, self.outputs)
        return Context(self._library, self._threads, self.inputs, self.outputs)

    def _borrowed(self, inputs: Feeds, stream: int | None = None) -> Any:
        return borrow_all(inputs, [info.name for info in self.inputs], "input", stream or LEGACY_STREAM)

    def _targets(self, out: Feeds, stream: int | None) -> list[Any]:
        names = [info.name for info in self.outputs]
        if not isinstance(out, Mapping):
            if not isinstance(out, list | tuple) or len(out) != len(names):
                raise InputError(f"`out` must be a dict by name, or a list of {len(names)} arrays")
            out = dict(zip(names, out))
        out = by_name(self.outputs, out)
        arrays = borrow_all(out, names, "output", stream or LEGACY_STREAM) if self._takes_cuda_memory else out
        for name, array in arrays.items():
            if name not in names:
                raise InputError(f"there is no output {name!r} (the outputs are {', '.join(map(repr, names))})")
            if not (
                array.flags.writeable
                if isinstance(array, np.ndarray)
                else type(array) is CudaArray and array.is_writable
            ):
                raise InputError(
                    f"output {name!r} must be a writable NumPy array, or a writable GPU tensor for a CUDA library"
                )
        return [info.accept(arrays[info.name], "output") if info.name in out else None for info in self.outputs]


def load(path: StrPath, threads: int | None = None) -> Module:
    """Load a compiled library. This runs its native code, so load only files that you trust."""
    module = Module(Library(Path(path)), threads)
    # qemu and a GPU's driver wait for the first run, so that any machine can look at a library and save it.
    if not module.is_emulated and not is_on_gpu(module.description):
        with located(path):
            module._idle.append(module._new_context())  # a CPU that lacks an instruction is refused here
    return module


def tuned_workloads(description: Mapping[str, Any]) -> tuple[int, int]:
    tuned = {x["workload"]: x["tuned"] for x in description["kernels"] if "workload" in x}
    return sum(tuned.values()), len(tuned)


def check_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= 1024):
        raise Error(f"the number of threads must be from 1 to 1024, not {threads!r}")
    return threads and int(threads)


_modules: weakref.WeakSet[Module] = weakref.WeakSet()


def _renew_locks() -> None:
    """In a forked child, a lock that another thread held would never be released."""
    for module in _modules:
        module._lock = threading.Lock()


@atexit.register
def _finish_queued_runs() -> None:
    """Contexts are not destroyed at exit, so a failure that nobody waited for would go unseen."""
    for module in list(_modules):
        if module._queuing and module._queuing.queued:
            with module._lock:
                module._queuing.queued.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
