"""Downloading a model from Hugging Face: its configurations, and only the weights that its library would load."""

import glob
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from fastload.errors import FastloadError, suggestion
from fastload.models.timm_architecture import import_timm, is_timm_installed
from fastload.weights import files, folders, processors
from fastload.weights.configs import Config

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def repository_for(name: str) -> str | None:
    """The repository that a name stands for, if any. timm's own names, such as resnet18.a1_in1k, stand for some too."""
    if name.endswith(files.SUFFIXES):
        return None
    if "/" in name:
        return name if _NAME.fullmatch(name) else None
    if not is_timm_installed() or not (timm := import_timm(name)).is_model(name):
        return None
    try:
        pretrained = timm.get_pretrained_cfg(name)
    except RuntimeError:  # The architecture has no such tag.
        pretrained = None
    if not (pretrained and pretrained.hf_hub_id):
        architecture = name.partition(".")[0]
        known = timm.list_pretrained(f"{architecture}.*")
        raise FastloadError(f"timm has no weights for {name}. {suggestion(name, known) if known else 'Name another.'}")
    return pretrained.hf_hub_id


def download(repository: str, revision: str | None) -> Path:
    """Returns the folder in the hub's cache. `revision` is a branch, a tag or a commit."""
    folder = _fetch(repository, revision, [folders.CONFIG, folders.ADAPTER_CONFIG, *processors.FILE_NAMES])
    config = Config.read(folder / folders.CONFIG)
    commit = folder.name  # A branch could move between two requests.
    for name in folders.names_of_weights(config) if folders.is_for_a_library(config) else ():
        if not (folder / name).exists():
            _fetch(repository, commit, [name])
        if (folder / name).exists():
            if missing := [shard for shard in folders.shards_in(folder / name) if not (folder / shard).exists()]:
                _fetch(repository, commit, missing)
            break
    return folder


def _fetch(repository: str, revision: str | None, names: Iterable[str]) -> Path:
    """Names that the repository lacks are passed over."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(map(glob.escape, names))))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP library.
        name, reason = "@".join(filter(None, (repository, revision))), str(error).strip().partition("\n")[0]
        raise FastloadError(
            f"{name} is not a path here, and Hugging Face did not give it ({reason}). Check the name, or download the "
            "model elsewhere and name its folder."
        ) from None
