"""Wording messages: counts, sizes, and options, which are flags on the command line and keywords in Python.

`option` puts a mark into the text, and `worded` replaces it where the text is shown. In between, the text is a plain
string, so it can pass to another rank or node. A mark begins with a NUL, which no path and no argument can hold.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_MARK = re.compile(r'\0fastload option (\{"\w+": [^\0]*\})\0')
_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")


class Caller(NamedTuple):
    """Who reads this process's messages."""

    is_command_line: bool = False
    # Each option that the running command lacks has the names of the commands that take it.
    foreign_options: Mapping[str, Sequence[str]] = {}


_caller = Caller()  # It is not a context variable, since a command's threads word messages too.


def caller() -> Caller:
    return _caller


@contextmanager
def called_by(new: Caller) -> Iterator[None]:
    global _caller
    earlier, _caller = _caller, new
    try:
        yield
    finally:
        _caller = earlier


def option(name: str, value: object = None) -> str:
    """`option("max_side", 512)` is shown as `--max-side 512`, or as `max_side=512`."""
    return option_list({name: value})


def option_list(values: Mapping[str, object]) -> str:
    """Names several options that are given together."""
    return f"\0fastload option {json.dumps(values, default=str)}\0" if values else ""


def options_in(text: str) -> set[str]:
    return {name for mark in _MARK.findall(text) for name in _values_of(mark)}


def worded(text: str) -> str:
    """An option of another command gets that command's name, unless the text says which command is meant."""

    def word(mark: re.Match[str]) -> str:
        if not (values := _values_of(mark[1])):
            return mark[0]
        commands = _caller.foreign_options.get(next(iter(values)), ())
        is_clear = not commands or any(command in text.lower() for command in commands)
        words = as_flags(values) if _caller.is_command_line else as_keywords(values)
        return words if is_clear else f"{commands[0]}'s {words}"

    return _MARK.sub(word, text)


def _values_of(mark: str) -> dict[str, Any]:
    try:
        return json.loads(mark)
    except ValueError:
        return {}


def as_flags(values: Mapping[str, Any]) -> str:
    """Words options as they are typed in a shell. A list or a dict repeats its flag."""
    flags = []
    for name, value in values.items():
        flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if isinstance(value, dict):
            value = [f"{key}={json.dumps(each) if isinstance(each, bool) else each}" for key, each in value.items()]
        if value is None or isinstance(value, bool):
            flags.append(flag)
        else:
            flags += [f"{flag} {shlex.quote(str(each))}" for each in (value if isinstance(value, list) else [value])]
    return " ".join(flags)


def as_keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}`" if value is None else f"{name}={_literal(value)}" for name, value in values.items())


def _literal(value: object) -> str:
    """Unlike `repr`, it uses double quotes, as the manual does."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def as_utf8(text: str) -> str:
    """Reads a file's name as a UTF-8 locale does. Under an ASCII one, its other letters come as escaped bytes."""
    return _ESCAPED_BYTES.sub(
        lambda run: run[0].encode(errors="surrogateescape").decode(errors="surrogateescape"), text
    )


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Words a count, as "1 class" or "1,000 classes". Give the `plural` of a phrase, as in "file is", "files are"."""
    if count == 1:
        return f"1 {noun}"
    regular = f"{noun[:-1]}ies" if noun.endswith(("ry", "py", "ty")) else noun + "e" * noun.endswith(("s", "ch")) + "s"
    return f"{count:,} {plural or regular}"


def examples(names: Iterable[object], shown: int = 3) -> str:
    """Words a list by its first few members, as "a, b, c and 7 more"."""
    names = list(names)
    return ", ".join(map(str, names[:shown])) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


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
