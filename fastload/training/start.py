"""From a command's arguments to a launched job. Whatever can be refused is refused here, before any rank starts."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fastload.beton.reader import Beton
from fastload.cluster.launcher import Launch
from fastload.errors import FastloadError, UsageError
from fastload.files import exclusive_use, make_output_folder
from fastload.loader import selection
from fastload.runs import data_files, report, trackers
from fastload.training.evaluator import open_images
from fastload.training.loop import Job, run_rank
from fastload.training.resolution import resolve
from fastload.training.settings import PER_NODE, TrainSettings


def train(
    launch: Launch,
    data: Path | None,
    *,
    config: str | None = None,
    changes: dict[str, Any] | None = None,
    eval_data: Path | None = None,
    out: Path | None = None,
    stop_after: int | None = None,
    profile: bool = False,
) -> Path:
    """Returns the run's folder."""
    train_file = data_files.find_train_file(data)
    beton = Beton(train_file)
    out = out or Path("runs", data_files.data_name(train_file))
    settings, weights = resolve(config, changes or {}, beton, out, launch, launch.say)
    launch.warn_of_unused_gpus()
    require_runnable(settings, train_file, launch)
    eval_files = _evaluation_files(train_file, eval_data, settings)
    make_output_folder(out)
    initial = weights and [
        zlib.crc32(t.flatten().view(torch.uint8).numpy().data) for _, t in sorted(weights.tensors.items())
    ]
    facts = {
        "data fingerprint": beton.fingerprint,
        "evaluation data": [Beton(file).fingerprint for file in eval_files or ()],
        "--stop-after": stop_after,
        **{key: value for key, value in settings.flat().items() if key not in PER_NODE},
    }
    # A node that resumes from its own config.yaml has not read the weights, and needs none.
    optional = {"initial weights": sum(initial)} if initial else {}
    del weights
    job = Job(settings, train_file, eval_files, out, stop_after, profile)
    with _reporting_failure(out):
        launch.run(run_rank, (job,), facts, optional, stops_gracefully=True)
    return out


@contextmanager
def _reporting_failure(run: Path) -> Iterator[None]:
    """Only a report that this job wrote is changed, not that of a run which it was refused to resume or to join."""
    page = run / "report.html"
    written_before = page.stat().st_mtime_ns if page.exists() else None
    try:
        yield
    except FastloadError as error:
        with suppress(OSError, FastloadError), exclusive_use(run, "training job"):
            if page.stat().st_mtime_ns != written_before:
                report.record_failure(run, error.lines)
        raise


def require_runnable(settings: TrainSettings, train_file: Path, launch: Launch) -> None:
    selection.require_installed(settings.data.decoder)
    trackers.require_installed(settings.trackers)
    images = len(open_images(train_file, settings))
    if not launch.world_size <= settings.batch_size <= images:
        raise UsageError(
            f"The global batch is {settings.batch_size:,}, with {images:,} images in {train_file} and "
            f"{launch.world_size} rank(s). Choose a --batch-size between the number of ranks and of images."
        )


def _evaluation_files(train_file: Path, eval_data: Path | None, settings: TrainSettings) -> tuple[Path, Path] | None:
    if eval_data is None:
        validation = data_files.validation_file(train_file)
        files = (train_file, validation) if validation else None
    elif eval_data.is_file() and not data_files.validation_file(eval_data):  # queries for the training set's own bank
        beside = eval_data.with_name("train.beton")
        files = (beside if beside.exists() and beside != eval_data else train_file), eval_data
    else:
        files = data_files.evaluation_files(eval_data)
    for file in files or ():
        if not open_images(file, settings).has_class_labels():
            if eval_data:
                raise UsageError(
                    f"--eval-data needs class labels, and {file} has none. Name a labelled, converted folder."
                )
            return None
    if files and Beton(files[0]).classes and Beton(files[1]).classes not in ([], Beton(files[0]).classes):
        raise UsageError(
            f"{files[0]} and {files[1]} have different classes. Convert them together, as train/ and val/."
        )
    return files
