"""Looking into a method's modules, and copying them, without knowing what they are."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)

# Each unit costs the host a few milliseconds a step, and small messages use a link badly, so small blocks share one.
_ENOUGH_PARAMETERS, _FEWEST_UNITS_PER_STACK = 10_000_000, 2


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tensor that several layers share appears once, under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def with_tensors(module: AnyModule, tensors: Mapping[str, Tensor]) -> AnyModule:
    """A copy of the module that holds these tensors in place of its own. Layers that shared a tensor still do."""
    replacements = {}
    for name, old in named_tensors(module).items():
        new = tensors[name].detach()
        replacements[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    return copy.deepcopy(module, replacements)


def skeleton(module: AnyModule) -> AnyModule:
    """A copy that takes no memory."""
    return with_tensors(module, {name: torch.empty_like(t, device="meta") for name, t in named_tensors(module).items()})


def parameter_count(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def find_stacks(model: nn.Module) -> list[list[nn.Module]]:
    """The outermost lists of blocks of one type, except those that share a parameter with another layer."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_block(module: nn.Module) -> bool:
        is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        counts = {uses[id(parameter)] for parameter in module.parameters()}
        return is_called and any(True for _ in module.children()) and counts == {1}

    def search(module: nn.Module) -> Iterator[list[nn.Module]]:
        children = list(module.children())
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
        if is_list and len(set(map(type, children))) == 1 and all(map(is_block, children)):
            yield children
        else:
            for child in children:
                yield from search(child)

    return list(search(model))


def units(stacks: list[list[nn.Module]]) -> list[list[nn.Module]]:
    """The blocks whose weights are gathered at once. What lies in no stack is gathered with the whole module."""
    found = []
    for blocks in stacks:
        enough = math.ceil(_ENOUGH_PARAMETERS / parameter_count(blocks[:1]))
        size = min(enough, math.ceil(len(blocks) / _FEWEST_UNITS_PER_STACK))
        found += [blocks[start : start + size] for start in range(0, len(blocks), size)]
    return found
