"""Pass on one request and its response, streaming in both directions at once.

A request is sent once. Whatever goes wrong after its first byte, the agent is told or cut off, and
decides for itself whether to repeat it.
"""

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.http.http2 import STREAM_WINDOW, Http2Stream
from coordinator.proxy.http.messages import (
    WEBSOCKET,
    Exchange,
    Malformed,
    NotProcessed,
    Request,
    Response,
)
from coordinator.proxy.masking.responses import ResponseMasker
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.requests import check_trailers
from coordinator.proxy.supervisor.throttle import Room, Throttle
from coordinator.proxy.supervisor.uploads import Upload, malformed
from coordinator.tasks import background

SWITCHING_PROTOCOLS = 101
LARGE_DOWNLOAD_WINDOW = 4 * 1024 * 1024
"""With a smaller window, a distant HTTP/2 server would mostly be waiting."""


class Forwarding:
    def __init__(
        self,
        upload: Upload,
        upstream: Exchange,
        masker: ResponseMasker,
        attempt: Attempt,
        limits: tuple[Throttle, Room],
    ) -> None:
        self._upload, self._agent, self._upstream = upload, upload.agent, upstream
        self._masker, self._attempt = masker, attempt
        self._throttle, self._room = limits

    async def run(self, request: Request) -> Response:
        """Return the upstream's last head, once all of its response has been passed on.

        Raise `ProxyError` if the upstream fails, or if a part of either message may not pass.
        """
        self._upstream.start(request)
        try:
            data = self._upload.take()
            if self._agent.trailers is not None:
                await self._send(request, data)
                return await self._download(request)
            async with background(self._send_all(request, data)):
                return await self._download(request)
        except NotProcessed:
            if isinstance(self._agent, Http2Stream):
                raise  # which tells the agent that it may send the request again
            raise _failed() from None

    async def _send_all(self, request: Request, data: bytes) -> None:
        """Stop reading at the request's end: an agent may shut down its side, and still wait."""
        while await self._send(request, data) and self._agent.trailers is None:
            await self._upload.wait()
            data = self._upload.take()

    async def _send(self, request: Request, data: bytes) -> bool:
        if trailers := self._agent.trailers:
            in_http2 = isinstance(self._upstream, Http2Stream)
            check_trailers(trailers, can_be_sent=in_http2 or request.length() is None)
        self._attempt.bytes_sent += len(data)
        try:
            await self._upstream.send(data, trailers)
        except NotProcessed:
            raise
        except Malformed as error:
            raise malformed(error) from None
        except OSError:
            return False  # the upstream may have answered early, and that answer is still passed on
        return True

    async def _download(self, request: Request) -> Response:
        agent, upstream, masker, attempt = self._agent, self._upstream, self._masker, self._attempt
        head = await self._final_head(request)
        attempt.status = head.status
        if head.status == SWITCHING_PROTOCOLS:
            return head
        agent.start(masker.head(head))
        narrow = upstream if isinstance(upstream, Http2Stream) else None
        must_wait = False
        while True:
            # What has arrived together is passed on together, and nothing waits for more.
            try:
                if must_wait:
                    await upstream.wait()
                data, must_wait = upstream.take(), True
            except OSError:
                why = "the upstream's body is malformed or cut short"
                raise ProxyError("upstream_failed", why) from None
            trailers = upstream.trailers
            data, has_more = masker.body(data, trailers is not None)
            while has_more:
                attempt.bytes_received += len(data)
                await agent.send(data)
                await self._throttle.wait_turn()
                data, has_more = masker.body(b"", trailers is not None)
            attempt.bytes_received += len(data)
            await agent.send(data, trailers and masker.fields(trailers))
            if trailers is not None:
                return head
            if narrow and attempt.bytes_received >= STREAM_WINDOW:
                if self._room.take_if_plenty(LARGE_DOWNLOAD_WINDOW):
                    narrow.widen(LARGE_DOWNLOAD_WINDOW)
                narrow = None

    async def _final_head(self, request: Request) -> Response:
        """Pass on interim responses. Return the final one's head, or that of a switch."""
        while True:
            try:
                head = await self._upstream.response()
            except NotProcessed:
                raise
            except OSError:
                raise _failed() from None
            if head.status >= 200:
                return head
            interim = self._masker.head(head)
            if switching := head.status == SWITCHING_PROTOCOLS:
                if b"upgrade" not in request.named or self._agent.trailers is None:
                    raise _failed()
                interim = Response(head.status, interim.headers + WEBSOCKET, interim.reason)
            self._agent.start(interim)
            await self._agent.send()
            if switching:
                return head
            await self._throttle.wait_turn()


def _failed() -> ProxyError:
    return ProxyError("upstream_failed", "the upstream did not answer; it may have got the request")
