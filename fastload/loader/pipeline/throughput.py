"""Measuring a loader on the user's own data, with a consumer that does nothing."""

import time
from contextlib import closing
from itertools import count
from typing import Any

import torch

from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.epochs import default_order, order_for
from fastload.loader.order.paged import default_window_mb
from fastload.loader.pipeline.prefetch import Pipeline
from fastload.loader.pipeline.requests import Request

_WINDOW_MB = 32.0


def measure(images: ImageSet, recipe: Recipe, seconds: float, batch_size: int = 64, **options: Any) -> dict[str, Any]:
    """Pipeline.stats(), with images per second and milliseconds per image in each stage. `options` are a Pipeline's."""
    # The clock seeds the order, so that it does not repeat samples that an earlier measurement left in the page cache.
    batch_size, name = min(batch_size, len(images)), default_order(images.data)
    # A window is kept to what a second or two can use up, since the measurement is that short.
    order = order_for(images, name, time.time_ns(), batch_size, min(default_window_mb(images), _WINDOW_MB))
    pipeline = Pipeline(images, recipe, batch_size=batch_size, order=name, **options)
    starts = range(0, len(images) - batch_size + 1, batch_size)
    requests = (Request.at(order, epoch, start, start + batch_size) for epoch in count() for start in starts)
    with closing(pipeline.batches(requests)) as batches:

        def run_for(duration_s: float) -> tuple[dict[str, Any], float]:
            started = time.perf_counter()
            while True:
                next(batches), next(batches)
                if pipeline.device.type == "cuda":
                    torch.cuda.current_stream(pipeline.device).synchronize()
                if time.perf_counter() - started >= duration_s:
                    return pipeline.stats(), time.perf_counter() - started

        run_for(0)  # The first batches compile the kernels, so they are not timed.
        before, _ = run_for(seconds * (0.6 if options.get("num_workers", "auto") == "auto" else 0.1))
        after, elapsed_s = run_for(seconds)
    made = after["images"] - before["images"]
    stages = {
        stage: 1000 * (after[f"{stage}_s"] - before[f"{stage}_s"]) / made for stage in ("read", "decode", "render")
    }
    chosen = {key: value for key, value in after.items() if not key.endswith("_s") and key not in ("images", "batches")}
    waits = {"network_wait": (after["network_wait_s"] - before["network_wait_s"]) / elapsed_s}
    return {
        "images_per_s": made / elapsed_s,
        "ms_per_image": stages,
        **chosen,
        **(waits if images.data.is_remote else {}),
    }
