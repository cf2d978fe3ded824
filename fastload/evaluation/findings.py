"""The part of a run's report that shows where its model goes wrong, as HTML."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fastload.evaluation.judgement import Confusion, Judgement
from fastload.evaluation.queries import Queries
from fastload.runs import pages
from fastload.runs.answers import with_interval
from fastload.runs.pages import as_text
from fastload.wording import counted

_MOST_CLASSES = 20
_OF_A_CLASS = {"top1": "accuracy", "map": "average precision", "miou": "IoU"}


def findings(judgement: Judgement, queries: Queries, pictures: Sequence[Image.Image], step: int) -> str:
    """`pictures` are those of the judgement's mistakes."""
    remarks = "".join(f"<p>{as_text(remark)}</p>" for remark in judgement.remarks())
    matrix = _matrix(judgement.confusion, judgement) if judgement.confusion else ""
    return f"{remarks}{_classes(judgement, step)}{matrix}{_mistakes(judgement, queries, pictures)}"


def _classes(judgement: Judgement, step: int) -> str:
    figures, rows = sorted(judgement.per_class.items(), key=lambda numbered: numbered[1].value), ""
    which = "Each class" if len(figures) <= _MOST_CLASSES else f"The worst of {counted(len(figures), 'class')}"
    for number, figure in figures[:_MOST_CLASSES]:
        swatch = f' <span style="color:rgb{judgement.colours[number]}">■</span>' if judgement.colours else ""
        name, value = as_text(judgement.classes.names[number]), with_interval(figure.value, *figure.interval)
        rows += f"<tr><th>{name}{swatch}<td>{figure.images:,}<td>{value}"
    heading = f"<tr><th>class<th>images<th>{_OF_A_CLASS[judgement.key]}"
    return f"<h2>{which}, at step {step:,}</h2><table class=classes>{heading}{rows}</table>"


def _most_confused(confusion: Confusion, shares: np.ndarray) -> list[int]:
    """The classes of the commonest confusions, with the two of a pair next to each other."""
    order = np.lexsort((-shares, confusion.truths == confusion.answers))
    return list(dict.fromkeys(np.column_stack(confusion[:2])[order].ravel().tolist()))[:_MOST_CLASSES]


def _matrix(confusion: Confusion, judgement: Judgement) -> str:
    names, totals = judgement.classes.names, np.bincount(confusion.truths, confusion.counts)
    shown, is_of_pixels = np.union1d(confusion.truths, confusion.answers).tolist(), judgement.key == "miou"
    explanation = "A row is a true class, and a column is the model's answer."
    if is_cut := len(shown) > _MOST_CLASSES:
        explanation += f" Of {counted(len(shown), 'class')}, these are the ones that it confuses most."
        # Among images, a share would put a class with one query first. Among pixels, a count would favour large things.
        shown = _most_confused(confusion, confusion.counts / (totals[confusion.truths] if is_of_pixels else 1))
    columns = {number: column for column, number in enumerate(shown)}
    heading = "".join(f"<th><span>{as_text(names[number])}</span>" for number in shown)
    rows = f"<tr><td>{heading}{'<th><span>any other</span>' if is_cut else ''}"
    for number in shown:
        is_own, counts = confusion.truths == number, [0] * (len(shown) + is_cut)
        for answer, count in zip(confusion.answers[is_own].tolist(), confusion.counts[is_own].tolist(), strict=True):
            counts[columns.get(answer, -1)] += count
        cells = (_cell(count, sum(counts), at == columns[number], is_of_pixels) for at, count in enumerate(counts))
        rows += f"<tr><th>{as_text(names[number])}{''.join(cells)}"
    unit = "percent of the row's pixels" if is_of_pixels else "images"
    return f"<h2>Confusion matrix, in {unit}</h2><p>{explanation}</p><div class=matrix><table>{rows}</table></div>"


def _cell(count: int, total: int, is_right: bool, in_percent: bool) -> str:
    if not count:
        return "<td>"
    # The root makes a confusion of a few percent visible.
    colour = f"rgba({'47,158,68' if is_right else '232,89,12'},{0.7 * (count / total) ** 0.5:.2f})"
    return f'<td style="background:{colour}">{f"{100 * count / total:.0f}" if in_percent else f"{count:,}"}'


def _mistakes(judgement: Judgement, queries: Queries, pictures: Sequence[Image.Image]) -> str:
    figures = ""
    for (place, finding), picture in zip(judgement.mistakes, pictures, strict=True):
        index = int(queries.indices[place])
        name = as_text(queries.images.data.source(index) or f"image {index:,}")
        figures += (
            f'<figure style="width:{max(picture.width, 150)}px"><img alt="{name}" '
            f'src="{pages.data_url(pages.as_jpeg(picture))}"><figcaption><b>{name}</b><br>{as_text(finding)}'
            "</figcaption></figure>"
        )
    if judgement.key == "miou":
        title, explanation = (
            "Masks",
            "Each has the image, its true mask, and the model's, from the worst to the best. Ignored pixels are white.",
        )
    else:
        title, explanation = "The most confident mistakes", "Once the model is good, these are often wrong labels."
    return f"<h2>{title}</h2><p>{explanation}</p><div class=mistakes>{figures}</div>" if figures else ""
