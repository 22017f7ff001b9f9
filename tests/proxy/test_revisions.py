"""A revision cuts only what the new terms do not allow."""

import asyncio

import pytest
import yaml
from h2 import events
from websockets import ConnectionClosed

from coordinator import Fenced
from coordinator.proxy.policy.rules import Policy
from tests.proxy import test_http2
from tests.proxy.conftest import BEARER, NAME, chunk, terms
from tests.proxy.test_policy import document
from tests.proxy.test_websocket import REDACTOR, UPGRADE, echoing

both = test_http2.both
READ = {"protocol": "rest", "access": "read-only"}
ONLY_A = {"protocol": "rest", "rules": [{"allow": {"method": "GET", "path": "/a"}}]}


async def revise(proxy, *endpoints, **changes):
    at = {"host": NAME, "ports": [proxy.port, proxy.tls_port]}
    policy = Policy(document(*(at | each for each in endpoints)).encode(), "policy", False)
    await proxy.context.revise(terms(**changes), policy)


def announce_revision(proxy):
    """Make `check` fail until `auth_epoch` rises, and return a queue with an item for each call."""
    checks = asyncio.Queue()

    def unacknowledged():
        checks.put_nowait(None)
        if not proxy.session.terms.revision.auth_epoch:
            raise Fenced("not acknowledged")

    proxy.context.gate._check = unacknowledged
    return checks


async def download(proxy, target, *headers):
    async def endless(request):
        request.writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk(b"1"))

    proxy.answer = endless
    answer = await (await (await proxy.send(f"GET {target}", *headers)).start()).read(1)
    return answer, proxy.seen[-1].writer


async def goes_on(reader, upstream):
    upstream.write(chunk(b"more"))
    try:
        return bool(await getattr(reader, "reader", reader).read(100))
    except ConnectionError:
        return False


@pytest.mark.parametrize(
    ("endpoints", "changes", "survivors"),
    [
        ([READ, READ | {"host": "other.test"}], {}, "abs"),
        ([ONLY_A], {}, "as"),
        ([READ | {"host": "other.test"}], {}, ""),
        ([READ | {"allowed_ips": ["10.0.0.0/8"]}], {}, ""),
        ([READ], {"auth_epoch": 1}, "ab"),
        ([READ], {"provider_revision": 1}, "ab"),
        ([READ], {"labels": {"team": "a", "more": "x"}}, "abs"),
        ([READ], {"labels": {"team": "b"}}, "ab"),
        ([READ | {"credential_binding": {"provider": "another"}}], {}, "ab"),
    ],
)
async def test_only_what_is_no_longer_allowed_is_cut(proxy, endpoints, changes, survivors):
    await proxy.start(**READ)
    proxy.labels = {"team": "a"}
    proxy.provide(labels=proxy.labels)
    streams = {
        "a": await download(proxy, "/a"),
        "b": await download(proxy, "/b"),
        "s": await download(proxy, "/a", BEARER),
    }
    await revise(proxy, *endpoints, **{"labels": proxy.labels} | changes)
    assert "".join([name for name, each in streams.items() if await goes_on(*each)]) == survivors
    cuts = [each for each in proxy.decisions if "a revision cut it" in each.get("message", "")]
    assert len(cuts) == 3 - len(survivors)


@pytest.mark.parametrize(
    ("endpoint", "survives"), [({"protocol": "tcp"}, True), ({}, False), (READ, False)]
)
async def test_a_relayed_tunnel_goes_on_only_if_it_would_be_relayed_again(
    proxy, endpoint, survives
):
    await proxy.start(protocol="tcp")
    reader, writer = await proxy.tunnel(proxy.port)
    writer.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    await revise(proxy, endpoint)
    assert await goes_on(reader, proxy.seen[0].writer) is survives


@pytest.mark.parametrize(("endpoint", "status"), [(READ, 200), (ONLY_A, 403)])
async def test_nothing_passes_until_the_revision_is_acknowledged(proxy, endpoint, status):
    await proxy.start(**READ)
    answer, upstream = await download(proxy, "/a")
    gate, checks = proxy.context.gate, announce_revision(proxy)
    upstream.write(chunk(b"2"))
    later = await proxy.send("GET /b")
    for _ in range(3):  # the chunk's write and its drain, and the new request
        await checks.get()
    assert (len(gate.holding), len(proxy.seen)) == (1, 1)
    await revise(proxy, endpoint, auth_epoch=1)
    assert ((await answer.read(2)).body, (await later.start()).head.status_code) == (b"12", status)


async def test_an_upload_is_cut_if_the_new_policy_would_have_read_its_body(proxy):
    await proxy.start(protocol="rest", access="full")
    answer = await proxy.send("POST /", "Transfer-Encoding: chunked", body=chunk(b"{"))
    while not proxy.log._unrecorded:
        await asyncio.sleep(0.01)
    await revise(proxy, {"protocol": "json-rpc", "rules": [{"allow": {"method": "*"}}]})
    assert await answer.reader.read() == b""
    assert "its body was not read" in proxy.decisions[-1]["message"]


async def test_no_frame_of_a_cut_request_follows_on_a_shared_connection(both, proxy):
    agent, accepted = both
    agent.request("GET", "/kept")
    cut = agent.request("POST", "/cut", end=False)
    agent.flush()
    upstream = await accepted.get()
    for _ in range(2):
        await upstream.next(events.RequestReceived)
    announce_revision(proxy)
    agent.h2.send_data(cut, b"late", end_stream=True)
    agent.flush()
    while not any(each.bytes_sent for each in proxy.log._unrecorded):
        await asyncio.sleep(0.01)
    ports = proxy.context.policy.endpoints[0].ports
    await revise(proxy, READ | {"ports": list(ports)}, auth_epoch=1)
    first = await upstream.next(events.DataReceived, events.StreamEnded, events.StreamReset)
    assert isinstance(first, events.StreamReset)


async def test_a_message_that_waits_for_a_middleware_is_judged_by_the_new_policy(proxy):
    proxy.more = {"network_middlewares": {"redact": REDACTOR}}
    rules = [UPGRADE, {"allow": {"method": "WEBSOCKET_TEXT", "path": "/chat"}}]
    async with echoing(proxy, protocol="websocket", rules=rules) as (opened, received):
        socket, context = await opened("/chat"), proxy.context
        revised = yaml.safe_load(proxy._policy)
        revised["network_policies"]["api"]["endpoints"][0]["rules"] = [UPGRADE]

        async def revise_meanwhile(*_):
            await context.revise(terms(), Policy(yaml.safe_dump(revised).encode(), "p", False))

        context.middlewares.run = revise_meanwhile
        await socket.send("allowed only before")
        with pytest.raises(ConnectionClosed, match="1008"):
            await socket.recv()
        assert received == []
