"""Putting DINOv2's settings together. Later ones win: preset, defaults for --init, file, --set, flags."""

from typing import Any

from fastload.errors import UsageError
from fastload.loader.augment.recipes import MultiCrop
from fastload.loader.augment.views import scaled
from fastload.methods import backbones
from fastload.methods.dinov2 import continuing, official, schedule, timm_config
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.models import bands
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions, combined, merged, settings_from
from fastload.weights import layouts
from fastload.weights.weights import Weights
from fastload.wording import counted, option


def resolve_config(options: ConfigOptions) -> Dinov2Settings:
    preset, file = options.preset, _in_our_terms(options)
    own = combined(Dinov2Settings, file, options.changes)
    weights = None
    if own.get("init"):
        heads = own["model"].get("heads") if isinstance(own.get("model"), dict) else None
        weights = continuing.read_backbone(str(own["init"]), heads)
    of_timm = timm_config.named_model(own, weights, file)
    if options.config is None:
        name, preset = _default_preset(options, has_weights=weights is not None)
        options.tell(f"No {option('config')} was given, so using {name}.")
        if not (weights or of_timm) and (options.has_small_images or not options.use_gpus):
            options.tell(f"If the model need not be a ViT, {option('config', 'small-images')} learns far sooner.")
    if weights:
        preset = _suited_to_weights(preset, weights, of_timm, own, options)
    elif of_timm:
        preset = timm_config.suited(preset, of_timm, own)
    settings = _settings(preset, file, own, options)
    if weights:
        _require_same_vit(settings, weights, options)
        options.advise_on_optimizer(settings, weights, own["init"])
        options.mention_other_size(settings.crops.largest_size, weights, own["init"])
        settings = _for_the_bands(settings, weights, own, options)
    if of_timm:
        timm_config.refuse_unused_patch_loss(settings, options)
        _require_exportable(options.with_resolved_crops(settings), options)
    return settings


def _require_same_vit(settings: Dinov2Settings, weights: Weights, options: ConfigOptions) -> None:
    if not isinstance(settings.model, ViTSettings):  # timm says so itself, as it loads them.
        return
    layouts.require_fit(weights.tensors, settings.model.at_size(settings.crops.largest_size), settings.init)
    heads = continuing.shape_of(weights)["heads"]
    if settings.model.heads != heads and not options.saved:  # The tensors' shapes cannot show this.
        raise UsageError(
            f"{settings.init} has {counted(heads, 'head')}, and model.heads is {settings.model.heads}. Leave it out."
        )


def _require_exportable(settings: Dinov2Settings, options: ConfigOptions) -> None:
    """It also shows that the backbone, with our faster layers in it, computes what timm's does."""
    backbone = settings.encoder.build(settings.init, options.pixels(settings).only(settings.crops.bands), settings)
    backbones.require_exportable(backbone, str(settings.encoder), settings.crops)


def _settings(
    preset: dict[str, Any], file: dict[str, Any], own: dict[str, Any], options: ConfigOptions
) -> Dinov2Settings:
    """With --size, the local crops keep their proportion to the global ones, unless --set gives their size too."""
    if options.size and not config_files.has_key(options.changes, "crops.local_size"):
        # Without local crops, their earlier size need not suit the patches.
        trial = settings_from(Dinov2Settings, preset, own, {"crops": {"local_crops": 0}})
        earlier = config_files.given_crop_size(merged(preset, file)) or MultiCrop().largest_size
        local_size = scaled(trial.crops.local_size, trial.crops.largest_size / earlier, trial.encoder.patch_size)
        own = merged(own, {"crops": {"local_size": local_size}})
    return settings_from(Dinov2Settings, preset, own)


def _for_the_bands(
    settings: Dinov2Settings, weights: Weights, own: dict[str, Any], options: ConfigOptions
) -> Dinov2Settings:
    pixels = options.pixels(settings)
    weights.require_trainable_on(pixels, settings.crops.bands, settings.init, options.data)
    if not weights.pixels.adapts_to(pixels):
        return settings
    seen = bands.describe_mix(pixels.only(settings.crops.bands), settings.data.rgb_bands)
    options.tell(f"{settings.init} is for RGB. At first it sees {seen}.")
    if "patch_embed_lr_multiplier" in (own.get("optim") or {}):
        return settings
    # The first layer has the further bands to learn from nothing, so it learns as fast as the last.
    multiplier = settings.optim.layerwise_decay ** -(settings.encoder.depth + 1)
    return settings.changed({"optim.patch_embed_lr_multiplier": multiplier})


def _in_our_terms(options: ConfigOptions) -> dict[str, Any]:
    if not options.config or options.preset or not official.is_official(options.file):
        return options.file
    length_changed = "steps" in options.changes or "minutes" in options.changes
    translated, notes = official.translate(options.file, options.world_size, options.config, length_changed)
    options.tell(*notes)
    return config_files.nested(translated.items())


def _suited_to_weights(
    preset: dict[str, Any],
    weights: Weights,
    of_timm: TimmArchitecture | None,
    own: dict[str, Any],
    options: ConfigOptions,
) -> dict[str, Any]:
    is_named = bool(options.preset)
    values = continuing.defaults(preset, weights, own, is_named)
    values = timm_config.suited(values, of_timm, own) if of_timm else values
    if saved := options.saved:  # The run keeps what it began with, even where these defaults have changed since.
        kept = {} if is_named else {key: saved[key] for key in continuing.KEPT_FROM_A_RUN if key in saved}
        values = merged(values, kept)
        if "momentum" in saved.get("teacher", {}):
            return merged(values, {"teacher": {"momentum": saved["teacher"]["momentum"]}})
    settings = settings_from(Dinov2Settings, values, own)
    momentum = "auto" if settings.minutes else schedule.momentum_for(settings.total_steps(options.samples))
    return merged(values, {"teacher": {"momentum": [momentum, 1.0]}})


def _default_preset(options: ConfigOptions, has_weights: bool) -> tuple[str, dict[str, Any]]:
    if has_weights:
        batch_size = options.fitting_batch(256 if options.use_gpus else 16)
        return "the defaults for continuing from weights", {"epochs": 20, "batch_size": batch_size}
    if not options.use_gpus:
        return "the preset tiny-muon, since there is no GPU", config_files.read_config("tiny-muon")
    if options.has_small_images:
        preset = "small-vit-muon"
    else:
        preset = "vitl16" if options.world_size >= 16 and options.samples >= 10**6 else "vits16"
    values = config_files.read_config(preset)
    values["batch_size"] = options.fitting_batch(Dinov2Settings(**values).batch_size)
    return f"the preset {preset}, for these images and {counted(options.world_size, 'GPU')}", values
