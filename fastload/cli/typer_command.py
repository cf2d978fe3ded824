"""Making a typer command from a command's declaration."""

import inspect
import json
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import typer

from fastload.api.declaration import Option, noting_start, options_of
from fastload.arguments import alternatives, choices_in
from fastload.cli.results import Printer
from fastload.terminal import printable
from fastload.wording import Caller, as_flags, called_by, worded

_JSON = Parameter("json", Parameter.KEYWORD_ONLY, default=False, annotation=bool), Option("Print one JSON object.")
_from_the_command_line = Caller(is_command_line=True)


def typer_command(function: Callable[..., Any], printer: Printer | None = None) -> Callable[..., None]:
    """A command with a `printer` has a result to print, and so gets the flag for JSON."""
    options = [(each, declared) for each, declared in options_of(function) if not declared.is_python_only]

    @noting_start()
    @called_by(_from_the_command_line)
    def run(**typed: Any) -> None:
        given = {each.name: _parsed(typed[each.name], declared) for each, declared in options}
        result = function(**given)
        if printer and result is not None:
            lines = [json.dumps(result)] if typed["json"] else map(printable, printer.lines(result, given))
            _print("\n".join(lines))
            printer.check(result)

    with called_by(_from_the_command_line):
        parameters = [_for_typer(*each) for each in [*options, *([_JSON] if printer else [])]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__doc__ = (function.__doc__ or "").partition("\n\n")[0]
    return run


def _print(text: str) -> None:
    """Spells out what the locale cannot encode, as Python does on standard error."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _parsed(value: Any, declared: Option) -> Any:
    return declared.parse(value) if declared.parse and value is not None else value


def _for_typer(parameter: Parameter, declared: Option) -> Parameter:
    """Numbers and switches are parsed by typer. Anything else reaches the function as text, and is checked there."""
    first, *others = alternatives(parameter.annotation)
    kind = list[str] if declared.repeats else first if first in (bool, int, float) and not others else str
    flags = [as_flags({name: None}) for name in (parameter.name, *declared.aliases)]
    if kind is bool and parameter.default is None:
        flags = [f"{flags[0]}/{as_flags({parameter.name: False})}"]
    if parameter.kind is Parameter.KEYWORD_ONLY:
        metavar = declared.metavar or "|".join(choices_in(parameter.annotation)) or None
        info = typer.Option(
            *flags, help=worded(declared.help), metavar=metavar, min=declared.lowest, max=declared.highest
        )
    else:
        info = typer.Argument(help=worded(declared.help))
    default = Parameter.empty if declared.is_required else parameter.default
    return parameter.replace(annotation=Annotated[kind, info], default=default)
