"""A job's key, from FASTLOAD_SECRET or else from its data: proving that one knows it, without sending it."""

import hashlib
import hmac
import json
import os
import secrets
from typing import Self

from fastload.errors import UsageError

VARIABLE, DATA = "FASTLOAD_SECRET", "data"  # These are the sources of a key.


class AuthKey:
    def __init__(self, text: bytes, is_data: bool = False) -> None:
        self.source = DATA if is_data else VARIABLE
        # Whoever overhears a signature can try guesses against it. scrypt makes each guess slow.
        self._key = hashlib.scrypt(text, salt=b"fastload job", n=2**14, r=8, p=1)

    @classmethod
    def from_environment(cls) -> Self | None:
        """Space around it does not count, since a secret that is read from a file often ends with a line break."""
        if (text := os.environ.get(VARIABLE)) is None:
            return None
        if not text.strip():
            raise UsageError(f"{VARIABLE} is set, but empty. Give it a value, or unset it.")
        return cls(os.fsencode(text.strip()))

    def sign(self, *context: object) -> str:
        """`context` names the signer and holds both challenges, so the signature is of no use anywhere else."""
        return hmac.new(self._key, json.dumps(context).encode(), "sha256").hexdigest()

    def verify(self, signature: object, *context: object) -> bool:
        return (
            isinstance(signature, str) and signature.isascii() and hmac.compare_digest(signature, self.sign(*context))
        )


def refusal_reason(of_job: str | None, of_node: object) -> str:
    """Why a node that lacks the job's key is refused, given the sources of the two keys. It tells no more."""
    if of_job == VARIABLE:
        how = "has another" if of_node == VARIABLE else "is closed by"
        return f"that job {how} {VARIABLE}. Set it alike on all nodes."
    if of_node == VARIABLE:
        return f"that job has no {VARIABLE}, and this node has one. Set it alike on all nodes."
    return (
        "that job has other data than this node. Name the same data sets on all nodes, in the same order, and compare "
        "their fingerprints with `fastload inspect`: one may have been converted anew or appended to. Or the nodes "
        "belong to two jobs, which need a port each, or have different versions of fastload."
    )


def new_challenge() -> str:
    return secrets.token_hex(16)
