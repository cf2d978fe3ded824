"""What `data.*` comes to where it says "auto". All ranks agree on the order; it is saved, and reused on resume."""

from typing import Any

from fastload.errors import UsageError
from fastload.hardware.budget import usable_memory
from fastload.loader import paging
from fastload.loader.image_set import ImageSet
from fastload.terminal import format_bytes
from fastload.training.settings import TrainSettings, may_change_on_resume
from fastload.training.topology import Topology

_CACHEABLE_SHARE = 0.6  # of memory; the model, the batches and a checkpoint's copy need the rest


def continued(settings: TrainSettings, saved: TrainSettings, run: object) -> tuple[TrainSettings, list[str]]:
    """`settings` with the saved run's automatic choices, and the harmless changes. Raises if there are others."""
    choices: dict[str, Any] = {"order": saved.data.order} if settings.data.order == "auto" else {}
    if settings.data.shuffle_window_mb is None:
        choices["shuffle_window_mb"] = saved.data.shuffle_window_mb
    settings = settings.model_copy(update={"data": settings.data.model_copy(update=choices)})
    before, now = saved.flat(), settings.flat()
    changed = {
        key: f"  {key}: was {before[key]}, is now {now[key]}"
        for key in now
        if now[key] != before[key] and key != "init"
    }
    if refused := [text for key, text in changed.items() if not may_change_on_resume(key)]:
        advice = "Restore them to resume, or start a new run with --out."
        raise UsageError(f"{run} holds a run with other settings:", *refused[:20], advice)
    return settings, ["Resuming with these changes:", *changed.values()] if changed else []


def with_order(settings: TrainSettings, images: ImageSet, topology: Topology) -> tuple[TrainSettings, str]:
    """The settings with a definite order, and a sentence on it. A collective."""
    memory = min(topology.gather(usable_memory()))
    data, reason = settings.data, ""
    if data.order == "auto":
        fits = images.stored_bytes <= _CACHEABLE_SHARE * memory
        data = data.model_copy(update={"order": "random" if fits else "paged"})
        reason = (
            f", as {format_bytes(images.stored_bytes)} {'fit' if fits else 'do not fit'} in {format_bytes(memory)} "
            "of memory"
        )
    if data.order == "paged":
        window_mb = data.shuffle_window_mb or min(paging.default_window_mb(images), memory * topology.nodes / 8e6)
        data = data.model_copy(update={"shuffle_window_mb": window_mb})
        reason = f" in windows of {window_mb:,.0f} MB{reason}"
    if len(orders := set(topology.gather((data.order, data.shuffle_window_mb)))) > 1:
        raise UsageError(f"The nodes differ in data.order or data.shuffle_window_mb: {orders}. Make them the same.")
    return settings.model_copy(update={"data": data}), f"{data.order} order{reason}"
