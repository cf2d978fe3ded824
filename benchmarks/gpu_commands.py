"""Starting the commands of benchmarks/gpu_check.py, alone or as the nodes of one job on loopback."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from benchmarks.gpu_schedule import end_with_descendants


class Command:
    """`python -m WORDS...`, whose output is kept and also printed as it comes."""

    def __init__(self, name: str, words: Sequence[object], environment: Mapping[str, str] = {}) -> None:
        print(f"{name}: $", *words)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command, variables = [sys.executable, "-m", *map(str, words)], {**os.environ, **environment}
        self.name, self.process = name, subprocess.Popen(command, env=variables, errors="replace", **streams)
        self.lines: list[str] = []
        self.status = 0  # It is expected to exit with this.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.lines.append(line.rstrip())
            sys.stdout.write(f"{self.name}: {line}")

    def has_finished(self) -> bool:
        """Raises if it has failed."""
        if (code := self.process.poll()) is not None:
            self._reader.join(5)  # A child that outlives it may keep the pipe open.
        if code not in (None, self.status):
            # Libraries often print warnings as the process ends, so its very last line may not be the cause.
            causes = [line for line in self.lines if "Error" in line] or self.lines
            raise RuntimeError(f"{self.name} exited with {code}: {' '.join(causes[-2:])}")
        return code is not None

    def kill(self) -> None:
        end_with_descendants(self.process)


def wait_until(condition: Callable[[], bool], commands: Sequence[Command]) -> None:
    """If one command fails, the others would wait for it, so they are ended. The part's time limit ends a hang."""
    try:
        while True:
            have_finished = [command.has_finished() for command in commands]
            if condition():
                return
            if all(have_finished):
                raise RuntimeError("The commands finished too early.")
            time.sleep(0.1)
    except RuntimeError:
        for command in commands:
            command.kill()
        raise


def finish(*commands: Command) -> None:
    wait_until(lambda: all(command.has_finished() for command in commands), commands)


class Cluster:
    """Nodes that all use this machine's first GPU.

    NCCL refuses two ranks on one GPU of a host, so every rank gives it a host name of its own, and it uses sockets.
    """

    def __init__(self, nodes: int, ranks_per_node: int = 1) -> None:
        self._nodes, self._ranks_per_node = nodes, ranks_per_node
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._options = ["--nodes", nodes, "--addr", f"127.0.0.1:{probe.getsockname()[1]}"]

    def start(self, words_of: Callable[[int], Sequence[object]]) -> list[Command]:
        """`words_of` gives a node's command."""
        return [command for node in range(self._nodes) for command in self.start_node(node, words_of(node))]

    def start_node(self, node: int, words: Sequence[object]) -> list[Command]:
        if self._ranks_per_node == 1:
            return [Command(f"node {node}", [*words, *self._options, "--procs-per-node", 1], _own_host(node))]
        # fastload starts no more ranks than a node has GPUs. It does join those of mpirun, so these pose as such.
        commands, size = [], self._ranks_per_node
        for rank in range(node * size, (node + 1) * size):
            place = {"RANK": rank, "SIZE": self._nodes * size, "LOCAL_RANK": rank % size, "LOCAL_SIZE": size}
            variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
            commands.append(Command(f"rank {rank}", [*words, *self._options], variables | _own_host(rank)))
        return commands


def _own_host(rank: int) -> dict[str, str]:
    sockets = {"NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo"}
    # NCCL explains its errors only if it is asked to.
    return sockets | {"NCCL_HOSTID": f"host{rank}", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
