"""Writing files so that a failure leaves what was there before."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opsetc.errors import Error, file_errors

StrPath = str | os.PathLike[str]


class _Draft:
    """A file beside its destination. It has no name until it is whole, so even a kill leaves nothing behind."""

    def __init__(self, path: StrPath, cleanup: ExitStack) -> None:
        self._destination = Path(os.path.realpath(path))
        if self._destination.exists() and not self._destination.is_file():
            raise Error(f"{path}: cannot write: it is not a regular file")
        with suppress(FileNotFoundError):
            # Held open, a large old file is freed after the moves, and not between them.
            cleanup.callback(os.close, os.open(self._destination, os.O_PATH))
        self._name = self._destination.parent / f".opsetc-{os.urandom(6).hex()}"
        try:
            self._descriptor = os.open(self._name.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
            self.path = Path(f"/proc/self/fd/{self._descriptor}")
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # as on NFS, which has no nameless files
                raise
            self._descriptor = os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
            self.path = self._name
        cleanup.callback(os.close, self._descriptor)
        cleanup.callback(self._name.unlink, missing_ok=True)

    def flush(self) -> None:
        os.fsync(self._descriptor)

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
    """A file that no disk holds. Its name is its descriptor, and its path serves a child that is given that."""
    with open(os.memfd_create("opsetc"), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")
