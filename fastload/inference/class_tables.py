"""A classifier's answers, as a table with one row for each label that it gives."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from fastload.converters.labels import spreadsheets
from fastload.errors import UsageError
from fastload.files import replacing
from fastload.inference import vectors
from fastload.inference.inputs import Inputs
from fastload.inference.job import PredictingJob, Wanted, require_suffix
from fastload.models.heads import ClassHead
from fastload.terminal import say
from fastload.wording import counted, examples, option

_HEADINGS = ("source", "label", "probability")
_DIGITS = 6
_USUAL_THRESHOLD = 0.5
_BLOCK_BYTES = 8 << 20

# An image that gets no label has one row, with None for both.
Row = tuple[str, str | None, float | None]


def predict(job: PredictingJob, open_inputs: Callable[[], Inputs], wanted: Wanted) -> Path | list[Row]:
    """All logits are kept until the end, so a command that resumes may choose the labels otherwise."""
    head, (out, top, threshold) = job.weights.head, (wanted.out, wanted.top, wanted.threshold)
    assert isinstance(head, ClassHead)
    require_suffix(out, [".csv"])
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"{option('threshold')} is a probability from 0 to 1, such as 0.5, not {threshold!r}.")
    if top is None and threshold is None:
        top, threshold = (None, _USUAL_THRESHOLD) if head.is_multi_label else (1, None)
    inputs, arrays = vectors.compute(job, open_inputs(), "data")
    rows = _rows(inputs.sources(), arrays["embeddings"], head, top or len(head.classes), threshold or 0.0)
    if out is None:
        return list(rows)
    counts: Counter[str | None] = Counter()
    with replacing(out, job.folder) as partial:
        spreadsheets.write(partial, _HEADINGS, _cells(rows, counts, only_likeliest=not head.is_multi_label))
    commonest = [f"{'no label' if name is None else name} ({count:,})" for name, count in counts.most_common()]
    say(f"Wrote the labels of {counted(len(inputs), 'image')} to {out}: {examples(commonest, 6)}.")
    return out


def _rows(sources: Iterator[str], logits: vectors.Rows, head: ClassHead, top: int, threshold: float) -> Iterator[Row]:
    """An image's likeliest label comes first."""
    for block in map(torch.from_numpy, logits.in_blocks(max(_BLOCK_BYTES // logits.row_bytes, 1))):
        # The logits decide the order, since high probabilities all round to 1.
        numbers = block.argsort(dim=1, descending=True, stable=True)[:, :top]
        probabilities = head.probabilities(block.double()).gather(1, numbers)
        for its_numbers, its_probabilities in zip(numbers.numpy(), probabilities.numpy(), strict=True):
            source, given = next(sources), its_probabilities >= threshold
            if not given.any():
                yield source, None, None
            for number, probability in zip(its_numbers[given], its_probabilities[given], strict=True):
                yield source, head.classes[number], float(probability)


def _cells(rows: Iterable[Row], counts: Counter[str | None], only_likeliest: bool) -> Iterator[Row]:
    """Words the rows for a spreadsheet, and counts their labels on the way."""
    previous = None
    for source, label, probability in rows:
        if source != previous or not only_likeliest:
            counts[label] += 1
        previous = source
        yield (
            spreadsheets.path_cell(source),
            label and spreadsheets.label_cell(label),
            probability and round(probability, _DIGITS),
        )
