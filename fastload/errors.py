"""Errors whose message names the cause and the fix. The command line prints them without a traceback."""

import difflib
import operator
import shlex
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

from fastload.wording import options_in, worded


class FastloadError(Exception):
    """A problem that the user can mend, in a path, a file, a setting or another node. Each argument is a line."""

    def __init__(self, *lines: object) -> None:
        # A line break inside an argument comes from a user's name for something, so it is spelt out.
        # These lines still have their options' marks, so that the process that shows them can word them.
        self.lines = [str(line).replace("\n", "\\n") for line in lines]
        super().__init__(*map(worded, self.lines))

    def __str__(self) -> str:
        return "\n".join(self.args)

    @property
    def options(self) -> set[str]:
        """The options that it names, as keywords."""
        return options_in("".join(self.lines))


class UsageError(FastloadError, ValueError):
    """A wrong argument, flag or setting."""


def summary_of(error: BaseException) -> str:
    """The start of a library's error, in one line."""
    # The lines that follow the first of a CUDA error only give general advice.
    lines = [line.strip() for line in str(error).partition("\nSearch for `cuda")[0].splitlines() if line.strip()]
    text = " ".join(lines[:2])[:300].removesuffix(".")
    return text if isinstance(error, FastloadError) else f"{type(error).__name__}: {text}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} cannot be {value!r}. {suggestion(str(value), choices)}")


def require_integer(name: str, value: Any, lowest: int, highest: int = 2**63 - 1) -> int:
    try:
        if not isinstance(value, bool) and lowest <= operator.index(value) <= highest:
            return operator.index(value)
    except TypeError:
        pass
    limits = f"of at least {lowest}" if highest == 2**63 - 1 else f"from {lowest} to {highest}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")


def missing_extra(purpose: str, extra: str) -> FastloadError:
    advice = f'Install it from your fastload checkout: pip install ".[{extra}]"'
    # Whoever installed a wheel or a git URL has no checkout, and the index's package named fastload is not ours.
    with suppress(metadata.PackageNotFoundError):
        requirements = [line.partition(";") for line in metadata.requires("fastload") or ()]
        if packages := [package for package, _, marker in requirements if f'extra == "{extra}"' in marker]:
            advice += f", or without one: pip install {shlex.join(packages)}"
    return FastloadError(f"{purpose} needs the '{extra}' extra. {advice}")
