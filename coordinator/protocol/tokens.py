"""Sign and verify EdDSA JWTs. The caller checks expiry, because it has the clock.

They have one algorithm and no extension, so the compact form is read here. A general JWT library
takes longer over each token than its signature does.
"""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import msgspec

from coordinator.errors import InvalidInput
from coordinator.protocol.keys import PublicKey, SigningKey, signature_of, verifies_quickly
from coordinator.protocol.token_size import MAX_TOKEN_CHARS

ALGORITHM = "EdDSA"
HEADERS_CACHED = 256


class Claims(Protocol):
    TYPE: ClassVar[str]

    @property
    def cell(self) -> str: ...

    @classmethod
    def from_json(cls, payload: bytes) -> Self:
        """Raise `ValueError`, with the cause, if the claims are malformed."""

    def to_json(self) -> bytes: ...


C = TypeVar("C", bound=Claims)


class _Parts(NamedTuple):
    header: Mapping[str, Any]
    payload: bytes
    signature: bytes


def issue(key: SigningKey, claims: Claims, **headers: str | int) -> str:
    header = _encoded_header(typ=claims.TYPE, kid=key.public.id, **headers)
    signed = header + b"." + _to_base64(claims.to_json())
    return (signed + b"." + _to_base64(signature_of(key, signed))).decode()


def verify(kind: type[C], token: str, key: PublicKey) -> C:
    parts = _split(kind, token)
    if (
        parts is None
        or parts.header.get("alg") != ALGORITHM
        or not verifies_quickly(key, parts.signature, token.rpartition(".")[0].encode())
    ):
        raise InvalidInput(f"the {_noun(kind)} is not a JWT signed by key {key.id}")
    if parts.header.get("typ") != kind.TYPE:
        raise InvalidInput(f"the token is not of type {kind.TYPE}")
    return _claims(kind, parts.payload)


def unverified(kind: type[C], token: str) -> tuple[Mapping[str, Any], C]:
    """Return a token's header and claims without checking its signature, to choose a key."""
    if (parts := _split(kind, token)) is None:
        raise InvalidInput(f"the {_noun(kind)} is not a JWT")
    return parts.header, _claims(kind, parts.payload)


def unverified_header(kind: type[Claims], token: str) -> Mapping[str, Any]:
    _check_size(kind, token)
    try:
        return _header(token.partition(".")[0])
    except ValueError:
        raise InvalidInput(f"the {_noun(kind)} is not a JWT") from None


def _split(kind: type[Claims], token: str) -> _Parts | None:
    _check_size(kind, token)
    try:
        header, payload, signature = token.split(".")
        return _Parts(_header(header), _from_base64(payload), _from_base64(signature))
    except ValueError:
        return None


@lru_cache(HEADERS_CACHED)
def _encoded_header(**fields: str | int) -> bytes:
    text = json.dumps({"alg": ALGORITHM, **fields}, separators=(",", ":"), sort_keys=True)
    return _to_base64(text.encode())


@lru_cache(HEADERS_CACHED)
def _header(part: str) -> Mapping[str, Any]:
    try:
        fields = msgspec.json.decode(_from_base64(part))
    except RecursionError:
        fields = None
    if not isinstance(fields, dict) or "crit" in fields or "b64" in fields:
        raise ValueError("it is not an object, or it asks for an extension")
    return fields


def _to_base64(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")


def _from_base64(part: str) -> bytes:
    text = part.encode()
    padded = urlsafe_b64encode(data := urlsafe_b64decode(text + b"=="))
    if text not in (padded.rstrip(b"="), padded):
        raise ValueError("it is not canonical base64url")
    return data


def _claims(kind: type[C], payload: bytes) -> C:
    try:
        return kind.from_json(payload)
    except ValueError as error:
        raise InvalidInput(f"the {_noun(kind)} is malformed: {error}") from None


def _check_size(kind: type[Claims], token: object) -> None:
    if not isinstance(token, str) or len(token) > MAX_TOKEN_CHARS:
        raise InvalidInput(f"the {_noun(kind)} is not text of at most {MAX_TOKEN_CHARS} characters")


def _noun(kind: type[Claims]) -> str:
    return kind.__name__.lower()
