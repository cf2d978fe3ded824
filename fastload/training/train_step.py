"""A method's modules and their optimiser on this rank, and one optimiser step over them."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial, reduce

import torch
from torch import Tensor

from fastload.hardware import allocator
from fastload.training import method_calls, modules
from fastload.training.advanced_method import AdvancedMethod, RankContext
from fastload.training.checks import method_mistakes, schedules
from fastload.training.compilation import regions
from fastload.training.compilation.cuda_graph import StepGraph
from fastload.training.config.settings import Execution
from fastload.training.data.micro_batches import MicroBatch, StepSums
from fastload.training.method import Method
from fastload.training.monitoring.backbone_copy import BackboneCopier
from fastload.training.monitoring.stopwatch import Stopwatch
from fastload.training.optim.optimizer import Optimizer
from fastload.training.parallel.batch_norm import RunningStatistics
from fastload.training.parallel.compression import BYTES_PER_VALUE
from fastload.training.parallel.fsdp import ShardedModule
from fastload.training.parallel.grad_buckets import GradBuckets
from fastload.training.parallel.local_sgd import LocalSgd, MergePlan
from fastload.training.parallel.replica_sum import ReplicaSum, SumAcrossNodes, sum_over_ranks
from fastload.training.parallel.topology import Topology
from fastload.training.parallel.weights_checksum import WeightsChecksum
from fastload.weights.checkpoint_format import AVERAGED, TRAINED


class TrainStep:
    """Its weights are unset until `initialise` or `state_dict.load` fills them."""

    def __init__(self, method: AdvancedMethod, topology: Topology, execution: Execution) -> None:
        self.method = method = copy.copy(method)
        self.topology, self.execution, settings = topology, execution, method.settings
        self.communication = Stopwatch(topology.device)
        self.merges = _merge_plan(method, topology)
        self.is_local = self.merges.period > 1  # Then a step involves only the ranks of this node.
        self.node_share = topology.node_share()  # This node's ranks take this share of each batch.
        self._stepping = topology.of_node() if self.is_local else topology  # These ranks take a step together.

        with method_mistakes.keeping_no_length(method):
            self._built = method_calls.build_model(method)
        shard = partial(ShardedModule, self._built, method, execution.dtype, topology, self.communication)
        self.trained = shard(trains=True)
        self.averaged = shard(trains=False) if method.keeps_average else None
        self.sharded_modules = {TRAINED: self.trained} | ({AVERAGED: self.averaged} if self.averaged else {})
        self.frozen_checksum = self._give_modules_to_method()
        self.backbone = BackboneCopier.find(method, self._built, self.sharded_modules)

        weights, wire = self.trained.moving, settings.compute.wire
        self._summing = summing = SumAcrossNodes(topology, wire, weights.master) if topology.sending_replicas else None
        self.optimizer = Optimizer(weights, method, self._stepping)
        across = None if self.is_local else summing
        messages = (
            topology.link.messages(weights.count * BYTES_PER_VALUE[wire]) if across and topology.link else math.inf
        )
        self._gradients = GradBuckets(weights, ReplicaSum(topology, across), messages)
        overlaps = self.merges.overlap > 0
        self._local_sgd = LocalSgd(weights.master, summing, overlaps) if summing and self.is_local else None
        gathering = [method.model, *([method.averaged] if method.average_has_own_buffers else [])]
        self._running_statistics = RunningStatistics(*gathering)
        self._momentum = 1.0  # This is the product over the steps since the average last moved.
        self._is_in_a_step = False
        # It is called once, before the first step waits for the other nodes. No graph captures that step.
        self.after_first_backward: Callable[[], None] | None = None
        regions.apply(method, self.optimizer)
        self.graph = StepGraph(topology, self.communication) if execution.captured else None

    @property
    def measure_names(self) -> list[str]:
        """Names the values that `step` returns. A method may name its own only during its first step."""
        return [*self.method.measure_names, *(f"grad_norm_{part}" for part in self.optimizer.parts), "skipped"]

    @property
    def own_vectors(self) -> dict[str, Tensor]:
        """What this node has learnt, but has not yet told the others."""
        found = {"unsent": self._summing and self._summing.residual, "ahead": self._local_sgd and self._local_sgd.ahead}
        return {name: vector for name, vector in found.items() if isinstance(vector, Tensor)}

    @property
    def merged_state(self) -> list[Tensor]:
        """What a merge averages besides the weights."""
        return [*self.method.state().values(), *self._running_statistics.tensors]

    @torch.no_grad()
    def initialise(self, given: Callable[[str], Tensor] | None = None) -> WeightsChecksum:
        """Starts from the method's own values, unless others are `given`. The average starts as a copy."""
        checksum = WeightsChecksum()
        for weights in (self.trained.moving, self.trained.fixed):
            for name, rows in weights.layout.views(weights.master).items():
                parameter = self._built.get_parameter(name)
                value = given(name) if given else method_calls.starting_value(self.method, name, parameter)
                rows.copy_(value[weights.own_rows(name) or ...])
                checksum = checksum.plus(value)
        if self.averaged:
            self.averaged.moving.master.copy_(self.trained.moving.master)
            self.averaged.fixed.master.copy_(self.trained.fixed.master)
        self.use_new_weights()
        return checksum

    def use_new_weights(self) -> None:
        """Follows the filling of the master weights. From then on, the values that the method built are not needed."""
        for sharded in self.sharded_modules.values():
            sharded.moving.refresh()
            sharded.fixed.refresh()
        self._built = modules.skeleton(self._built)

    def step(self, batches: Iterator[MicroBatch], count: int, step: int) -> Tensor:
        """Takes `count` micro-batches. Returns the values of `measure_names`, still on the device."""
        return self.update(*self.accumulate_gradients(batches, count), step)

    def accumulate_gradients(self, batches: Iterator[MicroBatch], count: int) -> StepSums:
        """With a graph, the result's gradient is valid only until the next call."""
        if self._local_sgd and self._local_sgd.before_step():
            self.trained.moving.refresh()
        own = self._own_micro_batches(batches, count)
        self._is_in_a_step = True
        with allocator.reusing_pages() if self.topology.device.type == "cpu" else nullcontext():
            return self.graph.run(self._passes, own, count) if self.graph else self._passes(own, count)

    def release_graph(self) -> None:
        """Gives a CUDA graph's memory back, and lets the next step have other shapes. All ranks must call this.

        It must also come before the process groups are closed, since NCCL waits for graphs that hold its collectives.
        """
        if self.graph:
            self.graph.release()

    @torch.no_grad()
    def update(self, gradient: Tensor, statistics: Tensor, squared_norms: Tensor, step: int) -> Tensor:
        values, merge = self.values_at(step), self.merges.is_merge(step + 1)
        if problem := schedules.problem_in(values, self.optimizer.rate_names, step):
            raise schedules.refusal(problem)
        self._is_in_a_step = False
        norms_and_skipped = self.optimizer.step(gradient, squared_norms, values)
        self._after_step(statistics)
        if self.averaged:
            self._momentum *= values["momentum"]
        if merge and self._local_sgd:
            with self.communication.running():
                self._local_sgd.merge(self.merged_state, self.node_share)
        elif self._local_sgd and self.merges.is_early_sending(step + 1):
            self._local_sgd.send(self.node_share)
        if merge and self.averaged:
            self._move_average(self.averaged)
        self.trained.moving.refresh()
        return torch.cat([statistics[: len(self.method.measure_names)], norms_and_skipped])

    def values_at(self, step: int) -> dict[str, float]:
        """The method's schedule, with the usual value for any that it leaves out."""
        return Method.schedule(self.method, step) | self.method.schedule(step)

    def abandon_step(self) -> None:
        """Takes the place of `update`, and undoes what the step's forward passes did to the running statistics."""
        if self._is_in_a_step:
            self._running_statistics.restore()

    def _own_micro_batches(self, batches: Iterator[MicroBatch], count: int) -> Iterator[MicroBatch]:
        for number in range(count):
            batch, micro_step = next(batches)
            if number == 0:
                method_calls.seed_device(self.method, micro_step)
            if self.is_local:
                micro_step = micro_step._replace(share=micro_step.share / self.node_share)
            yield MicroBatch(batch, micro_step)

    def _passes(self, batches: Iterator[MicroBatch], count: int) -> StepSums:
        """A step's forward and backward passes, with their collectives. This is what a CUDA graph holds."""
        parts, own_share = [], 0.0
        self._running_statistics.before_step()
        for left in reversed(range(count)):
            batch, micro_step = next(batches)
            own_share += micro_step.share
            if count > 1 and self.execution.holds_weights:
                for sharded in self.sharded_modules.values():
                    sharded.hold(more_micro_batches=left > 0)
            loss, statistics = method_calls.weighted_loss(self.method, batch, micro_step)
            parts.append(statistics)
            self._gradients.expect_backward(is_last=left == 0)
            # The loss is weighted to be summed over ranks, and FSDP averages over the shards.
            loss.backward(self.optimizer.loss_scale * self.topology.shards)
        if hook := self.after_first_backward:
            self.after_first_backward = None
            hook()
        with self.communication.running():
            gradient = self._gradients.finish()
        return self._summed(gradient, sum(parts[1:], parts[0]), own_share)

    @torch.no_grad()
    def _summed(self, gradient: Tensor, statistics: Tensor, own_share: float) -> StepSums:
        """Sums the statistics, the gradient's squared norms and BatchNorm's values over the ranks, in one collective.

        Replicas hold the same gradient, but their kernels may round its norm differently. Each would then clip by its
        own, and they would drift apart. So all take the mean of their norms.
        """
        squared_norms = self.optimizer.squared_norms(gradient) / self._stepping.replicas
        sums = torch.cat([statistics, squared_norms, *self._running_statistics.weighted(own_share)])
        self._sum_over_ranks(sums)
        statistics, squared_norms, running = sums.tensor_split([len(statistics), len(statistics) + len(squared_norms)])
        self._running_statistics.adopt(running)
        return StepSums(gradient, statistics, squared_norms.float())

    def _after_step(self, statistics: Tensor) -> None:
        """A method that clamps or renormalises weights changes the module's copy, so the masters must follow."""
        method, moving, fixed = self.method, self.trained.moving, self.trained.fixed
        if type(method).after_step is Method.after_step or not method.after_step_changes_weights:
            method.after_step(statistics)
            return
        moving.refresh()
        method.after_step(statistics)
        moving.adopt_changes()
        fixed.adopt_changes()
        method_mistakes.require_same_learners(method, moving, fixed)

    def _move_average(self, averaged: ShardedModule) -> None:
        """The mean teacher of Tarvainen and Valpola (2017, arXiv 1703.01780). Buffers are copied, not averaged."""
        averaged.moving.master.lerp_(self.trained.moving.master, 1 - self._momentum)
        averaged.moving.refresh()
        self._momentum = 1.0
        if self._has_buffers and not self.method.average_has_own_buffers:
            for ours, theirs in zip(averaged.module.buffers(), self.trained.module.buffers(), strict=True):
                ours.copy_(theirs)

    def _give_modules_to_method(self) -> WeightsChecksum:
        """Returns the checksum of the frozen module, taken before it is rounded to the step's precision."""
        method, frozen = self.method, method_calls.build_frozen(self.method)
        checksum = reduce(WeightsChecksum.plus, () if frozen is None else frozen.parameters(), WeightsChecksum())
        model, averaged = self.trained.module, self.averaged.module if self.averaged else None
        device = self.topology.device
        frozen = None if frozen is None else frozen.to(device, self.execution.dtype)
        method.join_rank(RankContext(model, averaged, frozen, device, self.execution, self._sum_over_ranks))
        self._has_buffers = next(method.model.buffers(), None) is not None
        with (
            method_mistakes.leaving_weights_alone(method, list(method.model.parameters())),
            method_mistakes.keeping_no_length(method),
        ):
            method.setup()
        method_mistakes.require_live_state(method)
        return checksum

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._stepping.world_size > 1:
            with self.communication.running():
                sum_over_ranks(tensor, self._stepping)


def _merge_plan(method: AdvancedMethod, topology: Topology) -> MergePlan:
    settings = method.settings
    if topology.nodes == 1:
        return MergePlan()
    warmup_steps = round(settings.sync_warmup * method.lengths[0])
    return MergePlan(settings.sync_every, settings.sync_overlap, warmup_steps, method.total_steps)
