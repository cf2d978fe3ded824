"""The `optim` settings."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, field_validator, model_validator

from fastload.errors import suggestion
from fastload.settings import Settings, Share
from fastload.training.optim.registry import OPTIMIZERS
from fastload.training.optim.update_rule import UpdateRule

Beta = Annotated[float, Field(ge=0, lt=1)]


def usual_momentum(optimizer: Any) -> float:
    return 0.95 if optimizer == "muon" else 0.9


class OptimSettings(Settings):
    name: str = "adamw"
    base_lr: NonNegativeFloat = 4e-3  # This is the peak for a global batch of 1,024.
    lr_scaling: Literal["sqrt", "linear"] = "sqrt"  # This says how `base_lr` follows the batch. SGD needs linear.
    peak_lr: NonNegativeFloat | None = None  # If given, this is the peak itself.
    final_lr: NonNegativeFloat = 1e-6
    warmup: Share = 0.1
    warmup_steps: NonNegativeInt | None = None
    weight_decay: tuple[NonNegativeFloat, NonNegativeFloat] = (0.05, 0.05)
    clip_grad: NonNegativeFloat = 3.0  # 0 turns clipping off.
    # Only some optimisers use these.
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    momentum: Beta = 0.9  # For Muon, the default is 0.95.

    @model_validator(mode="before")
    @classmethod
    def _momentum_follows_name(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("name", cls.model_fields["name"].default) != "muon":
            return values
        return {"momentum": usual_momentum("muon")} | values

    @field_validator("name")
    @classmethod
    def _is_registered(cls, name: str) -> str:
        if name not in OPTIMIZERS:
            raise ValueError(f"there is no optimiser {name!r}. {suggestion(name, OPTIMIZERS)}")
        return name

    @model_validator(mode="after")
    def _changes_only_what_is_used(self) -> Self:
        for key in ("betas", "momentum"):
            if key not in self._keys_of_rule and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{self.name} does not use optim.{key}. Leave it out, or choose another optim.name")
        return self

    def update_rule(self) -> UpdateRule:
        return OPTIMIZERS[self.name](**{key: getattr(self, key) for key in self._keys_of_rule})

    @property
    def _keys_of_rule(self) -> list[str]:
        return [field.name for field in fields(OPTIMIZERS[self.name]) if field.name in type(self).model_fields]
