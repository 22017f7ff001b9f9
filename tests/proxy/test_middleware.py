"""`network_middlewares`: the built-in redactor, and a service that the operator registers."""

import json

import pytest
import yaml

from coordinator import InvalidInput
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.middleware import redact
from tests.proxy.conftest import BEARER, NAME, PLACEHOLDER, SECRET, chunk
from tests.proxy.servers import middleware_service
from tests.proxy.test_credentials import post

KEY = "sk-" + "a" * 20


def stage(middleware, order=0, **more):
    return {"middleware": middleware, "order": order, "endpoints": {"include": [NAME]}, **more}


@pytest.fixture
async def guard(proxy):
    async with middleware_service() as (registered, asked):
        proxy.settings = {"middlewares": {"guard": registered}}
        yield asked


async def test_stages_run_in_their_order_after_the_policy_and_before_credentials(proxy, guard):
    elsewhere = {"include": ["**.a.test", NAME], "exclude": [NAME]}
    proxy.more = {
        "network_middlewares": {
            "a": stage("guard", 30, config={"add": " last"}),
            "b": stage("openshell/regex", 20),
            "c": stage("guard", -1, config={"add": f" {KEY}"}),
            "d": stage("guard", 40, config={"add": "!"}, endpoints=elsewhere),
        }
    }
    await proxy.start(protocol="rest", access="read-write")
    await proxy.call(
        "POST /a?b", BEARER, "Transfer-Encoding: chunked", body=chunk(b"first") + chunk(b"")
    )
    await proxy.call("DELETE /a")
    [request] = proxy.seen
    assert request.body == b"first [REDACTED] last"
    assert request.headers[b"authorization"] == f"Bearer {SECRET}".encode()
    assert [(each["name"], each["sandbox"]) for each in guard] == [("c", "box"), ("a", "box")]
    assert guard[0]["headers"]["authorization"] == f"Bearer {PLACEHOLDER}"
    assert proxy.decisions[0]["unmapped"]["middlewares"] == [
        "c: changed",
        "b: changed",
        "a: changed",
    ]


@pytest.mark.parametrize("on_error", ["fail_closed", "fail_open"])
async def test_a_failure_does_what_the_policy_says_and_a_denial_always_denies(
    proxy, guard, on_error
):
    proxy.more = {
        "network_middlewares": {"g": stage("guard", config={"add": ""}, on_error=on_error)}
    }
    await proxy.start()
    told = (await post(proxy, "text/plain", "deny")).refusal
    assert told == "403 middleware_denied: g denied it: it says so"
    large = chunk(b"x" * 300_000) + chunk(b"")
    answers = [
        await post(proxy, "text/plain", "crash"),
        await post(proxy, "text/plain", "zipped", "Content-Encoding: gzip"),
        await proxy.call("PUT /", "Transfer-Encoding: chunked", body=large),
    ]
    if on_error == "fail_open":
        assert [request.body for request in proxy.seen] == [b"crash", b"zipped", b"x" * 300_000]
        assert proxy.decisions[-1]["unmapped"]["middlewares"] == ["g: failed"]
        return
    assert [answer.refusal[:21] for answer in answers] == ["403 middleware_failed"] * 3
    reader, writer = await proxy.tunnel(proxy.port)
    writer.write(b"\0 is not HTTP")
    assert (await reader.read(), proxy.seen) == (b"", [])
    assert "not HTTP" in proxy.decisions[-1]["message"]


async def test_a_body_that_a_middleware_changed_is_judged_again(proxy, guard):
    proxy.more = {
        "network_middlewares": {"g": stage("guard", config={"replace": '{"method": "b"}'})}
    }
    await proxy.start(protocol="json-rpc", rules=[{"allow": {"method": "a"}}])
    assert "no rule allows b" in (await post(proxy, "application/json", '{"method": "a"}')).refusal


def test_the_redactor_keeps_json_valid_and_leaves_placeholders_and_ordinary_words():
    kept = {"api_key": PLACEHOLDER, "text": "task-management-for-everybody é"}
    given = {
        "a": f"use {KEY}.",
        "Password": "x y",
        "b": json.dumps({"secret": "s"}),
        "c": "AKIA" + "A" * 16,
    }
    redacted = {"a": "use [REDACTED].", "Password": "[REDACTED]", "c": "[REDACTED]"}
    redacted["b"] = '{"secret": "[REDACTED]"}'
    assert json.loads(redact(json.dumps(given | kept).encode())) == redacted | kept


def test_what_cannot_be_run_is_named():
    def problems(middlewares, registered=(), **endpoint):
        entry = {"endpoints": [{"host": NAME, "port": 1, **endpoint}]}
        content = {
            "version": 1,
            "network_policies": {"a": entry},
            "network_middlewares": middlewares,
        }
        return " ".join(
            Policy(yaml.safe_dump(content).encode(), "p", False, registered)
            .problems(False)
            .values()
        )

    assert "guard is not registered" in problems({"g": stage("guard")})
    assert problems({"g": stage("guard")}, ["guard"]) == ""
    assert "relayed untouched" in problems({"g": stage("openshell/regex")}, tls="skip")
    assert problems({"g": stage("openshell/regex", on_error="fail_open")}, tls="skip") == ""
    with pytest.raises(InvalidInput, match="an `order` of its own"):
        problems({"a": stage("openshell/regex"), "b": stage("openshell/regex")})
    with pytest.raises(InvalidInput, match="only `mode: redact`"):
        problems({"a": stage("openshell/regex", config={"pattern": "x"})})
