"""Calls, credentials in bodies, signing, middlewares and an upstream proxy, in real processes."""

import hashlib
import json

import yaml
from botocore.auth import SigV4Auth

from coordinator.dev.demo.proxy.agent import PLACEHOLDER
from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST
from coordinator.files import write_durably
from tests.proxy.servers import company_proxy, middleware_service
from tests.proxy.test_credentials import AWS, signed_by_botocore
from tests.real.proxied import client_of, one_sandbox


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


async def test_each_protocol_is_enforced_through_a_companys_proxy(proxied, tmp_path):
    async with (
        company_proxy(tmp_path) as (way_out, tunnels),
        middleware_service() as (guard, asked),
        proxied() as proxy,
    ):
        url, port, seen = proxy.upstream.url, proxy.upstream.port, proxy.upstream.seen
        at, rest = {"host": NAME, "port": port}, {"protocol": "rest", "access": "read-write"}
        write_durably(proxy.folder / "aws.json", json.dumps(AWS).encode())
        own = {"workspace": "acme", "sandboxes": ["*"], "endpoints": [at]}
        in_body = {"key": "API_TOKEN", "file": "secrets/acme", "placeholder_in": {"body": True}}
        proxy.provide({"acme": own | in_body, "aws": own | {"aws": "aws.json"}})
        signing = {"signing_service": "bedrock", "signing_region": "eu-west-1"}
        endpoints = [
            at | {"path": "/graphql", "protocol": "graphql", "access": "read-only"},
            at | {"path": "/rpc", "protocol": "json-rpc", "rules": [{"allow": {"method": "a"}}]},
            at | rest | {"path": "/body", "request_body_credential_rewrite": True},
            at | rest | {"path": "/model", "credential_signing": "sigv4", **signing},
            rest | {"port": proxy.upstream.plain_port, "allowed_ips": ["127.0.0.0/30"]},
        ]
        policy = yaml.safe_load(proxy.policy(also=endpoints))
        guarded = {"endpoints": {"include": ["guarded.test"]}}
        policy["network_middlewares"] = {
            "last": guarded | {"middleware": "guard", "order": 2, "config": {"add": "!"}},
            "first": guarded | {"middleware": "openshell/regex", "order": 1},
        }
        settings = {"upstream_proxy": way_out, "middlewares": {"guard": guard}}
        aliases = {NAME: HOST, "guarded.test": HOST, "outside.test": "127.0.0.9"}
        agent = await one_sandbox(
            proxy, yaml.safe_dump(policy).encode(), aliases=aliases, **settings
        )
        plain = f"http://guarded.test:{proxy.upstream.plain_port}/"

        async with client_of(agent) as client:

            async def status(path, body):
                return (await client.post(f"{url}{path}", json=body)).status_code

            query, mutation = {"query": "{ a }"}, {"query": "mutation { a }"}
            bodies = query, [query, query], mutation, [query, mutation], {"query": "{"}
            assert [await status("/graphql", each) for each in bodies] == [200, 200, 403, 403, 403]
            a, b = ({"jsonrpc": "2.0", "id": 1, "method": name} for name in "ab")
            assert [await status("/rpc", each) for each in (a, b, [a, b])] == [200, 403, 403]
            assert len(seen) == 3

            text = {"Content-Type": "text/plain"}
            echoed = (await client.post(f"{url}/body", content=PLACEHOLDER, headers=text)).json()
            assert echoed["sha256"] == sha256(proxy.secrets["acme"])
            answer = await client.post(f"{url}/model", content="hello", headers=text)
            sent = seen[-1]["headers"]
            assert sent["authorization"] == signed_by_botocore(SigV4Auth, "bedrock", "/model", sent)
            assert AWS["SessionToken"] not in answer.text

            echoed = (await client.post(plain, content="sk-" + "a" * 20)).json()
            assert (echoed["sha256"], asked[0]["sandbox"]) == (sha256("[REDACTED]!"), SANDBOX)
            refused = [
                await client.post(plain, content="deny"),
                await client.post(plain, content="crash"),
                await client.get(plain.replace("guarded", "outside")),
            ]
        errors = [answer.json()["error"] for answer in refused]
        assert errors == ["middleware_denied", "middleware_failed", "policy_denied"]
        assert len(tunnels) == len({each["connection"] for each in seen}) > 1
