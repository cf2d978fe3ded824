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
from fastload.loader.augment.recipes import CenterCrop
from fastload.methods import registry
from fastload.models import outputs
from fastload.training import method_calls
from fastload.training.advanced_method import RunContext, bind
from fastload.training.method import Method
from fastload.weights import checkpoint_format, descriptions, reader
from fastload.weights.weights import Weights
from fastload.wording import counted


class Encoder(nn.Module):
    """From normalised images, (batch, bands, height, width), to one vector each. `recipe` makes such images."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__()
        self.backbone = weights.build(device).requires_grad_(True)
        self.pixels, self._without_tensors = weights.pixels, replace(weights, tensors={}, head_tensors={})
        self.eval()

    @cached_property
    def recipe(self) -> CenterCrop:
        """It is made only when asked for, so that a model with another kind of preprocessing still loads."""
        return self._without_tensors.view()

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1] != len(self.pixels.bands):
            raise UsageError(
                f"The model takes {self.pixels}, and got images of {counted(images.shape[1], 'band')}, "
                f"{tuple(images.shape)}. Give it data of its own format."
            )
        return outputs.vectors(self.backbone, images)


@checked
def load_model(
    model: AnyPath,
    *,
    device: str | int | torch.device = "cpu",
    student: bool = False,
    heads: int | None = None,
    method: str | Method | type[Method] | None = None,
) -> nn.Module:
    """A module in eval mode that maps images to one vector each. Its `recipe` is the view that it expects.

    Args:
        model: Anything that `evaluate` reads.
        device: Where the module is put.
        student: Take a run's student, the weights that learn, in place of their moving average.
        heads: The number of attention heads, for a file that does not say.
        method: For a run of your own method: return the whole module that it builds, with the run's weights.
    """
    if torch.device(device).type == "cuda":
        gpus, problem = usable_gpus()
        if not gpus:
            raise FastloadError(*(problem or "torch sees no GPU.").splitlines(), 'To use the CPU, pass device="cpu".')
    if method is not None:
        return _load_whole_module(Path(model), registry.given_method(method), student).to(device)
    return Encoder(reader.read_named(os.fspath(model), student=student, heads=heads), torch.device(device))


def _load_whole_module(run: Path, method: Method, student: bool) -> nn.Module:
    checkpoint = reader.find_checkpoint(run)
    settings = method.Settings(**checkpoint.metadata["settings"])
    classes, pixels = checkpoint.metadata.get("classes", ()), descriptions.pixels_in(checkpoint.metadata, run)
    with method_calls.keeping_random_state():
        module = method_calls.build_model(bind(method, RunContext(settings, checkpoint.step, classes, pixels)))
    role = checkpoint_format.AVERAGED if method.keeps_average and not student else checkpoint_format.TRAINED
    checkpoint_format.load_into(module, checkpoint, role)
    return module.eval()
