"""The backbone under a head: new or from weights, and with those of its parameters free that are to learn."""

import torch
from torch import nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError, summary_of
from fastload.loader.augment.views import sides_of
from fastload.methods import backbones, patches
from fastload.methods.supervised.settings import SupervisedSettings
from fastload.models import lora, outputs
from fastload.models.architecture import Architecture, VectorsAndGrid
from fastload.models.vit import ViT
from fastload.training import modules
from fastload.weights import reader
from fastload.wording import option


def architecture_for(settings: SupervisedSettings) -> Architecture:
    if settings.init:
        named = reader.read_once(settings.init).architecture
    else:
        assert settings.model is not None
        if backbones.is_written_like_weights(settings.model):
            raise UsageError(
                f"{option('model')} names an architecture, which starts from scratch, and {settings.model} names "
                f"weights. To start from those, pass {option('init', settings.model)} in its place."
            )
        is_convnet = settings.model == "convnet"
        named = settings.convnet if is_convnet else backbones.architecture_named(settings.model, "model")
    return named.at_size(settings.crops.largest_size)


def build(settings: SupervisedSettings, pixels: PixelFormat) -> nn.Module:
    weights = reader.read_once(settings.init) if settings.init else None
    backbone = backbones.build(architecture_for(settings), weights, pixels, settings).train()
    if settings.adapt == "head":
        backbone.requires_grad_(False).eval()
    elif settings.adapt == "lora":
        _add_low_rank_terms(backbone, settings)
    return backbone


@torch.no_grad()
def blank_features(backbone: nn.Module, settings: SupervisedSettings, bands: int) -> VectorsAndGrid:
    """Gives the features of a blank image of `crops.size`, and refuses any size of the run that cannot work."""
    crops, multiple, was_training = settings.crops, architecture_for(settings).size_multiple(), backbone.training
    name, fix = settings.model or settings.init, f"Choose another {option('size')} or size_schedule."
    patches.require_whole_patches(str(name), multiple, crops.size, settings)
    backbone.eval()
    for size in [*(crops.resized(size, multiple).size for _, size in settings.size_schedule), crops.size]:
        try:
            features = outputs.features(backbone, torch.zeros(1, bands, *sides_of(size)))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UsageError(f"{name} cannot take {size} px ({summary_of(error)}). {fix}") from None
    backbone.train(was_training)
    return features


def blocks_above(backbone: nn.Module) -> dict[str, int]:
    """Counts the blocks that follow each parameter, by its name. Parameters are defined in the order of their use."""
    blocks = [block for stack in modules.find_stacks(backbone) for block in stack]
    numbers = {parameter: number for number, block in enumerate(blocks, 1) for parameter in block.parameters()}
    passed, above = 0, {}
    for name, parameter in backbone.named_parameters():
        passed = numbers.get(parameter, passed)
        above[name] = len(blocks) - passed
    return above


@torch.no_grad()
def _add_low_rank_terms(backbone: nn.Module, settings: SupervisedSettings) -> None:
    if not isinstance(backbone, ViT):
        raise UsageError(
            f"{option('adapt', 'lora')} is for the ViTs of DINOv2 and DINOv3, and {settings.init} is "
            f"{backbone.settings}. Pass {option('adapt', 'full')} or {option('adapt', 'head')}."
        )
    lora.apply(backbone, settings.lora_rank)
    for name, parameter in backbone.named_parameters():
        if lora.is_low_rank(name):
            parameter.copy_(lora.initial_value(name, parameter.shape, settings.seed))
