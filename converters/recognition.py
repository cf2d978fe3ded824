"""Finding out what kind of source a path is."""

from pathlib import Path

from fastload.converters import tree
from fastload.converters.folders import Folder
from fastload.converters.source import Source, examples
from fastload.errors import FastloadError


def open_source(path: Path, output: Path) -> Source:
    if not path.is_dir():
        raise FastloadError(f"{path} is not a folder. Name a folder of images.")
    folder = Folder(path, output)
    if not folder.files:
        raise FastloadError(f"Found no image in {path}, only: {examples(folder.others) or 'nothing'}.")
    splits, classes = tree.arrange(folder.files, folder.folders, folder.notes)
    return Source(splits, folder.read, classes, folder.notes, folder.stamp)
