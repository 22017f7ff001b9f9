"""The runtime's side of ownership.

A fence starts frozen. A replica presents a grant and proves that it holds the grant's key; the
fence then shuts out every older epoch and signs a receipt. It thaws only on the cell's activation
for that receipt. Starting, suspending and restoring each make a new nonce and demand a new epoch,
so nothing that an old memory image holds, or was ever sent, can thaw it.
"""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from cachetools import FIFOCache

from coordinator.clock import Clock, SystemClock
from coordinator.errors import Fenced, InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.cell_keys import CellKeys
from coordinator.protocol.fence_claims import (
    Activation,
    Grant,
    Proof,
    Receipt,
    SessionClaims,
    Termination,
    encoded,
    holds,
    public_key,
)
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.sdk.epoch_file import EpochFile

T = TypeVar("T")
C = TypeVar("C", Grant, Activation)

MAX_OPEN_CHALLENGES = 64


class Fence:
    """Accepts one owner at a time for a sandbox, and raises `Fenced` for any other.

    Call it from one thread, or hold a lock around each use.
    """

    _entropy: Callable[[int], bytes] = staticmethod(secrets.token_bytes)

    def __init__(
        self,
        key: SigningKey,
        *,
        root: PublicKey | Sequence[PublicKey],
        sandbox: str,
        generation: str | None = "1",
        workspace: str = "default",
        cell: str = "default",
        epoch_file: str | os.PathLike[str] | None = None,
        clock: Clock | None = None,
    ) -> None:
        """Start frozen. `key` is the runtime's own, whose public half was given at admission.

        With `epoch_file` the highest epoch outlives the process. Keep it outside memory snapshots.
        A `generation` of None takes any, which is safe if no other run has ever had this key.
        """
        self._key, self._trust = (
            key,
            CellKeys([root] if isinstance(root, PublicKey) else root, cell),
        )
        self._run = cell, workspace, sandbox, generation
        self._clock = clock or SystemClock()
        self._file = None if epoch_file is None else EpochFile(Path(epoch_file), self._run[:3])
        self._epoch, self._nonce, self._thawed = 0, b"", False
        self._holder: Grant | None = None
        self._is_terminated = False
        self._granted_generation: str | None = None
        self._challenges: FIFOCache[str, None] = FIFOCache(MAX_OPEN_CHALLENGES)
        self.restore()

    @property
    def epoch(self) -> int:
        """The highest epoch that has been accepted."""
        return self._epoch

    @property
    def frozen(self) -> bool:
        return not self._thawed

    def challenge(self) -> str:
        """Return text for a replica to sign with `Session.prove`. It is valid for one `accept`."""
        challenge = self._entropy(16).hex()
        self._challenges[challenge] = None
        return challenge

    def accept(self, grant: str, proof: str, *, peer: PublicKey | None = None) -> str:
        """Shut out every epoch before the grant's, freeze, and return the receipt.

        `peer` is the key that the connection was authenticated with, if it was.
        """
        if self._is_terminated:
            raise Fenced("this generation has stopped for good")
        claims = self._open(Grant, grant)
        if peer is not None and peer != public_key(claims.replica_key):
            raise Fenced("the grant is for another key than this connection's")
        self._check_proof(claims, grant, proof)
        holder = self._holder
        if holder is not None and claims.session() == holder.session():
            # The owner is attaching again, perhaps long after its grant was issued.
            if int(claims.auth_epoch) < int(holder.auth_epoch) or (
                claims.policy_revision < holder.policy_revision
            ):
                raise Fenced("the grant is for an older revision than one already accepted")
        elif claims.epoch <= self._epoch:
            raise Fenced(f"epoch {claims.epoch} is shut out; the next must be above {self._epoch}")
        elif (late_s := self._clock.wall_ms() // 1000 - claims.exp) > 0:
            raise Fenced(f"the grant expired {late_s} s ago by this runtime's wall clock")
        self._thawed = False
        if claims.epoch > self._epoch:
            self._holder, self._epoch = None, claims.epoch
            if self._file is not None:
                self._file.save(claims.epoch)  # it must be on disk before the receipt is signed
        self._holder, self._granted_generation = claims, claims.generation
        session = {name: getattr(claims, name) for name in SessionClaims.__struct_fields__}
        return tokens.issue(self._key, Receipt(**session, nonce=encoded(self._nonce)))

    def activate(self, activation: str) -> None:
        """Thaw, if `activation` shows that the cell accepted this fence's latest receipt."""
        claims = self._open(Activation, activation)
        if self._holder is None or claims.session() != self._holder.session():
            raise Fenced(f"the activation is for epoch {claims.epoch}, which holds no grant here")
        if not holds(claims.nonce, self._nonce):
            raise Fenced("the activation predates this runtime's last start, suspend or restore")
        self._thawed = True

    def check(self, epoch: int) -> None:
        """Raise `Fenced` unless `epoch` is the active one. Call it before acting for a replica."""
        if epoch != self._epoch:
            from coordinator.telemetry.instrumentation import fenced_attempts  # large, and rare

            fenced_attempts.add(1, {"cell": self._run[0], "by": "runtime"})
            raise Fenced(f"epoch {epoch} is shut out; the runtime is at epoch {self._epoch}")
        if not self._thawed:
            raise Fenced(f"the runtime is frozen at epoch {epoch}")

    def freeze(self) -> None:
        """Freeze, because the owner's connection is lost. It, or a successor, may attach again."""
        self._thawed = False

    def suspend(self) -> None:
        """Freeze until a higher epoch comes. Call it before the sandbox's memory is saved."""
        self._thawed = False
        self._holder = None
        self._nonce = self._entropy(16)
        self._challenges.clear()

    def terminate(self, termination: str) -> str:
        """Freeze for good, if the cell says that this generation has stopped. Return the cause."""
        claims = _fenced_if_invalid(lambda: self._trust.token(Termination, termination))
        run = *self._run[:3], self._run[3] or self._granted_generation
        if (claims.cell, claims.workspace, claims.sandbox, claims.generation) != run:
            raise Fenced("the termination is for another sandbox or generation")
        self.suspend()
        self._is_terminated = True
        return claims.cause

    def restore(self) -> None:
        """Freeze, and read the epoch file again. Call it first after the memory is restored."""
        self.suspend()
        if self._file is not None:
            self._epoch = max(self._epoch, self._file.load())

    def _open(self, kind: type[C], token: str) -> C:
        claims = _fenced_if_invalid(lambda: self._trust.token(kind, token))
        if claims.session()[:3] != self._run[:3]:
            raise Fenced("the token is for another workspace or sandbox")
        if self._run[3] not in (None, claims.generation):
            raise Fenced(
                f"the token is for another generation, {claims.generation}, and this runtime was "
                f"started as generation {self._run[3]}"
            )
        return claims

    def _check_proof(self, claims: Grant, grant: str, token: str) -> None:
        key = public_key(claims.replica_key)
        proof = _fenced_if_invalid(lambda: tokens.verify(Proof, token, key))
        if not holds(proof.grant_digest, hashlib.sha256(grant.encode()).digest()):
            raise Fenced("the proof is for another grant")
        if proof.challenge not in self._challenges:
            raise Fenced("the proof answers no open challenge")
        del self._challenges[proof.challenge]


def _fenced_if_invalid(verify: Callable[[], T]) -> T:
    try:
        return verify()
    except InvalidInput as error:
        raise Fenced(str(error)) from None
