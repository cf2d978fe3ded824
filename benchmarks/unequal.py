"""A node at half speed beside a full one, with and without --balance. The method is that of scaling.py.

A busy loop shares the second node's core, and so halves its speed. It rests while the full node is timed alone.
"""

import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import typer

from benchmarks import reporting
from benchmarks.scaling import Contender, on_both, prepared
from tests.commands import started
from tests.hosts import joined_hosts


def main(images: Path, rounds: int = 9) -> None:
    second_core = ["taskset", "-c", sorted(os.sched_getaffinity(0))[1]]
    with tempfile.TemporaryDirectory() as name, joined_hosts() as hosts, ExitStack() as cleanup:
        scratch = Path(name)
        _, train = prepared(images, scratch)
        [busy_loop] = cleanup.enter_context(started([*second_core, sys.executable, "-c", "while True: pass"]))
        full = Contender([train], scratch / "full", 4, hosts, cleanup)
        commands = {
            "the slow node alone": [[*second_core, *train]],
            "both": on_both(hosts, train, 29_500),
            "both, with --balance": on_both(hosts, [*train, "--balance"], 29_501),
        }
        contenders = {name: Contender(each, scratch / name, 4, hosts, cleanup) for name, each in commands.items()}
        ratios: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            busy_loop.send_signal(signal.SIGSTOP)
            full_rate, _ = full.turn()
            busy_loop.send_signal(signal.SIGCONT)
            for name, contender in contenders.items():
                ratios[name].append(contender.turn()[0] / full_rate)
    results = {name: reporting.summary(values) for name, values in ratios.items()}
    for name, summary in results.items():
        print(f"{name}: {reporting.spread(summary)} times the full node alone")
    reporting.save("unequal", results)


if __name__ == "__main__":
    typer.run(main)
