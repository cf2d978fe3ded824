import pytest

from fastload.inference import job, vectors
from fastload.weights.export import export
from tests.pictures import write_tree
from tests.runs.backbones import random_weights


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A random DINOv2 for 28 px with two registers, in transformers' format."""
    weights = random_weights(registers=2, position_offset=0.0, position_antialias=True)
    export(weights, "huggingface", folder := tmp_path_factory.mktemp("models") / "vit")
    return folder


@pytest.fixture
def seen(monkeypatch):
    """The sizes of the model's batches, of up to three images. Ctrl-C comes in the fifth, counting the blank first."""
    features, sizes = vectors._features, []

    def counting(model, crops, **options):
        sizes.append(len(crops.images))
        if len(sizes) == 5:
            raise KeyboardInterrupt
        return features(model, crops, **options)

    monkeypatch.setattr(job, "batch_size_for", lambda *_: 3)
    monkeypatch.setattr(vectors, "_features", counting)
    return sizes


@pytest.fixture
def folder(tmp_path):
    return write_tree(tmp_path / "images", [f"{kind}/{number}.jpg" for kind in ("cat", "猫") for number in range(10)])
