import torch

from fastload.dinov2.schedule import OptimSettings, StepValues
from fastload.training.optimizer import Optimizer
from fastload.training.topology import Topology

VALUES = StepValues(0.1, 0.1, 0.1, 0.5, 0.9, 0.04)


def test_loss_scaling_skips_an_overflow_and_otherwise_is_torchs_adamw():
    ours, theirs = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(3))
    optimizer = Optimizer({"dino_head.mlp.0.weight": ours}, OptimSettings(), 1, Topology(torch.device("cpu")), True)
    oracle = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.5)
    for gradient in torch.tensor([[1, 2, 30], [torch.inf, 0, 0], [0.1, -1, 0]]):
        ours.grad = gradient * optimizer.loss_scale
        _, skipped = optimizer.step(VALUES)
        assert skipped == gradient.isinf().any()
        if not skipped:
            theirs.grad = gradient.clone()
            torch.nn.utils.clip_grad_norm_([theirs], 3.0)
            oracle.step()
        torch.testing.assert_close(ours, theirs)
    assert optimizer.loss_scale == 32_768
