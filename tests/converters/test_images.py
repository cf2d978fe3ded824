import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fastload import Beton, FastloadError, convert
from tests.pictures import decoded, encoded, mean_error, picture

PHOTO = picture(3, 120, 90)


def stored(tmp_path, content, **options):
    """The pixels, and whether the bytes were copied."""
    (tmp_path / "in").mkdir(exist_ok=True)
    (tmp_path / "in/image.dat").write_bytes(content)
    beton = Beton(convert(tmp_path / "in", out=tmp_path / "out", on_error="fail", overwrite=True, **options)["train"])
    return beton[0]["image"], beton.stored_bytes("image", 0).tobytes() == content


def png(width, height, depth, colour_type, rows, *extra):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)), *extra]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )


@pytest.mark.parametrize(
    ("mode", "format", "options", "copied"),
    [
        ("RGB", "JPEG", {}, True),
        ("L", "JPEG", {"progressive": True}, True),
        ("CMYK", "JPEG", {}, False),
        ("RGB", "JPEG", {"keep_rgb": True}, False),
        *(("RGB", format, {}, False) for format in ("PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")),
        *((mode, "PNG", {}, False) for mode in ("P", "1", "L")),
    ],
)
def test_formats_are_known_by_content(tmp_path, mode, format, options, copied):
    content = encoded(PHOTO.convert(mode), format, **options)
    pixels, was_copied = stored(tmp_path, content)
    assert was_copied == copied
    assert mean_error(pixels, decoded(content)) < 5
    assert (stored(tmp_path, content, format="raw")[0] == np.asarray(decoded(content))).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, format, orientation):
    exif, tagged = Image.Exif(), PHOTO.copy()
    exif[0x0112] = tagged.getexif()[0x0112] = orientation
    pixels, copied = stored(tmp_path, encoded(PHOTO, format, exif=exif))
    assert copied == (format == "JPEG" and orientation == 1)
    assert mean_error(pixels, ImageOps.exif_transpose(tagged)) < 10


def test_deep_samples_are_scaled_not_clipped(tmp_path):
    deep, levels = np.array([[0, 257, 32_896, 65_535]], np.uint16), [0, 1, 128, 255]
    files = [encoded(Image.fromarray(deep), kind) for kind in ("PNG", "TIFF")]
    files += [encoded(Image.fromarray(deep.astype(np.float32) / scale), "TIFF") for scale in (65_535, 3)]
    files += [png(4, 1, 16, 2, [deep.repeat(3).astype(">u2").tobytes()])]
    for content in files:
        assert stored(tmp_path, content, pixels="rgb8")[0][0, :, 1].tolist() == levels


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (png(3, 1, 8, 6, [bytes([0, 0, 0, 0, 0, 0, 0, 51, 9, 9, 9, 255])]), [255, 204, 9]),
        (png(2, 1, 8, 4, [bytes([7, 0, 7, 255])]), [255, 7]),
        (png(2, 1, 8, 3, [bytes([0, 1])], (b"PLTE", bytes([5] * 6)), (b"tRNS", b"\0")), [255, 5]),
        (png(2, 1, 16, 0, [bytes([1, 1, 2, 2])], (b"tRNS", b"\1\1")), [255, 2]),
        (png(2, 1, 4, 0, [bytes([0x12])], (b"tRNS", b"\0\1")), [255, 34]),
    ],
)
def test_alpha_is_flattened_on_white(tmp_path, content, expected):
    options = {"pixels": "rgb8", "range": (0, 65_535)} if content[24] == 16 else {}
    assert stored(tmp_path, content, **options)[0][0, :, 0].tolist() == expected


def test_max_side_and_quality(tmp_path):
    large = picture(1, 1301, 700)
    pixels, _ = stored(tmp_path, encoded(large, quality=95), max_side=130, format="raw")
    assert mean_error(pixels, large.resize((130, 70), Image.BICUBIC)) < 1.5
    assert stored(tmp_path, encoded(PHOTO), max_side=130)[1]
    assert not stored(tmp_path, encoded(PHOTO), quality=80)[1]


def test_pages_grow_for_a_large_image(tmp_path):
    pixels, _ = stored(tmp_path, encoded(Image.new("RGB", (2000, 1500), "red"), "PNG"), format="raw")
    assert (pixels == (255, 0, 0)).all()
    assert Beton(tmp_path / "out/train.beton").structure.page_bytes == 16 << 20


def many_bands():
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "TIFF")
    return buffer.getvalue().replace(struct.pack("<HHIH", 277, 3, 1, 3), struct.pack("<HHIH", 277, 3, 1, 13))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "the file is empty"),
        (encoded(PHOTO)[:-500], "truncated"),
        (encoded(PHOTO, "PNG")[:-500], "truncated"),
        (b"<html>404</html>", "not an image"),
        (png(30_000, 30_000, 8, 0, [b""]), "limit of 500 megapixels"),
        (png(70_000, 1, 8, 0, [bytes(70_000)]), "use --max-side"),
        (many_bands(), "failed to read 208 bytes"),
    ],
    ids=range(7),
)
def test_unusable_files_are_named_with_the_reason(tmp_path, content, reason):
    with pytest.raises(FastloadError, match=f"image.dat: .*{reason}"):
        stored(tmp_path, content)
    assert not (tmp_path / "out/train.beton").exists()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 3
    return encoded(PHOTO, exif=exif, quality=95)


JPEG_KINDS = {
    "plain": encoded(PHOTO, quality=95),
    "optimised": encoded(PHOTO, optimize=True, quality=95),
    "progressive": encoded(PHOTO, progressive=True, quality=95),
    "CMYK": encoded(PHOTO.convert("CMYK"), quality=95),
    "turned": turned(),
}


@pytest.mark.parametrize("kind", JPEG_KINDS)
@pytest.mark.parametrize("format", [None, "raw"])
def test_a_jpeg_with_all_its_pixels_is_kept(tmp_path, kind, format):
    whole = JPEG_KINDS[kind]
    expected = stored(tmp_path, whole, format=format)[0]
    for content in (whole[:-2], whole[:-1], whole[:-2] + bytes(999), whole + bytes(999), whole + b"a trailer"):
        assert (stored(tmp_path, content, format=format)[0] == expected).all()


@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_a_jpeg_that_is_partly_zeros_is_refused(tmp_path, kind):
    whole = JPEG_KINDS[kind]
    half, rest = whole[: len(whole) // 2], len(whole) - len(whole) // 2
    for content in (half + bytes(rest), half + bytes(8 * rest), half + bytes(rest - 2) + whole[-2:]):
        with pytest.raises(FastloadError, match="truncated"):
            stored(tmp_path, content)


def test_a_quality_is_refused_for_raw_pixels(tmp_path):
    with pytest.raises(FastloadError, match="--quality is for JPEGs"):
        stored(tmp_path, encoded(picture(0)), format="raw", quality=50)
