"""The options that commands of several kinds take."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastload.api.declaration import Option
from fastload.arguments import AnyPath


def _parse_assignments(assignments: list[str]) -> dict[str, Any]:
    from fastload.training.config import config_files

    return config_files.parse_assignments(assignments)


Assignments = Annotated[
    Mapping[str, Any] | None,
    Option(
        "Change a setting.",
        "KEY=VALUE",
        python_help='Settings by dotted key, as in {"crops.local_crops": 4}.',
        parse=_parse_assignments,
        repeats=True,
    ),
]
Augment = Annotated[
    Literal["satellite", "microscopy", "xray", "pathology"] | None,
    Option("Use that field's usual augmentation.", setting="crops.augment"),
]
CacheDir = Annotated[AnyPath | None, Option("Where data from URLs is kept. Default: ~/.cache/fastload.", "DIR")]
CacheGb = Annotated[float | None, Option("The cache's limit. Default: half of the free space.", "N")]
