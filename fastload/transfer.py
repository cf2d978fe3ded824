"""Copying to a device without making the host wait."""

import torch

from fastload.errors import FastloadError


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """torch keeps the pinned copy from reuse until the device has read it."""
    if device.type != "cuda":
        return tensor
    if torch.cuda.is_current_stream_capturing():
        raise FastloadError("A CUDA graph would upload the same values at every step. Upload them in `prepare`.")
    return tensor.pin_memory().to(device, non_blocking=True)
