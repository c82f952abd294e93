"""Compiling so that every buffer lies against a page that faults, and running where a fault can be survived.

With `pytest -p support.guard_pages` it does so for all tests, and test_guard_pages.py takes every case.
"""

import ctypes
import faulthandler
import itertools
import mmap
import multiprocessing
import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import opsetc
from opsetc.lowering import build, library_source
from opsetc.lowering.driver import Driver
from opsetc.lowering.memory import Weights

GUARD_BYTES = 1 << 20
CPU_SECONDS_A_RUN = 10

_run, _add, _compute = opsetc.Module.run, Weights.add, Driver._compute


@pytest.fixture(scope="session", autouse=True)
def _guard_every_test(tmp_path_factory):
    with guarded_builds(tmp_path_factory.mktemp("guards")):
        yield


@contextmanager
def guarded_builds(folder):
    """Each tensor, temporary, scratch array and constant gets a buffer of its own, and `Module.run` is `survive`."""
    runtime = shutil.copytree(build.RUNTIME, folder / "runtime")
    shutil.copy(Path(__file__).with_name("c") / "guard_allocator.h", runtime / "allocator.h")
    with (runtime / "runtime.h").open("a") as header:
        header.write("int64_t guarded_offset(char *weights, int number, int64_t offset, int64_t bytes);\n")

    def take_a_slot(self, size):
        slot = self.slots.take()
        return self._reserve(slot, self.c.dim(size)), slot

    def compute_without_scratch(self, step, *arguments):
        for kernel in step.entry.kernels if step.entry else ():
            for storage in kernel.storages:
                storage.kind = "temporary" if storage.kind == "scratch" else storage.kind  # the same, on one thread
        _compute(self, step, *arguments)

    def add_guarded(self, array):
        number = next(vars(self).setdefault("numbers", itertools.count()))
        return f"guarded_offset(weights, {number}, {_add(self, array)}, {array.nbytes})"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "RUNTIME", runtime)
        patch.setattr(build, "runtime_object", cache(build.runtime_object.__wrapped__))
        patch.setattr(library_source, "useful_threads", lambda program: 1)
        patch.setattr(Driver, "_take", take_a_slot)
        patch.setattr(Driver, "_compute", compute_without_scratch)
        patch.setattr(Weights, "add", add_guarded)
        patch.setattr(opsetc.Module, "run", survive)
        yield


def survive(module, inputs, trials=()):
    """The outputs for `inputs`, a list. Each of `trials`, (label, inputs), must give outputs or an `opsetc.Error`."""
    with tempfile.TemporaryDirectory() as folder, mmap.mmap(-1, 1000) as notice:
        module.save(path := Path(folder, "guarded.so"))
        for side in ("start", "end"):
            context = multiprocessing.get_context("fork")
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(path, side, inputs, trials, notice, sender))
            child.start()
            sender.close()
            with receiver:
                try:
                    outputs = receiver.recv()
                except EOFError:
                    outputs = None
            child.join()
            fault = signal.Signals(-child.exitcode).name if child.exitcode < 0 else "an exception"
            label = notice[:].rstrip(b"\0").decode()
            assert child.exitcode == 0, f"{fault.replace('SIGPROF', 'a hang')} with {label}, guarded at the {side}"
    if isinstance(outputs, opsetc.Error):
        raise outputs
    return outputs


def _child(path, side, inputs, trials, notice, sender):
    faulthandler.disable()  # its traceback would show only Python
    os.environ["GUARDED_SIDE"] = side
    module = opsetc.load(path)

    def run(label, arrays):
        notice[:] = label.encode()[: len(notice)].ljust(len(notice), b"\0")
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_RUN)
        out = {x.name: _guarded(np.zeros(x.shape, x.dtype), side) for x in module.outputs if x.is_static}
        try:
            return _run(module, [_guarded(np.asarray(x), side) for x in arrays], out)
        except opsetc.Error as error:
            return error

    sender.send(run("the usual inputs", inputs))
    for label, arrays in trials:
        run(label, arrays)


def _guarded(array, side):
    usable = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE), "uint8")
    for start in (0, GUARD_BYTES + usable):
        assert _libc().mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(GUARD_BYTES), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, GUARD_BYTES + (usable - array.nbytes) * (side == "end"))
    copy[...] = array
    return copy


@cache
def _libc():
    return ctypes.CDLL(None)
