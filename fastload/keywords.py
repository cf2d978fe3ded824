"""Messages are written for the command line. From Python, they name keywords in place of flags."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from fastload.errors import FastloadError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A flag, and what follows it if that is a number, a placeholder, an assignment or one of the flags' fixed choices.
_FLAG = re.compile(
    r"(?<![^\s(])--(?P<name>[a-z][a-z-]*)(?![\w/=-]|\.\w)"
    r"(?: (?P<value>\d+(?:\.\d+)?|[A-Z]+|hybrid|full|lora|timm|vit\w+|tiny|[\w.]+[=:][\w.+-]*\w)(?![\w-]))?"
)
_RENAMED = {"join_timeout": "join_timeout_s", "cache": "cache_dir"}


def naming_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    keywords = inspect.signature(function).parameters

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except FastloadError as error:
            error.args = tuple(in_keywords(str(line), keywords) for line in error.args)
            raise

    return wrapper


def in_keywords(message: str, keywords: Collection[str]) -> str:
    """Flags that are none of these `keywords` belong to another command, and stay."""

    def as_keyword(match: re.Match[str]) -> str:
        name, value = match["name"].replace("-", "_"), match["value"]
        name = name if name in keywords else _RENAMED.get(name, name)
        if name not in keywords:
            return match[0]
        if value is None:
            return f"`{name}`"
        if name == "set":
            key, _, value = value.partition("=")
            return f'set={{"{key}": {_literal(value)}}}'
        return f"{name}={_literal(value)}"

    return _FLAG.sub(as_keyword, message)


def _literal(value: str) -> str:
    if value in ("true", "false"):
        return value.capitalize()
    return value if value.isupper() or value[:1].isdigit() else f'"{value}"'
