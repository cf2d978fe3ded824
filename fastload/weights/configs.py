"""Another library's JSON configuration, read so that no key is passed over unnoticed."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from fastload.beton.pixels import PixelFormat
from fastload.errors import FastloadError

Side = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[FiniteFloat, Field(gt=0)]


class Config:
    """A reader takes or requires each key that it honours, and then refuses the others.

    A switch that is null is off, as it is for the libraries, which only ask whether it is true. Any other null counts
    as no key.
    """

    def __init__(self, values: dict[str, Any], origin: Path) -> None:
        self.values, self.origin = {key: value for key, value in values.items() if value is not None}, origin
        self.nulls = {key: None for key, value in values.items() if value is None}
        self._seen: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Config":
        """A file that does not exist has no keys."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise FastloadError(f"{path} is not JSON ({error}). Download or export the model again.") from None
        if not isinstance(values, dict):
            raise FastloadError(f"{path} is not a JSON object. Download or export the model again.")
        return cls(values, path)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Gives the key's value, which must be of the type `kind`."""
        self._seen.add(key)
        if key not in self.values:
            return False if kind is bool and key in self.nulls else default
        try:
            return TypeAdapter(kind).validate_json(json.dumps(self.values[key]), strict=True)
        except ValidationError as error:
            raise self.refusal(key, f"{error.errors()[0]['msg']}. Correct the file.") from None

    def section(self, key: str) -> "Config":
        return Config(self.take(key, dict[str, Any], {}), self.origin)

    def require(self, key: str, *supported: Any) -> None:
        """The key may be left out, or have a value that means what fastload computes anyway."""
        if self.take(key, Any, supported[0]) not in supported:
            raise self.refusal(key, f"fastload can honour only {json.dumps(supported[0])}.")

    def require_as_in_weights(self, key: str, *spellings: Any) -> None:
        if self.take(key, Any, spellings[0]) not in spellings:
            found = json.dumps(spellings[0])
            raise self.refusal(key, f"The weights beside it have {found}. Use the file that was saved with them.")

    def for_each_band(self, key: str, values: Sequence[float], pixels: PixelFormat) -> tuple[float, ...]:
        if len(values) not in (1, len(pixels.bands)):
            raise self.refusal(key, f"The model takes {pixels}. Give one value, or one for each band.")
        return tuple(values) * (len(pixels.bands) // len(values))

    def pass_over(self, keys: Collection[str]) -> None:
        """For keys that change no feature, whatever their values."""
        self._seen.update(keys)

    def refuse_others(self, harmless: Collection[str]) -> None:
        """Keys that start with an underscore are the libraries' own bookkeeping."""
        for key in self.values:
            if key not in self._seen and key not in harmless and not key.startswith("_"):
                raise self.refusal(key, "fastload does not know that key. If it changes no feature, remove it.")

    def refusal(self, key: str, reason: str) -> FastloadError:
        return FastloadError(f"{self.quote(key)}. {reason}")

    def quote(self, key: str) -> str:
        return f"{self.origin} has {key} = {json.dumps(self.values.get(key)):.100}"
