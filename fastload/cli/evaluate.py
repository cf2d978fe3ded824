import json
from typing import Annotated

from typer import Argument, Option

from fastload.cli import options


def evaluate(
    model: Annotated[str, Argument(help="A run's folder, a weights file or folder, or a model's name.")],
    data: Annotated[str, Argument(help="A converted folder or its URL, with a labelled val or test split.")],
    linear: Annotated[bool, Option("--linear", help="Train the linear probe too.")] = False,
    linear_steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Default: ten passes, at most 12,500 steps.")
    ] = None,
    bank: Annotated[int | None, Option(metavar="N", min=1, help="Training images that vote. Default: all.")] = None,
    heads: Annotated[int | None, Option(metavar="N", min=1, help="Attention heads, if the file does not say.")] = None,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a frozen backbone by k-NN and a linear probe."""
    from fastload.evaluation import protocol
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    results = protocol.evaluate(
        model,
        location_of(data),
        Cache(cache, cache_gb),
        linear=linear,
        linear_steps=linear_steps,
        bank=bank,
        heads=heads,
    )
    if as_json:
        print(json.dumps(results))
        return
    print(f"{results['queries']:,} queries, {results['bank']:,} images in the bank, {results['image_size']} px")
    for k, accuracy in results["knn"].items():
        print(f"k-NN, k = {k:3}  top-1 {accuracy['top1']:6.1%}  top-5 {accuracy['top5']:6.1%}")
    if "linear" in results:
        print(f"linear probe   top-1 {results['linear_top1']:6.1%}  after {results['linear']['steps']:,} steps")
