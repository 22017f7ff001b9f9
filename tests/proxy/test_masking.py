"""No response shows the agent a secret that the proxy sent for it."""

import asyncio
import base64
import gzip
import html
import json
import re
import zlib
from itertools import pairwise
from urllib.parse import quote, quote_plus

import h11
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from coordinator.proxy.masking.encodings import PIECE_BYTES, Decompressor
from coordinator.proxy.masking.masker import Masker, SentSecrets
from coordinator.proxy.masking.websocket import FrameMasker
from tests.proxy.conftest import BEARER, MASKED, NAME, PLACEHOLDER, SECRET, chunk, response

RAW = SECRET.encode()
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
UPGRADE = "Connection: Upgrade", "Upgrade: websocket"
SWITCHED = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
ENCODERS = (
    str,
    quote,
    quote_plus,
    html.escape,
    lambda text: quote(quote(text, safe="")),
    lambda text: re.sub("%..", lambda m: m[0].lower(), quote(text, safe="")),
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("+", "\\u002B"),
    lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    lambda text: json.dumps(text.encode().decode("latin-1"))[1:-1],
    lambda text: re.sub(r"[^A-Za-z0-9]", lambda m: f"&#x{ord(m[0]):x};", text),
)


def masker_of(secret=SECRET):
    secrets = SentSecrets()
    secrets.add(NAME, "TOKEN", secret)
    return Masker(secrets, NAME)


def in_pieces(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


@example("000%00", ENCODERS[4], [])
@given(
    st.text("abX0259-/+=%&\\\"<' é", min_size=6, max_size=30),
    st.sampled_from(ENCODERS),
    st.lists(st.integers(0, 500)),
)
def test_a_secret_is_masked_however_it_is_escaped_and_wherever_it_is_split(secret, write, cuts):
    written, masker = write(secret).encode(), masker_of(secret)
    pieces = in_pieces(b"(" + written + b"\n(" + written + b"\n", cuts)
    masked = b"".join(map(masker.feed, pieces)) + masker.feed(b"", final=True)
    assert masked == b"(%b\n" % (b"*" * len(written)) * 2


def test_only_a_suffix_that_could_begin_a_secret_is_held_back():
    masker = masker_of()
    assert masker.feed(b"data: sk-live\n\n") == b"data: sk-live\n\n"
    assert masker.feed(b"data: sk-live%2") == b"data: "
    assert masker.feed(b"0!") == b"sk-live%20!"
    assert masker.feed(RAW) == MASKED
    assert (masker.feed(b"sk-"), masker.feed(b"", final=True)) == (b"", b"sk-")


@pytest.mark.parametrize("before", [b"", b"a", b"ab"])
def test_a_secret_inside_base64_is_masked(before):
    masked = masker_of().mask(base64.b64encode(before + RAW + b"end"))
    assert masked.count(b"*") >= len(RAW) * 4 // 3 - 1


async def test_an_echo_is_masked_in_every_part_of_a_response(proxy):
    await proxy.start()
    proxy.answer = (
        b"HTTP/1.1 103 %b\r\nLink: %b\r\n\r\n" % (RAW, RAW)
        + b"HTTP/1.1 401 bad %b\r\nTransfer-Encoding: chunked\r\nSeen: Bearer %b\r\n" % (RAW, RAW)
        + b"X-%b: 1\r\n\r\n" % quote(SECRET, safe="").encode()
        + chunk(b"got " + RAW[:5])
        + chunk(RAW[5:])
        + b"0\r\nAgain: %b\r\n\r\n" % RAW
    )
    answer = await (await proxy.send("GET /", BEARER)).start()
    assert (answer.head.reason, answer.headers[b"link"]) == (MASKED, MASKED)
    await (await answer.start()).read()
    assert (answer.head.reason, answer.headers[b"seen"]) == (b"bad " + MASKED, b"Bearer " + MASKED)
    assert b"x-******" + MASKED in answer.headers
    assert (answer.body, answer.trailers) == (b"got " + MASKED, {b"again": MASKED})
    assert proxy.seen[0].headers[b"authorization"] == b"Bearer " + RAW


async def test_a_secret_in_the_path_or_inside_basic_is_masked(proxy):
    async def not_found(request):
        echo = request.head.target + b" " + request.headers.get(b"authorization", b"")
        return response(echo, status="404 Not Found")

    await proxy.start()
    proxy.answer = not_found
    proxy.provide(placeholder_in={"path": True})
    assert (await proxy.call(f"GET /bot{PLACEHOLDER}/x")).body == b"/bot******%b/x " % MASKED
    for user in ("", "a", "ab"):
        pair = base64.b64encode(f"{user}:{PLACEHOLDER}".encode()).decode()
        echoed = (await proxy.call("GET /", f"Authorization: Basic {pair}")).body
        sent = proxy.seen[-1].headers[b"authorization"]
        assert base64.b64decode(sent[6:]) == f"{user}:{SECRET}".encode()
        clear = len(b"/ Basic ") + (len(user) + 1) * 4 // 3
        assert set(echoed[clear:]) <= set(b"*=")


async def test_a_later_request_with_no_placeholder_is_masked_too(proxy):
    await proxy.start()
    await proxy.call("POST /log", BEARER)
    proxy.answer = response(gzip.compress(RAW), "Content-Encoding: gzip")
    assert (await proxy.call("GET /log", tls=True)).body == MASKED


@pytest.mark.parametrize(
    ("coding", "window"), [("identity", None), ("gzip", 31), ("deflate", 15), ("deflate", -15)]
)
async def test_each_event_of_a_stream_arrives_masked_before_the_next_is_sent(proxy, coding, window):
    events, compressor = asyncio.Queue(), window and zlib.compressobj(wbits=window)

    async def stream(request):
        request.writer.write(STREAM + f"Content-Encoding: {coding}\r\n\r\n".encode())
        while event := await events.get():
            if compressor:
                event = compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH)
            request.writer.write(chunk(event))
        return (chunk(compressor.flush()) if compressor else b"") + chunk(b"")

    await proxy.start()
    proxy.answer = stream
    answer = await (await proxy.send("GET /", BEARER, "Accept-Encoding: br, gzip, zstd")).start()
    expected = b""
    for sent, received in ((b"one\n\n", b"one\n\n"), (b"2 " + RAW[:9], b"2 "), (RAW[9:], MASKED)):
        events.put_nowait(sent)
        expected += received
        assert (await answer.read(len(expected))).body == expected
    events.put_nowait(None)
    assert (await answer.read()).body == expected
    assert answer.headers.get(b"content-encoding", b"identity") == b"identity"
    assert proxy.seen[0].headers[b"accept-encoding"] == b"gzip"


@pytest.mark.parametrize(
    "answer",
    [
        response(RAW, "Content-Encoding: br"),
        response(RAW, "Content-Encoding: zstd"),
        response(gzip.compress(gzip.compress(RAW)), *["Content-Encoding: gzip"] * 2),
        response(b"\x1fnot gzip", "Content-Encoding: gzip"),
        response(RAW[:5], "Content-Range: bytes 0-4/25", status="206 Partial Content"),
        response(RAW[:5], "Content-Type: multipart/byteranges", status="206 Partial Content"),
    ],
    ids=["br", "zstd", "gzip twice", "damaged", "a range by another header", "several ranges"],
)
async def test_what_cannot_be_searched_is_withheld_only_once_a_secret_was_sent(proxy, answer):
    await proxy.start()
    proxy.answer = answer
    assert answer.endswith((await proxy.call("GET /", "Accept-Encoding: br")).body)
    assert (await proxy.call("GET /", BEARER, "Accept-Encoding: br")).refusal[:21] == (
        "502 response_withheld"
    )
    assert [request.headers[b"accept-encoding"] for request in proxy.seen] == [b"br", b"identity"]
    assert proxy.decisions[-1]["status_code"] == "response_withheld"


def test_a_compression_bomb_is_read_in_bounded_pieces():
    bomb, decompressor = gzip.compress(bytes(20_000_000)) * 2, Decompressor()
    decompressor.add(bomb)
    sizes = [len(piece) for piece in iter(decompressor.take, None)]
    decompressor.finish()
    assert (max(sizes), sum(sizes)) == (PIECE_BYTES, 40_000_000)


async def test_ranges_cannot_cut_a_secret_into_readable_pieces(proxy):
    stored = b"a" * 500 + RAW + b"z" * 500
    masked, size = stored.replace(RAW, MASKED), len(stored)

    async def part(request):
        first, last = request.headers[b"range"][6:].split(b"-")
        start = int(first) if first else max(0, size - int(last))
        end = min(int(last), size - 1) if first and last else size - 1
        return response(
            stored[start : end + 1], f"Content-Range: bytes {start}-{end}/{size}"
        ).replace(b"200", b"206", 1)

    await proxy.start()
    proxy.answer = part
    for asked, start, end in (
        *((f"{at}-{at}", at, at) for at in (0, 499, 500, 512, 524, 525)),
        *(("490-510", 490, 510), ("510-", 510, size - 1), ("-510", size - 510, size - 1)),
        *(("0-9999", 0, size - 1), ("-9999", 0, size - 1)),
    ):
        answer = await proxy.call("GET /", BEARER, f"Range: bytes={asked}")
        assert answer.body == masked[start : end + 1]
        assert answer.headers[b"content-range"] == b"bytes %d-%d/%d" % (start, end, size)
    assert (await proxy.call("GET /", f"Range: bytes={size}-")).head.status_code == 416
    assert (
        "only one valid byte range" in (await proxy.call("GET /", "Range: bytes=0-1,5-6")).refusal
    )


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_stream_that_began_before_the_secret_was_sent_is_masked_or_cut(proxy, compressed):
    await proxy.start()
    proxy.answer = STREAM + (b"Content-Encoding: gzip\r\n\r\n" if compressed else b"\r\n")
    following = await (await proxy.send("GET /log")).start()
    proxy.answer = response()
    await proxy.call("GET /", BEARER)
    proxy.seen[0].writer.write(chunk(gzip.compress(RAW) if compressed else RAW) + chunk(b""))
    if compressed:
        with pytest.raises((h11.RemoteProtocolError, ConnectionError)):
            await following.read()
        assert (following.body, proxy.decisions[-1]["status_code"]) == (b"", "response_withheld")
    else:
        assert (await following.read()).body == MASKED


def frame(first, payload):
    length = bytes([len(payload)]) if len(payload) < 126 else b"\x7e" + len(payload).to_bytes(2)
    return bytes([first]) + length + payload


def messages(data):
    """Return each complete message as its opcode and payload."""
    found, opcode, payload = [], 0, b""
    while data:
        start, length = (4, int.from_bytes(data[2:4])) if data[1] == 126 else (2, data[1])
        first, body, data = data[0], data[start : start + length], data[start + length :]
        if first & 0x08:
            found.append((first & 0x0F, body))
            continue
        assert bool(opcode) != bool(first & 0x0F), "only a message's first frame has an opcode"
        opcode, payload = opcode | first & 0x0F, payload + body
        if first & 0x80:
            found.append((opcode, payload))
            opcode, payload = 0, b""
    return found


@given(st.lists(st.integers(0, 500)))
def test_websocket_messages_are_masked_across_fragments_and_reads(cuts):
    sent = frame(0x01, b"x" * 200 + RAW[:7]) + frame(0x89, RAW) + frame(0x80, RAW[7:] + b"sk")
    masker, received = FrameMasker(masker_of()), b""
    for piece in in_pieces(sent + frame(0x82, b""), cuts):
        masker.add(piece)
        received += b"".join(iter(masker.take, None))
    assert messages(received) == [(9, MASKED), (1, b"x" * 200 + MASKED + b"sk"), (2, b"")]


async def test_a_websocket_is_not_compressed_and_is_masked(proxy):
    await proxy.start()
    proxy.answer = SWITCHED
    offer = "Sec-WebSocket-Extensions: permessage-deflate"
    socket = await (await proxy.send("GET /", BEARER, *UPGRADE, offer)).start()
    [request] = proxy.seen
    assert (socket.head.status_code, b"sec-websocket-extensions" in request.headers) == (101, False)
    request.writer.write(frame(0x81, RAW))
    assert await socket.reader.readexactly(2 + len(RAW)) == frame(0x81, MASKED)
    request.writer.write(frame(0xC1, zlib.compress(RAW)))
    assert await socket.reader.read() == b""


async def test_a_websocket_that_began_before_the_secret_was_sent_is_cut(proxy):
    await proxy.start()
    proxy.answer = SWITCHED
    socket = await (await proxy.send("GET /", *UPGRADE)).start()
    proxy.answer = response()
    await proxy.call("GET /", BEARER)
    proxy.seen[0].writer.write(frame(0x81, RAW))
    assert await socket.reader.read() == b""
