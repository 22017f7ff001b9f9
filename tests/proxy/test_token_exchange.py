"""The token exchange, against a server that answers as Keycloak's documentation says."""

import base64
import json
import time
from urllib.parse import parse_qsl, unquote_plus

import jwt
import pytest

from coordinator.dev.local.processes import HOST
from coordinator.proxy import certificates
from tests.proxy.conftest import BEARER, response

CLIENT = "sandbox:proxy", "p@ss w+rd"


async def token_endpoint(request):
    if request.head.target != b"/token":
        return response()
    form = dict(parse_qsl(request.body.decode()))
    client = form.get("client_id"), form.get("client_secret")
    if basic := request.headers.get(b"authorization"):
        client = tuple(map(unquote_plus, base64.b64decode(basic[6:]).decode().split(":")))
    if client != CLIENT:
        return response(b'{"error":"invalid_client"}', status="401 Unauthorized")
    return response(b'{"access_token":"exchanged"}')


async def exchange(proxy, key_use, client):
    await proxy.start()
    key = certificates.new_key()
    claims = {"sub": "spiffe://test/acme/box", "aud": ["sts"], "exp": time.time() + 300}
    proxy.context.svid = jwt.encode(claims, key, "ES256", {"kid": "one"})
    proxy.answer = token_endpoint
    jwk = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    keys = [jwk | {"use": "x509-svid"}, jwk | {"kid": "one", **key_use}]
    (proxy.folder / "bundle.json").write_text(json.dumps({"keys": keys}))
    (proxy.folder / "client").write_text(f"{CLIENT[1]}\n")
    spiffe = {"trust_bundle": "bundle.json", "id": "spiffe://test/{workspace}/{sandbox}"}
    at = {"url": f"http://{HOST}:{proxy.port}/token", "client": client}
    proxy.provide(exchange=at, file_wide={"spiffe": spiffe | {"audience": "sts"}})
    return await proxy.call("GET /", BEARER)


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
async def test_the_client_authenticates_and_a_bundles_key_needs_no_use(proxy, method):
    await exchange(proxy, {}, {"id": CLIENT[0], "secret_file": "client", "method": method})
    asked, forwarded = proxy.seen
    assert (b"authorization" in asked.headers) == (method == "client_secret_basic")
    assert forwarded.headers[b"authorization"] == b"Bearer exchanged"


async def test_a_refused_client_is_named(proxy):
    answer = await exchange(proxy, {"use": "jwt-svid"}, {"id": CLIENT[0]})
    assert answer.refusal.endswith("the token exchange answered 401 invalid_client")


async def test_a_key_for_another_use_verifies_no_svid(proxy):
    answer = await exchange(proxy, {"use": "x509-svid"}, None)
    assert (answer.refusal.endswith("an unknown key"), proxy.seen) == (True, [])
