import ast
import sys
from pathlib import Path

from fastload import jit
from tests.commands import finished, started

SHUFFLE = "from fastload.loader.order import RandomOrder; print(RandomOrder(9, 0).samples(0, 0, 9))"


def test_a_cache_that_was_cut_short_is_made_again(tmp_path):
    def run():
        with started([sys.executable, "-c", SHUFFLE], env={"NUMBA_CACHE_DIR": str(tmp_path)}) as process:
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
