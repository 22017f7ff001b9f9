"""Pass on one request and its response, streaming in both directions at once.

A request is sent once. Whatever goes wrong after its first byte, the agent is told or cut off, and
decides for itself whether to repeat it.
"""

from contextlib import suppress
from http import HTTPStatus

import h11

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.responses import ResponseMasker
from coordinator.proxy.supervisor.http_peer import WEBSOCKET, HttpPeer, end_to_end, values
from coordinator.proxy.supervisor.requests import check_trailers
from coordinator.proxy.wire.streams import STREAM_ERRORS, splice
from coordinator.tasks import background


async def forward(
    agent: HttpPeer, upstream: HttpPeer, request: h11.Request, masker: ResponseMasker
) -> None:
    """Raise `ProxyError` if the upstream fails, or if a part of either message may not pass."""
    try:
        await upstream.send(request)
    except STREAM_ERRORS:
        raise _failed() from None
    async with background(_upload(agent, upstream)):
        head = await _final_head(upstream, agent, masker)
        if head is not None:
            await _download(head, upstream, agent, masker)
    if head is None:
        await splice(agent.rest(), masker.websocket(upstream.rest()))


async def _upload(agent: HttpPeer, upstream: HttpPeer) -> None:
    """Stop reading at the request's end: an agent may shut down its side, and still be waiting."""
    event: h11.Event | None = None
    while not isinstance(event, h11.EndOfMessage):
        event = await agent.next()
        if isinstance(event, h11.EndOfMessage):
            check_trailers(event)
        try:
            await upstream.send(event)
        except (*STREAM_ERRORS, h11.LocalProtocolError):
            return  # the upstream may have answered early, and that answer is still passed on


async def _final_head(
    upstream: HttpPeer, agent: HttpPeer, masker: ResponseMasker
) -> h11.Response | None:
    """Pass on interim responses. Return the final one's head, or None after a switch."""
    while not isinstance(head := await _head(upstream), h11.Response):
        switching = head.status_code == HTTPStatus.SWITCHING_PROTOCOLS
        headers = masker.fields(end_to_end(head)) + (WEBSOCKET if switching else [])
        if agent.http.their_http_version != b"1.0":
            status, reason = head.status_code, masker.text(head.reason)
            interim = h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
            await agent.send(interim)
        if switching:
            return None
    return head


async def _download(
    head: h11.Response, upstream: HttpPeer, agent: HttpPeer, masker: ResponseMasker
) -> None:
    status, headers = masker.head(head.status_code, end_to_end(head))
    reason = masker.text(head.reason) if status == head.status_code else b""
    if _closes(head):
        headers.append((b"Connection", b"close"))
    response = h11.Response(status_code=status, headers=headers, reason=reason)
    events: list[h11.Event] = [response]
    while True:
        # What has arrived together is passed on together, and nothing waits for more.
        data, end = _arrived(upstream)
        events += _data(masker.body(data))
        while (piece := masker.more()) is not None:
            await agent.send(*events)
            events = _data(piece)
        if end is not None:
            break
        await agent.send(*events)
        events = []
        await upstream.read()
    chunked = values(response, b"transfer-encoding") and agent.http.their_http_version != b"1.0"
    trailers = masker.fields(end.headers.raw_items()) if chunked else []
    try:
        await agent.send(*events, *_data(masker.end()), h11.EndOfMessage(headers=trailers))
    except h11.LocalProtocolError:
        raise ProxyError("upstream_failed", "the body is shorter than its Content-Range") from None


def _arrived(upstream: HttpPeer) -> tuple[bytes, h11.EndOfMessage | None]:
    """Return the bytes of the body that have been read, and its end if that has been too."""
    chunks = []
    try:
        while isinstance(event := upstream.http.next_event(), h11.Data):
            chunks.append(event.data)
    except h11.RemoteProtocolError:
        why = "the upstream's body is malformed or cut short"
        raise ProxyError("upstream_failed", why) from None
    return b"".join(chunks), event if isinstance(event, h11.EndOfMessage) else None


def _data(piece: bytes) -> list[h11.Event]:
    return [h11.Data(data=piece)] if piece else []  # an empty chunk would end the body


async def _head(upstream: HttpPeer) -> h11.Response | h11.InformationalResponse:
    with suppress(*STREAM_ERRORS, h11.RemoteProtocolError):
        if isinstance(head := await upstream.next(), h11.Response | h11.InformationalResponse):
            return head
    raise _failed()


def _closes(head: h11.Response) -> bool:
    said = any(name == b"connection" and b"close" in value.lower() for name, value in head.headers)
    return said or head.http_version == b"1.0"


def _failed() -> ProxyError:
    return ProxyError("upstream_failed", "the upstream did not answer; it may have got the request")
