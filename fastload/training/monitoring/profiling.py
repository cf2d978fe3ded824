"""--profile: a trace of three steps, on each node's first rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fastload.files import plain_path
from fastload.terminal import say
from fastload.training.parallel.topology import Topology

_WARM_UP_STEPS, _TRACED_STEPS = 3, 3


@contextmanager
def profiling(folder: Path | None, steps: range, topology: Topology) -> Iterator[Callable[[int], None]]:
    """Yields a function that is told the steps done, after each. Without a `folder`, nothing is traced."""
    if folder is None:
        yield lambda _: None
        return
    path = folder / f"profile-rank{topology.rank}.json"
    start = steps.start + min(_WARM_UP_STEPS, len(steps) - 1)
    with ExitStack() as tracing:

        def advance(done: int) -> None:
            if done == start and topology.leads_node:
                profiler = torch.profiler.profile(acc_events=True)
                tracing.callback(say, f"Wrote the profile {path}; Perfetto or chrome://tracing opens it.")
                plain_folder = tracing.enter_context(plain_path(folder))
                tracing.callback(profiler.export_chrome_trace, str(plain_folder / path.name))
                tracing.enter_context(profiler)
            elif done == start + _TRACED_STEPS:
                tracing.close()
                topology.barrier()  # Inside a step, waiting for a large trace would look like a hang.

        advance(steps.start)
        yield advance
