"""Ending a job whose ranks are alive but stuck, as they are when NCCL hangs. Heartbeats go on through that.

A rank's main thread says what it is doing and how long that may take. Once something lasts, a second thread posts to
the job's store where the main thread is. The first rank to overrun its limit reads all posts and names them.
"""

import json
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fastload.cluster import rank
from fastload.cluster.store import without_name_lookup_warning
from fastload.terminal import format_duration

NCCL_ADVICE = (
    "The usual causes are peer-to-peer access (ACS or the IOMMU) and InfiniBand. Run `fastload doctor` on the same "
    "nodes; NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 tells which it is, and NCCL_DEBUG=INFO shows NCCL's view."
)
GLOO_ADVICE = "Check that the firewall allows all TCP between the nodes, and run `fastload doctor` on them."

_TICK_S, _POST_AFTER_S = 0.5, 2.0
_STORAGE_PATIENCE_S = 600.0  # A rank that waits for its loader gets this long, because its storage may only be slow.
_PACKAGE = Path(__file__).parent.parent


@dataclass
class _Activity:
    name: str
    limit_s: float | None = None
    advice: str = ""
    elapsed_s: float = 0.0  # It is counted in ticks, which leaves out time in which the process was suspended.
    excused_until_s: float = 0.0


class HangWatch:
    def __init__(self, give_up: Callable[[str], object] = rank.abort) -> None:
        """Call it on every rank, from the thread to be watched."""
        self._give_up, self._watched = give_up, threading.get_ident()
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        assert dist.group.WORLD is not None
        # The watch needs a connection of its own, since the main thread may hang while using the shared one.
        with without_name_lookup_warning():
            self._store: Any = dist.group.WORLD.get_group_store().clone()
        self._activity = _Activity("starting")
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fastload-hangs", daemon=True)
        self._thread.start()

    @contextmanager
    def doing(self, name: str, limit_s: float | None = None, advice: str = "") -> Iterator[None]:
        """Without a limit, the activity is never taken for a hang, also inside one that has a limit."""
        outer, self._activity = self._activity, _Activity(name, limit_s, advice)
        rank.time_limit.seconds = limit_s
        try:
            yield
        finally:
            self._activity, rank.time_limit.seconds = outer, outer.limit_s

    def close(self) -> None:
        self._closed.set()
        self._thread.join(2 * _TICK_S)

    def _watch(self) -> None:
        has_post = False
        while not self._closed.wait(_TICK_S):
            activity = self._activity
            activity.elapsed_s += _TICK_S
            with suppress(dist.DistError):  # A lost store means a lost node, which the launcher reports.
                if activity.elapsed_s >= _POST_AFTER_S:
                    self._store.set(_key(self._rank), json.dumps(self._post(activity)))
                elif has_post:
                    self._store.delete_key(_key(self._rank))
                has_post = activity.elapsed_s >= _POST_AFTER_S
                if activity.limit_s is not None and activity.elapsed_s > activity.limit_s:
                    self._judge(activity)

    def _post(self, activity: _Activity) -> dict[str, Any]:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        ours = [frame for frame in stack if Path(frame.filename).is_relative_to(_PACKAGE)] or stack
        place = f"{ours[-1].name} ({'/'.join(Path(ours[-1].filename).parts[-2:])}:{ours[-1].lineno})"
        if stack[-1] is not ours[-1]:
            place = f"{stack[-1].name}, called from {place}"
        loading = any(Path(frame.filename).is_relative_to(_PACKAGE / "loader") for frame in stack)
        # Once the rank has its data, it still needs the time for a whole step.
        if loading and activity.elapsed_s < _STORAGE_PATIENCE_S:
            activity.excused_until_s = activity.elapsed_s + (activity.limit_s or 0)
        return {
            "place": f"{activity.name}, {'waiting for data ' if loading else ''}in {place}",
            "excused": activity.elapsed_s < activity.excused_until_s,
        }

    def _judge(self, activity: _Activity) -> None:
        ranks_at = defaultdict(list)
        for number in range(self._world_size):
            post = json.loads(self._store.get(_key(number))) if self._store.check([_key(number)]) else {}
            if post.get("excused"):
                return
            ranks_at[post.get("place", "no answer")].append(number)
        if self._activity is activity:
            lines = [f"  {name_ranks(ranks)}: {place}" for place, ranks in ranks_at.items()]
            heading = f"The job hangs: {activity.name} has not ended after {format_duration(activity.elapsed_s)}."
            self._give_up("\n".join([heading, *lines[:20], activity.advice]))
            self._closed.set()


def _key(number: int) -> str:
    return f"fastload/hangs/{number}"


def name_ranks(ranks: Sequence[int]) -> str:
    """Words some ranks' numbers, as "rank 3" or "ranks 0–2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(ranks):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join('–'.join(map(str, run)) for run in runs)}"
