"""Settings from a preset or a YAML file, `--set` and flags, in that order."""

import copy
import re
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import yaml
from deepmerge import Merger

from fastload.beton.layout import Kind
from fastload.beton.pixels import RGB, PixelFormat
from fastload.data.data_set import DataSet
from fastload.errors import UsageError, suggestion
from fastload.files import NotUnicodeError, decoded
from fastload.loader.augment import resolving
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import Shape
from fastload.training.config.settings import RunSettings
from fastload.training.optim.settings import usual_momentum
from fastload.weights.weights import Weights
from fastload.wording import option

AnySettings = TypeVar("AnySettings", bound=RunSettings)

HISTORY_KEY = "extended_from"  # The config.yaml of an earlier release has this, which its checkpoints hold too.
_LARGEST_FILE = 1 << 20
_PRESETS = resources.files("fastload.configs")


def _on_other_type(_merger: Merger, _path: list[Any], old: Any, new: Any) -> Any:
    """A section's heading with nothing under it reads as None, and changes nothing."""
    return old if isinstance(old, dict) and new is None else new


_MERGER = Merger([(dict, ["merge"])], ["override"], [_on_other_type])


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


# YAML 1.1 would read 1e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


class ConfigOptions(NamedTuple):
    """What a user asked for, and the circumstances from which a method chooses the rest."""

    config: str | None  # This is the preset or the file as the user named it.
    preset: dict[str, Any]
    file: dict[str, Any]
    changes: dict[str, Any]  # These come from --set and from flags.
    saved: dict[str, Any] | None  # These are the settings of the run that the folder already holds.
    samples: int
    data: DataSet | None  # This is None where the method has a data set of its own.
    world_size: int
    use_gpus: bool
    tell: Callable[..., None]
    size: Shape | None = None  # This is --size, which `changes` hold too. A method lets its other crops follow it.

    @property
    def has_small_images(self) -> bool:
        if not self.data:
            return False
        widths: list[int] = []
        for number, _, entries in self.data.entries(*self.data.locate(self.data.fair_sample(1000))):
            images = [field.name for field in self.data.indexes[number].parts[0].fields if field.kind == Kind.IMAGE]
            widths += entries.rows[images[0]]["width"].tolist() if images else []
        return bool(widths and np.median(widths) <= 64)

    def pixels(self, settings: RunSettings) -> PixelFormat:
        return RGB if self.data is None else self.data.pixels_of(settings.data.image_field)

    def with_resolved_crops(self, settings: AnySettings) -> AnySettings:
        """Adds crops that suit the data. A preset's values give way to those, and the user's own do not."""
        if self.data is None or not isinstance(crops := getattr(settings, "crops", None), Recipe):
            return settings
        given = merged(self.file, self.changes).get("crops") or ()
        return settings.changed({"crops": resolving.resolve_recipe(crops, self.pixels(settings), given)})

    def advise_on_optimizer(self, settings: RunSettings, weights: Weights, name: str) -> None:
        """For a run that starts from these weights (arXiv 2605.10468)."""
        if settings.optim.name == "muon" != (weights.run_settings or {}).get("optim", {}).get("name"):
            self.tell(f"Muon tends to do worse than AdamW on weights that it did not train, such as {name}.")

    def mention_other_size(self, size: int, weights: Weights, name: str) -> None:
        """For a run that starts from these weights, and is evaluated at `size`."""
        if size != (own := weights.as_trained().image_size):
            self.tell(f"{name} was trained at {own} px. This run has {size} px, and also measures its start there.")

    def fitting_batch(self, wanted: int) -> int:
        """At most `wanted`, and a power of two that gives at least four steps an epoch."""
        return min(wanted, max(1 << max((self.samples // 4).bit_length() - 1, 1), self.world_size))


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _PRESETS.iterdir() if file.name.endswith(".yaml"))


def read_config(name: str) -> dict[str, Any]:
    return merged(*read_preset_and_file(name))


def read_preset_and_file(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What comes from presets, and what from the user's own file. A `preset` key names the preset to change."""
    if name in preset_names():
        content = _PRESETS.joinpath(f"{name}.yaml").read_bytes()
    elif Path(name).is_file():
        with Path(name).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    else:
        raise UsageError(f"{option('config', name)} is neither a file nor a preset. {suggestion(name, preset_names())}")
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{name} is above 1 MiB, so it is no settings file. Name a YAML file or a preset.")
    try:
        values = _parse(decoded(content).replace("\xa0", " "), name)
    except NotUnicodeError as error:
        raise UsageError(f"Cannot read {name}: {error}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{name} must hold settings as `key: value` lines.")
    values = nested(values.items())
    has_base, base = "preset" in values, values.pop("preset", None)
    if has_base and base not in preset_names():
        raise UsageError(f"{name} builds on the unknown preset {base!r}. {suggestion(str(base), preset_names())}")
    preset = read_config(base) if base else {}
    return (merged(preset, values), {}) if name in preset_names() else (preset, values)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    pairs = [assignment.partition("=") for assignment in assignments]
    if wrong := [key + equals for key, equals, _ in pairs if not (key and equals)]:
        raise UsageError(f"{option('set')} takes KEY=VALUE, as in optim.base_lr=1e-3, not {wrong[0]!r}.")
    return nested((key.strip(), _parse(value, f"{option('set')} {key}")) for key, _, value in pairs)


def with_flags(assigned: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags, by their settings' dotted keys, win over --set. One that is None was not given."""
    values = nested([*assigned.items(), *((key, value) for key, value in flags.items() if value is not None)])
    if values.get("minutes") is not None and (values.get("epochs") or values.get("steps")):
        other = option("epochs") if values.get("epochs") else "the setting `steps`"
        raise UsageError(f"{option('minutes')} and {other} each give the run's length. Leave one of them out.")
    # Without the reset, a file's length in steps would silently override the epochs.
    return {"steps": None} | values if "epochs" in values else values


def nested(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Dotted keys become sections."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(inner := values.get(key), dict) and inner and not isinstance(value, dict | None):
            raise UsageError(f"`{key}` is {value!r}, so there is no setting '{key}.{next(iter(inner))}'. Leave it out.")
        for part in reversed(str(key).split(".")):
            value = {part: value}
        values = merged(values, value)
    return values


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return _MERGER.merge(copy.deepcopy(base), copy.deepcopy(changes))


def settings_from(kind: type[AnySettings], *parts: dict[str, Any]) -> AnySettings:
    return kind(**combined(kind, *parts))


def combined(kind: type[RunSettings], *parts: dict[str, Any]) -> dict[str, Any]:
    """Merges values for that kind of settings. Later ones win, and a setting that belongs to another follows it."""
    # Each setting on the left counts only while the one on the right is none.
    overruled_by = [
        ("epochs", "min_steps"),
        ("epochs", "steps"),
        ("epochs", "minutes"),
        ("steps", "minutes"),
        ("optim.base_lr", "optim.peak_lr"),
    ]
    overruled_by += [(key, f"{key}_steps") for key in kind.stage_keys]
    values: dict[str, Any] = {}
    for part in parts:
        before, after, resize = given_crop_size(values), given_crop_size(part), _given(values, "eval", "resize")
        if before and after and resize:
            values = merged(values, {"eval": {"resize": round(resize * after / before)}})
        for key, stronger in overruled_by:  # An earlier value must not silently overrule a later one.
            if has_key(part, key) and has_key(values, stronger):
                values = merged(values, nested([(stronger, None)]))
        if has_key(part, "optim.name") and has_key(values, "optim.name"):
            earlier = values["optim"]  # A run's config.yaml spells out its optimiser's default.
            if earlier.get("momentum") == usual_momentum(earlier["name"]):
                del earlier["momentum"]
        values = merged(values, part)
    return values


def has_key(values: dict[str, Any], dotted_key: str) -> bool:
    section, _, key = dotted_key.rpartition(".")
    inner = values.get(section) if section else values
    return isinstance(inner, dict) and key in inner


def given_crop_size(values: dict[str, Any]) -> int | None:
    return _given(values, "crops", "global_size") or _given(values, "crops", "size")


def _given(values: dict[str, Any], section: str, key: str) -> int | None:
    """A positive whole number among values that have not been validated yet. Of a height and a width, the larger."""
    value = values[section].get(key) if isinstance(values.get(section), dict) else None
    if isinstance(value, list | tuple) and all(isinstance(side, int) for side in value):
        value = max(value, default=None)
    return value if isinstance(value, int) and value > 0 else None


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UsageError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
