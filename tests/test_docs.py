"""The manual's examples run, and its commands, links and settings exist."""

import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from fastload import cli
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.starting.finding import BUILT_IN
from fastload.training import config_files
from tests.commands import finished, started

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


def test_commands_parse():
    lines = [
        shlex.split(line, comments=True)
        for code in blocks("sh")
        for line in code.splitlines()
        if line.startswith("fastload ")
    ]
    assert len(lines) > 10
    for _, name, *arguments in lines:
        parsed = typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params
        preset = (
            config_files.read_config(parsed["config"]) if parsed.get("config") in config_files.preset_names() else {}
        )
        method = BUILT_IN[parsed.get("method") or "dinov2"]
        method.Settings(**config_files.merged(preset, config_files.parse_assignments(parsed.get("assignments") or ())))


def test_settings_files_are_valid(tmp_path):
    [code] = blocks("yaml")
    (tmp_path / "a.yaml").write_text(code)
    assert Dinov2Settings(**config_files.read_config(str(tmp_path / "a.yaml"))).epochs == yaml.safe_load(code)["epochs"]


def test_every_setting_and_preset_is_documented():
    words = set(
        re.findall(
            r"[\w-]+", "".join((ROOT / f"docs/{page}.md").read_text() for page in ("training", "distilling", "recipes"))
        )
    )
    keys = [key for method in BUILT_IN.values() for key in method.Settings.dotted_keys()]
    assert {key.rpartition(".")[2] for key in keys} | set(config_files.preset_names()) <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [
                re.sub(r"[^\w ]", "", h).lower().replace(" ", "-")
                for h in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
