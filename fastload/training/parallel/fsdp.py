"""A method's module, split among ranks by FSDP2."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from fastload.training import modules
from fastload.training.advanced_method import AdvancedMethod
from fastload.training.monitoring.stopwatch import Stopwatch
from fastload.training.parallel.flat_params import FlatParams
from fastload.training.parallel.topology import Topology


class ShardedModule:
    """A copy of a module on this rank's device. Its parameters start unset. With one shard, FSDP is left out.

    The parameters that require a gradient are `moving`, and the others are `fixed`. The fixed ones have no gradient
    and no optimiser state, and never cross a link between replicas.
    """

    def __init__(
        self,
        template: nn.Module,
        method: AdvancedMethod,
        dtype: torch.dtype,
        topology: Topology,
        waiting: Stopwatch,
        *,
        trains: bool,
    ) -> None:
        """An averaged copy is not one that `trains`. The time spent waiting for gathered weights goes to `waiting`."""
        self._topology, self._trains, self._dtype = topology, trains, dtype
        whole_dtype = torch.float32 if method.uses_autocast else self._dtype
        parameters = _ready_first(template, method.stacks(template))
        moving_shapes = {name: parameter.shape for name, parameter in parameters.items() if parameter.requires_grad}
        fixed_shapes = {name: parameter.shape for name, parameter in parameters.items() if name not in moving_shapes}
        self.moving = FlatParams(moving_shapes, topology, self._dtype, whole_dtype)
        self.fixed = FlatParams(fixed_shapes, topology, self._dtype, whole_dtype)

        state = template.state_dict()
        self._saved_buffer_names = [name for name, _ in template.named_buffers() if name in state]
        tensors = {name: buffer.to(topology.device, copy=True) for name, buffer in template.named_buffers()}
        tensors |= self.moving.tensors_for_module() | self.fixed.tensors_for_module()
        self.module = modules.with_tensors(template, tensors)
        if not trains:
            self.module.eval().requires_grad_(False)
        if self.moving.sharded or self.fixed.sharded:
            self._shard(modules.units(method.stacks(self.module)), waiting)
        self.moving.attach(self.module)
        self.fixed.attach(self.module)

    def saved_buffers(self) -> dict[str, Tensor]:
        """Buffers outside the module's state are left out. They are constants that it makes when it is built."""
        return {name: self.module.get_buffer(name) for name in self._saved_buffer_names}

    def hold(self, more_micro_batches: bool) -> None:
        """While more micro-batches follow, weights stay gathered and gradients stay unreduced."""
        if isinstance(self.module, FSDPModule) and self._trains:
            self.module.set_reshard_after_backward(not more_micro_batches)
            self.module.set_requires_gradient_sync(not more_micro_batches)
        elif isinstance(self.module, FSDPModule):
            self.module.set_reshard_after_forward(not more_micro_batches)

    def _shard(self, units: list[list[nn.Module]], waiting: Stopwatch) -> None:
        options: dict[str, Any] = {
            "mesh": DeviceMesh.from_group(self._topology.shard_group, self._topology.device.type),
            "mp_policy": MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "ignored_params": {parameter for parameter in self.module.parameters() if not parameter.is_meta},
            # A module that trains keeps its weights for the backward pass. An averaged one that stayed gathered would
            # miss its next update.
            "reshard_after_forward": not self._trains,
        }
        for unit in [*units, [self.module]]:
            self._allocate(unit)
            fully_shard(unit if len(unit) > 1 else unit[0], **options)
            # These two marks lie on either side of FSDP's own hook, which gathers.
            unit[0].register_forward_pre_hook(waiting.mark, prepend=True)
            unit[0].register_forward_pre_hook(waiting.mark)

    def _allocate(self, unit: Iterable[nn.Module]) -> None:
        """One unit at a time is whole on the device. Swapping keeps each parameter the object that layers share."""
        for parameter in [parameter for module in unit for parameter in module.parameters() if parameter.is_meta]:
            memory = torch.empty_like(parameter, device=self._topology.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(memory, parameter.requires_grad))


def _ready_first(model: nn.Module, stacks: list[list[nn.Module]]) -> dict[str, nn.Parameter]:
    """The parameters, in about the order in which their gradients become ready, which is the reverse of their use."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    blocks = [block for stack in stacks for block in stack]
    backwards = (reversed(list(module.parameters())) for module in (*reversed(blocks), model))
    return {names[parameter]: parameter for parameters in backwards for parameter in parameters}
