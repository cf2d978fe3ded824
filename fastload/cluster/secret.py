"""FASTLOAD_SECRET: proving that one knows it, without sending it."""

import hashlib
import hmac
import json
import os
import secrets
from typing import Self

from fastload.errors import UsageError

VARIABLE = "FASTLOAD_SECRET"


class Secret:
    def __init__(self, text: bytes) -> None:
        # Whoever overhears a proof can try guesses against it. scrypt makes each guess slow.
        self._key = hashlib.scrypt(text, salt=b"fastload job", n=2**14, r=8, p=1)

    @classmethod
    def from_environment(cls) -> Self | None:
        """Space around it does not count, since a secret that is read from a file often ends with a line break."""
        if (text := os.environ.get(VARIABLE)) is None:
            return None
        if not text.strip():
            raise UsageError(f"{VARIABLE} is set, but empty. Give it a value, or unset it to leave the job open.")
        return cls(os.fsencode(text.strip()))

    def proof(self, *context: object) -> str:
        """`context` names the prover and holds both sides' challenges, so a proof is of no use anywhere else."""
        return hmac.new(self._key, json.dumps(context).encode(), "sha256").hexdigest()

    def accepts(self, proof: object, *context: object) -> bool:
        return isinstance(proof, str) and proof.isascii() and hmac.compare_digest(proof, self.proof(*context))


def challenge() -> str:
    return secrets.token_hex(16)
