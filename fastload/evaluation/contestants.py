"""Making the models of `fastload eval` ready for its data, and refusing those that it could not judge fairly."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastload.beton.pixels import PixelFormat
from fastload.data.data_set import DataSet
from fastload.errors import UsageError
from fastload.evaluation.features import Chosen
from fastload.evaluation.judgement import Judge
from fastload.evaluation.judges import judge_for
from fastload.evaluation.splitting import has_any_of
from fastload.models import bands
from fastload.weights import sizes
from fastload.weights.weights import Weights
from fastload.wording import option


class Contestant(NamedTuple):
    name: str
    weights: Weights
    judge: Judge | None  # A bare backbone has none.
    notes: list[str]

    def facts(self) -> dict[str, Any]:
        return {"image_size": sizes.as_given(self.weights.size), "step": self.weights.step, "notes": self.notes}


def contestants_for(
    names: list[str], all_weights: list[Weights], asked: Chosen, train: Chosen | None
) -> list[Contestant]:
    """All are checked first, so that a mistake about the second shows before any long work."""
    contestants, data, pixels = list[Contestant](), asked.images.data, asked.images.pixels
    for name, weights in zip(names, all_weights, strict=True):
        notes = []
        if contestants and weights.pixels.adapts_to(pixels):
            weights, seen = _on_native_bands(weights, pixels, all_weights[0])
            notes.append(f"It is for RGB, and sees {seen}.")
        view = weights.view()
        for images, _ in filter(None, (train, asked)):
            images.pixels.require_fit_for(weights.pixels, name, images.data)
        if weights.head:
            _require_unseen(name, weights, data)
            if data.parts[0].path.name.startswith("train"):  # A copy that was converted anew cannot be recognised.
                notes.append(
                    "The queries are of a train split. If the model has learnt them, its figures are too good."
                )
        if _was_chosen_on(name, weights, data):
            notes.append(
                f"Step {weights.step:,} was chosen as the run's best on this same split, so its figures are a "
                "little too good. For a fair one, name images that the run was not evaluated on, such as a test.beton."
            )
        judge = judge_for(weights.head, asked, view, name) if weights.head else None
        contestants.append(Contestant(name, weights, judge, notes))
    return contestants


def _on_native_bands(weights: Weights, stored: PixelFormat, first: Weights) -> tuple[Weights, str]:
    """Gives the weights as the first model's run would have started from them, and says what they see."""
    pixels = stored.only(first.pixels.recipe_bands)
    rgb_bands = (first.run_settings or {}).get("data", {}).get("rgb_bands", ())
    tensors = weights.tensors_for(pixels, rgb_bands)
    adapted = replace(weights, tensors=tensors, pixels=pixels, mean=pixels.mean, std=pixels.std)
    return adapted, bands.describe_mix(pixels, rgb_bands)


def _require_unseen(name: str, weights: Weights, queries: DataSet) -> None:
    if has_any_of(queries, weights.run_metadata.get("first_parts", ())):
        raise UsageError(
            f"{name} has learnt the labels of {queries}, so no image of that can test it. Name labelled images that it "
            f"has not seen, or convert with {option('val_fraction', 0.1)} and train again."
        )


def _was_chosen_on(name: str, weights: Weights, queries: DataSet) -> bool:
    is_best = name.endswith("@best") or (weights.head is not None and Path(name).is_dir())
    of_queries, _ = weights.run_metadata.get("evaluation_data") or ((), ())
    return is_best and has_any_of(queries, of_queries)
