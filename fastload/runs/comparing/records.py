"""Reading what is compared of each run: its settings, its metrics, and the step that its name means."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fastload.arguments import AnyPath
from fastload.errors import FastloadError, UsageError
from fastload.runs import checkpoints, metrics, report
from fastload.runs.fallback import fallback_of
from fastload.runs.metrics import Line
from fastload.runs.scores import score_of
from fastload.storage.urls import Url, location_of
from fastload.terminal import warn
from fastload.wording import examples

ELAPSED = "elapsed seconds"  # This key is added to each line. It counts training, without evaluating and saving.


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str  # This is as the user gave it, with any @.
    folder: Path
    step: int  # The run is judged at this step.
    last_step: int
    total_steps: int | None  # A run with a time budget knows it only at its end.
    metadata: Mapping[str, Any]  # This is the newest checkpoint's. Without a checkpoint, it has only the settings.
    data_name: str
    lines: Sequence[Line]  # These hold only numbers, since a long run has tens of megabytes of metrics.
    evaluations: Sequence[Line]
    note: str = ""  # This says why the name means that step, where that is not plain.

    @property
    def evaluation(self) -> Line:
        """The results at `step`. It is empty if there was no evaluation."""
        return next((line for line in reversed(self.evaluations) if line["step"] == self.step), {})

    @property
    def measure(self) -> str | None:
        """The key of the measure at `step`. Without labels, that is the effective rank."""
        score = score_of(self.evaluation) if self.evaluation else None
        return score.key if score else None

    @property
    def method(self) -> str:
        return str(self.metadata["settings"].get("method", "dinov2"))  # The first checkpoints name no method.

    @property
    def settings(self) -> dict[str, Any]:
        """By dotted key. The attributes of a user's method, such as its constructor's arguments, count too."""
        values = dict(_flattened({**self.metadata["settings"], "method": self.metadata.get("attributes", {})}))
        return {key: value for key, value in values.items() if key not in ("version", "extended_from")}


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def read_all(names: Sequence[AnyPath]) -> tuple[list[RunRecord], list[str]]:
    """Gives the runs, and sentences on what was left out. `runs/*` may well match what is no run."""
    records: dict[tuple[Path, int], RunRecord] = {}
    strays, notes = [], []
    for given in (os.fspath(name) for name in names):
        folder, which = _split(given)
        if _is_run(folder):
            found = [_read(given, folder, which)]
        else:
            inside = sorted(folder.iterdir()) if folder.is_dir() and which is None else []
            found = [_read(str(each), each, None) for each in inside if _is_run(each)]
            strays += [] if found else [given]
        for record in found:
            first = records.setdefault((record.folder.resolve(), record.step), record)
            if first is not record:
                notes.append(f"{record.name} is {first.name} again, at step {record.step:,}, so it is shown once.")
    if not records:
        raise UsageError(
            f"There is no run in {examples(strays) or 'an empty list'}. Name folders that `fastload train` has "
            "written. To compare other models, run `fastload eval MODEL --against OTHER`."
        )
    return list(records.values()), notes + ([f"Left out, for holding no run: {', '.join(strays)}."] if strays else [])


def _split(name: str) -> tuple[Path, str | None]:
    """Takes RUN@best apart, unless a path of that whole name exists."""
    if isinstance(url := location_of(name), Url):
        raise UsageError(f"{url} is not a local folder. Copy the run to this machine, and name the copy.")
    run, _, which = name.rpartition("@")
    if Path(name).exists():
        return Path(name), None
    if run and Path(run).exists():
        return Path(run), which
    raise UsageError(f"{name} does not exist. Name a run's folder, RUN@best, RUN@last or RUN@STEP.")


def _is_run(folder: Path) -> bool:
    """A run may not have saved yet, and a user may have deleted the checkpoints or copied only the small files."""
    has_small_files = all(os.access(folder / name, os.F_OK) for name in ("config.yaml", "metrics.jsonl"))
    return has_small_files or bool(checkpoints.saved_steps(folder))


def _read(name: str, folder: Path, which: str | None) -> RunRecord:
    evaluations, lines = metrics.evaluations(folder), metrics.read(folder)
    evaluated, saved = [line["step"] for line in evaluations], _newest_metadata(folder)
    metadata = saved or {"settings": _settings_in(folder / "config.yaml")}
    last_step = saved["step"] if saved else max((line["step"] for line in lines), default=0)
    if which is not None and which in map(str, evaluated):  # Answers need no weights, so the step need not be kept.
        step, note = int(which), ""
    elif not saved:
        step = _step_without_checkpoints(folder, which, evaluated or [last_step])
        note = "There is no checkpoint, so only the metrics and config.yaml count."
    elif which is not None:
        step, note = checkpoints.kept_step(folder, which), ""
    elif fallback := fallback_of(folder, saved):
        step, note = fallback.step, "The name stands for the best step, as in every command. For the last, add @last."
    else:
        step, note = last_step, ""
    total_steps = metadata["total_steps"] if "total_steps" in metadata else report.total_steps_of(folder)
    total_steps = total_steps or (None if metadata["settings"].get("minutes") else metadata["settings"].get("steps"))
    return RunRecord(
        name, folder, step, last_step, total_steps, metadata, _data_name(folder), _timed(lines), evaluations, note
    )


def _step_without_checkpoints(folder: Path, which: str | None, evaluated: Sequence[int]) -> int:
    if which in (None, "last"):
        return evaluated[-1]
    if which == "best" and (best := checkpoints.best_of(folder, evaluated)):
        return best[0].step
    raise UsageError(f"{folder} has no step {which!r}. Name one that was evaluated, as in {folder}@{evaluated[-1]}.")


def _newest_metadata(folder: Path) -> dict[str, Any] | None:
    """Only headers are read. Checksums would take minutes for many large runs."""
    for step in checkpoints.saved_steps(folder):
        try:
            return checkpoints.Checkpoint(checkpoints.path_of(folder, step), metadata_only=True).metadata
        except checkpoints.DamagedCheckpointError as error:
            warn(error)
        except FileNotFoundError:  # A run that is training has just deleted it.
            pass
    return None


def _settings_in(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        values = None
    if not isinstance(values, dict):
        raise FastloadError(f"{path.parent} has neither an intact checkpoint nor its {path.name}. Leave it out.")
    return values


def _data_name(folder: Path) -> str:
    """Only the overview has it, in the line "data NAME: 1,000 images, ...". Earlier releases did not store that."""
    overview = report.read_state(folder).overview if (folder / report.STATE_FILE).is_file() else []
    return next((line[4:].strip().rpartition(": ")[0] for line in overview if line.startswith("data ")), "")


def _timed(lines: Sequence[Line]) -> list[Line]:
    """Keeps the numbers, and adds the time. A line's rate is that of the steps since the line before."""
    seconds, step, kept = 0.0, 0, []
    for line in lines:
        if line.get("images_per_s") and "global_batch" in line:
            seconds += (line["step"] - step) * line["global_batch"] / line["images_per_s"]
            step = line["step"]
        kept.append({key: value for key, value in line.items() if isinstance(value, int | float)} | {ELAPSED: seconds})
    return kept
