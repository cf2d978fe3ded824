"""fastload as users get it: outside the checkout, from a wheel or a git URL. This is the one run of the demo."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.commands import finished, started

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def install(source, site):
    """The package's files, with their contents."""
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source)
    return {path.relative_to(site): path.read_bytes() for path in (site / "fastload").rglob("*") if path.is_file()}


@pytest.mark.timeout(900)
def test_a_wheel_and_a_git_url_install_the_same_files_and_their_demo_learns(tmp_path):
    # This is a repository of the working tree as it is now, whether or not that has been committed.
    run("git", "init", "--quiet", "--bare", repository := tmp_path / "repository")
    git = ["git", "-C", ROOT, "--git-dir", repository, "--work-tree", ROOT]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=Test", "-c", "user.email=test@localhost", "commit", "--quiet", "--message", "Snapshot")
    run("git", "clone", "--quiet", repository, tmp_path / "clone")
    # The wheel is built from a source distribution, so this checks that too.
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")
    files = install(*tmp_path.glob("dist/*.whl"), site := tmp_path / "site")
    assert files == install(f"git+file://{repository}", tmp_path / "from git")
    assert Path("fastload/py.typed") in files

    # -S leaves out the editable install, so only the wheel can provide fastload.
    command = [sys.executable, "-S", site / "bin/fastload", "demo", "--out", "demo"]
    with started(command, cwd=tmp_path, env={"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}) as demo:
        [(output, _)] = finished(demo, timeout=800)
    before, after = map(float, re.match(r"k-NN accuracy went from (.*?)% to (.*?)%", output).groups())
    assert after > before + 25
    assert (tmp_path / "demo/run/report.html").stat().st_size
