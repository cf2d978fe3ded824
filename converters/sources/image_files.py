"""Images that are files of their own: a folder of them, or just one."""

from fastload.converters.file_types import is_image_name
from fastload.converters.labels.listing import Listing
from fastload.converters.sources import archive_reader, webdataset
from fastload.converters.sources.file_source import Files


def list_folder(files: Files) -> Listing | None:
    if (folder := files.folder) is None:
        return None
    devkits = [
        item.name for item in files.others if "devkit" in item.name and archive_reader.is_archive_name(item.name)
    ]
    listing = Listing(
        "a folder",
        folder.read,
        tree=files.images,
        folders=folder.folders,
        others=files.others + [item for name in devkits for item, _ in files.archives.members(files.root / name)],
        stamp=folder.stamp,
        folder=files.root,
        overlooked=folder.overlooked,
    )
    return webdataset.as_img2dataset_folders(listing, files.read_other, files.reading.layout) or listing


def list_one_image(files: Files) -> Listing | None:
    path = files.path
    if not (files.reading.cuts_tiles or is_image_name(path.name)):
        return None
    stamp = str(path.stat().st_mtime_ns)
    return Listing("one image", lambda _: path.read_bytes(), tree=files.others, stamp=stamp, folder=files.root)
