"""One request and its response, streamed in both directions at once.

A request is sent once. Whatever goes wrong after its first byte, the agent is told or cut off, and
decides for itself whether to repeat it.
"""

from contextlib import suppress

import h11

from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.peers import Peer, end_to_end
from coordinator.proxy.wire.streams import GONE, splice
from coordinator.tasks import background

WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
SWITCHING = 101


async def exchange(agent: Peer, upstream: Peer, request: h11.Request) -> None:
    """Raises `Refusal` if the upstream fails before its response has begun."""
    try:
        await upstream.send(request)
    except GONE:
        raise _failed() from None
    async with background(_upload(agent, upstream)):
        switched = await _download(upstream, agent)
    if switched:
        await splice(agent.rest(), upstream.rest())


async def _upload(agent: Peer, upstream: Peer) -> None:
    event = None
    while not isinstance(event, h11.EndOfMessage):
        event = await agent.next()
        try:
            # Trailers are dropped, as nothing has judged them.
            await upstream.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
        except (*GONE, h11.LocalProtocolError):
            return  # the upstream may have answered early, and that answer is still passed on
    if not agent.http.trailing_data[0] and not await agent.read():
        raise ConnectionError("the agent has stopped waiting")


async def _download(upstream: Peer, agent: Peer) -> bool:
    """Returns whether the two have switched to a WebSocket."""
    while not isinstance(head := await _head(upstream), h11.Response):
        switching = head.status_code == SWITCHING
        headers = end_to_end(head) + (WEBSOCKET if switching else [])
        if agent.http.their_http_version != b"1.0":
            await agent.send(
                h11.InformationalResponse(
                    status_code=head.status_code, headers=headers, reason=head.reason
                )
            )
        if switching:
            return True
    headers = end_to_end(head)
    if _closes(head):
        headers.append((b"Connection", b"close"))
    events: list[h11.Event] = [
        h11.Response(status_code=head.status_code, headers=headers, reason=head.reason)
    ]
    while True:
        # What has arrived together is passed on together, and nothing waits for more.
        while isinstance(event := upstream.http.next_event(), h11.Data):
            events.append(event)
        if isinstance(event, h11.EndOfMessage):
            await agent.send(*events, h11.EndOfMessage())
            return False
        await agent.send(*events)
        events = []
        await upstream.read()


async def _head(upstream: Peer) -> h11.Response | h11.InformationalResponse:
    with suppress(*GONE, h11.RemoteProtocolError):
        if isinstance(head := await upstream.next(), h11.Response | h11.InformationalResponse):
            return head
    raise _failed()


def _closes(head: h11.Response) -> bool:
    said = any(name == b"connection" and b"close" in value.lower() for name, value in head.headers)
    return said or head.http_version == b"1.0"


def _failed() -> Refusal:
    return Refusal("upstream_failed", "the upstream did not answer; it may have got the request")
