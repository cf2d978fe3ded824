"""A feature whose extra is missing says so, and says how to install it. The readers of images are tested with them."""

import sys

import pytest

import fastload
from fastload.weights.export import export
from tests.runs.backbones import random_weights


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("onnxscript", "onnx", lambda data: fastload.export("vit", format="onnx", out="vit.onnx")),
        ("pyarrow", "parquet", lambda data: fastload.embed("vit", data, out="vectors.parquet")),
        ("timm", "timm", lambda data: fastload.train(data, teacher="vit", student="resnet18")),
        ("wandb", "wandb", lambda data: fastload.train(data, set={"trackers": ["wandb"]})),
        ("tensorboard", "tensorboard", lambda data: fastload.train(data, set={"trackers": ["tensorboard"]})),
    ],
)
def test_the_error_names_the_extra_and_its_packages(module, extra, use, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(random_weights(), "huggingface", tmp_path / "vit")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fastload.FastloadError, match=rf'pip install "\.\[{extra}\]".* pip install .*{module}'):
        use(photos)
