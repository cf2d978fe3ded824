"""Student, teacher and optimiser, and one optimiser step over them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.dinov2.network import Network, initial_value
from fastload.dinov2.objective import MEASURES, MicroBatch, Objective
from fastload.dinov2.schedule import StepValues
from fastload.dinov2.vit import ViT
from fastload.training import compiling, pieces, recomputing, sharding
from fastload.training.gradients import Gradients
from fastload.training.merging import Merger
from fastload.training.optimizer import Optimizer
from fastload.training.settings import DTYPES, TrainSettings
from fastload.training.stopwatch import Stopwatch
from fastload.training.topology import Topology


class Execution(NamedTuple):
    """How a step is computed: `settings.compute` with nothing left on "auto"."""

    precision: str = "fp32"
    compiled: bool = False
    holds_weights: bool = False  # whether a step's micro-batches share one gathering and one reduction

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def build_network(settings: TrainSettings) -> Network:
    """On the meta device: no rank ever holds the whole model."""
    with torch.device("meta"):
        return Network(settings.backbone, settings.head, settings.ibot_head if settings.separate_ibot_head else None)


class Learner:
    def __init__(self, settings: TrainSettings, topology: Topology, execution: Execution) -> None:
        self._settings, self._topology, self.execution = settings, topology, execution
        self.communication = Stopwatch(topology.device)
        self.sync_every = settings.sync_every if topology.nodes > 1 else 1
        self.is_local = self.sync_every > 1  # then a step involves this node's ranks only
        self._step_group = topology.shard_group if self.is_local else topology.step_group
        self._step_ranks = topology.shards if self.is_local else topology.world_size

        self.student, self.teacher = self._sharded(trains=True), self._sharded(trains=False)
        self.parameter_count = sum(shape.numel() for shape in self.student.whole_shapes.values())
        self.optimizer = Optimizer(self.student, settings.optim, settings.model.depth, execution.precision == "fp16")
        prototypes = settings.head.prototypes, settings.patch_head.prototypes
        self.objective = Objective(settings.loss, prototypes, topology.device, self._sum_over_ranks)
        wire = DTYPES[settings.compute.wire if topology.nodes > 1 else "fp32"]
        self._gradients = Gradients(self.student, None if self.is_local else topology.replica_group, wire)
        self._merger = Merger(self.student.master, topology.replica_group, wire) if self.is_local else None
        self.measures = [*MEASURES, *(f"grad_norm_{part}" for part in self.optimizer.parts), "skipped"]
        self._teacher_momentum = 1.0  # the product over the steps since the teacher last moved

        self._tune_modules()

    @torch.no_grad()
    def initialise(self, given: Callable[[str], Tensor | None] = lambda _: None) -> None:
        """Parameters that are not `given` start at random. The teacher starts as a copy."""
        for name, rows in self.student.layout.views(self.student.master).items():
            value = given(name)
            if value is None:
                value = initial_value(name, self.student.whole_shapes[name], self._settings.model, self._settings.seed)
            rows.copy_(value[self.student.own_rows(name)])
        self.teacher.master.copy_(self.student.master)
        self.student.refresh()
        self.teacher.refresh()

    def step(self, batches: Iterator[MicroBatch], count: int, values: StepValues, merge: bool = True) -> Tensor:
        """Takes `count` micro-batches. Returns the step's `measures`, still on the device."""
        return self.update(*self.accumulate_gradients(batches, count, values.teacher_temperature), values, merge)

    def accumulate_gradients(
        self, batches: Iterator[MicroBatch], count: int, teacher_temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The flat gradient, still times the loss scale, and the statistics. Both are summed over the ranks."""
        networks, parts = (self.student.network, self.teacher.network), []
        for left in reversed(range(count)):
            batch = next(batches)
            batch = batch._replace(share=batch.share * self._topology.world_size / self._step_ranks)
            if count > 1 and self.execution.holds_weights:
                self.student.hold(more_micro_batches=left > 0)
                self.teacher.hold(more_micro_batches=left > 0)
            loss, statistics = self.objective.loss(*networks, batch, teacher_temperature)
            parts.append(statistics)
            self._gradients.expect_backward(is_last=left == 0)
            # The loss is weighted to be summed over ranks, and FSDP averages over the shards.
            loss.backward(self.optimizer.loss_scale * self._topology.shards)
        with self.communication.running():
            gradient = self._gradients.finish()
        total = sum(parts[1:], parts[0])
        self._sum_over_ranks(total)  # losses and centres at once
        return gradient, total

    @torch.no_grad()
    def update(self, gradient: Tensor, statistics: Tensor, values: StepValues, merge: bool = True) -> Tensor:
        if self._merger:
            self._merger.before_step()
        norms_and_skipped = self.optimizer.step(gradient, values)
        self.objective.move_centres(statistics)
        self._teacher_momentum *= values.teacher_momentum
        if merge:
            if self._merger:
                with self.communication.running():
                    self._merger.merge(self.objective.centres)
            self.teacher.master.lerp_(self.student.master, 1 - self._teacher_momentum)
            self.teacher.refresh()
            self._teacher_momentum = 1.0
        self.student.refresh()
        return torch.cat([statistics[: len(MEASURES)], norms_and_skipped])

    @torch.no_grad()
    def whole_state(self) -> Iterator[tuple[str, Tensor]]:
        """One gathered tensor at a time, on the device. A collective."""
        for name, (rows, parameter) in self._state().items():
            yield name, self.student.whole(parameter, rows) if parameter else rows

    @torch.no_grad()
    def load_state(self, read: Callable[[str, slice | None], Tensor]) -> None:
        """`read(name, rows)` gives those rows of a saved tensor, or all of it."""
        scale = self.optimizer.loss_scale.clone()
        for name, (rows, parameter) in self._state().items():
            if rows.numel():
                rows.copy_(read(name, self.student.own_rows(parameter) if parameter else None))
        if self.execution.precision != "fp16" or self.optimizer.loss_scale == 1:  # saved under another precision
            self.optimizer.loss_scale.copy_(scale)
        self.student.refresh()
        self.teacher.refresh()

    @torch.no_grad()
    def teacher_backbone(self) -> ViT:
        """A whole copy, so that evaluation needs no collective for each batch. A collective."""
        with torch.device("meta"):
            backbone = ViT(self._settings.backbone)
        weights = {
            name.removeprefix("backbone."): self.teacher.whole(name, rows.to(self.execution.dtype))
            for name, rows in self.teacher.layout.views(self.teacher.master).items()
            if name.startswith("backbone.")
        }
        backbone.load_state_dict(weights, assign=True)
        return backbone

    def _state(self) -> dict[str, tuple[Tensor, str | None]]:
        """This rank's part of everything that a checkpoint holds, with the parameter that it belongs to."""
        vectors = {
            "student": self.student.master,
            "teacher": self.teacher.master,
            "adam_mean": self.optimizer.mean,
            "adam_square": self.optimizer.square,
        }
        state: dict[str, tuple[Tensor, str | None]] = {
            f"{role}.{name}": (rows, name)
            for role, flat in vectors.items()
            for name, rows in self.student.layout.views(flat).items()
        }
        shared = dict(zip(("centre.cls", "centre.patches"), self.objective.centres, strict=True))
        shared |= {f"optimizer.{n}": getattr(self.optimizer, n) for n in ("updates", "loss_scale", "good_streak")}
        return state | {name: (tensor, None) for name, tensor in shared.items()}

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._step_ranks > 1:
            with self.communication.running():
                dist.all_reduce(tensor, group=self._step_group)

    def _tune_modules(self) -> None:
        """The networks are plain modules. Whatever makes them faster or smaller is applied here."""
        student, teacher = self.student.network, self.teacher.network
        if self.execution.compiled:
            compiling.compile_step([student, teacher], self.objective, self.optimizer)
        else:
            recomputing.slim_blocks(student.backbone)
            if self._topology.device.type == "cpu":
                pieces.apply(student.backbone)
                pieces.apply(teacher.backbone)
                pieces.use_fastest_products(teacher.backbone)
        if self._settings.compute.activation_checkpointing:
            recomputing.checkpoint_blocks(student.backbone)

    def _sharded(self, trains: bool) -> sharding.ShardedNetwork:
        network = build_network(self._settings).requires_grad_(trains)
        return sharding.ShardedNetwork(network, self._topology, self.execution.dtype, self.communication)
