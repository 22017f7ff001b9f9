"""Checking a sandbox's JWT-SVID, and exchanging it for a token by RFC 8693."""

import json
import ssl
from pathlib import Path
from typing import Annotated

import aiohttp
import jwt
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coordinator import InvalidInput
from coordinator.files import read_text
from coordinator.proxy.credentials.providers import Exchange, Spiffe, fill
from coordinator.proxy.refusals import Refusal

EXCHANGE_S = 10.0
MAX_BYTES = 1024 * 1024
MAX_ANSWER_BYTES = 64 * 1024
SKEW_S = 30
ALGORITHMS = [f"{family}{bits}" for family in ("RS", "ES", "PS") for bits in (256, 384, 512)]
"""Those that the JWT-SVID standard allows."""


class Token(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    access_token: Annotated[str, Field(repr=False)]
    expires_in: Annotated[float, Field(gt=0)] | None = None


def check_svid(svid: str | None, spiffe: Spiffe, folder: Path, workspace: str, sandbox: str) -> str:
    """Returns it, if the trust bundle vouches that it is this very sandbox's."""
    if not svid:
        raise Refusal("credential_unavailable", "the runtime has handed over no SVID")
    bundle = read_text(folder / spiffe.trust_bundle, MAX_BYTES, "the trust bundle")
    try:
        keys = {k["kid"]: k for k in json.loads(bundle)["keys"] if k.get("use") == "jwt-svid"}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InvalidInput(f"{spiffe.trust_bundle} is not a SPIFFE trust bundle") from None
    try:
        jwt.decode(
            svid,
            jwt.PyJWK(keys[jwt.get_unverified_header(svid)["kid"]]).key,
            ALGORITHMS,
            options={"require": ["exp", "sub", "aud"]},
            audience=spiffe.audience,
            subject=fill(spiffe.id, workspace, sandbox),
            leeway=SKEW_S,
        )
    except (jwt.PyJWTError, ValueError, LookupError, TypeError, RecursionError) as error:
        kind = type(error).__name__ if isinstance(error, jwt.PyJWTError) else "an unknown key"
        raise Refusal("credential_unavailable", f"the SVID is refused: {kind}") from None
    return svid


async def exchange(svid: str, at: Exchange, folder: Path) -> Token:
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": svid,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        **at.model_dump(include={"audience", "scope"}, exclude_none=True),
    }
    try:
        trusted = ssl.create_default_context(cafile=folder / at.roots) if at.roots else True
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(EXCHANGE_S)) as client,
            client.post(at.url, data=form, ssl=trusted, allow_redirects=False) as response,
        ):
            if response.status != 200:
                why = f"the token exchange answered {response.status}"
                raise Refusal("credential_unavailable", why)
            body = b""
            while len(body) <= MAX_ANSWER_BYTES and (more := await response.content.readany()):
                body += more
        return Token.model_validate_json(body)
    except (aiohttp.ClientError, OSError, ValidationError) as error:
        why = f"the token exchange failed: {type(error).__name__}"
        raise Refusal("credential_unavailable", why) from None
