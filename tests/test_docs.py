"""The manual's examples run, and its links and settings exist."""

import importlib.util
import re
import runpy
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import fastload
from fastload import Beton
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.methods.registry import BUILT_IN
from fastload.training.config import config_files
from tests.commands import finished, started
from tests.pictures import decoded, encoded, picture, write_beton

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [code for page in PAGES for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split("\n")[0])
def test_python_examples_run(code, photos, tmp_path):
    if "import ffcv" in code and not importlib.util.find_spec("ffcv"):
        pytest.skip("needs FFCV")
    (tmp_path / "betons").mkdir()
    (tmp_path / "betons/imagenet").symlink_to(photos.parent)
    with started([sys.executable, "-c", code], cwd=tmp_path) as process:
        finished(process)


def run_example(name, *arguments):
    with started([sys.executable, ROOT / "docs/examples" / name, *arguments]) as process:
        finished(process)


def test_the_example_of_an_operation_blackens_the_corners_of_some_crops(tmp_path):
    beton = write_beton(tmp_path / "train.beton", [Image.new("RGB", (60, 40), "white")] * 16)
    run_example("vignette.py", beton, tmp_path / "crops.png")
    sheet = np.asarray(Image.open(tmp_path / "crops.png"))
    assert set(sheet[0, ::96, 0]) == {0, 255}
    assert sheet[48, 48::96].min() >= 254


def test_the_example_of_a_source_stores_each_jpeg_with_its_class(tmp_path):
    rows = [(encoded(picture(number)), kind) for number, kind in enumerate(["owl", "ant", "owl"])]
    with closing(sqlite3.connect(tmp_path / "photos.db")) as database, database:
        database.execute("CREATE TABLE photos(image BLOB, kind TEXT)")
        database.executemany("INSERT INTO photos VALUES (?, ?)", rows)
    run_example("sqlite_source.py", tmp_path / "photos.db", tmp_path / "out")
    beton = Beton(tmp_path / "out/train.beton")
    stored = {(beton[n]["image"].tobytes(), beton.classes[beton[n]["label"]]) for n in range(len(beton))}
    assert stored == {(np.asarray(decoded(content)).tobytes(), kind) for content, kind in rows}


def test_the_api_reference_is_current_and_has_every_public_name():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert sorted(" ".join(script["SECTIONS"].values()).split()) == sorted(fastload.__all__)
    assert script["PAGE"].read_text() == script["page"](), "Run python docs/write_api.py"


def test_settings_files_are_valid(tmp_path):
    [code] = blocks("yaml")
    (tmp_path / "a.yaml").write_text(code)
    assert Dinov2Settings(**config_files.read_config(str(tmp_path / "a.yaml"))).epochs == yaml.safe_load(code)["epochs"]


def documented_keys(page):
    """The keys in the first column of its tables. In "`optim.warmup`, `betas`", the second is `optim.betas`."""
    keys = set()
    for cell in re.findall(r"^\| (`[^|]*)\|", (ROOT / "docs" / page).read_text(), re.M):
        group = ""
        for key in re.findall(r"`([\w.*]+)`", cell):
            group = key[: key.rfind(".") + 1] or group
            keys.add(group + key.rpartition(".")[2])
    return keys


@pytest.mark.parametrize(
    ("method", "page"),
    [
        ("dinov2", "training.md"),
        ("distill", "distilling.md"),
        ("contrastive", "sooner.md"),
        ("classify", "classifying.md"),
        ("segment", "segmenting.md"),
    ],
)
def test_every_setting_is_documented(method, page):
    """`crops.*` stands for the table of the recipes' settings, and `ibot_head.*` for the keys of `head`."""
    keys = documented_keys("training.md") | documented_keys(page)
    for group, others, prefix in (("crops.", documented_keys("recipes.md"), ""), ("ibot_head.", set(keys), "head.")):
        if f"{group}*" in keys:
            keys |= {group + key.removeprefix(prefix) for key in others if key.startswith(prefix)}
    assert sorted(set(BUILT_IN[method].Settings.dotted_keys()) - keys) == []


def test_every_method_and_preset_is_documented():
    quoted = re.findall(
        r"`([\w-]+)`", "".join((ROOT / f"docs/{page}.md").read_text() for page in ("training", "distilling"))
    )
    assert sorted({*BUILT_IN, *config_files.preset_names()} - set(quoted)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
                for h in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
