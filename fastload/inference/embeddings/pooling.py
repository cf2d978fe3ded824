"""`embed --pool`: one row for each video, patient or other group, with the mean of its images' vectors."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.converters.labels.groups import groups_in_paths
from fastload.errors import UsageError
from fastload.inference import vectors
from fastload.inference.embeddings import writing
from fastload.inference.embeddings.description import Description
from fastload.inference.embeddings.saved_job import SavedJob
from fastload.inference.embeddings.writing import Table
from fastload.inference.inputs import Indices, Inputs
from fastload.inference.job import Job
from fastload.inference.vectors import Embedded
from fastload.terminal import say, warn
from fastload.wording import counted, examples, option


def pool(job: Job | SavedJob, inputs: Inputs, pattern: str | None, out: Path | None) -> Path | dict[str, NDArray[Any]]:
    """A `pattern` for the images' paths replaces their own groups. Without `out`, it returns the arrays."""
    groups = _groups_of(inputs, pattern)  # A mistake in them shows before anything is computed.
    if isinstance(job, SavedJob):
        embedded, description = job.file.vectors_of(inputs), job.file.description
    else:
        embedded, description = vectors.compute(job, inputs, "data"), Description.of(job, inputs)
    if len(embedded.inputs) < len(inputs):
        groups = _groups_of(embedded.inputs, pattern)
    table = _pooled(embedded, groups, job.folder)
    if out is None:
        return table.in_memory()
    writing.write(out, table, description.model_copy(update={"is_pooled": True}), job.folder)
    say(f"Wrote the mean vectors of {counted(table.rows, 'group')}, from {counted(len(groups), 'image')}, to {out}.")
    return out


def _groups_of(inputs: Inputs, pattern: str | None) -> list[str | None]:
    groups = groups_in_paths(pattern, inputs.sources()) if pattern else inputs.groups()
    if not any(groups):
        cause = f"{option('group', pattern)} fits the end of no path in" if pattern else "No image has a group in"
        raise UsageError(
            f"{cause} {inputs.name}. Its paths are such as {inputs.source(0)}. Give a pattern for them, as in "
            f"{option('group', '{group}/*')}, or convert the images with the name of a column as {option('group')}."
        )
    return groups


def _pooled(embedded: Embedded, groups: list[str | None], scratch: Path) -> Table:
    inputs, rows = embedded.inputs, embedded.arrays["embeddings"]
    keys = [group or source for group, source in zip(groups, inputs.sources(), strict=True)]
    if alone := [key for key, group in zip(keys, groups, strict=True) if not group]:
        warn(f"{counted(len(alone), 'image has', 'images have')} no group, and each gets a row: {examples(alone)}.")
    names = sorted(set(keys))
    number_of = {name: number for number, name in enumerate(names)}
    numbers = np.fromiter(map(number_of.__getitem__, keys), np.int64)
    counts, step = np.bincount(numbers), writing.rows_per_block(embedded.arrays)
    # The sums lie in a file, since there may be nearly as many groups as images.
    vectors.require_space(scratch, 3 * len(names) * rows.row_bytes)
    sums = np.memmap(scratch / "sums.f64", np.float64, "w+", shape=(len(names), *rows.row_shape))
    for block, its_numbers in zip(rows.in_blocks(step), writing.blocks_of(numbers, step), strict=True):
        torch.from_numpy(sums).index_add_(0, torch.from_numpy(its_numbers), torch.from_numpy(block).double())
    totals = zip(writing.blocks_of(sums, step), writing.blocks_of(counts, step), strict=True)
    columns = {
        "embeddings": ((total / count[:, None]).astype(np.float32) for total, count in totals),
        "sources": writing.blocks_of_names(iter(names), max(map(len, names)), step),
        "labels": writing.blocks_of(_labels(inputs, numbers, names), step),
        "counts": writing.blocks_of(counts, step),
    }
    return Table(len(names), columns, inputs.classes)


def _labels(inputs: Inputs, numbers: Indices, names: list[str]) -> NDArray[Any]:
    """`numbers` has each image's place among the groups' `names`. Images without a label have no say."""
    order = np.argsort(numbers, kind="stable")
    labels: NDArray[Any] = inputs.labels(np.arange(len(inputs)))[order]
    starts = np.searchsorted(numbers[order], np.arange(len(names)))
    highest = np.fmax.reduceat(labels, starts)
    if labels.dtype == np.int8 and labels.shape[1:] == (len(inputs.classes),):
        return highest  # Of several labels an image, a group has each that any of its images has.
    is_float = labels.dtype.kind == "f"
    is_given = ~np.isnan(labels) if is_float else labels != -1
    differs = np.logical_or.reduceat(is_given & (labels != highest[numbers[order]]), starts)
    if len(mixed := np.flatnonzero(differs.reshape(len(names), -1).any(1))):
        shown = examples(names[number] for number in mixed.tolist())
        warn(f"The images of {counted(len(mixed), 'group')} differ in their labels, so those get none: {shown}.")
    return np.where(differs, np.array(np.nan if is_float else -1).astype(labels.dtype), highest)
