"""Build the request that goes upstream.

It has the agent's method, target and headers, with credentials put in, and without the headers that
are for one hop.
"""

from contextlib import suppress

from coordinator.proxy.http.messages import WEBSOCKET, Request, without
from coordinator.proxy.masking.responses import ResponseMasker
from coordinator.proxy.supervisor import signing
from coordinator.proxy.supervisor.placeholders import MAX_BODY_BYTES, body_kind
from coordinator.proxy.supervisor.scope import RequestScope
from coordinator.proxy.supervisor.uploads import Upload
from coordinator.proxy.wire.messages import AWS_KEY

_TAKES_TRAILERS = [(b"Connection", b"TE"), (b"TE", b"trailers")]
_EXPECTS_A_LENGTH = (b"POST", b"PUT", b"PATCH")


async def build(
    scope: RequestScope, upload: Upload, masker: ResponseMasker, upgrades: bool, inspects: bool
) -> Request:
    """With `inspects`, the messages after the upgrade will be read."""
    request, spec, filler = scope.request, scope.selection.signing, scope.placeholders()
    target = (await filler.in_target(scope.target.text)).encode()
    headers = await filler.in_headers(request.end_to_end())
    if scope.selection.rewrites_bodies and request.has_body:
        await _fill_body(scope, upload)
    payload = await signing.payload_hash(spec, request, upload) if spec else ""
    headers, has_body = upload.adjust(headers), request.has_body or upload.was_replaced
    if b"host" not in request.named:
        headers.insert(0, (b"Host", scope.origin.authority))
    if not has_body and request.method in _EXPECTS_A_LENGTH and request.length() is None:
        headers.append((b"Content-Length", b"0"))
    if upgrades:
        headers += WEBSOCKET
    elif b"te" in request.named and b"trailers" in request.tokens(b"te"):
        headers += _TAKES_TRAILERS
    if inspects:
        headers = without(headers, b"sec-websocket-extensions")
    if spec:
        lent, host = (await scope.secret(AWS_KEY)).secret, scope.origin.destination.host
        unsigned = Request(request.method, target, headers, has_body)
        headers = signing.signed(unsigned, spec, host, payload, lent, scope.context.sent_secrets)
    return Request(request.method, target, masker.request(request, headers), has_body)


async def _fill_body(scope: RequestScope, upload: Upload) -> None:
    """A body of another type, or that is too large or not UTF-8, keeps its placeholders."""
    named = scope.request.named
    if (kind := body_kind(named.get(b"content-type", b""))) is None or b"content-encoding" in named:
        return
    if body := await upload.whole(MAX_BODY_BYTES):
        with suppress(UnicodeDecodeError):
            upload.replace((await scope.placeholders().in_body(body.decode(), kind)).encode())
