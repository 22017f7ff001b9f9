"""WebSocket through the proxy, with the `websockets` library at both ends."""

import json
from contextlib import asynccontextmanager

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from coordinator.dev.local.processes import HOST, free_port
from tests.proxy.conftest import MASKED, NAME, PLACEHOLDER, SECRET

UPGRADE = {"allow": {"method": "GET", "path": "/**"}}
REDACTOR = {"middleware": "openshell/regex", "endpoints": {"include": [NAME]}}


@asynccontextmanager
async def echoing(proxy, **endpoint):
    """Yield a call that opens a socket, and the messages that the server has received."""
    received = []

    async def echo(socket):
        async for message in socket:
            received.append(message)
            await socket.send(message)

    def opened(path="/"):
        return connect(f"ws://{NAME}:{port}{path}", proxy=f"http://{proxy.address}", max_size=None)

    await proxy.start(ports=[port := free_port()], **endpoint)
    bound = [{"host": NAME, "port": port, "plaintext": True}]
    proxy.provide(endpoints=bound, placeholder_in={"body": True})
    async with serve(echo, HOST, port, max_size=None):
        yield opened, received


async def outcome(socket, message):
    await socket.send(message)
    try:
        return await socket.recv()
    except ConnectionClosed as closed:
        return closed.rcvd.code


async def test_a_rest_endpoint_judges_the_upgrade_as_a_get_and_relays_the_messages(proxy):
    rules = [{"allow": {"method": "GET", "path": "/open"}}]
    async with echoing(proxy, protocol="rest", rules=rules) as (opened, _):
        async with opened("/open") as socket:
            assert await outcome(socket, bytes(2_000_000)) == bytes(2_000_000)
        with pytest.raises(InvalidStatus, match="403"):
            await opened("/closed")


async def test_messages_need_a_rule_of_their_own_and_binary_ones_do_too(proxy):
    rules = [UPGRADE, {"allow": {"method": "WEBSOCKET_TEXT", "path": "/chat"}}]
    async with echoing(proxy, protocol="websocket", rules=rules) as (opened, received):
        for path, message, expected in (
            ("/chat", "a", "a"),
            ("/feed", "b", 1008),
            ("/feed", b"c", 1008),
        ):
            async with opened(path) as socket:
                await (await socket.ping())
                assert await outcome(socket, message) == expected
        assert received == ["a"]
        assert proxy.decisions[-1]["message"] == "no rule allows a WebSocket message to /feed"


async def test_a_message_is_redacted_and_then_given_its_secret_and_its_echo_is_masked(proxy):
    proxy.more = {"network_middlewares": {"redact": REDACTOR}}
    endpoint = {"protocol": "websocket", "access": "full", "websocket_credential_rewrite": True}
    async with echoing(proxy, **endpoint) as (opened, received), opened() as socket:
        text = json.dumps({"api_key": PLACEHOLDER, "password": "hunter2"})
        echoed = await outcome(socket, [text[:20], text[20:]])  # in two fragments
        assert json.loads(received[0]) == {"api_key": SECRET, "password": "[REDACTED]"}
        assert json.loads(echoed)["api_key"] == MASKED.decode()
        assert await outcome(socket, "x" * 1_100_000) == 1008


async def test_graphql_rules_apply_to_messages(proxy):
    rules = [UPGRADE, {"allow": {"operation_type": "subscription", "fields": ["news"]}}]

    def subscribe(query):
        return json.dumps({"id": "1", "type": "subscribe", "payload": {"query": query}})

    allowed = '{"type": "connection_init"}', subscribe("subscription { news }")
    async with echoing(proxy, protocol="websocket", rules=rules) as (opened, received):
        for denied in (subscribe("mutation { news }"), "hello", allowed[1].encode()):
            async with opened() as socket:
                found = [await outcome(socket, message) for message in (*allowed, denied)]
                assert found == [*allowed, 1008]
        assert set(received) == set(allowed)


async def test_no_upgrade_passes_the_rules_of_a_body_by(proxy):
    known = {"allow_all_known_mcp_methods": True}
    async with echoing(proxy, protocol="mcp", mcp=known) as (opened, _):
        with pytest.raises(InvalidStatus, match="403"):
            await opened()
