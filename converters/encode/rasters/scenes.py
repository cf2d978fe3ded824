"""Opening a source's item so that it can be read a few rows at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.rasters import reading
from fastload.converters.encode.rasters.band_files import BandFiles, JoinedScene
from fastload.converters.errors import BadImageError
from fastload.converters.raster import Raster, Scene
from fastload.converters.samples import Samples
from fastload.converters.source import Item


class Scenes:
    """It keeps the way of reading whole files, which joining and tiling then replace."""

    def __init__(self, samples: Samples) -> None:
        self._record, self._folder = samples.record, samples.source.details.folder

    def path_of(self, item: Item) -> Path | None:
        """None unless the item is a readable file of its own."""
        return self._folder / item.name if self._folder and item.key is None else None

    def open(self, item: Item, cleanup: ExitStack) -> Scene:
        """An upright TIFF on disk is read only as far as it is asked for. Any other file is decoded whole."""
        if isinstance(item.key, BandFiles):
            return self._joined(item.key, lambda file: self.open(file, cleanup))
        if path := self.path_of(item):
            file = cleanup.enter_context(path.open("rb"))
            if file.read(4) in reading.TIFF_SIGNATURES:
                from fastload.converters.encode.rasters.tiff import Tiff

                file.seek(0)
                if not (tiff := Tiff(file)).needs_colour_conversion and tiff.turn is None:
                    return tiff
        return self._whole(item)

    def read_joined(self, item: Item) -> Raster:
        with reading_errors():
            scene = self._joined(item.key, self._whole)
            return scene.rows(0, scene.height)

    def _whole(self, item: Item) -> Raster:
        return reading.read_any(self._record(item).image)

    def _joined(self, key: BandFiles, open_file: Callable[[Item], Scene]) -> Scene:
        if key.problem:
            raise BadImageError(key.problem)
        scenes = []
        for band, file in key.files:
            try:
                with reading_errors():
                    scenes.append((band, open_file(file)))
            except BadImageError as error:
                raise BadImageError(f"its file {file.name}: {error}") from None
        return JoinedScene(scenes)
