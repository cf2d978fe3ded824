"""Naming what limits a run, and what each remedy would give."""

from dataclasses import replace

from fastload.doctor.scaling import Prediction, ScalingModel
from fastload.loader.advice import FASTER_NETWORK
from fastload.training.health import faster_loading


def conclude(
    model: ScalingModel,
    nodes: int,
    loader_per_rank: float,
    storage_per_node: float | None,
    loads_images: bool = True,
    is_remote: bool = False,
    waits_for_network: bool = False,
) -> dict[str, str]:
    """Rates are in samples per second. The storage's is None where the data stays in memory."""
    settings = model.settings
    choice = "sync-every 8" if settings.sync_every > 1 else settings.sharding
    now = model.predict(nodes, choice)

    def gain(other: Prediction) -> str:
        return f"{other.images_per_s / now.images_per_s:.2f}×"

    slow_storage = storage_per_node is not None and storage_per_node * nodes < 1.1 * now.images_per_s
    slow_loader = loader_per_rank * nodes * model.ranks_per_node < 1.2 * now.images_per_s
    if is_remote and (slow_storage or (slow_loader and waits_for_network)):
        kind, advice = "network", f"Fetching the data over the network limits the run. {FASTER_NETWORK}"
    elif slow_storage:
        kind, advice = (
            "storage",
            "Reading the file limits the run. Move it to a local SSD, or convert with --max-side 512.",
        )
    elif slow_loader:
        kind, advice = "loader", f"The loader limits the run. {faster_loading(loads_images)}"
    elif now.link_share > 0.15:
        options = {
            "hybrid": "--sharding hybrid gives {}",
            "sync-every 8": "--sync-every 8 gives {}, but changes the mathematics",
        }
        better = [
            text.format(gain(other))
            for name, text in options.items()
            if (other := model.predict(nodes, name)).images_per_s > 1.03 * now.images_per_s
        ]
        kind = "link"
        advice = f"Waiting for the link takes {now.link_share:.0%} of each step. " + "; ".join(
            [
                *better,
                f"a link without limit would give {gain(replace(model, link=None).predict(nodes, choice))}",
                "a larger --batch-size sends less per sample.",
            ]
        )
    elif now.fixed_share > 0.4:
        kind, advice = (
            "small batch",
            f"{now.fixed_share:.0%} of a step does not shrink with a rank's part of the batch, so more ranks add "
            "little. Raise --batch-size.",
        )
    else:
        caveat = "" if model.link else ", at best: run doctor on two nodes to measure their link"
        kind, advice = (
            "compute",
            "The model's arithmetic limits the run, as it should. Twice the nodes give "
            f"{gain(model.predict(2 * nodes, choice))}{caveat}.",
        )
    return {"bottleneck": kind, "advice": advice}
