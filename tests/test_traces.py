"""The trainer's own step against recorded steps of the official DINOv2."""

import json
import sys

import pytest
import torch

from fastload.training.config.settings import Execution
from fastload.training.parallel.topology import Topology
from tests.commands import finished, started
from tests.traces import FOLDER, TRACES, replay

CPU = torch.device("cpu")


def test_there_are_traces():
    assert TRACES, f"{FOLDER} holds no trace"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", TRACES)
def test_step_reproduces_the_trace(name, precision):
    replay(name, Topology(CPU), Execution(precision))


@pytest.mark.parametrize("name", TRACES)
def test_in_small_chunks_with_activation_checkpointing(name, monkeypatch):
    monkeypatch.setattr(
        "fastload.methods.dinov2.losses.chunks", lambda rows, _: [slice(n, n + 7) for n in range(0, rows, 7)]
    )
    monkeypatch.setattr("fastload.models.pieces._ELEMENTS", 0)
    monkeypatch.setattr("fastload.models.pieces._FEWEST_ROWS", 29)
    replay(name, Topology(CPU), Execution(), activation_checkpointing=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_compiled_step_reproduces_a_trace_on_one_rank_and_on_two():
    """In one test, so that the second run finds the kernels that the first has built."""
    for ranks in (1, 2):
        command = [sys.executable, "-m", "tests.traces", TRACES[0], "--compiled", "--procs-per-node", ranks]
        with started(command) as processes:
            [(output, _)] = finished(processes, timeout=800)
        assert max(json.loads(output).values()) <= 1e-4
