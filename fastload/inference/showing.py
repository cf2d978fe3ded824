"""`fastload show`: a page of what a model sees in some images, and a map of their vectors."""

import colorsys
from contextlib import closing
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.beton.layout import PRESENT
from fastload.evaluation import feature_maps
from fastload.files import write_atomically
from fastload.inference.embeddings.saved_job import SavedJob
from fastload.inference.inputs import Crops, Indices, Inputs
from fastload.inference.job import Job
from fastload.inference.vectors import report_skipped
from fastload.loader.augment.views import sides_of
from fastload.models import outputs
from fastload.runs import pages
from fastload.runs.pages import as_text
from fastload.runs.preview import Display, display_for
from fastload.terminal import progress, say
from fastload.weights import sizes
from fastload.wording import counted

_NEIGHBOURS, _LARGE, _SMALL = 5, 168, 112
_MAP_WIDTH, _MAP_HEIGHT, _ON_MAP = 1000, 600, 44
_MOST_IN_LEGEND = 20
_STYLE = """
.row{display:flex;flex-wrap:wrap;gap:6px;align-items:end}figure{margin:0}figure img{display:block}
h3{font-size:14px;margin:18px 0 4px;overflow-wrap:anywhere}figcaption{font-size:12px;color:#495057}
svg{width:100%;background:#f8f9fa}small{margin-right:12px;overflow-wrap:anywhere}
"""


_ON_THE_MODELS_PICTURES = (
    "<b>Components</b>: similar colours mark patches with similar features. <b>Attention</b>, of a DINOv2 ViT: the "
    "bright patches are those that its last block uses for the image's vector. "
)


class _Sample(NamedTuple):
    indices: Indices
    vectors: Tensor
    thumbnails: list[bytes]  # These are JPEGs.

    def shuffled(self) -> "_Sample":
        """In a random order, the first few images are a fair sample too."""
        order = np.random.default_rng(0).permutation(len(self.indices))
        return _Sample(self.indices[order], self.vectors[order], [self.thumbnails[place] for place in order])


def show(job: Job | SavedJob, inputs: Inputs, count: int, sample_size: int, out: Path) -> None:
    display = display_for(inputs.pixels, job.view, job.rgb_bands)
    chosen = inputs.fair_sample(max(sample_size, count))
    if isinstance(job, SavedJob):
        sample = _saved_sample(job, inputs, display, chosen).shuffled()
        jpegs = _photos(job, inputs, display, sample.indices[:count], _LARGE)
        pictures, legend = [pages.figure(jpeg, "Image", "Image") for jpeg in jpegs], ""
    else:
        sample = _computed_sample(job, inputs, display, chosen).shuffled()
        pictures, legend = _models_pictures(job, inputs, display, sample.indices[:count]), _ON_THE_MODELS_PICTURES
    among = f"{len(sample.indices):,} of the " if len(sample.indices) < len(inputs) else "the "
    seen = "all" if job.view.squash and job.view.short_side == min(sides_of(job.view.size)) else "the centre"
    body = (
        f"<p>The model sees {seen} of each image at {sizes.as_given(job.view.size)} px. The map and the neighbours are "
        f"of {among}{counted(len(inputs), 'image')} in {as_text(inputs.name)}.</p><h2>Map</h2><p>The axes are the "
        "two directions in which the vectors vary most. Point at a dot or a picture to see its name.</p>"
        f"{_map(inputs, sample)}<h2>Images</h2><p>{legend}The nearest other images follow, each with its cosine.</p>"
        f"{_rows(inputs, sample, pictures)}"
    )
    write_atomically(out, pages.page(f"What {job.name} sees", _STYLE, body))
    say(f"Wrote {out}. Open it in a browser.")


def _saved_sample(job: SavedJob, inputs: Inputs, display: Display, indices: Indices) -> _Sample:
    kept, rows = job.file.usable(inputs, indices)
    vectors = F.normalize(torch.from_numpy(job.file.array("embeddings").take(rows)), dim=1)
    return _Sample(kept, vectors, _photos(job, inputs, display, kept, _SMALL))


def _photos(job: SavedJob, inputs: Inputs, display: Display, indices: Indices, side: int) -> list[bytes]:
    batches = job.images(inputs, indices, job.view)
    return [pages.as_jpeg(photo) for images in batches for photo in feature_maps.photos(images, display, side)]


def _computed_sample(job: Job, inputs: Inputs, display: Display, indices: Indices) -> _Sample:
    def look(model: nn.Module, crops: Crops) -> tuple[list[Tensor], list[bytes], dict[int, str]]:
        if not len(crops.images):
            return [], [], crops.skipped
        thumbnails = [pages.as_jpeg(photo) for photo in feature_maps.photos(crops.images, display, _SMALL)]
        return list(F.normalize(outputs.vectors(model, crops.images), dim=1).cpu()), thumbnails, crops.skipped

    vectors, thumbnails, skipped = [], [], dict[int, str]()
    with progress(len(indices), passing=True) as update, closing(job.run(look, inputs, indices)) as results:
        for done, (more_vectors, more_thumbnails, more_skipped) in results:
            vectors += more_vectors
            thumbnails += more_thumbnails
            skipped |= more_skipped
            update(done, f"{done:,}/{len(indices):,} images")
    report_skipped(inputs, skipped, len(indices))
    return _Sample(indices[~np.isin(indices, list(skipped))], torch.stack(vectors), thumbnails)


def _models_pictures(job: Job, inputs: Inputs, display: Display, indices: Indices) -> list[str]:
    def look(model: nn.Module, crops: Crops) -> list[str]:
        rows = []
        for image, photo in zip(crops.images, feature_maps.photos(crops.images, display, _LARGE), strict=True):
            pictures = {"Image": photo} | feature_maps.look_at(model, image, _LARGE)
            rows.append("".join(pages.figure(pages.as_jpeg(each), name, name) for name, each in pictures.items()))
        return rows

    return [row for _, rows in job.run(look, inputs, indices) for row in rows]


def _rows(inputs: Inputs, sample: _Sample, own: list[str]) -> str:
    """`own` has the pictures of each of the sample's first images. Its neighbours follow them."""
    cosines, places = feature_maps.nearest_others(sample.vectors, len(own), _NEIGHBOURS)
    parts = []
    for index, pictures, its_cosines, its_places in zip(sample.indices, own, cosines, places.tolist(), strict=False):
        neighbours = "".join(
            pages.figure(sample.thumbnails[place], _name(inputs, sample.indices[place]), f"{cosine:.2f}")
            for cosine, place in zip(its_cosines, its_places, strict=True)
        )
        parts.append(f"<h3>{as_text(_name(inputs, index))}</h3><div class=row>{pictures}{neighbours}</div>")
    return "".join(parts)


def _name(inputs: Inputs, index: int) -> str:
    """Captions an image with its path, and with its class unless the path already shows that."""
    source, [label] = inputs.source(int(index)), _class_names(inputs, np.array([index]))
    return f"{source} ({label})" if label and label not in source.split("/") else source


def _class_names(inputs: Inputs, indices: Indices) -> list[str]:
    labels, names = inputs.labels(indices), dict(enumerate(inputs.classes)) | {-1: ""}
    if labels.dtype == np.int8 and labels.shape[1:] == (len(inputs.classes),):  # An image may have several.
        return ["|".join(compress(inputs.classes, row == PRESENT)) for row in labels]
    return [names.get(label, str(label)) if labels.dtype.kind == "i" and labels.ndim == 1 else "" for label in labels]


def _map(inputs: Inputs, sample: _Sample) -> str:
    """Every image is a dot in its class's colour. Some are shown in their places too, where they hide no other."""
    points = feature_maps.principal_components(sample.vectors, 2).numpy()
    points = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    points = points * (_MAP_WIDTH - _ON_MAP, _MAP_HEIGHT - _ON_MAP) + _ON_MAP / 2
    labels = _class_names(inputs, sample.indices)
    colours = {name: _colour(number) for number, name in enumerate(sorted(set(labels) - {""}))}
    dots, pictures, taken = [], [], np.empty((0, 2))
    for (x, y), index, label, thumbnail in zip(points, sample.indices, labels, sample.thumbnails, strict=True):
        title = f"<title>{as_text(_name(inputs, index))}</title>"
        dots.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colours.get(label, "#868e96")}">{title}</circle>')
        if (np.abs(taken - (x, y)).max(1) > 1.6 * _ON_MAP).all():
            taken = np.vstack([taken, (x, y)])
            place = f'x="{x - _ON_MAP / 2:.1f}" y="{y - _ON_MAP / 2:.1f}" width="{_ON_MAP}" height="{_ON_MAP}"'
            pictures.append(f'<image {place} href="{pages.data_url(thumbnail)}">{title}</image>')
    legend = "".join(f'<small style="color:{colour}">● {as_text(name)}</small> ' for name, colour in colours.items())
    return (
        f'<svg viewBox="0 0 {_MAP_WIDTH} {_MAP_HEIGHT}" role="img" aria-label="A map of the vectors">'
        f"{''.join(dots + pictures)}</svg>{legend if len(colours) <= _MOST_IN_LEGEND else ''}"
    )


def _colour(number: int) -> str:
    """Steps of the golden ratio keep the hues of any number of classes apart."""
    channels = colorsys.hls_to_rgb(number * 0.618 % 1, (0.45, 0.32)[number // 5 % 2], 0.75)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
