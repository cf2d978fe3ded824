"""The GPU check on a machine without a network. This file needs only the standard library.

python -m benchmarks.gpu_kit gather              where there is a network: fills gpu-kit/
python -m benchmarks.gpu_kit check [OPTIONS]     on the GPU machine: benchmarks/gpu_check.py, with the kit
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "gpu-kit"
FIRST_RELEASE, FIRST_RELEASE_ARCHIVE = "4c3fe51", KIT / "first-release.tar.gz"
# The GPU machine is taken to be x86-64 Linux with Python 3.12 and these packages. numba brings NumPy.
PRESENT = {"torch", "triton", "numba", "numpy", "pillow", "typer", "rich", "safetensors"}
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in (28, 27, 24, 17)] + ["manylinux2014_x86_64"]


def pack_first_release() -> bytes:
    """The code that benchmarks/step.py compares with, as a .tar.gz."""
    command = ["git", "archive", "--format=tar.gz", FIRST_RELEASE, "fastload", "converters", "configs"]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def gather() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # Markers would be judged for this machine, and all of them hold on the other.
    wanted = [
        line.partition(";")[0] for line in project["dependencies"] + project["optional-dependencies"]["nvimgcodec"]
    ]
    shutil.rmtree(KIT, ignore_errors=True)
    target = ["--only-binary=:all:", "--python-version=3.12", *(f"--platform={name}" for name in PLATFORMS)]
    lacking = [line for line in wanted if _package(line) not in PRESENT]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", KIT, *target, *lacking], check=True)
    for wheel in KIT.glob("*.whl"):
        if _package(wheel.name.partition("-")[0]) in PRESENT:
            wheel.unlink()
    FIRST_RELEASE_ARCHIVE.write_bytes(pack_first_release())
    print(f"{KIT} holds {sum(file.stat().st_size for file in KIT.iterdir()) / 1e6:.1f} MB. Copy this checkout with it,")
    print("and on the GPU machine run: python -m benchmarks.gpu_kit check")


def check(options: list[str]) -> int:
    """The wheels are unpacked into a temporary folder, so the machine's own packages stay as they are."""
    if not (wheels := list(KIT.glob("*.whl"))):
        sys.exit(f"{KIT} holds no wheels. Run `make gpu-kit` where there is a network, and copy that folder here.")
    if sys.version_info[:2] != (3, 12):
        sys.exit(f"The kit's wheels are for Python 3.12, and this is {sys.version.split()[0]}. Run it with python3.12.")
    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, str(ROOT / "benchmarks/gpu_check.py"), *options]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode


def _package(requirement: str) -> str:
    return re.split(r"[^\w-]", requirement)[0].lower()


if __name__ == "__main__":
    if sys.argv[1:] == ["gather"]:
        gather()
    else:
        sys.exit(check(sys.argv[2:]) if sys.argv[1:2] == ["check"] else __doc__)
