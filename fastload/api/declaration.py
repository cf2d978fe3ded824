"""How a command declares its options: each parameter is `name: Annotated[type, Option(...)] = default`."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from time import monotonic
from typing import Any

from fastload.arguments import Parameters, Result, check_arguments, choices_in
from fastload.errors import UsageError
from fastload.wording import called_by, caller, option, worded

_commands_taking: dict[str, list[str]] = {}  # Each option has the names of the commands that take it.
started_at: ContextVar[float] = ContextVar("when the running command began, on the monotonic clock")


@dataclass(frozen=True)
class Option:
    """What a parameter's name, type and default do not say. A positional parameter is positional in a shell too."""

    help: str
    metavar: str | None = None
    _: KW_ONLY
    python_help: str = ""  # It replaces `help` in Python, for an option that takes more there.
    setting: str | None = None  # This is the dotted key of the setting that the option stands for.
    lowest: int | None = None
    highest: int | None = None  # It goes with `lowest`.
    # The rest concerns only the command line.
    aliases: tuple[str, ...] = ()
    parse: Callable[[Any], Any] | None = None  # It turns what was typed into the Python value.
    repeats: bool = False
    is_required: bool = False
    is_python_only: bool = False


def options_of(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, Option]]:
    """Each parameter comes with its plain type. One in quotes stays unresolved, since that could import torch."""
    return [
        (each.replace(annotation=each.annotation.__origin__), each.annotation.__metadata__[0])
        for each in inspect.signature(inspect.unwrap(function)).parameters.values()
    ]


@contextmanager
def noting_start() -> Iterator[None]:
    """The outermost block sets `started_at`. Even reading the arguments may import torch, which takes seconds."""
    earlier = started_at.set(started_at.get(monotonic()))
    try:
        yield
    finally:
        started_at.reset(earlier)


def command(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The docstring's first paragraph is the command line's help. Its list of arguments is added here."""
    options = options_of(function)
    for parameter, _ in options:
        if parameter.kind is parameter.KEYWORD_ONLY:
            _commands_taking.setdefault(parameter.name, []).append(function.__name__)

    @functools.wraps(function)
    @noting_start()
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        own = {parameter.name for parameter, _ in options}
        foreign = {name: takers for name, takers in _commands_taking.items() if name not in own}
        with called_by(caller()._replace(foreign_options=foreign)):
            check_arguments(function, args, kwargs)
            for parameter, declared in options:
                _check_range(parameter.name, kwargs.get(parameter.name), declared.lowest, declared.highest)
            return function(*args, **kwargs)

    run.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *(_documented(*each) for each in options)])
    # Without this, help() would print every Option within the signature.
    run.__signature__ = inspect.signature(function).replace(parameters=[each for each, _ in options])  # type: ignore[attr-defined]
    return run


def _check_range(name: str, value: Any, lowest: int | None, highest: int | None) -> None:
    if value is not None and lowest is not None and not lowest <= value <= (highest or math.inf):
        limits = f"from {lowest} to {highest}" if highest else f"at least {lowest}"
        raise UsageError(f"{option(name)} must be {limits}, not {value!r}.")


def _documented(parameter: inspect.Parameter, declared: Option) -> str:
    choices = ", ".join(choices_in(parameter.annotation))
    return f"    {parameter.name}: {worded(declared.python_help or declared.help)}{choices and f' One of {choices}.'}"
