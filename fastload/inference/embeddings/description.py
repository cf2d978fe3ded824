"""What a file of `embed` says of how it was made. docs/formats.md describes the whole file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from fastload.errors import UsageError
from fastload.inference.inputs import Inputs
from fastload.inference.job import Job
from fastload.wording import option

VERSION = 2  # Version 1 had no description.
KEY = "fastload"  # The description has this name among the arrays of an .npz, and in Parquet's metadata.


class Description(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    model: str  # This is how the user named it. Only messages use it.
    # These four decide the vector that given pixels get.
    weights: str
    architecture: dict[str, Any]
    view: dict[str, Any]
    precision: str
    # With these, the images can be read and drawn without the model.
    pixels: dict[str, Any]
    rgb_bands: list[str]
    conversion: dict[str, Any]  # This says what had been done to the source's pixels before the model saw them.
    places: list[str]  # The images were read from these.
    is_pooled: bool = False

    @classmethod
    def of(cls, job: Job, inputs: Inputs) -> Self:
        architecture = job.weights.architecture
        # Defaults are left out, so that a later release, with further fields, describes the same model alike.
        unused = getattr(architecture, "only_for_training", None)
        return cls(
            model=job.name,
            weights=job.weights_hash,
            architecture=architecture.model_dump(mode="json", exclude_defaults=True, exclude=unused),
            view=job.view.model_dump(mode="json") | {"resize": job.view.short_side},
            precision=job.options.precision,
            pixels=job.weights.pixels.model_dump(mode="json"),
            rgb_bands=job.rgb_bands,
            conversion=inputs.conversion,
            places=[inputs.name if "://" in inputs.name else str(Path(inputs.name).resolve())],
        )

    def require_alike(self, other: "Description", path: Path) -> None:
        """Refuses vectors that cannot be compared with those of this description's file, which is at `path`."""
        if self.weights != other.weights:
            cause = f"other weights than those of {other.model}: it was made with {self.model}, as that was then"
        elif differences := _differences(self.view, other.view):
            cause = f"another view, with {differences}. {option('size')} and {option('whole', True)} set the view"
        elif self.precision != other.precision:
            cause = f"{option('precision', self.precision)}, and not {other.precision}"
        elif self.architecture != other.architecture:
            unset = dict.fromkeys(self.architecture | other.architecture, "as by default")
            cause = f"another architecture, with {_differences(unset | self.architecture, unset | other.architecture)}"
        else:
            return
        raise UsageError(
            f"The vectors in {path} come from {cause}. Use the model and the options that made them, or make another "
            "file."
        )

    def extended_by(self, other: "Description", path: Path) -> Self:
        """Describes the file once it has the rows of `other` too. Raises if those would be of another kind."""
        self.require_alike(other, path)
        if differences := _differences(self.conversion, other.conversion):
            raise UsageError(
                f"The images of {path} were stored otherwise than those in {other.places[0]}, with {differences}. That "
                f"changes their vectors. Add images that are stored alike, or name another {option('out')}."
            )
        places = list(dict.fromkeys(self.places + other.places))
        return self.model_copy(update={"places": places, "conversion": self.conversion | other.conversion})


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Words the keys that both have, with other values."""
    keys = (key for key in ours if key in theirs and ours[key] != theirs[key])
    return ", ".join(f"{key} {ours[key]!r} in place of {theirs[key]!r}" for key in keys)
