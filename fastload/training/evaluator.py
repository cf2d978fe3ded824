"""Checking the backbone during a run: k-NN accuracy and the features' effective rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fastload.cluster.rank import stop_requested
from fastload.evaluation.features import Watcher, extract, tuned_for_inference
from fastload.evaluation.knn import effective_rank, knn_accuracy
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import CenterCrop
from fastload.runs.metrics import Line
from fastload.terminal import progress
from fastload.training.learner import Learner
from fastload.training.request import EvaluationData
from fastload.training.samples import Samples, images_of
from fastload.training.topology import Topology

_UNLABELLED_SAMPLE = 2048


class _Stopped(Exception):
    """Some rank was asked to stop. All ranks raise this together."""


class Evaluator:
    """Its files are opened once, so deleting or replacing them in mid-run changes nothing."""

    def __init__(self, learner: Learner, topology: Topology, train: Samples, data: EvaluationData | None) -> None:
        self._learner, self._topology, self._settings = learner, topology, learner.method.settings
        own = train if isinstance(train, ImageSet) else None
        self._bank, self._queries = None, own
        if data:
            bank = own.data if own and data.bank is None else data.bank
            assert bank is not None
            self._bank = images_of(bank, self._settings)
            self._queries = images_of(data.queries.numbered_after(bank.classes), self._settings)
        self.is_possible = learner.backbone is not None and self._queries is not None
        self._baselines = learner.method.baselines() if self._bank else {}
        self._baseline_results: dict[str, float | None] = {}  # Baselines never change, so each is measured once.
        self._width = 0

    def reuse_baselines(self, history: Sequence[Line]) -> None:
        keys = list(map(_key_of, self._baselines))
        self._baseline_results = {key: line[key] for line in history for key in keys if key in line}

    def evaluate(self, decoder: str) -> dict[str, Any] | None:
        """None if a stop cut it short. All ranks must call this."""
        assert self._learner.backbone is not None
        backbone = tuned_for_inference(self._learner.backbone.whole_copy())
        torch.cuda.empty_cache()  # GPU decoders allocate outside torch, and cannot take from its cache.
        with progress(100, visible=self._topology.leads_node, passing=True) as show:

            def watch(share: float, text: str) -> None:
                show(round(100 * share), f"evaluating: {text}")
                if self._topology.any(stop_requested.is_set()):
                    raise _Stopped

            try:
                for name, (model, view) in self._baselines.items():
                    if _key_of(name) not in self._baseline_results:
                        self._baseline_results[_key_of(name)] = self._measure(model, view, decoder, watch).get(
                            "knn_top1"
                        )
                results = self._measure(backbone, self._learner.method.evaluation_view(), decoder, watch)
            except _Stopped:
                return None
        return results | self._baseline_results

    def describe(self, results: dict[str, Any]) -> str:
        rank = f"effective rank {results['effective_rank']:.1f} of {self._width}"
        if "knn_top1" not in results:
            return rank
        beside = "".join(f" ({name} {results[_key_of(name)]:.1%})" for name in self._baselines)
        return f"k-NN accuracy {results['knn_top1']:.1%}{beside}, {rank}"

    def _measure(self, model: nn.Module, view: CenterCrop, decoder: str, watch: Watcher) -> dict[str, Any]:
        assert self._queries is not None
        limits = self._settings.eval
        most = limits.queries if self._bank else min(limits.queries, _UNLABELLED_SAMPLE)
        queries = extract(model, self._queries, view, most, decoder, watch)
        results, self._width = {"effective_rank": effective_rank(queries.vectors)}, queries.vectors.shape[1]
        if self._bank:
            bank = extract(model, self._bank, view, limits.bank, decoder, watch)
            for top1, top5 in knn_accuracy(bank, queries, [limits.k], watch).values():
                results |= {"knn_top1": top1, "knn_top5": top5}
        return results


def _key_of(baseline: str) -> str:
    return f"knn_top1_{baseline}"
