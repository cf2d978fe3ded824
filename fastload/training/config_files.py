"""Settings from a preset or a YAML file, `--set` and flags, in that order."""

import copy
import re
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from deepmerge import Merger

from fastload.errors import UsageError, suggestion
from fastload.files import decode_text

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


# YAML 1.1 takes 1e-4 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _PRESETS.iterdir() if file.name.endswith(".yaml"))


def read_config(name: str) -> dict[str, Any]:
    return merged(*read_layers(name))


def read_layers(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What comes from presets, and what from the user's own file. A `preset` key names the preset to change."""
    if name in preset_names():
        content = _PRESETS.joinpath(f"{name}.yaml").read_bytes()
    elif Path(name).is_file():
        with Path(name).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    else:
        raise UsageError(f"--config {name} is neither a file nor a preset. {suggestion(name, preset_names())}")
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{name} is above 1 MiB, so it is no settings file. Name a YAML file or a preset.")
    values = _parse(decode_text(content).content.replace("\xa0", " "), name)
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
        raise UsageError(f"--set takes KEY=VALUE, as in --set optim.base_lr=1e-3, not {wrong[0]!r}.")
    return nested((key.strip(), _parse(value, f"--set {key}")) for key, _, value in pairs)


def nested(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Dotted keys become sections."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        for part in reversed(str(key).split(".")):
            value = {part: value}
        values = merged(values, value)
    return values


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return _MERGER.merge(copy.deepcopy(base), copy.deepcopy(changes))


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." * ("\\t" in str(error.problem))
        raise UsageError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
