"""Which weights a run started from. A resumed run does not read them again, so other ones must be refused."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.config.settings import RunSettings
from fastload.weights import checkpoint_format, reader
from fastload.weights.weights import Weights
from fastload.wording import option

Origins = dict[str, str | None]  # For each setting that can name weights to start from, their hash or None.


def hash_of(tensors: Mapping[str, Tensor] | None) -> str | None:
    """It does not depend on the file's name or format."""
    if tensors is None:
        return None
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.to(torch.float32).contiguous().numpy(force=True).data)
    return digest.hexdigest()


def continued(given: Origins, settings: RunSettings, checkpoint: Checkpoint) -> Origins:
    """The run's own origins, provided that those given now are the same. The weights may have moved."""
    recorded: Origins = checkpoint.metadata.get("origins", {})
    for key, digest in given.items():
        was, now = checkpoint.metadata["settings"].get(key), getattr(settings, key)
        # A checkpoint from before version 3 has only the name.
        if digest == recorded[key] if key in recorded else now == was:
            continue
        if was == now:
            problem = f"began from {was}, which holds other weights now"
        else:
            before, after = (option(key, name) if name else f"no {option(key)}" for name in (was, now))
            problem = f"began with {before}, and this start has {after}"
        raise UsageError(
            f"{checkpoint.path.parent.parent} holds a run that {problem}.",
            f"To start a new run, name another {option('out')}. To resume this one, leave out {option(key)} and "
            f"{option('config')}.",
        )
    return recorded


def do_without(settings: RunSettings, checkpoint: Checkpoint) -> None:
    """A resumed run needs only the shape of the weights that it began from, and its checkpoint has that too."""
    name = getattr(settings, settings.origin_key) if settings.origin_key else None
    if not name or name in (getattr(settings, key) for key in settings.weight_keys if key != settings.origin_key):
        return  # A student may have begun as its own teacher, whose values are needed.

    def read() -> Weights:
        weights = checkpoint_format.read(checkpoint)
        return weights if checkpoint.metadata.get("keeps_head") else replace(weights, head=None)

    reader.stand_in(name, read)
