"""Ranks that are alive but stuck end the job. Slow work that is not a step does not."""

import re
import sys

from fastload.cluster.hangs import name_ranks
from tests.commands import SMALL, finished, metric_lines, settings, started

# The ranks import this file too. Rank 1 evaluates slowly, waits long for data, and then gets stuck in its 12th step.
STUCK = """
import ctypes, itertools, os, time
from fastload import cli
from fastload.loader import pipeline
from fastload.training import learner, pace, run

def slowed(function, calls, hold_up):
    numbers = itertools.count(1)
    def wrapper(*arguments, **options):
        if os.environ["RANK"] == "1" and next(numbers) in calls and not os.path.exists(os.environ["MARK"]):
            hold_up()
        return function(*arguments, **options)
    return wrapper

def get_stuck():
    open(os.environ["MARK"], "w").close()
    (ctypes.PyDLL if os.environ["HOLDS_GIL"] else ctypes.CDLL)(None).sleep(300)

pace._TIMES_THE_USUAL = 2
run.Run.evaluate = slowed(run.Run.evaluate, [2], lambda: time.sleep(7))
pipeline.Pipeline._finish = slowed(pipeline.Pipeline._finish, [10], lambda: time.sleep(7))
learner.Learner.accumulate_gradients = slowed(learner.Learner.accumulate_gradients, [12], get_stuck)
if __name__ == "__main__":
    cli.main()
"""


def run_stuck(photos, tmp_path, *options, holds_gil="", status=0):
    (tmp_path / "stuck.py").write_text(STUCK)
    train = ["train", photos, *SMALL, *settings(steps=14, eval__every=5, checkpoint_every=5, compute__hang_seconds=5)]
    command = [
        sys.executable,
        tmp_path / "stuck.py",
        *train,
        "--procs-per-node",
        2,
        "--out",
        tmp_path / "run",
        *options,
    ]
    with started(command, env={"MARK": str(tmp_path / "mark"), "HOLDS_GIL": holds_gil}) as processes:
        return finished(processes, status)[0][1]


def test_a_stuck_rank_is_named_and_a_restart_goes_on(photos, tmp_path):
    log = run_stuck(photos, tmp_path, "--max-restarts", 1)
    assert log.count("The job hangs") == 1
    assert re.search(r"step 12 has not ended.*\n  rank 0: step 12, .*\n  rank 1: step 12, in get_stuck", log)
    assert metric_lines(tmp_path / "run")[-1]["step"] == 14


def test_a_rank_that_is_stuck_with_the_gil_is_ended_too(photos, tmp_path):
    log = run_stuck(photos, tmp_path, holds_gil="yes", status=1)
    assert re.search(r"in get_stuck.*Rank 1 on node 0 .* inside one call|rank 1: no answer", log, re.S)


def test_ranks_are_named_in_runs():
    assert [name_ranks(ranks) for ranks in ([3], [5, 0, 1, 2], [1, 2])] == ["rank 3", "ranks 0–2, 5", "ranks 1–2"]
