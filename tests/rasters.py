"""Scientific images, drawn and saved as their fields save them."""

import io

import numpy as np
import tifffile

from fastload import ops

EVERY_BAND_OPERATION = [
    ops.RandomResizedCrop(),
    ops.HorizontalFlip(),
    ops.QuarterTurns(),
    ops.Rotate(probability=0.5),
    ops.ColorJitter(hue=0),
    ops.BandJitter(),
    ops.BandDrop(probability=0.5),
    ops.GaussianBlur(),
    ops.Solarize(probability=0.3),
    ops.RandomErasing(probability=0.5),
]


def scene(seed, height=40, width=50, bands=1, dtype=np.uint16, white=4000):
    """(height, width, bands) of waves and grain. Each band has a level of its own."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width][..., None]
    waves = np.sin(y * random.uniform(0.02, 0.3, bands) + x * random.uniform(0.02, 0.3, bands) + random.uniform(0, 6))
    levels = (0.5 + 0.4 * waves + random.uniform(-0.01, 0.01, waves.shape)) * np.linspace(1, 0.5, bands)
    return (white * levels).astype(dtype)


def tiff(values, no_data=None, **options):
    """Without options, a last axis holds the bands."""
    if not options:
        values, options = values.squeeze(), {"photometric": "minisblack"}
        options |= {"planarconfig": "contig"} if values.ndim == 3 else {}
    tags = [] if no_data is None else [(42113, "s", 0, str(no_data), True)]
    tifffile.imwrite(file := io.BytesIO(), values, extratags=[*tags, *options.pop("extratags", ())], **options)
    return file.getvalue()


def dicom(values, photometric="MONOCHROME2", bits=16, compression=None, **attributes):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits)
    for name, value in attributes.items():
        setattr(dataset, name, value)
    if compression:
        dataset.compress(getattr(pydicom.uid, compression))
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def slide(seed, height=512, width=768, profile=None):
    """An Aperio pyramid at 0.5 µm a pixel. It has tissue in its upper left quarter, and glass elsewhere."""
    pixels = np.full((height, width, 3), 240, np.uint8)
    pixels[: height // 2, : width // 2] = scene(seed, height // 2, width // 2, 3, np.uint8, 120) + np.array(
        [100, 20, 90]
    )
    options = {"photometric": "rgb", "tile": (128, 128), "compression": "deflate", "metadata": None}
    options["iccprofile"] = profile
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(pixels, description=f"Aperio Image Library\n{width}x{height} |AppMag = 20|MPP = 0.5", **options)
        writer.write(pixels[::4, ::4], description="Aperio Image Library\nreduced", **options)
    return file.getvalue()
