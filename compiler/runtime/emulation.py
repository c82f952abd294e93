"""A context of a library for another architecture or system, which lives in a runner in another process."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import weakref
from collections.abc import Sequence

from opsetc.dtypes import Array
from opsetc.errors import Error, LibraryError, file_errors
from opsetc.files import memory_file
from opsetc.runtime.emulators import WINE_IS_BUSY, launched
from opsetc.runtime.library import Library
from opsetc.runtime.runner import Replies, feed_request, reset_request, run_request
from opsetc.runtime.signature import TensorInfo

MOST_STARTS = 4


class EmulatedContext:
    """Serves as a `Context`. If its process is lost, the next run starts another."""

    def __init__(self, library: Library, threads: int, outputs: Sequence[TensorInfo]) -> None:
        self._library, self._threads, self._outputs = library, threads, outputs
        self._process: _Process | None = None
        self._holds_state = False

    def run(self, inputs: Sequence[Array], given: Sequence[Array | None]) -> dict[str, Array]:
        if not (self._process and self._process.is_usable):
            if self._holds_state:
                raise LibraryError(
                    "in a runner, the model's state does not outlast a fork, closed descriptors or a broken run: "
                    "call reset()"
                )
            self._process = _started(self._library, self._threads)
        requests = [*(feed_request(*item) for item in enumerate(inputs)), run_request(0, given)]
        arrays = self._process.ask(requests, self._outputs)
        self._holds_state = bool(self._library.description["variables"])
        results = {}
        for info, array, target in zip(self._outputs, arrays, given):
            if target is not None:
                target[...] = array
            results[info.name] = array if target is None else target
        return results

    def reset(self) -> None:
        self._holds_state = False
        if self._process and self._process.is_usable:
            self._process.ask([reset_request(0)])


class _Descriptor:
    """A program may close descriptors that it did not open, as a daemon does. The number is then someone else's."""

    def __init__(self, number: int, mode: str) -> None:
        self.file, self._identity = io.FileIO(number, mode, closefd=False), os.fstat(number)

    @property
    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.file.fileno()), self._identity)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours:
            os.close(self.file.fileno())


class _Process:
    def __init__(self, library: Library, threads: int) -> None:
        self._owner = os.getpid()
        with file_errors("the library's runner", "run"), launched(library) as launch:
            self._name = launch.name
            command = [*launch.command, library.description["name"], str(threads), "0", launch.library]
            with memory_file() as log, log.open("r+b") as errors:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=os.environ | launch.environment,
                    pass_fds=launch.descriptors,
                    start_new_session=True,  # Ctrl-C at a prompt must not cost the state
                )
                assert process.stdin and process.stdout
                # With no buffers, a forked child has nothing to flush into its parent's runner.
                with process.stdin as requests, process.stdout as replies:
                    ends = (requests, "w"), (replies, "r"), (errors, "r")
                    self._descriptors = [_Descriptor(os.dup(file.fileno()), mode) for file, mode in ends]
            self._end = weakref.finalize(self, _end, process, self._descriptors, self._owner)
            self._requests, replies, self._log = (x.file for x in self._descriptors)
            self._replies = Replies(replies)
            self.ask([])

    @property
    def is_usable(self) -> bool:
        return self._end.alive and self._owner == os.getpid() and all(x.is_ours for x in self._descriptors)

    def ask(self, requests: Sequence[bytes], outputs: Sequence[TensorInfo] = ()) -> list[Array]:
        try:
            with contextlib.suppress(BrokenPipeError):  # the reply says more
                for request in (memoryview(x) for x in requests):
                    while request:
                        request = request[self._requests.write(request) :]
            self._replies.check()
            return [self._replies.output(info.dtype) for info in outputs]
        except Error:
            raise
        except EOFError:
            self._log.seek(0)
            words = self._log.read().decode(errors="replace").strip()[-500:]
            self._end()
            raise LibraryError(f"{self._name} stopped while it ran the library: {words or 'it was killed'}") from None
        except BaseException:  # such as Ctrl-C, which leaves half a reply in the pipe
            self._end()
            raise


def _started(library: Library, threads: int) -> _Process:
    for _ in range(MOST_STARTS - 1):
        try:
            return _Process(library, threads)
        except LibraryError as error:
            if WINE_IS_BUSY not in str(error):
                raise
    return _Process(library, threads)


def _end(process: subprocess.Popen[bytes], descriptors: Sequence[_Descriptor], owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave the runner to its parent
        process.kill()
    for descriptor in descriptors:
        descriptor.close()
    process.wait()  # in a forked child, this returns at once
