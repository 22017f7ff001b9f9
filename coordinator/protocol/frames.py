"""The signed frame around every msgpack message and record.

The frame's own layout never changes. `v` is the format level of what it carries, and is signed, so
a reader can tell a newer writer from a forger.
"""

from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Annotated, TypeVar

from pydantic import Field, Strict

from coordinator.errors import InvalidInput, TooOld
from coordinator.protocol.codec import Encodable, decode, encode, pack
from coordinator.protocol.keys import PublicKey, SigningKey, signature_of, verifies_quickly
from coordinator.protocol.levels import FIRST_LEVEL, LATEST_LEVEL, too_old
from coordinator.protocol.values import Bytes, Count, Incoming, Name, RawKey, digest_of

M = TypeVar("M", bound=Encodable)

MAX_KEYS_CACHED = 4096

_public_key = lru_cache(MAX_KEYS_CACHED)(PublicKey)


class Purpose(StrEnum):
    COMMANDS = "commands"
    REVOCATIONS = "revocations"
    REPORTS = "reports"
    PUSH = "push"
    ENROLMENT = "enrolment"
    REPLIES = "replies"
    NOTICE = "notice"
    GENESIS = "genesis"
    RECOVERY = "recovery"
    CLAIM = "claim"
    BATCH = "batch"
    HEAD = "head"
    SNAPSHOT = "snapshot"
    REQUESTS = "requests"


_FOR_THE_LOG = frozenset(["genesis", "recovery", "claim", "batch", "head", "snapshot"])


def frame_digest(version: int, purpose: str, cell: str, key: bytes, body: bytes) -> bytes:
    return digest_of(f"sandbox-coordinator\0{version}\0{purpose}\0{cell}\0".encode() + key + body)


class Frame(Incoming):
    v: Annotated[Count, Field(ge=FIRST_LEVEL)]
    purpose: Annotated[str, Strict(), Field(pattern=r"^[a-z_]{1,32}$")]
    cell: Name
    key: RawKey
    body: Bytes
    signature: Annotated[Bytes, Field(min_length=64, max_length=64)]

    @cached_property
    def digest(self) -> bytes:
        """The digest that is signed. It is also a record's hash in the log's chain."""
        return frame_digest(self.v, self.purpose, self.cell, self.key, self.body)

    @property
    def signer(self) -> PublicKey:
        """The key that the frame names as its signer. That is true only if it is `authentic`."""
        return _public_key(self.key)

    def authentic(self) -> bool:
        if self.purpose in _FOR_THE_LOG:
            return self.signer.verifies(self.signature, self.digest)
        return verifies_quickly(self.signer, self.signature, self.digest)

    def read(self, model: type[M]) -> M:
        if self.v > LATEST_LEVEL:
            raise InvalidInput(too_old("this process", f"the {self.purpose}", self.v))
        return decode(model, self.body)

    def require_readable(self) -> None:
        """Raise `TooOld` if its level is too high. Call it only once its signer is trusted."""
        if self.v > LATEST_LEVEL:
            raise TooOld(too_old("this process", f"cell {self.cell}", self.v))

    def require(self, purpose: Purpose, cell: str) -> None:
        """Raise unless `signer` signed it for this purpose and cell."""
        if (self.purpose, self.cell) != (purpose, cell):
            raise InvalidInput(f"signed as {self.purpose} for cell {self.cell}")
        if not self.authentic():
            raise InvalidInput("the signature does not match")


def signed(
    key: SigningKey, purpose: Purpose, cell: str, body: Encodable, level: int = FIRST_LEVEL
) -> tuple[bytes, bytes]:
    """Return the encoded frame, and its digest."""
    data, raw = encode(body), key.public.raw
    digest = frame_digest(level, purpose, cell, raw, data)
    fields = {"v": level, "purpose": purpose, "cell": cell, "key": raw, "body": data}
    return pack({**fields, "signature": signature_of(key, digest)}), digest


def signed_bytes(
    key: SigningKey, purpose: Purpose, cell: str, body: Encodable, level: int = FIRST_LEVEL
) -> bytes:
    return signed(key, purpose, cell, body, level)[0]


def sign(
    key: SigningKey, purpose: Purpose, cell: str, body: Encodable, level: int = FIRST_LEVEL
) -> Frame:
    return decode(Frame, signed_bytes(key, purpose, cell, body, level))
