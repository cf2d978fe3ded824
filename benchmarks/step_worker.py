"""One contender of benchmarks/step.py, in a process of its own.

Its argument is a Contender as JSON. It answers each line on standard input with the figures of one turn.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

CONTENDER = json.loads(sys.argv[1])
# The first release is imported from a tree of its own, so nothing of fastload may be imported before this.
sys.path[:1] = filter(None, [CONTENDER["tree"], str(Path(__file__).resolve().parent.parent)])

import psutil
import torch

from benchmarks.step_adapters import Current, FirstRelease, settings_values
from fastload.training.parallel.topology import Topology

ON_CPU, REHEARSED = CONTENDER["machine"] == "cpu", CONTENDER["machine"] == "stand-in"
DEVICE, DTYPE = (torch.device("cpu"), torch.float32) if ON_CPU else (torch.device("cuda", 0), torch.bfloat16)


def _topology() -> Topology:
    if not REHEARSED:
        return Topology(DEVICE)
    from tests.rehearsal import lone_rank

    return lone_rank.topology(CONTENDER["shards"])


def _turn(step: Callable[[], object], steps: int) -> dict[str, float]:
    wait = (lambda: None) if ON_CPU else torch.cuda.synchronize
    for _ in range(0 if ON_CPU else 2):  # These refill the allocator's cache, or warm up and capture a graph.
        step()
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    seconds = (time.perf_counter() - started) / steps
    if ON_CPU:
        return {"seconds": seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    return {"seconds": seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def _write_profile(step: Callable[[], object], path: str) -> None:
    with torch.profiler.profile(acc_events=True) as profiler:
        step()
    key = "self_cpu_time_total" if ON_CPU else "self_device_time_total"
    Path(path).write_text(profiler.key_averages().table(sort_by=key, row_limit=120, max_name_column_width=110))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    changes = CONTENDER["changes"] | {"batch_size": CONTENDER["images"] * CONTENDER["shards"]}
    values = settings_values(CONTENDER["preset"], changes)
    imports_gb = psutil.Process().memory_info().rss / 1e9
    trainer = (FirstRelease if CONTENDER["tree"] else Current)(values, CONTENDER["images"], DEVICE, DTYPE)
    constant = {"imports_gb": imports_gb, "flops_per_image": trainer.flops_per_image}
    if CONTENDER["is_plain"]:
        step = trainer.plain_step()
    else:
        trainer.start(_topology())
        step = trainer.step
    for line in sys.stdin:
        request = json.loads(line)
        figures = constant | _turn(step, request["steps"])
        if REHEARSED:
            from tests.rehearsal.stand_in import count

            figures |= count(step)
        if request["profile"]:
            _write_profile(step, request["profile"])
        if not ON_CPU:  # The contenders share the GPU.
            if isinstance(trainer, Current) and not CONTENDER["is_plain"]:
                trainer.release()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        print(json.dumps(figures), file=answers)
    os._exit(0)  # a process group of absent peers cannot be closed


if __name__ == "__main__":
    main()
