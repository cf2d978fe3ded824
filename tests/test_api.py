"""The commands as functions, from a script and from a notebook."""

import inspect
import json
import os
import random
import re
import signal
import sys
from collections.abc import Sequence

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fastload
from fastload import FastloadError
from fastload.arguments import checked
from fastload.runs import checkpoints
from tests import commands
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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastload.evaluate("model", ["a", "b"]), "`data` must be a path, not ['a', 'b']."),
        (lambda: fastload.evaluate("model", fastload.Mixture({"a": 1})), "`data` must be a path, not "),
        (lambda: fastload.evaluate("model", "data", bank=0), "`bank` must be at least 1, not 0."),
        (lambda: fastload.train(["a", 3]), "`data` must be a path or a list (each a path) or a Mixture, not ['a', 3]."),
        (lambda: fastload.train(batch_size=True), "`batch_size` must be a whole number, not True."),
        (lambda: fastload.train(extend="no"), "`extend` must be True or False, not 'no'."),
        (lambda: fastload.train(wire="int 8"), "`wire` cannot be 'int 8'. Did you mean 'int8'?"),
        (lambda: fastload.bench("a", num_workers="two"), "`num_workers` must be 'auto' or a whole number, not 'two'."),
        (lambda: fastload.launch(print, join_timeout_s="5"), "`join_timeout_s` must be a number, not '5'."),
    ],
)
def test_a_wrong_argument_is_named_with_what_it_takes(call, message):
    with pytest.raises(FastloadError, match=re.escape(message)):
        call()


@pytest.mark.parametrize("name", [name for name in fastload.__all__ if inspect.isfunction(getattr(fastload, name))])
def test_every_public_function_checks_every_argument(name):
    function = getattr(fastload, name)
    parameters = inspect.signature(function).parameters
    fitting = {"function": print, "format": "onnx"}
    required = {key: fitting.get(key, "path") for key, each in parameters.items() if each.default is each.empty}
    for key in parameters.keys() - {"source"}:  # The source of `convert` may be any indexed data set.
        with pytest.raises(FastloadError, match=f"^`{key}` (must|cannot) be"):
            function(**required | {key: object()})


def test_numpys_numbers_and_arrays_are_accepted():
    @checked
    def total(count: int, rate: float, weights: Sequence[float], is_on: bool):
        return count + rate + sum(weights) + is_on

    assert total(np.int64(1), np.float32(2), np.array([3, 4]), np.True_) == 11


def test_inspect_bench_and_doctor_return_what_their_commands_print(photos):
    assert fastload.inspect(photos, verify=True) == json.loads(
        commands.fastload("inspect", photos, "--verify", "--json")[0]
    )
    assert fastload.bench(photos, recipe="center", num_workers=1, seconds=0)["images_per_s"] > 0
    state, variables = torch.get_rng_state(), set(os.environ)
    report = fastload.doctor(photos, config="tiny", batch_size=4, set={"model.width": 32})
    assert (report["nodes"], report["global_batch"], report["predictions"][0]["nodes"]) == (1, 4, 1)
    assert r"\u0000" not in json.dumps(report)
    assert torch.equal(torch.get_rng_state(), state)
    assert "RANK" not in set(os.environ) - variables


@pytest.mark.slow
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
