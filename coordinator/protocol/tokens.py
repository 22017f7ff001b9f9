"""Sign and verify EdDSA JWTs. The caller checks expiry, because it has the clock."""

from typing import Any, TypeVar

import jwt
from pydantic import ValidationError

from coordinator.errors import InvalidInput
from coordinator.protocol.claims import Claims
from coordinator.protocol.codec import explain
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.values import MAX_TOKEN_CHARS

C = TypeVar("C", bound=Claims)

# PyJWT parses a token's JSON before it checks the signature, and the parser recurses.
_BROKEN = (jwt.PyJWTError, ValueError, TypeError, RecursionError)


def issue(key: SigningKey, claims: Claims, **headers: object) -> str:
    header = {"typ": claims.TYPE, "kid": key.public.id, **headers}
    payload = claims.model_dump_json().encode()
    return jwt.api_jws.encode(payload, key.native, algorithm="EdDSA", headers=header)


def verify(kind: type[C], token: str, key: PublicKey) -> C:
    _check_size(kind, token)
    try:
        parts = jwt.api_jws.decode_complete(token, key.native, algorithms=["EdDSA"])
    except _BROKEN:
        raise InvalidInput(f"the {_noun(kind)} is not a JWT signed by key {key.id}") from None
    if parts["header"].get("typ") != kind.TYPE:
        raise InvalidInput(f"the token is not of type {kind.TYPE}")
    return _claims(kind, parts["payload"])


def unverified(kind: type[C], token: str) -> tuple[dict[str, Any], C]:
    """Return a token's header and claims without checking its signature, to choose a key."""
    _check_size(kind, token)
    try:
        parts = jwt.api_jws.decode_complete(token, options={"verify_signature": False})
    except _BROKEN:
        raise InvalidInput(f"the {_noun(kind)} is not a JWT") from None
    return parts["header"], _claims(kind, parts["payload"])


def _claims(kind: type[C], payload: bytes) -> C:
    try:
        return kind.model_validate_json(payload)
    except ValidationError as error:
        raise InvalidInput(f"the {_noun(kind)} is malformed: {explain(error)}") from None


def _check_size(kind: type[C], token: object) -> None:
    if not isinstance(token, str) or len(token) > MAX_TOKEN_CHARS:
        raise InvalidInput(f"the {_noun(kind)} is not text of at most {MAX_TOKEN_CHARS} characters")


def _noun(kind: type[Claims]) -> str:
    return kind.__name__.lower()
