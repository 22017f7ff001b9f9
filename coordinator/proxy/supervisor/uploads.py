"""The body of an agent's request. It is streamed, unless something must read it first."""

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.messages import Exchange, Headers, Malformed, Request, Response, without
from coordinator.proxy.supervisor.throttle import Room

FREE_BYTES = 64 * 1024
"""A connection's own allowance of buffers covers this much."""
CONTINUE = 100


class Upload:
    def __init__(self, agent: Exchange, request: Request, room: Room) -> None:
        self.agent, self._request, self._room = agent, request, room
        self._held, self._paid_for = b"", FREE_BYTES
        self._was_read = self.was_replaced = False

    async def whole(self, limit: int) -> bytes | None:
        """Return all of the body, or None if it is over `limit`. It can still be sent then."""
        declared = None if self.was_replaced else self._request.length()
        if declared is not None and declared > limit:
            return None
        if self._request.has_body and self.agent.trailers is None:
            if not self._was_read and b"100-continue" in self._request.tokens(b"expect"):
                self.agent.start(Response(CONTINUE, []))
                await self.agent.send()
            self._was_read, held = True, bytearray(self.take())
            while self.agent.trailers is None and len(held) <= limit:
                if len(held) > self._paid_for:
                    await self._room.take(len(held) - self._paid_for)
                    self._paid_for = len(held)
                await self.wait()
                held += self.take()
            self._held = bytes(held)
        return self._held if len(self._held) <= limit else None

    def replace(self, body: bytes) -> None:
        if body != self._held:
            self._held, self.was_replaced = body, True

    def adjust(self, headers: Headers) -> Headers:
        """Return the request's headers, made true of what will be sent."""
        if self._was_read:
            headers = without(headers, b"expect")
        if not self.was_replaced:
            return headers
        stale = b"content-length", b"content-md5", b"content-digest", b"x-amz-content-sha256"
        length = [] if self.agent.trailers else [(b"Content-Length", b"%d" % len(self._held))]
        return without(headers, *stale) + length

    def take(self) -> bytes:
        held, self._held = self._held, b""
        try:
            return held + self.agent.take()
        except Malformed as error:
            raise malformed(error) from None

    async def wait(self) -> None:
        try:
            await self.agent.wait()
        except Malformed as error:
            raise malformed(error) from None


def malformed(error: Malformed) -> ProxyError:
    return ProxyError("malformed_request", str(error))
