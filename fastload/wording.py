"""Naming an option in a message: as a flag on the command line, and as a keyword in Python.

`option` puts a mark into the text, and `worded` replaces it where the text is shown. In between, the text is a plain
string, so it can pass to another rank or node. A mark begins with a NUL, which no path and no argument can hold.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_MARK = re.compile(r'\0fastload option (\{"\w+": [^\0]*\})\0')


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
