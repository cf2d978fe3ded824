import ast
import sys
from pathlib import Path

from fastload import jit
from tests.commands import finished, started

SHUFFLE = "from fastload.loader.order.shuffle import RandomOrder; print(RandomOrder(9, 0).samples(0, 0, 9))"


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


def test_the_cache_key_covers_every_constant_that_the_workers_import():
    package = Path(jit.__file__).parent
    covered = {path for pattern in jit._KERNEL_SOURCES for path in package.glob(pattern)}
    for file in package.glob("loader/native/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("fastload.")
                and any(n.name.isupper() for n in node.names)
            ):
                assert package.parent / f"{node.module.replace('.', '/')}.py" in covered


COLD_START = """
import sys, time, torch, fastload
from fastload.loader.native import colours, loading
from fastload.loader.native.jpeg import baseline
loader = fastload.Loader(sys.argv[1], recipe=fastload.CenterCrop(size=24))
first = next(iter(loader)).images
while not loading.load_if_ready(baseline.decode):
    time.sleep(0.1)
assert torch.equal(first, next(iter(loader)).images) and not colours.shift_hue.is_loaded
"""


def test_a_cold_start_compiles_only_what_is_used_and_its_first_batch_is_like_later_ones(photos, tmp_path):
    with started(
        [sys.executable, "-c", COLD_START, photos], env={"NUMBA_CACHE_DIR": str(tmp_path)}, fresh=True
    ) as process:
        finished(process)
    assert list(tmp_path.rglob("resize.*.nbc")) and not list(tmp_path.rglob("*shift_hue*"))
