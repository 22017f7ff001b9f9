"""Relay a connection that is not HTTP, or has switched to WebSocket."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.masking.websocket import frame_of
from coordinator.proxy.supervisor.decision_log import Attempt
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire.streams import Stream, both

MAX_MESSAGE_BYTES = 1024 * 1024
CLOSE_FRAME = 0x88

Inspect = Callable[[bytes, bool], Awaitable[bytes]]
"""Is given a message and whether it is text. It returns what to send, or raises `ProxyError`."""


class Side(NamedTuple):
    stream: Stream
    received: bytes
    """What it has sent that is not passed on yet."""


class Relay:
    def __init__(self, agent: Side, upstream: Side, attempt: Attempt, throttle: Throttle) -> None:
        self._agent, self._upstream = agent, upstream
        self._attempt, self._throttle = attempt, throttle

    async def run(
        self,
        mask: Callable[[bytes], Iterable[bytes]] = lambda data: [data],
        inspect: Inspect | None = None,
    ) -> None:
        """With `inspect`, both sides speak WebSocket, and `mask` must give whole frames."""
        await both(self._upload(inspect), self._download(mask))

    async def _download(self, mask: Callable[[bytes], Iterable[bytes]]) -> None:
        (source, data), sink = self._upstream, self._agent.stream
        while data := data or await source.receive():
            for number, piece in enumerate(mask(data)):
                if number:
                    await self._throttle.wait_turn()
                self._attempt.bytes_received += len(piece)
                await sink.send(piece)
            data = b""
        sink.write_eof()
        await sink.drain()

    async def _upload(self, inspect: Inspect | None) -> None:
        (source, data), sink = self._agent, self._upstream.stream
        messages = inspect and _Messages(inspect, self._send, self._throttle)
        try:
            while data := data or await source.receive():
                await (messages.feed(data) if messages else self._send(data))
                data = b""
        except ProxyError as error:
            reason = CloseReason.POLICY_VIOLATION.to_bytes(2) + error.code.encode()
            with suppress(OSError):
                await source.send(frame_of(CLOSE_FRAME, reason))
            raise
        sink.write_eof()
        await sink.drain()

    async def _send(self, data: bytes) -> None:
        self._attempt.bytes_sent += len(data)
        await self._upstream.stream.send(data)


class _Messages:
    """Gather each of the agent's messages, and send what `inspect` makes of it as one frame."""

    def __init__(
        self, inspect: Inspect, send: Callable[[bytes], Awaitable[None]], throttle: Throttle
    ) -> None:
        self._inspect, self._send, self._throttle = inspect, send, throttle
        self._reader, self._writer = FrameProtocol(False, []), FrameProtocol(True, [])
        self._message = bytearray()

    async def feed(self, data: bytes) -> None:
        self._reader.receive_bytes(data)
        try:
            for frame in self._reader.received_frames():
                await self._throttle.wait_turn()
                if passed := await self._passed_on(
                    frame.opcode, frame.payload, frame.message_finished
                ):
                    await self._send(bytes(passed))
        except ParseFailed:
            raise ProxyError("malformed_request", "a WebSocket frame is malformed") from None

    async def _passed_on(
        self, opcode: Opcode, payload: bytes | str | tuple[int, str], is_last: bool
    ) -> bytearray | bytes | None:
        if isinstance(payload, tuple):
            code, reason = payload
            return self._writer.close(code, reason or None)
        data = payload.encode() if isinstance(payload, str) else payload
        if opcode in (Opcode.PING, Opcode.PONG):
            return (self._writer.ping if opcode is Opcode.PING else self._writer.pong)(data)
        self._message += data
        if len(self._message) > MAX_MESSAGE_BYTES:
            why = f"a WebSocket message of over {MAX_MESSAGE_BYTES} bytes cannot be inspected"
            raise ProxyError("policy_denied", why)
        if not is_last:
            return None
        message, self._message = bytes(self._message), bytearray()
        if opcode is Opcode.BINARY:
            return self._writer.send_data(await self._inspect(message, False))
        return self._writer.send_data((await self._inspect(message, True)).decode(errors="replace"))
