"""The commands that run a trained model on images."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fastload.cli import options

Precision = Annotated[str, Option(metavar="fp32|bf16", help="On GPUs bf16 is faster, but exact to only two digits.")]


def embed(
    model: options.Model,
    data: options.Images,
    out: Annotated[Path, Option(metavar="FILE", help="A .npz or .parquet file.")],
    patches: Annotated[bool, Option("--patches", help="Write the features of every patch too.")] = False,
    size: options.Size = None,
    split: options.Split = None,
    precision: Precision = "fp32",
    heads: options.Heads = None,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Write each image's vector, source and label. The same command resumes."""
    from fastload.inference import embedding
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    chosen = embedding.Options(size, split, patches, precision, heads)
    embedding.embed(model, location_of(data), out, Cache(cache, cache_gb), chosen)


def similar(
    model: options.Model,
    data: options.Images,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The table of pairs.")],
    to: Annotated[str | None, Option(metavar="OTHER", help="Pair the images with these, not with each other.")] = None,
    threshold: Annotated[float, Option(metavar="T", help="The least similarity of a pair's pixels.")] = 0.9,
    size: Annotated[int | None, Option(metavar="PX", help="The model's input size. Default: about 56.")] = None,
    split: options.Split = None,
    precision: Precision = "fp32",
    heads: options.Heads = None,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """List near-duplicates within a set of images, or between two."""
    from fastload.inference import similar as searching
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    chosen = searching.Options(None if to is None else location_of(to), threshold, size, split, precision, heads)
    searching.similar(model, location_of(data), out, Cache(cache, cache_gb), chosen)


def show(
    model: options.Model,
    data: options.Images,
    out: Annotated[Path, Option(metavar="FILE.html", help="The page.")],
    count: Annotated[int, Option(metavar="N", help="Images that get a row of pictures.")] = 24,
    sample: Annotated[int, Option(metavar="N", help="Images on the map, among which neighbours are sought.")] = 1000,
    size: options.Size = None,
    split: options.Split = None,
    heads: options.Heads = None,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
) -> None:
    """Write a page with pictures of what a model sees."""
    from fastload.inference import showing
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    chosen = showing.Options(count, sample, size, split, heads)
    showing.show(model, location_of(data), out, Cache(cache, cache_gb), chosen)
