"""From our names for a ViT's settings and tensors to another library's, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastload.models.architecture import Tensors
from fastload.models.vit import ViTSettings
from fastload.weights.configs import Config

# The official code and timm share these names.
COMMON_SETTINGS = {"patch_size": "patch_size", "width": "embed_dim", "depth": "depth", "heads": "num_heads"}
SETTINGS_IN_TRANSFORMERS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "registers": "num_register_tokens",
}
# These arguments of timm's ViTs concern only training, or are shown by the tensors' shapes.
PLAIN_IN_TIMM = {
    *("img_size", "in_chans", "mlp_ratio", "num_classes", "init_values", "dynamic_img_size"),
    *("drop_rate", "pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"),
}
# These keys of transformers concern only the maps of features that a dense head is given.
FOR_DENSE_HEADS = {"out_features", "out_indices", "stage_names", "apply_layernorm", "reshape_hidden_states"}


class Layout(NamedTuple):
    """Each key is our name, and its value is the library's."""

    settings: dict[str, str]  # These fields of ViTSettings have the same value there.
    tensors: dict[str, str]  # These are parts of names, and ^ marks a name's start.

    def config_of(self, vit: ViTSettings) -> dict[str, Any]:
        return {theirs: getattr(vit, ours) for ours, theirs in self.settings.items()}

    def require_agreement(self, config: Config, vit: ViTSettings) -> None:
        for key, value in self.config_of(vit).items():
            config.require_as_in_weights(key, value, *([[value, value]] if key == "patch_size" else []))

    def to_theirs(self, tensors: Tensors) -> Tensors:
        return renamed(tensors, self.tensors)

    def to_ours(self, tensors: Tensors) -> Tensors:
        return renamed(tensors, {theirs: ours for ours, theirs in self.tensors.items()})


def renamed(tensors: Tensors, parts: dict[str, str]) -> Tensors:
    """`parts` are as in `Layout.tensors`, and are replaced in their order."""

    def new_name(name: str) -> str:
        for old, new in parts.items():
            name = name.replace(old, new)
        return name

    return {new_name(f"^{name}")[1:]: tensor for name, tensor in tensors.items()}


def joined(tensors: Tensors, parts: Sequence[str], whole: str) -> Tensors:
    """Stacks the tensors whose names differ only in `parts`. A set that is incomplete or uneven is left as it is."""
    result = dict(tensors)
    for name in [name for name in tensors if parts[0] in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(other in tensors and tensors[other].shape == tensors[name].shape for other in names):
            result[name.replace(parts[0], whole)] = torch.cat([result.pop(other) for other in names])
    return result


def split(tensors: Tensors, whole: str, parts: Sequence[str]) -> Tensors:
    """The reverse of `joined`."""
    result = dict(tensors)
    for name in [name for name in tensors if whole in name]:
        for part, rows in zip(parts, result.pop(name).chunk(len(parts)), strict=True):
            result[name.replace(whole, part)] = rows
    return result
