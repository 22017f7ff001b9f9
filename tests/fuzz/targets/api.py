"""The HTTP API's tokens, cursors and event ids, given straight to the ASGI application."""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager
from functools import cache
from urllib.parse import quote

from coordinator.api.app import routes
from coordinator.api.middleware import AuthMiddleware
from coordinator.api.service import ApiService
from coordinator.protocol.claims import Bearer
from coordinator.tasks import background
from tests.fuzz import corpus
from tests.fuzz.cell import prototype
from tests.fuzz.connection import connect
from tests.fuzz.harness import target
from tests.fuzz.signing import Input
from tests.story import KEYS

SANDBOXES = "/v1/workspaces/default/sandboxes"

_routes = cache(lambda: routes(None))  # slow to build, and only the open paths use the argument


@asynccontextmanager
async def _api():
    connection, _ = connect(prototype().log)
    service = ApiService([connection], KEYS.api, timeout=1)
    async with background(service.home.follower.run()):
        yield AuthMiddleware(_routes(), service)


async def _get(app, path, query=b"", **headers):
    """The status and the body, or for a stream its first part."""
    headers = {
        "authorization": b"Bearer " + corpus.recorded_history().tokens["bearer"].encode(),
        **headers,
    }
    scope = {"type": "http", "method": "GET", "raw_path": path.encode(), "query_string": query}
    scope["headers"] = [(name.replace("_", "-").encode(), v) for name, v in headers.items()]
    unread, sent, answered = [{"type": "http.request"}], [], asyncio.Event()

    async def receive():
        if unread:
            return unread.pop()
        await answered.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        if "body" in message:
            answered.set()

    await app(scope, receive, send)
    status, body = sent[0]["status"], sent[1]["body"]
    if status != 200:
        assert json.loads(body).keys() == {"error", "message"}
        assert len(body) < 4096
    return status, body


def _raw(text):
    return text.encode(errors="surrogatepass")


@target(Bearer, rounds=10)
async def bearers(fuzz):
    async with _api() as app:
        for _ in range(16):
            given = fuzz.token(corpus.recorded_history().tokens["bearer"], KEYS.authority)
            header = b"Bearer " + _raw(given.data)
            if fuzz.random.random() < 0.3:
                header = b"Basic " + base64.b64encode(b"user:" + _raw(given.data))
            if given.signature and fuzz.random.random() < 0.1:
                header = fuzz.mutate.mutate_bytes(header)
            status, _ = await _get(app, f"{SANDBOXES}/live", authorization=header)
            assert status in (200, 401)
            fuzz.record(given, status == 200)


@target(rounds=5)
async def cursors(fuzz):
    random = fuzz.random
    async with _api() as app:
        _, body = await _get(app, "/v1/events")
        ids = [int(event["id"]) for event in json.loads(body)["events"]]
        for _ in range(16):
            near = random.choice(ids)
            text = random.choice((str(fuzz.mutate.number(near)), fuzz.mutate.text(str(near))))
            query = b"after=" + quote(_raw(text)).encode()
            route = random.choice(("/v1/events", "/v1/events/stream", "header", SANDBOXES))
            if route == "header":
                status, body = await _get(app, "/v1/events/stream", last_event_id=_raw(text))
            else:
                status, body = await _get(app, route, query)
            assert status in (200, 410, 422)
            if status == 200 and route == SANDBOXES:
                after = _raw(text).decode(errors="replace")
                listed = [row["id"] for row in json.loads(body)["sandboxes"]]
                assert listed == [name for name in ("box", "live") if name > after]
            elif status == 200 and text:
                shown = [int(number) for number in re.findall(rb'"id":"(\d+)"', body)]
                assert shown == [number for number in ids if number > int(text)]
            fuzz.record(Input(text), status == 200)
