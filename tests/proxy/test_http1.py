"""The HTTP/1.1 parser, next to h11."""

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.http.messages import Malformed
from tests.proxy.conftest import BEARER, chunk, response
from tests.proxy.test_masking import in_pieces

POST = b"POST /a HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
VALID = (
    b"GET /?a=b HTTP/1.1\r\nHost: a\r\nEmpty:\r\nSpaced: \t x y \t\r\n\r\n",
    b"LIST /v1 HTTP/1.1\nHost: a\n\n",
    POST + b"Content-Length: 5\r\n\r\nhello",
    CHUNKED + chunk(b"one\r\n0\r\n") + b"2;x=y\r\nab\r\n0\r\n\r\n",
    CHUNKED + b"0\r\nSum: 1\r\n\r\n",
)


class Scripted:
    def __init__(self, pieces):
        self.pieces = list(pieces)

    async def receive(self):
        return self.pieces.pop(0) if self.pieces else b""


def ours(pieces):
    async def read():
        peer, found = Http1(Scripted(pieces)), []
        while head := await peer.request():
            body = peer.take()
            while peer.trailers is None:
                await peer.wait()
                body += peer.take()
            found.append((head.method, head.target, head.headers, body, peer.trailers))
        return found

    with pytest.raises(StopIteration) as finished:
        read().send(None)
    return finished.value.value


def theirs(data):
    found = []
    while data.strip():
        peer, body = h11.Connection(h11.SERVER), b""
        peer.receive_data(data.removeprefix(b"\r\n"))
        head = peer.next_event()
        while isinstance(event := peer.next_event(), h11.Data):
            body += event.data
        found.append(
            (head.method, head.target, head.headers.raw_items(), body, event.headers.raw_items())
        )
        data = peer.trailing_data[0]
    return found


@given(st.lists(st.sampled_from(VALID), max_size=4), st.lists(st.integers(0, 400)))
def test_pipelined_requests_are_read_as_h11_reads_them_wherever_they_are_split(requests, cuts):
    data = b"".join(requests)
    assert ours(in_pieces(data, cuts)) == theirs(data)


@given(
    st.sampled_from(VALID), st.integers(0, 100), st.sampled_from(b"\r\n :;0a\t\0-"), st.booleans()
)
def test_a_changed_byte_is_refused_or_leaves_the_same_bodies_as_h11_finds(data, at, byte, inserted):
    at %= len(data)
    data = data[:at] + bytes([byte]) + data[at + (not inserted) :]
    try:
        found, expected = ours([data]), theirs(data)
    except (Malformed, h11.RemoteProtocolError):
        return
    assert [each[3] for each in found] == [each[3] for each in expected]


@pytest.mark.parametrize(
    "data",
    [
        POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\nx",
        POST + b"Content-Length: +1\r\n\r\nx",
        POST + b"Content-Length : 1\r\n\r\nx",
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"Folded: a\r\n b\r\n\r\n",
        POST + b"Bare: a\rContent-Length: 1\r\n\r\n",
        POST + b"A: b\r\n" * 256 + b"\r\n",
        POST + b"Content-Length: 2\r\n\r\nx",
        CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n",
        CHUNKED + b"1\nx\r\n0\r\n\r\n",
        CHUNKED + b"1;a\nb\r\nx\r\n0\r\n\r\n",
        CHUNKED + b"0x1\r\nx\r\n0\r\n\r\n",
        CHUNKED + b"1\r\nxy\r\n0\r\n\r\n",
        CHUNKED + b"1" * 17 + b"\r\n",
        b"GET /a b HTTP/1.1\r\n\r\n",
    ],
    ids=range(16),
)
def test_what_parsers_disagree_about_is_refused(data):
    with pytest.raises(Malformed):
        ours([data])


async def test_an_upstream_connection_is_used_again_only_if_it_is_clean(proxy):
    await proxy.start()
    for answer in (response(b"a"), response(b"b") + response(b"unasked"), response(b"c")):
        proxy.answer = answer
        assert (await proxy.call("GET /", BEARER)).body in answer.partition(b"\r\n\r\n")[2][:1]
    proxy.seen[-1].writer.transport.abort()
    await proxy.seen[-1].writer.wait_closed()
    proxy.answer = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"
    assert [(await proxy.call("HEAD /")).head.status_code for _ in "12"] == [200, 200]
    writers = [request.writer for request in proxy.seen]
    assert [*map(writers.index, writers)] == [0, 0, 2, 3, 3]


async def test_a_record_has_the_status_the_sizes_and_the_provider(proxy):
    await proxy.start()
    proxy.answer = response(b"12345", status="201 Created")
    await proxy.call("PUT /a", BEARER, "Content-Length: 3", body=b"abc")
    [record] = proxy.decisions
    assert (record["http_response"], record["unmapped"]["providers"]) == ({"code": 201}, ["one"])
    assert record["traffic"] == {"bytes_out": 3, "bytes_in": 5}


async def test_a_long_request_is_recorded_when_it_begins_and_when_it_ends(proxy):
    await proxy.start()
    proxy.answer = response(b"ab")[:-1]
    answer = await (await proxy.send("GET /slow")).start()
    [began] = proxy.log.take(float("inf")).splitlines()
    proxy.seen[0].writer.write(b"b")
    await answer.read()
    [ended] = proxy.decisions
    assert (b"traffic" in began, ended["traffic"]["bytes_in"]) == (False, 2)
    assert f'"uid":"{ended["metadata"]["correlation_uid"]}"'.encode() in began


@pytest.mark.parametrize(("other", "status"), [(2, 200), (3, 502)])
async def test_a_response_may_repeat_its_length_but_not_give_two(proxy, other, status):
    await proxy.start()
    proxy.answer = response(b"ab", f"Content-Length: {other}")
    assert (await proxy.call("GET /")).head.status_code == status
