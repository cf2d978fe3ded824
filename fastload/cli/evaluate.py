import json
from typing import Annotated, Any

from typer import Argument, Option

from fastload.cli import options
from fastload.terminal import printable


def evaluate(
    model: options.Model,
    data: Annotated[str, Argument(help="A converted folder or its URL, with labels.")],
    against: Annotated[str | None, Option(metavar="MODEL", help="Compare with this one on the same queries.")] = None,
    size: options.Size = None,
    linear: Annotated[bool, Option("--linear", help="Train the linear probe too.")] = False,
    linear_steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Default: ten passes, at most 12,500 steps.")
    ] = None,
    bank: Annotated[int | None, Option(metavar="N", min=1, help="Training images that vote. Default: all.")] = None,
    heads: options.Heads = None,
    cache: options.CacheDir = None,
    cache_gb: options.CacheGb = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a frozen backbone by k-NN and a linear probe."""
    from fastload.evaluation import protocol
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    chosen = protocol.Options(linear, linear_steps, bank, heads, size, against)
    results = protocol.evaluate(model, location_of(data), Cache(cache, cache_gb), chosen)
    if as_json:
        print(json.dumps(results))
        return
    if results["held_out"]:
        print("There is no val or test split, so a share of the images was held out as queries.")
    print(f"{results['queries']:,} queries, {results['bank']:,} images in the bank. Brackets are 95% intervals.")
    _print_accuracies(model, results)
    if against:
        _print_accuracies(against, results["against"])
        print(f"\n{printable(results['verdict'])}")


def _print_accuracies(model: str, results: dict[str, Any]) -> None:
    def shown(among: dict[str, Any], key: str) -> str:
        low, high = among[f"{key}_interval"]
        return f"{among[key]:6.1%} ({low:.1%} to {high:.1%})".ljust(24)

    print(f"\n{printable(model)} at {results['image_size']} px")
    for k, accuracy in results["knn"].items():
        print(f"k-NN, k = {k:3}  top-1 {shown(accuracy, 'top1')}  top-5 {shown(accuracy, 'top5')}".rstrip())
    if "linear" in results:
        print(f"linear probe   top-1 {shown(results, 'linear_top1')}  after {results['linear']['steps']:,} steps")
