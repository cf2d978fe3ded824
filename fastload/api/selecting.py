"""The command that chooses what to train on."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated

from fastload.api.declaration import Option, command
from fastload.api.shared_options import CacheDir, CacheGb
from fastload.arguments import AnyPath
from fastload.errors import UsageError
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of
from fastload.terminal import warn
from fastload.wording import option

_LIKENESS = 0.8  # It is far below that of copies, since to miss a test image is worse than to drop a few more.


@command
def select(
    data: Annotated[AnyPath, Option("A converted folder, a beton or a selection, local or at a URL.")],
    *,
    out: Annotated[AnyPath, Option("The folder of the selection.", "DIR")],
    model: Annotated[AnyPath | None, Option("The model whose vectors are compared, as for embed.", "MODEL")] = None,
    vectors: Annotated[AnyPath | None, Option("Take the vectors from this file of embed.", "FILE")] = None,
    dedupe: Annotated[
        float | None, Option("Of images whose vectors have at least this cosine, keep the largest. Try 0.95.", "T")
    ] = None,
    not_like: Annotated[
        AnyPath | Sequence[AnyPath] | None,
        Option("Drop what resembles any of these images, or a file of embed. May be repeated.", "OTHER", repeats=True),
    ] = None,
    likeness: Annotated[
        float | None, Option(f"The least cosine that counts for {option('not_like')}. Default: {_LIKENESS}.", "T")
    ] = None,
    balance: Annotated[
        int | None, Option("Keep this many, spread evenly over the kinds of image.", "N", lowest=1)
    ] = None,
    classes: Annotated[str | Sequence[str] | None, Option("Keep only these classes, in every split.", "A,B")] = None,
    keep: Annotated[AnyPath | None, Option("Keep only the images that this list or table names.", "FILE")] = None,
    drop: Annotated[AnyPath | None, Option("Drop the images that this list or table names.", "FILE")] = None,
    overwrite: Annotated[bool, Option("Replace a selection that is in that folder.")] = False,
    cache: CacheDir = None,
    cache_gb: CacheGb = None,
) -> Path:
    """Make a data set of some of the images: without copies, without a test set's look-alikes, or balanced.

    It copies no image, and returns `out`. There, selection.html shows what was kept and dropped, and selection.csv has
    each image's fate.
    """
    from fastload.selection import selecting

    for name, cosine in {"dedupe": dedupe, "likeness": likeness}.items():
        if cosine is not None and not 0 < cosine <= 1:
            raise UsageError(f"{option(name)} is a cosine above 0 and up to 1, such as 0.95, not {cosine!r}.")
    others = [not_like] if isinstance(not_like, str | PathLike) else list(not_like or ())
    if likeness and not others:
        raise UsageError(
            f"{option('likeness')} is for {option('not_like')}. Name the images to avoid, or leave it out."
        )
    if classes is not None and not len(classes):
        raise UsageError(f"{option('classes')} names no class. Name some, as in cat,dog, or leave it out.")
    if not isinstance(folder := location_of(out), Path):
        raise UsageError(f"{option('out')} must be a local folder, not {folder}.")
    criteria = selecting.Criteria(classes, keep, drop, others, likeness or _LIKENESS, dedupe, balance)
    by_vectors = f"{option('dedupe')}, {option('not_like')} or {option('balance')}"
    if criteria.need_vectors and model is None and vectors is None:
        raise UsageError(
            f"Selecting by {by_vectors} needs vectors. Pass {option('model', 'facebook/dinov2-small')} or another "
            f"model, or {option('vectors')} with a file of `fastload embed`."
        )
    if not criteria.need_vectors:
        if classes is None and keep is None and drop is None:
            by_name = f"{option('classes')}, {option('keep')}, {option('drop')}"
            raise UsageError(f"Say what to select by, with {by_name}, {by_vectors}.")
        for name, given in {"model": model, "vectors": vectors}.items():
            if given is not None:
                warn(f"{option(name)} is not used without {by_vectors}.")
    selecting.select(location_of(data), folder, criteria, model, vectors, overwrite, Cache(cache, cache_gb))
    return folder
