"""Messages and progress on standard error: one live line on a terminal, plain lines in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from fastload.wording import as_utf8, worded

LOG_INTERVAL_S = 10.0
_BAR_COLUMNS = 5
PROGRESS_COLUMNS = 80 - _BAR_COLUMNS - 1  # A text of this length fits beside the bar in a line of 80 columns.


class _StandardError:
    """sys.stderr, except that a closed pipe or terminal swallows the text, so that the program can go on and save."""

    @property
    def _stream(self) -> Any:
        # While a bar is shown, rich replaces sys.stderr with a proxy.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # What is left in the stream's buffer would fail again at exit, and change the exit status.
            with suppress(OSError), open(os.devnull, "w") as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), self._stream.fileno())

    def flush(self) -> None:
        self.write("")


_stderr: Any = _StandardError()
_console = Console(file=_stderr, markup=False, highlight=False, emoji=False)
_bars = Progress(
    BarColumn(_BAR_COLUMNS),
    TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
    console=_console,
    refresh_per_second=4,
)


def printable(text: object) -> str:
    """One line as it is shown. Control characters and undecodable bytes are spelt out, lest a name steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in as_utf8(worded(str(text))))


def say(*lines: object) -> None:
    if lines:
        _console.print("\n".join(map(printable, lines)), soft_wrap=True)


def warn(first: object, *more: object) -> None:
    say(f"Warning: {first}", *more)


@contextmanager
def progress(total: int | None, *, visible: bool = True, passing: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, text)`. One that is `passing` leaves no last line behind. They may be nested."""
    if visible and sys.stderr.isatty():
        with ExitStack() as cleanup:
            task = _bars.add_task("", total=total)
            if not passing:
                # Callbacks run in reverse, so the task is removed after the display has stopped, and its last line
                # stays.
                cleanup.callback(_bars.remove_task, task)
            if not _bars.live.is_started:
                cleanup.enter_context(_bars)
            if passing:
                cleanup.callback(_bars.remove_task, task)
            yield lambda done, text: _bars.update(task, completed=done, description=printable(text))
        return
    logged_at = time.monotonic()

    def log(done: int, text: str) -> None:
        nonlocal logged_at
        if visible and ((done == total and not passing) or time.monotonic() - logged_at >= LOG_INTERVAL_S):
            logged_at = time.monotonic()
            say(text)

    yield log
