"""The parts of benchmarks/gpu_check.py that run as commands of their own."""

import json
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fastload.hardware.budget import allowed_cpus
from fastload.runs import metrics

ROOT = Path(__file__).resolve().parent.parent
_TIME_LIMIT_S = 300


def _run(command: Sequence[object], environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    options: Any = {"cwd": ROOT, "env": os.environ | (environment or {}), "text": True, "timeout": _TIME_LIMIT_S}
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return done


def _on_nodes(commands: Sequence[Sequence[object]]) -> list[subprocess.CompletedProcess[str]]:
    """Runs each as a node of one job, on loopback, with one rank.

    NCCL refuses two ranks on one GPU of a host, so each node gives it another host name, and it uses sockets.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = ["--nodes", len(commands), "--addr", f"127.0.0.1:{probe.getsockname()[1]}", "--procs-per-node", 1]

    def run_node(node: int) -> subprocess.CompletedProcess[str]:
        host = {"NCCL_HOSTID": f"node{node}", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "=lo"}
        return _run([sys.executable, "-m", *commands[node], *cluster], host)

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run_node, range(len(commands))))


def trace(name: str, *options: str, nodes: int = 1) -> dict[str, float]:
    """The largest errors against the official trainer's recorded steps. The command fails beyond its tolerances."""
    return json.loads(_on_nodes([["tests.traces", name, *options]] * nodes)[0].stdout.splitlines()[-1])


def two_nodes(beton: Path, out: Path, batch: int) -> dict[str, Any]:
    """The replicas must end with the same weights, bit for bit."""
    train = ["fastload", "train", beton, "--config", "tiny", "--batch-size", batch]
    train += ["--set", f"steps={max(batch // 2, 2)}", "--set", "compute.compile=false"]
    for stop in (["--stop-after", 1], []):
        first, _ = _on_nodes([[*train, *stop, "--out", out / str(node)] for node in range(2)])
    ours, theirs = (load_file(max(out.glob(f"{node}/checkpoints/*.safetensors"))) for node in range(2))
    assert all(torch.equal(tensor, theirs[name]) and tensor.isfinite().all() for name, tensor in ours.items())
    losses = [line["loss"] for line in metrics.read(out / "0") if "loss" in line]
    plan = next(line for line in first.stderr.splitlines() if line.startswith("ranks"))
    return {"plan": plan, "first_loss": losses[0], "last_loss": losses[-1]}


def one_rank(beton: Path, out: Path, batch: int, real: bool) -> dict[str, Any]:
    """ViT-S/16 as a user would train it, but on four cores. The figures are medians over the run's second half."""
    model = ["vits16", "--set", "steps=200"] if real else ["tiny", "--set", "steps=2", "--set", "crops.local_crops=0"]
    four_cores = ["taskset", "--cpu-list", ",".join(map(str, sorted(allowed_cpus())[:4]))]
    train = ["fastload", "train", beton, "--procs-per-node", 1, "--batch-size", batch, "--out", out]
    log = _run([*four_cores, sys.executable, "-m", *train, "--set", "eval.every=1000", "--config", *model]).stderr
    lines = [line for line in metrics.read(out) if "loss" in line]
    late = lines[len(lines) // 2 :]
    keys = [key for key in ("images_per_s", "data_wait", "tflops", "mfu") if key in late[0]]
    medians = {key: statistics.median(line[key] for line in late) for key in keys}
    return {**medians, "first_loss": lines[0]["loss"], "last_loss": lines[-1]["loss"], "log": log.splitlines()}
