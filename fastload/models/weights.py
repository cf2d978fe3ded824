"""A backbone's weights, with what is needed to use them."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import torch
from torch import nn

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError, UsageError
from fastload.models.blocks import swiglu_width
from fastload.models.namings import SUPPORTED, Tensors
from fastload.models.vit import ViT, ViTSettings, resize_positions
from fastload.wording import option

PATCH_FILTERS = "patch_embed.proj.weight"
_OFFICIAL_WIDTHS = (384, 768, 1024, 1536)  # At all of these widths, each head is 64 wide.


Architecture = TypeVar("Architecture")


@dataclass(frozen=True)
class Weights(Generic[Architecture]):
    model: Architecture
    tensors: Tensors
    image_size: int  # This is the evaluation view's size. For a run, it is that of the global crops.
    resize: int | None = None  # This is the evaluation view's short side, where it is not the usual one.
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pixels: PixelFormat = RGB  # It was trained on these, normalised by `mean` and `std`.
    resizing: dict[str, Any] = field(default_factory=dict)  # These are the view's further settings, as in CenterCrop.
    crop_share: float | None = None  # timm derives the short side from this, for any size.
    # If the model's own preprocessing is one that no CenterCrop gives, this quotes the key that makes it so.
    unmatched_view: str | None = None
    trained_size: int | None = None  # It is set where the model's library shows it larger images than training did.
    # The remaining fields are known only where the weights come from a run.
    run_settings: dict[str, Any] | None = None
    head_tensors: Tensors = field(default_factory=dict)
    role: str = "model"
    step: int | None = None
    total_steps: int | None = None

    @property
    def native_bands(self) -> tuple[str, ...]:
        """Names the bands as a recipe's `bands` does, so there are none for 8-bit RGB."""
        return () if self.pixels.is_rgb8 else self.pixels.bands

    @property
    def short_side(self) -> int:
        return self.resize or round(self.image_size * 256 / 224)

    @property
    def has_usual_resize(self) -> bool:
        return self.short_side == round(self.image_size * 256 / 224)

    def at_size(self, size: int) -> Self:
        """Gives the weights for images of another size. The crop stays the same share of the image."""
        if self.crop_share:
            return replace(self, image_size=size, resize=math.floor(size / self.crop_share))
        return replace(self, image_size=size, resize=max(round(self.short_side * size / self.image_size), size))

    def as_trained(self) -> Self:
        """Gives the weights with the size at which to train them further."""
        return replace(self, image_size=self.trained_size, resize=None, crop_share=None) if self.trained_size else self

    @property
    def band_count(self) -> int:
        """The number of channels that the first layer takes."""
        raise NotImplementedError

    def require_known_bands(self, origin: object) -> None:
        if self.band_count != len(self.pixels.bands):
            raise FastloadError(
                f"{origin} takes images of {self.band_count} channel(s), and does not say which bands those are. Name "
                "a model for RGB images, or one that fastload has trained."
            )

    def build(self, device: torch.device) -> nn.Module:
        """Builds the model in fp32, ready for inference."""
        raise NotImplementedError


def _mlp_ratio(width: int, hidden: int, is_swiglu: bool) -> float:
    """Finds a ratio from which the model's rounding gives exactly `hidden` units."""
    if is_swiglu and swiglu_width(4 * width) == hidden:
        return 4
    units = 1.5 * hidden if is_swiglu else hidden
    ratio = units / width
    return ratio if width * ratio >= units else math.nextafter(ratio, math.inf)


@dataclass(frozen=True)
class ViTWeights(Weights[ViTSettings]):
    """The weights of a DINOv2 backbone, under the official names."""

    @classmethod
    def inferred(cls, tensors: Tensors, origin: object, **known: Any) -> Self:
        """Reads the architecture off the shapes, and requires every tensor to fit it."""
        try:
            width, _, patch, _ = tensors[PATCH_FILTERS].shape
            registers = tensors["register_tokens"].shape[1] if "register_tokens" in tensors else 0
            swiglu = "blocks.0.mlp.w3.weight" in tensors
            hidden = tensors[f"blocks.0.mlp.{'w3' if swiglu else 'fc2'}.weight"].shape[1]
            grid = math.isqrt(tensors["pos_embed"].shape[1] - 1)
        except (KeyError, ValueError, IndexError) as error:
            raise FastloadError(
                f"The ViT in {origin} lacks a tensor, or has it in another shape: {error}. {SUPPORTED}"
            ) from None
        if "heads" not in known and width not in _OFFICIAL_WIDTHS:
            raise FastloadError(
                f"{origin} does not say how many heads its width of {width} has. Name its whole folder, if it has one. "
                f"Otherwise give their number with {option('heads')}, or in training as the setting model.heads."
            )
        shape: dict[str, Any] = {
            "width": width,
            "depth": 1 + max(int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)),
            "heads": width // 64,
            "patch_size": patch,
            "registers": registers,
            "ffn": "swiglu" if swiglu else "mlp",
            "mlp_ratio": _mlp_ratio(width, hidden, swiglu),
            "position_grid": grid,
            "position_offset": 0.0 if registers else 0.1,
            "position_antialias": bool(registers),
        }
        # Released tables are for 518 px, but the models were trained, and are evaluated, at 224.
        weights = cls(ViTSettings(**shape | known), tensors, 224 if grid == 37 else grid * patch)
        weights.require_fit(weights.model, origin)
        return weights

    @property
    def band_count(self) -> int:
        return self.tensors[PATCH_FILTERS].shape[1]

    def require_fit(self, model: ViTSettings, origin: object) -> None:
        with torch.device("meta"):
            expected = {name: tuple(tensor.shape) for name, tensor in ViT(model, self.band_count).state_dict().items()}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        problems = [
            f"  {name}: {found.get(name, 'missing')}, where the model has {expected.get(name, 'no such tensor')}"
            for name in sorted(expected | found)
            if expected.get(name) != found.get(name)
        ]
        if problems:
            raise FastloadError(
                f"{len(problems)} tensors of {origin} do not match the model:", *problems[:8], SUPPORTED
            )

    def at_size(self, size: int) -> Self:
        if size % (patch := self.model.patch_size):
            nearest = max(round(size / patch), 1) * patch
            raise UsageError(
                f"The size must be a multiple of the model's patches of {patch} px. Pass {option('size', nearest)}."
            )
        return super().at_size(size)

    def build(self, device: torch.device) -> ViT:
        with torch.device("meta"):
            model = ViT(self.model, self.band_count)
        model.load_state_dict({name: t.to(device, torch.float32) for name, t in self.tensors.items()}, assign=True)
        return model.eval().requires_grad_(False)

    def at_training_size(self) -> Tensors:
        """Resizes the position table as the model does at `image_size`, so that no other library needs to resize it."""
        grid = self.image_size // self.model.patch_size
        return self.tensors | {"pos_embed": resize_positions(self.tensors["pos_embed"], grid, grid, self.model)}
