"""Any model of timm: building it, its weights, and the description from which it can be built again."""

import copy
import importlib.util
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from fastload.errors import FastloadError, missing_extra
from fastload.models.namings import Tensors
from fastload.models.weights import ViTWeights, Weights


def is_installed() -> bool:
    return importlib.util.find_spec("timm") is not None


def library(purpose: str) -> Any:
    if not is_installed():
        raise missing_extra(purpose, "timm")
    import timm

    return timm


def is_timm_model(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("pretrained_cfg", "forward_features", "forward_head"))


class TimmArchitecture(NamedTuple):
    name: str
    arguments: dict[str, Any]  # These go to timm.create_model.

    @property
    def has_fixed_size(self) -> bool:
        """Most of timm's transformers take only the size that they were built for."""
        return bool(self._default("fixed_input_size"))

    @property
    def outer_layers(self) -> dict[str, Any]:
        return {key: self._default(key) for key in ("first_conv", "classifier")}

    def at_size(self, size: int) -> "TimmArchitecture":
        return self.changed(img_size=size) if self.has_fixed_size else self

    def for_bands(self, count: int) -> "TimmArchitecture":
        return self if count == 3 else self.changed(in_chans=count)

    def changed(self, **arguments: Any) -> "TimmArchitecture":
        return TimmArchitecture(self.name, self.arguments | arguments)

    def build(self, tensors: Tensors | None = None) -> nn.Module:
        """Builds the model with random weights, or with all of `tensors`.

        A position table that was made for another size is resized by timm.
        """
        timm = library(f"The model {self.name}")
        source = {"state_dict": dict(tensors or {}), "num_classes": self.arguments["num_classes"], "custom_load": False}
        if tensors and "in_chans" in self.arguments:  # Otherwise timm would take the first filters for RGB ones.
            source["first_conv"] = None
        try:
            model = timm.create_model(self.name, bool(tensors), pretrained_cfg_overlay=source, **self.arguments)
        except (RuntimeError, TypeError, ValueError, KeyError, AssertionError) as error:
            reason = " ".join(str(error).split())[:300]
            raise FastloadError(
                f"timm {timm.__version__} cannot build {self.name} with {self.arguments}: {reason} "
                "Check the weights and the size, or upgrade timm."
            ) from None
        model.pretrained_cfg.pop("state_dict", None)
        model.fastload_architecture = self
        return model

    def _default(self, key: str) -> Any:
        return getattr(library(f"The model {self.name}").get_pretrained_cfg(self.name), key, None)


@dataclass(frozen=True)
class TimmWeights(Weights[TimmArchitecture]):
    @property
    def band_count(self) -> int:
        return self.model.arguments.get("in_chans", 3)

    def at_size(self, size: int) -> Self:
        return replace(super().at_size(size), model=self.model.at_size(size))

    def build(self, device: torch.device) -> nn.Module:
        return self.model.build(self.tensors).to(device).eval().requires_grad_(False)


AnyWeights = ViTWeights | TimmWeights


def drop_classifier(model: Any) -> None:
    """`model` is from `TimmArchitecture.build`."""
    model.reset_classifier(0)
    model.fastload_architecture = model.fastload_architecture.changed(num_classes=0)


@torch.no_grad()
def architecture_of(model: Any, size: int, bands: int = 3) -> TimmArchitecture | None:
    """How to build `model` again, or None if what that builds computes something else.

    timm does not record a model's arguments, so for a user's own model they are a guess, which is why it is tried.
    """
    guess = TimmArchitecture(model.pretrained_cfg.get("architecture", ""), {"num_classes": model.num_classes})
    architecture = getattr(model, "fastload_architecture", None) or guess.at_size(size).for_bands(bands)
    images = torch.randn(2, bands, size, size, generator=torch.Generator().manual_seed(0))
    original = copy.deepcopy(model).float().cpu().eval()
    for parameter in original.parameters():  # Weights that start at zero would hide whole branches.
        parameter.masked_fill_(parameter == 0, 0.01)
    try:
        rebuilt = architecture.build().eval()
        rebuilt.load_state_dict(original.state_dict())
        is_alike = torch.allclose(rebuilt(images), original(images), rtol=1e-3, atol=1e-6)
    except (FastloadError, RuntimeError, AssertionError):
        return None
    return architecture if is_alike else None
