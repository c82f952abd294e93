"""Where candidates are measured, and the simplest such place: this machine."""

from __future__ import annotations

import math
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from opsetc.errors import file_errors
from opsetc.files import descriptors, memory_file
from opsetc.runtime.runner import runner_program
from opsetc.tuning.isolation import TIMED_OUT, Failure
from opsetc.tuning.measurement import PREFIX


@dataclass(frozen=True)
class Job:
    """One run of the runner."""

    libraries: Sequence[Path]  # the untuned one first
    inputs: Path  # requests that every job starts with
    requests: bytes
    threads: int  # 0 for the device's cores
    seconds: float  # after which it counts as hung

    @property
    def arguments(self) -> list[str]:
        """Those before the libraries."""
        return [PREFIX, str(self.threads), str(max(math.ceil(self.seconds), 1))]


class Devices(Protocol):
    @property
    def count(self) -> int:
        """How many jobs can run at once."""

    def run(self, jobs: Sequence[Job], deadline: float) -> list[bytes | Failure]:
        """The runner's replies to each job."""


class ThisMachine:
    count = 1

    def __init__(self, architecture: str) -> None:
        self._runner = runner_program(architecture)

    def run(self, jobs: Sequence[Job], deadline: float) -> list[bytes | Failure]:
        return [self._run(job, deadline - time.monotonic()) for job in jobs]

    def _run(self, job: Job, seconds: float) -> bytes | Failure:
        with file_errors("the tuner's runner", "start"), ExitStack() as stack:
            # Copies in memory run even if the temporary folder is mounted with noexec.
            copies = [stack.enter_context(memory_file()) for _ in range(len(job.libraries) + 1)]
            program, *libraries = copies
            program.write_bytes(self._runner)
            for library, copy in zip(job.libraries, libraries):
                shutil.copyfile(library, copy)
            try:
                result = subprocess.run(
                    [str(program), *job.arguments, *map(str, libraries)],
                    input=job.inputs.read_bytes() + job.requests,
                    capture_output=True,
                    timeout=seconds,
                    pass_fds=descriptors(*copies),
                )
            except subprocess.TimeoutExpired:
                return TIMED_OUT
        return TIMED_OUT if result.returncode == -signal.SIGALRM else result.stdout
