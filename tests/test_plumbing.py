"""What the other tests rely on: forked programs behave as fresh ones do, and no skip goes unnoticed in CI."""

import re
import sys
from pathlib import Path

import pytest

from tests.commands import finished, started

DESCRIBE = """
import atexit, os, signal, socket, sys, threading
print(__name__, sys.argv[1:], sys.path[0], os.getcwd(), os.getppid(), os.getsid(0) == os.getpid(), os.environ["WORD"])
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), socket.if_nameindex(), sorted(os.listdir("/sys/class/net")))
atexit.register(print, "at exit")
threading.Timer(0.1, print, ["from a thread"]).start()
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["describe.py"], ["-m", "describe"], ["-c", DESCRIBE]], ids=["script", "-m", "-c"])
def test_a_forked_program_sees_what_a_fresh_one_sees(program, hosts, tmp_path):
    (tmp_path / "describe.py").write_text(DESCRIBE)
    command = hosts.on(1, ["setsid", "env", "WORD=a=b", sys.executable, *program, "argument"])
    with started(command, cwd=tmp_path) as forked, started(command, cwd=tmp_path, fresh=True) as fresh:
        assert finished(forked, 3) == finished(fresh, 3)


def test_forked_programs_find_torch_imported_and_draw_different_numbers():
    code = "import sys; print(sys.modules['torch'].rand(4).tolist()); print(sys.modules['numpy'].random.rand())"
    with started(*[[sys.executable, "-c", code]] * 2) as programs:
        first, second = (set(output.splitlines()) for output, _ in finished(programs))
    assert len(first | second) == 4


SKIPS = """
import pytest
def test_hardware(): pytest.skip("needs other hardware: a quantum computer")
def test_package(): pytest.importorskip("no_such_package")
@pytest.mark.skipif(True, reason="needs a program")
def test_marked(): pass
"""


@pytest.mark.parametrize(
    ("ci", "status", "summary"), [("", 0, "4 skipped"), ("true", 1, "1 failed, 1 skipped, 2 errors")]
)
def test_in_ci_only_hardware_excuses_a_skip(tmp_path, ci, status, summary):
    (tmp_path / "test_some.py").write_text(SKIPS)
    (tmp_path / "test_all.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skipping", "--continue-on-collection-errors", tmp_path]
    with started(command, cwd=Path(__file__).parents[1], env={"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) as run:
        assert re.search(f"= {summary}", finished(run, status)[0][0])
