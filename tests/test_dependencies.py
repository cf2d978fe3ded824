"""pyproject.toml declares every package that the source imports, and none that it does not use."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# These packages are imported by another name than their own.
MODULES = {
    "azure-identity": "azure",
    "backports-zstd": "backports",
    "google-auth": "google",
    "openslide-python": "openslide",
    "pillow": "PIL",
    "pillow-jxl-plugin": "pillow_jxl",
    "pyyaml": "yaml",
}
# No `import` names these. Each is loaded by the module beside it, or by ctypes.
LOADED_BY = {
    **dict.fromkeys(("pylibjpeg", "pylibjpeg_libjpeg", "pylibjpeg_openjpeg"), "pydicom"),
    **dict.fromkeys(("onnx", "onnxscript", "tensorboard"), "torch"),
    "openslide_bin": "openslide",
    "turbojpeg": "ctypes",
}
UNDECLARED = {
    "accelerate",  # It is imported only once the user's program has done so.
    "triton",  # torch's CUDA builds bring the one version that fits them.
    "compression",  # This is in the standard library from Python 3.14 on.
}


def declared(requirements):
    names = {canonicalize_name(Requirement(line).name) for line in requirements}
    return {"nvidia" if name.startswith("nvidia-") else MODULES.get(name, name.replace("-", "_")) for name in names}


def imported():
    files = [*ROOT.glob("fastload/**/*.py"), *ROOT.glob("converters/**/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in names}


def test_the_declared_packages_are_those_that_the_source_uses():
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name not in ("dev", "peers")]
    modules = imported()
    used = modules | {module for module, loader in LOADED_BY.items() if loader in modules}
    assert used - {*sys.stdlib_module_names, "fastload", *UNDECLARED} == declared(sum(extras, PROJECT["dependencies"]))
