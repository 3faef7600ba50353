"""Logging handlers that show the library's messages on the console."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("mada")


class _ConsoleHandler(logging.Handler):
    """Write progress to stdout, and warnings (as notes) and errors to stderr.

    Unlike ``StreamHandler`` it lets a failed write raise, so that a full disk or a closed pipe is reported.
    """

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        prefix = "Note: " if record.levelno == logging.WARNING else ""
        if stream is not None:  # A process without a console has no streams.
            stream.write(f"{prefix}{self.format(record)}\n")
            stream.flush()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Show the ``mada`` logger's messages on the console, and restore the logger on exit.

    The records do not propagate meanwhile, because the host's handlers would show them a second time.
    A nested call has no effect.
    """
    if any(isinstance(handler, _ConsoleHandler) for handler in _LOGGER.handlers):
        yield
        return
    level, propagate = _LOGGER.level, _LOGGER.propagate
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False
    try:
        with _attach_handler(_ConsoleHandler()):
            yield
    finally:
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate


@contextmanager
def log_to_host_only() -> Iterator[None]:
    """Pass messages only to the host's handlers. Without any, ``logging`` would print the warnings."""
    with _attach_handler(logging.NullHandler()):
        yield


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
