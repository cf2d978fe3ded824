"""The `fastload` command. It is made from the functions of the Python interface."""

import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fastload import __version__, api
from fastload.cli.demo import demo
from fastload.cli.results import PRINTERS
from fastload.cli.signals import exiting_on_signals
from fastload.cli.typer_command import typer_command
from fastload.errors import FastloadError, UsageError
from fastload.terminal import say

_COMMANDS: dict[str, Callable[..., object]] = {
    "convert": api.convert,
    "inspect": api.inspect,
    "bench": api.bench,
    "train": api.train,
    "doctor": api.doctor,
    "eval": api.evaluate,
    "compare": api.compare,
    "predict": api.predict,
    "embed": api.embed,
    "similar": api.similar,
    "show": api.show,
    "select": api.select,
    "export": api.export,
    "demo": demo,
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """typer quotes the words that it cannot place, and a URL among them may hold a password or a signature."""
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = re.sub(r"(?<=://)[^/\s]*@|\?[\w-]+=\S*", "", message)
            raise


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, function in _COMMANDS.items():
    app.command(name, cls=_Command)(typer_command(function, PRINTERS.get(name)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fastload {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Convert images once, load them fast, and train DINOv2 or your own model on any number of nodes."""


@exiting_on_signals()
def main() -> None:
    try:
        # torch.distributed.launch adds this flag. It can be dropped, because the environment holds the same number.
        app([word for word in sys.argv[1:] if not re.fullmatch(r"--local[-_]rank=\d+", word)], prog_name="fastload")
    except FastloadError as error:
        say(*f"Error: {error}".split("\n"))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        say(
            f"Error: {error.filename}: {error.strerror}. Check that path, or name another."
            if error.filename
            else f"Error: {error}."
        )
        sys.exit(1)
