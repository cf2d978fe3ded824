"""How long a step may take before it counts as a hang."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastload.cluster.hangs import HangWatch
from fastload.cluster.proof import advice_for

_TIMES_THE_USUAL = 20
_FIRST_STEP_ON_GPUS_S = 1200.0  # it may still compile; on a CPU it can take hours and has no limit
_STEPS_REMEMBERED = 50


class Pace:
    def __init__(self, watch: HangWatch, device: torch.device, least_s: float) -> None:
        self._watch, self._least_s = watch, least_s
        self._first_limit_s = max(_FIRST_STEP_ON_GPUS_S, least_s) if device.type == "cuda" else None
        self._advice = f"{advice_for(device)} If steps may really take this long, raise compute.hang_seconds."
        self._first_s: float | None = None
        self._recent_s: deque[float] = deque(maxlen=_STEPS_REMEMBERED)

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        started = time.monotonic()
        with self._watch.doing(f"step {number:,}", self._limit_s(), self._advice):
            yield
        if self._first_s is None:  # compiling makes it unlike the others, so it only stands in for the second
            self._first_s = time.monotonic() - started
        else:
            self._recent_s.append(time.monotonic() - started)

    def _limit_s(self) -> float | None:
        if self._first_s is None:
            return self._first_limit_s
        # The longest, since a host that runs ahead of its GPU, or a merge, puts several steps' waiting into one.
        usual_s = max(self._recent_s, default=self._first_s)
        return max(self._least_s, _TIMES_THE_USUAL * usual_s)
