"""Calling a method's own code in the conditions that it is promised: seeded, and in the step's precision."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fastload.errors import FastloadError
from fastload.randomness import derive_key
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.data.micro_batches import ReplayedMicroStep
from fastload.training.method import MicroStep


def seed_host(key: int) -> None:
    """Seeds the generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)


def host_random_state() -> bytes:
    """It changes with every draw from one of the generators that `seed_host` seeds."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For a process that is the user's own, whose generators must go on as if nothing had seeded them."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def build_model(method: AdvancedMethod) -> nn.Module:
    """Every rank builds the same one."""
    seed_host(derive_key(method.settings.seed, "build"))
    model, owner = method.build(), f"{type(method).__name__}.build"
    if not isinstance(model, nn.Module):
        raise FastloadError(f"{owner} must return a torch.nn.Module, not {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise FastloadError(f"{name} has no shape yet. Run the model once in {owner}, or give the layer its size.")
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise FastloadError(f"{name} is a {parameter.dtype} parameter. In {owner}, make it float32 or a buffer.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FastloadError(f"The module from {owner} has no parameter that requires a gradient, so nothing can learn.")
    # Pretrained models often come wholly in eval mode. In any other, a layer in eval mode is meant to be.
    return model if model.training else model.train()


def build_frozen(method: AdvancedMethod) -> nn.Module | None:
    seed_host(derive_key(method.settings.seed, "build frozen"))
    frozen = method.build_frozen()
    return None if frozen is None else frozen.eval().requires_grad_(False)


def starting_value(method: AdvancedMethod, name: str, parameter: Tensor) -> Tensor:
    return method.initial_value(name, parameter.shape) if parameter.is_meta else parameter.detach()


def seed_device(method: AdvancedMethod, first: MicroStep) -> None:
    """A GPU's generator is seeded once a step, since a CUDA graph cannot seed it between its micro-batches."""
    if method.device.type == "cuda":
        torch.cuda.manual_seed(_key_of(method, first))


def weighted_loss(method: AdvancedMethod, batch: object, micro_step: MicroStep) -> tuple[Tensor, Tensor]:
    """Dropout and the like draw from the micro-batch's own seed, so a resumed run draws what an unbroken one does."""
    if not isinstance(micro_step, ReplayedMicroStep):
        seed_host(_key_of(method, micro_step))
    casts = method.uses_autocast and method.execution.dtype != torch.float32
    with torch.autocast(method.device.type, method.execution.dtype) if casts else nullcontext():
        return method.weighted_loss(batch, micro_step)


def _key_of(method: AdvancedMethod, micro_step: MicroStep) -> int:
    return derive_key(method.settings.seed, "loss", micro_step.step, micro_step.slots.start)
