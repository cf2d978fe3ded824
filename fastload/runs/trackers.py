"""Copies of the metrics for TensorBoard and for Weights & Biases."""

import importlib.util
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastload.errors import FastloadError, missing_extra
from fastload.files import plain_path
from fastload.runs.metrics import Line

Tracker = Callable[[int, dict[str, float]], object]


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise missing_extra(f"Logging to {name}", name)


def open_trackers(
    names: Iterable[str], run: Path, first_step: int, metadata: dict[str, Any], cleanup: ExitStack
) -> Callable[[Line], None]:
    trackers = [
        {"tensorboard": _tensorboard, "wandb": _wandb}[name](run, first_step, metadata, cleanup) for name in names
    ]

    def log(line: Line) -> None:
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
        for tracker in trackers:
            tracker(line["step"], numbers)

    return log


def _tensorboard(run: Path, first_step: int, _: dict[str, Any], cleanup: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = cleanup.enter_context(
        SummaryWriter(
            cleanup.enter_context(plain_path(run)) / "tensorboard", purge_step=first_step + 1 if first_step else 0
        )
    )
    return lambda step, numbers: [writer.add_scalar(key, value, step) for key, value in numbers.items()]


def _wandb(run: Path, _: int, metadata: dict[str, Any], cleanup: ExitStack) -> Tracker:
    import wandb

    try:
        # Its metadata includes the command line, where a URL may carry a password or a signature.
        has_secrets = any(re.search(r"://.*[?@]", word) for word in sys.argv)
        options = wandb.Settings(quiet=True, console="off", x_disable_meta=has_secrets)
        session = wandb.init(
            dir=run,
            id=metadata["run"],
            name=run.absolute().name,
            config=metadata["settings"],
            resume="allow",
            allow_val_change=True,
            settings=options,
        )
    except wandb.Error as error:
        raise FastloadError(
            f"Weights & Biases did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    cleanup.callback(session.finish)
    # W&B's own step never goes back, so it would drop the steps that a resumed run takes again.
    session.define_metric("*", step_metric="step")
    return lambda step, numbers: session.log({"step": step, **numbers})
