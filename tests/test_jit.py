import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import grimp
import pytest

from fastload import jit
from tests.commands import finished, started

SHUFFLE = "from fastload.loader.order.shuffle import RandomOrder; print(RandomOrder(9, 0).samples(0, 0, 9))"


@pytest.mark.slow
def test_a_cache_that_was_cut_short_is_made_again(tmp_path):
    def run():
        with started([sys.executable, "-c", SHUFFLE], env={"NUMBA_CACHE_DIR": str(tmp_path)}, fresh=True) as process:
            return finished(process)[0][0]

    expected = run()
    for pattern in ("*.nbc", "*.nbi"):
        [file] = tmp_path.rglob(pattern)
        file.write_bytes(b"")
        assert run() == expected
        assert file.stat().st_size


def test_the_cache_key_covers_every_module_that_compiled_code_imports():
    """grimp, which import-linter brings, finds the imports by parsing."""
    graph = grimp.build_graph("fastload", exclude_type_checking_imports=True, cache_dir=None)
    compiled = graph.find_modules_that_directly_import("fastload.jit")
    compiled.remove("fastload.training.warming")  # It only loads what the others define.
    for service in ("aws", "azure", "google"):  # A function imports these, so no module's globals lead to them.
        graph.remove_import(importer="fastload.storage.cloud.client", imported=f"fastload.storage.cloud.{service}")
    assert "fastload.loader.native.worker" in compiled
    for module in compiled:
        files = {importlib.util.find_spec(name).origin for name in graph.find_upstream_modules(module) | {module}}
        assert not [file for file in files if Path(file).read_text() not in jit._sources_of(module)]


def test_a_changed_constant_two_imports_away_changes_the_cache_key(tmp_path, monkeypatch):
    (package := tmp_path / "fastload").mkdir()
    (package / "outer.py").write_text("from fastload import (\n    errors,\n    inner,\n)\n")
    (package / "inner.py").write_text("from fastload.constants import SIDE\n")
    monkeypatch.setattr(jit, "_ROOT", tmp_path)
    monkeypatch.setattr(jit, "_source", jit._source.__wrapped__)
    monkeypatch.setattr(jit, "_sources_of", jit._sources_of.__wrapped__)

    def key_after_writing(name, text):
        (package / name).write_text(text)
        function = SimpleNamespace(__module__="fastload.outer", __qualname__="resize")
        jit._name_by_sources(function)
        return function.__qualname__

    first = key_after_writing("constants.py", "SIDE = 8")
    assert key_after_writing("unused.py", "SIDE = 9") == first != key_after_writing("constants.py", "SIDE = 9")


COLD_START = """
import sys, time, torch, fastload
from fastload.loader.native import colours, loading
from fastload.loader.native.jpeg import decoding
loader = fastload.Loader(sys.argv[1], recipe=fastload.CenterCrop(size=24))
first = next(iter(loader)).images
while not loading.load_if_ready(decoding.decode):
    time.sleep(0.1)
assert torch.equal(first, next(iter(loader)).images) and not colours.shift_hue.is_loaded
"""


@pytest.mark.slow
def test_a_cold_start_compiles_only_what_is_used_and_its_first_batch_is_like_later_ones(photos, tmp_path):
    with started(
        [sys.executable, "-c", COLD_START, photos], env={"NUMBA_CACHE_DIR": str(tmp_path)}, fresh=True
    ) as process:
        finished(process)
    assert list(tmp_path.rglob("resize.*.nbc")) and not list(tmp_path.rglob("*shift_hue*"))
