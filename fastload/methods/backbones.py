"""What the methods share that train any backbone that a user names."""

from pathlib import Path

import torch
from torch import nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError, suggestion
from fastload.loader.augment.recipes import Recipe
from fastload.models import registry
from fastload.models.architecture import Architecture
from fastload.models.timm_architecture import TimmArchitecture, import_timm
from fastload.models.vit import ViTSettings
from fastload.training.config import config_files
from fastload.training.config.settings import RunSettings
from fastload.weights.weights import Weights


def architecture_named(name: str, role: str) -> Architecture:
    """`role` is what a message calls the backbone, such as "student"."""
    if name in registry.names():
        return registry.BACKBONES[name]()
    if name in own_names():
        preset = config_files.read_config(name).get("model", {})
        return ViTSettings(**preset | {"position_grid": None, "drop_path": 0.0})
    timm = import_timm(f"The {role} {name}, which is none of fastload's presets,")
    if not timm.is_model(name):
        known = suggestion(name, [*own_names(), *timm.list_models()])
        hint = known if known.startswith("Did") else f"The presets are {', '.join(own_names())}."
        raise UsageError(f"The {role} {name} is neither a preset, a model of timm, nor a path. {hint}")
    return TimmArchitecture(name=name, arguments={"num_classes": 0})


def names_weights(name: str) -> bool:
    """For an option that takes an architecture or weights."""
    return name not in own_names() and (Path(name).exists() or is_written_like_weights(name))


def is_written_like_weights(name: str) -> bool:
    """Where only an architecture is taken, a folder of the same name, such as the run's own, does not matter."""
    return any(sign in name for sign in "/.@")


def own_names() -> list[str]:
    """DINOv2's presets stand for their ViTs."""
    vits = [name for name in config_files.preset_names() if "method" not in config_files.read_config(name)]
    return vits + registry.names()


def build(architecture: Architecture, weights: Weights | None, pixels: PixelFormat, settings: RunSettings) -> nn.Module:
    """A module to train, from the weights or from scratch."""
    if weights:
        tensors = weights.tensors_for(pixels, settings.data.rgb_bands)
        # The weights are read only once, so a module that learns must not share their memory.
        backbone = architecture.load(len(pixels.bands), {name: tensor.clone() for name, tensor in tensors.items()})
    else:
        backbone = architecture.build_seeded(len(pixels.bands), settings.seed)
    if not isinstance(getattr(backbone, "settings", None), type(architecture)):
        raise UsageError(f"The module that {architecture} builds must keep that object as its `settings`. Add that.")
    architecture.drop_unused(backbone)
    return backbone


def require_exportable(backbone: nn.Module, name: str, crops: Recipe) -> None:
    if registry.entry_for(backbone, crops.largest_size, len(crops.mean)) is None:
        raise UsageError(f"{name} is not built alike a second time, so it could not be exported. Choose another.")


def decays(name: str, shape: torch.Size) -> bool:
    """Biases, norms, tokens and positions have no weight decay."""
    return len(shape) > 1 and not name.endswith(("token", "tokens", "pos_embed"))
