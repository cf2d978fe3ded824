"""The usual rates for weights that go on learning under a head."""

from typing import Any

from fastload.models.vit import ViTSettings
from fastload.weights.weights import Weights

RELEASED = "facebook/dinov2-small"  # A run starts from this model where the user has named none.


def optim_for(weights: Weights, adapt: str, head_lr: float) -> dict[str, Any]:
    """The `optim` settings for adapting with "lora" or "full"."""
    trained_with = (weights.run_settings or {}).get("optim", {}).get("name")
    if adapt == "lora":
        usual = rates("adamw", 3e-4)
    elif isinstance(weights.architecture, ViTSettings) or weights.architecture.has_fixed_size():
        # Strong features need gentle steps (arXiv 2212.06138), and a transformer's more so than a ConvNet's.
        usual = rates("muon", 5e-4, 0.8) if trained_with == "muon" else rates("adamw", 5e-5, 0.8)
    else:
        usual = rates("muon", 5e-3) if trained_with == "muon" else rates("adamw", 5e-4, 0.9)
    return usual | {"head_lr": head_lr, "freeze_backbone": 0.1, "clip_grad": 1.0}


def rates(optimizer: str, peak: float, layerwise_decay: float = 1.0) -> dict[str, Any]:
    return {"name": optimizer, "peak_lr": peak, "layerwise_decay": layerwise_decay, "weight_decay": [0.05, 0.05]}
