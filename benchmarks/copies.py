"""How many copies `similar` finds, and how many near misses it takes for copies."""

import csv
import hashlib
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
import typer

import fastload
from benchmarks import copy_cases, datasets, reporting

_COSINE_THRESHOLD = 0.95
Listed = dict[tuple[str, str], float]


def _by_cosine(model: str, folder: Path, label: str) -> Listed:
    """The pairs whose vectors from `embed` reach the threshold. Those vectors show the centre of each image."""
    names, vectors = [], []
    for side in ("firsts", "seconds"):
        if not (out := folder / f"{label}-{side}.npz").exists():
            fastload.embed(model, folder / side, out=out)
        with np.load(out) as arrays:
            names.append(arrays["sources"].tolist())
            vectors.append(F.normalize(torch.from_numpy(arrays["embeddings"])))
    cosines = vectors[0] @ vectors[1].T
    places = (cosines >= _COSINE_THRESHOLD).nonzero().tolist()
    return {(names[0][row], names[1][column]): float(cosines[row, column]) for row, column in places}


def _by_similar(model: str | Path, folder: Path, label: str, options: dict[str, Any]) -> Listed:
    if not (out := folder / f"{label}.csv").exists():
        fastload.similar(model, folder / "firsts", to=folder / "seconds", out=out, **options)
    with out.open() as file:
        return {(row["first"], row["second"]): float(row["similarity"]) for row in csv.DictReader(file)}


def _embedded(model: str, folder: Path, label: str) -> Path:
    """One file with the vectors of both sides, as `similar --to` needs it."""
    for side in ("firsts", "seconds"):
        out: Path = fastload.embed(model, folder / side, out=folder / f"{label}.npz", append=True)
    return out


def _rows(cases: list[tuple[str, bool, str, str]], listed: Listed) -> list[dict[str, Any]]:
    scores = defaultdict(list)
    for kind, is_copy, first, second in cases:
        scores[kind, is_copy].append(listed.get((first, second)))
    # One photograph's subject on white is the next one's near miss, so those two are rightly paired.
    scores["Made from other photographs", False] = [
        score
        for (first, second), score in listed.items()
        if first.split("-")[0] != second.split("-")[0] and "product" not in first
    ]
    rows = []
    for (kind, is_copy), of_kind in sorted(scores.items(), key=lambda entry: not entry[0][1]):
        found = [score for score in of_kind if score is not None]
        rows.append({"kind": kind, "is_copy": is_copy, "listed": len(found), "highest": max(found, default=None)})
    return rows


def main(
    images: Path,
    model: str = "facebook/dinov2-small",
    half: Annotated[int, typer.Option(min=0, max=1, help="Defaults are chosen on 0, and reported on 1.")] = 1,
    threshold: float | None = None,
    size: int | None = None,
    cosine: Annotated[bool, typer.Option(help="Pair by the cosine of the vectors of `embed` instead.")] = False,
    saved: Annotated[bool, typer.Option(help="Give `similar` a file of `embed` in place of the model.")] = False,
    count: Annotated[int | None, typer.Option(min=5, help="Use only this many photographs.")] = None,
    work: Annotated[Path | None, typer.Option(help="Keep the images and results of these IMAGES here.")] = None,
) -> None:
    paths = datasets.jpegs_in(images)[half::2][:count]
    options = {name: value for name, value in {"threshold": threshold, "size": size}.items() if value is not None}
    label = hashlib.sha256(repr((model, options)).encode()).hexdigest()[:8]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / f"half-{half}-of-{len(paths)}"
        if not (listing := folder / "cases.json").exists():
            listing.write_text(json.dumps(copy_cases.write(paths, folder)))
        cases = json.loads(listing.read_text())
        if cosine:
            listed = _by_cosine(model, folder, label)
        elif saved:
            listed = _by_similar(_embedded(model, folder, label), folder, f"{label}-saved", options)
        else:
            listed = _by_similar(model, folder, label, options)
    rows = _rows(cases, listed)
    print(f"Pairs listed, of {len(paths)} of each kind, and their highest score:")
    for row in rows:
        highest = f"{row['highest']:.3f}" if row["listed"] else ""
        print(f"{'copy' if row['is_copy'] else 'near miss':10} {row['kind']:50} {row['listed']:7,} {highest}")
    reporting.save("copies", {"model": model, "half": half, "cosine": cosine, "saved": saved, **options, "rows": rows})


if __name__ == "__main__":
    typer.run(main)
