"""Sign a request for AWS, in place of the signature that the agent made with made-up keys."""

import re
from datetime import UTC, datetime
from hashlib import sha256

from coordinator.proxy.aws import AwsCredentials, region_of, signed_headers
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Head, Headers, Request
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.policy.schema import Endpoint
from coordinator.proxy.supervisor.uploads import Upload
from coordinator.proxy.wire.messages import AWS_KEY

MAX_SIGNED_BYTES = 10 * 1024 * 1024
UNSIGNED = "UNSIGNED-PAYLOAD"

_UNSIGNED_WITH_TRAILER = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
_HASH = re.compile("[0-9a-f]{64}")


async def payload_hash(spec: Endpoint, request: Head, upload: Upload) -> str:
    """A hash that the agent states is signed unread, since AWS checks the body against it."""
    stated = request.named.get(b"x-amz-content-sha256", b"").decode("latin-1")
    if stated.startswith("STREAMING-AWS4"):
        why = "each chunk has its own signature, which the proxy cannot make; turn that off"
        raise ProxyError("malformed_request", why)
    mode, stated = spec.credential_signing, "" if upload.was_replaced else stated
    if stated == _UNSIGNED_WITH_TRAILER and mode != "sigv4:body":
        return stated
    if mode == "sigv4:no_body":
        return UNSIGNED
    if mode == "sigv4" and (stated == UNSIGNED or _HASH.fullmatch(stated)):
        return stated
    if (body := await upload.whole(MAX_SIGNED_BYTES)) is None:
        why = f"a body of over {MAX_SIGNED_BYTES} bytes cannot be signed; state its hash, or none"
        raise ProxyError("policy_denied", why)
    return sha256(body).hexdigest()


def signed(
    request: Request, spec: Endpoint, host: str, payload: str, lent: str, sent: SentSecrets
) -> Headers:
    """`lent` is what the credential service gave for `AWS_KEY`."""
    if (region := spec.signing_region or region_of(host)) is None:
        why = f"{host} names no AWS region, so its endpoint needs signing_region"
        raise ProxyError("credential_unavailable", why)
    credentials = AwsCredentials.model_validate_json(lent)
    # S3 quotes the token in its errors. The secret key is never sent.
    if credentials.session_token:
        sent.add(host, AWS_KEY, credentials.session_token)
    parts = request.method.decode(), request.target.decode(), request.headers
    scope, now = (region, spec.signing_service or ""), datetime.now(UTC)
    return signed_headers(credentials, scope, parts, payload, now)
