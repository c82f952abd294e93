"""Measuring on the devices of a TVM RPC tracker, several at once."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from multiprocessing.connection import Connection, wait
from typing import Self

from opsetc.errors import Error, file_errors
from opsetc.runtime.runner import linked, runner_program
from opsetc.targets import Cpu
from opsetc.tuning.devices import Job
from opsetc.tuning.isolation import TIMED_OUT, Failure, end, fork, run_isolated
from opsetc.tuning.rpc_agent import Unusable, serve
from opsetc.tuning.rpc_services import check_key, parse_address, require_extra

DEVICE_WAIT = 20  # seconds without any device, after which tuning ends
TRACKER_WAIT = 10
ATTEMPTS = 3  # devices that may drop out during one job before it is blamed
PARTING_SECONDS = 5

_logger = logging.getLogger("opsetc")


class DevicePool:
    """One agent is always waiting at the tracker, so a device that comes late or comes back joins in."""

    def __init__(self, tracker: str, key: str, cpu: Cpu) -> None:
        require_extra()
        check_key(key)
        self._name, self._address, self._key, self._cpu = tracker, parse_address(tracker), key, cpu
        self._agents: dict[Connection, int] = {}  # with their processes
        self._waiting: Connection | None = None
        self._idle: deque[Connection] = deque()
        self._busy: dict[Connection, int] = {}  # with the positions of their jobs
        self._faults: list[str] = []
        self._next_recruit = 0.0

    def __enter__(self) -> Self:
        with file_errors(self._name, "reach the tracker"):  # TVM would keep trying for a minute
            socket.create_connection(self._address, TRACKER_WAIT).close()
        self._keys()
        architecture = self._cpu.architecture
        shim = linked(str(files("opsetc.tuning") / "rpc_shim.c"), architecture, "-shared")
        self._programs = {"runner": runner_program(architecture), "shim.so": shim}
        try:
            self._await_device()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        for agent in self._agents:
            with contextlib.suppress(OSError):
                agent.send(None)
        deadline = time.monotonic() + PARTING_SECONDS
        for agent, pid in self._agents.items():
            with contextlib.suppress(EOFError, OSError):
                while agent is not self._waiting and agent.poll(max(deadline - time.monotonic(), 0)):
                    agent.recv()
            end(pid, agent)

    @property
    def count(self) -> int:
        return len(self._idle) + len(self._busy)

    def run(self, jobs: Sequence[Job], deadline: float) -> list[bytes | Failure]:
        results: list[bytes | Failure] = [TIMED_OUT] * len(jobs)
        pending, attempts = deque(range(len(jobs))), [0] * len(jobs)
        while (pending or self._busy) and (remaining := deadline - time.monotonic()) > 0:
            self._await_device()
            while pending and self._idle:
                agent, position = self._idle.popleft(), pending.popleft()
                self._busy[agent] = position
                with contextlib.suppress(OSError):  # listening finds out that it has gone
                    agent.send(jobs[position])
            for position, answer in self._listen(remaining):
                attempts[position] += answer is None
                if isinstance(answer, bytes | Failure):
                    results[position] = answer
                elif attempts[position] < ATTEMPTS:
                    pending.append(position)
                else:
                    results[position] = Failure("the devices that ran it dropped out")
        return results

    def _await_device(self) -> None:
        deadline = time.monotonic() + DEVICE_WAIT
        while not self.count:
            # With a fault to report, there is no point in waiting for servers that are still starting.
            if (remaining := deadline - time.monotonic() - 0.9 * DEVICE_WAIT * bool(self._faults)) <= 0:
                reason = "; ".join(dict.fromkeys(self._faults)) or f"its servers' keys: {self._keys() or 'none'}"
                raise Error(f"the tracker at {self._name} has no free, usable device for {self._key!r} ({reason})")
            self._listen(remaining)

    def _listen(self, seconds: float) -> list[tuple[int, object]]:
        """Take in what the agents say. Gives the jobs that have ended, with their answers: None for a lost device."""
        if self._waiting is None and time.monotonic() >= self._next_recruit:
            pid, self._waiting = fork(partial(serve, self._address, self._key, self._programs))
            self._agents[self._waiting] = pid
        ended = []
        for agent in wait(list(self._agents), min(seconds, 1)):
            assert isinstance(agent, Connection)
            try:
                message = agent.recv()
            except (EOFError, OSError):
                message = None
            if agent in self._busy:
                ended.append((self._busy.pop(agent), message))
            if message is None:
                self._lose(agent)
            elif isinstance(message, Unusable):
                _logger.warning("a device is left out: %s", message)
                self._faults.append(str(message))
            else:
                self._idle.append(agent)
            if agent is self._waiting:
                self._waiting = None
        return ended

    def _lose(self, agent: Connection) -> None:
        end(self._agents.pop(agent), agent)
        if agent in self._idle:
            self._idle.remove(agent)
        if agent is self._waiting:  # the tracker is gone, or offered a server that cannot be reached
            self._next_recruit = time.monotonic() + 1
        else:
            _logger.warning("a device dropped out; %d remain", self.count)

    def _keys(self) -> str:
        def ask() -> str:
            from tvm import rpc

            servers = rpc.connect_tracker(*self._address).summary()["server_info"]
            return ", ".join(f"{x['key'].partition(':')[2]!r} at {x['addr'][0]}:{x['addr'][1]}" for x in servers)

        (keys,) = run_isolated([ask], TRACKER_WAIT)
        if isinstance(keys, Failure):
            raise Error(f"{self._name}: no TVM RPC tracker answers there: {keys.reason}")
        return keys
