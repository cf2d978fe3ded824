"""Keeping Ctrl-C from being lost, and from breaking what it interrupts.

Python raises KeyboardInterrupt in whatever code the main thread happens to run. Inside `threading`, that can leave a
lock held for ever, or a running thread marked as ended. Inside a finaliser, Python prints it and carries on.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def deferred() -> Iterator[None]:
    """Holds a Ctrl-C back until the block ends. A second one gets through at once, in case the block is stuck."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[FrameType | None] = []

    def release() -> None:
        signal.signal(signal.SIGINT, handler)
        while held:
            handler(signal.SIGINT, held.pop())

    def hold(_: int, frame: FrameType | None) -> None:
        held.append(frame)
        if len(held) > 1:
            release()

    try:
        try:
            signal.signal(signal.SIGINT, hold)
            yield
        finally:
            release()
    finally:
        signal.signal(signal.SIGINT, handler)  # This matters only if the call above was interrupted.


def rescue_from_finalisers() -> None:
    """From now on, a Ctrl-C that lands in a finaliser is raised again after it.

    Batches, loops and threads all have finalisers, some of them in the standard library. `sys.unraisablehook` is the
    one place that hears of them all.
    """
    if not isinstance(sys.unraisablehook, _RescuingHook):
        sys.unraisablehook = _RescuingHook(sys.unraisablehook)


class _RescuingHook:
    def __init__(self, earlier_hook: Callable[["sys.UnraisableHookArgs"], Any]) -> None:
        self._earlier_hook = earlier_hook

    def __call__(self, unraisable: "sys.UnraisableHookArgs") -> object:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            return _InterruptWhenDropped()
        return self._earlier_hook(unraisable)


class _InterruptWhenDropped:
    """An interrupt that the hook sent itself would land in the hook, and be lost too.

    Python drops the hook's result after the hook has ended, and this finaliser has no Python code to land in.
    """

    __del__ = staticmethod(_thread.interrupt_main)
