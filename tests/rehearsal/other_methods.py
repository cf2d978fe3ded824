"""The methods besides plain DINOv2, for the stand-in GPU: python -m tests.rehearsal.other_methods DATA FOLDER"""

import sys
from pathlib import Path

import fastload
from fastload.weights.export import export
from tests.methods.own import Own
from tests.methods.test_segment import converted
from tests.runs.backbones import random_weights


class ReadsItsLoss(Own):
    """It claims to allow a graph, but CUDA rejects its capture. The run goes on without, and dropout still draws."""

    allows_cuda_graph = True

    def loss(self, batch):
        loss, measures = super().loss(batch)
        self.latest = loss.item()
        return loss, measures


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    export(random_weights(), "huggingface", vit := folder / "vit")
    short = {"steps": 3, "batch_size": 8, "compute.compile": False, "data.decoder": "cpu"}
    distilling = {"teacher": vit, "student": "test_resnet", "set": short | {"crops.size": 32}}
    fastload.train(data, **distilling, procs_per_node=2, out=folder / "distilled")
    fastload.train(data, init=vit, adapt="lora", set=short, procs_per_node=1, out=folder / "adapted")
    fastload.train(data, config="small-images", set=short, procs_per_node=1, out=folder / "contrasted")
    mixing = short | {"crops.mixup": 0.2, "crops.cutmix": 1}
    fastload.train(data, method="classify", init=vit, set=mixing, procs_per_node=2, out=folder / "classifier")
    fastload.train(data, init=vit, adapt="head", set={"steps": 3}, procs_per_node=1, out=folder / "head")
    scenes = converted(folder / "scenes", [(24, 24)] * 24, val_fraction=0.3)
    fastload.train(scenes, config="segment-small", size=16, set=short, procs_per_node=1, out=folder / "segmenter")
    fastload.train(method=Own(), procs_per_node=1, out=folder / "own")
    with_dropout = {"dropout": 0.1, "compute.compile": False}
    fastload.train(method=ReadsItsLoss(), set=with_dropout, procs_per_node=1, out=folder / "uncaptured")
