import torch
from PIL import Image

from fastload import Beton, CenterCrop
from fastload.evaluation.features import choose
from fastload.evaluation.linear import linear_probe
from fastload.loader.io.image_set import ImageSet
from tests.pictures import write_beton
from tests.runs.backbones import random_weights


def test_the_probe_learns_what_is_separable_and_nothing_else(tmp_path):
    colours = [Image.new("RGB", (30, 30), colour) for colour in ("red", "green", "blue", "white")]
    train = write_beton(tmp_path / "train.beton", colours * 40, [7, 0, 900, -1] * 40)
    model, view = random_weights().build(torch.device("cpu")), CenterCrop(size=28)
    for labels, accuracy in (([7, 0, 900, -1], 1), ([7, 0, 900, 5], 0.75)):
        validation = write_beton(tmp_path / "val.beton", colours, labels)
        splits = (choose(ImageSet(Beton(path))).labelled() for path in (train, validation))
        assert linear_probe([model], *splits, view, 60)[0].mean() == accuracy
