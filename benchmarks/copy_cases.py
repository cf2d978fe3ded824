"""Copies and near misses of photographs, for benchmarks/copies.py."""

import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageEnhance, ImageOps

_WORDS = "the of a model image batch step node rank loader weights crop sample pixel trains reads and every"


class Case(NamedTuple):
    kind: str
    is_copy: bool
    first: str  # This is the name of an image that several cases share.
    second: bytes


def cases(paths: list[Path], number: int) -> tuple[dict[str, bytes], list[Case]]:
    """The first images by name, and the cases of one photograph. The next four photographs supply what differs."""
    photo, *others = (Image.open(paths[(number + step) % len(paths)]).convert("RGB") for step in range(5))
    chance = random.Random(number)
    place = chance.random(), chance.random()
    firsts = {
        "photo": photo,
        "wide": _joined([others[0], photo, others[1]]),
        "tall": _joined([others[0], photo, others[1]], is_tall=True),
        "tile": _part(photo, 0, 0.2, 0.6, 0.8),
        "scene": _with_subject(photo, others[0], 1 / 3, place),
        "product": _with_subject(Image.new("RGB", (500, 500), "white"), photo, 1 / 3, (0.5, 0.5)),
        "page": _page(photo, chance),
        "strip": _joined([photo, *others, *others[::-1]]),
    }
    near_misses = [
        ("Wide, with the same middle third", "wide", _joined([others[2], photo, others[3]])),
        ("Tall, with the same middle third", "tall", _joined([others[2], photo, others[3]], is_tall=True)),
        ("Wide, with two thirds the same", "wide", _joined([others[0], photo, others[3]])),
        ("One half the same", "photo", _with_other_half(photo, others[0])),
        ("Neighbouring crops that share a half", "tile", _part(photo, 0.3, 0.2, 0.9, 0.8)),
        ("Neighbouring crops that share three quarters", "tile", _part(photo, 0.15, 0.2, 0.75, 0.8)),
        ("The same background, another subject", "scene", _with_subject(photo, others[1], 1 / 3, place)),
        ("A small subject added", "photo", _with_subject(photo, others[1], 1 / 8, place)),
        ("Another subject on white", "product", _with_subject(firsts["product"], others[0], 1 / 3, (0.5, 0.5))),
        ("Another text under the same picture", "page", _page(photo, chance)),
    ]
    made = [*_copies(firsts), *(Case(kind, False, first, _saved(image)) for kind, first, image in near_misses)]
    made += [
        Case("Thumbnail of 120 px, nine times as wide as high", True, "strip", _thumbnail(firsts["strip"], 120)),
        Case("10% cut from each edge", True, "photo", _saved(_part(photo, 0.1, 0.1, 0.9, 0.9))),
        Case("Made grey", True, "photo", _saved(photo.convert("L"))),
    ]
    return {name: _saved(image, quality=95) for name, image in firsts.items()}, made


def _copies(firsts: dict[str, Image.Image]) -> Iterator[Case]:
    photo = firsts["photo"]
    brighter = ImageEnhance.Contrast(ImageEnhance.Brightness(photo).enhance(1.1)).enhance(1.1)
    red, green, blue = ImageEnhance.Color(photo).enhance(1.2).split()
    warmer = Image.merge("RGB", (red.point(lambda value: value * 1.05), green, blue.point(lambda value: value * 0.95)))
    of_photo = {
        "Thumbnail of 256 px": _thumbnail(photo, 256, Image.Resampling.BILINEAR),
        "Thumbnail of 120 px": _thumbnail(photo, 120),
        "Thumbnail of 64 px": _thumbnail(photo, 64),
        "Stretched to a square": _saved(photo.resize((224, 224))),
        "JPEG of quality 30": _saved(photo, quality=30),
        "WebP": _saved(photo, "WEBP", quality=60, method=0),
        "GIF": _saved(photo.quantize(method=Image.Quantize.FASTOCTREE), "GIF"),
        "Brightness and contrast up by 10%": _saved(brighter),
        "Warmer and more saturated": _saved(warmer),
        "Mirrored": _saved(ImageOps.mirror(photo)),
        "3% cut from each edge": _saved(_part(photo, 0.03, 0.03, 0.97, 0.97)),
        "10% cut from one edge": _saved(_part(photo, 0, 0, 1, 0.9)),
    }
    yield from (Case(kind, True, "photo", content) for kind, content in of_photo.items())
    for shape in ("wide", "tall"):
        yield Case(f"Thumbnail of 120 px, {shape}", True, shape, _thumbnail(firsts[shape], 120))


def _saved(image: Image.Image, format: str = "JPEG", quality: int = 90, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), format, quality=quality, **options)
    return buffer.getvalue()


def _thumbnail(image: Image.Image, long_side: int, method: Image.Resampling = Image.Resampling.LANCZOS) -> bytes:
    return _saved(ImageOps.contain(image, (long_side, long_side), method), quality=75)


def _part(image: Image.Image, left: float, top: float, right: float, bottom: float) -> Image.Image:
    """The edges are shares of the image's sides."""
    width, height = image.size
    return image.crop((round(left * width), round(top * height), round(right * width), round(bottom * height)))


def _joined(images: list[Image.Image], is_tall: bool = False) -> Image.Image:
    side = 300
    joined = Image.new("RGB", (side, side * len(images)) if is_tall else (side * len(images), side))
    for number, image in enumerate(images):
        joined.paste(ImageOps.fit(image, (side, side)), (0, side * number) if is_tall else (side * number, 0))
    return joined


def _with_other_half(image: Image.Image, other: Image.Image) -> Image.Image:
    changed, middle = image.copy(), image.width // 2
    changed.paste(ImageOps.fit(other, (image.width - middle, image.height)), (middle, 0))
    return changed


def _with_subject(image: Image.Image, subject: Image.Image, share: float, place: tuple[float, float]) -> Image.Image:
    """The subject is an ellipse with that share of each side. A `place` of (0, 0) is the top left corner."""
    width, height = round(share * image.width), round(share * image.height)
    ImageDraw.Draw(mask := Image.new("L", (width, height))).ellipse((0, 0, width, height), 255)
    corner = round(place[0] * (image.width - width)), round(place[1] * (image.height - height))
    changed = image.copy()
    changed.paste(ImageOps.fit(subject, (width, height)), corner, mask)
    return changed


def _page(image: Image.Image, chance: random.Random) -> Image.Image:
    page = Image.new("RGB", (420, 600), "white")
    page.paste(ImageOps.fit(image, (340, 240)), (40, 40))
    lines = (" ".join(chance.choices(_WORDS.split(), k=8)) for _ in range(14))
    ImageDraw.Draw(page).multiline_text((40, 300), "\n".join(lines), "black", font_size=15)
    return page


def write(paths: list[Path], folder: Path) -> list[tuple[str, bool, str, str]]:
    """Fills the folders "firsts" and "seconds". Returns each case's kind, whether it is a copy, and its two names."""
    listed = []
    for side in ("firsts", "seconds"):
        (folder / side).mkdir(parents=True, exist_ok=True)
    for number in range(len(paths)):
        firsts, made = cases(paths, number)
        for name, content in firsts.items():
            (folder / "firsts" / f"{number}-{name}.jpg").write_bytes(content)
        for place, case in enumerate(made):
            name = f"{number}-{place}.{str(Image.open(io.BytesIO(case.second)).format).lower()}"
            (folder / "seconds" / name).write_bytes(case.second)
            listed.append((case.kind, case.is_copy, f"{number}-{case.first}.jpg", name))
    return listed
