"""The progress line for kernels that are being compiled."""

import logging
import sys

from legato.cli import output

_NOTICEABLE = 10  # kernels: fewer are done before anyone wonders
_LOGGER = logging.getLogger("legato.compiler")


def hide_compile_progress() -> None:
    """For the rest of the command, since the counter would overwrite an unfinished line."""
    _LOGGER.setLevel(logging.WARNING)


class CompileProgress(logging.Handler):
    """On a terminal, a counter that later output overwrites. Elsewhere, one line."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __enter__(self) -> None:
        _LOGGER.setLevel(logging.DEBUG)
        _LOGGER.addHandler(self)

    def __exit__(self, *_: object) -> None:
        _LOGGER.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        is_start = record.levelno == logging.INFO
        self.count += is_start
        if sys.stderr.isatty():
            text = f"compiling kernel {self.count} for this CPU" if is_start else ""
            print(f"\r{text:40}\r", end="", file=sys.stderr, flush=True)
        elif is_start and self.count == _NOTICEABLE:
            output.note("compiling kernels for this CPU; later runs find them in the cache")
