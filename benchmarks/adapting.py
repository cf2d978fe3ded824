"""What --init gains on Fashion-MNIST, and what it costs on photographs: python -m benchmarks.adapting PHOTOS

The released ViT-S is adapted in full and with LoRA, at a size for a CPU. PHOTOS is a folder of ordinary JPEGs.
"""

import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import fastload
from benchmarks import fashion_mnist, reporting

RELEASED = "facebook/dinov2-small"
_NEIGHBOURS = 10


def _settings(size: int, bank: int) -> dict[str, Any]:
    """Small heads and few local crops, so that a CPU spends its time on the backbone."""
    return {
        "crops": {"global_size": size, "local_size": {56: 28, 224: 98}[size], "local_crops": 4},
        "head": {"prototypes": 1024, "hidden": 512},
        "eval": {"bank": bank, "queries": 2000, "resize": size},
    }


@torch.no_grad()
def _features(model: Path | str, photos: Path) -> Tensor:
    """At 224 px, the size at which the released model is used."""
    encoder, view = fastload.load_model(model), fastload.CenterCrop(size=224)
    loader = fastload.Loader(photos, recipe=view, batch_size=16, order="sequential", drop_last=False)
    return F.normalize(torch.cat([encoder(batch.images) for batch in loader]), dim=1)


def _drift(before: Tensor, after: Tensor) -> dict[str, float]:
    """The mean cosine between a photograph's two vectors, and the share of its nearest photographs that stay so."""
    old, new = ((vectors @ vectors.T).topk(1 + _NEIGHBOURS).indices[:, 1:] for vectors in (before, after))
    kept = (old[:, :, None] == new[:, None, :]).any(2).float().mean()
    return {"cosine": float((before * after).sum(1).mean()), "neighbours_kept": float(kept)}


def main(
    photos: Path,
    work: Path = Path("results/adapting"),
    size: int = 56,
    mode: list[str] | None = None,
    steps: int = 250,
    batch_size: int = 32,
    bank: int = 10_000,
    seeds: int = 3,
    precision: str = "auto",
) -> None:
    """--size is 56 or 224. Each --mode is a value of --adapt."""
    data, queries = fashion_mnist.converted(work)
    beton = fastload.convert(photos, out=work / "photos", quiet=True, overwrite=True)["train"]
    released, results = _features(RELEASED, beton), {}
    for adapt in mode or ("lora", "full"):
        rows = []
        for seed in range(seeds):
            changes = _settings(size, bank) | {"steps": steps, "eval.every": steps, "seed": seed}
            changes["compute.precision"] = precision
            out = work / f"{adapt}-{seed}"
            fastload.train(
                data, init=RELEASED, adapt=adapt, batch_size=batch_size, set=changes, eval_data=queries, out=out
            )
            curve = fashion_mnist.curve(out)
            rows.append({"before": curve[0], "after": curve[steps], **_drift(released, _features(out, beton))})
            print(adapt, seed, rows[-1], flush=True)
        results[adapt] = {"runs": rows, "mean": {key: statistics.mean(row[key] for row in rows) for key in rows[0]}}
    reporting.save("adapting", {"size": size, "steps": steps, "precision": precision, **results})


if __name__ == "__main__":
    typer.run(main)
