"""Saving what a job has learnt since its last checkpoint, when a fault has ended its ranks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fastload.cluster.launcher import Launch
from fastload.runs.mirror import Mirror
from fastload.storage.urls import Location
from fastload.terminal import say
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.config.settings import RunSettings


@contextmanager
def holding_snapshot(
    launch: Launch, settings: RunSettings, run: Path, mirror: Location | None
) -> Iterator[Snapshot | None]:
    """Only the jobs that must expect to lose a node or their link pay for the copy of their state."""
    if not (launch.min_nodes or (settings.sync_every > 1 and launch.nodes > 1)):
        yield None
        return
    with Snapshot.held(launch.ranks_per_node) as snapshot:
        try:
            yield snapshot
        except Exception:  # Under another launcher this process is a rank, and gets torch's own errors too.
            _rescue(snapshot, run, mirror, others_go_on=launch.min_nodes is not None)
            raise


def _rescue(snapshot: Snapshot, run: Path, mirror: Location | None, others_go_on: bool) -> None:
    from fastload.training.checkpoint.checkpointer import save_snapshot

    if not (step := save_snapshot(run, snapshot, others_go_on)):
        return
    say(f"Step {step:,} is saved in {run}.")
    if mirror and snapshot.header().node == 0:  # As during the run, only one node writes there.
        with closing(Mirror(run, mirror)) as copier:
            copier.update()
            copier.wait()
