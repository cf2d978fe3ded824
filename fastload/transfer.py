"""Copying to a device without making the host wait."""

import torch


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """torch keeps the pinned copy from reuse until the device has read it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
