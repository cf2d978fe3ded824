"""How `fastload eval` prints its result."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastload.wording import counted

Result = dict[str, Any]

_MOST_CLASSES, _WIDEST_NAME = 20, 30
_OF_A_HEAD = {"top1": "top-1", "top5": "top-5", "balanced_top1": "balanced", "map": "mAP", "miou": "mIoU"}


def evaluation_lines(results: Result, given: Mapping[str, Any]) -> Iterator[str]:
    if results["held_out"]:
        yield "There is no val or test split, so a share of the images was held out as queries."
    groups = f" in {counted(results['groups'], 'group')}" if results["groups"] < results["queries"] else ""
    voters = results.get("bank") or results.get("against", {}).get("bank")
    rest = f", {counted(voters, 'image')} in the bank" if voters else f" of {results['data']}"
    yield f"{counted(results['queries'], 'query')}{groups}{rest}. Brackets are 95% intervals."
    yield from _of_model(given["model"], results)
    if given["against"]:
        yield from _of_model(given["against"], results["against"])
        yield from ("", results["verdict"])


def _of_model(model: str, results: Result) -> Iterator[str]:
    def shown(among: Result, key: str) -> str:
        return _figure(among[key], among[f"{key}_interval"]).ljust(24)

    yield from ("", f"{model} at {results['image_size']} px", *results["notes"])
    yield from (f"{name:9} {shown(results, key)}".rstrip() for key, name in _OF_A_HEAD.items() if key in results)
    for k, accuracy in results.get("knn", {}).items():
        yield f"k-NN, k = {k:3}  top-1 {shown(accuracy, 'top1')}  top-5 {shown(accuracy, 'top5')}".rstrip()
    if "linear" in results:
        steps = counted(results["linear"]["steps"], "step")
        yield f"linear probe   top-1 {shown(results, 'linear_top1')}  after {steps}"
    if "per_class" in results:
        yield from _of_classes(results)


def _of_classes(results: Result) -> Iterator[str]:
    values = results["per_class"]
    names = sorted(values, key=values.get)[:_MOST_CLASSES]
    width = min(max(len("class"), *map(len, names)), _WIDEST_NAME)
    yield from ("", f"{'class':{width}}  images")
    for name in names:
        figure = _figure(values[name], results["per_class_interval"][name])
        yield f"{name:{width}} {results['per_class_images'][name]:7,}  {figure}"
    if len(values) > len(names):
        yield f"These are the worst of {counted(len(values), 'class')}. The JSON has all."


def _figure(value: float, interval: list[float]) -> str:
    return f"{value:6.1%} ({interval[0]:.1%} to {interval[1]:.1%})"
