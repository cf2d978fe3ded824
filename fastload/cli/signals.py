"""Any command that a signal stops cleans up, and exits with 128 and the signal's number."""

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fastload.cluster.signals import STOP_SIGNALS, Interrupts, handling_interrupts

_CLEANING_UP_S = 10.0


class _Interrupt(KeyboardInterrupt):
    """If a plain KeyboardInterrupt has passed through `exec`, Python kills itself with SIGINT as it exits."""


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Every such signal acts as Ctrl-C does. A job that can save handles them itself while it runs."""
    interrupts = Interrupts()

    def interrupt(number: int) -> None:
        is_first = interrupts.number is None
        interrupts.receive(number)
        # An exception in the midst of importing torch can abort the process, and so change its status.
        if interrupts.is_insistent or _is_importing():
            os._exit(128 + number)
        if is_first:
            # A finaliser may swallow the exception, and cleaning up may wait for a server that has fallen silent.
            deadline = threading.Timer(_CLEANING_UP_S, os._exit, [128 + number])
            deadline.daemon = True
            deadline.start()
            raise _Interrupt

    try:
        with handling_interrupts(interrupt):
            yield
    finally:
        atexit.register(_ignore_signals)
        if interrupts.number:  # A library may have turned the KeyboardInterrupt into any other exception.
            raise SystemExit(128 + interrupts.number)


def _is_importing() -> bool:
    return any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _ignore_signals() -> None:
    """Python takes a second to shut down. A signal in that time must not change the status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
