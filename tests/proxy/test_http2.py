"""HTTP/2 on each side, with frames that the test writes and reads one at a time."""

import asyncio
import gzip
import ssl
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy.http.http2 import Http2, Http2Stream
from coordinator.proxy.http.messages import Malformed, Response
from coordinator.proxy.masking.masker import SentSecrets
from coordinator.proxy.masking.messages import MessageMasker
from coordinator.proxy.masking.responses import ResponseMasker
from tests.proxy.conftest import MASKED, NAME, PLACEHOLDER, SECRET, response
from tests.proxy.test_masking import RAW, in_pieces, masker_of

FULL = {"protocol": "rest", "access": "full"}
BEARER = "authorization", f"Bearer {PLACEHOLDER}"


class Peer:
    def __init__(self, reader, writer, client):
        self.reader, self.writer, self.unread = reader, writer, []
        lenient = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.h2 = H2Connection(H2Configuration(client, **lenient))
        self.h2.initiate_connection()

    def request(self, method, path, *headers, end=True):
        number = self.h2.get_next_available_stream_id()
        first = {":method": method, ":scheme": "https", ":authority": self.authority, ":path": path}
        self.h2.send_headers(number, [*first.items(), *headers], end_stream=end)
        return number

    def flush(self):
        self.writer.write(self.h2.data_to_send())

    async def next(self, *kinds):
        while True:
            self.flush()
            while self.unread:
                if isinstance(event := self.unread.pop(0), kinds):
                    return event
            data = await self.reader.read(65536)
            assert data, "the connection has ended"
            self.unread = self.h2.receive_data(data)

    async def response(self):
        headers, body = dict((await self.next(events.ResponseReceived)).headers), b""
        while isinstance(
            event := await self.next(events.DataReceived, events.StreamEnded), events.DataReceived
        ):
            body += event.data
            self.h2.acknowledge_received_data(len(event.data), event.stream_id)
        return int(headers[b":status"]), body


async def agent_of(proxy, port):
    reader, writer = await proxy.tunnel(port)
    trust = ssl.create_default_context(cafile=proxy.bundle)
    trust.set_alpn_protocols(["h2"])
    await writer.start_tls(trust, server_hostname=NAME)
    agent = Peer(reader, writer, client=True)
    agent.authority = f"{NAME}:{port}"
    return agent


@pytest.fixture
async def both(proxy):
    """Give an agent, and a queue of the connections that an HTTP/2 upstream has accepted."""
    accepted, port = asyncio.Queue(), free_port()
    await proxy.start(ports=[port], **FULL)
    proxy.provide(endpoints=[{"host": NAME, "port": port}])
    proxy.upstream_tls.set_alpn_protocols(["h2"])

    def accept(reader, writer):
        proxy._exits.callback(writer.transport.abort)
        accepted.put_nowait(Peer(reader, writer, client=False))

    server = await asyncio.start_server(accept, HOST, port, ssl=proxy.upstream_tls)
    yield await agent_of(proxy, port), accepted
    server.close()


def message(data, compressed=False):
    return bytes([compressed]) + len(data).to_bytes(4) + data


async def test_each_stream_is_judged_and_is_carried_on_in_http_1(proxy):
    await proxy.start(protocol="rest", access="read-write")
    agent, proxy.answer = await agent_of(proxy, proxy.tls_port), response(bytes(300_000) + RAW)
    agent.request("DELETE", "/a", BEARER)
    assert (await agent.response())[0] == 403
    number = agent.request("POST", "/a", BEARER, ("cookie", "a=1"), ("cookie", "b=2"), end=False)
    agent.h2.send_data(number, b"body")
    agent.h2.send_headers(number, [("sum", "1")], end_stream=True)
    assert await agent.response() == (200, bytes(300_000) + MASKED)
    [seen] = proxy.seen
    assert (seen.body, seen.trailers, seen.headers[b"cookie"]) == (
        b"body",
        {b"sum": b"1"},
        b"a=1; b=2",
    )
    assert seen.headers[b"authorization"] == f"Bearer {SECRET}".encode()
    agent.authority = "other.test"
    agent.request("GET", "/")
    assert b"request_authority_mismatch" in (await agent.response())[1]


@pytest.mark.parametrize(
    "asked",
    [
        ("GET /b HTTP/1.1\r\n\r\nGET", "/"),
        ("GET", "/a HTTP/1.1 "),
        ("GET", "/", ("a", "b\r\n\r\nDELETE / HTTP/1.1")),
        ("GET", "/", ("a:b", "c")),
        ("POST", "/", ("transfer-encoding", "chunked")),
        ("POST", "/", ("content-length", "5")),
    ],
    ids=range(6),
)
async def test_nothing_is_smuggled_into_http_1(proxy, asked):
    await proxy.start(**FULL)
    agent = await agent_of(proxy, proxy.tls_port)
    agent.request(*asked)
    agent.flush()
    while (data := await agent.reader.read(65536)) and not any(
        isinstance(event, events.ResponseReceived) for event in agent.h2.receive_data(data)
    ):
        pass
    assert (proxy.seen, proxy.decisions[-1]["status_code"]) == ([], "malformed_request")


async def test_messages_pass_both_ways_at_once_and_none_is_held_back(both):
    agent, accepted = both
    number = agent.request(
        "POST",
        "/Chat/Talk",
        BEARER,
        ("te", "trailers"),
        ("grpc-accept-encoding", "gzip"),
        end=False,
    )
    agent.flush()
    upstream = await accepted.get()
    headers = dict((await upstream.next(events.RequestReceived)).headers)
    assert (headers[b"te"], b"grpc-accept-encoding" in headers) == (b"trailers", False)
    upstream.h2.send_headers(1, [(":status", "200"), ("content-type", "application/grpc")])
    for sent, received in ((b"yes", b"yes"), (RAW, MASKED)):  # the first ends as the secret begins
        agent.h2.send_data(number, message(sent))
        agent.flush()
        upstream.h2.send_data(1, (await upstream.next(events.DataReceived)).data)
        upstream.flush()
        assert (await agent.next(events.DataReceived)).data == message(received)
    upstream.h2.send_headers(1, [("grpc-message", RAW)], end_stream=True)
    upstream.flush()
    assert (await agent.next(events.TrailersReceived)).headers == [(b"grpc-message", MASKED)]

    agent.request("POST", "/Chat/Talk")
    agent.flush()
    await upstream.next(events.RequestReceived)
    upstream.h2.send_headers(3, [(":status", "200"), ("content-type", "application/grpc")])
    upstream.h2.send_data(3, message(b"zipped", compressed=True))
    upstream.flush()
    assert b"response_withheld" in (await agent.response())[1]


async def test_a_goaway_spares_the_streams_under_way_and_the_rest_may_be_sent_again(both):
    agent, accepted = both
    first, second, third = (agent.request("GET", f"/{n}") for n in range(3))
    agent.flush()
    upstream = await accepted.get()
    for _ in range(3):
        await upstream.next(events.RequestReceived)
    agent.h2.reset_stream(second)
    agent.flush()
    assert (await upstream.next(events.StreamReset)).stream_id == second
    upstream.writer.write(b"\0\0\x08\x07\0" + bytes(4) + first.to_bytes(4) + bytes(4))
    refused = await agent.next(events.StreamReset)
    assert (refused.stream_id, refused.error_code) == (third, ErrorCodes.REFUSED_STREAM)
    upstream.h2.send_headers(first, [(":status", "204")], end_stream=True)
    upstream.flush()
    assert await agent.response() == (204, b"")
    agent.request("GET", "/again")
    agent.flush()
    assert (await (await accepted.get()).next(events.RequestReceived)).stream_id == 1


@pytest.mark.parametrize("cuts", [[], [1, 3], [6, 9, 20], range(60)])
def test_messages_are_masked_wherever_they_are_split(cuts):
    masker, sent = MessageMasker(masker_of()), message(RAW) + message(b"") + message(b"sk-")
    assert b"".join(map(masker.feed, in_pieces(sent, cuts))) == sent.replace(RAW, MASKED)


@pytest.mark.parametrize("split", range(1, len(RAW)))
def test_a_message_that_ends_inside_a_secret_shows_at_most_four_bytes_of_it(split):
    masker = MessageMasker(masker_of())
    shown = masker.feed(message(RAW[:split])) + masker.feed(RAW[split:], final=True)
    assert shown[5:] == (RAW[:split] + MASKED[split:] if split <= 4 else MASKED)


@pytest.mark.parametrize(
    "how",
    [
        "Content-Type: application/grpc-web-text",
        "Content-Type: application/grpc\r\nContent-Encoding: gzip",
    ],
)
async def test_compressed_messages_inside_another_encoding_are_withheld(proxy, how):
    await proxy.start()
    proxy.answer = response(gzip.compress(b"any"), how, "Grpc-Encoding: gzip")
    assert "response_withheld" in (await proxy.call("GET /", ": ".join(BEARER))).refusal


async def test_one_turn_unpacks_at_most_one_block_of_headers():
    client, turns, opened = Peer(None, None, client=True), [], []
    client.authority = NAME
    for _ in range(50):
        client.h2.reset_stream(client.request("GET", "/", *[("a", "b" * 3900)] * 15))
    transport = SimpleNamespace(write=len, drain=AsyncMock(), receive=AsyncMock(return_value=b""))

    async def pace(cost):
        turns.append((len(opened), cost))

    async def on_request(*request):
        opened.append(request)

    await Http2(transport, client=False).run(pace, on_request, client.h2.data_to_send())
    assert {count for count, _ in turns} >= set(range(1, 51))
    assert sum(cost for _, cost in turns) > 50 * 7


async def test_a_refused_stream_keeps_none_of_its_body(proxy, monkeypatch):
    streams, start = [], Http2Stream.start
    monkeypatch.setattr(Http2Stream, "start", lambda s, head: (streams.append(s), start(s, head)))
    await proxy.start(protocol="rest", access="read-only")
    agent = await agent_of(proxy, proxy.tls_port)
    agent.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})  # so the refusal cannot end
    agent.h2.send_data(number := agent.request("POST", "/", end=False), bytes(16_000))
    await agent.next(events.ResponseReceived)
    agent.h2.send_data(number, bytes(16_000))
    agent.h2.ping(bytes(8))
    await agent.next(events.PingAckReceived)
    assert [stream.inbox.data for stream in streams] == [b""]


def frame(kind, payload, flags=0, number=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + number.to_bytes(4) + payload


async def served(data):
    transport = SimpleNamespace(write=len, drain=AsyncMock(), receive=AsyncMock(return_value=b""))
    server = Http2(transport, client=False)
    await server.run(AsyncMock(), AsyncMock(), Peer(None, None, True).h2.data_to_send() + data)
    return server.h2


async def test_a_peers_settings_cannot_make_a_connection_large():
    codes = [SettingCodes.HEADER_TABLE_SIZE, *range(100, 2000)]
    h2 = await served(frame(4, b"".join(code.to_bytes(2) + b"\xff" * 4 for code in codes)))
    assert (len(h2.remote_settings) < 10, h2.encoder.header_table_size) == (True, 4096)
    assert b"\\" * 1000 in h2.encoder.encode([("a", "\\" * 1000)])


@pytest.mark.parametrize(
    "data",
    [
        (2**24 - 1).to_bytes(3) + bytes(6),
        frame(1, bytes(16_000), number=1) + frame(9, bytes(16_000), number=1) * 4,
        frame(1, b"\x20" * 3 + b"\x82\x87\x84\x01\x01a", flags=5, number=1),
    ],
    ids=["a long frame", "a long block of headers", "many changes of the table's size"],
)
async def test_what_would_be_costly_to_read_is_refused_first(data):
    await served(frame(1, b"\x20" * 2 + b"\x82\x87\x84\x01\x01a", flags=5, number=1))
    with pytest.raises(Malformed):
        await served(data)


def test_a_large_read_is_masked_a_piece_at_a_time():
    masker = ResponseMasker(SentSecrets(), NAME, b"POST")
    masker.head(Response(200, [(b"content-type", b"application/grpc")]))
    pieces = [masker.body(bytes(100_000), True)]
    while pieces[-1][1]:
        pieces.append(masker.body(b"", True))
    assert [len(data) for data, _ in pieces] == [32_768] * 3 + [1696]
