"""From a run's settings to its encoder."""

import re
from functools import lru_cache
from typing import Any

from fastload.errors import UsageError, suggestion
from fastload.methods import backbones
from fastload.methods.dinov2.encoders.encoder import Encoder
from fastload.methods.dinov2.encoders.own_vit import OwnViT
from fastload.methods.dinov2.encoders.timm_convnet import TimmConvNeXt, TimmResNet
from fastload.methods.dinov2.encoders.timm_encoder import SET_BY_THE_RUN, TimmEncoder, refusal, skeleton_of
from fastload.methods.dinov2.encoders.timm_vit import TimmViT
from fastload.models import registry
from fastload.models.timm_architecture import TimmArchitecture, import_timm
from fastload.models.vit import ViTSettings
from fastload.weights.timm_format import FACTORY_ARGUMENTS
from fastload.wording import option

# These are timm's classes by their names. A subclass may have a forward pass of its own, so none counts.
_FAMILIES: dict[str, type[TimmEncoder]] = {
    "VisionTransformer": TimmViT,
    "ResNet": TimmResNet,
    "ConvNeXt": TimmConvNeXt,
}
DROPOUT = re.compile(r"(\w+_)?drop(_block)?_rate")


def encoder_for(model: ViTSettings | str, arguments: dict[str, Any], size: int, bands: int) -> Encoder:
    """`model` and `arguments` are the settings `model` and `timm`, and `size` is the global crops' longer side."""
    if isinstance(model, ViTSettings):
        return OwnViT(model.at_size(size), bands)
    architecture = TimmArchitecture(name=model, arguments=arguments | {"num_classes": 0})
    return _timm_encoder(architecture.at_size(size).for_bands(bands).model_dump_json())


@lru_cache(maxsize=16)  # Every step asks for it.
def _timm_encoder(as_json: str) -> Encoder:
    architecture = TimmArchitecture.model_validate_json(as_json)
    family = type(skeleton_of(architecture)).__name__
    if family not in _FAMILIES:
        ours = f", but {option('config', 'vits16-rotary')} trains DINOv3's architecture" * (
            "dinov3" in architecture.name
        )
        raise refusal(architecture, f"it is of the class {family}{ours}")
    return _FAMILIES[family](architecture)


def require_timm_model(name: str, arguments: dict[str, Any]) -> None:
    """It comes before anything is built, since timm takes some names and arguments for places to load from."""
    if name in registry.names():
        raise refusal(name, "it is one of fastload's other backbones")
    if name in backbones.own_names():
        raise UsageError(f"{name} is a preset. Pass {option('config', name)} in place of {option('model')}.")
    if backbones.is_written_like_weights(name):
        raise UsageError(
            f"{option('model')} names an architecture, which starts from scratch, and {name} names weights. To start "
            f"from those, pass {option('init', name)} in its place."
        )
    known = import_timm(f"The model {name}").list_models()
    if name not in known:
        hint = suggestion(name, known)
        raise UsageError(f"timm has no model {name}. {hint if hint.startswith('Did') else 'See timm.list_models().'}")
    for key, value in arguments.items():
        if key in SET_BY_THE_RUN or FACTORY_ARGUMENTS.fullmatch(key):
            raise UsageError(f"timm.{key} is not for the settings to choose. Leave it out.")
        if DROPOUT.fullmatch(key):
            raise UsageError(f"DINOv2's method has no dropout. Leave timm.{key} out, or set timm.drop_path_rate.")
        if key == "drop_path_rate" and not (type(value) in (int, float) and 0 <= value < 1):
            raise UsageError(f"timm.drop_path_rate must be at least 0 and below 1, not {value!r}.")
