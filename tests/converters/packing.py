"""Small sources in every wrapping, and what a conversion makes of them."""

import io
import tarfile
import zipfile

from fastload import Beton, convert
from tests.pictures import encoded, picture

JPEGS = [encoded(picture(seed)) for seed in range(6)]


def contents(source, tmp_path, **options):
    """Per split, each of JPEGS by number with its class."""
    found = {}
    for split, path in convert(source, out=tmp_path / "out", overwrite=True, **options).items():
        beton = Beton(path)
        names = [*beton.classes, None]
        found[split] = {
            JPEGS.index(beton.stored_bytes("image", i).tobytes()): names[beton[i]["label"]] for i in range(len(beton))
        }
    return found


def tar(members, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def folder(tmp_path, files):
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    return tmp_path / "in"
