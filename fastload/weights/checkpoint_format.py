"""How a checkpoint describes the backbone among its tensors, so that reading it needs none of the method's code."""

from typing import Any

from torch import nn

from fastload.beton.pixels import PixelFormat
from fastload.errors import FastloadError, UsageError, summary_of
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.views import sides_of
from fastload.models import heads, lora, registry
from fastload.models.vit import ViTSettings
from fastload.runs import report
from fastload.runs.checkpoints import Checkpoint
from fastload.weights import sizes
from fastload.weights.descriptions import RESIZING_KEYS, noted, pixels_in, unusual_resizing
from fastload.weights.weights import Weights

# For every method, these start the stored names of the weights that learn, and of their moving average.
TRAINED, AVERAGED = "student", "teacher"
_BESIDE_THE_ARCHITECTURE = ("role", "prefix", "view", "pixel_format", "head")


def describe(
    backbone: nn.Module, head: heads.Head | None, role: str, prefix: str, view: CenterCrop, pixels: PixelFormat
) -> dict[str, Any] | None:
    """Its tensors are saved as ROLE.PREFIX…. None for a backbone that only the method's own code can build."""
    settings = view.model_dump(mode="json", exclude=set(RESIZING_KEYS)) | unusual_resizing(view)
    common = {"role": role, "prefix": prefix, "view": settings, **noted(pixels.only(view.bands))}
    common |= {"head": heads.entry_for(head)} if head else {}
    architecture = registry.entry_for(backbone, view.largest_size, len(view.mean))
    return architecture and common | architecture


def read(checkpoint: Checkpoint, student: bool = False) -> Weights:
    """With `student`, the weights that learn are taken, also where the run evaluates their average."""
    settings = checkpoint.metadata["settings"]
    description = checkpoint.metadata["backbone"] if checkpoint.metadata["version"] > 1 else _of_version_1(settings)
    if description is None:
        raise FastloadError(
            f"{checkpoint.path} holds a model that only its method, {settings['method']}, can build. Load it in Python "
            "with fastload.load_model(run, method=...)."
        )
    role, prefix = TRAINED if student else description["role"], description["prefix"]
    everything = checkpoint.read_all(f"{role}.")
    tensors = {name.removeprefix(prefix): tensor for name, tensor in everything.items() if name.startswith(prefix)}
    view = CenterCrop(**description["view"])
    entry = {key: value for key, value in description.items() if key not in _BESIDE_THE_ARCHITECTURE}
    architecture = registry.from_entry(entry, checkpoint.path)
    return Weights(
        architecture,
        lora.merged(tensors) if isinstance(architecture, ViTSettings) else tensors,
        sizes.shape_of(*sides_of(view.size)),
        view.resize,
        view.mean,
        view.std,
        pixels_in(description, checkpoint.path),
        unusual_resizing(view),
        head=heads.from_entry(description["head"], checkpoint.path) if "head" in description else None,
        run_settings=settings,
        run_metadata=checkpoint.metadata,
        head_tensors={name: tensor for name, tensor in everything.items() if not name.startswith(prefix)},
        role=role,
        step=checkpoint.step,
        total_steps=_total_steps(checkpoint),
    )


def load_into(model: nn.Module, checkpoint: Checkpoint, role: str) -> None:
    """Fills a method's whole module. A tensor that several layers share is saved only under its first name."""
    saved, own = checkpoint.read_all(f"{role}."), model.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in saved.items() if name in own}
    state = saved | {name: by_identity[id(tensor)] for name, tensor in own.items() if id(tensor) in by_identity}
    try:
        model.load_state_dict(state, assign=any(parameter.is_meta for parameter in model.parameters()))
    except RuntimeError as error:
        reason = summary_of(error)
        raise UsageError(f"The method builds another model than {checkpoint.path} holds ({reason}).") from None


def _total_steps(checkpoint: Checkpoint) -> int | None:
    """Older checkpoints do not record it, but the report in their run's folder has it."""
    known = checkpoint.metadata.get("total_steps") or checkpoint.metadata["settings"].get("steps")
    return known or report.total_steps_of(checkpoint.path.absolute().parent.parent)


def _of_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Describes the backbone in a checkpoint of version 1. Those are all of DINOv2, and have only its settings."""
    model, crops = settings["model"], settings["crops"]
    grid = model["position_grid"] or crops["global_size"] // model["patch_size"]
    view = {
        "size": crops["global_size"],
        "resize": settings["eval"]["resize"],
        "mean": crops["mean"],
        "std": crops["std"],
    }
    return {"role": AVERAGED, "prefix": "backbone.", "view": view, "vit": model | {"position_grid": grid}}
