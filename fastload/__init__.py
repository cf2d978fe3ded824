"""Fast image loading and multi-node DINOv2 training. The names below are public; all submodules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastload.errors import FastloadError

if TYPE_CHECKING:
    from fastload import ops
    from fastload.api import (
        bench,
        compare,
        convert,
        doctor,
        embed,
        evaluate,
        export,
        inspect,
        predict,
        select,
        show,
        similar,
        train,
    )
    from fastload.beton.reader import Beton
    from fastload.cluster.launcher import launch
    from fastload.data.mixture import Mixture
    from fastload.inference.load_model import load_model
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
    "bench",
    "compare",
    "convert",
    "doctor",
    "embed",
    "evaluate",
    "export",
    "ffcv_order",
    "inspect",
    "launch",
    "load_model",
    "ops",
    "predict",
    "select",
    "show",
    "similar",
    "train",
]

# Names are imported on first use, so that `fastload --help` and converting never wait for torch. The commands are in
# `api`, and the other names are here.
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
    "ffcv_order": "loader.integrations.ffcv",
    "launch": "cluster.launcher",
    "load_model": "inference.load_model",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("fastload.ops")
    if name not in __all__:
        raise AttributeError(f"module 'fastload' has no attribute {name!r}")
    return getattr(import_module(f"fastload.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
