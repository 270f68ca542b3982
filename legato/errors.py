"""The errors and the warning that Legato raises on purpose."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Self


class LegatoError(Exception):
    """Bad usage, bad input or something unsupported. The message names the cause."""

    source: str | None = None  # the file that the message begins with
    origin: str | None = None  # the node that the message names

    def at(self, origin: str) -> Self:
        """Name a node of the user's, unless one is named already."""
        if self.origin is None:
            self.origin, self.args = origin, (f"node '{origin}': {self}",)
        return self


class ModelError(LegatoError):
    """The model is not valid ONNX, or its file cannot be read."""


class UnsupportedError(LegatoError):
    """The model may be valid, but Legato cannot do what was asked with it."""


class InputError(LegatoError):
    """The arrays given to a model do not fit it."""


class RuleError(LegatoError):
    """A user's rule failed. The message names its file and line."""


class LegatoWarning(UserWarning):
    """The job was done, with a caveat."""


def warn(message: str) -> None:
    warnings.warn(message, LegatoWarning, stacklevel=2)


@contextlib.contextmanager
def about(source: str | None) -> Iterator[None]:
    """Put a file's name before the message of any error that is raised within."""
    try:
        try:
            yield
        except MemoryError as error:
            raise UnsupportedError("there is not enough memory") from error
        except RecursionError as error:
            raise UnsupportedError("it nests more deeply than Python's stack allows") from error
    except LegatoError as error:
        if source and error.source != source:
            error.source, error.args = source, (f"{source}: {error}",)
        raise


@contextlib.contextmanager
def about_node(origin: str) -> Iterator[None]:
    """Name a node in errors. One that is no `LegatoError` is our bug, and keeps its type."""
    try:
        yield
    except LegatoError as error:
        error.at(origin)
        raise
    except Exception as error:
        if not hasattr(error, "__notes__"):
            error.add_note(f"at node '{origin}'")
        raise
