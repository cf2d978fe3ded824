"""From a source's files to its samples: joining files for `--bands`, and cutting them for `--tile`."""

from contextlib import ExitStack
from dataclasses import replace

from fastload.converters.encode.rasters.scenes import Scenes
from fastload.converters.encode.rasters.tiling import Tiler, Tiling
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch
from fastload.converters.sources.registry import Reading


def make_samples(
    samples: Samples, reading: Reading, tiling: Tiling | None, workers: int, cleanup: ExitStack
) -> Samples:
    scenes = Scenes(samples)
    if reading.band_pattern:
        samples = replace(samples, read=scenes.read_joined)
    if tiling:
        tiler = Tiler(tiling, scenes, Scratch(reading.output, cleanup), reading.skips_unreadable)
        samples = tiler.cut(samples, workers, not reading.quiet)
    return samples
