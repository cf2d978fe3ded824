"""How long a step may take before it counts as a hang."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fastload.cluster.supervision.collective_check import advice_for
from fastload.cluster.supervision.hangs import HangWatch

_TIMES_THE_USUAL = 20
_FIRST_STEPS_ON_GPUS_S = 1200.0  # They may still compile. On a CPU they can take hours, and have no limit.
_STEPS_REMEMBERED = 50


def first_steps(watch: HangWatch, name: str, device: torch.device, least_s: float) -> AbstractContextManager[None]:
    """Watches steps on a GPU whose usual length is not known yet."""
    return watch.doing(name, max(_FIRST_STEPS_ON_GPUS_S, least_s), advice_for(device))


class StepTimeout:
    def __init__(
        self, watch: HangWatch, device: torch.device, least_s: float, sync_every: int, grace_s: float = 0
    ) -> None:
        """Every step has `grace_s` more, for waiting out an outage of object storage."""
        self._watch, self._least_s, self._sync_every = watch, least_s, sync_every
        self._first_limit_s = max(_FIRST_STEPS_ON_GPUS_S, least_s) if device.type == "cuda" else None
        self._advice = f"{advice_for(device)} If steps may really take this long, raise compute.hang_seconds."
        self._has_started, self._grace_s = False, grace_s
        self._recent_s: deque[float] = deque(maxlen=_STEPS_REMEMBERED + sync_every)

    @contextmanager
    def step(self, number: int, has_new_shapes: bool) -> Iterator[None]:
        if has_new_shapes:  # It may compile again, and the earlier steps say nothing of its length.
            self._has_started = False
            self._recent_s.clear()
        started = time.monotonic()
        limit_s = self._limit_s()
        with self._watch.doing(f"step {number:,}", limit_s and limit_s + self._grace_s, self._advice):
            yield
        if self._has_started:  # Compiling makes the first step unlike the others.
            self._recent_s.append(time.monotonic() - started)
        self._has_started = True

    def _limit_s(self) -> float | None:
        if len(self._recent_s) < self._sync_every:  # The usual length is known only once a merge has been seen.
            return self._first_limit_s
        # The longest counts, since a merge, or a host that runs ahead of its GPU, puts several steps' wait into one.
        return max(self._least_s, _TIMES_THE_USUAL * max(self._recent_s))
