"""Fast image loading and multi-node DINOv2 training. The names below are public; all submodules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastload.errors import FastloadError

if TYPE_CHECKING:
    from fastload import ops
    from fastload.api import embed, evaluate, export, load_model, show, similar, train
    from fastload.beton.reader import Beton
    from fastload.cluster.launcher import launch
    from fastload.converters.convert import convert
    from fastload.data.mixture import Mixture
    from fastload.loader.augment.recipes import CenterCrop, MultiCrop, Recipe, Supervised, Views
    from fastload.loader.augment.views import View
    from fastload.loader.batch import Batch
    from fastload.loader.integrations.ffcv import ffcv_order
    from fastload.loader.integrations.sampler import RankAwareSampler
    from fastload.loader.loader import Loader
    from fastload.training.method import Method

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Beton",
    "CenterCrop",
    "FastloadError",
    "Loader",
    "Method",
    "Mixture",
    "MultiCrop",
    "RankAwareSampler",
    "Recipe",
    "Supervised",
    "View",
    "Views",
    "convert",
    "embed",
    "evaluate",
    "export",
    "ffcv_order",
    "launch",
    "load_model",
    "ops",
    "show",
    "similar",
    "train",
]

# These are imported on first use, so that `fastload --help` and converting never wait for torch.
_MODULES = {
    "Batch": "loader.batch",
    "Beton": "beton.reader",
    "CenterCrop": "loader.augment.recipes",
    "Loader": "loader.loader",
    "Method": "training.method",
    "Mixture": "data.mixture",
    "MultiCrop": "loader.augment.recipes",
    "RankAwareSampler": "loader.integrations.sampler",
    "Recipe": "loader.augment.recipes",
    "Supervised": "loader.augment.recipes",
    "View": "loader.augment.views",
    "Views": "loader.augment.recipes",
    "convert": "converters.convert",
    "embed": "api",
    "evaluate": "api",
    "export": "api",
    "ffcv_order": "loader.integrations.ffcv",
    "launch": "cluster.launcher",
    "load_model": "api",
    "show": "api",
    "similar": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("fastload.ops")
    if name not in _MODULES:
        raise AttributeError(f"module 'fastload' has no attribute {name!r}")
    return getattr(import_module(f"fastload.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
