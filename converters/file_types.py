"""Telling images from other files, by their names and their first bytes."""

import os
import re
from collections.abc import Callable

_JUNK = {"thumbs.db", "desktop.ini", "__macosx", "lost+found", "@eadir"}
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".asf", ".flv", ".ogv", ".mxf"),
)
# Files with these suffixes commonly lie beside images. Any other file is tried as an image, whatever its name.
_COMPANIONS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".cls", ".html", ".pdf", ".xmp"),
    *(".py", ".sh", ".ipynb", ".log", ".mat", ".npy", ".beton", ".partial", ".journal", ".zip", ".tar", ".gz"),
    *VIDEO_SUFFIXES,
    *(".aae", ".tgz", ".parquet", ".pt", ".pth", ".pkl", ".npz", ".h5", ".db"),
    *(".xlsx", ".xls", ".ods", ".docx", ".lst", ".list"),
}
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|p[pgb]m|jp2|jxl|hei[cf]|dcm|svs|ndpi)$", re.IGNORECASE
)
HEAD_BYTES = 32
MAX_FILE_BYTES = 4 << 30


def is_junk(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave behind."""
    return name.startswith(".") or name.lower() in _JUNK


def may_be_image(name: str, head: Callable[[], bytes]) -> bool:
    """Whether to try a file as an image.

    A name such as notes.txt excludes it only if its first bytes are no image's either.
    """
    if os.path.splitext(name)[1].lower() not in _COMPANIONS and name.upper() not in ("LICENSE", "README"):  # noqa: PTH122
        return True
    return is_nifti_name(name) or has_image_signature(head())


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def is_nifti_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_sample_name(name: str) -> bool:
    """Whether a table that has this text in a cell means a file by it."""
    return is_image_name(name) or is_video_name(name) or is_nifti_name(name)


def has_image_signature(start: bytes) -> bool:
    signatures = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
    bitmap = start.startswith(b"BM") and start[6:10] == bytes(4)
    return start.startswith(signatures) or bitmap or start[8:12] in (b"WEBP", b"avif")
