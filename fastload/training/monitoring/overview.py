"""The lines with which a run introduces itself."""

from collections.abc import Callable, Sequence

from fastload.training.budget.time_budget import TimeBudget
from fastload.training.config.settings import RunSettings
from fastload.training.data.feed import Feed, Phase, phase_of
from fastload.training.data.training_data import TrainingData
from fastload.training.parallel.link import Link
from fastload.training.train_step import TrainStep
from fastload.wording import counted


def overview(
    data: TrainingData,
    order: str,
    train_step: TrainStep,
    feed: Feed,
    phases: Sequence[Phase],
    first_step: int,
    budget: TimeBudget | None,
) -> list[str]:
    settings, total = train_step.method.settings, phases[-1].steps.stop
    first_phase = phase_of(phases, budget.position(first_step, total) if budget else first_step)
    length = budget.describe() if budget else counted(total, "step")

    def place_of(step: int) -> str:
        return f"{step / total:.0%} of the run" if budget else f"step {step:,}"

    lines = [
        ("data", f"{data}: {counted(len(data), data.noun.removesuffix('s'))}, {order}"),
        *data.describe(first_phase.recipe, None if budget else total * settings.batch_size),
        ("model", _model(train_step)),
        *([("update", rule)] if (rule := train_step.optimizer.rule.describe()) else []),
        ("ranks", _ranks(train_step, place_of)),
        *([("link", _link(link))] if (link := train_step.topology.link) else []),
        ("loader", feed.loader.describe()),
        ("work", _work(settings, first_phase, length, first_step)),
    ]
    if len(phases) > 1:
        sizes = (f"{phase.recipe.largest_size} px to {place_of(phase.steps.stop)}" for phase in phases)
        lines.append(("sizes", ", ".join(sizes)))
    return [f"{heading:8} {text}" for heading, text in lines]


def _model(train_step: TrainStep) -> str:
    moving, fixed = train_step.trained.moving.count, train_step.trained.fixed.count
    text = f"{train_step.method.describe()}; {(moving + fixed) / 1e6:,.1f} M parameters"
    learning = f"{moving / 1e6:,.1f} M" if moving >= 1e5 else f"{moving:,}"
    return f"{text}, of which {learning} learn" if fixed > 0.01 * moving else text


def _ranks(train_step: TrainStep, place_of: Callable[[int], str]) -> str:
    parts = [
        train_step.topology.describe(),
        train_step.execution.precision,
        "compiled" if train_step.execution.compiled else "eager",
        *(["one CUDA graph"] if train_step.execution.captured else []),
        _sharding(train_step),
    ]
    if train_step.is_local:
        period, overlap, warmup_steps, *_ = train_step.merges
        parts.append(
            f"merging every {counted(period, 'step')}" + (f" from {place_of(warmup_steps)} on" if warmup_steps else "")
        )
        parts += [f"sent {counted(overlap, 'step')} early"] if overlap else []
    if "unsent" in train_step.own_vectors:
        parts.append(f"{train_step.method.settings.compute.wire} between nodes")
    return ", ".join(parts)


def _sharding(train_step: TrainStep) -> str:
    topology, name = train_step.topology, train_step.method.settings.sharding
    if name != "hybrid" or len(set(topology.node_sizes)) == 1:
        return f"{name} sharding"
    return f"hybrid sharding in {counted(topology.shards, 'shard')}, the most that divides every node"


def _link(link: Link) -> str:
    way = "sums go straight from node to node" if link.is_direct else "NCCL's all-reduce"
    return f"{8 * link.bytes_per_s / 1e6:,.0f} Mbit/s, {1000 * link.latency_s:.2f} ms; {way}"


def _work(settings: RunSettings, phase: Phase, length: str, first_step: int) -> str:
    split = f"in {counted(len(phase.slots), 'micro-batch')} of {len(phase.slots[-1])} a rank"
    if settings.compute.balance and len(phase.rank_batches) > 1:
        split = (
            f"= {' + '.join(map(str, phase.rank_batches))} by rank, each in {counted(len(phase.slots), 'micro-batch')}"
        )
    text = f"global batch {settings.batch_size:,} {split}; {length}"
    return f"{text}, resuming after step {first_step:,}" if first_step else text
