"""Checking the teacher during a run: k-NN accuracy and the features' effective rank."""

from pathlib import Path
from typing import Any

import torch

from fastload.beton.reader import Beton
from fastload.cluster.rank import stop_requested
from fastload.dinov2.vit import ViT
from fastload.evaluation.features import Watcher, extract
from fastload.evaluation.knn import effective_rank, knn_accuracy
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import CenterCrop
from fastload.terminal import progress
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

_UNLABELLED_SAMPLE = 2048


class _Stopped(Exception):
    """Some rank was asked to stop. All ranks raise this together."""


class Evaluator:
    """Its files are opened once, so deleting or replacing them in mid-run changes nothing."""

    def __init__(
        self, settings: TrainSettings, topology: Topology, train: ImageSet, files: tuple[Path, Path] | None
    ) -> None:
        self._settings, self._topology = settings, topology
        opened = [train if file == train.beton.path else open_images(file, settings) for file in files or ()]
        self._bank = opened[0] if opened else None
        self._queries = opened[1] if opened else train

    def evaluate(self, model: ViT, decoder: str) -> dict[str, Any] | None:
        """None if a stop cut it short. A collective."""
        torch.cuda.empty_cache()  # GPU decoders allocate outside torch, and cannot take from its cache
        with progress(100, visible=self._topology.leads_node, passing=True) as show:

            def watch(share: float, text: str) -> None:
                show(round(100 * share), f"evaluating: {text}")
                if self._topology.any(stop_requested.is_set()):
                    raise _Stopped

            try:
                return self._measure(model, decoder, watch)
            except _Stopped:
                return None

    def describe(self, results: dict[str, Any]) -> str:
        rank = f"effective rank {results['effective_rank']:.1f} of {self._settings.model.width}"
        return f"k-NN accuracy {results['knn_top1']:.1%}, {rank}" if "knn_top1" in results else rank

    def _measure(self, model: ViT, decoder: str, watch: Watcher) -> dict[str, Any]:
        crops, limits = self._settings.crops, self._settings.eval
        view = CenterCrop(size=crops.global_size, resize=limits.resize, mean=crops.mean, std=crops.std)
        most = limits.queries if self._bank else min(limits.queries, _UNLABELLED_SAMPLE)
        queries = extract(model, self._queries, view, most, decoder, watch)
        results = {"effective_rank": effective_rank(queries.vectors)}
        if self._bank:
            bank = extract(model, self._bank, view, limits.bank, decoder, watch)
            for top1, top5 in knn_accuracy(bank, queries, [limits.k], watch).values():
                results |= {"knn_top1": top1, "knn_top5": top5}
        return results


def open_images(file: Path, settings: TrainSettings) -> ImageSet:
    """The field settings are for FFCV's files; ours, such as --eval-data beside them, have their own names."""
    beton, data = Beton(file), settings.data
    return ImageSet(beton) if beton.structure.catalog else ImageSet(beton, data.image_field, data.label_field)
