"""The lines with which a run introduces itself."""

from collections.abc import Sequence

from fastload.training.feed import Feed, Phase, phase_of
from fastload.training.learner import Learner
from fastload.training.topology import Topology


def overview(
    data: str, learner: Learner, topology: Topology, feed: Feed, phases: Sequence[Phase], first_step: int
) -> list[str]:
    lines = {
        "data": data,
        "model": _model(learner),
        "ranks": _ranks(learner, topology),
        "loader": feed.describe(),
        "work": _work(learner.method.settings.batch_size, phases, first_step),
    }
    if len(phases) > 1:
        lines["sizes"] = ", ".join(f"{phase.recipe.largest_size} px to step {phase.steps.stop:,}" for phase in phases)
    return [f"{name:8} {text}" for name, text in lines.items()]


def _model(learner: Learner) -> str:
    moving, fixed = learner.trained.moving.count, learner.trained.fixed.count
    text = f"{learner.method.describe()}; {(moving + fixed) / 1e6:,.1f} M parameters"
    return f"{text}, of which {moving / 1e6:,.1f} M learn" if fixed > 0.01 * moving else text


def _ranks(learner: Learner, topology: Topology) -> str:
    parts = [
        f"{topology.world_size} = {topology.nodes} node(s) × {topology.ranks_per_node} on {topology.device.type}",
        learner.execution.precision,
        "compiled" if learner.execution.compiled else "eager",
        f"{learner.method.settings.sharding} sharding",
    ]
    if learner.is_local:
        parts.append(f"merging every {learner.sync_every} steps")
    return ", ".join(parts)


def _work(global_batch: int, phases: Sequence[Phase], first_step: int) -> str:
    slots = phase_of(phases, first_step).slots
    text = (
        f"global batch {global_batch:,} in {len(slots)} micro-batch(es) of {len(slots[-1])} a rank; "
        f"{phases[-1].steps.stop:,} steps"
    )
    return f"{text}, resuming after step {first_step:,}" if first_step else text
