"""A method's modules are plain. Whatever makes them faster or smaller is applied here, from outside.

Compiling goes region by region. All blocks share one compiled graph, so the time to compile does not grow with the
depth. Collectives and FSDP's hooks stay between the regions, and each region has fixed shapes.
"""

import logging
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.compiler.config
from torch.utils.checkpoint import checkpoint

from fastload.models import pieces, recomputing
from fastload.models.blocks import Block
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.config.settings import Execution
from fastload.training.optim.optimizer import Optimizer

_COMPILER_OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # Guards have already checked every shape.
    "combo_kernels": True,  # A block's many small reductions, of its biases' and norms' gradients, share launches.
    "fallback_random": True,  # Dropout then draws what the eager step does, so that the two can be compared.
}
# Our own code takes every index from its own tables. In other code, one that is out of range must stay an error.
_FOR_OWN_CODE = {"assert_indirect_indexing": False}
# A ViT's block is compiled about 8 times. A convolutional network's is compiled for each width and stride that it has.
_GRAPHS_PER_RECIPE = 64


def apply(method: AdvancedMethod, optimizer: Optimizer) -> None:
    checkpoints = method.settings.compute.activation_checkpointing
    if method.execution.compiled:
        if not checkpoints:
            recomputing.keep_only_products(method.model)
        _compile([*method.regions(), *optimizer.regions()], len(method.recipes()))
    else:
        _tune_eager_vits(method)
    if checkpoints:
        checkpoint_blocks(method)


def without_compiling(execution: Execution) -> AbstractContextManager[None]:
    """Inside, a region that meets new shapes or values runs eagerly.

    Compiling in mid-run would stall every rank for as long as a hang does, and a user's batches may each be different.
    """
    return torch.compiler.set_stance("eager_on_recompile") if execution.compiled else nullcontext()


def checkpoint_blocks(method: AdvancedMethod) -> None:
    """Each block keeps only its input, and runs again in the backward pass (Chen et al., 2016, arXiv 1604.06174)."""
    for stack in method.stacks(method.model):
        for block in stack if len(stack) > 1 else ():
            may_draw = not isinstance(block, Block)  # Our own blocks are handed their random choices.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=may_draw)


def _tune_eager_vits(method: AdvancedMethod) -> None:
    if not method.uses_autocast or method.execution.dtype == torch.float32:  # Slim layers do not cast.
        recomputing.slim_blocks(method.model)
    if method.device.type == "cpu":
        pieces.apply(method.model)
        pieces.apply_for_inference(method.averaged)
        pieces.apply_for_inference(method.frozen)


def _is_not_about_checkpoints(record: logging.LogRecord) -> bool:
    return "context_fn is passed" not in record.getMessage()


def _compile(regions: list[tuple[object, str]], recipes: int) -> None:
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # The few products in fp32 are meant to be exact.
    # torch warns of operations in place inside any selective checkpoint. Ours hold none.
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_not_about_checkpoints)
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _GRAPHS_PER_RECIPE * recipes)
    for owner, name in regions:
        function = getattr(owner, name)
        is_ours = type(owner).__module__.startswith("fastload.")
        options = _COMPILER_OPTIONS | (_FOR_OWN_CODE if is_ours else {})
        compiled = partial(torch.compile, dynamic=False, options=options)
        if isinstance(function, MethodType):  # It stays bound, so that a copy of its module uses its own weights.
            setattr(owner, name, MethodType(compiled(function.__func__), function.__self__))
        else:
            setattr(owner, name, compiled(function))
