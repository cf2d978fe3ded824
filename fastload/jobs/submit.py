"""From a command's arguments to a launched job. Whatever can be refused is refused here, before any rank starts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from fastload.cluster import requeue
from fastload.cluster.launcher import Launch
from fastload.data import manifest
from fastload.data.data_set import DataSet
from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder
from fastload.jobs.evaluation_data import find_evaluation_data
from fastload.jobs.rescue import holding_snapshot
from fastload.jobs.resolve_config import Arguments, given_origins, resolve
from fastload.jobs.run_folder import RunFolder
from fastload.loader.pipeline import engine_choice
from fastload.runs import checkpoints, lock, metrics, report, trackers
from fastload.storage.huggingface import COMMIT
from fastload.storage.urls import Url
from fastload.training.budget.exiting import shorten_exit
from fastload.training.config.settings import RunSettings
from fastload.training.data.opening import DataHandle
from fastload.training.data.training_data import TrainingData
from fastload.training.entry_point import carry_out
from fastload.training.method import Method
from fastload.training.method_calls import keeping_random_state
from fastload.training.request import RunRequest
from fastload.training.warming import warming_for
from fastload.weights import reader
from fastload.wording import counted, option


@keeping_random_state()
@reader.remembering()
def train(launch: Launch, arguments: Arguments) -> Path:
    """Returns the run's folder. If a signal stops the run, it raises KeyboardInterrupt or SystemExit."""
    return launch.with_agreed_world_size(partial(_resolve_and_run, launch, arguments))


def _resolve_and_run(launch: Launch, arguments: Arguments) -> Path:
    method, settings, data, out = resolve(arguments, launch)
    launch.warn_of_unused_gpus()
    if data.betons and launch.speaks:
        _mention_pitfalls(data.betons, launch)
    _mention_idle_link_options(settings, launch)
    require_runnable(settings, data, launch)
    if arguments.eval_data and type(method).backbone is Method.backbone:
        raise UsageError(
            f"{option('eval_data')} is for k-NN, which needs {type(method).__name__} to have a `backbone`."
        )
    evaluation = find_evaluation_data(data, arguments.eval_data, settings, arguments.cache)
    launch.use_data_as_key(data.job_key)
    launch.require_key()
    make_output_folder(out)
    facts = {
        "data fingerprint": data.fingerprint,
        "evaluation data": [each.fingerprint for each in evaluation or () if each],
        option("stop_after"): arguments.stop_after,
        option("extend"): arguments.extend,
        option("add_new_data"): arguments.add_new_data,
        option("change_data"): arguments.change_data,
        option("mirror"): arguments.mirror is not None,
        **settings.alike_on_all_nodes(),
    }
    handed = DataHandle(arguments.data, data, evaluation)
    del data, evaluation  # Each rank opens its own.
    flags = arguments.extend, arguments.profile, arguments.add_new_data, arguments.change_data
    options = arguments.stop_after, *flags, arguments.mirror
    origins = given_origins(method, settings, arguments, out)
    hub_commits = reader.hub_commits()
    if not launch.is_a_rank:  # Other processes read the weights for themselves.
        reader.forget()
    folder = RunFolder(out)
    with (
        launch.interrupts.heeded(),  # It comes first, so that no signal keeps the snapshot from being saved.
        _requeuing(launch, out),
        _reporting_failure(folder),
        holding_snapshot(launch, settings, folder, arguments.mirror) as snapshot,
    ):
        request = RunRequest(
            method, settings, handed, out, *options, snapshot, origins, launch.id, hub_commits, arguments.started_at
        )
        shorten_exit(request)
        warming = warming_for(request, launch.ranks_per_node, launch.world_size, launch.use_gpus)
        launch.run(carry_out, (request,), facts, stops_gracefully=True, folder=folder, warming=warming)
    return out


def _requeuing(launch: Launch, run: Path) -> AbstractContextManager[None]:
    """Any node of an elastic job may be lost, so there each of them watches the time limit."""

    def newest() -> requeue.Saved:
        for step in checkpoints.saved_steps(run):
            with suppress(FileNotFoundError):  # A newer one may just have replaced it.
                return requeue.Saved(step, checkpoints.path_of(run, step).stat().st_size)
        return requeue.Saved()

    watches = launch.is_first_process or launch.min_nodes
    return requeue.requeuing_at_time_limit(launch.interrupts, newest) if watches else nullcontext()


@contextmanager
def _reporting_failure(folder: RunFolder) -> Iterator[None]:
    """Only a report that this job wrote is changed, not that of a run which it was refused to resume or to join."""
    run, state = folder.path, folder.path / report.STATE_FILE
    written_before = state.stat().st_mtime_ns if state.exists() else None
    try:
        yield
    except FastloadError as error:
        with suppress(OSError, FastloadError), lock.held_for_last_words(run):
            if state.stat().st_mtime_ns != written_before and not folder.is_taken_over():
                report.write(run, report.read_state(run), metrics.read(run), error.lines)
        raise


def _mention_idle_link_options(settings: RunSettings, launch: Launch) -> None:
    """They are not refused, since a run that began on several nodes may go on with one."""
    if launch.nodes == 1 and (settings.sync_every > 1 or settings.compute.wire in ("int8", "int2")):
        launch.say(
            f"This job has one node, so {option('wire')} and {option('sync_every')} save nothing. For several, pass "
            f"{option('nodes')}."
        )


def _mention_pitfalls(betons: DataSet, launch: Launch) -> None:
    # A command that names train.beton would otherwise miss in silence all that is appended to its folder.
    for path in (source.path for source in betons.sources):
        if isinstance(path, Path) and path.name == "train.beton" and path.with_name(manifest.FILE_NAME).exists():
            launch.say(f"{path} is only the first part of {path.parent}. To use all parts, name the folder.")
        if isinstance(path, Url) and path.repository and not COMMIT.fullmatch(path.repository.revision):
            launch.say(f"Reading {path} at commit {path.repository.commit()}.")
    first, *others = betons.sources
    for other in others:
        other.pixels.warn_if_far_from(first.pixels, other.path, first.path)


def require_runnable(settings: RunSettings, data: TrainingData, launch: Launch) -> None:
    engine_choice.require_installed(settings.data.decoder)
    trackers.require_installed(settings.trackers)
    if not launch.fewest_ranks <= settings.batch_size <= len(data):
        at_least = "at least " if launch.fewest_ranks < launch.world_size else ""
        raise UsageError(
            f"The global batch is {settings.batch_size:,}, with {counted(len(data), data.noun.removesuffix('s'))} in "
            f"{data} and {at_least}{counted(launch.fewest_ranks, 'rank')}. Choose a {option('batch_size')} between the "
            f"number of ranks and of {data.noun}."
        )
