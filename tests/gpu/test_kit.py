"""The kit for a GPU machine without a network, made here of the installed packages."""

import os
import platform
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from benchmarks import gpu_kit
from tests.conftest import require
from tests.pictures import encoded, picture
from tests.skipping import OTHER_HARDWARE

USE = """
import sys, numpy, nvidia.cu13, pydantic, simplejpeg
from backports import zstd
from nvidia import nvimgcodec
assert all(module.__file__.startswith(sys.argv[1]) for module in (nvimgcodec, pydantic, simplejpeg, zstd))
assert len(nvidia.cu13.__path__) == 2, "The kit hides the machine's CUDA libraries, or they hide the kit's."
assert zstd.decompress(zstd.compress(b"bands")) == b"bands"
decoder = nvimgcodec.Decoder(device_id=-99_999, backends=[nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)])
assert decoder.decode(numpy.frombuffer(sys.stdin.buffer.read(), numpy.uint8)).shape == (20, 30, 3)
"""


def installed_files(requirement):
    """Those of a package and of all that it needs, as pip would download them."""
    if gpu_kit.package_name(requirement.name) in gpu_kit.PRESENT:
        return {}
    package, extras = metadata.distribution(requirement.name), requirement.extras or {""}
    files = {str(file): file for file in package.files if file.suffix != ".pyc" and file.parts[0] != ".."}
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
            files |= installed_files(needed)
    return files


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{OTHER_HARDWARE}: the kit is for x86-64")
def test_the_kit_and_the_checkout_are_under_55_mb_and_its_codecs_work(tmp_path):
    require("nvidia.nvimgcodec")
    files = {name: file for line in gpu_kit.lacking() for name, file in installed_files(Requirement(line)).items()}
    archive, site = tmp_path / "kit.zip", tmp_path / "site"
    total = gpu_kit.pack({name: file.read_binary() for name, file in files.items()}, archive, sys.version_info[:2])
    assert archive.stat().st_size < total < 55e6
    with zipfile.ZipFile(archive) as kit:
        kit.extractall(site)
    assert len(list(site.glob("nvidia/nvimgcodec/nvimgcodec_impl*"))) == 1
    assert (site / "nvidia/cu13/lib/libnvjpeg.so.13").exists()
    assert list(site.glob("nvidia/nvimgcodec/extensions/libnvjpeg_ext*"))
    options = {"input": encoded(picture(0, 30, 20)), "env": os.environ | {"PYTHONPATH": str(site)}}
    subprocess.run([sys.executable, "-c", USE, site], check=True, **options)


def test_a_kit_that_is_too_large_is_refused_and_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_kit, "checkout_bytes", lambda: gpu_kit.MOST_BYTES - 100_000)
    gpu_kit.pack({"small.so": os.urandom(90_000)}, tmp_path / "kit.zip")
    with pytest.raises(SystemExit, match=r"over the limit of 55 MB together.* large\.so \(0\.1 MB\)"):
        gpu_kit.pack({"large.so": os.urandom(110_000)}, tmp_path / "kit.zip")
    assert not list(tmp_path.iterdir())


def test_missing_packages_are_named_at_once():
    """With -S, Python sees no installed package."""
    command = [sys.executable, "-S", "-E", "-m", "benchmarks.gpu_kit", "check"]
    done = subprocess.run(command, cwd=gpu_kit.ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"lacks them: {', '.join(gpu_kit.PRESENT)}." in done.stderr
