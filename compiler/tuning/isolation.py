"""Running work in child processes, so that a crash or a hang costs only that work."""

from __future__ import annotations

import contextlib
import os
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    reason: str


TIMED_OUT = Failure("it timed out")


def run_isolated(jobs: Sequence[Callable[[], T]], timeout: float) -> list[T | Failure]:
    """The results of `jobs`, which run at the same time. Forking hands them the model without pickling it."""
    deadline = time.monotonic() + timeout
    children = []
    results: list[T | Failure] = []
    try:
        for job in jobs:
            children.append(fork(partial(_answer, job, timeout)))
        for _, receiver in children:
            try:
                is_ready = receiver.poll(max(deadline - time.monotonic(), 0))
                results.append(receiver.recv() if is_ready else TIMED_OUT)
            except (EOFError, OSError):
                results.append(Failure("it crashed"))
    finally:
        for child in children:
            end(*child)
    return results


def fork(work: Callable[[Connection], None]) -> tuple[int, Connection]:
    """Start a child that does `work`. Gives its process number, and this end of a connection to it."""
    ours, theirs = Pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
        pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            os.setpgid(0, 0)  # out of reach of Ctrl-C, and in one group with the linker that it starts
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            work(theirs)
        finally:
            os._exit(0)
    theirs.close()
    return pid, ours


def end(pid: int, connection: Connection) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    connection.close()


def _answer(job: Callable[[], T], timeout: float, parent: Connection) -> None:
    signal.alarm(max(int(timeout), 0) + 5)  # in case the parent is killed
    parent.send(_attempt(job))


def _attempt(job: Callable[[], T]) -> T | Failure:
    try:
        return job()
    except Exception as error:
        return Failure(str(error).partition("\n")[0] or type(error).__name__)
