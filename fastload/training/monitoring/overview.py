"""The lines with which a run introduces itself."""

from collections.abc import Iterator, Sequence

from fastload.data.data_set import DataSet
from fastload.loader.augment import resolving
from fastload.loader.io.image_set import ImageSet
from fastload.training.config.settings import RunSettings
from fastload.training.data.feed import Feed, Phase, phase_of
from fastload.training.data.samples import Samples, noun_for
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

_MOST_LISTED_SOURCES = 10


def overview(
    samples: Samples,
    order: str,
    train_step: TrainStep,
    topology: Topology,
    feed: Feed,
    phases: Sequence[Phase],
    first_step: int,
) -> list[str]:
    data = samples.data if isinstance(samples, ImageSet) else samples
    lines = {
        "data": f"{data}: {len(samples):,} {noun_for(samples)}, {order}",
        "pixels": _pixels(samples, phase_of(phases, first_step)),
        "model": _model(train_step),
        "ranks": _ranks(train_step, topology),
        "loader": feed.describe(),
        "work": _work(train_step.method.settings, phases, first_step),
    }
    if len(phases) > 1:
        lines["sizes"] = ", ".join(f"{phase.recipe.largest_size} px to step {phase.steps.stop:,}" for phase in phases)
    first, *others = (f"{name:8} {text}" for name, text in lines.items() if text)
    drawn = phases[-1].steps.stop * train_step.method.settings.batch_size
    return [first, *(_sources(data, drawn) if isinstance(data, DataSet) else ()), *others]


def _sources(data: DataSet, drawn: int) -> Iterator[str]:
    """How much of each source a run of `drawn` samples sees."""
    if len(data.sources) == 1 or (not data.weights and len(data.sources) > _MOST_LISTED_SOURCES):
        return
    for source, passes in zip(data.sources, data.passes_per_epoch, strict=True):
        yield (
            f"{'':8} {source.path}: {len(source):,} images, {passes * len(source) / len(data):.1%} of each batch, each "
            f"seen {passes:,.2f}× an epoch and {passes * drawn / len(data):,.2f}× in the run"
        )


def _pixels(samples: Samples, phase: Phase) -> str | None:
    if not isinstance(samples, ImageSet):
        return None
    return resolving.describe(resolving.suited(phase.recipe, samples.pixels), samples.pixels)


def _model(train_step: TrainStep) -> str:
    moving, fixed = train_step.trained.moving.count, train_step.trained.fixed.count
    text = f"{train_step.method.describe()}; {(moving + fixed) / 1e6:,.1f} M parameters"
    return f"{text}, of which {moving / 1e6:,.1f} M learn" if fixed > 0.01 * moving else text


def _ranks(train_step: TrainStep, topology: Topology) -> str:
    parts = [
        f"{topology.world_size} = {topology.nodes} node(s) × {topology.ranks_per_node} on {topology.device.type}",
        train_step.execution.precision,
        "compiled" if train_step.execution.compiled else "eager",
        *(["one CUDA graph"] if train_step.execution.captured else []),
        f"{train_step.method.settings.sharding} sharding",
    ]
    if train_step.is_local:
        period, overlap, warmup_steps, _ = train_step.merges
        parts.append(f"merging every {period} steps" + (f" from step {warmup_steps:,} on" if warmup_steps else ""))
        parts += [f"sent {overlap} step(s) early"] if overlap else []
    if "unsent" in train_step.own_vectors:
        parts.append(f"{train_step.method.settings.compute.wire} between nodes")
    return ", ".join(parts)


def _work(settings: RunSettings, phases: Sequence[Phase], first_step: int) -> str:
    phase = phase_of(phases, first_step)
    split = f"in {len(phase.slots)} micro-batch(es) of {len(phase.slots[-1])} a rank"
    if settings.compute.balance and len(phase.shares) > 1:
        split = f"= {' + '.join(map(str, phase.shares))} by rank, each in {len(phase.slots)} micro-batch(es)"
    text = f"global batch {settings.batch_size:,} {split}; {phases[-1].steps.stop:,} steps"
    return f"{text}, resuming after step {first_step:,}" if first_step else text
