"""The sources that a path may be. The first that finds its files there is used."""

from fastload.converters.file_types import is_video_name
from fastload.converters.sources import archive_reader
from fastload.converters.sources.archives import ArchiveSource
from fastload.converters.sources.arrays import ArrayFolderSource, ArrayStackSource
from fastload.converters.sources.file_source import FileSource
from fastload.converters.sources.idx import IdxSource
from fastload.converters.sources.image_files import FolderSource, SingleImageSource
from fastload.converters.sources.parquet import ParquetSource

SOURCES: list[type[FileSource]] = [
    IdxSource,
    ParquetSource,
    ArrayFolderSource,
    ArrayStackSource,
    ArchiveSource,
    # These two take whatever is left, so a new source goes above them.
    FolderSource,
    SingleImageSource,
]


def without_suffix(name: str) -> str:
    """The output's folder is named after the source."""
    name = name.rpartition(".")[0] if is_video_name(name) else archive_reader.stem(name)
    return name.removesuffix(next((each for kind in SOURCES for each in kind.suffixes if name.endswith(each)), ""))
