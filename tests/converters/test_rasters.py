"""Deep images and further bands, against tifffile, pydicom and the values that were drawn."""

import io
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageOps

from fastload import Beton, CenterCrop, FastloadError, Loader, convert
from fastload.beton import packing
from tests.conftest import require
from tests.converters.packing import files_in, folder
from tests.converters.test_images import stored
from tests.pictures import encoded, mean_error, picture
from tests.rasters import dicom, scene, tiff

RAMP = np.linspace(0, 255, 48 * 64).round().reshape(48, 64)
COLOUR = np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]])
FIVE = scene(0, bands=5)
PLANES = FIVE.transpose(2, 0, 1)
BYTES = (FIVE // 16).astype("u1")


def converted(tmp_path, files, **options):
    """The data set's images by their sources, and its pixel format."""
    convert(folder(tmp_path, files), out=tmp_path / "out", **options)
    data = Loader(tmp_path / "out", recipe=CenterCrop()).beton
    return {data.source(index): data[index]["image"] for index in range(len(data))}, data.pixels


@given(arrays(st.sampled_from(packing.ELEMENTS), array_shapes(min_dims=3, max_dims=3, max_side=30)))
def test_packing_keeps_every_bit(values):
    unpacked = packing.unpack(packing.pack(values, 0.0)).values
    assert (unpacked.dtype, unpacked.shape, unpacked.tobytes()) == (values.dtype, values.shape, values.tobytes())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(FIVE), FIVE),
        (tiff(PLANES, photometric="minisblack", planarconfig="separate", compression="lzw", predictor=True), FIVE),
        (tiff(FIVE, photometric="minisblack", planarconfig="contig", tile=(16, 16), bigtiff=True), FIVE),
        (tiff(PLANES, imagej=True), FIVE),
        (tiff(PLANES, imagej=True, truncate=True), FIVE),
        (tiff(PLANES, photometric="minisblack", metadata=None), FIVE),
        (tiff(FIVE[..., 0].astype("f4") / 7, byteorder=">", compression="deflate"), FIVE[..., :1].astype("f4") / 7),
        (tiff(FIVE / 7), FIVE / 7),
        (tiff(FIVE.astype("i2") - 2000), FIVE.astype("i2") - 2000),
        (tiff(FIVE.astype("u4") * 999_999), FIVE.astype("u4") * 999_999),
        (tiff((FIVE // 16).astype("u1")), (FIVE // 16).astype("u1")),
        (tiff(FIVE[..., 0], photometric="miniswhite"), 65_535 - FIVE[..., :1]),
        (tiff(FIVE[..., 0], photometric="minisblack", extratags=[(274, "H", 1, 6, True)]), np.rot90(FIVE[..., :1], -1)),
        (tiff(scene(1, 9, 9, 64)), scene(1, 9, 9, 64)),
        (tiff(BYTES[..., :4], photometric="rgb"), BYTES[..., :4]),
        (tiff(BYTES[..., :2]), BYTES[..., :2]),
        (imagecodecs.png_encode(FIVE[..., :3].copy()), FIVE[..., :3]),
        (imagecodecs.jpeg2k_encode(FIVE[..., 0].copy(), reversible=True, bitspersample=12), FIVE[..., :1]),
        (b"P5\n# a comment\n50 40\n4095\n" + FIVE[..., 0].astype(">u2").tobytes(), FIVE[..., :1]),
    ],
    ids=range(19),
)
def test_the_default_keeps_every_value(tmp_path, content, expected):
    found, _ = stored(tmp_path, bytes(content))
    assert found.dtype == expected.dtype and np.array_equal(found, expected)


def twelve_bits(values):
    first, second = values.astype(int).reshape(-1, 2).T
    packed = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1).astype(np.uint8)
    content = tiff(packed.reshape(len(values), -1), photometric="minisblack", metadata=None)
    with tifffile.TiffFile(file := io.BytesIO(content), mode="r+b") as opened:
        opened.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        opened.pages[0].tags["BitsPerSample"].overwrite(12)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (twelve_bits(RAMP * 4095 // 255), RAMP),
        (tiff((257 * COLOUR).astype("u2").transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), COLOUR),
        (tiff((257 * COLOUR).astype("u2")), COLOUR),
        (tiff((RAMP / 255).astype("f4"), byteorder=">", compression="deflate"), RAMP),
        (tiff((100 * RAMP - 9000).astype("i2")), RAMP),
        (tiff((65_535 - 257 * RAMP).astype("u2"), photometric="miniswhite"), RAMP),
        (tiff(RAMP.astype("u4") * 0x01010101), RAMP),
        (tiff(np.where(RAMP < 2, -9999, RAMP / 255).astype("f4"), no_data=-9999), RAMP),
        (tiff(np.where(RAMP < 2, np.nan, RAMP / 255).astype("f4")), RAMP),
        (encoded(Image.fromarray(16 * RAMP.astype("u2")), "PNG"), RAMP),
    ],
    ids=["12 bits", "planar", "three greys", "big-endian", "signed", "inverted", "32 bits", "no data", "NaN", "dim"],
)
def test_rgb8_shows_what_pillow_misreads(tmp_path, content, expected):
    assert np.abs(stored(tmp_path, content, pixels="rgb8")[0] - np.atleast_3d(expected)).max() <= 2


@pytest.mark.parametrize("compression", [None, "RLELossless", "JPEG2000Lossless"])
def test_dicom_is_in_its_modalitys_units(tmp_path, compression):
    pydicom, values = require("pydicom"), FIVE[..., 0].astype("i2") - 500
    for slope, element in ((1, np.int16), (0.5, np.float32), (1.2345, np.float64)):
        content = dicom(values, bits=14, compression=compression, RescaleSlope=slope, RescaleIntercept=-1024)
        theirs = pydicom.dcmread(io.BytesIO(content))
        found, _ = stored(tmp_path, content)
        assert found.dtype == element
        assert np.array_equal(found[..., 0], pydicom.pixels.apply_modality_lut(theirs.pixel_array, theirs))


def test_dicom_sense_frames_and_padding(tmp_path):
    pydicom, ten_bits = require("pydicom"), FIVE[..., 0] // 4
    assert np.array_equal(stored(tmp_path, dicom(ten_bits, "MONOCHROME1", 10))[0][..., 0], 1023 - ten_bits)
    group, scaling = pydicom.Dataset(), pydicom.Dataset()
    scaling.RescaleSlope, scaling.RescaleIntercept = 2, -7
    group.PixelValueTransformationSequence = [scaling]
    assert np.array_equal(
        stored(tmp_path, dicom(PLANES.copy(), SharedFunctionalGroupsSequence=[group]))[0], 2 * FIVE - 7
    )
    padded = np.where(RAMP < 100, -2000, RAMP).astype("i2")
    stored(tmp_path, dicom(padded, PixelPaddingValue=-2000, RescaleSlope=1, RescaleIntercept=-1024))
    assert Beton(tmp_path / "out/train.beton").pixels.mean == pytest.approx([RAMP[RAMP >= 100].mean() - 1024])


def test_names_ranges_and_statistics_are_stored(tmp_path):
    scenes = [scene(seed, bands=2) for seed in range(6)]
    scenes[0][:10] = 65_535
    channels = [{"axes": "CYX", "Channel": {"Name": names}} for names in (["DNA", "ER & Golgi"], ["ER & Golgi", "DNA"])]
    files = {
        f"{n}.tif": tiff(s.transpose(2, 0, 1), 65_535, ome=True, metadata=channels[0]) for n, s in enumerate(scenes)
    }
    files["5.tif"] = tiff(scenes[5].transpose(2, 0, 1)[::-1], ome=True, metadata=channels[1])
    images, pixels = converted(tmp_path, files, pixels="native")
    values = np.concatenate([scenes[0][10:], *scenes[1:]]).reshape(-1, 2)
    assert (pixels.bands, pixels.element) == (("DNA", "ER & Golgi"), "uint16")
    assert np.allclose([pixels.mean, pixels.std], [values.mean(0), values.std(0)])
    assert np.allclose(pixels.ranges, np.percentile(values, (0.5, 99.5), 0).T, atol=2)
    assert all(np.array_equal(images[f"{n}.tif"], values) for n, values in enumerate(scenes))
    assert (tmp_path / "out/train.beton").stat().st_size - (8 << 20) < 0.8 * np.array(scenes).nbytes


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (tiff(FIVE[..., 0]), "--pixels native keeps their values"),
        (tiff(PLANES, imagej=True), "lost 4 bands or pages"),
        (tiff(PLANES[:3], imagej=True), "as red, green and blue"),
        (tiff(np.zeros((70, 8, 8), "u1"), photometric="minisblack"), "only the first was kept"),
        (encoded(picture(0), "GIF", save_all=True, append_images=[picture(0).rotate(90)]), "only the first"),
        (tiff(FIVE[..., :4], photometric="rgb"), "marked as transparency"),
    ],
    ids=range(6),
)
def test_rgb8_says_what_is_lost(tmp_path, capsys, content, said):
    assert stored(tmp_path, content, pixels="rgb8")[0].shape[2] == 3
    assert said in capsys.readouterr().err


def test_one_range_serves_the_whole_set_and_what_is_appended(tmp_path, capsys):
    dim, bright = ((1000 + factor * RAMP).astype("u2") for factor in (1, 10))
    images, pixels = converted(tmp_path, {"dim.tif": tiff(dim), "bright.tif": tiff(bright)}, pixels="rgb8")
    [(low, high)] = pixels.scaled.values()
    assert f"16-bit images from {low:g}:{high:g}" in capsys.readouterr().err
    assert images["dim.tif"].max() < 30 and images["bright.tif"].max() == 255
    images, _ = converted(tmp_path, {"again.tif": tiff(dim), "white.tif": tiff(dim + 9000)}, append=True, quiet=True)
    assert len(images) == 4 and np.array_equal(images["again.tif"], images["dim.tif"])
    assert "such as white.tif (1 in all) came out nearly white" in capsys.readouterr().err
    with pytest.raises(FastloadError, match=r"appending keeps its format and its range\. --range"):
        converted(tmp_path, {}, append=True, range="0:9")
    images, _ = converted(tmp_path, {}, overwrite=True, pixels="rgb8", range="1000:1255", quiet=True)
    assert np.array_equal(images["dim.tif"][..., 0], RAMP)
    converted(tmp_path, {}, overwrite=True, pixels="rgb8", range=(0, 65_535), quiet=True)
    assert "came out nearly black" in capsys.readouterr().err


def test_native_sets_grow_convert_in_parts_and_refuse_other_bands(tmp_path):
    files = {f"{n}.tif": tiff(scene(n, bands=5)) for n in range(8)}
    convert(folder(tmp_path, files), out=tmp_path / "out", part="1/2")
    _, first = converted(tmp_path, {}, part="2/2")
    images, pixels = converted(
        tmp_path, {"8.tif": tiff(scene(8, bands=5)), "odd.tif": tiff(FIVE[..., :2])}, append=True, pixels="native"
    )
    assert pixels == first and len(images) == 9
    assert all(np.array_equal(images[f"{n}.tif"], scene(n, bands=5)) for n in range(9))
    assert (tmp_path / "out/skipped.txt").read_text() == "odd.tif: it has 2 bands, and the data set has 5\n"
    with pytest.raises(FastloadError, match="Give all parts one, such as this part's --range"):
        convert(tmp_path / "in", out=tmp_path / "parts", part="1/2", pixels="rgb8")
    convert(tmp_path / "in", out=tmp_path / "rgb", pixels="rgb8")
    with pytest.raises(FastloadError, match=r"holds 5 bands of uint16 \(1, 2, 3, 4, 5\), and .* holds 8-bit RGB"):
        Loader([tmp_path / "out", tmp_path / "rgb"])


def test_the_bytes_do_not_depend_on_workers(tmp_path):
    source = folder(tmp_path, {f"{n}.tif": tiff(scene(n, bands=5)) for n in range(40)})
    for workers in (1, 3):
        convert(source, out=tmp_path / str(workers), workers=workers, val_fraction=0.2)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "3")
    assert Beton(tmp_path / "1/train.beton").pixels == Beton(tmp_path / "1/val.beton").pixels


def test_arrays_and_tensors_of_bands_with_a_mask(tmp_path):
    for image in (FIVE, PLANES, torch.from_numpy(PLANES.astype("f4"))):
        sample = {"image": image, "mask": FIVE[..., 0] > 2000}
        path = convert([sample], out=tmp_path, overwrite=True, band_names=list("abcde"))["train"]
        assert np.array_equal(Beton(path)[0]["image"], FIVE) and Beton(path).pixels.bands == tuple("abcde")
    [batch] = Loader(path, recipe=CenterCrop(size=(40, 50), resize=40), fields=["mask"])
    assert np.array_equal(batch.fields["mask"][0], sample["mask"])


def test_native_rgb_is_raw_or_the_very_jpeg(tmp_path):
    jpeg, photo = encoded(picture(0)), picture(1, 100, 90)
    files = {"a.jpg": jpeg, "b.png": encoded(photo, "PNG"), "c.png": encoded(photo.convert("L"), "PNG")}
    images, pixels = converted(tmp_path, files, pixels="native")
    assert str(pixels) == "8-bit RGB" and jpeg in (tmp_path / "out/train.beton").read_bytes()
    assert np.array_equal(images["b.png"], photo) and np.array_equal(images["c.png"][..., 1], photo.convert("L"))


def claiming(**tags):
    with tifffile.TiffFile(
        file := io.BytesIO(tiff(FIVE, photometric="minisblack", planarconfig="contig", metadata=None)), mode="r+b"
    ) as opened:
        for name, value in tags.items():
            opened.pages[0].tags[name].overwrite(value, dtype="I")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(scene(0, 4, 4, 65)), "65 bands or pages, and the limit is 64"),
        (tiff(np.zeros((70, 8, 8), "u2"), photometric="minisblack"), "pages or frames cannot be bands"),
        (claiming(ImageWidth=90_000, ImageLength=90_000), "limit of 500 megapixels; cut it up with --tile"),
        (tiff(FIVE)[:-900], "truncated"),
        (tiff(PLANES, imagej=True)[:9000], "truncated"),
        (tiff(FIVE[..., 0] * 1j), "only real numbers"),
    ],
    ids=range(6),
)
def test_unusable_rasters_are_named_with_the_reason(tmp_path, content, reason):
    with pytest.raises(FastloadError, match=f"image.dat: .*{reason}"):
        converted(tmp_path, {"image.dat": content, "sound.tif": tiff(FIVE)}, pixels="native", on_error="fail")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"range": "9:1"}, "two rising numbers"),
        ({"range": "0:inf"}, "two rising numbers"),
        ({"pixels": "nativ"}, "Did you mean 'native'"),
        ({"band_names": "a,b"}, "has 2 name.*have 5 band"),
        ({"quality": 90}, "without loss"),
        ({"mpp": 0.5}, "goes with --tile"),
        ({"bands": "("}, "no regular expression"),
        ({"bands": "{band}.png"}, "fits none of the files, such as a.tif"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(FastloadError, match=message):
        converted(tmp_path, {"a.tif": tiff(FIVE)}, **options)


@pytest.mark.parametrize(
    ("module", "content", "extra"),
    [
        ("pydicom", bytes(128) + b"DICM", "dicom"),
        ("pillow_heif", b"\0\0\0\x18ftypheic", "photos"),
        ("pillow_jxl", b"\xff\x0a\0", "photos"),
    ],
)
def test_a_missing_extra_gives_its_install_line(tmp_path, monkeypatch, capsys, module, content, extra):
    monkeypatch.setitem(sys.modules, module, None)
    converted(tmp_path, {"a.jpg": encoded(picture(0)), "b": content}, quiet=True)
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


@pytest.mark.parametrize("format", ["HEIF", "JXL"])
def test_heic_and_jpeg_xl_come_out_upright(tmp_path, format):
    require("pillow_heif").register_heif_opener()
    require("pillow_jxl")
    photo, exif = picture(3, 120, 90), Image.Exif()
    assert mean_error(stored(tmp_path, encoded(photo, format, quality=95))[0], photo) < 10
    exif[0x0112] = 6
    if format == "HEIF":
        content = encoded(photo, format, quality=95, exif=exif.tobytes())
    else:
        content = bytes(imagecodecs.jpegxl_encode_jpeg(encoded(photo, quality=95, exif=exif)))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(photo, "PNG", exif=exif))))
    assert mean_error(stored(tmp_path, content)[0], upright) < 10
