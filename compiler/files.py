"""Writing files so that a failure leaves what was there before."""

import errno
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from opsetc.errors import Error, file_errors

StrPath = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")
HAS_NAMELESS_FILES = hasattr(os, "memfd_create") and _DESCRIPTORS.is_dir()  # on Linux, unless /proc is not mounted


class _Draft:
    """A file beside its destination. Where it can, it has no name until it is whole, so a kill leaves nothing."""

    def __init__(self, path: StrPath, cleanup: ExitStack) -> None:
        self._destination = Path(os.path.realpath(path))
        if self._destination.exists() and not self._destination.is_file():
            raise Error(f"{path}: cannot write: it is not a regular file")
        self.path = self._name = self._destination.parent / f".opsetc-{os.urandom(6).hex()}"
        if not (HAS_NAMELESS_FILES and self._open_nameless(cleanup)):
            self._name.touch(exist_ok=False)  # and not held open, since Windows could not then move it
        cleanup.callback(self._name.unlink, missing_ok=True)

    def _open_nameless(self, cleanup: ExitStack) -> bool:
        with suppress(FileNotFoundError):
            # Held open, a large old file is freed after the moves, and not between them.
            cleanup.callback(os.close, os.open(self._destination, os.O_PATH))
        try:
            self._descriptor = os.open(self._name.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # as on NFS
                raise
            return False
        cleanup.callback(os.close, self._descriptor)
        self.path = _DESCRIPTORS / str(self._descriptor)
        return True

    def flush(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def give_name(self) -> None:
        if self.path != self._name:
            # Only with a descriptor, which an absolute path ignores, does Python call linkat and follow /proc's link.
            os.link(self.path, self._name, src_dir_fd=self._descriptor)

    def move(self) -> None:
        self._name.replace(self._destination)


@contextmanager
def replacing_all(*paths: StrPath) -> Iterator[list[Path]]:
    """Yield temporary paths, to be opened by this process, that take the places of `paths` if the block succeeds.

    Everything that needs room on the disk is done before the first of them moves.
    """
    with ExitStack() as cleanup:
        drafts = []
        for path in paths:
            with file_errors(path, "write"):
                drafts.append(_Draft(path, cleanup))
        with file_errors(paths[0], "write"):
            yield [draft.path for draft in drafts]
        for step in (_Draft.flush, _Draft.give_name, _Draft.move):
            for path, draft in zip(paths, drafts):
                with file_errors(path, "write"):
                    step(draft)


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """`replacing_all` for one file."""
    with replacing_all(path) as (draft,):
        yield draft


@contextmanager
def memory_file() -> Iterator[Path]:
    """A file that no disk holds, where there are such. Its path serves a child that is given its `descriptors`."""
    if HAS_NAMELESS_FILES:
        with open(os.memfd_create("opsetc"), "rb") as file:
            yield _DESCRIPTORS / str(file.fileno())
        return
    with temporary_file("file") as path:
        yield path


@contextmanager
def temporary_file(name: str) -> Iterator[Path]:
    """An empty one, in a folder of its own. If Windows still has it in use at the end, it is left."""
    with tempfile.TemporaryDirectory(prefix="opsetc-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, name)).touch(0o700)
        yield path


def descriptors(*paths: Path) -> list[int]:
    return [int(path.name) for path in paths if path.parent == _DESCRIPTORS]


@contextmanager
def locked(descriptor: int, waits: bool = True) -> Iterator[None]:
    """Against other processes, until the block ends or a kill. Unless it `waits`, it may be refused."""
    if sys.platform == "win32":
        import msvcrt

        def set_lock(mode: int) -> None:
            os.lseek(descriptor, 2**31 - 2, os.SEEK_SET)  # locks here bar reading too, so this one lies beyond the data
            msvcrt.locking(descriptor, mode, 1)

        while True:
            with suppress(PermissionError):
                set_lock(msvcrt.LK_NBLCK)
                break
            if not waits:
                raise BlockingIOError
            time.sleep(0.05)
        release = partial(set_lock, msvcrt.LK_UNLCK)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        release = partial(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
    try:
        yield
    finally:
        release()
