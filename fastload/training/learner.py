"""Student, teacher and optimiser, and one optimiser step over them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fastload.dinov2.network import Network, initial_value
from fastload.dinov2.objective import MEASURES, MicroBatch, Objective
from fastload.dinov2.schedule import StepValues
from fastload.dinov2.vit import ViT
from fastload.training import sharding
from fastload.training.gradient_sync import GradientSync
from fastload.training.merging import Merger
from fastload.training.optimizer import Optimizer
from fastload.training.settings import TrainSettings
from fastload.training.sharding import local
from fastload.training.stopwatch import Stopwatch
from fastload.training.topology import Topology


def build_network(settings: TrainSettings) -> Network:
    """On the meta device: no rank ever holds the whole model."""
    with torch.device("meta"):
        return Network(settings.backbone, settings.head, settings.ibot_head if settings.separate_ibot_head else None)


class Learner:
    def __init__(self, settings: TrainSettings, topology: Topology) -> None:
        self._settings, self._topology = settings, topology
        compute, device = settings.compute, topology.device
        self.precision = sharding.precision_for(device) if compute.precision == "auto" else compute.precision
        self.dtype = sharding.DTYPES[self.precision]
        self.communication = Stopwatch(device)
        self.sync_every = settings.sync_every if topology.nodes > 1 else 1
        self.is_local = self.sync_every > 1  # then a step involves this node's ranks only
        self._step_group = topology.shard_group if self.is_local else topology.step_group
        self._step_ranks = topology.shards if self.is_local else topology.world_size
        self.student, self.teacher = self._sharded(trains=True), self._sharded(trains=False)
        # The shards. A module's own attributes are swapped for gathered weights during a step.
        self.student_parameters = dict(self.student.named_parameters())
        self.teacher_parameters = dict(self.teacher.named_parameters())
        self.optimizer = Optimizer(
            self.student_parameters, settings.optim, settings.model.depth, topology, self.precision == "fp16"
        )
        prototypes = settings.head.prototypes, settings.patch_head.prototypes
        self.objective = Objective(settings.loss, prototypes, device, self._sum_over_ranks)
        self._sync, self._merger = None, None
        wire = sharding.DTYPES[compute.wire if topology.nodes > 1 else "fp32"]
        if self.is_local:
            self._merger = Merger(self.student_parameters, topology.replica_group, wire)
        elif topology.replica_group is not None:
            ready_first = dict.fromkeys(p for unit in sharding.units(self.student) for p in unit.parameters())
            self._sync = GradientSync(list(ready_first), topology.replica_group, wire)
        self.measures = [*MEASURES, *(f"grad_norm_{part}" for part in self.optimizer.parts), "skipped"]
        self._teacher_momentum = 1.0  # the product over the steps since the teacher last moved

    @torch.no_grad()
    def initialise(self, given: Callable[[str], Tensor | None] = lambda _: None) -> None:
        """Parameters that are not `given` start at random. The teacher starts as a copy."""
        for name, parameter in self.student_parameters.items():
            value = given(name)
            if value is None:
                value = initial_value(name, parameter.shape, self._settings.model, self._settings.seed)
            local(parameter).copy_(value[sharding.own_rows(len(value), self._topology)])
            local(self.teacher_parameters[name]).copy_(local(parameter))

    def step(self, batches: Iterator[MicroBatch], count: int, values: StepValues, merge: bool = True) -> Tensor:
        """Takes `count` micro-batches. Returns the step's `measures`, still on the device."""
        statistics = self.accumulate_gradients(batches, count, values.teacher_temperature)
        return self.update(statistics, values, merge)

    def accumulate_gradients(self, batches: Iterator[MicroBatch], count: int, teacher_temperature: float) -> Tensor:
        total: Any = 0
        for number in range(1, count + 1):
            batch = next(batches)
            batch = batch._replace(share=batch.share * self._topology.world_size / self._step_ranks)
            loss, statistics = self.objective.loss(self.student, self.teacher, batch, teacher_temperature)
            total = total + statistics
            if number == count and self._sync:
                self._sync.arm()
            # The loss is weighted to be summed over ranks, and FSDP averages over the shards.
            (loss * (self.optimizer.loss_scale * self._topology.shards)).backward()
        if self._sync:
            with self.communication.running():
                self._sync.finish()
        self._sum_over_ranks(total)  # losses and centres at once
        return total

    @torch.no_grad()
    def update(self, statistics: Tensor, values: StepValues, merge: bool = True) -> Tensor:
        if self._merger:
            self._merger.before_step()
        norms, skipped = self.optimizer.step(values)
        self.objective.move_centres(statistics)
        self._teacher_momentum *= values.teacher_momentum
        if merge:
            if self._merger:
                with self.communication.running():
                    self._merger.merge(self.objective.centres)
            sides = [[local(p) for p in side.values()] for side in (self.teacher_parameters, self.student_parameters)]
            get_ema_multi_avg_fn(self._teacher_momentum)(*sides, None)
            self._teacher_momentum = 1.0
        return torch.cat([statistics[: len(MEASURES)], norms, skipped[None]])

    @torch.no_grad()
    def whole_state(self) -> Iterator[tuple[str, Tensor]]:
        """One gathered tensor at a time, on the device. A collective."""
        for name, (rows, shape) in self._state().items():
            yield name, rows if shape is None else sharding.whole(rows, shape, self._topology)

    @torch.no_grad()
    def load_state(self, read: Callable[[str, slice | None], Tensor]) -> None:
        """`read(name, rows)` gives those rows of a saved tensor, or all of it."""
        scale = self.optimizer.loss_scale.clone()
        for name, (rows, shape) in self._state().items():
            own_rows = None if shape is None else sharding.own_rows(shape[0], self._topology)
            if rows.numel():
                rows.copy_(read(name, own_rows))
        if self.precision != "fp16" or self.optimizer.loss_scale == 1:  # saved under another precision
            self.optimizer.loss_scale.copy_(scale)

    @torch.no_grad()
    def teacher_backbone(self) -> ViT:
        """A whole copy, so that evaluation needs no collective for each batch. A collective."""
        with torch.device("meta"):
            backbone = ViT(self._settings.backbone)
        weights = {
            name.removeprefix("backbone."): sharding.whole(local(p).to(self.dtype), p.shape, self._topology)
            for name, p in self.teacher_parameters.items()
            if name.startswith("backbone.")
        }
        backbone.load_state_dict(weights, assign=True)
        return backbone

    def _state(self) -> dict[str, tuple[Tensor, torch.Size | None]]:
        """This rank's part of everything that a checkpoint holds, with the whole shape of what is sharded."""
        state: dict[str, tuple[Tensor, torch.Size | None]] = {}
        for name, parameter in self.student_parameters.items():
            tensors = local(parameter), local(self.teacher_parameters[name]), *self.optimizer.moments[name]
            for role, tensor in zip(("student", "teacher", "adam_mean", "adam_square"), tensors, strict=True):
                state[f"{role}.{name}"] = tensor, parameter.shape
        shared = dict(zip(("centre.cls", "centre.patches"), self.objective.centres, strict=True))
        shared |= {f"optimizer.{n}": getattr(self.optimizer, n) for n in ("updates", "loss_scale", "good_streak")}
        return state | {name: (tensor, None) for name, tensor in shared.items()}

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._step_ranks > 1:
            with self.communication.running():
                dist.all_reduce(tensor, group=self._step_group)

    def _sharded(self, trains: bool) -> Network:
        network = build_network(self._settings).requires_grad_(trains)
        network.backbone.recompute = self._settings.compute.activation_checkpointing
        if self._settings.compute.compile:
            for block in network.backbone.blocks:
                block.compile(dynamic=False)
        sharding.shard(network, self._topology, self.dtype, self.communication, trains=trains)
        nn.Module.to_empty(network, device=self._topology.device)
        return network
