"""--balance."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastload.training.parallel.balancing import split_batch
from tests.cluster import ledger
from tests.commands import fastload, final_state, finished, node_commands, started


@given(st.integers(6, 30), st.lists(st.tuples(st.floats(0.1, 1), st.integers(2, 30)), min_size=2, max_size=3))
def test_no_other_shares_end_sooner(batch, ranks):
    speeds, largest = zip(*ranks, strict=True)
    shares, count = split_batch(batch, speeds, largest)
    least = count * min(2, batch // (count * len(ranks)))
    choices = [range(least, count * most + 1) for most in largest]
    possible = [each for each in itertools.product(*(choice[: batch + 1] for choice in choices)) if sum(each) == batch]

    def slowest_s(each):
        return max(share / speed for share, speed in zip(each, speeds, strict=True))

    assert shares in possible
    assert slowest_s(shares) == min(map(slowest_s, possible))


def test_little_memory_costs_micro_batches_only_where_they_pay():
    assert split_batch(96, [1, 0.5], [64, 64]) == ((64, 32), 1)
    assert split_batch(96, [1, 1], [80, 47]) == ((49, 47), 1)
    assert split_batch(96, [1, 1], [80, 24]) == ((48, 48), 2)


def two_nodes(arguments, out, seconds_per_sample):
    commands = node_commands([*ledger.ARGUMENTS, *arguments], [out] * 2)
    each = zip(commands, seconds_per_sample, strict=True)
    with started(*(["env", f"SECONDS_PER_SAMPLE={s}", *c, "--node-rank", n] for n, (c, s) in enumerate(each))) as nodes:
        return finished(nodes)[0][1]


@pytest.mark.slow
def test_a_slow_node_gets_less_and_keeps_that_share_on_resuming(tmp_path):
    first = two_nodes(["--balance", "--stop-after", 4], tmp_path / "run", (0.01, 0.03))
    fast, slow = re.search(r"global batch 24 = (\d+) \+ (\d+) by rank", first).groups()
    assert int(fast) > int(slow)
    second = two_nodes(["--stop-after", 8], tmp_path / "run", (0, 0))
    assert (f"= {fast} + {slow} by rank" in second, "Measuring" in second) == (True, False)
    ledger.assert_each_sample_counted_once(tmp_path / "run", 8)
    fastload(*ledger.ARGUMENTS, "--out", tmp_path / "alone", "--stop-after", 8)
    torch.testing.assert_close(final_state(tmp_path / "run"), final_state(tmp_path / "alone"), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_nodes_that_take_local_steps_count_by_their_shares(tmp_path):
    two_nodes(["--balance", "--sync-every", 3, "--stop-after", 6], tmp_path, (0.01, 0.03))
    ledger.assert_each_sample_counted_once(tmp_path, 6)
