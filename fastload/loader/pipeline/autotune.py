"""Choosing the number of workers and the prefetch depth by measurement. Pure arithmetic: no clocks, no threads.

All workers share each batch, so thread-seconds per batch ÷ workers is the time that the pool needs for a batch,
whether or not the consumer is waiting. Measured counts bound that time for unmeasured ones: more workers never take
longer, and never do less work in total. The tuner goes to the smallest count that might be fast enough, and measuring
it either confirms it or tightens the bounds.
"""

import math
from dataclasses import dataclass

MOST_WORKERS = 1024
_MOST_STALLED_WORKERS = 64
_MOST_PREFETCH, _PREFETCH_BYTES = 16, 1 << 30
_WINDOW_BATCHES, _WINDOW_S = 6, 0.2
_NEAR_BEST, _NOISE = 1.02, 1.1


@dataclass
class Window:
    """The times of some consecutive batches, summed, in seconds."""

    batches: int = 0
    work_s: float = 0.0  # The workers spent this time on the batches.
    cpu_s: float = 0.0  # This is the part of `work_s` in which they ran on a core.
    read_s: float = 0.0
    consumer_s: float = 0.0  # This is the time between receiving a batch and asking for the next.
    wait_s: float = 0.0
    other_cpu_s: float = 0.0  # This is the CPU time of all other threads: the consumer's, torch's and OpenMP's.
    collate_s: float = 0.0  # This part of `consumer_s` went to the loader's own work in the consumer's thread.

    def add(self, other: "Window") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def elapsed_s(self) -> float:
        return self.consumer_s + self.wait_s

    @property
    def stall_s(self) -> float:
        return max(min(self.read_s, self.work_s - self.cpu_s), 0.0)


class Tuner:
    def __init__(self, cores: float, fixed_workers: int | None, batch_size: int, batch_bytes: int) -> None:
        self.cores = cores
        self.workers = fixed_workers or max(int(cores + 0.25), 1)
        self.reason = "fixed by num_workers" if fixed_workers else f"this rank's share of the cores is {cores:.3g}"
        # This sums the recent windows in which even the best setting did not keep up.
        self.starved: Window | None = None
        self._fixed, self._batch_size = fixed_workers is not None, batch_size
        self._most_prefetch = min(max(_PREFETCH_BYTES // max(batch_bytes, 1), 2), _MOST_PREFETCH)
        self._depth = 2
        self._batch_s: dict[int, float] = {}  # This maps a worker count to its seconds per batch.
        self._consumer_s = self._first_batch_s = 0.0
        self._window = Window()
        self._to_skip = self._votes = self._calm_windows = self._windows_since_change = 0

    @property
    def prefetch(self) -> int:
        """Batches in flight. There are always enough samples in them to occupy every worker."""
        return max(self._depth, 1 + math.ceil(self.workers / self._batch_size))

    def restart(self) -> None:
        """Passes over the next batches.

        The pipeline starts empty, or holds batches of an earlier setting, so their times say nothing.
        """
        self._to_skip = self.prefetch

    def observe(self, batch: Window) -> None:
        if self._to_skip:
            self._to_skip -= 1
            return
        self._window.add(batch)
        if self._window.batches >= _WINDOW_BATCHES and self._window.elapsed_s >= _WINDOW_S and self._window.cpu_s > 0:
            window, self._window = self._window, Window()
            if self._learn(window):
                self._tune_prefetch(window)
                self._tune_workers(window)

    def _learn(self, window: Window) -> bool:
        """False if conditions changed during the window, which then describes neither the old nor the new."""
        measured_s = window.work_s / window.batches / self.workers
        # Very many workers are not always all busy, which flatters them. A batch takes at least the wait for it.
        if window.stall_s > window.cpu_s:
            measured_s = max(measured_s, window.wait_s / window.batches)
        self._consumer_s = _smoothed(self._consumer_s, window.consumer_s / window.batches)
        batch_s = _smoothed(self._batch_s.get(self.workers, measured_s), measured_s)
        if self.workers not in self._batch_s:
            self._first_batch_s = batch_s
        elif not self._windows_since_change:
            self._first_batch_s = self._batch_s[self.workers]
        self._windows_since_change += 1
        self._batch_s[self.workers] = batch_s
        # Storage may also recover with no sign at the present count, so a starved loader looks again now and then.
        if not 0.85 < batch_s / self._first_batch_s < 1.18 or (self.starved and self._windows_since_change % 1000 == 0):
            self._batch_s.clear()
        return bool(self._batch_s)

    def _tune_prefetch(self, window: Window) -> None:
        batch_s = self._batch_s[self.workers]
        # Waking the consumer takes time too, so the queue holds at least 10 ms of work.
        least = min(max(math.ceil(0.01 / max(batch_s, self._consumer_s)), 2), self._most_prefetch)
        uneven = window.wait_s > 0.02 * window.elapsed_s and batch_s < 0.95 * self._consumer_s
        self._calm_windows = 0 if uneven else self._calm_windows + 1
        change = 1 if uneven else -1 if self._calm_windows % 500 == 0 else 0
        self._depth = min(max(self._depth + change, least), self._most_prefetch)

    def _tune_workers(self, window: Window) -> None:
        wanted = self.workers if self._fixed else self._best_count(window)
        waiting = window.wait_s > 0.1 * window.elapsed_s and self._batch_s[self.workers] > self._consumer_s
        if waiting and wanted <= self.workers:
            self.starved = self.starved or Window()
            self.starved.add(window)
        else:
            self.starved = None
        # Growing for a waiting consumer is urgent; any other change must be asked for three times in a row.
        direction = (wanted > self.workers) - (wanted < self.workers)
        self._votes = self._votes + direction if self._votes * direction > 0 else direction
        if abs(self._votes) >= 3 or (direction > 0 and waiting):
            self.restart()
            self.workers, self._votes, self._windows_since_change = wanted, 0, 0

    def _best_count(self, window: Window) -> int:
        free_cores = self.cores - window.other_cpu_s / window.elapsed_s
        on_cores = max(min(int(free_cores + 0.75), int(self.cores + 0.25)), 1)
        # A worker that waits for storage leaves its core to another, so there may be more workers than cores.
        stalled = round(2 * on_cores * window.stall_s / window.cpu_s)
        limit = max(min(on_cores + stalled, _MOST_STALLED_WORKERS), on_cores)
        cpu_s = window.cpu_s / window.batches
        if stalled:
            bounds = {n: max(self._least_batch_s(n), cpu_s / min(n, on_cores)) for n in range(1, limit + 1)}
        else:  # Work divides evenly among cores, so other counts need no measuring.
            self._batch_s = {self.workers: self._batch_s[self.workers]}
            work_s = self._batch_s[self.workers] * self.workers if self.workers <= on_cores else cpu_s
            bounds = {n: work_s / n for n in range(1, limit + 1)}
        best_s = min(bounds.values())
        goal_s = _NEAR_BEST * max(self._consumer_s, best_s)
        fewest = next(count for count, batch_s in bounds.items() if batch_s <= goal_s)
        if self._consumer_s >= best_s:
            self.reason = "the fewest that keep the consumer from waiting"
        elif stalled:
            self.reason = "reads wait for storage, and more workers would not make them faster"
        else:
            self.reason = f"all that this rank's {self.cores:.3g} cores allow, beside its other threads"
        # One spare worker is kept unless it is clearly needless, so that noise cannot flip the count.
        tolerated = fewest + (bounds[fewest] > 0.85 * self._consumer_s)
        if self.workers <= min(tolerated, limit) and bounds[self.workers] <= 1.01 * goal_s:
            return self.workers
        spare = int(bounds[fewest] > 0.95 * self._consumer_s > best_s)
        return min(fewest + spare, limit, 4 * self.workers)

    def _least_batch_s(self, count: int) -> float:
        known = self._batch_s
        # If 1.5 times as many workers gained nothing, storage sets a floor for every count, and all counts near that
        # floor are treated as equal.
        level = [batch_s for batch_s in known.values() if batch_s < _NOISE * min(known.values())]
        has_floor = any(b >= 1.5 * a and _NOISE * known[b] > known[a] for a in known for b in known)
        floor_s = sum(level) / len(level) if has_floor else 0.0
        # The present count has the best measurement, so it stands for all counts that took about the same total work.
        present_work_s, least_work_s = known[self.workers] * self.workers, min(s * n for n, s in known.items())
        ideal_s = max((present_work_s if present_work_s < _NOISE * least_work_s else least_work_s) / count, floor_s)
        if count < min(known):  # With fewer readers, each may wait less for storage.
            ideal_s = floor_s or known[min(known)]
        above, below = (
            min((n for n in known if n >= count), default=0),
            max((n for n in known if n <= count), default=0),
        )
        bound_s = max(known.get(above, 0), known.get(below, 0) * below / count)
        return bound_s if bound_s > _NOISE * ideal_s else ideal_s


def _smoothed(old: float, new: float) -> float:
    """Follows a real change at once, and noise slowly."""
    return old + 0.25 * (new - old) if 0.7 * old < new < 1.4 * old else new
