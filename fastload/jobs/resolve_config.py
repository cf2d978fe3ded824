"""Settling a run's method, data, folder and settings."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from fastload.cluster.launcher import Launch
from fastload.errors import FastloadError, UsageError
from fastload.jobs import crop_size
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import Shape
from fastload.methods import registry
from fastload.runs import checkpoints, mirror
from fastload.storage.cache import Cache
from fastload.storage.urls import Location, Url, location_of, writable
from fastload.training.advanced_method import RunContext, advanced_copy, bind, rebind
from fastload.training.checkpoint.compatibility import require_same_method
from fastload.training.checkpoint.initial_weights import Origins, hash_of
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions
from fastload.training.config.settings import OwnMethodSettings, RunSettings
from fastload.training.data.opening import Name, open_training_data
from fastload.training.data.training_data import TrainingData
from fastload.training.method import Method
from fastload.weights import reader
from fastload.wording import counted, option


@dataclass(frozen=True)
class Arguments:
    """What `train` and `doctor` are told about a run."""

    data: Sequence[Name] = ()
    method: object = None
    config: str | None = None
    changes: dict[str, Any] | None = None
    out: Path | None = None
    cache: Cache = field(default_factory=Cache)
    mirror: Location | None = None
    eval_data: Location | None = None
    stop_after: int | None = None
    extend: bool = False
    profile: bool = False
    add_new_data: bool = False
    change_data: bool = False
    size: Shape | None = None  # Which setting this stands for is known only with the method.
    started_at: float = field(default_factory=monotonic)  # A time budget counts from this time.


class Resolved(NamedTuple):
    method: Method
    settings: RunSettings
    data: TrainingData
    out: Path


def resolve(arguments: Arguments, launch: Launch) -> Resolved:
    config, changes = arguments.config, arguments.changes or {}
    preset, file = config_files.read_preset_and_file(config) if config else ({}, {})
    if file.pop(config_files.HISTORY_KEY, None):
        launch.say(f"{config} notes in {config_files.HISTORY_KEY} how its run was extended. That is not a setting.")
    if arguments.out and isinstance(location_of(arguments.out), Url):
        raise UsageError(
            f"{option('out')} must be a local folder. To keep the run in object storage too, pass "
            f"{option('mirror', 'URL')}."
        )
    if arguments.mirror and arguments.out:  # The run that the mirror holds may be what names the method.
        mirror.restore(writable(arguments.mirror, option("mirror")), arguments.out)
    method = _find_method(arguments, (preset | file | changes).get("method"))
    name = registry.name_of(method)
    if preset and registry.name_in(preset) != name:
        raise UsageError(f"{config} is for the method {registry.name_in(preset)}, not {name}. Leave it out.")
    if arguments.size:
        changes = crop_size.with_size(changes, arguments.size, method, config_files.merged(preset, file))
    data = open_training_data(method, arguments.data, arguments.cache)
    out = arguments.out or _default_folder(data, name)
    if arguments.mirror and not arguments.out:
        mirror.restore(writable(arguments.mirror, option("mirror")), out)
    reader.use_hub_commits(_saved_metadata(out).get("hub_commits", {}))
    saved, changes = _saved_settings(out), changes | {"method": name}
    if saved:
        require_same_method(registry.name_in(saved), name, out)
    if saved and arguments.change_data and not any("weights" in each.get("data", {}) for each in (file, changes)):
        changes = config_files.merged(changes, _weights_that_stay(saved, len(arguments.data), out))
    if saved and config is None:
        launch.say(f"No {option('config')} was given, so continuing with the settings of {out}.")
        settings = config_files.settings_from(method.Settings, saved, changes)
        return Resolved(method, settings, data.with_settings(settings), out)
    if config is None and launch.gpu_problem and name in registry.BUILT_IN:  # A CPU's default would be another run.
        instead = f'To train on the CPU instead, pass {option("config")}, or set CUDA_VISIBLE_DEVICES="".'
        raise FastloadError(*launch.gpu_problem.splitlines(), instead)
    circumstances = saved, _samples_at_start(data, out), data.betons, launch.world_size, launch.use_gpus, launch.say
    options = ConfigOptions(config, preset, file, changes, *circumstances, arguments.size)
    settings = advanced_copy(method).choose_settings(options)
    _require_crops_to_count(method, settings, options)
    settings = options.with_resolved_crops(settings)
    return Resolved(method, settings, data.with_settings(settings), out)


def _weights_that_stay(saved: dict[str, Any], sources: int, out: Path) -> dict[str, Any]:
    """The settings with which a run that changes its data keeps its mixture's weights, also under a preset."""
    if not (weights := saved.get("data", {}).get("weights")):
        return {}
    if sources not in (1, len(weights)):
        raise UsageError(
            f"{out} has the weights {', '.join(f'{each:g}' for each in weights)}, which do not fit "
            f"{counted(sources, 'data set')}. Give each one a weight with {option('weights')}, or take them as a plain "
            f"list with {option('set', {'data.weights': []})}."
        )
    return {"data": {"weights": list(weights) if sources == len(weights) else []}}


def given_origins(method: Method, settings: RunSettings, arguments: Arguments, out: Path) -> Origins:
    """Weights that only the run's own settings name are not read, since they need not exist any more."""
    if (key := settings.origin_key) is None:
        return {}
    is_named = arguments.config is not None or key in (arguments.changes or {})
    if not is_named and (saved := _saved_metadata(out)) and saved["settings"].get(key) == getattr(settings, key):
        return {}
    return {key: hash_of(bind(method, RunContext(settings)).origin_tensors())}


def _require_crops_to_count(method: Method, settings: RunSettings, options: ConfigOptions) -> None:
    """A method with a recipe or a data set of its own may pay no heed to the `crops` settings."""
    if not (isinstance(settings, OwnMethodSettings) and "crops" in options.file | options.changes):
        return
    file, changes = (
        {key: value for key, value in part.items() if key != "crops"} for part in (options.file, options.changes)
    )
    unasked = advanced_copy(method).choose_settings(options._replace(file=file, changes=changes))
    without = settings.changed({"crops": getattr(unasked, "crops", None)})
    if without == settings or not isinstance(settings.crops, Recipe):
        return
    bound = bind(method, RunContext(settings))
    if options.data is None or bound.recipe() == rebind(bound, without).recipe():
        given_by = f", of which {option('size')} is one" if options.size else ""
        raise UsageError(
            f"{type(method).__name__} does not use the `crops` settings{given_by}. Leave them out, or let its `recipe` "
            "method build on self.settings.crops."
        )


def _find_method(arguments: Arguments, in_settings: object) -> Method:
    if arguments.method is not None:
        return registry.given_method(arguments.method)
    if in_settings:
        return registry.named_in_settings(in_settings, arguments.config or option("set"))
    if implied := registry.implied_by(arguments.changes or {}):
        return registry.given_method(implied)
    if arguments.config is None and arguments.out and (saved := _saved_settings(arguments.out)):
        return registry.named_in_settings(registry.name_in(saved), arguments.out)
    return registry.given_method(registry.DEFAULT)


def _default_folder(data: TrainingData, method: str) -> Path:
    """Other methods get a folder beside the default one's, which may hold their teacher."""
    suffix = "" if method == registry.DEFAULT else f"-{method.rpartition(':')[2].lower()}"
    return Path("runs", data.name + suffix)


def _samples_at_start(data: TrainingData, run: Path) -> int:
    """Defaults that follow the data's size must not change when the data of a run grows."""
    periods = _saved_metadata(run).get("data_history")
    return periods[0]["samples"] if periods else len(data)


def _saved_metadata(run: Path) -> dict[str, Any]:
    for step in checkpoints.saved_steps(run):
        with suppress(checkpoints.DamagedCheckpointError):
            return checkpoints.Checkpoint(checkpoints.path_of(run, step)).metadata
    return {}


def _saved_settings(run: Path) -> dict[str, Any] | None:
    if not checkpoints.saved_steps(run):
        return None
    if (run / "config.yaml").exists():
        values = config_files.read_config(str(run / "config.yaml"))
        return {key: value for key, value in values.items() if key != config_files.HISTORY_KEY}
    return _saved_metadata(run).get("settings")
