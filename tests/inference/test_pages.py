"""The pages of `show` and `select`, and a run's report, in a real browser."""

import shutil

import pytest
import torch
from PIL import Image

import fastload
from fastload.converters.synthetic import write_patterns
from fastload.evaluation import feature_maps
from fastload.runs import charts
from tests.conftest import require

HOSTILE = '<img src=x onerror="document.title=1">&amp;'


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    # The browser may look up no name, so it reaches nothing outside this machine.
    flags = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with require("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def opened(browser, path):
    """It must ask for nothing but itself, draw every picture, and fit a phone."""
    page, asked = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 50)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    return page


def test_show(browser, model, folder, tmp_path):
    (folder / "cat").rename(folder / HOSTILE)
    shutil.copy(folder / "猫/3.jpg", folder / "猫/copy.jpg")
    page = opened(browser, fastload.show(model, folder, out=tmp_path / "a.html"))
    assert f"{HOSTILE}/0.jpg" in page.locator("h3").all_inner_texts()
    assert (page.locator("svg circle").count(), page.locator("img").count()) == (21, 21 * 8)
    row = page.locator("h3:text-is('猫/copy.jpg') + .row")
    assert row.locator("figcaption").all_inner_texts()[:4] == ["Image", "Components", "Attention", "1.00"]
    assert row.locator("img").nth(3).get_attribute("title") == "猫/3.jpg"


def test_select(browser, model, tmp_path):
    (folder := tmp_path / "images" / HOSTILE).mkdir(parents=True)
    for side in (40, 50, 60):
        Image.new("RGB", (side, side), "teal").save(folder / f"{side}.png")
    fastload.convert(folder.parent, out=tmp_path / "data", quiet=True)
    out = fastload.select(tmp_path / "data", out=tmp_path / "a", model=model, dedupe=0.99)
    page = opened(browser, out / "selection.html")
    assert page.locator("h3").first.inner_text() == "Cluster 0: kept 1 of 3"
    assert page.locator(".pair").last.locator("figcaption").all_inner_texts() == ["2 copies", "1.000"]
    assert page.locator(".pair img").first.get_attribute("title") == f"{HOSTILE}/60.png, 60 × 60"


@pytest.mark.slow
def test_a_run_ends_with_its_verdict_and_the_report_opens_with_it(browser, tmp_path, capfd):
    write_patterns(tmp_path / "images", {"train": 8, "val": 5})
    fastload.convert(tmp_path / "images", out=tmp_path / "data", quiet=True)
    options = {"config": "tiny", "batch_size": 16, "set": {"steps": 6}, "out": tmp_path / "run"}
    start = shutil.copytree(fastload.train(tmp_path / "data", stop_after=1, **options), tmp_path / "early")
    run = fastload.train(tmp_path / "data", **options)
    closing = capfd.readouterr().err.partition("Finished. See ")[2].splitlines()
    verdict = closing[1]
    assert all(closing)
    first, last = (line["knn_top1"] for line in fastload.runs.metrics.read(run) if "knn_top1" in line)
    assert verdict.startswith(f"k-NN accuracy is {last:.1%} (")
    assert f"at step 6, against {first:.1%} (" in verdict
    page = opened(browser, run / "report.html")
    assert page.locator("h1 + p").inner_text() == verdict
    assert page.locator("figcaption").all_inner_texts() == ["At the start", "At step 6"]
    assert opened(browser, start / "report.html").locator("figcaption").all_inner_texts() == ["At the start"]


@pytest.mark.slow
def test_attention_is_that_of_transformers(model):
    images = torch.randn(2, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    theirs = require("transformers").AutoModel.from_pretrained(model, attn_implementation="eager")
    expected = theirs(pixel_values=images, output_attentions=True).attentions[-1][:, :, 0, 3:].mean(1)
    ours = fastload.load_model(model).backbone
    torch.testing.assert_close(ours.settings.attention(ours, images), expected)


def test_components_are_those_of_scikit_learn():
    vectors = torch.randn(40, 9, generator=torch.Generator().manual_seed(0)).double()
    expected = require("sklearn.decomposition").PCA(3).fit_transform(vectors.numpy())
    torch.testing.assert_close(feature_maps.principal_components(vectors, 3).abs(), torch.from_numpy(expected).abs())


@pytest.mark.parametrize("from_zero", [True, False])
def test_rounding_noise_is_drawn_as_a_flat_line(from_zero):
    lines = [{"step": step, "loss": 256 - 1e-5 * (step % 2)} for step in range(1, 9)]
    drawn = charts.draw(charts.Chart("Loss", from_zero), ["loss"], lines)
    heights = list(map(float, drawn.rpartition('<path d="M')[2].partition('"')[0].split()[1::2]))
    assert max(heights) - min(heights) < 0.5
