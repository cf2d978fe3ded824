"""The GPU check on a machine without a network. This file needs only the standard library.

python -m benchmarks.gpu_kit gather              where there is a network: fills gpu-kit/
python -m benchmarks.gpu_kit check [OPTIONS]     on the GPU machine: benchmarks/gpu_check.py, with the kit
"""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent
ARCHIVE = ROOT / "gpu-kit/packages.zip"
# The kit and the checkout must fit this, so that they and 8 MB of photographs can go to a machine that takes 64 MiB.
MOST_BYTES = 55_000_000
# The GPU machine is taken to be x86-64 Linux with this Python.
PYTHON = (3, 12)
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in (28, 27, 24, 17)] + ["manylinux2014_x86_64"]
# It is also taken to have these packages. Each is given with the name that imports it.
PRESENT = {
    **{name: name for name in ("torch", "triton", "numba", "llvmlite", "numpy", "psutil", "rich", "safetensors")},
    **{"tifffile": "tifffile", "typer": "typer", "pillow": "PIL", "pyyaml": "yaml"},
}
# This only downloads models, which a machine without a network cannot do.
UNUSED = {"huggingface-hub"}
# Of these folders' compiled files, only those that match are kept. The check reads only JPEGs.
_USED_BINARIES = {
    "nvidia/nvimgcodec": r"libnvimgcodec\.|nvimgcodec_impl\.cpython-{python}-",
    "nvidia/nvimgcodec/extensions": r"lib(nvjpeg|jpeg_turbo)_ext\.",
}
# torch's CUDA libraries are in a package named nvidia too. Without this line, either of the two would hide the other.
_SHARED_PACKAGE = {"nvidia/__init__.py": b"__path__ = __import__('pkgutil').extend_path(__path__, __name__)\n"}


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def lacking() -> list[str]:
    """The project's requirements that the kit must bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["nvimgcodec"]
    # Markers would be judged for this machine, and all of them hold on the other.
    return [line.partition(";")[0] for line in wanted if package_name(line) not in {*PRESENT, *UNUSED}]


def used_files(files: Mapping[str, bytes], python: tuple[int, int]) -> dict[str, bytes]:
    """Leaves out the codecs that the check does not use, and the builds for other Pythons."""

    def is_used(path: PurePosixPath) -> bool:
        pattern = _USED_BINARIES.get(str(path.parent), "").format(python="".join(map(str, python)))
        return ".so" not in path.suffixes or bool(re.match(pattern, path.name))

    return {name: files[name] for name in sorted(files) if is_used(PurePosixPath(name))}


def pack(files: Mapping[str, bytes], archive: Path, python: tuple[int, int] = PYTHON) -> int:
    """Writes the kit, and returns its size together with the checkout's. A kit that is too large is not left behind."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in (used_files(files, python) | _SHARED_PACKAGE).items():
            packed.writestr(name, content)
        largest = sorted(packed.infolist(), key=lambda entry: -entry.compress_size)[:3]
    kit, checkout = archive.stat().st_size, checkout_bytes()
    if kit + checkout > MOST_BYTES:
        archive.unlink()
        sys.exit(
            f"The kit ({kit / 1e6:.1f} MB) and the checkout ({checkout / 1e6:.1f} MB) are over the limit of "
            f"{MOST_BYTES / 1e6:g} MB together. Leave more out in benchmarks/gpu_kit.py. The kit's largest files: "
            + ", ".join(f"{entry.filename} ({entry.compress_size / 1e6:.1f} MB)" for entry in largest)
        )
    return kit + checkout


def checkout_bytes() -> int:
    """The size of the files that git tracks."""
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    return sum(path.lstat().st_size for name in listed.split("\0") if (path := ROOT / name).is_file())


def gather() -> None:
    target = ["--only-binary=:all:", "--python-version={}.{}".format(*PYTHON)]
    target += [f"--platform={name}" for name in PLATFORMS]
    files: dict[str, bytes] = {}
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *target, *lacking()]
        subprocess.run(download, check=True)
        for path in Path(folder).glob("*.whl"):
            if package_name(path.name.partition("-")[0]) not in PRESENT:
                with zipfile.ZipFile(path) as wheel:
                    files |= {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    shutil.rmtree(ARCHIVE.parent, ignore_errors=True)
    ARCHIVE.parent.mkdir()
    total = pack(files, ARCHIVE)
    print(f"{ARCHIVE.parent} holds {ARCHIVE.stat().st_size / 1e6:.1f} MB, and {total / 1e6:.1f} MB with the checkout.")
    print("Copy both, and on the GPU machine run: python -m benchmarks.gpu_kit check")


def check(options: list[str]) -> int:
    """The kit is unpacked into a temporary folder, so the machine's own packages stay as they are."""
    if missing := [name for name, module in PRESENT.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"The kit takes these packages for present, and {sys.executable} lacks them: {', '.join(missing)}.")
    if sys.version_info[:2] != PYTHON:
        versions = "The kit is for Python {}.{}, and this is {}.{}.".format(*PYTHON, *sys.version_info[:2])
        sys.exit(f"{versions} Where the dependencies are installed, run benchmarks/gpu_check.py itself.")
    if not ARCHIVE.exists():
        sys.exit(f"{ARCHIVE} is missing. Run `make gpu-kit` where there is a network, and copy that folder here.")
    with tempfile.TemporaryDirectory() as site:
        shutil.unpack_archive(ARCHIVE, site)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, str(ROOT / "benchmarks/gpu_check.py"), *options]
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as process:
            # The check must end its parts and save its results before the packages are removed.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda number, _: process.send_signal(number))
            return process.wait()


if __name__ == "__main__":
    if sys.argv[1:] == ["gather"]:
        gather()
    else:
        sys.exit(check(sys.argv[2:]) if sys.argv[1:2] == ["check"] else __doc__)
