"""The part of a method's modules that is evaluated and exported."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import nn

from fastload.errors import FastloadError
from fastload.models.heads import Predictor
from fastload.training import modules
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.parallel.fsdp import ShardedModule
from fastload.weights import checkpoint_format


class BackboneCopier:
    def __init__(self, method: AdvancedMethod, built: nn.Module, owner: ShardedModule, role: str, path: str) -> None:
        """`path` leads to the backbone, in `owner` and in the plain module `built` that it was made from."""
        self._owner, self._dtype, self._prefix = owner, method.execution.dtype, f"{path}." if path else ""
        backbone = built.get_submodule(path)
        self._skeleton = modules.skeleton(backbone)
        self._predictor = modules.skeleton(built) if isinstance(built, Predictor) else None
        self.head = self._predictor.head_settings if self._predictor else None
        # Checkpoints carry this, so that `eval` and `export` need none of the method's code.
        self.description = checkpoint_format.describe(
            backbone, self.head, role, self._prefix, method.evaluation_view(), method.pixel_format
        )

    @classmethod
    def find(cls, method: AdvancedMethod, built: nn.Module, owners: Mapping[str, ShardedModule]) -> Self | None:
        if (backbone := method.backbone()) is None:
            return None
        for role, owner in owners.items():
            for path, module in owner.module.named_modules():
                if module is backbone:
                    return cls(method, built, owner, role, path)
        raise FastloadError(f"{type(method).__name__}.backbone must return self.model, self.averaged or a submodule.")

    def whole_copy(self) -> nn.Module:
        """Gathers an unsharded copy, with which evaluation needs no collective for each batch.

        All ranks must call it together.
        """
        return self._filled(self._skeleton, self._prefix)

    def whole_predictor(self) -> Predictor:
        """The same with the head on top, for a model that has a `head`."""
        assert self._predictor is not None
        return self._filled(self._predictor, "")

    @torch.no_grad()
    def _filled(self, skeleton: modules.AnyModule, prefix: str) -> modules.AnyModule:
        tensors = {name: buffer.clone() for name, buffer in self._owner.module.named_buffers()}
        for weights in (self._owner.moving, self._owner.fixed):
            for name, rows in weights.layout.views(weights.master).items():
                if name.startswith(prefix):
                    tensors[name] = weights.whole(name, rows.to(self._dtype))
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        return modules.with_tensors(skeleton, own).to(self._dtype).eval()
