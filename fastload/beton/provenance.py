"""How a data set was made. It is stored with the data, so that appending makes further images in the same way."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue

from fastload.wording import option_list


class Provenance(BaseModel):
    """It holds no path outside the source, so the same source gives the same bytes wherever it lies."""

    model_config = ConfigDict(frozen=True)

    options: dict[str, JsonValue] = {}  # These are the keywords of `convert` that were not left to their defaults.
    # If false, the first images came from a release that stored no options, so a missing one may have had any value.
    is_complete: bool = True
    # Each image that was left out has its path and its digest. The digest is empty if the image could not be read.
    excluded: tuple[tuple[str, str], ...] = ()


def as_given(options: Mapping[str, Any]) -> str:
    """Names stored options in a message. `ignore` is repeated for its patterns, and any other list has commas."""
    joined = {name: ",".join(value) for name, value in options.items() if isinstance(value, list) and name != "ignore"}
    return option_list({**options, **joined})
