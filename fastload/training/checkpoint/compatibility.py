"""Comparing a start with the run that it resumes. Whatever differs is used or refused."""

import math
from typing import Any, NamedTuple

from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.checkpoint import initial_weights
from fastload.training.checkpoint.initial_weights import Origins
from fastload.training.config.settings import RunSettings
from fastload.training.data.training_data import TrainingData
from fastload.training.method import Method
from fastload.training.request import RunRequest
from fastload.wording import counted, option

_LENGTH = ("epochs", "min_steps", "steps", "minutes")
# These say how a run is computed and watched, not what it computes.
_FREE = ("compute.", "eval.", "trackers", "log_", "checkpoint_", "data.num_workers", "data.decoder")
_OF_THE_DATA = ("data.weights", "data.order", "data.shuffle_window_mb")  # These may change along with the data.


class Past(NamedTuple):
    """What a start takes over from the run that it resumes. A new run has only what it was given."""

    data: TrainingData
    settings: RunSettings  # These have the run's automatic choices.
    origins: Origins
    changes: dict[str, str]  # These are the words for each harmless change of a setting, by its key.
    earlier_lengths: tuple[int, ...] = ()
    is_newly_extended: bool = False
    news_of_data: str = ""
    data_has_grown: bool = False
    data_is_changed: bool = False


def past_of(request: RunRequest, data: TrainingData, checkpoint: Checkpoint | None) -> Past:
    if checkpoint is None:
        if request.extend or request.change_data:
            purpose, flag = ("to extend", "extend") if request.extend else ("whose data could change", "change_data")
            raise UsageError(
                f"{request.out} holds no run {purpose}. Name its folder with {option('out')}, or leave out "
                f"{option(flag, True)}."
            )
        return Past(data, request.settings, request.origins, {})
    try:
        if request.change_data:
            data, news, has_grown, is_changed = data.replacing_that_of(checkpoint, request.settings)
        else:
            data, news, has_grown, is_changed = data.resumed(checkpoint, request.add_new_data)
        _require_same_attributes(request.method, checkpoint)
        run_origins = initial_weights.continued(request.origins, request.settings, checkpoint)
        settings, changes, extends = _continued(
            request.settings, checkpoint, data.periods[0].samples, request.extend, is_changed
        )
    except UsageError as error:
        if request.mirror is None:
            raise
        advice = f"{request.mirror} fills an empty {option('out')}, so a new run needs a new {option('mirror')} too."
        raise UsageError(*error.lines, advice) from None
    lengths = (*checkpoint.metadata["earlier_lengths"], *([checkpoint.step] if extends else []))
    return Past(data, settings, run_origins, changes, lengths, extends, news, has_grown, is_changed)


def _continued(
    settings: RunSettings, checkpoint: Checkpoint, samples: int, extend: bool, has_other_data: bool
) -> tuple[RunSettings, dict[str, str], bool]:
    """The settings, the harmless changes, and whether this start extends the run. Any other change is refused."""
    run, values = checkpoint.path.parent.parent, checkpoint.metadata["settings"]
    # The first checkpoints name no method. The launcher of a node that holds one has compared that.
    require_same_method(values.get("method", settings.method), settings.method, run)
    saved = type(settings)(**values)
    if settings.data.order == "auto" and not has_other_data:
        settings = settings.changed({"data.order": saved.data.order})
    if settings.data.shuffle_window_mb is None and not has_other_data:
        settings = settings.changed({"data.shuffle_window_mb": saved.data.shuffle_window_mb})

    # Of a run with a time budget, only the checkpoint knows the steps.
    old_steps = checkpoint.metadata["total_steps"] if saved.minutes else saved.total_steps(samples)
    old_length = f"a budget of {option('minutes', saved.minutes)}" if saved.minutes else counted(old_steps, "step")
    if settings.minutes:
        is_longer = settings.minutes > (saved.minutes or math.inf)
    else:
        is_longer = settings.total_steps(samples) > (old_steps or math.inf)
    can_extend = is_longer and checkpoint.step == old_steps
    extends = extend and can_extend

    before, now = saved.flat(), settings.flat()
    compared = [key for key in now | before if key not in (*settings.weight_keys, "method")]
    changed = [key for key in compared if now.get(key, "unset") != before.get(key, "unset")]
    if has_other_data:  # The news of the data and the overview tell of these.
        changed = [key for key in changed if key not in _OF_THE_DATA]
    changes = {key: f"  {key}: was {before.get(key, 'unset')}, is now {now.get(key, 'unset')}" for key in changed}
    refused = [key for key in changed if not key.startswith(_FREE) and not (extends and key in _LENGTH)]
    if refused:
        advice = f"Restore those settings to resume, or start a new run with {option('out')}."
        if is_longer and set(refused) <= set(_LENGTH):
            end = "its end" if saved.minutes else f"step {old_steps:,}"
            finish = "" if can_extend else f"let it reach {end} first, and then "
            advice = f"To make the run longer, {finish}pass {option('extend', True)}."
        elif refused == ["data.weights"]:
            advice += f" To go on with the new weights, pass {option('change_data', True)}."
        elif settings.minutes and not saved.minutes:
            advice = f"The run was not timed, so only {option('epochs')} can make it longer. {advice}"
        elif extend and not is_longer:
            advice = f"The run has {old_length}, and {option('extend', True)} needs more. {advice}"
        raise UsageError(f"{run} holds a run with other settings:", *(changes[key] for key in refused[:20]), advice)
    # The command that extended a run must also resume it.
    if extend and not extends and not checkpoint.metadata["earlier_lengths"]:
        raise UsageError(
            f"{run} has {old_length}, and {option('extend', True)} needs more. Raise "
            f"{option('minutes' if saved.minutes else 'epochs')}, or leave it out."
        )
    return settings, changes, extends


def plain_attributes(method: Method) -> dict[str, Any]:
    """The numbers and words that a user's method holds before it is bound, such as its constructor's arguments."""
    return {name: repr(value) for name, value in vars(method).items() if isinstance(value, int | float | str)}


def _require_same_attributes(method: Method, checkpoint: Checkpoint) -> None:
    before, now = checkpoint.metadata.get("attributes", {}), plain_attributes(method)
    changed = [name for name in now if name in before and before[name] != now[name]]
    if changed:
        raise UsageError(
            f"{checkpoint.path.parent.parent} holds a run of this method with other values:",
            *(f"  {name}: was {before[name]}, is now {now[name]}" for name in changed),
            f"Restore them to resume, or start a new run with {option('out')}.",
        )


def require_same_method(saved: str, given: str, run: object) -> None:
    """A user's class may move to another module, as it does when its script is imported."""
    if saved.rpartition(":")[2] != given.rpartition(":")[2]:
        raise UsageError(
            f"{run} holds a run of the method {saved}, not {given}. Start a new run with {option('out')}, or "
            f"resume that one with its own method, and without {option('config')}."
        )
