"""A process that silently starts afresh would pass every test, and only make the suite slow."""

import sys

import pytest

from tests.commands import finished, started

SCRIPT = """
import multiprocessing, sys

def report():
    print("torch" in sys.modules)

if __name__ == "__main__":
    report()
    (rank := multiprocessing.get_context("spawn").Process(target=report)).start()
    rank.join()
"""


@pytest.mark.parametrize("fresh", [False, True])
def test_programs_and_their_ranks_find_torch_imported_unless_they_are_fresh(tmp_path, fresh):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with started([sys.executable, script], fresh=fresh) as process:
        assert finished(process)[0][0].split() == [str(not fresh)] * 2
