"""The page of a selection: how many images went for each reason, its clusters, and its pairs of copies."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from fastload.inference.embeddings.reading import EmbeddingFile
from fastload.inference.inputs import Indices, Inputs
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.augment.resolving import resolve_recipe
from fastload.runs import pages
from fastload.runs.pages import as_text
from fastload.runs.preview import display_for
from fastload.selection.embedded import Avoided
from fastload.selection.fates import Fate, Fates
from fastload.wording import counted

MOST_CLUSTERS = 30
_SIDE, _IN_A_ROW, _PAIRS = 88, 6, 18
_STYLE = f"""
h2{{font-size:17px;margin-top:28px}}h3{{font-size:14px;margin:16px 0 4px}}
td,th{{padding:1px 16px 1px 0;text-align:right}}td:first-child,th:first-child{{text-align:left}}
.row{{display:flex;flex-wrap:wrap;gap:6px;align-items:end}}
.pair{{display:flex;align-items:end;gap:2px;margin:0 12px 6px 0}}
.sides{{display:flex;flex-wrap:wrap;gap:8px 32px}}.sides>div{{width:{_IN_A_ROW * (_SIDE + 6)}px;max-width:100%}}
figure{{margin:0;max-width:{_SIDE}px}}figure img{{display:block}}
figcaption{{font-size:12px;color:#495057;overflow-wrap:anywhere}}
.bar{{display:flex;height:8px;margin-bottom:6px;min-width:4px}}i{{padding:0 6px;margin:0 4px 0 8px}}
.kept{{background:#1971c2}}.dedupe{{background:#f08c00}}.balance{{background:#ced4da}}
"""


def write(
    path: Path, title: str, fates: Fates, inputs: Inputs, avoided: Sequence[Avoided], avoided_names: dict[int, str]
) -> None:
    page = _Page(fates, inputs, avoided, avoided_names)
    sections = page.counts(), page.clusters(), page.copies(), page.alike(), page.unlisted()
    path.write_text(pages.page(title, _STYLE, "".join(sections)), "utf-8")


class _Page:
    def __init__(self, fates: Fates, inputs: Inputs, avoided: Sequence[Avoided], avoided_names: dict[int, str]) -> None:
        self._fates, self._inputs, self._avoided, self._avoided_names = fates, inputs, avoided, avoided_names
        self._random = np.random.default_rng(0)

    def counts(self) -> str:
        counts, total = np.bincount(self._fates.fates, minlength=len(Fate)), len(self._inputs)
        rows = "".join(
            f"<tr><td>{fate.meaning.capitalize()}<td>{counts[fate]:,}<td>{counts[fate] / total:.1%}"
            for fate in (Fate.KEPT, *self._fates.applied)
        )
        return (
            f"<p>This shows examples of its {counted(total, 'image')}. Point at one to see its name. The table beside "
            f"this page lists them all.</p><table><tr><th>Fate<th>Images<th>Share{rows}</table>"
        )

    def clusters(self) -> str:
        clusters, fates = self._fates.clusters, self._fates.fates
        if not len(sizes := np.bincount(clusters[clusters >= 0])):
            return f"<h2>Kept</h2>{self._row(self._fates.having(Fate.KEPT), 2 * _IN_A_ROW)}"
        shown = np.linspace(0, len(sizes) - 1, min(len(sizes), MOST_CLUSTERS)).round().astype(int)
        kinds = [Fate.KEPT, *(fate for fate in (Fate.DEDUPE, Fate.BALANCE) if fate in self._fates.applied)]
        legend = " ".join(f"<i class={fate.name.lower()}></i>{fate.meaning}" for fate in kinds)
        which = f"{len(shown)} of the {len(sizes):,} clusters" if len(shown) < len(sizes) else "All clusters"
        parts = [
            f"<h2>Clusters</h2><p>{which}, from the largest to the smallest. Kept images are on the left, and dropped "
            f"ones on the right. {legend}</p>"
        ]
        for cluster in shown:
            members = np.flatnonzero(clusters == cluster)
            counts, is_kept = np.bincount(fates[members], minlength=len(Fate)), fates[members] == Fate.KEPT
            bar = "".join(f'<span class={fate.name.lower()} style="flex:{counts[fate]}"></span>' for fate in kinds)
            parts.append(
                f"<h3>Cluster {cluster}: kept {counts[Fate.KEPT]:,} of {len(members):,}</h3>"
                f'<div class=bar style="width:{len(members) / sizes[0]:.1%}">{bar}</div><div class=sides>'
                f"{self._row(members[is_kept], _IN_A_ROW)}{self._row(members[~is_kept], _IN_A_ROW)}</div>"
            )
        return "".join(parts)

    def copies(self) -> str:
        if not len(copies := self._fates.having(Fate.DEDUPE)):
            return ""
        partners = self._fates.partners
        _, firsts, counts = np.unique(partners[copies], return_index=True, return_counts=True)
        most_copied = np.argsort(-counts, kind="stable")[:_PAIRS]
        examples, doubtful = copies[firsts[most_copied]], self._least_similar(copies)
        counted_copies = (counted(count, "copy") for count in counts[most_copied].tolist())
        return (
            "<h2>Copies</h2><p>The second of each pair was dropped for the first.</p><h3>The least similar pairs. If "
            "these are no copies, raise the threshold</h3>"
            + self._pairs(_figures(self._inputs, partners[doubtful], self._captions(partners[doubtful])), doubtful)
            + "<h3>The images with the most copies</h3>"
            + self._pairs(_figures(self._inputs, partners[examples], counted_copies), examples)
        )

    def alike(self) -> str:
        if not len(alike := self._least_similar(self._fates.having(Fate.NOT_LIKE))):
            return ""
        partners, before, figures = self._fates.partners[alike], 0, dict[int, str]()
        for each in self._avoided:
            own = partners[(partners >= before) & (partners < before + each.vectors.size)]
            if isinstance(each.images, EmbeddingFile):
                names = (as_text(self._avoided_names[index]) for index in own.tolist())
                made = [f"<figure><figcaption>{name}</figcaption></figure>" for name in names]
            else:
                made = _figures(each.images, own - before, ["to avoid"] * len(own))
            figures.update(zip(own.tolist(), made, strict=True))
            before += each.vectors.size
        return (
            "<h2>Like an image to avoid</h2><p>The second of each pair was dropped. These are the least similar "
            f"pairs.</p>{self._pairs([figures[index] for index in partners.tolist()], alike)}"
        )

    def unlisted(self) -> str:
        dropped = {fate: self._fates.having(fate) for fate in (Fate.CLASSES, Fate.KEEP, Fate.DROP)}
        return "".join(
            f"<h2>{fate.meaning.capitalize()}</h2>{self._row(indices, 2 * _IN_A_ROW)}"
            for fate, indices in dropped.items()
            if len(indices)
        )

    def _least_similar(self, dropped: Indices) -> Indices:
        return dropped[np.argsort(self._fates.cosines[dropped], kind="stable")[:_PAIRS]]

    def _captions(self, indices: Indices) -> list[str]:
        return [Fate(fate).reason or "kept" for fate in self._fates.fates[indices].tolist()]

    def _row(self, indices: Indices, most: int) -> str:
        shown = np.sort(self._random.choice(indices, min(most, len(indices)), replace=False))
        return f"<div class=row>{''.join(_figures(self._inputs, shown, self._captions(shown)))}</div>"

    def _pairs(self, firsts: list[str], dropped: Indices) -> str:
        seconds = _figures(self._inputs, dropped, (f"{cosine:.3f}" for cosine in self._fates.cosines[dropped]))
        pairs = (f"<div class=pair>{first}{second}</div>" for first, second in zip(firsts, seconds, strict=True))
        return f"<div class=row>{''.join(pairs)}</div>"


def _figures(inputs: Inputs, indices: Indices, captions: Iterable[str]) -> list[str]:
    """Shows all of each image, in its own proportions."""
    if not len(indices):
        return []
    view = resolve_recipe(CenterCrop(size=_SIDE, resize=_SIDE, squash=True), inputs.pixels)
    on_the_cpu = nn.LayerNorm(1)  # Crops come on the device, and in the type, of a module's parameters.
    with closing(inputs.crops(on_the_cpu, view, len(indices), [indices])) as loaded:
        [squares] = display_for(inputs.pixels, view, ()).of_crops(next(loaded).images[None])
    figures = []
    for index, square, (height, width), caption in zip(indices, squares, inputs.sizes(indices), captions, strict=True):
        scale = _SIDE / max(height, width)
        picture = Image.fromarray(square).resize((max(round(width * scale), 1), max(round(height * scale), 1)))
        figures.append(
            pages.figure(pages.as_jpeg(picture), f"{inputs.source(int(index))}, {width} × {height}", caption)
        )
    return figures
