"""`fastload predict`: a model's answers for new images, written as its kind of head asks."""

from collections.abc import Callable
from typing import Any

from fastload.errors import UsageError
from fastload.inference import class_tables, mask_folders
from fastload.inference.inputs import Inputs
from fastload.inference.job import PredictingJob, Wanted
from fastload.models.heads import ClassHead, Head, PixelHead
from fastload.wording import option

# A writer refuses what it cannot use of `Wanted`, and only then opens the images. It returns `predict`'s result.
WRITERS: dict[type[Head], Callable[[PredictingJob, Callable[[], Inputs], Wanted], Any]] = {
    ClassHead: class_tables.predict,
    PixelHead: mask_folders.predict,
}


def predict(job: PredictingJob, open_inputs: Callable[[], Inputs], wanted: Wanted) -> Any:
    if job.weights.head is None:
        raise UsageError(
            f"{job.name} has no head that fastload trained, so it gives features and no answers. Give it one with "
            f"`fastload train`, {option('method', 'classify')} and {option('init', job.name)}, or get its features "
            "with `fastload embed`."
        )
    return WRITERS[type(job.weights.head)](job, open_inputs, wanted)
