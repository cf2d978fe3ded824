"""`fastload eval`: the official protocols, on all GPUs of this machine."""

from typing import Any, NamedTuple

from torch import nn

from fastload.evaluation import verdict
from fastload.evaluation.devices import allowing_tf32, inference_devices
from fastload.evaluation.features import Chosen, extract, tuned_for_inference
from fastload.evaluation.knn import effective_rank, knn_answers
from fastload.evaluation.linear import linear_probe
from fastload.evaluation.splitting import thinned
from fastload.evaluation.verdict import Answers
from fastload.loader.augment.recipes import CenterCrop
from fastload.terminal import progress
from fastload.weights.weights import Weights

_KS, _HEADLINE_K = (10, 20, 100, 200), 20


class _Measured(NamedTuple):
    results: dict[str, Any]
    knn: Answers
    linear: Answers | None


def evaluate(
    names: list[str],
    all_weights: list[Weights],
    train: Chosen,
    queries: Chosen,
    bank: int | None,
    linear: bool,
    linear_steps: int | None,
) -> dict[str, Any]:
    """A second model is compared with the first."""
    for each, weights in zip(names, all_weights, strict=True):
        weights.view()
        for images, _ in (train, queries):
            images.pixels.require_fit_for(weights.pixels, each, images.data)
    devices, voters = inference_devices(), thinned(train, bank).labelled()

    def measure(weights: Weights) -> _Measured:
        copies, view = [tuned_for_inference(weights.build(device)) for device in devices], weights.view()
        results, knn = _knn(copies, view, voters, queries)
        if not (linear or linear_steps):
            return _Measured(results, knn, None)
        answers, how = linear_probe(copies, train.labelled(), queries.labelled(), view, linear_steps)
        return _Measured(results | _accuracies(linear_top1=answers) | {"linear": how}, knn, answers)

    with allowing_tf32(devices[0].type == "cuda"):
        first, *others = map(measure, all_weights)
    results = first.results | {"held_out": train.images is queries.images}
    for second in others:
        results |= _compared(first, second, *names)
    return results


def _knn(copies: list[nn.Module], view: CenterCrop, bank: Chosen, queries: Chosen) -> tuple[dict[str, Any], Answers]:
    with progress(100, passing=True) as show:

        def watch(fraction: float, text: str) -> None:
            show(round(100 * fraction), text)

        voters, asked = (extract(copies, chosen, view, watch=watch) for chosen in (bank, queries))
        by_k = knn_answers(voters, asked, _KS, watch)
    top1, top5 = by_k[_HEADLINE_K]
    results = {
        **_accuracies(knn_top1=top1, knn_top5=top5),
        "knn": {str(k): _accuracies(**answers._asdict()) for k, answers in by_k.items()},
        "effective_rank": effective_rank(asked.vectors),
        "bank": len(bank.indices),
        "queries": len(top1),
        "image_size": view.size,
    }
    return results, top1


def _accuracies(**named: Answers) -> dict[str, Any]:
    accuracies = {name: float(answers.mean()) for name, answers in named.items()}
    return accuracies | {f"{name}_interval": list(verdict.interval(answers)) for name, answers in named.items()}


def _compared(first: _Measured, second: _Measured, name: str, other_name: str) -> dict[str, Any]:
    against = {"model": other_name, **second.results, **verdict.compare(first.knn, second.knn)._asdict()}
    sizes = first.results["image_size"], second.results["image_size"]
    ours, theirs = (
        f"for {each}" if sizes[0] == sizes[1] else f"for {each} at {size} px"
        for each, size in zip((name, other_name), sizes, strict=True)
    )
    sentences = [verdict.sentence("k-NN accuracy", first.knn, ours, second.knn, theirs)]
    if first.linear is not None and second.linear is not None:
        against |= {f"linear_{key}": v for key, v in verdict.compare(first.linear, second.linear)._asdict().items()}
        measure = "The linear probe's accuracy"
        sentences.append(verdict.sentence(measure, first.linear, ours, second.linear, theirs))
    return {"against": against, "verdict": " ".join(sentences)}
