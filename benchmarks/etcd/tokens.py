"""Issue this project's tokens for the baseline, so that both sides sign and verify the same."""

import time
from typing import Any

from coordinator import PublicKey, SigningKey
from coordinator.protocol import tokens
from coordinator.protocol.claims import (
    Activation,
    Certificate,
    Grant,
    Proof,
    Receipt,
)
from coordinator.protocol.values import digest_of

NAME = "default"
GRANT_LIFE_S = 300


class TokenIssuer:
    def __init__(self) -> None:
        root, self._key = SigningKey.generate(), SigningKey.generate()
        self.root = root.public
        certificate = Certificate(cell=NAME, incarnation=0, key=self._key.public.raw)
        self._certificate = tokens.issue(root, certificate)

    def grant(self, name: str, epoch: int, replica: PublicKey) -> str:
        grant = Grant(
            **_about(name, epoch),
            generation="1",
            replica=replica.id,
            replica_key=replica.raw,
            authority=NAME,
            namespace_uid=NAME,
            auth_epoch=0,
            policy_revision=1,
            exp=int(time.time()) + GRANT_LIFE_S,
        )
        return tokens.issue(self._key, grant, crt=self._certificate, floor=0)

    def proof(self, key: SigningKey, name: str, epoch: int, grant: str, challenge: str) -> str:
        digest = digest_of(grant.encode())
        proof = Proof(**_about(name, epoch), challenge=challenge, grant_digest=digest)
        return tokens.issue(key, proof)

    def activation(self, receipt: str, runtime: PublicKey) -> str:
        claims = tokens.verify(Receipt, receipt, runtime)
        activation = Activation(**claims.session_fields(), nonce=claims.nonce)
        return tokens.issue(self._key, activation, crt=self._certificate, floor=0)


def _about(name: str, epoch: int) -> dict[str, Any]:
    return {"cell": NAME, "workspace": NAME, "sandbox": name, "epoch": epoch}
