"""What a launcher hands to its ranks."""

from dataclasses import dataclass, field
from pathlib import Path

from fastload.storage.urls import Location
from fastload.training.checkpoint.initial_weights import Origins
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.config.settings import RunSettings
from fastload.training.data.opening import DataHandle
from fastload.training.method import Method


@dataclass(frozen=True)
class RunRequest:
    method: Method
    settings: RunSettings
    data: DataHandle
    out: Path
    stop_after: int | None = None
    extend: bool = False
    profile: bool = False
    add_new_data: bool = False
    change_data: bool = False
    mirror: Location | None = None
    snapshot: Snapshot | None = None
    origins: Origins = field(default_factory=dict)  # These are only those that this start names.
    launcher: str = "a launcher"  # The ranks hold the folder's lock in this name.
    hub_commits: dict[str, str] = field(default_factory=dict)  # The launcher read Hugging Face's models at these.
    started_at: float = 0.0  # The command began at this time of the node's monotonic clock.
