"""`fastload embed`: each image's vector, source and label."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.data.data_set import DataSet
from fastload.inference import vectors
from fastload.inference.embeddings import appending, writing
from fastload.inference.embeddings.description import Description
from fastload.inference.embeddings.writing import Table
from fastload.inference.inputs import Inputs, StoredInputs
from fastload.inference.job import Job, ModelOptions
from fastload.inference.vectors import Embedded
from fastload.terminal import say
from fastload.wording import counted


def embed(job: Job, inputs: Inputs, patches: bool, out: Path | None) -> Path | dict[str, NDArray[Any]]:
    """It adds to an `out` that exists, which only a job that `appends` allows. Without one, it returns the arrays."""
    if out and out.exists():
        appending.append(job, inputs, patches, out)
        return out
    embedded = vectors.compute(job, inputs, "data", patches=patches)
    table = _table_of(embedded)
    if out is None:
        del table.columns["digests"]
        return table.in_memory()
    writing.write(out, table, Description.of(job, inputs), job.folder)
    shapes = " and ".join(f"{name} of {' × '.join(map(str, rows.row_shape))}" for name, rows in embedded.arrays.items())
    say(f"Wrote {shapes} values for {counted(table.rows, 'image')} to {out}.")
    return out


def keep_embedded(options: ModelOptions, data: DataSet, out: Path) -> Path:
    """Makes `out` have a vector for every image, and computes only those that it lacks. The same call resumes."""
    with Job.started(options, out, *writing.SUFFIXES, appends=True) as job:
        inputs = StoredInputs(data, str(data))
        inputs.pixels.require_fit_for(job.weights.pixels, job.name, data)
        embed(job, inputs, False, out)
    return out


def _table_of(embedded: Embedded) -> Table:
    inputs, arrays = embedded
    step, everything = writing.rows_per_block(arrays), np.arange(len(inputs))
    columns = {
        **{name: rows.in_blocks(step) for name, rows in arrays.items()},
        "sources": writing.blocks_of_names(inputs.sources(), max(map(len, inputs.sources())), step),
        "labels": map(inputs.labels, writing.blocks_of(everything, step)),
        "digests": writing.blocks_of(inputs.digests(everything), step),
    }
    return Table(len(inputs), columns, inputs.classes)
