import difflib

import pytest
import yaml

from coordinator import InvalidInput
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.calls import Call
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.suggestions import Denial, suggest
from coordinator.proxy.policy.targets import Target
from coordinator.proxy.wire.messages import Program

API, NEW = Destination("api.example.com", 443), Destination("new.example.com", 443)
POLICY = """\
version: 1
network_policies:  # by team
  # The issue tracker.
  api:
    endpoints:
      - host: api.example.com
        port: 443
        protocol: rest
        rules: [{allow: {method: GET, path: /issues}}]
        deny_rules: [{method: "*", path: /admin/**}]
      - {host: api.example.com, port: 443, protocol: graphql, path: /graphql, access: read-only}
      - host: api.example.com
        port: 443
        protocol: mcp
        path: /mcp
        rules: [{allow: {tool: read}}]
    binaries: [{path: /usr/bin/curl}]
"""
CURL, PYTHON = "/usr/bin/curl", "/usr/bin/python3"


def compiled(text):
    return Policy(text.encode(), "policy", True)


def allows(text, method, path, destination=API, program=CURL):
    try:
        route = compiled(text).route(destination, (), Program(program, names=(program,)))
        return bool(route.decide(method, Target(path)))
    except ProxyError:
        return False


def added(found):
    [entry] = [v for k, v in yaml.safe_load(found.text)["network_policies"].items() if k != "api"]
    return entry


def test_it_allows_the_denied_requests_and_nothing_near_them():
    denials = [Denial(API, "POST", path, program=CURL) for path in ("/issues", "/a", "/issues")]
    found = suggest(POLICY, denials, compiled)
    rules = [{"allow": {"method": "POST", "path": path}} for path in ("/issues", "/a")]
    assert added(found) == {
        "endpoints": [{"host": API.host, "port": 443, "protocol": "rest", "rules": rules}],
        "binaries": [{"path": CURL}],
    }
    assert allows(found.text, "POST", "/issues")
    assert allows(found.text, "GET", "/issues")
    assert not allows(found.text, "POST", "/issues/1")
    assert not allows(found.text, "DELETE", "/issues")
    assert not allows(found.text, "POST", "/issues", program=PYTHON)
    changes = difflib.ndiff(POLICY.splitlines(), found.text.splitlines())
    assert [line for line in changes if line.startswith("-")] == []


@pytest.mark.parametrize("path", ["/*", "/**", "/x/[a-z]", "/{a,b}", "/:id", "/a%2Ab", "/é", "/a$"])
def test_what_the_agent_wrote_is_never_a_pattern(path):
    found = suggest(POLICY, [Denial(API, "PUT", path, program=CURL)], compiled)
    assert allows(found.text, "PUT", path)
    assert not any(allows(found.text, "PUT", other) for other in ("/a", "/x/b", "/axb", "/"))


def test_a_programs_path_is_never_a_pattern():
    found = suggest(POLICY, [Denial(NEW, "GET", "/", program="/tmp/*")], compiled)
    assert allows(found.text, "GET", "/", NEW, "/tmp/*")
    assert not allows(found.text, "GET", "/", NEW, "/tmp/other")


@pytest.mark.parametrize(
    ("denial", "why"),
    [
        (Denial(API, "GET", "/issues", program=CURL), "already allow"),
        (Denial(API, "GET", "/admin/keys", program=CURL), "deny_rules.0 denies it"),
        (Denial(API, "GET", "/admin/keys", program=PYTHON), "deny_rules.0 denies it"),
        (Denial(API, "*", "/a", program=CURL), "its method"),
        (Denial(API, "PUT", "/a;b", program=CURL), "no rule can name it"),
        (Denial(API, "PUT", "/a/../b", program=CURL), ". or .."),
        (Denial(API, "POST", "/graphql", program=CURL), "does not show what to allow"),
        (Denial(API, "POST", "/mcp", Call("tools/call", "*"), CURL), "wildcard"),
        (Denial(Destination("*.example.com", 443)), "no rule can name it"),
        (Denial(Destination("169.254.169.254", 80), "GET", "/"), "would not help"),
    ],
)
def test_it_says_why_it_leaves_a_denial_out(denial, why):
    found = suggest(POLICY, [denial], compiled)
    assert found.text == POLICY
    assert why in found.left_out[denial]


@pytest.mark.parametrize(
    ("path", "call", "rule"),
    [
        ("/mcp", Call("tools/call", "write"), {"method": "tools/call", "tool": "write"}),
        (
            "/graphql",
            Call("mutation", None, ("close",)),
            {"operation_type": "mutation", "fields": ["close"]},
        ),
    ],
)
def test_a_call_is_allowed_in_its_own_protocol(path, call, rule):
    [endpoint] = added(suggest(POLICY, [Denial(API, "POST", path, call, CURL)], compiled))[
        "endpoints"
    ]
    assert (endpoint["path"], endpoint["rules"]) == (path, [{"allow": rule}])


def test_another_program_gets_no_more_than_the_listed_one_has():
    found = suggest(POLICY, [Denial(API, program=PYTHON)], compiled)
    assert allows(found.text, "GET", "/issues", program=PYTHON)
    assert not allows(found.text, "GET", "/other", program=PYTHON)
    assert added(found)["endpoints"][0]["deny_rules"] == [{"method": "*", "path": "/admin/**"}]


@pytest.mark.parametrize(
    "text",
    [
        "version: 1",
        "version: 1\nnetwork_policies:",
        "version: 1\nnetwork_policies:  # none\nlandlock: {}\n",
        "# é😀\nversion: 1\nnetwork_policies: {}\nlandlock: {}\n",
        "  version: 1\n  network_policies: null\n",
        "version: 1\nnetwork_policies: {a: {endpoints: []}}\n",
        "version: 1\nnetwork_policies:\n    allow_new_example_com:\n        endpoints: []\n",
        '{"version": 1}',
        '{\n\t"version": 1,\n\t"network_policies": {}\n}',
        POLICY.replace("\n", "\r\n"),
    ],
)
def test_any_layout_of_a_policy_is_added_to(text):
    found = suggest(text, [Denial(NEW)], compiled)
    assert allows(found.text, "GET", "/a", NEW)
    assert not allows(found.text, "POST", "/a", NEW)
    assert "names no path" in found.notes[0]
    assert found.text.count("#") == text.count("#")
    assert found.text.count("\r\n") in (0, found.text.count("\n"))


def test_a_policy_that_cannot_be_enforced_is_refused():
    with pytest.raises(InvalidInput, match="cannot be enforced"):
        suggest(POLICY.replace("protocol: rest", "protocol: sql"), [Denial(NEW)], compiled)
