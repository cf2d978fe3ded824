"""Putting sharded tensors together, for checkpoints and evaluations. Each test launches a function of this file."""

import sys
from contextlib import closing

import pytest
import torch
from torch.profiler import profile

import fastload
from fastload.cluster.supervision.hangs import HangWatch
from fastload.training.parallel.flat_params import FlatParams
from fastload.training.parallel.topology import Topology
from tests.commands import finished, started


def gather_uneven_shards():
    """Three ranks get equal shards, a short one, an empty one, and a tensor that is not sharded."""
    shapes = {"equal": (6, 5), "short": (8, 2, 3), "empty": (4, 3), "fewer": (2, 7), "bias": (5,)}
    with closing(HangWatch()) as watch:
        topology = Topology.join("full", watch)
    params = FlatParams({name: torch.Size(shapes[name]) for name in shapes}, topology, torch.float32, torch.float32)
    torch.manual_seed(0)
    for name, shape in shapes.items():
        for dtype in (torch.float32, torch.bfloat16):
            expected = torch.randn(shape).to(dtype)
            rows = expected.chunk(3) if len(shape) > 1 else [expected] * 3
            own = rows[topology.rank] if topology.rank < len(rows) else expected[:0]
            torch.testing.assert_close(params.whole(name, own), expected, rtol=0, atol=0)


def train_and_list_collectives(photos, out):
    with profile() as profiler:
        fastload.train(photos, config="tiny", batch_size=12, set={"model.width": 32, "steps": 1}, out=out)
    print(*{event.name for event in profiler.events() if "c10d" in event.name})


def output_of(function, ranks, *arguments):
    command = [sys.executable, "-m", "tests.training.test_gathering", function.__name__, ranks, *arguments]
    with started(command) as job:
        return finished(job)[0][0]


@pytest.mark.slow
def test_shards_of_any_length_make_the_whole_tensor():
    output_of(gather_uneven_shards, 3)


@pytest.mark.slow
def test_a_sharded_run_uses_no_coalesced_collective_since_gloo_can_crash_after_one(photos, tmp_path):
    collectives = output_of(train_and_list_collectives, 2, photos, tmp_path).split()
    assert list(tmp_path.glob("checkpoints/*"))
    assert [name for name in collectives if "allgather" in name]
    assert not [name for name in collectives if "coalesced" in name]


if __name__ == "__main__":
    fastload.launch(globals()[sys.argv[1]], args=tuple(sys.argv[3:]), procs_per_node=int(sys.argv[2]))
