"""Without imagecodecs, a file is either read exactly, or stops the conversion with the line that installs the extra."""

import json
import sys

import imagecodecs
import numpy as np
from PIL import Image

from fastload import Beton
from tests.commands import finished, started
from tests.pictures import encoded
from tests.rasters import scene, tiff

# tifffile looks for imagecodecs once, so this needs a process of its own.
CONVERT_EACH = """
import json, pathlib, sys
sys.modules["imagecodecs"] = None
import fastload
errors = {}
for source in pathlib.Path("in").iterdir():
    try:
        fastload.convert(source, out=source.name, pixels="native", tile=16 if source.name == "tiled" else None)
    except fastload.FastloadError as error:
        errors[source.name] = str(error)
print(json.dumps(errors))
"""
DEEP = scene(0, 32, 48, 3)
GREY, BYTES, FLOATS = DEEP[..., 0].copy(), (DEEP // 16).astype("u1"), DEEP[..., 0].astype("f4") / 7
READ = {
    "plain": (tiff(DEEP), DEEP),
    "deflate": (tiff(DEEP, compression="deflate", predictor=True, byteorder=">"), DEEP),
    "deflated floats": (tiff(FLOATS, compression="deflate"), FLOATS),
    "packbits": (tiff(DEEP, compression="packbits", tile=(16, 16)), DEEP),
    "lzma": (tiff(DEEP, compression="lzma"), DEEP),
    "lzw photograph": (tiff(BYTES, photometric="rgb", compression="lzw"), BYTES),
    "grey png": (imagecodecs.png_encode(GREY), GREY),
    "jpeg 2000": (encoded(Image.fromarray(BYTES), "JPEG2000"), BYTES),
}
REFUSED = {
    "lzw": tiff(DEEP, compression="lzw"),
    "tiled": READ["lzw photograph"][0],
    "zstd": tiff(DEEP, compression="zstd"),
    "lerc": tiff(FLOATS, compression="lerc"),
    "predicted floats": tiff(FLOATS, compression="deflate", predictor=True),
    "12 bits": tiff(GREY, bitspersample=12),
    "colour png": imagecodecs.png_encode(DEEP),
    "deep jpeg 2000": imagecodecs.jpeg2k_encode(GREY, reversible=True, bitspersample=12),
}


def test_a_file_is_read_exactly_or_asks_for_the_extra(tmp_path):
    for name, content in ({name: content for name, (content, _) in READ.items()} | REFUSED).items():
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "image").write_bytes(content)
    with started([sys.executable, "-c", CONVERT_EACH], cwd=tmp_path, fresh=True) as process:
        errors = json.loads(finished(process)[0][0])
    assert errors.keys() == REFUSED.keys()
    for name, error in errors.items():
        assert error.startswith("Reading a ") and 'pip install ".[codecs]"' in error, name
    for name, (_, values) in READ.items():
        assert np.array_equal(Beton(tmp_path / name / "train.beton")[0]["image"], np.atleast_3d(values)), name
