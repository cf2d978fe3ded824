import shutil

import pytest

from fastload.weights.export import export
from tests.runs.backbones import random_weights


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    """A folder of transformers with a ViT of two blocks, for images of 28 px."""
    folder = tmp_path_factory.mktemp("weights") / "vit"
    export(random_weights(position_offset=0.0), "huggingface", folder)
    return folder


@pytest.fixture(scope="session")
def labelled(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for split in ("train", "val"):
        shutil.copy(photos, folder / f"{split}.beton")
    return folder
