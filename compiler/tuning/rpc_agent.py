"""A child process of the tuner that holds one RPC session and runs jobs on its device.

TVM's calls have no time limit, and one that a dead device leaves waiting can be ended only with its process.
"""

from __future__ import annotations

import io
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from opsetc.errors import Error
from opsetc.runtime.runner import FIRST_UNUSABLE, Replies
from opsetc.tuning.devices import Job
from opsetc.tuning.isolation import TIMED_OUT, Failure
from opsetc.tuning.pieces import ASSEMBLE, Packer

CALL_SECONDS = 30  # a device that takes longer over one call has dropped out
CHECK_INTERVAL = 0.2
KEPT_BYTES = 256 << 20  # of packs on a device, or four libraries' worth if that is more: its /tmp may be memory
READY = "ready"
_STILL_RUNNING, _NOT_ASSEMBLED = -1, 99


class Unusable(Exception):
    """A device that can run no job. Its agent keeps the session, so that the tracker does not offer it again."""


def serve(tracker: tuple[str, int], key: str, programs: Mapping[str, bytes], tuner: Connection) -> None:
    """Send READY once there is a device, and then answer each `Job`, until the tuner sends anything else."""
    from tvm import rpc

    threading.Thread(target=_end_after, args=(os.getppid(),), daemon=True).start()
    session = rpc.connect_tracker(*tracker).request(key, max_retry=1)
    try:
        device = _Device(session, programs, tuner)
        tuner.send(READY)
        while isinstance(job := tuner.recv(), Job):
            tuner.send(device.run(job))
    except Unusable as fault:
        tuner.send(fault)
        tuner.poll(None)


def _end_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(3)  # an agent with a session notices by itself, and leaves between two calls
    os._exit(0)


class _Device:
    def __init__(self, session: Any, programs: Mapping[str, bytes], tuner: Connection) -> None:
        self._session, self._tuner, self._parent = session, tuner, os.getppid()
        self._packer, self._lasting = Packer(), dict[str, Path]()
        for name, content in programs.items():
            self._upload(name, content)
        try:
            shim = self._call(session.load_module, "shim.so")
        except RuntimeError as error:
            self._upload("shim.so", b"?")  # fails too if the device has dropped out
            cause = str(error).strip().rpartition("\n")[2]
            raise Unusable(f"it cannot load code for the target's architecture: {cause}") from None
        self._start, self._check = (self._call(shim.get_function, name) for name in ("start", "check"))

    def run(self, job: Job) -> bytes | Failure:
        names = [f"./{i}.so" for i in range(len(job.libraries))]
        steps = ["chmod +x runner"]
        if self._packer.size > max(KEPT_BYTES, 4 * job.libraries[0].stat().st_size):
            for pack in self._packer.packs:
                self._call(self._session.remove, pack)
            self._packer = Packer()
        for name, path in {"inputs": job.inputs, **dict(zip(names, job.libraries))}.items():
            if self._lasting.get(name) != path:
                for item in self._packer.pack(path, f"{name}.recipe"):
                    self._upload(*item)
                steps.append(f"assemble {name}.recipe {name}")
        self._lasting = {"inputs": job.inputs, names[0]: job.libraries[0]}
        self._upload("requests", job.requests)
        script = (
            f"exec 2> log\n{ASSEMBLE}{' && '.join(steps)} && cat inputs requests > job"
            f" || exit {_NOT_ASSEMBLED}\nexec ./runner {' '.join([*job.arguments, *names])} < job > replies\n"
        )
        self._upload("job.sh", script.encode())
        return self._answer(self._execute(job.seconds))

    def _execute(self, seconds: float) -> int:
        process, deadline = self._call(self._start), time.monotonic() + seconds + 10 * CALL_SECONDS
        if process < 0:
            raise Unusable("it cannot start a process")
        while (status := self._call(self._check, process)) == _STILL_RUNNING:
            if time.monotonic() > deadline:
                raise Unusable("a process on it cannot be ended")
            self._tuner.poll(CHECK_INTERVAL)
        return int(status)

    def _answer(self, status: int) -> bytes | Failure:
        if status in (_NOT_ASSEMBLED, 126, 127):
            log = self._call(self._session.download, "log")
            raise Unusable(f"it cannot start the runner: {bytes(log).decode(errors='replace').strip()}")
        if status == 128 + signal.SIGALRM:
            return TIMED_OUT
        replies = bytes(self._call(self._session.download, "replies"))
        if replies.startswith(FIRST_UNUSABLE):
            try:
                Replies(io.BytesIO(replies)).check()
            except Error as error:
                raise Unusable(str(error)) from None
        return replies

    def _upload(self, name: str, content: bytes | bytearray) -> None:
        self._call(self._session.upload, bytearray(content), name)

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        # The tuner has ended. A stock server does not outlive a client that leaves in the middle of a call.
        if self._tuner.poll() or os.getppid() != self._parent:
            raise EOFError
        signal.alarm(CALL_SECONDS)
        try:
            return function(*arguments)
        finally:
            signal.alarm(0)
