"""Kills ranks and launchers of a two-node run at random moments, and compares the end with an unbroken run's."""

import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import typer

from benchmarks import reporting
from tests.commands import SMALL, final_state, finished, metric_lines, node_commands, settings, started, wait_until
from tests.pictures import encoded, picture, write_beton


def main(kills: int = 20, seed: int = 0) -> None:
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


if __name__ == "__main__":
    typer.run(main)
