import numpy as np
import pytest
from PIL import Image

import fastload
from fastload.weights.export import export
from tests.runs.backbones import random_weights


@pytest.fixture(scope="package")
def noise(tmp_path_factory):
    """A folder and its data set. Noise shows any shift or other filter, and the shapes give margins of every kind."""
    folder, random = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for number, shape in enumerate([(32, 35), (33, 32), (40, 44), (64, 39), (20, 27), (17, 230)]):
        Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)).save(folder / f"{number}.png")
    betons = tmp_path_factory.mktemp("betons")
    fastload.convert([np.asarray(Image.open(path)) for path in sorted(folder.iterdir())], out=betons, format="raw")
    return folder, betons


@pytest.fixture
def exported(tmp_path):
    """A DINOv2 for 28 px in transformers' format."""
    export(random_weights(position_offset=0.0), "huggingface", tmp_path / "exported")
    return tmp_path / "exported"
