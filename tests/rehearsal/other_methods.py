"""Distillation, LoRA and a user's method, for the stand-in GPU: python -m tests.rehearsal.other_methods DATA FOLDER"""

import sys
from pathlib import Path

import torch

import fastload
from fastload.runs.export import export
from tests.methods.own import Own
from tests.runs.backbones import random_weights

torch.backends.cudnn.enabled = False  # The stand-in has none. The ranks import this file too.

if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    export(random_weights(), "huggingface", vit := folder / "vit")
    short = {"steps": 2, "batch_size": 8, "compute.compile": False, "data.decoder": "cpu"}
    distilling = {"teacher": vit, "student": "test_resnet", "set": short | {"crops.size": 32}}
    fastload.train(data, **distilling, procs_per_node=2, out=folder / "distilled")
    fastload.train(data, init=vit, adapt="lora", set=short, procs_per_node=1, out=folder / "adapted")
    fastload.train(method=Own(), procs_per_node=1, out=folder / "own")
