"""Ending a job whose ranks are alive but stuck, as they are when NCCL hangs. Heartbeats go on through that.

A rank's main thread says what it is doing and how long that may take. Once something lasts, a second thread posts to
the job's store where the main thread is. The first rank to overrun its limit reads all posts and names them.

A main thread that is stuck with the GIL stops that second thread too. So a post counts only while it is being renewed,
and the launcher is told each limit, in order to end such a rank from outside.
"""

import json
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

import fastload
from fastload.cluster import rank
from fastload.cluster.rendezvous.store import without_name_lookup_warning
from fastload.wording import format_duration

NCCL_ADVICE = (
    "The usual causes are peer-to-peer access (ACS or the IOMMU) and InfiniBand. Run `fastload doctor` on the same "
    "nodes; NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 tells which it is, and NCCL_DEBUG=INFO shows NCCL's view."
)
GLOO_ADVICE = "Check that the firewall allows all TCP between the nodes, and run `fastload doctor` on them."

_TICK_S, _POST_AFTER_S = 0.5, 2.0
_STORAGE_PATIENCE_S = 600.0  # A rank that waits for its loader gets this long, because its storage may only be slow.
_SILENT_AFTER_S = 10.0  # A post that has not been renewed for this long says nothing of its rank any more.
_LONGEST_CALL_S = 1200.0  # An activity without a limit may take days, but no sound call in it keeps the GIL this long.
_PACKAGE = Path(fastload.__file__).parent

Post = dict[str, Any]

_awaiting_data: set[int] = set()  # These are the threads that are inside `waiting_for_data`.


@contextmanager
def waiting_for_data() -> Iterator[None]:
    """The time in here is not held against any rank's limit, unless it outlasts the patience for storage."""
    _awaiting_data.add(threading.get_ident())
    try:
        yield
    finally:
        _awaiting_data.discard(threading.get_ident())


@dataclass
class _Inquiry:
    """What a rank that has overrun its limit learns from the posts, tick by tick."""

    posts: list[Post] = field(default_factory=list)
    elapsed_s: float = 0.0
    answers_until_s: dict[int, float] = field(default_factory=dict)
    excused_until_s: float = 0.0

    def places(self, posts: list[Post]) -> list[str] | None:
        """Where each rank is, or None if it is too early to call this a hang."""
        self.elapsed_s += _TICK_S
        for number, (earlier, post) in enumerate(zip(self.posts, posts, strict=False)):
            if post and post != earlier:
                self.answers_until_s[number] = self.elapsed_s + _SILENT_AFTER_S
                # The excuse outlasts its post, since that rank may end its step a little before this one does.
                if post["excused"]:
                    self.excused_until_s = self.elapsed_s + _SILENT_AFTER_S
        self.posts = posts
        silent = {n for n, post in enumerate(posts) if post and self.answers_until_s.get(n, 0) < self.elapsed_s}
        if self.elapsed_s < self.excused_until_s or (silent and self.elapsed_s < _SILENT_AFTER_S):
            return None
        return [post["place"] if post and n not in silent else "no answer" for n, post in enumerate(posts)]


@dataclass
class _Activity:
    name: str
    limit_s: float | None = None
    advice: str = ""
    elapsed_s: float = 0.0  # It is counted in ticks, which leaves out time in which the process was suspended.
    excused_until_s: float = 0.0
    inquiry: _Inquiry = field(default_factory=_Inquiry)


class HangWatch:
    def __init__(self, give_up: Callable[[str], object] = rank.abort) -> None:
        """Call it on every rank, from the thread to be watched."""
        self._give_up, self._watched = give_up, threading.get_ident()
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        assert dist.group.WORLD is not None
        # The watch needs a connection of its own, since the main thread may hang while using the shared one.
        with without_name_lookup_warning():
            self._store: Any = dist.group.WORLD.get_group_store().clone()
        self._has_post = False
        self._begin(_Activity("starting"))
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fastload-hangs", daemon=True)
        self._thread.start()

    @contextmanager
    def doing(self, name: str, limit_s: float | None = None, advice: str = "") -> Iterator[None]:
        """Without a limit, only a call that keeps the GIL can count as a hang, also inside an activity with one."""
        outer = self._activity
        self._begin(_Activity(name, limit_s, advice))
        try:
            yield
        finally:
            self._begin(outer)

    def close(self) -> None:
        rank.limit_calls(0)
        self._closed.set()
        self._thread.join(2 * _TICK_S)

    def _begin(self, activity: _Activity) -> None:
        self._activity = activity
        rank.limit_calls(activity.limit_s or _LONGEST_CALL_S)

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_S):
            with suppress(dist.DistError):  # A lost store means a lost node, which the launcher reports.
                self._tick()

    def _tick(self) -> None:
        activity = self._activity
        activity.elapsed_s += _TICK_S
        post = self._post(activity) if activity.elapsed_s >= _POST_AFTER_S else {}
        # A post is emptied and never deleted, because a rank that was about to read it would wait for its return.
        if post or self._has_post:
            self._store.set(_key(self._rank), json.dumps(post))
        self._has_post = bool(post)
        if activity.limit_s is not None and activity.elapsed_s > activity.limit_s:
            self._judge(activity)

    def _post(self, activity: _Activity) -> Post:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        ours = [frame for frame in stack if Path(frame.filename).is_relative_to(_PACKAGE)] or stack
        place = f"{ours[-1].name} ({'/'.join(Path(ours[-1].filename).parts[-2:])}:{ours[-1].lineno})"
        if stack[-1] is not ours[-1]:
            place = f"{stack[-1].name}, called from {place}"
        loading = self._watched in _awaiting_data
        # Once the rank has its data, it still needs the time for a whole step.
        if loading and activity.elapsed_s < _STORAGE_PATIENCE_S:
            activity.excused_until_s = activity.elapsed_s + (activity.limit_s or 0)
        return {
            "place": f"{activity.name}, {'waiting for data ' if loading else ''}in {place}",
            "excused": activity.elapsed_s < activity.excused_until_s,
            "elapsed_s": activity.elapsed_s,  # This makes each post differ from the one before.
        }

    def _judge(self, activity: _Activity) -> None:
        keys = map(_key, range(self._world_size))
        posts: list[Post] = [json.loads(self._store.get(key)) if self._store.check([key]) else {} for key in keys]
        if (places := activity.inquiry.places(posts)) and self._activity is activity:
            ranks_at = defaultdict(list)
            for number, place in enumerate(places):
                ranks_at[place].append(number)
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
