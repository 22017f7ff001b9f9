"""Verify a sandbox's JWT-SVID, and exchange it for an access token (RFC 8693)."""

import base64
import json
from functools import cache
from pathlib import Path
from typing import Annotated
from urllib.parse import quote_plus

import aiohttp
import jwt
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from coordinator import InvalidInput
from coordinator.files import read_text
from coordinator.proxy.credentials.providers import OAuthClient, Spiffe, TokenExchange, fill
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.wire.tls import verifying_context

EXCHANGE_S = 10.0
MAX_BYTES = 1024 * 1024
MAX_ANSWER_BYTES = 64 * 1024
MAX_CLIENT_SECRET_BYTES = 4096
SKEW_S = 30
ALGORITHMS = [f"{family}{bits}" for family in ("RS", "ES", "PS") for bits in (256, 384, 512)]
"""The algorithms that the JWT-SVID standard allows."""
KEY_USES = (None, "jwt-svid", "sig")
"""The `use` of a key in SPIRE's Workload API, bundle endpoint and OIDC discovery."""
OAUTH_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "invalid_target"),
    *("invalid_token", "unauthorized_client", "unsupported_grant_type", "access_denied"),
)

_system_context = cache(verifying_context)


class TokenResponse(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    access_token: Annotated[str, Field(repr=False)]
    expires_in: Annotated[float, Field(gt=0)] | None = None


def check_svid(svid: str | None, spiffe: Spiffe, folder: Path, workspace: str, sandbox: str) -> str:
    """Return the SVID if the trust bundle verifies it and its subject is this sandbox."""
    if not svid:
        raise ProxyError("credential_unavailable", "the runtime has handed over no SVID")
    bundle = read_text(folder / spiffe.trust_bundle, MAX_BYTES, "the trust bundle")
    try:
        listed = json.loads(bundle)["keys"]
        keys = {key["kid"]: key for key in listed if "kid" in key and key.get("use") in KEY_USES}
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
        raise ProxyError("credential_unavailable", f"the SVID is refused: {kind}") from None
    return svid


async def exchange(svid: str, endpoint: TokenExchange, folder: Path) -> TokenResponse:
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": svid,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        **endpoint.model_dump(include={"audience", "scope", "subject_issuer"}, exclude_none=True),
    }
    fields, headers = _client_authentication(endpoint.client, folder)
    try:
        roots = endpoint.roots
        trusted = verifying_context(folder / roots) if roots else _system_context()
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(EXCHANGE_S)) as client,
            client.post(
                endpoint.url,
                data=form | fields,
                headers=headers,
                ssl=trusted,
                allow_redirects=False,
            ) as response,
        ):
            body = b""
            while len(body) <= MAX_ANSWER_BYTES and (more := await response.content.readany()):
                body += more
        if response.status != 200:
            # Only a standard code is repeated, since the rest of the answer could quote a secret.
            codes = [code for code in OAUTH_ERRORS if f'"{code}"'.encode() in body]
            why = " ".join([f"the token exchange answered {response.status}", *codes[:1]])
            raise ProxyError("credential_unavailable", why)
        return TokenResponse.model_validate_json(body)
    except (aiohttp.ClientError, OSError, ValidationError) as error:
        why = f"the token exchange failed: {type(error).__name__}"
        raise ProxyError("credential_unavailable", why) from None


def _client_authentication(
    client: OAuthClient | None, folder: Path
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the form fields and the headers that identify the client."""
    if client is None:
        return {}, {}
    if client.secret_file is None:
        return {"client_id": client.id}, {}
    file = folder / client.secret_file
    if not (secret := read_text(file, MAX_CLIENT_SECRET_BYTES, "the client secret").strip()):
        raise InvalidInput(f"the client secret {file} is empty")
    if client.method == "client_secret_post":
        return {"client_id": client.id, "client_secret": secret}, {}
    pair = f"{quote_plus(client.id)}:{quote_plus(secret)}"
    return {}, {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
