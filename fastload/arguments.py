"""Checking a public function's arguments against its annotations."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from fastload.errors import UsageError, require_choice
from fastload.wording import option

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
AnyPath = str | PathLike[str]

_NAMES: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    PathLike: "a path",
    Mapping: "a dict",
    Callable: "a function",
}


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An argument of the wrong type becomes a UsageError that names it."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        check_arguments(function, args, kwargs)
        return function(*args, **kwargs)

    return call


def check_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:  # The call itself will say what is missing or unknown, as Python words that.
        return
    hints = get_type_hints(function)
    for name, value in given.items():
        if _fits(value, hints[name]):
            continue
        if choices := choices_in(hints[name]):
            require_choice(option(name), value, choices)
        raise UsageError(f"{option(name)} must be {_described(hints[name])}, not {reprlib.repr(value)}.")


def alternatives(hint: Any) -> list[Any]:
    """The types of a union, without None."""
    return [each for each in get_args(hint) if each is not NoneType] if _is_union(hint) else [hint]


def choices_in(hint: Any) -> tuple[str, ...]:
    """The values of a type that allows only certain words."""
    first, *others = alternatives(hint)
    return get_args(first) if get_origin(first) is Literal and not others else ()


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _fits(value: Any, hint: Any) -> bool:
    """NumPy's numbers and arrays count as Python's numbers and lists."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if _is_union(hint):
        return any(_fits(value, each) for each in inner)
    if kind is Literal:
        return isinstance(value, str) and value in inner
    if kind is bool:
        return not isinstance(value, Collection) and value in (True, False)
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if kind is tuple:
        return isinstance(value, tuple | list)
    if kind is Sequence:
        is_list = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
        return is_list and all(_fits(each, inner[0]) for each in value)
    return kind is Any or isinstance(value, kind)


def _described(hint: Any) -> str:
    names: list[str] = []
    for each in alternatives(hint):
        kind, inner = get_origin(each) or each, get_args(each)
        if kind is Literal:
            names += map(repr, inner)
        elif kind is Sequence:
            names.append(f"a list (each {_described(inner[0])})")
        else:
            names.append(_NAMES.get(kind, f"a {kind.__name__}"))
    return " or ".join(name for name in names if name != _NAMES[str] or _NAMES[PathLike] not in names)
