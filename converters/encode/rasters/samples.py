"""From a source's files to its samples: joining files for `--bands`, and cutting them for `--tile`."""

from contextlib import ExitStack
from dataclasses import replace

from fastload.converters.encode.rasters.scenes import Scenes
from fastload.converters.encode.rasters.tiling import Tiler, Tiling
from fastload.converters.scratch import Scratch
from fastload.converters.source import Source
from fastload.converters.sources.registry import Reading


def make_samples(source: Source, reading: Reading, tiling: Tiling | None, workers: int, cleanup: ExitStack) -> Source:
    scenes = Scenes(source)
    if reading.band_pattern:
        source = replace(source, read=scenes.read_joined)
    if tiling:
        tiler = Tiler(tiling, scenes, Scratch(reading.output, cleanup), reading.skips_unreadable)
        source = tiler.cut(source, workers, not reading.quiet)
    return source
