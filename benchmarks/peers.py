"""Each loader under test, as a function that sets it up and returns `epoch()`, which counts the images that it made.

All get one worker thread. Each imports its library only when called, in a process of its own.
"""

import os
import random
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import avx2

Epoch = Callable[[], int]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Files:
    def __init__(self, folder: str | Path, transform: Callable[[Image.Image], Any]) -> None:
        self.paths, self.transform = sorted(Path(folder).iterdir()), transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), 0


def views(sizes: tuple[int, int]) -> list[tuple[int, tuple[float, float], float, float]]:
    """Size, area range, and the probabilities of blur and solarising."""
    return [(sizes[0], (0.32, 1), 1, 0), (sizes[0], (0.32, 1), 0.1, 0.2), *[(sizes[1], (0.05, 0.32), 0.5, 0)] * 8]


def fastload(beton: Path, batch: int, recipe: Any, dtype: str = "float32") -> Epoch:
    import torch

    from fastload import Loader
    from fastload.loader.native import loading
    from fastload.loader.native.jpeg import decoding

    loading.load([decoding.decode])  # Otherwise a helper process would compile it during the first turns.
    loader = Loader(beton, recipe=recipe, batch_size=batch, num_workers=1, dtype=getattr(torch, dtype))
    return lambda: sum(len(labels) for _, labels in loader)


def official(folder: Path, batch: int, sizes: tuple[int, int], workers: int = 0) -> Epoch:
    """DINOv2's Pillow and torchvision pipeline. With no worker process it is spared the cost of passing batches."""
    import torchvision.transforms as T
    from torch.utils.data import DataLoader

    chains = [
        T.Compose([
            T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([T.GaussianBlur(9, (0.1, 2))], blur),
            *([T.RandomSolarize(128, solarize)] if solarize else []),
            T.ToTensor(),
            T.Normalize(MEAN, STD),
        ])
        for size, scale, blur, solarize in views(sizes)
    ]  # fmt: skip
    files: Any = Files(folder, lambda image: [chain(image) for chain in chains])
    processes = (
        {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    )
    loader = DataLoader(files, batch, shuffle=True, drop_last=True, **processes)
    return lambda: sum(len(labels) for _, labels in loader)


def dali(folder: Path, batch: int, sizes: tuple[int, int], gpu: bool = False, threads: int = 1) -> Epoch:
    """DALI's own operators. Its colour twist is one linear map, which is less work than jitter with a true hue."""
    from nvidia.dali import fn, pipeline_def, types

    files = [str(path) for path in sorted(folder.iterdir())]

    def chance(probability: float) -> Any:
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def around(centre: float, reach: float) -> Any:
        return fn.random.uniform(range=(centre - reach, centre + reach))

    def view(image: Any, size: int, scale: tuple[float, float], blur: float, solarize: float) -> Any:
        crop = fn.random_resized_crop(
            image, size=size, random_area=scale, interp_type=types.INTERP_CUBIC, antialias=True
        )
        if chance(0.8):
            crop = fn.color_twist(
                crop, brightness=around(1, 0.4), contrast=around(1, 0.4), saturation=around(1, 0.2), hue=around(0, 36)
            )
        if chance(0.2):
            crop = fn.saturation(crop, saturation=0)
        if chance(blur):
            crop = fn.gaussian_blur(crop, window_size=9, sigma=around(1.05, 0.95))
        if solarize:  # noqa: SIM102 (the outer test is Python's, the inner one DALI's)
            if chance(solarize):
                folded = [min(level, 255 - level) for level in range(256)]
                crop = fn.lookup_table(crop, keys=list(range(256)), values=folded, dtype=types.UINT8)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return fn.crop_mirror_normalize(crop, mirror=fn.random.coin_flip(), mean=mean, std=std)

    @pipeline_def(batch_size=batch, num_threads=threads, device_id=0 if gpu else None, enable_conditionals=True)
    def graph() -> Any:
        jpegs, _ = fn.readers.file(files=files, random_shuffle=True, initial_fill=len(files))
        image = fn.decoders.image(jpegs, device="mixed" if gpu else "cpu")
        return tuple(view(image, *settings) for settings in views(sizes))

    pipeline = graph()
    pipeline.build()
    return lambda: sum(len(pipeline.run()[0]) for _ in range(len(files) // batch))


def ffcv(beton: Path, batch: int) -> Epoch:
    """Its resize is an area filter, which is less work than antialiased bicubic."""
    from ffcv import Loader
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor, ToTorchImage

    pipelines = {
        "image": [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip(), ToTensor(), ToTorchImage()],
        "label": [IntDecoder(), ToTensor()],
    }
    loader = Loader(str(beton), batch, num_workers=1, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: sum(len(labels) for _, labels in loader)


def albumentations_chains(sizes: tuple[int, int] | None) -> list[Any]:
    """One for each of DINOv2's crops, or without `sizes` one for a plain random crop.

    They follow its guide to speed: crop first, bytes until the end, and no OpenCV threads. OpenCV's cubic resize does
    not antialias, which is less work than fastload's.
    """
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise importing it asks the package index for news.
    import albumentations as A
    import cv2

    avx2.hold_albumentations()
    cv2.setNumThreads(0)
    cv2.ocl.setUseOpenCL(False)

    def chain(size: int, scale: tuple[float, float], *steps: Any) -> Any:
        crop = A.RandomResizedCrop((size, size), scale, interpolation=cv2.INTER_CUBIC)
        return A.Compose([crop, A.HorizontalFlip(), *steps, A.Normalize(MEAN, STD), A.ToTensorV2()])

    if sizes is None:
        return [chain(224, (0.08, 1))]
    return [
        chain(
            size,
            scale,
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((9, 9), (0.1, 2), p=blur),
            *([A.Solarize((0.5, 0.5), p=solarize)] if solarize else []),
        )
        for size, scale, blur, solarize in views(sizes)
    ]


def albumentations(folder: Path, batch: int, sizes: tuple[int, int]) -> Epoch:
    """It is given a fast decoder."""
    import simplejpeg
    from torch.utils.data import DataLoader

    chains = albumentations_chains(sizes)

    class Crops(Files):
        def __getitem__(self, index: int) -> tuple[Any, int]:
            pixels = simplejpeg.decode_jpeg(self.paths[index].read_bytes(), strict=False)
            return self.transform(pixels), 0

    files: Any = Crops(folder, lambda pixels: [chain(image=pixels)["image"] for chain in chains])
    loader = DataLoader(files, batch, shuffle=True, drop_last=True)
    return lambda: sum(len(labels) for _, labels in loader)


def turboloader(folder: Path, batch: int) -> Epoch:
    """The fused path of its README. It does not antialias by default, which is less work than fastload's."""
    import turboloader

    with tarfile.open(path := folder.with_suffix(".tar"), "w", dereference=True) as archive:
        for file in sorted(folder.iterdir()):
            archive.add(file, file.name)
    options = {"image_size": 224, "output_format": "pytorch", "shuffle": True, "train_aug": True}
    loader = turboloader.DataLoader(str(path), batch, 1, transform=turboloader.ImageNetNormalize(), **options)
    return lambda: sum(len(images) for images, _ in loader)


def spdl(folder: Path, batch: int) -> Epoch:
    """FFmpeg's filters crop and resize. It gives bytes, so normalising is left to a GPU and is not counted."""
    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder
    from torchvision.transforms import RandomResizedCrop

    def decode(path: Path) -> Any:
        packets = spdl.io.demux_image(str(path))
        shape = torch.empty(0, packets.height, packets.width)
        top, left, height, width = RandomResizedCrop.get_params(shape, (0.08, 1), (3 / 4, 4 / 3))
        flip = "hflip," if random.random() < 0.5 else ""
        filters = f"crop={width}:{height}:{left}:{top},{flip}scale=224:224:flags=bicubic,format=pix_fmts=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=filters)

    def epoch() -> int:
        builder = PipelineBuilder().add_source(sorted(folder.iterdir())).pipe(decode).aggregate(batch)
        pipeline = builder.pipe(spdl.io.convert_frames).pipe(spdl.io.to_torch).add_sink(3).build(num_threads=1)
        with pipeline.auto_stop():
            return sum(len(images) for images in pipeline)

    return epoch


def timm(folder: Path, batch: int) -> Epoch:
    """Its training transform with RandAugment and random erasing, and then its mixup and CutMix."""
    from timm.data import Mixup, create_transform
    from torch.utils.data import DataLoader

    transform = create_transform(
        224, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25, re_mode="pixel"
    )
    files: Any = Files(folder, transform)
    loader, mix = DataLoader(files, batch, shuffle=True, drop_last=True), Mixup(0.8, 1.0, label_smoothing=0)
    return lambda: sum(len(mix(images, labels)[1]) for images, labels in loader)


def decoding_alone(folder: Path) -> Epoch:
    import simplejpeg

    jpegs = [path.read_bytes() for path in sorted(folder.iterdir())]
    buffer = bytearray(max(3 * height * width for height, width, *_ in map(simplejpeg.decode_jpeg_header, jpegs)))
    return lambda: len([simplejpeg.decode_jpeg(jpeg, buffer=buffer, strict=False).shape for jpeg in jpegs])
