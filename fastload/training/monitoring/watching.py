"""Showing the progress of a long pass over images, and cutting it short when the run is asked to stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastload.cluster.rank import stop_requested
from fastload.evaluation.features import Watcher
from fastload.terminal import progress
from fastload.training.parallel.topology import Topology


class Stopped(Exception):
    """Some rank was asked to stop. All ranks raise this together."""


@contextmanager
def watching(topology: Topology, activity: str, is_too_late: Callable[[], bool] = bool) -> Iterator[Watcher]:
    with progress(100, visible=topology.leads_node, passing=True) as show:

        def watch(share: float, text: str) -> None:
            show(round(100 * share), f"{activity}: {text}")
            if topology.any(stop_requested.is_set() or is_too_late()):
                raise Stopped

        yield watch
