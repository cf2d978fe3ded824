"""The kinds of backbone, and which of them a module is."""

from typing import Any

from torch import nn

from fastload.errors import FastloadError
from fastload.models.architecture import Architecture
from fastload.models.convnet import ConvNetSettings
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings

# Checkpoints store these names, so none may change.
BACKBONES: dict[str, type[Architecture]] = {
    "vit": ViTSettings,
    "timm": TimmArchitecture,
    "convnet": ConvNetSettings,
}
_FAMILIES = ("vit", "timm")  # A user names one of their members: a preset, or a model of timm.


def names() -> list[str]:
    """The names that stand for an architecture with its default fields."""
    return [name for name in BACKBONES if name not in _FAMILIES]


def architecture_of(module: nn.Module) -> Architecture:
    if isinstance(settings := getattr(module, "settings", None), Architecture):
        return settings
    return TimmArchitecture.guessed_from(module) or Architecture()


def entry_for(module: nn.Module, size: int, bands: int) -> dict[str, Any] | None:
    """The name and the fields from which `from_entry` describes the module. None if only its own code can build it."""
    architecture = architecture_of(module).confirmed(module, size, bands)
    for name, kind in BACKBONES.items():
        if architecture and type(architecture) is kind:
            return {name: architecture.model_dump(mode="json")}
    return None


def from_entry(entry: dict[str, Any], origin: object) -> Architecture:
    [(name, fields)] = entry.items()
    if name not in BACKBONES:
        raise FastloadError(f"{origin} holds a backbone of the kind {name!r}. Read it with a fastload that has that.")
    return BACKBONES[name](**fields)
