"""The commands that take a trained model."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from fastload.api.declaration import Option, command
from fastload.api.shared_options import CacheDir, CacheGb
from fastload.arguments import AnyPath
from fastload.errors import FastloadError, UsageError
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of
from fastload.wording import option

Model = Annotated[
    AnyPath, Option("A run, RUN@best, RUN@STEP, a weights file or folder, or a name on Hugging Face or in timm.")
]
ModelOrVectors = Annotated[AnyPath, Option("A model as for eval, or a .npz or .parquet file that embed has written.")]
Images = Annotated[AnyPath, Option("A folder of images, or a converted folder or beton, local or at a URL.")]
Size = Annotated[
    int | str | tuple[int, int] | None,
    Option("The model's input size, such as 224, or 224x448 with the height first. Default: its own.", "PX"),
]
Whole = Annotated[bool, Option("Stretch all of each image to that size, in place of cropping its centre.")]
Split = Annotated[str | None, Option("Which split. Default: train, or all of a plain folder.", "NAME")]
Heads = Annotated[int | None, Option("Attention heads, if the file does not say.", "N", lowest=1)]
Precision = Annotated[Literal["fp32", "bf16"], Option("On GPUs bf16 is faster, but exact to only two digits.")]


@command
def evaluate(
    model: Model,
    data: Annotated[AnyPath, Option("A converted folder, beton or URL, with labels or masks.")],
    *,
    against: Annotated[AnyPath | None, Option("Compare with this model on the same queries.", "MODEL")] = None,
    size: Size = None,
    whole: Whole = False,
    linear: Annotated[bool, Option("Train the linear probe too.")] = False,
    linear_steps: Annotated[int | None, Option("Default: ten passes, at most 12,500 steps.", "N", lowest=1)] = None,
    bank: Annotated[int | None, Option("Training images that vote. Default: all.", "N", lowest=1)] = None,
    heads: Heads = None,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> dict[str, Any]:
    """Measure a classifier or a segmenter by its answers, or a backbone by k-NN and a linear probe.

    It returns what `fastload eval --json` prints.
    """
    from fastload.evaluation import protocol, splitting
    from fastload.weights import reader

    place, fetched = location_of(data), Cache(cache, cache_gb)
    queries = splitting.open_queries(place, fetched)  # A mistake in the data's name shows before any download.
    names = [os.fspath(name) for name in (model, *filter(None, [against]))]
    weights = reader.read_all(names, heads=heads, size=size, whole=whole)
    options = protocol.Options(bank, linear, linear_steps, has_other_view=size is not None or whole)
    return protocol.evaluate(names, weights, queries, lambda: splitting.open_splits(place, fetched), options)


@command
def predict(
    model: Model,
    data: Annotated[
        AnyPath, Option("An image, a folder of images, or a converted folder or beton, local or at a URL.")
    ],
    *,
    out: Annotated[AnyPath | None, Option("A .csv file, or a folder for masks.", "PATH", is_required=True)] = None,
    top: Annotated[
        int | None,
        Option(
            "Give each image at most its N likeliest labels. Default: 1, unless it may have several.", "N", lowest=1
        ),
    ] = None,
    threshold: Annotated[
        float | None, Option("Give the labels of at least this probability. Default: 0.5 if there may be several.", "P")
    ] = None,
    size: Size = None,
    whole: Whole = False,
    split: Split = None,
    precision: Precision = "fp32",
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> Any:
    """Write a classifier's labels, or a segmenter's mask, for each image. The same command resumes.

    It returns the path `out`. Without that, it writes nothing and cannot resume, and returns a list of (source, label,
    probability). An image that gets no label has one entry, with None for both. A segmenter's list has (source, mask).
    """
    from fastload.inference import predicting
    from fastload.inference.job import ModelOptions, PredictingJob, Wanted

    path, fetched = None if out is None else Path(out), Cache(cache, cache_gb)
    with PredictingJob.started(ModelOptions(model, size, None, precision, whole), path) as job:
        return predicting.predict(job, lambda: job.open(data, split, fetched), Wanted(path, top, threshold))


@command
def embed(
    model: ModelOrVectors,
    data: Images,
    *,
    out: Annotated[AnyPath | None, Option("A .npz or .parquet file.", "FILE", is_required=True)] = None,
    append: Annotated[bool, Option("Add the images that the file lacks, and compute no others.")] = False,
    pool: Annotated[bool, Option("Write one mean vector for each video, patient or other group.")] = False,
    group: Annotated[str | None, Option("Pool by this pattern in the paths, such as {group}/*.", "PATTERN")] = None,
    patches: Annotated[bool, Option("Write the features of every patch too.")] = False,
    size: Size = None,
    whole: Whole = False,
    split: Split = None,
    precision: Precision = "fp32",
    heads: Heads = None,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> Any:
    """Write each image's vector, source and label. The same command resumes.

    It returns the path `out`. Without that, it writes nothing and cannot resume, and returns a dict of the arrays
    "embeddings", "sources", "labels" and "classes", and "patches" if asked for. Pooled groups have "counts" too.
    """
    from fastload.inference.embeddings import embedding, pooling, saved_job, writing
    from fastload.inference.job import Job, ModelOptions

    path, fetched = None if out is None else Path(out), Cache(cache, cache_gb)
    options = ModelOptions(model, size, heads, precision, whole)
    writing.require_library(path)
    if pool:
        if patches or append:
            unused = option("patches" if patches else "append", True)
            raise UsageError(
                f"{option('pool', True)} cannot be combined with {unused}. Embed the single images with that, and then "
                "pool them, with their file in place of the model."
            )
        with saved_job.started(Job, options, path, *writing.SUFFIXES) as job:
            return pooling.pool(job, job.open(data, split, fetched), group, path)
    if group or saved_job.names_a_file(options):
        given = option("group", group) if group else "A file of vectors in place of a model"
        raise UsageError(f"{given} is for {option('pool', True)}. Add that, for one vector a group.")
    if append and path is None:
        raise UsageError(f"{option('append', True)} adds to a file. Name it with {option('out')}.")
    if path and path.exists() and not append:
        raise FastloadError(
            f"{path} already exists. Add to it with {option('append', True)}, remove it, or name another "
            f"{option('out')}."
        )
    if append and path and path.is_symlink():
        path = path.resolve()  # Otherwise the longer file would take the link's place, on the link's disk.
    with Job.started(options, path, *writing.SUFFIXES, appends=append) as job:
        return embedding.embed(job, job.open(data, split, fetched), patches, path)


@command
def similar(
    model: ModelOrVectors,
    data: Images,
    *,
    out: Annotated[AnyPath | None, Option("The table of pairs.", "FILE.csv", is_required=True)] = None,
    to: Annotated[AnyPath | None, Option("Pair the images with these, not with each other.", "OTHER")] = None,
    threshold: Annotated[float, Option("The least similarity of a pair's pixels.", "T")] = 0.9,
    size: Annotated[int | None, Option("The model's input size. Default: about 56.", "PX")] = None,
    split: Split = None,
    precision: Precision = "fp32",
    heads: Heads = None,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> Any:
    """List near-duplicates within a set of images, or between two.

    The model proposes pairs, and their pixels decide. It returns the path `out`, a .csv file. Without that, it returns
    a list of (first, second, similarity), the most similar first.
    """
    from fastload.inference import similar as searching
    from fastload.inference.candidates import WholeImageJob
    from fastload.inference.embeddings import saved_job
    from fastload.inference.job import ModelOptions

    if not 0 < threshold <= 1:
        raise UsageError(f"{option('threshold')} is a similarity above 0 and up to 1, such as 0.9, not {threshold!r}.")
    path, fetched = None if out is None else Path(out), Cache(cache, cache_gb)
    with saved_job.started(WholeImageJob, ModelOptions(model, size, heads, precision), path, ".csv") as job:
        own, other = job.open(data, split, fetched), None if to is None else job.open(to, None, fetched)
        return searching.similar(job, own, other, threshold, split, path)


@command
def show(
    model: ModelOrVectors,
    data: Images,
    *,
    out: Annotated[AnyPath, Option("The page.", "FILE.html")],
    count: Annotated[int, Option("Images that get a row of pictures.", "N", lowest=1, highest=500)] = 24,
    sample: Annotated[
        int, Option("Images on the map, among which neighbours are sought.", "N", lowest=1, highest=20_000)
    ] = 1000,
    size: Size = None,
    whole: Whole = False,
    split: Split = None,
    heads: Heads = None,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> Path:
    """Write a page with pictures of what a model sees.

    It returns `out`, an HTML file.
    """
    from fastload.inference import showing
    from fastload.inference.embeddings import saved_job
    from fastload.inference.job import Job, ModelOptions

    with saved_job.started(Job, ModelOptions(model, size, heads, whole=whole), Path(out), ".html", ".htm") as job:
        showing.show(job, job.open(data, split, Cache(cache, cache_gb)), count, sample, Path(out))
    return Path(out)


@command
def export(
    run: Model,
    *,
    format: Annotated[Literal["huggingface", "dinov2", "timm", "onnx"], Option("What to write it for.")],
    out: Annotated[AnyPath, Option("A folder for huggingface, a folder or a file for timm, else a file.", "PATH")],
    student: Annotated[bool, Option("The weights that learn, in place of their average or teacher.")] = False,
    size: Size = None,
    whole: Whole = False,
    patches: Annotated[bool, Option("For onnx: give the features of every patch too.")] = False,
    normalised: Annotated[bool, Option("For onnx: take normalised images in place of raw pixels.")] = False,
    heads: Heads = None,
) -> Path:
    """Write a model for another library, with its head and its preprocessing. Needs one CPU.

    It returns `out`.
    """
    from fastload.models.heads import PixelHead
    from fastload.weights import onnx_format, reader
    from fastload.weights.export import export_named
    from fastload.weights.onnx_graph import Interface

    name, interface = os.fspath(run), Interface(patches, normalised)
    if format == "onnx":
        onnx_format.require_installed()
    elif unused := [key for key, is_given in interface._asdict().items() if is_given]:
        raise UsageError(f"{option(unused[0], True)} is for {option('format', 'onnx')}. Leave it out.")
    weights = reader.read_named(name, student=student, heads=heads, size=size, whole=whole)
    if whole and format == "onnx" and isinstance(weights.head, PixelHead):
        raise UsageError(f"{name} is a segmenter, which crops nothing. Leave out {option('whole', True)}.")
    export_named(name, weights, format, Path(out), interface)
    return Path(out)
