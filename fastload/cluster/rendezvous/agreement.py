"""Under another launcher, checking that the ranks it has started belong to one job."""

import torch.distributed as dist

from fastload.cluster import exchange
from fastload.cluster.rendezvous.auth import Secret, challenge, refusal
from fastload.cluster.rendezvous.membership import Hello, require_equal_facts
from fastload.errors import FastloadError


def require_one_job(hello: Hello, secret: Secret | None, local_rank: int) -> None:
    """The key is checked first, so that a rank without it sees no settings. All ranks must call this."""
    source = secret.source if secret else None
    challenges = exchange.gather(secret and challenge())
    answers = exchange.gather((source, secret and secret.proof(dist.get_rank(), challenges)))
    for rank, (its_source, proof) in enumerate(answers):
        if not (secret.accepts(proof, rank, challenges) if secret else proof is None):
            raise FastloadError(f"This node cannot join the job of rank {rank}: {refusal(its_source, source)}")
    hellos = exchange.gather((local_rank, hello.model_dump()))
    require_equal_facts([Hello(**each) for _, each in [pair for pair in hellos if pair[0] == 0] or hellos])
