"""Rules about the calls in a body: GraphQL, JSON-RPC and MCP."""

import json
import re
from hashlib import sha256
from urllib.parse import quote

import pytest

from coordinator import InvalidInput
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy import graphql
from coordinator.proxy.policy.calls import Content
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.targets import Target
from tests.proxy.test_credentials import post
from tests.proxy.test_policy import REST, cli, document  # noqa: F401

GRAPHQL = REST | {
    "protocol": "graphql",
    "rules": [
        {"allow": {"operation_type": "query"}},
        {"allow": {"operation_type": "mutation", "fields": ["create*"]}},
    ],
    "deny_rules": [{"operation_type": "query", "fields": ["secrets"]}],
    "persisted_queries": "allow_registered",
    "graphql_persisted_queries": {
        "reads": {"operation_type": "query", "fields": ["viewer"]},
        "deletes": {"operation_type": "mutation", "fields": ["deleteRepo"]},
    },
}
MCP = REST | {
    "protocol": "mcp",
    "rules": [
        {"allow": {"method": "initialize"}},
        {"allow": {"method": "tools/call", "tool": {"any": ["search", "git.*"]}}},
    ],
    "deny_rules": [{"method": "tools/call", "params": {"name": "git.push"}}],
}
JSON_RPC = REST | {
    "protocol": "json-rpc",
    "rules": [{"allow": {"method": "*"}}],
    "deny_rules": [{"method": "reports.delete"}],
}


def verdict(endpoints, body=b"", method="POST", target="/", **headers):
    endpoints = endpoints if isinstance(endpoints, list) else [endpoints]
    policy = Policy(document(*endpoints).encode(), "p", False)
    named = {"content_type": "application/json", **headers}
    content = Content(
        {name.replace("_", "-").encode(): value.encode() for name, value in named.items()},
        body if isinstance(body, bytes) else json.dumps(body).encode(),
    )
    try:
        policy.route(Destination(REST["host"], 443)).decide(method, Target(target), content)
    except ProxyError as refusal:
        return refusal.detail
    return "allowed"


def saved(name):
    return {"extensions": {"persistedQuery": {"version": 1, "sha256Hash": name}}}


def tool(name):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"query": "{ viewer { secrets } }", "operationName": None}, "allowed"),
        ({"query": "mutation { createIssue createLabel }"}, "allowed"),
        (
            {"query": "mutation { createIssue deleteRepo }"},
            "no rule allows mutation {createIssue d",
        ),
        ({"query": "mutation { createIssue: deleteRepo }"}, "no rule allows"),
        ({"query": "subscription { a }"}, "no rule allows"),
        ({"query": "{ a: secrets }"}, "a deny rule matches query {secrets}"),
        ({"query": "{ ...A } fragment A on Q { ...A ... on Q { secrets } }"}, "a deny rule"),
        ({"query": "{ ...A } fragment A on Q { secrets } fragment A on Q { a }"}, "fragment twice"),
        ({"query": "{ ...Elsewhere }"}, "does not define"),
        ([{"query": "{ a }"}, {"query": "{ secrets }"}], "a deny rule"),
        ({"query": "query A { a } mutation B { b }", "operationName": "A"}, "allowed"),
        ({"query": "query A { a } mutation B { b }", "operationName": "B"}, "no rule allows"),
        ({"query": "query A { a } mutation B { b }"}, "does not choose one"),
        ({"query": "query A { a } mutation A { b }", "operationName": "A"}, "does not choose one"),
        ({"query": "{ a }", "Query": "{ secrets }"}, "another spelling of the key query"),
        (b'{"query": "{ secrets }", "query": "{ a }"}', "gives a key twice"),
        (saved("reads"), "allowed"),
        (saved("deletes"), "no rule allows"),
        (saved("unknown"), "not registered"),
        ({"query": "{ a }", **saved(sha256(b"{ a }").hexdigest())}, "allowed"),
        ({"query": "{ a }", **saved("unknown")}, "not registered"),
        ({"query": "{ a }", "documentId": "deletes"}, "no rule allows"),
        ({"query": "{ a" * 5000}, "not GraphQL"),
        ([{"query": "{" + " a" * 3000 + "}"}] * 3, "not GraphQL of at most 8000 tokens"),
        ({"query": "{ a }", "variables": {"v": "x" * 70_000}}, "over 65536 bytes"),
        (b"[" * 60_000, "not JSON"),
        ('{"query": "{ a }"}'.encode("utf-16"), "not UTF-8"),
        ([], "a batch has 1"),
        ({"query": ["{ a }"]}, "must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_graphql(body, told):
    assert told in verdict(GRAPHQL, body)


def test_graphql_in_a_url_or_under_another_type():
    good, bad = (f"query={quote(text)}" for text in ("{ a }", "{ secrets }"))
    assert verdict(GRAPHQL, b"", "GET", f"/?{good}") == "allowed"
    assert verdict(GRAPHQL, b"{ a }", content_type="application/graphql") == "allowed"
    for query in (bad, f"{good}&{bad}", f"{good}&x=1;{bad}", f"{good}&{bad.title()}"):
        assert verdict(GRAPHQL, b"", "GET", f"/?{query}") != "allowed"
    body = {"query": "{ a }"}
    assert "in the URL" in verdict(GRAPHQL, body, target=f"/?{bad}")
    assert "no body" in verdict(GRAPHQL, body, "GET", f"/?{good}")
    assert "must be application/json" in verdict(GRAPHQL, body, content_type="text/plain")
    assert "UTF-8" in verdict(GRAPHQL, body, content_type="application/json; charset=utf-7")
    assert "compressed" in verdict(GRAPHQL, body, content_encoding="gzip")


def test_endpoints_of_two_protocols_each_decide_their_own_paths():
    both = [REST | {"access": "read-only"}, GRAPHQL | {"path": "/graphql"}]
    assert verdict(both, b"", "GET", "/repos") == "allowed"
    assert verdict(both, {"query": "{ a }"}, target="/graphql") == "allowed"
    assert verdict(both, {"query": "{ a }"}, target="/repos") == "no rule allows POST /repos"
    assert "a deny rule" in verdict(both, b"", "GET", "/GraphQL/?query=%7Bsecrets%7D")
    assert "no rule" in verdict([REST | {"access": "full"}, GRAPHQL], {"query": "mutation { a }"})
    assert (
        verdict([MCP, REST | {"access": "full", "path": "/oauth/**"}], b"a=b", target="/oauth/x")
        == "allowed"
    )


@pytest.mark.parametrize(
    ("body", "headers", "told"),
    [
        ({"method": "initialize"}, {}, "allowed"),
        ({"method": "server/discover"}, {}, "allowed"),
        ({"method": "resources/read"}, {}, "no rule allows resources/read"),
        ({"id": 1, "result": {}}, {}, "allowed"),
        ({"id": 1}, {}, "neither a call nor an answer"),
        (tool("git.log"), {"mcp_method": "tools/call", "mcp_name": "git.log"}, "allowed"),
        (tool("search"), {"mcp_name": "=?base64?c2VhcmNo?="}, "allowed"),
        (tool("send_email"), {}, "no rule allows tools/call send_email"),
        (tool("git.PUSH"), {}, "a deny rule"),
        (tool("git.push "), {}, "tool's name"),
        ([tool("search"), tool("git.push")], {}, "a deny rule"),
        (tool("search"), {"mcp_name": "git.push"}, "Mcp-Name header differs"),
        ({"method": "initialize"}, {"mcp_method": "tools/call"}, "Mcp-Method header differs"),
        (tool("search") | {"paramſ": {"name": "git.push"}}, {}, "another spelling"),  # noqa: RUF001
        (tool("search") | {"params": {"name": "search", "NAME": "x"}}, {}, "another spelling"),
        (tool("search") | {"params": ["git.push"]}, {}, "JSON object is needed"),
        (tool("search"), {"mcp_protocol_version": "2099-01-01"}, "allows only MCP"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mcp(body, headers, told):
    assert told in verdict(MCP, body, **headers)


def test_mcps_options():
    assert [verdict(MCP, b"", method) for method in ("GET", "DELETE")] == ["allowed"] * 2
    assert "must be a POST" in verdict(MCP, tool("git.push"), "GET")
    known = MCP | {"mcp": {"allow_all_known_mcp_methods": True, "versions": ["2025-03-26"]}}
    assert verdict(known, {"method": "resources/read"}) == "allowed"
    assert "no rule allows" in verdict(known, tool("send_email"))
    assert "no rule allows" in verdict(known, {"method": "admin/reset"})
    assert verdict(known | {"rules": []}, tool("send_email")) == "allowed"
    assert "only MCP 2025-03-26" in verdict(
        known, tool("search"), mcp_protocol_version="2026-07-28"
    )


def test_json_rpc():
    assert verdict(JSON_RPC, [{"method": "reports.search"}] * 2) == "allowed"
    for denied in ({"method": "Reports.Delete"}, [{"method": "a"}, {"method": "reports.delete"}]):
        assert "a deny rule" in verdict(JSON_RPC, denied)
    assert "printable" in verdict(JSON_RPC, {"method": "reports.delete\0"})
    assert "its query" in verdict(JSON_RPC, {"method": "a"}, target="/?method=reports.delete")
    assert verdict(JSON_RPC | {"enforcement": "audit"}, {"method": "reports.delete"}) == "allowed"


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [
        (MCP | {"rules": []}, "rules: mcp has no presets"),
        (MCP | {"rules": [{"allow": {"method": "*"}}]}, "rules.0.allow.method: only a method"),
        (MCP | {"rules": [*MCP["rules"], {"allow": {"method": "tools/*"}}]}, "allows every tool"),
        (MCP | {"deny_rules": [{"method": "ping", "tool": "a"}]}, "is for tools/call"),
        (MCP | {"mcp": {"versions": ["1"]}}, "mcp.versions.0"),
        (JSON_RPC | {"deny_rules": [{"method": "reports.*"}]}, "deny_rules.0.method: must be one"),
        (
            GRAPHQL | {"deny_rules": [{"method": "GET", "path": "/"}]},
            "deny_rules.0.method: unknown",
        ),
        (GRAPHQL | {"graphql_max_body_bytes": 10**9}, "graphql_max_body_bytes"),
        (
            REST | {"protocol": "websocket", "rules": [{"allow": {"method": "PUT", "path": "/"}}]},
            "must be GET",
        ),
        (REST | {"access": "full", "credential_signing": "sigv4"}, "signing_service: is needed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rule_that_cannot_do_what_it_says_is_refused(endpoint, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        Policy(document(endpoint).encode(), "p", False)


def test_explain_takes_a_body_and_a_websocket(cli, tmp_path):  # noqa: F811
    (body := tmp_path / "body.json").write_text(json.dumps(tool("git.push")))
    told = cli("explain", document(MCP), "POST", "https://api.example.com/", "--body", str(body))
    assert (told["allowed"], told["rule"][-12:]) == (False, "deny_rules.0")
    policy = document(REST | {"protocol": "websocket", "access": "read-only"})
    asked = [("GET", "wss"), ("WEBSOCKET_TEXT", "wss"), ("GET", "https")]
    found = [cli("explain", policy, m, f"{s}://api.example.com/")["allowed"] for m, s in asked]
    assert found == [True, False, False]


async def test_a_body_is_read_before_anything_is_sent_and_arrives_unchanged(proxy):
    await proxy.start(protocol="mcp", rules=MCP["rules"])
    for name in ("search", "other"):
        body = json.dumps(tool(name)).encode()
        headers = "Content-Type: application/json", f"Content-Length: {len(body)}"
        answer = await (await proxy.send("POST /mcp", *headers, "Expect: 100-continue")).start()
        assert answer.head.status_code == 100
        answer.writer.write(body)
        await (await answer.start()).read()
    assert answer.refusal == "403 policy_denied: no rule allows tools/call other"
    assert [json.loads(request.body) for request in proxy.seen] == [tool("search")]


def test_an_mcp_endpoint_is_no_way_into_the_rest_of_its_host():
    for method, target in (("DELETE", "/repos/acme/mcp"), ("GET", "/admin/keys")):
        assert "exact path" in verdict(MCP, b"", method, target)
    assert "does not define" in verdict(MCP, {"result": 1, "name": "x"}, target="/user/keys")
    assert verdict(MCP | {"path": "/own"}, b"", "DELETE", "/own") == "allowed"


def test_a_body_is_parsed_once_however_many_endpoints_judge_it(monkeypatch):
    parsed, parse = [], graphql.parse
    monkeypatch.setattr(graphql, "parse", lambda *a, **k: parsed.append(a) or parse(*a, **k))
    assert (verdict([GRAPHQL] * 40, {"query": "{ a }"}), len(parsed)) == ("allowed", 1)
    unlike = [GRAPHQL | {"path": path} for path in ("/", "/*")]
    unlike.append(GRAPHQL | {"path": "/", "persisted_queries": "deny"})
    assert "in over 2 ways" in verdict(unlike, {"query": "{ a }"})


def test_graphql_over_http_and_over_websocket_may_share_a_path():
    both = GRAPHQL, REST | {"protocol": "websocket", "access": "read-only"}
    assert verdict(list(both), {"query": "{ a }"}) == "allowed"
    route = Policy(document(*both).encode(), "p", False).route(Destination(REST["host"], 443))
    assert route.decide("GET", Target("/"), Content(upgrades=True)).rule.endswith("access")


async def test_a_header_that_would_be_dropped_is_not_relied_on(proxy):
    await proxy.start(protocol="graphql", access="read-only")
    answer = await post(proxy, "application/json", '{"query": "{a}"}', "Connection: content-type")
    assert "must be application/json" in answer.refusal
