"""What a method's step costs: its own estimate if it has one, or else a measurement on a few samples."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastload.loader.augment.recipes import Recipe
from fastload.training import method_calls, modules
from fastload.training.advanced_method import AdvancedMethod, RankContext, rebind
from fastload.training.checks import method_mistakes
from fastload.training.compilation import regions
from fastload.training.config.settings import Execution, RunSettings
from fastload.training.data.training_data import TrainingData
from fastload.training.method import Cost, MicroStep

_FEW, _MORE = 2, 4  # Two sizes tell what grows with the batch from what does not.
_MARGIN = 1.25
_OUTPUTS_IN_FLIGHT = 8  # A layer and its backward pass hold a few tensors of its output's size that nothing saves.


class Sizes(NamedTuple):
    """Counts of parameters."""

    moving: int
    fixed: int
    frozen: int
    largest_unit: int


class _Pass(NamedTuple):
    flops: float
    bytes: float
    summed_bytes: tuple[int, ...]


class Costs:
    """It holds one unsharded copy of the method's modules, so it should not outlive the choices that need it."""

    def __init__(self, method: AdvancedMethod, data: TrainingData, device: torch.device) -> None:
        self.method, self.data, self._device = method, data, device
        self._model, self._frozen = method_calls.build_model(method), method_calls.build_frozen(method)
        self.called_from_outside: list[str] = []  # A measurement saw the loss call these layers directly.
        self._measured: dict[tuple[Recipe, str], Cost] = {}

    def of_variant(self, settings: RunSettings) -> "Costs":
        return Costs(rebind(self.method, settings), self.data, self._device)

    @cached_property
    def sizes(self) -> Sizes:
        moving = sum(parameter.numel() for parameter in self._model.parameters() if parameter.requires_grad)
        total, units = modules.parameter_count([self._model]), modules.units(self.method.stacks(self._model))
        outside_units = total - sum(map(modules.parameter_count, units))
        frozen = 0 if self._frozen is None else modules.parameter_count([self._frozen])
        return Sizes(moving, total - moving, frozen, max([outside_units, *map(modules.parameter_count, units)]))

    def of(self, recipe: Recipe, execution: Execution) -> Cost:
        if (own := self.method.cost(recipe, execution)) is not None:
            return own
        key = recipe, execution.precision
        if key not in self._measured:
            few, more = (self._run(recipe, Execution(execution.precision), count) for count in (_FEW, _MORE))
            per_sample = max((more.bytes - few.bytes) / (_MORE - _FEW), 1.0)
            fixed = max(few.bytes - _FEW * per_sample, 0.0)
            self._measured[key] = Cost(more.flops / _MORE, _MARGIN * per_sample, fixed, more.summed_bytes)
        return self._measured[key]

    def _run(self, recipe: Recipe, execution: Execution, count: int) -> _Pass:
        summed: list[int] = []
        method = self._runnable(execution, lambda tensor: summed.append(tensor.nbytes))
        method.setup()
        micro_step = MicroStep(0, range(count), count, 1.0)
        batch = method.prepare(self.data.example_batch(recipe, count, self._device, execution.dtype), micro_step)
        saved: dict[int, int] = {}  # The bytes of each storage that the backward pass needs, by its address.
        outputs = [0]

        def note_saved(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def note_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output.nbytes if isinstance(output, Tensor) else 0)

        with nn.modules.module.register_module_forward_hook(note_output), FlopCounterMode(display=False) as counter:
            with (
                torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor),
                method_mistakes.noting_calls_from_outside(method.model) as self.called_from_outside,
            ):
                loss, _ = method_calls.weighted_loss(method, batch, micro_step)
            method_mistakes.require_only_own_parameters(method, loss)
            loss.backward()
        weights = {parameter.untyped_storage().data_ptr() for parameter in method.model.parameters()}
        kept = sum(size for address, size in saved.items() if address not in weights)
        return _Pass(counter.get_total_flops(), kept + _OUTPUTS_IN_FLIGHT * max(outputs), tuple(summed))

    def _runnable(self, execution: Execution, sum_over_ranks: Callable[[Tensor], object]) -> AdvancedMethod:
        """The method with whole modules on the device, in the precisions that a training step would give them."""
        method = copy.copy(self.method)
        dtype = torch.float32 if method.uses_autocast else execution.dtype
        model, averaged = self._on_device(self._model, dtype), self._on_device(self._model, dtype)
        averaged.eval().requires_grad_(False)
        frozen = None if self._frozen is None else self._on_device(self._frozen, execution.dtype).to(execution.dtype)
        method.join_rank(RankContext(model, averaged, frozen, self._device, execution, sum_over_ranks))
        if method.settings.compute.activation_checkpointing:
            regions.checkpoint_blocks(method)
        return method

    def _on_device(self, module: nn.Module, dtype: torch.dtype) -> nn.Module:
        tensors = {name: buffer.to(self._device, copy=True) for name, buffer in module.named_buffers()}
        for name, parameter in module.named_parameters():
            tensors[name] = method_calls.starting_value(self.method, name, parameter).to(self._device, dtype)
        return modules.with_tensors(module, tensors)
