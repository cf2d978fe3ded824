"""How a data set was made. It is stored with the data, so that appending makes further images in the same way."""

import shlex
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue


class Provenance(BaseModel):
    """It holds no path outside the source, so the same source gives the same bytes wherever it lies."""

    model_config = ConfigDict(frozen=True)

    options: dict[str, JsonValue] = {}  # These are the keywords of `convert` that were not left to their defaults.
    # If false, the first images came from a release that stored no options, so a missing one may have had any value.
    is_complete: bool = True
    # Each image that was left out has its path and its digest. The digest is empty if the image could not be read.
    excluded: tuple[tuple[str, str], ...] = ()


def as_flags(options: Mapping[str, Any]) -> str:
    flags = []
    for name, value in options.items():
        values = value if name == "ignore" else [",".join(value) if isinstance(value, list) else value]
        flags += [f"--{name.replace('_', '-')} {shlex.quote(str(each))}" for each in values]
    return " ".join(flags)
