"""Any model of timm, as a backbone."""

import copy
import importlib.util
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastload.errors import FastloadError, missing_extra, summary_of
from fastload.models.architecture import Architecture, Tensors, Translation, VectorsAndGrid


def is_timm_installed() -> bool:
    return importlib.util.find_spec("timm") is not None


def import_timm(purpose: str) -> Any:
    if not is_timm_installed():
        raise missing_extra(purpose, "timm")
    import timm

    return timm


class TimmArchitecture(Architecture):
    name: str
    arguments: dict[str, Any]  # These go to timm.create_model, and include num_classes.

    def __str__(self) -> str:
        return f"timm's {self.name}"

    @classmethod
    def guessed_from(cls, module: Any) -> Self | None:
        """For a module that a user had timm build. timm does not record the arguments, so `confirmed` tries them."""
        if not all(hasattr(module, name) for name in ("pretrained_cfg", "forward_features", "forward_head")):
            return None
        classes = getattr(module, "num_classes", 0)
        return cls(name=module.pretrained_cfg.get("architecture", ""), arguments={"num_classes": classes})

    def build(self, bands: int) -> nn.Module:
        return self.load(bands, {})

    def load(self, bands: int, tensors: Tensors) -> nn.Module:
        """A position table that was made for another size is resized by timm."""
        timm, architecture = import_timm(f"The model {self.name}"), self.for_bands(bands)
        arguments = architecture.arguments
        overlay = {"state_dict": dict(tensors), "num_classes": arguments["num_classes"], "custom_load": False}
        if tensors and "in_chans" in arguments:  # Otherwise timm would take the first filters for RGB ones.
            overlay["first_conv"] = None
        try:
            module = timm.create_model(self.name, bool(tensors), pretrained_cfg_overlay=overlay, **arguments)
        except (RuntimeError, TypeError, ValueError, KeyError, AssertionError) as error:
            raise FastloadError(
                f"timm {timm.__version__} cannot build {self.name} with {arguments} ({summary_of(error)}). "
                "Check the weights and the size, or upgrade timm."
            ) from None
        module.pretrained_cfg.pop("state_dict", None)
        module.settings = architecture
        return module

    @torch.no_grad()
    def confirmed(self, module: nn.Module, size: int, bands: int) -> Self | None:
        """Builds the module again, and requires that to compute the same."""
        is_guess = getattr(module, "settings", None) is not self
        architecture = self.at_size(size).for_bands(bands) if is_guess else self
        images = torch.randn(2, bands, size, size, generator=torch.Generator().manual_seed(0))
        original = copy.deepcopy(module).float().cpu().eval()
        for parameter in original.parameters():  # Weights that start at zero would hide whole branches.
            parameter.masked_fill_(parameter == 0, 0.01)
        try:
            rebuilt = architecture.build(bands).eval()
            rebuilt.load_state_dict(original.state_dict())
            is_alike = torch.allclose(rebuilt(images), original(images), rtol=1e-3, atol=1e-6)
        except (FastloadError, RuntimeError, AssertionError):
            return None
        return architecture if is_alike else None

    def drop_unused(self, module: Any) -> None:
        if self.arguments["num_classes"]:
            module.reset_classifier(0)
            module.settings = module.settings.for_classes(0)  # Unlike `self`, those know its bands.

    def has_fixed_size(self) -> bool:
        """Most of timm's transformers take only the size that they were built for."""
        return bool(self._default("fixed_input_size"))

    def at_size(self, size: int) -> Self:
        return self._with(img_size=size) if self.has_fixed_size() else self

    def for_bands(self, count: int) -> Self:
        return self if count == 3 else self._with(in_chans=count)

    def for_classes(self, count: int) -> Self:
        return self._with(num_classes=count)

    def first_convolutions(self) -> tuple[str, ...]:
        layers = self._default("first_conv") or ()
        return (layers,) if isinstance(layers, str) else tuple(layers)

    def prefers_channels_last(self) -> bool:
        return True

    def features(self, module: Any, images: Tensor) -> VectorsAndGrid:
        """Of a classifier, the vectors are what its last layer sees."""
        features = module.forward_features(images)
        vectors = module.forward_head(features, pre_logits=True)
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            return vectors, None
        if features.ndim == 3:
            return vectors, _as_grid(features[:, getattr(module, "num_prefix_tokens", 0) :], images)
        has_channels_last = features.shape[1] != module.num_features or getattr(module, "output_fmt", "") == "NHWC"
        return vectors, features if has_channels_last else features.permute(0, 2, 3, 1)

    def translate(self, library: str, tensors: Tensors) -> Translation | None:
        return Translation(tensors, self.model_dump()) if library == "timm" else None

    def outer_layers(self) -> dict[str, Any]:
        return {key: self._default(key) for key in ("first_conv", "classifier")}

    def _default(self, key: str) -> Any:
        return getattr(import_timm(f"The model {self.name}").get_pretrained_cfg(self.name), key, None)

    def _with(self, **arguments: Any) -> Self:
        return self.model_copy(update={"arguments": self.arguments | arguments})


def _as_grid(patches: Tensor, images: Tensor) -> Tensor | None:
    """The grid has the images' proportion."""
    rows = max(round(math.sqrt(patches.shape[1] * images.shape[-2] / images.shape[-1])), 1)
    columns = round(rows * images.shape[-1] / images.shape[-2])
    return patches.unflatten(1, (rows, columns)) if rows * columns == patches.shape[1] else None
