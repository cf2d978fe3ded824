"""Handling Ctrl-C, SIGTERM and a closed terminal for a while."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastload.cluster.rank import TERMINAL_SIGNALS


@contextmanager
def handling_interrupts(handler: Any, numbers: Sequence[int] = (*TERMINAL_SIGNALS, signal.SIGTERM)) -> Iterator[None]:
    """A function for `handler` gets the signal's number. With None, nothing changes."""
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup, a run is meant to outlive its terminal.
        numbers = [number for number in numbers if number != signal.SIGHUP]
    action = (lambda number, _: handler(number)) if callable(handler) else handler
    earlier = {number: signal.signal(number, action) for number in numbers}
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)
