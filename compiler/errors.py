"""What a user can fix raises `Error` or one of its subclasses."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that opsetc raises on purpose."""


class ModelError(Error):
    """A model is malformed, or uses something that opsetc cannot compile."""

    def __str__(self) -> str:
        """One line of text, whatever the names in the model hold."""
        return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in super().__str__())


class InputError(Error):
    """An array does not fit the model that it was given to."""


class LibraryError(Error):
    """A compiled library cannot be built, loaded or run."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place`, such as a file or a node, in front of any `Error` raised inside. None adds nothing."""
    try:
        yield
    except Error as error:
        if place is not None and not str(error).startswith(f"{place}: "):
            error.args = (f"{place}: {error}",)
        raise


@contextmanager
def file_errors(path: object, action: str) -> Iterator[None]:
    """Report the operating system's refusal to `action` the file at `path` as an `Error`."""
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot {action}: {error.strerror or error}") from error
