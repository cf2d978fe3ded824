"""Under another launcher, checking that the ranks it has started belong to one job."""

import torch.distributed as dist

from fastload.cluster import exchange
from fastload.cluster.meeting import Hello, require_equal_facts
from fastload.cluster.secret import VARIABLE, Secret, challenge
from fastload.errors import FastloadError


def require_one_job(hello: Hello, secret: Secret | None, local_rank: int) -> None:
    """The secret is checked first, so that a rank without it sees no settings. All ranks must call this."""
    challenges = exchange.gather(secret and challenge())
    proofs = exchange.gather(secret and secret.proof(dist.get_rank(), challenges))
    for rank, proof in enumerate(proofs):
        if not (secret.accepts(proof, rank, challenges) if secret else proof is None):
            raise FastloadError(f"Rank {rank} has not the same {VARIABLE} as this one. Set it alike on all nodes.")
    hellos = exchange.gather((local_rank, hello.model_dump()))
    require_equal_facts([Hello(**each) for _, each in [pair for pair in hellos if pair[0] == 0] or hellos])
