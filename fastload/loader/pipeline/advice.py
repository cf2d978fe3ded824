"""What to tell the user when the loader cannot keep up."""

import math

import numpy as np

from fastload.beton.layout import JPEG
from fastload.loader import log
from fastload.loader.io.image_set import ImageSet
from fastload.loader.native.jpeg import library
from fastload.loader.pipeline.autotune import Tuner
from fastload.loader.pipeline.engine import Work
from fastload.wording import option

FASTER_NETWORK = (
    "Run in the region of the bucket, raise the cache's limit so that later epochs read from disk, or convert with "
    f"{option('max_side', 512)}."
)
# Fewer unusual JPEGs than this, or than this share of the images, cost too little to speak of.
_FEWEST_UNUSUAL_JPEGS, _LEAST_UNUSUAL_SHARE = 16, 0.02


def warn_if_turbojpeg_is_missed(total: Work, images: int) -> None:
    """The workers' own decoder needs no library, so only the JPEGs that it leaves to one count."""
    is_needed = total.unusual_jpegs >= max(_FEWEST_UNUSUAL_JPEGS, _LEAST_UNUSUAL_SHARE * images)
    if is_needed and not (library.turbojpeg() or library.is_turned_off()):
        log.warn_once_per_node(
            "Warning: libturbojpeg 3 was not found, so simplejpeg decodes the data's unusual JPEGs, such as CMYK "
            "ones. It takes the GIL for each, which slows loading beside other Python code. Install libjpeg-turbo 3 "
            f"or later, or convert with {option('quality', 95)}, which encodes them anew as the usual kind."
        )


def network_advice(waiting_share: float, order: str) -> str:
    in_runs = ' The random order makes a request for each sample: use order="paged".' if order == "random" else ""
    return (
        f"The loader cannot keep up: {waiting_share:.0%} of the time is spent waiting for the network.{in_runs} "
        f"{FASTER_NETWORK}"
    )


def starvation_advice(tuner: Tuner, total: Work, images: ImageSet, crop_size: int, faster_decoding: str | None) -> str:
    """Gains are of the loader's own speed, estimated from where its time went."""
    starved, cores, workers = tuner.starved, tuner.cores, tuner.workers
    assert starved is not None
    remedies = []
    storage_bound = starved.stall_s > 0.3 * starved.work_s
    if storage_bound:
        remedies.append(
            f'move the file to a local SSD, or read it with order="paged" (up to {starved.work_s / starved.cpu_s:.1f}×)'
        )
    side = 2 * crop_size
    widths, heights = (sides.astype(float) for sides in images.sizes(images.locate(images.data.fair_sample(1000))))
    kept = (widths * heights * np.minimum(side / np.maximum(widths, heights), 1) ** 2).sum() / (widths * heights).sum()
    per_pixel_share = (total.read_s + total.decode_s) / (total.read_s + total.decode_s + total.render_s)
    gain = 1 / (1 - per_pixel_share * (1 - kept))
    if gain >= 1.1:
        remedies.append(f"convert with {option('max_side', side)} (about {gain:.1f}×)")
    if not storage_bound:
        if workers < int(cores):
            remedies.append(
                f'use num_workers="auto", or free cores from torch\'s threads (up to {cores / workers:.1f}×)'
            )
        if faster_decoding and JPEG in images.pixels.image_modes:
            remedies.append(
                f"{faster_decoding} (frees the cores of {total.decode_s / total.worker_s:.0%} of their work or more)"
            )
        needed = math.ceil(starved.cpu_s / max(starved.consumer_s, 1e-9))
        enough = f"about {needed} would end the wait" if needed <= 256 else "twice as many give about 2×"
        if needed > cores or workers >= int(cores):
            enough = enough if needed > cores else "other threads use part of them"
            remedies.append(f"give this rank more than its {cores:.3g} cores ({enough})")
    return (
        f"The loader cannot keep up: {starved.wait_s / starved.elapsed_s:.0%} of the time is spent waiting for "
        f"{workers} worker{'s' if workers > 1 else ''}. To speed it up, {'; or '.join(remedies)}."
    )
