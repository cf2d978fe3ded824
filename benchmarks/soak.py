"""Runs that suffer many faults at random moments must end as if they had suffered none."""

import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import torch
import typer

from benchmarks import reporting
from fastload.runs.checkpoints import saved_steps
from tests.cluster import ledger
from tests.commands import (
    FASTLOAD,
    SMALL,
    final_state,
    finished,
    metric_lines,
    node_commands,
    settings,
    started,
    wait_until,
)
from tests.hosts import ADDRESS, joined_hosts
from tests.pictures import encoded, picture, write_beton

app = typer.Typer()


@app.command()
def restarts(kills: int = 20, seed: int = 0) -> None:
    """Kills ranks and launchers of a two-node run, and compares its end with an unbroken run's, bit for bit."""
    moments, victims = random.Random(seed), []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        beton = write_beton(scratch / "train.beton", [encoded(picture(number)) for number in range(100)])
        # Saving every other step, so that many kills fall into a save.
        arguments = [
            "train",
            beton,
            *SMALL,
            *settings(steps=60 * kills, checkpoint_every=2, model__drop_path=0.2, eval__queries=8),
        ]

        def commands(run: str) -> list[list[object]]:
            both = node_commands(arguments, [scratch / f"{run}{node}" for node in range(2)])
            return [[*command, "--node-rank", node] for node, command in enumerate(both)]

        def steps_done() -> int:
            return max((line["step"] for line in metric_lines(scratch / "broken0")), default=0)

        for _ in range(kills):
            with started(*commands("broken")) as nodes:
                reached = steps_done()
                wait_until(lambda reached=reached: steps_done() > reached)
                time.sleep(moments.uniform(0, 0.5))
                launchers = [psutil.Process(node.pid) for node in nodes]
                ranks = [
                    p for launcher in launchers for p in launcher.children() if "spawn_main" in " ".join(p.cmdline())
                ]
                choice = moments.randrange(4)
                [*launchers, *ranks][choice].kill()
                victims.append(f"{'launcher' if choice < 2 else 'rank'} {choice % 2} at step {steps_done()}")
                print(victims[-1], flush=True)
                for node in nodes:
                    node.communicate(timeout=60)  # its pipes close only when its ranks are gone too
        for run in ("broken", "unbroken"):
            with started(*commands(run)) as nodes:
                finished(nodes, timeout=900)
        expected = final_state(scratch / "unbroken0")
        same = all(
            torch.equal(t, expected[key])
            for node in range(2)
            for key, t in final_state(scratch / f"broken{node}").items()
        )
    reporting.save("soak", {"kills": victims, "bit_identical": same})
    sys.exit(0 if same else "The weights differ from the unbroken run's.")


@app.command()
def departures(count: int = 20, seed: int = 0) -> None:
    """Nodes leave a job of four and return, and up to two are away at a time. Needs root."""
    reporting.RESULTS.mkdir(exist_ok=True)
    chance, pauses = random.Random(seed), dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as name, joined_hosts(4) as hosts, ExitStack() as cleanup:
        train = [*FASTLOAD, *ledger.ARGUMENTS, "--nodes", 4, "--min-nodes", 2, "--addr", ADDRESS]
        run, away = Path(name, "0"), dict[int, str]()

        def start(host: int, folder: str) -> Any:
            # So many messages would fill a pipe that nobody reads.
            logged = ["sh", "-c", 'exec "$@" 2>> "$0"', reporting.RESULTS / f"departures-{host}.log", *train]
            return cleanup.enter_context(started(hosts.on(host, [*logged, "--out", Path(name, folder)])))[0]

        def has_all_ranks() -> bool:
            return [line["world_size"] for line in metric_lines(run)[-1:]] == [4 - len(away)]

        nodes, left = [start(host, str(host)) for host in range(4)], count
        wait_until(has_all_ranks)
        while left or away:
            time.sleep(chance.uniform(0, 2))
            began = time.monotonic()
            if left and chance.randrange(2) >= len(away):
                host, left = chance.choice([host for host in range(1, 4) if host not in away]), left - 1
                away[host] = event = chance.choice(["SIGKILL", "SIGKILL", "SIGTERM", "link down"])
                if event == "link down":
                    hosts.set_link("down", host)
                else:
                    nodes[host].send_signal(getattr(signal, event))
            elif away.pop(host := chance.choice(list(away))) == "link down":
                event = "link up"
                hosts.set_link("up", host)
            else:  # Half of the machines come back with an empty disk.
                event = "started again"
                nodes[host].communicate(timeout=60)
                nodes[host] = start(host, chance.choice([str(host), f"fresh{left}-{host}"]))
            wait_until(has_all_ranks)
            pauses.setdefault(event, []).append(time.monotonic() - began)
            print(f"node {host}: {event}; training again after {pauses[event][-1]:.0f} s", flush=True)
        nodes[0].terminate()
        finished(nodes, 128 + signal.SIGTERM)
        ledger.assert_each_sample_counted_once(run, steps := saved_steps(run)[0])
    print(f"Each sample of each of {steps:,} steps counted exactly once.")
    seconds = {event: reporting.summary(values) | {"count": len(values)} for event, values in pauses.items()}
    reporting.save("departures", {"steps": steps, "seconds_to_the_next_step": seconds})


if __name__ == "__main__":
    app()
