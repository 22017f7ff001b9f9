"""The types and limits of the values that messages are made of."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    Strict,
)
from pydantic.dataclasses import dataclass

from coordinator.protocol.token_size import MAX_TOKEN_CHARS

MAX_POLICY_BYTES = 256 * 1024
MAX_PINS_BYTES = 4096
MAX_ENVELOPE_BYTES = 320 * 1024
MAX_EXAMINED_BYTES = 1024 * 1024
"""An oversized envelope up to this size is still opened, so that its sender gets a refusal."""
MAX_ENVELOPE_MESSAGES = 256
MAX_RECORD_BYTES = 16 * 1024 * 1024
MAX_MESSAGE_CHARS = 512
MAX_CAPACITY = 1_000_000
MAX_POLICY_REVISION = 2**32 - 1
MAX_COMMAND_LIFE_MS = 10 * 60 * 1000
MAX_KEEP_MS = 60 * 60 * 1000

EPOCH_COUNT_BITS = 40
"""An epoch is `incarnation << 40 | count`, and stays below 2**53 so that JSON keeps it exact."""


class Model(BaseModel):
    """A message that a worker reads. An unknown field is an error: ignoring it could widen
    access."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,
        defer_build=True,
    )


class Incoming(Model):
    """A message that anyone may send. Its lists and maps are bounded before it is validated,
    because validation spends time on every bad element."""


class OpenModel(Model):
    """A message to a client, which ignores unknown fields so that it can follow a newer worker."""

    model_config = ConfigDict(extra="ignore")


ID_PATTERN = r"^[^\s\x00-\x1f\x7f-\x9f]+$"
NAME_PATTERN = r"^[a-z0-9][a-z0-9-]*$"
GENERATION_PATTERN = r"^[a-z0-9-]+$"
HASH_PATTERN = r"^[0-9a-fA-F]{64}$"
KEY_ID_PATTERN = r"^[0-9a-f]{32}$"
KEY_PATTERN = r"^ed25519:[A-Za-z0-9_-]{43}$"
URL_PATTERN = r"^https?://[^\s/@]+(/\S*)?$"
_HOST = r"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])"
_PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
ADDRESS_PATTERN = f"^{_HOST}:{_PORT}$"
LINE_PATTERN = r"^[^\x00-\x1f\x7f-\x9f]+$"
LABEL_KEY_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9._/-]*[A-Za-z0-9])?$"
LABEL_VALUE_PATTERN = r"^([A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?)?$"
TRACE_PATTERN = r"^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$"

PATTERNS_IN_WORDS = {
    ID_PATTERN: "must have no whitespace or control characters",
    NAME_PATTERN: "must be lower-case letters, digits and hyphens, and not start with a hyphen",
    GENERATION_PATTERN: "must be lower-case letters, digits and hyphens",
    HASH_PATTERN: "must be 64 hex digits",
    KEY_ID_PATTERN: "must be 32 lower-case hex digits",
    URL_PATTERN: "must be an http or https URL with no password",
    KEY_PATTERN: "must be a public key: 'ed25519:' and 43 base64url characters",
    ADDRESS_PATTERN: "must be HOST:PORT, with a port from 1 to 65535 and any IPv6 host in brackets",
    LINE_PATTERN: "must be one line, with no control characters",
    LABEL_KEY_PATTERN: "must be ASCII letters and digits, with any of - _ . / between them",
    LABEL_VALUE_PATTERN: "must be ASCII letters and digits, with any of - _ . between them",
}

Id = Annotated[str, Strict(), Field(min_length=1, max_length=256, pattern=ID_PATTERN)]
Name = Annotated[str, Strict(), Field(min_length=1, max_length=63, pattern=NAME_PATTERN)]
Generation = Annotated[
    str, Strict(), Field(min_length=1, max_length=64, pattern=GENERATION_PATTERN)
]
PolicyHash = Annotated[str, Strict(), Field(pattern=HASH_PATTERN)]
KeyId = Annotated[str, Strict(), Field(pattern=KEY_ID_PATTERN)]
KeyText = Annotated[str, Strict(), Field(pattern=KEY_PATTERN)]
TraceParent = Annotated[str, Strict(), Field(pattern=TRACE_PATTERN)]
Address = Annotated[str, Strict(), Field(max_length=259, pattern=ADDRESS_PATTERN)]
Line = Annotated[
    str, Strict(), Field(min_length=1, max_length=MAX_MESSAGE_CHARS, pattern=LINE_PATTERN)
]
Token = Annotated[str, Strict(), Field(max_length=MAX_TOKEN_CHARS)]

Count = Annotated[int, Strict(), Field(ge=0, lt=2**53)]
Partition = Annotated[int, Strict(), Field(ge=0, lt=2**31)]
Capacity = Annotated[int, Strict(), Field(ge=1, le=MAX_CAPACITY)]
Percent = Annotated[int, Strict(), Field(ge=0, le=100)]
MAX_IDLE_S = 30 * 24 * 60 * 60
IdleSeconds = Annotated[int, Strict(), Field(ge=0, le=MAX_IDLE_S)]
"""How long a sandbox may be idle before its authority is told. 0 means without a limit."""
Protocol = Annotated[int, Strict(), Field(ge=1, le=65_535)]
"""The version of the protocol between a runtime and its supervisor."""
Incarnation = Annotated[int, Strict(), Field(ge=0, lt=2 ** (53 - EPOCH_COUNT_BITS))]
PolicyRevision = Annotated[int, Strict(), Field(ge=0, le=MAX_POLICY_REVISION)]

Bytes = Annotated[bytes, Strict()]
Digest = Annotated[bytes, Strict(), Field(min_length=32, max_length=32)]
HeadFrame = Annotated[Bytes, Field(max_length=1024)]
RawKey = Annotated[bytes, Strict(), Field(min_length=32, max_length=32)]
Nonce = Annotated[bytes, Strict(), Field(min_length=16, max_length=16)]
Policy = Annotated[bytes, Strict(), Field(max_length=MAX_POLICY_BYTES)]


def _from_decimal(value: object) -> object:
    is_decimal = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= 20
    return int(str(value)) if is_decimal else value


U64 = Annotated[
    int,
    Strict(),
    Field(ge=0, lt=2**64),
    BeforeValidator(_from_decimal),
    # JSON parsers round integers above 2**53, so there it is a decimal string.
    PlainSerializer(str, return_type=str, when_used="json"),
]


def _small(pins: dict[str, str]) -> dict[str, str]:
    if sum(len(name.encode()) + len(pin.encode()) for name, pin in pins.items()) > MAX_PINS_BYTES:
        raise ValueError(f"must total at most {MAX_PINS_BYTES} bytes")
    return pins


Pins = Annotated[dict[Id, Annotated[str, Strict()]], Field(max_length=32), AfterValidator(_small)]


def first_count(incarnation: int) -> int:
    """Return the first epoch, batch number, version and serial of an incarnation."""
    return incarnation << EPOCH_COUNT_BITS


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


# A slotted dataclass and not a Model, because a cell keeps one for each of a million sandboxes.
@dataclass(frozen=True, slots=True, config=ConfigDict(ser_json_bytes="base64"))
class Revision:
    """The policy and credentials that a sandbox runs under. `number` counts changes to the rest."""

    number: Count
    policy_revision: PolicyRevision
    policy_digest: Digest | None = None
    policy_hash: PolicyHash | None = None
    provider_revision: U64 = 0
    config_revision: U64 = 0
    auth_epoch: U64 = 0


class SandboxKey(NamedTuple):
    workspace: str
    id: str


key_of: Callable[[tuple[str, str]], SandboxKey] = partial(tuple.__new__, SandboxKey)
"""Makes a `SandboxKey` in half the time that its constructor takes."""


class AboutSandbox(Model):
    workspace: Id
    sandbox: Id

    @property
    def key(self) -> SandboxKey:
        return key_of((self.workspace, self.sandbox))


class AboutSession(AboutSandbox):
    epoch: Count
