"""Messages and progress on standard error: one live line on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

LOG_INTERVAL_S = 10.0

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def printable(text: object) -> str:
    """The text with control characters and undecodable bytes spelt out, so that a file name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


def say(text: object) -> None:
    _console.print(printable(text), soft_wrap=True)


def warn(text: object) -> None:
    say(f"Warning: {text}")


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"


@contextmanager
def progress(total: int, *, visible: bool = True) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, text)`."""
    if visible and sys.stderr.isatty():
        columns = BarColumn(12), TextColumn("{task.description}", markup=False, table_column=Column())
        with Progress(*columns, console=_console, refresh_per_second=4) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, text: bar.update(task, completed=done, description=printable(text))
        return
    logged_at = time.monotonic()

    def log(done: int, text: str) -> None:
        nonlocal logged_at
        if visible and (done == total or time.monotonic() - logged_at >= LOG_INTERVAL_S):
            logged_at = time.monotonic()
            say(text)

    yield log
