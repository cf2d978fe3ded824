"""Checking that a method's schedule stays in range, before a step is taken with it."""

import math
from collections.abc import Callable, Collection, Mapping

from fastload.errors import UsageError
from fastload.training.config.settings import RunSettings
from fastload.training.parallel.topology import Topology
from fastload.wording import counted

_MOST_STEPS_A_RANK = 200_000  # These take about a second. In a still longer run, each step checks its own values too.


def unfinished_stages(settings: RunSettings, total_steps: int) -> list[str]:
    """Stages that were given in steps do not shrink with the run. A short trial may mean that, so it is only named."""
    values = settings.flat()
    return [
        f"{key}_steps is {steps:,}, so this run of {counted(total_steps, 'step')} ends within that stage. Lower it, "
        f"or set {key}, which is a share of the run."
        for key in settings.stage_keys
        if (steps := values.get(f"{key}_steps") or 0) >= total_steps
    ]


def problem_in(values: Mapping[str, float], rates: Collection[str], step: int) -> str | None:
    """`rates` name the learning rates that the parameters' groups use."""
    for name in (*rates, "weight_decay", "momentum"):
        value, highest = values.get(name), 1.0 if name == "momentum" else math.inf
        try:
            if value is not None and math.isfinite(value) and 0 <= value <= highest:
                continue
        except (TypeError, ValueError):  # It is not a number.
            pass
        wanted = "from 0 to 1" if name == "momentum" else "of 0 or more"
        return f"The schedule's {name!r} is {value!r} at step {step + 1:,}, and must be a finite number {wanted}."
    return None


def refusal(problem: str) -> UsageError:
    return UsageError(problem, "Mend the method's `schedule`, or the settings that it uses.")


def require_in_range(
    values_at: Callable[[int], Mapping[str, float]], rates: Collection[str], steps: range, topology: Topology
) -> None:
    """The ranks split the steps among them. All must call this."""
    own = steps[topology.rank :: topology.world_size]
    checked = (*own[:: len(own) // _MOST_STEPS_A_RANK + 1], *own[-1:])
    found = next(((step, problem) for step in checked if (problem := problem_in(values_at(step), rates, step))), None)
    if problems := list(filter(None, topology.gather(found))):
        raise refusal(min(problems)[1])
