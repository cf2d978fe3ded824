"""Small sources in every wrapping, and what a conversion makes of them."""

import io
import tarfile
import zipfile

from fastload import Beton, CenterCrop, Loader, convert
from tests.pictures import encoded, picture

JPEGS = [encoded(picture(seed)) for seed in range(6)]

# Runs the command line, and meets a mishap at a chosen call.
MISHAP = """
import os, resource, signal, sys
from fastload import cli
from fastload.beton.writer import BetonWriter
from fastload.converters.write import destination
from fastload.storage import folders
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
name, count, action = sys.argv[1], int(sys.argv[2]), sys.argv[3]
owner = {"add": BetonWriter, "publish": destination, "store": folders}[name]
original, calls = getattr(owner, name), []
def wrapped(*arguments):
    calls.append(0)
    if len(calls) == count and action == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    elif len(calls) == count:
        os.kill(os.getpid(), getattr(signal, action))
    return original(*arguments)
setattr(owner, name, wrapped)
del sys.argv[1:4]
cli.main()
"""


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def held(folder, split="train"):
    """Each image of a converted folder by its path, with its class."""
    data = Loader(folder, split=split, recipe=CenterCrop()).beton
    pairs = [(data.source(i), [*data.classes, None][data[i]["label"]]) for i in range(len(data))]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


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
