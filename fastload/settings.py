"""The base of all settings: frozen, validated, and strict about unknown keys."""

from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fastload.errors import UsageError, suggestion


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the lower bound first")
    return pair


Share = Annotated[float, Field(ge=0, le=1)]
PositiveRange = Annotated[
    tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]], AfterValidator(_ascending)
]
ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ascending)]
# Bands without names are numbered, and YAML reads such a name as a number.
Names = tuple[Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)], ...]


class SettingsError(UsageError):
    """Keeps each problem apart from its key, so that enclosing settings can put their own key in front."""

    def __init__(self, *lines: str, problems: tuple[tuple[str, str], ...] = ()) -> None:
        super().__init__(*lines)
        self.problems = problems


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, *unnamed: Any, **values: Any) -> None:
        if unnamed:
            raise UsageError(f"{type(self).__name__} takes keywords only: {', '.join(type(self).model_fields)}.")
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = tuple(dict(_problems(type(self), error)).items())
            lines = (f"Setting '{key}': {text}" if key else text for key, text in problems)
            raise SettingsError(*lines, problems=problems) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            # A section may also be given as a name.
            kind = get_args(field.annotation)[0] if get_args(field.annotation)[1:] == (str,) else field.annotation
            if isinstance(kind, type) and issubclass(kind, Settings):
                yield from (f"{name}.{key}" for key in kind.dotted_keys())
            else:
                yield name


def _problems(model: type[Settings], error: ValidationError) -> Iterator[tuple[str, str]]:
    expected: dict[str, list[str]] = {}
    for problem in error.errors():
        key = str(problem["loc"][0]) if problem["loc"] else ""
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, SettingsError):
            yield from ((f"{key}.{inner}".strip("."), text) for inner, text in cause.problems)
        elif cause is not None:
            yield key, f"{cause}" if f"{cause}".endswith((".", "?")) else f"{cause}."
        elif problem["type"] == "extra_forbidden":
            nested = [name for name in model.dotted_keys() if name.endswith(f".{key}")]
            hint = f"Did you mean '{nested[0]}'?" if nested else suggestion(key, model.model_fields)
            yield key, f"there is no such setting. {hint}"
        elif problem["type"] == "model_type":
            yield key, f"this is a section; set the keys inside it, as in {key}.KEY=VALUE."
        else:
            # A union reports once for each alternative.
            wanted = problem["msg"].removeprefix("Input should be ")
            expected.setdefault(key, []).append("several values, as a list" if wanted == "a valid tuple" else wanted)
            yield key, f"got {problem['input']!r}; expected {' or '.join(dict.fromkeys(expected[key]))}."
