"""From a command's arguments to a launched job. Whatever can be refused is refused here, before any rank starts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fastload.beton.reader import Beton
from fastload.cluster.launcher import Launch
from fastload.errors import FastloadError, UsageError
from fastload.files import exclusive_use, make_output_folder
from fastload.loader import selection
from fastload.runs import data_files, report, trackers
from fastload.starting.resolution import Arguments, resolve
from fastload.training.building import keeping_random_state
from fastload.training.method import Method
from fastload.training.request import RunRequest, carry_out
from fastload.training.samples import Source, images_of, noun_for, samples_of
from fastload.training.settings import RunSettings


@keeping_random_state()
def train(
    launch: Launch,
    arguments: Arguments,
    *,
    eval_data: Path | None = None,
    stop_after: int | None = None,
    extend: bool = False,
    profile: bool = False,
) -> Path:
    """Returns the run's folder."""
    method, settings, source, out = resolve(arguments, launch)
    launch.warn_of_unused_gpus()
    require_runnable(settings, source, launch)
    if eval_data and type(method).backbone is Method.backbone:
        raise UsageError(f"--eval-data is for k-NN, which needs {type(method).__name__} to have a `backbone`.")
    eval_files = _evaluation_files(source, eval_data, settings)
    make_output_folder(out)
    facts = {
        "data fingerprint": source.fingerprint,
        "evaluation data": [Beton(file).fingerprint for file in eval_files or ()],
        "--stop-after": stop_after,
        "--extend": extend,
        **settings.alike_on_all_nodes(),
    }
    data = source.path if isinstance(source, Beton) else arguments.data
    del source  # Each rank opens its own.
    request = RunRequest(method, settings, data, eval_files, out, stop_after, extend, profile)
    with _reporting_failure(out):
        launch.run(carry_out, (request,), facts, stops_gracefully=True)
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


def require_runnable(settings: RunSettings, source: Source, launch: Launch) -> None:
    selection.require_installed(settings.data.decoder)
    trackers.require_installed(settings.trackers)
    samples = samples_of(source, settings)
    if not launch.world_size <= settings.batch_size <= len(samples):
        noun = noun_for(samples)
        raise UsageError(
            f"The global batch is {settings.batch_size:,}, with {len(samples):,} {noun} in {source.path} and "
            f"{launch.world_size} rank(s). Choose a --batch-size between the number of ranks and of {noun}."
        )


def _evaluation_files(source: Source, eval_data: Path | None, settings: RunSettings) -> tuple[Path, Path] | None:
    train_file = source.path
    if not isinstance(source, Beton):
        files = data_files.evaluation_files(eval_data) if eval_data else None
    elif eval_data is None:
        validation = data_files.validation_file(train_file)
        files = (train_file, validation) if validation else None
    elif eval_data.is_file() and not data_files.validation_file(eval_data):  # It holds only queries.
        beside = eval_data.with_name("train.beton")
        files = (beside if beside.exists() and beside != eval_data else train_file), eval_data
    else:
        files = data_files.evaluation_files(eval_data)
    for file in files or ():
        if not images_of(Beton(file), settings).has_class_labels():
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
