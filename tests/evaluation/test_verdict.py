import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest

import fastload
from fastload.evaluation import protocol
from fastload.evaluation.splitting import open_splits
from fastload.runs import verdict
from fastload.runs.answers import Answers
from fastload.storage.cache import Cache
from fastload.weights.export import export
from tests import commands
from tests.pictures import picture
from tests.runs.backbones import random_weights


@given(*[st.integers(0, 3000)] * 3, st.integers(1, 50))
def test_intervals_and_p_values_are_those_of_scipy(wins, losses, both, neither):
    counts = wins, losses, both, neither
    first, second = np.repeat([True, False, True, False], counts), np.repeat([False, True, True, False], counts)
    first, second = Answers.of(first), Answers.of(second)
    expected = binomtest(wins + both, sum(counts)).proportion_ci(method="wilson")
    assert first.interval() == pytest.approx(tuple(expected), abs=1e-9)
    expected = binomtest(wins, wins + losses).pvalue if wins + losses else 1
    assert verdict.compare(first, second).p_value == pytest.approx(expected, rel=1e-6)


def test_a_blind_model_loses_beyond_the_noise_on_a_held_out_share(tmp_path, monkeypatch):
    colours = [Image.new("RGB", (40, 40), colour) for colour in ("red", "green", "blue", "white")]
    fastload.convert([(colours[n % 4], n % 4) for n in range(200)], out=tmp_path / "data", quiet=True)
    weights, seeing, blind = random_weights(), tmp_path / "seeing.pth", tmp_path / "blind.pth"
    export(weights, "dinov2", seeing)
    weights.tensors["patch_embed.proj.weight"].zero_()
    export(weights, "dinov2", blind)
    output, _ = commands.fastload("eval", seeing, tmp_path / "data", "--against", seeing, "--size", 14)
    assert all(text in output for text in ("held out", "at 14 px", "100.0% (92.9% to 100.0%)", "within the noise"))
    monkeypatch.setattr(protocol, "inference_devices", lambda: [torch.device("cpu")] * 2)
    results = fastload.evaluate(seeing, tmp_path / "data", against=blind, linear_steps=40)
    assert (results["queries"], results["bank"], results["knn_top1"], results["linear_top1"]) == (50, 150, 1, 1)
    assert (results["against"]["difference"], results["against"]["linear_beyond_noise"]) == (pytest.approx(0.78), True)
    assert "78.0 points higher, which is beyond the noise" in results["verdict"]


def test_no_slide_is_on_both_sides_of_a_held_out_share(tmp_path):
    for seed in range(10):
        (folder := tmp_path / "scenes" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        picture(seed, 96, 64).save(folder / f"{seed}.png")
    fastload.convert(tmp_path / "scenes", out=tmp_path / "data", tile=32, min_foreground=0.0, quiet=True)
    bank, queries = (
        {images.data.source(index).partition("#")[0] for index in indices}
        for images, indices in open_splits(tmp_path / "data", Cache())
    )
    assert (len(bank), len(queries), bank & queries) == (9, 1, set())
