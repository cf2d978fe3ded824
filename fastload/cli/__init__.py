"""The `fastload` command. Each command imports what it needs only when it runs, so `--help` is quick."""

import re
import sys
from typing import Annotated

import typer

from fastload import __version__
from fastload.cli import bench, convert, demo, doctor, evaluate, export, inspect, train, using
from fastload.cli.signals import exiting_on_signals
from fastload.errors import FastloadError, UsageError
from fastload.terminal import say
from fastload.wording import Caller, called_by

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    convert.convert,
    inspect.inspect,
    bench.bench,
    train.train,
    doctor.doctor,
    evaluate.evaluate,
    using.embed,
    using.similar,
    using.show,
    export.export,
    demo.demo,
):
    app.command("eval" if command is evaluate.evaluate else None)(command)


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
@called_by(Caller(is_command_line=True))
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
