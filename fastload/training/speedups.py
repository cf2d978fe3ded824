"""A method's modules are plain. Whatever makes them faster or smaller is applied here, from outside.

Compiling goes region by region. All blocks share one compiled graph, so the time to compile does not grow with the
depth. Collectives and FSDP's hooks stay between the regions, and each region is one graph with fixed shapes.
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.compiler.config
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastload.models import pieces, recomputing
from fastload.models.blocks import Block
from fastload.models.vit import ViT
from fastload.training.method import Method
from fastload.training.optimizer import Optimizer

_COMPILER_OPTIONS: dict[str, Any] = {
    # Every index comes from our own tables, and guards have already checked every shape.
    "assert_indirect_indexing": False,
    "size_asserts": False,
    "combo_kernels": True,  # A block's many small reductions, of its biases' and norms' gradients, share launches.
}
# A block runs in two modules, as the last or an earlier one, and in the start-up check. That makes about 8 graphs.
_GRAPHS_PER_RECIPE = 32


def apply(method: Method, optimizer: Optimizer) -> None:
    if method.execution.compiled:
        _compile([*method.regions(), (optimizer, "squared_norms"), (optimizer, "descend")], len(method.recipes()))
    else:
        _tune_eager_vits(method)
    if method.settings.compute.activation_checkpointing:
        checkpoint_blocks(method)


def checkpoint_blocks(method: Method) -> None:
    """Each block keeps only its input, and runs again in the backward pass (Chen et al., 2016, arXiv 1604.06174)."""
    for stack in method.stacks(method.model):
        for block in stack if len(stack) > 1 else ():
            may_draw = not isinstance(block, Block)  # Our own blocks are handed their random choices.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=may_draw)


def _tune_eager_vits(method: Method) -> None:
    if not method.uses_autocast or method.execution.dtype == torch.float32:  # Slim layers do not cast.
        for vit in _vits_in(method.model):
            recomputing.slim_blocks(vit)
    if method.device.type == "cpu":
        for vit in _vits_in(method.model):
            pieces.apply(vit)
        for vit in _vits_in(method.averaged) + _vits_in(method.frozen):
            pieces.apply_for_inference(vit)


def _vits_in(module: nn.Module | None) -> list[ViT]:
    return [] if module is None else [part for part in module.modules() if isinstance(part, ViT)]


def _compile(regions: list[tuple[object, str]], recipes: int) -> None:
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # The few products in fp32 are meant to be exact.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _GRAPHS_PER_RECIPE * recipes)
    for owner, name in regions:
        compiled = torch.compile(getattr(owner, name), fullgraph=True, dynamic=False, options=_COMPILER_OPTIONS)
        setattr(owner, name, compiled)
