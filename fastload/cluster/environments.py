"""Recognising that another launcher started this process: torchrun, torch.distributed.launch, srun or mpirun."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from fastload.cluster.rendezvous.sockets import DEFAULT_PORT, Address
from fastload.errors import UsageError
from fastload.wording import option

# Each launcher's variables hold the rank, the size, the local rank and the local size. torchrun comes first, since it
# is often started by srun.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}
_FIRST_SPECIAL_STEP = 2**32 - 16  # Slurm numbers its batch and interactive steps from here up.


class Task(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str | None  # The tasks can meet here. It is None if the launcher does not say where.

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    def rendezvous_address(self, addr: str | None) -> str:
        if place := addr or self.address:
            return place
        raise UsageError(
            f"{self.launcher} does not say where the first node is. Pass {option('addr', 'HOST')} with its address."
        )


def find_task(environment: Mapping[str, str] = os.environ) -> Task | None:
    for launcher, names in _VARIABLES.items():
        if not all(environment.get(name, "").isdecimal() for name in names[:3]):
            continue
        # A batch script or an allocation's shell has these variables too, but is a single process.
        step = environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID", ""))
        if launcher == "srun" and not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
            continue
        rank, size, local_rank = (int(environment[name]) for name in names[:3])
        nodes = int(environment.get("SLURM_STEP_NUM_NODES", environment.get("SLURM_NNODES", 1)))
        counts = {int(count) for count in re.findall(r"(?:^|,)(\d+)", environment.get(names[3], ""))} or {size // nodes}
        if len(counts) > 1 or not min(counts) or size % min(counts):
            raise UsageError(f"{launcher} started different numbers of tasks on the nodes. Start equally many on each.")
        return Task(launcher, rank, size, local_rank, min(counts), _address(launcher, environment, size == min(counts)))
    return None


def _address(launcher: str, environment: Mapping[str, str], one_node: bool) -> str | None:
    nodes = environment.get("SLURM_STEP_NODELIST", environment.get("SLURM_JOB_NODELIST", ""))
    # For example, the first node of "gpu[03-05,09],big1" is "gpu03".
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    host = "127.0.0.1" if one_node else environment.get("MASTER_ADDR") or first_node
    job = environment.get("SLURM_JOB_ID", "")
    port = int(environment.get("MASTER_PORT") or DEFAULT_PORT + (int(job) % 1000 if job.isdecimal() else 0))
    if launcher == "torchrun":  # That port is taken by torchrun's own store.
        port += 1 if port < 65_535 else -1
    return str(Address(host, port)) if host else None
