"""`load_model`: a trained model as a module in the user's own program."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.arguments import AnyPath, checked
from fastload.errors import FastloadError, UsageError
from fastload.hardware.torch_build import usable_gpus
from fastload.inference.model_recipe import ModelRecipe
from fastload.methods import registry
from fastload.models import outputs
from fastload.models.heads import ClassHead
from fastload.training import method_calls
from fastload.training.advanced_method import RunContext, bind
from fastload.training.method import Method
from fastload.weights import checkpoint_format, descriptions, reader
from fastload.weights.weights import Weights
from fastload.wording import counted


class Model(nn.Module):
    """From normalised images, (batch, bands, height, width), to logits, or without a head to one vector each."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        predictor = weights.build_predictor(device) if weights.head else None
        self.backbone = predictor.backbone if predictor else weights.build(device)
        self.head = predictor.head if predictor else None
        self.classes = list(weights.head.classes) if weights.head else []
        self.is_multi_label = isinstance(weights.head, ClassHead) and weights.head.is_multi_label
        self.pixels, self._without_tensors = weights.pixels, replace(weights, tensors={}, head_tensors={})
        self.requires_grad_(True).eval()

    @cached_property
    def recipe(self) -> ModelRecipe:
        """It is made only when asked for, so that a model with another kind of preprocessing still loads."""
        return ModelRecipe.of(self._without_tensors.view(), self.pixels)

    def forward(self, images: Tensor) -> Tensor:
        if (kind := self._without_tensors.head) is None or self.head is None:
            return self.vectors(images)
        return kind.logits(self.backbone, self.head, self._checked(images))

    def vectors(self, images: Tensor) -> Tensor:
        """The backbone's vectors, also where it has a head."""
        return outputs.vectors(self.backbone, self._checked(images))

    def _checked(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise UsageError(
                f"The model takes a batch of (images, bands, height, width), and got {tuple(images.shape)}. For one "
                "image, pass model.recipe(image)[None]."
            )
        if images.shape[1] != len(self.pixels.bands):
            raise UsageError(
                f"The model takes {self.pixels}, and got images of {counted(images.shape[1], 'band')}, "
                f"{tuple(images.shape)}. Give it data of its own format."
            )
        return images


@checked
def load_model(
    model: AnyPath,
    *,
    device: str | int | torch.device = "cpu",
    student: bool = False,
    size: int | str | tuple[int, int] | None = None,
    whole: bool = False,
    heads: int | None = None,
    method: str | Method | type[Method] | None = None,
) -> nn.Module:
    """A module in eval mode that maps a batch of images to logits, or without a head to one vector each.

    Its `classes` name the logits, and `vectors(images)` always gives the vectors. Its `recipe` is the view that it
    expects: give that to a Loader, or call it on one image.

    Args:
        model: Anything that `evaluate` reads.
        device: Where the module is put.
        student: Take a run's student, the weights that learn, in place of their moving average.
        size: The recipe's size, such as 224 or (224, 448). By default it is the model's own.
        whole: Let the recipe stretch all of each image to that size, in place of cropping its centre.
        heads: The number of attention heads, for a file that does not say.
        method: For a run of your own method: return the whole module that it builds, with the run's weights.
    """
    if torch.device(device).type == "cuda":
        gpus, problem = usable_gpus()
        if not gpus:
            raise FastloadError(*(problem or "torch sees no GPU.").splitlines(), 'To use the CPU, pass device="cpu".')
    if method is not None:
        if size is not None or whole:
            raise UsageError("With `method`, the module is your own and has no recipe. Leave out `size` and `whole`.")
        return _load_whole_module(Path(model), registry.given_method(method), student).to(device)
    weights = reader.read_named(os.fspath(model), student=student, heads=heads, size=size, whole=whole)
    return Model(weights, torch.device(device))


def _load_whole_module(run: Path, method: Method, student: bool) -> nn.Module:
    checkpoint = reader.find_checkpoint(run)
    settings = method.Settings(**checkpoint.metadata["settings"])
    classes, pixels = checkpoint.metadata.get("classes", ()), descriptions.pixels_in(checkpoint.metadata, run)
    with method_calls.keeping_random_state():
        module = method_calls.build_model(bind(method, RunContext(settings, checkpoint.step, classes, pixels)))
    role = checkpoint_format.AVERAGED if method.keeps_average and not student else checkpoint_format.TRAINED
    checkpoint_format.load_into(module, checkpoint, role)
    return module.eval()
