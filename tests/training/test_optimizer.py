import torch

from fastload.methods.dinov2.network import group_of
from fastload.training.config.settings import Execution
from tests.training.learners import from_set, started_learner

VALUES = {"lr": 0.1, "backbone_lr": 0.05, "last_layer_lr": 0.02, "weight_decay": 0.5}


def test_loss_scaling_skips_an_overflow_and_otherwise_is_torchs_adamw():
    settings = from_set("optim.layerwise_decay=0.7", "optim.patch_embed_lr_multiplier=0.2")
    train_step = started_learner(settings, Execution("fp16"))
    layout, optimizer = train_step.trained.moving.layout, train_step.optimizer
    ours = layout.views(train_step.trained.moving.master)
    theirs, groups = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in ours.items()}, []
    for name, parameter in theirs.items():
        kind = group_of(name, 2, 0.7, 0.2)
        rate = 0.02 if "last_layer" in name else 0.05 if kind.part == "backbone" else 0.1
        groups.append({"params": [parameter], "lr": rate * kind.lr_multiplier, "weight_decay": 0.5 * kind.decays})
    oracle = torch.optim.AdamW(groups)
    torch.manual_seed(0)
    for size in (1.0, torch.inf, 1e-3, 1e25):  # clipped; not finite; not clipped; finite, but not its square
        flat = torch.zeros(layout.size)
        for name, part in layout.views(flat).items():
            theirs[name].grad = part.normal_().mul_(size).clone()
        scaled = flat * optimizer.loss_scale
        *_, skipped = optimizer.step(scaled, optimizer.squared_norms(scaled), VALUES)
        assert skipped == (size > 1)
        if not skipped:
            for part in ("backbone", "dino_head"):
                torch.nn.utils.clip_grad_norm_([p for name, p in theirs.items() if name.startswith(part)], 3.0)
            oracle.step()
        torch.testing.assert_close(ours, {name: parameter.detach() for name, parameter in theirs.items()})
    assert optimizer.loss_scale == 16_384
