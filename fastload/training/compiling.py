"""Compiling the step from outside, region by region.

All blocks share one compiled graph, so the time to compile does not grow with the depth. Collectives and FSDP's hooks
stay between the regions, and each region is one graph with fixed shapes.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.compiler.config

from fastload.dinov2.network import Network
from fastload.dinov2.objective import Objective
from fastload.training.optimizer import Optimizer

_OPTIONS: dict[str, Any] = {
    # Every index comes from our own tables, and guards have already checked every shape.
    "assert_indirect_indexing": False,
    "size_asserts": False,
    "combo_kernels": True,  # a block's many small reductions, of its biases' and norms' gradients, share launches
}


def compile_step(networks: Sequence[Network], objective: Objective, optimizer: Optimizer) -> None:
    # The few products in fp32 are meant to be exact.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # Blocks run as student and teacher, as the last or an earlier one, and in the start-up check: 8 graphs in all.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 32)
    for network in networks:
        _compile(network.backbone, "embed")
        for module in filter(None, (*network.backbone.blocks, network.dino_head, network.ibot_head)):
            _compile(module, "forward")
    _compile(objective, "cross_entropies", "koleo", "follow_teacher")
    _compile(optimizer, "squared_norms", "descend")


def _compile(owner: object, *names: str) -> None:
    for name in names:
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False, options=_OPTIONS))
