"""`--size`: the settings that it stands for, whatever the method."""

import math
from typing import Any

from fastload.errors import UsageError
from fastload.loader.augment.views import Shape, scaled, sides_of
from fastload.training.config.config_files import given_crop_size, has_key, merged, nested
from fastload.training.method import Method
from fastload.wording import option

_USUAL_KEYS = ("crops.size", "crops.global_size")  # The `crops` of a user's method are one of the recipes.


def with_size(changes: dict[str, Any], size: Shape, method: Method, config: dict[str, Any]) -> dict[str, Any]:
    """Adds the size to the `changes` from --set and flags. `config` has the values of the preset and the file."""
    known = set(method.Settings.dotted_keys())
    key = method.Settings.crop_size_key or next((key for key in _USUAL_KEYS if key in known), None)
    if key is None:
        raise UsageError(f"{type(method).__name__} has no setting crops.size. Leave {option('size')} out.")
    if has_key(changes, key):
        raise UsageError(f"{option('size')} and the setting `{key}` each give the crops' size. Leave one of them out.")
    return merged(_schedule_in_proportion(config, size), nested([*changes.items(), (key, size)]))


def _schedule_in_proportion(config: dict[str, Any], size: Shape) -> dict[str, Any]:
    """A schedule that was written for another size follows. One that is malformed is left to validation."""
    earlier, schedule = given_crop_size(config), config.get("size_schedule")
    if not (earlier and schedule):
        return {}
    try:
        # The model is not known yet, but its patches divide every size that it can take, and so this too.
        multiple = math.gcd(*sides_of(size), earlier, *(side for _, side in schedule))
    except (TypeError, ValueError):
        return {}
    factor = max(sides_of(size)) / earlier
    return {"size_schedule": [[share, scaled(side, factor, multiple)] for share, side in schedule]}
