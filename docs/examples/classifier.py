"""A supervised timm ResNet as a method of your own.

fastload train betons/pets --method classifier.py:Classifier --set architecture=resnet34
fastload train betons/pets --method classifier.py:Classifier --set crops.mixup=0.8 --set "crops.randaugment=[2, 9]"
python classifier.py betons/pets
"""

import sys
from typing import ClassVar

import timm
import torch.nn.functional as F
from torch import Tensor, nn

import fastload


class Classifier(fastload.Method):
    class Settings(fastload.Method.Settings):
        """These join the settings of every run: --set changes them, and config.yaml records them."""

        architecture: str = "resnet18"
        label_smoothing: float = 0.1

    defaults: ClassVar = {
        "epochs": 5,
        "batch_size": 32,
        "optim.base_lr": 8e-3,
        "crops.size": 64,
        "crops.scale": (0.35, 1),
    }

    def build(self) -> nn.Module:
        return timm.create_model(self.settings.architecture, num_classes=len(self.classes))

    def loss(self, batch: fastload.Batch) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self.model(batch.images)
        smoothing = self.settings.label_smoothing
        if batch.labels.ndim == 2:  # Under mixup or CutMix, each image has a share of each class.
            return F.cross_entropy(logits, batch.labels, label_smoothing=smoothing), {}
        loss = F.cross_entropy(logits, batch.labels, ignore_index=-1, label_smoothing=smoothing)  # -1 is no label.
        return loss, {"accuracy": (logits.argmax(1) == batch.labels).float().mean()}

    def backbone(self) -> nn.Module:
        """With this, the run shows k-NN accuracy. As it is a timm model, `eval` and `export` can read it too."""
        return self.model


if __name__ == "__main__":
    run = fastload.train(sys.argv[1], method=Classifier())
    print(fastload.export(run, format="timm", out=run / "timm"))
