"""Reading and writing one weights file, of safetensors or of torch.save."""

import pickle
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fastload.errors import FastloadError, summary_of
from fastload.files import plain_path
from fastload.models.architecture import Tensors
from fastload.runs.tensor_files import write_safetensors
from fastload.weights import pickles

DESCRIPTION_KEY = "fastload_export"
SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")


class Content(NamedTuple):
    state: Any
    description: str | None = None  # `export` gives a file this.
    skipped: tuple[str, ...] = ()  # These classes and functions were named in the file, and were not loaded.
    is_checkpoint: bool = False  # A run's checkpoint has its own reader, so its tensors are left unread.


def read(path: Path) -> Content:
    with path.open("rb") as file:
        try:
            if file.read(9)[8:] == b"{":
                with plain_path(path) as name, safe_open(name, "pt") as opened:
                    metadata = opened.metadata() or {}
                    if "fastload" in metadata:
                        return Content({}, is_checkpoint=True)
                    return Content(load_file(name), metadata.get(DESCRIPTION_KEY))
            return _unpickled(file)
        except Exception as error:  # A damaged pickle can raise any type of error.
            reason = summary_of(error)
            raise FastloadError(f"{path} is not a whole weights file ({reason}). Download it again.") from None


def write(tensors: Tensors, path: Path, description: str | None = None) -> None:
    """Other libraries ignore the `description`."""
    state = OrderedDict((name, tensor.clone(memory_format=torch.contiguous_format)) for name, tensor in tensors.items())
    notes = {DESCRIPTION_KEY: description} if description else {}
    if path.suffix == ".safetensors":
        write_safetensors(state, path, {"format": "pt", **notes})
        return
    vars(state).update(notes)
    with path.open("wb") as file:
        torch.save(state, file)


def _unpickled(file: BinaryIO) -> Content:
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of pickle protocols that it then refuses.
            state = torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        state, skipped = pickles.load(file)
        return Content(state, skipped=tuple(dict.fromkeys(skipped)))
    return Content(state, getattr(state, DESCRIPTION_KEY, None))
