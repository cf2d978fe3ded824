"""The commands as functions, from a script and from a notebook."""

import os
import random
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import fastload
from fastload import FastloadError
from fastload.runs import checkpoints
from tests.commands import finished, started
from tests.methods.own import Own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 1000}, "Choose a `batch_size` between"),
        ({"nodes": 2}, 'nodes=2 needs addr="HOST"'),
        ({"procs_per_node": 0}, "`procs_per_node` must be"),
        ({"sync_every": 2, "sharding": "full"}, '`sync_every` needs a whole model.*leave out sharding="full"'),
        ({"config": "no--such --out.yaml"}, 'config="no--such --out.yaml" is neither'),
        ({"set": ["seed=1"]}, "must be a dict"),
        ({"set": {"optim.base_r": 1}}, "Did you mean 'base_lr'"),
    ],
)
def test_errors_name_keywords(photos, tmp_path, options, message):
    with pytest.raises(FastloadError, match=message):
        fastload.train(photos, out=tmp_path, **{"config": "tiny"} | options)


def test_training_leaves_the_process_as_it_was_and_ctrl_c_saves(tmp_path):
    class Interrupted(Own):
        def prepare(self, batch, micro_step):
            if micro_step.step == 2:
                signal.raise_signal(signal.SIGINT)
            return batch

    def state():
        handlers = signal.getsignal(signal.SIGINT), sys.excepthook
        return torch.get_rng_state().tolist(), random.getstate(), handlers, dist.is_initialized()

    before, variables = state(), set(os.environ)
    with pytest.raises(KeyboardInterrupt):
        fastload.train(method=Interrupted(), out=tmp_path)
    assert 3 <= checkpoints.newest_intact(tmp_path).step < 7
    assert state() == before
    assert not {"RANK", "GLOO_SOCKET_IFNAME"} & (set(os.environ) - variables)
    assert checkpoints.newest_intact(fastload.train(method=Interrupted(), out=tmp_path)).step == 7


INTERACTIVE = """
import fastload, torch.distributed as dist
if __name__ == "__main__":
    def work():
        print("ranks:", dist.get_world_size())
    for ranks in {}:
        try:
            fastload.launch(work, procs_per_node=ranks)
        except fastload.FastloadError as error:
            print(error)
"""


def test_a_function_that_new_processes_cannot_import_runs_alone_or_is_explained(tmp_path):
    (tmp_path / "script.py").write_text(INTERACTIVE.format([2]))
    commands = [sys.executable, "-c", INTERACTIVE.format([1, 2])], [sys.executable, tmp_path / "script.py"]
    with started(*commands) as processes:
        (typed, _), (guarded, log) = finished(processes)
    assert typed.startswith("ranks: 1\nwork was defined interactively")
    assert guarded.startswith('work was defined under `if __name__ == "__main__":`')
    assert all("top level of a .py file" in text and "procs_per_node=1" in text for text in (typed, guarded))
    assert "Traceback" not in log
