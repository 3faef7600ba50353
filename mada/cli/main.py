"""The entry point of the ``mada`` command: process setup, error reporting and exit codes."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mada.api.console import log_to_console
from mada.api.errors import format_user_error
from mada.cli.parser import parse_arguments

_GC_THRESHOLD = 100_000  # With the default, garbage collection takes a quarter of the import time.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command in this process.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after ``mada``. The default is ``sys.argv[1:]``.

    Returns
    -------
    int
        The exit code: 0 for success, 1 if a job of a sweep failed, 2 for an error that the user can fix, and
        128 plus the signal's number after an interrupt.
    """
    arguments = parse_arguments(argv)
    with _configure_process(), log_to_console():
        try:
            return arguments.handler(arguments) or 0
        except KeyboardInterrupt as interrupt:
            print("mada: interrupted.", file=sys.stderr)
            return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
        except Exception as error:
            if (message := format_user_error(error)) is None:
                raise
            print(f"mada: {message}", file=sys.stderr)
            return 2


def run_cli() -> None:
    """Run the command and exit, without the second or two that collecting torch's objects would take."""
    # triton reports the uncollected objects on stderr as leaks. This handler, which closes stderr, runs
    # after those of the libraries.
    atexit.register(os.dup2, os.open(os.devnull, os.O_WRONLY), 2)
    exit_code = main()
    gc.freeze()
    sys.exit(exit_code)


@contextmanager
def _configure_process() -> Iterator[None]:
    """Set the garbage collector's threshold and the SIGTERM and thread error handlers, until exit."""
    gc_thresholds, excepthook = gc.get_threshold(), threading.excepthook
    sigterm_handler = signal.signal(signal.SIGTERM, _raise_interrupt)
    gc.set_threshold(_GC_THRESHOLD, *gc_thresholds[1:])
    threading.excepthook = _report_thread_error
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
        threading.excepthook = excepthook
        gc.set_threshold(*gc_thresholds)


def _raise_interrupt(signal_number: int, frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _report_thread_error(arguments: threading.ExceptHookArgs) -> None:
    """Skip an ``OSError``: TensorBoard's writer raises it again in the calling thread, which reports it."""
    if not isinstance(arguments.exc_value, OSError):
        threading.__excepthook__(arguments)
